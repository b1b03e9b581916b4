"""The batches of D's and of G's updates. BigGAN's options count images over all devices."""

from dataclasses import dataclass

from recipes.gan.options import BigGANOptions
from training.batching import plan_batches
from training.plan import Plan
from util import misc
from util.errors import UsageError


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
