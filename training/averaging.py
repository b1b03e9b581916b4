"""An exponential moving average of a model's weights."""

import torch
from torch import nn

from util import misc


class WeightAverage:
    """`average` is a second model of the same architecture, placed and sharded as `model` is.

    Until step `start` it is a plain copy, so that it never holds initial weights that the model has left behind.
    """

    def __init__(self, model: nn.Module, average: nn.Module, decay: float, start: int = 0) -> None:
        self.model, self.average, self.decay, self.start = model, average.requires_grad_(False).eval(), decay, start
        state, backend = model.state_dict(), misc.backend()
        if misc.XLA_CFG["is_xla"]:  # a copy there shares its buffer, which an update would take from a frozen weight
            own = average.state_dict(keep_vars=True)
            state = {key: backend.like(value, own[key]) for key, value in backend.fetch(state).items()}
        self.average.load_state_dict(state)

    @torch.no_grad()
    def update(self, step: int) -> None:
        theirs, ours = self.model.state_dict(), self.average.state_dict()
        pairs = [(ours[key], value) for key, value in theirs.items()]
        for average, value in pairs:
            if not value.is_floating_point():
                average.copy_(value)
        averages, values = map(list, zip(*(pair for pair in pairs if pair[1].is_floating_point()), strict=True))
        share = 1.0 if step <= self.start else 1 - self.decay
        if values[0].device.type == "xla":
            [weight] = misc.backend().changing([share], values[0].device)
            for average, value in zip(averages, values, strict=True):
                average.copy_(average * (1 - weight) + value * weight)
        else:
            for kind in {type(value) for value in values}:  # sharded weights and plain buffers do not mix
                chosen = [index for index, value in enumerate(values) if type(value) is kind]
                torch._foreach_lerp_([averages[i] for i in chosen], [values[i] for i in chosen], share)
