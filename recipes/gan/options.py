"""BigGAN's options, under BigGAN-PyTorch's names, and the batches that follow from them."""

import re
import sys
from dataclasses import dataclass, replace
from typing import Literal, Self

from data_pipeline.augmentation.diffaugment import POLICY
from models.biggan.config import LIMITS
from recipes.gan.flags import OriginalFlags, translated
from training.batching import Batches, plan_batches
from training.memory import fewest_parts
from training.options import RunOptions
from training.plan import Plan
from util import misc
from util.errors import UsageError
from util.options import option, redefault

Initialisation = Literal["ortho", "N02", "xavier", "default"]
Activation = Literal["relu", "inplace_relu"]
_MOST_IMAGES, _MOST_BATCHES = 65_536, 10_000  # in a batch, and in an update


@dataclass(frozen=True)
class BigGANOptions(OriginalFlags):
    """Train a BigGAN."""

    example = "biggan --config cifar10 --dataset cifar10 --data_path data --output_dir gan"
    main_options = "data_path dataset resolution diffaugment output_dir epochs batch_size resume xla"

    dataset: Literal[
        "auto", "cifar10", "cifar100", "mnist", "fashion_mnist", "stl10",
        "C10", "C100", "I32", "I64", "I128", "I256", "I32_hdf5", "I64_hdf5", "I128_hdf5", "I256_hdf5",
    ] = redefault(RunOptions, "dataset", "auto")  # type: ignore[assignment]  # fmt: skip
    init: str | None = option(None, "start from a checkpoint's weights, or from a folder with G.pth and D.pth")

    model: Literal["BigGAN", "BigGANdeep"] = option("BigGAN", "the architecture")
    resolution: int | None = option(
        None, "32, 64, 128 or 256; unset: that of small images, or 128", aliases=("input_size",)
    )
    G_ch: int = option(64, "G's unit of width", low=1, high=LIMITS["G_ch"])
    D_ch: int = option(64, "D's unit of width", low=1, high=LIMITS["D_ch"])
    G_depth: int = option(1, "BigGANdeep's blocks in a stage of G", low=1, high=LIMITS["G_depth"])
    D_depth: int = option(1, "and of D", low=1, high=LIMITS["D_depth"])
    D_thin: bool = option(False, "a D block's hidden width is its input's", opposite="D_wide")
    G_shared: bool = option(False, "one class embedding for all of G's norms")
    shared_dim: int = option(0, "its width; 0 means dim_z", low=0, high=LIMITS["shared_dim"])
    dim_z: int = option(128, "the width of the noise", low=1, high=LIMITS["dim_z"])
    z_var: float = option(1.0, "the variance of the noise", above=0)
    hier: bool = option(False, "give each block a chunk of the noise")
    G_attn: str = option("64", "the sizes at which G attends, such as 32_64; 0 for none")
    D_attn: str = option("64", "likewise for D")
    G_nl: Activation = option("relu", "both choices compute the same")
    D_nl: Activation = option("relu", "both choices compute the same")
    G_init: Initialisation = option("ortho", "G's initial weights")
    D_init: Initialisation = option("ortho", "D's initial weights")
    BN_eps: float = option(1e-5, "of batch norm", above=0)
    SN_eps: float = option(1e-8, "of spectral norm", above=0)

    epochs: int = redefault(RunOptions, "epochs", 100)
    batch_size: int | None = option(
        64, "real images in a batch, over all devices", low=1, high=_MOST_IMAGES, unset="-1"
    )
    G_batch_size: int = option(
        0, "generated images in a batch of G's update; 0 means batch_size", low=0, high=_MOST_IMAGES
    )
    num_D_steps: int = option(2, "updates of D for each of G", low=1, high=100)
    num_D_accumulations: int | None = option(
        None, "batches in an update of D; unset: accum_iter", low=1, high=_MOST_BATCHES
    )
    num_G_accumulations: int | None = option(
        None, "batches in an update of G; unset: accum_iter", low=1, high=_MOST_BATCHES
    )
    split_D: bool = option(False, "D scores fake and real images in separate batches")
    G_lr: float = option(5e-5, "G's learning rate", low=0)
    D_lr: float = option(2e-4, "D's learning rate", low=0)
    G_B1: float = option(0.0, "Adam's first beta for G", low=0, below=1)
    G_B2: float = option(0.999, "Adam's second beta for G", low=0, below=1)
    D_B1: float = option(0.0, "Adam's first beta for D", low=0, below=1)
    D_B2: float = option(0.999, "Adam's second beta for D", low=0, below=1)
    adam_eps: float = option(1e-8, "Adam's epsilon", above=0)
    G_ortho: float = option(0.0, "the strength of G's orthogonal regularisation", low=0)
    D_ortho: float = option(0.0, "and of D's", low=0)
    augment: bool = option(False, "mirror half of the real images", aliases=("mirror_augment",))
    diffaugment: bool = option(
        False, "DiffAugment (colour, translation, cutout) on all that D sees", aliases=("diffaug",)
    )
    diffaugment_policy: tuple[str, ...] = option((), "only these of color, translation and cutout")
    ema: bool = option(False, "keep a moving average of G")
    ema_decay: float = option(0.9999, "what the average keeps of itself at each step", low=0, below=1)
    ema_start: int = option(0, "until this step the average is a copy of G", low=0)

    use_ema: bool = option(True, "sample and score the average, where there is one")
    accumulate_stats: bool = option(
        False, "before sampling and scoring, recompute batch norm's statistics from whole batches of G"
    )
    num_standing_accumulations: int = option(16, "the batches that those are gathered from", low=1, high=_MOST_BATCHES)
    sample_every: int = option(500, "draw samples.png every N steps, and at each evaluation", low=1, runtime=True)
    show_D_inputs: bool = option(False, "with it, draw what D is fed", runtime=True)
    extractor: Literal["auto", "none", "inception", "dinov2"] = option(
        "auto", "the features that evaluation scores on; auto is inception with --test_every, and otherwise none"
    )
    extractor_weights: str | None = option(None, "a file, folder or URL, in place of the download", runtime=True)
    num_inception_images: int = option(
        50_000, "generated images in a score", low=2, high=1_000_000, aliases=("score_images",)
    )
    real_split: Literal["train", "val"] = option("train", "the real images that samples are scored against")
    which_best: Literal["FID", "IS"] = option("FID", "what picks the best checkpoint under inception")
    no_fid: bool = option(False, "the same as --which_best IS")

    def __post_init__(self) -> None:
        super().__post_init__()
        words = [word for text in self.diffaugment_policy for word in re.findall(r"[^\s,]+", text.casefold())]
        object.__setattr__(self, "diffaugment_policy", tuple(word.replace("colour", "color") for word in words))
        if unknown := [word for word in self.diffaugment_policy if word not in POLICY]:
            raise UsageError(f'--diffaugment_policy takes {", ".join(POLICY)}, not "{unknown[0]}"')
        if self.diffaugment_policy and not self.diffaugment:
            raise UsageError("--diffaugment_policy needs --diffaugment")
        if self.load_weights and not self.init:
            raise UsageError(
                f"--load_weights {self.load_weights} needs --init with a folder of BigGAN-PyTorch's. "
                "To resume from a certain checkpoint, name it: --resume RUN/checkpoint-best.pth"
            )

    WITH_SMALLER_BATCHES = "G's batch norm sees fewer images, and spectral norm iterates once for each batch"

    def smaller_batches(self, batches: Batches | None) -> dict[str, int]:
        """The flags for when memory runs out. Sizes count all devices, and G and D each have their own."""
        devices, accumulations = misc.backend().device_count, self.num_D_accumulations or self.accum_iter
        per_device = self.batch_size and self.batch_size // devices
        D = batches or plan_batches(per_device, self.effective_batch_size, accumulations, sys.maxsize)
        G_size, G_accumulations = self.G_batch_size // devices or D.per_device, self.num_G_accumulations
        if D.per_device == G_size == 1:
            return {}
        D_parts, G_parts = fewest_parts(D.per_device), fewest_parts(G_size)
        flags = {
            "batch_size": D.per_device // D_parts * devices,
            "num_D_accumulations": D.accum_iter * D_parts,
            "G_batch_size": G_size // G_parts * devices,
            "num_G_accumulations": (G_accumulations or self.accum_iter) * G_parts,
        }
        if self.effective_batch_size:
            flags["effective_batch_size"] = D.effective
        return flags

    def in_own_terms(self) -> Self:
        """With the original's data set names and switches translated into those that every recipe takes."""
        return replace(self, **translated(self))


@dataclass(frozen=True)
class GanPlan(Plan[BigGANOptions]):
    """`batches` are those of one update of D, and `lr` is G's."""

    G_batch_size: int  # on one rank
    G_accum_iter: int

    @property
    def batches_per_step(self) -> int:
        return self.batches.accum_iter * self.options.num_D_steps


def make_gan_plan(options: BigGANOptions, training_images: int) -> GanPlan:
    devices, accumulations = misc.backend().device_count, options.num_D_accumulations or options.accum_iter
    if uneven := [size for size in (options.batch_size or 0, options.G_batch_size) if size % devices]:
        raise UsageError(f"a batch of {uneven[0]} cannot be divided among {devices} devices")
    per_device = options.batch_size and options.batch_size // devices
    batches = plan_batches(per_device, options.effective_batch_size, accumulations, training_images)
    G_batch_size = options.G_batch_size // misc.get_world_size() or batches.per_rank
    G_accum_iter = options.num_G_accumulations or options.accum_iter
    return GanPlan(options, batches, options.G_lr, options.resolved_precision(), G_batch_size, G_accum_iter)
