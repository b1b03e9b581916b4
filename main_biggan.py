"""Trains a BigGAN. With no arguments it runs configs/biggan/quickstart.yaml on the built-in sample."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from data_pipeline.batches import images_and_labels
from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.splits import find_splits, native_size, open_splits, require_same_classes
from data_pipeline.views import ShiftView
from engine_gan import train_one_epoch
from models import ModelCard, load
from models.biggan import BigGANConfig, Discriminator, Generator, GeneratorDiscriminator, from_architecture
from models.build import field_names
from models.formats.files import is_url, state_of
from models.loading import holds_biggan
from recipes.gan.evaluation import Evaluation
from recipes.gan.flags import differences
from recipes.gan.options import BigGANOptions
from recipes.gan.records import log_singular_values
from training.averaging import WeightAverage
from training.batching import Batches, plan_batches, training_loader
from training.optimizers import adamw
from training.placement import place, seeded
from training.run import Run
from training.state import restore
from util import misc
from util.cli import exit_with
from util.config import build_options, read_flags
from util.errors import UsageError
from util.launch import launch
from util.storage import Location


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
    if options.init:
        restore(network, initial_weights(options.init, name, options.load_weights), name)
    return place(network, options)


def initial_weights(source: str, name: str, suffix: str | None) -> dict[str, Any]:
    """The state of `name`, G or D, from a checkpoint or from a folder of BigGAN-PyTorch's."""
    bare = Location(source) / (f"{name}_{suffix}.pth" if suffix else f"{name}.pth")
    is_bare = suffix or (not is_url(source) and bare.is_file())  # a web server has no folders to look into
    return (load(str(bare)) if is_bare else load(source, weights=name)).state_dict()


def _held_out(options: BigGANOptions, splits: Splits) -> ImageSet | None:
    if options.real_split == "train":
        return None
    if (val := find_splits(options, splits.train.channels).val) is None:
        raise UsageError(f"--real_split val needs a val or test split, and {splits.description} has none")
    return val


def resolve(options: BigGANOptions, images: int) -> tuple[BigGANOptions, Batches]:
    """The options with each batch size made that of one rank, and `accum_iter` the batches that a step reads."""
    devices, accumulations = misc.backend().device_count, options.num_D_accumulations or options.accum_iter
    if uneven := [size for size in (options.batch_size or 0, options.G_batch_size) if size % devices]:
        raise UsageError(f"a batch of {uneven[0]} cannot be divided among {devices} devices")
    per_device = options.batch_size and options.batch_size // devices
    batches = plan_batches(per_device, options.effective_batch_size, accumulations, images)
    derived: dict[str, Any] = {
        "precision": options.resolved_precision(),
        "batch_size": batches.per_rank,
        "G_batch_size": options.G_batch_size // misc.get_world_size() or batches.per_rank,
        "num_D_accumulations": batches.accum_iter,
        "num_G_accumulations": options.num_G_accumulations or options.accum_iter,
        "accum_iter": batches.accum_iter * options.num_D_steps,
    }
    return replace(options, **derived), batches


def train_biggan(options: BigGANOptions, cautions: Sequence[str] = ()) -> dict[str, Any]:
    for caution in cautions:
        misc.warn(caution)
    with Run(options, "biggan") as run:
        if options.resume and not (run.resumed or options.init) and (Location(run.folder) / "G.pth").is_file():
            raise UsageError(
                f"a run of BigGAN-PyTorch's cannot be resumed: start from its weights, --init {run.folder}"
            )
        splits = open_splits(options, options.seed, evaluates=False)
        if len(splits.class_names) < 2:
            misc.say(f"classes: {splits.description} gives none, so this GAN is unconditional")
        args, batches = resolve(options, len(splits.train))
        config = architecture(options, splits, run.resumed)
        start = replace(options, init=None, load_weights=None) if run.resumed else options  # they may be gone by now
        G, D = build(Generator, config, start, splits), build(Discriminator, config, start, splits)
        has_average = "G_ema" in run.resumed if run.resumed and args.eval else args.ema
        G_ema = build(Generator, config, start, splits) if has_average else None
        ema = WeightAverage(G, G_ema, args.ema_decay, args.ema_start) if G_ema else None
        G_optimizer = adamw([{"params": list(G.parameters())}], (args.G_B1, args.G_B2), args.adam_eps)
        D_optimizer = adamw([{"params": list(D.parameters())}], (args.D_B1, args.D_B2), args.adam_eps)

        view = ShiftView((config.resolution, config.resolution), shift=0, flip="random" if args.augment else "none")
        loader = training_loader(splits.train, view, images_and_labels, args)
        sampled = G_ema if G_ema and args.use_ema else G
        evaluation = Evaluation(sampled, splits.train, run, args, _held_out(options, splits))
        run.track(evaluation.metrics, G=G, D=D, G_ema=G_ema, optimizer=G_optimizer, D_optimizer=D_optimizer)
        run.every(args.sample_every, evaluation.draw)
        log_singular_values(G, D, run, args)
        run.announce(splits, G, batches, f"G {args.G_lr:.3g}, D {args.D_lr:.3g}")
        if args.eval:
            return run.evaluate_only(evaluation)

        model, optimizers = GeneratorDiscriminator(G, D), (G_optimizer, D_optimizer)
        for epoch in run.epochs(loader, evaluation):
            if run.step == 0:
                evaluation.draw()  # the starting point, and on XLA the sampler's one compilation
            run.end_epoch(
                train_one_epoch(
                    model, loader, optimizers, run.device, epoch, run.scaler, run, args, ema, evaluation.fed_to_D
                )
            )
        return run.finish()


def launch_biggan(given: dict[str, Any]) -> dict[str, Any]:
    """`given` are flags or keywords. `--config_from_name` puts a run's config.yaml below them."""
    options = build_options(BigGANOptions, given, "biggan")
    if options.config_from_name:
        saved = {"config": f"{options.in_own_terms().output_dir}/config.yaml", "max_steps": None, "max_hours": None}
        options = build_options(BigGANOptions, saved | given, "biggan")
    return launch(partial(train_biggan, cautions=differences(options)), options.in_own_terms())


def main(argv: Sequence[object] | None = None) -> dict[str, Any]:
    """Returns the contents of results.json."""
    return launch_biggan(read_flags(BigGANOptions, argv, "biggan"))


if __name__ == "__main__":
    exit_with(main)
