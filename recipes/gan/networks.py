"""The generator and the discriminator that a run starts from."""

from dataclasses import replace
from typing import Any

from data_pipeline.image_set import Splits
from data_pipeline.labels.classes import require_same_classes
from data_pipeline.loading.ready import native_size
from models import ModelCard, load
from models.biggan import BigGANConfig, from_architecture
from models.build import field_names
from models.formats.files import state_of
from models.formats.remote import as_path, is_url
from models.loading import holds_biggan
from recipes.gan.options import BigGANOptions
from training.placement import place, seeded
from training.state import restore
from util import misc
from util.errors import UsageError
from util.storage import is_file


def architecture(options: BigGANOptions, splits: Splits, resumed: dict[str, Any] | None) -> BigGANConfig:
    if resumed is not None:
        if "architecture" not in resumed or not holds_biggan(resumed):
            raise UsageError("--resume needs a checkpoint of this recipe: to start from G.pth and D.pth, use --init")
        require_same_classes(splits.class_names, resumed["class_names"], "the checkpoint")
        if options.eval:  # its claims are held against its weights, before they cost any memory
            claimed = resumed["architecture"]
            from_architecture(claimed, state_of(resumed, "D"), discriminator=True)
            return from_architecture(claimed, state_of(resumed, "G"), discriminator=False).config
    elif options.eval:
        raise UsageError("--eval needs weights to score: give a checkpoint with --resume")
    side = max(native_size(splits.train) or (128,))
    from_data: dict[str, Any] = {"channels": splits.train.channels, "n_classes": max(1, len(splits.class_names))}
    from_data["resolution"] = options.resolution or next(size for size in (32, 64, 128) if side <= size)
    given: dict[str, Any] = {name: getattr(options, name) for name in field_names(BigGANConfig) - from_data.keys()}
    return BigGANConfig(**given | from_data)


def build(kind: type, config: BigGANConfig, options: BigGANOptions, splits: Splits) -> Any:
    name, half = kind.__name__[0], (0.5,) * config.channels
    with seeded(misc.derive_seed(options.seed, name)):
        network = kind(config)
    network.card = ModelCard(half, half, class_names=splits.class_names, z_var=options.z_var)
    network.card = replace(network.card, bands=splits.train.bands, stored_bands=splits.train.stored_bands)
    if options.init:
        restore(network, initial_weights(options.init, name, options.load_weights), name)
    return place(network, options)


def initial_weights(source: str, name: str, suffix: str | None) -> dict[str, Any]:
    """The state of `name`, G or D, from a checkpoint or from a folder of BigGAN-PyTorch's."""
    bare = as_path(source) / (f"{name}_{suffix}.pth" if suffix else f"{name}.pth")
    is_bare = suffix or (not is_url(source) and is_file(bare))  # a web server has no folders to look into
    return (load(str(bare)) if is_bare else load(source, weights=name)).state_dict()
