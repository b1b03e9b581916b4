"""How a step's images are divided over devices and accumulation."""

from dataclasses import dataclass

from util import misc
from util.errors import UsageError


@dataclass(frozen=True)
class Batches:
    per_device: int
    accum_iter: int
    devices: int

    @property
    def effective(self) -> int:
        return self.per_device * self.accum_iter * self.devices

    @property
    def per_rank(self) -> int:
        return self.per_device * self.devices // misc.get_world_size()  # an SPMD process feeds all its devices

    def __str__(self) -> str:
        parts = f"{self.per_device} images × {self.devices} device(s) × {self.accum_iter} accumulated"
        return f"effective batch {self.effective} = {parts}"


def plan_batches(batch_size: int | None, effective: int | None, accum_iter: int, images: int) -> Batches:
    devices = misc.backend().device_count
    if effective is not None:
        if batch_size is not None and accum_iter == 1:
            accum_iter = max(1, effective // (batch_size * devices))
        batch_size = batch_size or effective // (devices * accum_iter)
        if batch_size * devices * accum_iter != effective:
            raise UsageError(
                f"an effective batch of {effective} is not a whole batch on each of {devices} devices, {accum_iter} "
                "times: change --effective_batch_size, --batch_size or --accum_iter"
            )
    assert batch_size is not None
    batches = Batches(batch_size, accum_iter, devices)
    if batches.effective <= images:
        return batches
    if images < devices * accum_iter:
        raise UsageError(
            f"{images} training images are too few for {devices} devices × {accum_iter} accumulated batches"
        )
    reduced = Batches(images // (devices * accum_iter), accum_iter, devices)
    misc.warn(
        f"with only {images} training images, the batch is reduced from {batches.effective} to {reduced.effective}"
    )
    return reduced
