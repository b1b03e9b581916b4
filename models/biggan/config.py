"""The architecture as plain values, and the stages that follow from them."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from ..errors import ModelError

# Widths between the stages, as multiples of `ch`, by resolution. G's begin at 4×4. D's begin after its first
# layer, which is a whole stage in BigGAN and a single convolution in BigGAN-deep.
G_WIDTHS = {32: (4, 4, 4, 4), 64: (16, 16, 8, 4, 2), 128: (16, 16, 8, 4, 2, 1), 256: (16, 16, 8, 8, 4, 2, 1)}
D_WIDTHS = {32: (4, 4, 4, 4), 64: (1, 2, 4, 8, 16), 128: (1, 2, 4, 8, 16, 16), 256: (1, 2, 4, 8, 8, 16, 16)}

_CHOICES: dict[str, tuple[object, ...]] = {
    "model": ("BigGAN", "BigGANdeep"),
    "resolution": tuple(G_WIDTHS),
    **dict.fromkeys(("G_nl", "D_nl"), ("relu", "inplace_relu")),
    **dict.fromkeys(("G_init", "D_init"), ("ortho", "N02", "xavier", "default")),
}
# Far above every published BigGAN, whose widest has a `ch` of 128 and whose deepest has 2 blocks a stage.
LIMITS = {
    **dict.fromkeys(("G_ch", "D_ch"), 512),
    **dict.fromkeys(("G_depth", "D_depth"), 32),
    **dict.fromkeys(("channels", "dim_z", "shared_dim"), 16_384),
    "n_classes": 10_000_000,
}
_POSITIVE = ("channels", "n_classes", "G_ch", "D_ch", "G_depth", "D_depth", "dim_z", "BN_eps", "SN_eps")


class Stage(NamedTuple):
    """One step of a network's pyramid."""

    in_width: int
    out_width: int
    size: int  # of its output
    resamples: bool  # doubles the size in G, halves it in D
    attention: bool


@dataclass(frozen=True)
class BigGANConfig:
    """Both networks' architecture. Names and defaults are those of BigGAN-PyTorch's flags."""

    model: str = "BigGAN"
    resolution: int = 128
    channels: int = 3
    n_classes: int = 1000
    G_ch: int = 64
    D_ch: int = 64
    G_depth: int = 1  # blocks a stage; BigGAN-deep only
    D_depth: int = 1
    D_thin: bool = False  # a block's hidden width is its input's, not its output's
    G_shared: bool = False  # one class embedding for all of G's norms
    shared_dim: int = 0  # 0 means dim_z
    dim_z: int = 128
    hier: bool = False  # a chunk of z for each block; BigGAN-deep always gives all of z to every block
    G_attn: str = "64"  # "32_64" names two sizes, "0" none
    D_attn: str = "64"
    G_nl: str = "relu"  # the two choices compute the same: ReLU runs in place wherever that is safe
    D_nl: str = "relu"
    G_init: str = "ortho"
    D_init: str = "ortho"
    BN_eps: float = 1e-5
    SN_eps: float = 1e-8

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ModelError(f"{name} must be one of {', '.join(map(str, choices))}, not {getattr(self, name)!r}")
        for name in _POSITIVE:
            if not getattr(self, name) > 0:
                raise ModelError(f"{name} must be positive, not {getattr(self, name)}")
        for name, limit in LIMITS.items():
            if getattr(self, name) > limit:
                raise ModelError(f"{name} must be at most {limit}, not {getattr(self, name)}")
        if self.shared_dim < 0:
            raise ModelError(f"shared_dim must be positive, or 0 for dim_z, not {self.shared_dim}")
        if (self.hier or self.deep) and not self.G_shared:
            cause = "BigGANdeep" if self.deep else "hier"
            raise ModelError(f"{cause} needs G_shared: z is appended to the shared class embedding")
        if self.dim_z < self.z_chunks:
            raise ModelError(f"hier cuts z into {self.z_chunks} chunks at this resolution, but dim_z is {self.dim_z}")
        self._check_stages("G", self.G_stages, self.G_depth)
        self._check_stages("D", self.D_stages, self.D_depth)

    def _check_stages(self, net: str, stages: list[Stage], depth: int) -> None:
        if depth > 1 and not self.deep:
            raise ModelError(f"{net}_depth {depth} needs model BigGANdeep: BigGAN has one block a stage")
        for stage in stages:
            if stage.attention and stage.out_width < 8:
                raise ModelError(
                    f"attention needs at least 8 channels, and {net} has {stage.out_width} at size {stage.size}: "
                    f"raise {net}_ch or change {net}_attn"
                )
            if self.deep and (stage.in_width if net == "G" else stage.out_width) < 4:
                raise ModelError(f"{net}_ch is too small for BigGANdeep, whose blocks narrow to a quarter of the width")

    @property
    def in_chans(self) -> int:
        return self.channels

    @property
    def input_size(self) -> tuple[int, int]:
        return self.resolution, self.resolution

    @property
    def deep(self) -> bool:
        return self.model == "BigGANdeep"

    @property
    def z_chunks(self) -> int:
        """The pieces z is cut into: with `hier`, one for the first layer and one a block."""
        return len(G_WIDTHS[self.resolution]) if self.hier and not self.deep else 1

    @property
    def G_stages(self) -> list[Stage]:
        widths = [self.G_ch * multiple for multiple in G_WIDTHS[self.resolution]]
        attended = _sizes("G_attn", self.G_attn)
        return [Stage(a, b, 8 << i, True, 8 << i in attended) for i, (a, b) in enumerate(pairwise(widths))]

    @property
    def D_stages(self) -> list[Stage]:
        widths = [self.D_ch * multiple for multiple in D_WIDTHS[self.resolution]]
        attended = _sizes("D_attn", self.D_attn)
        size, smallest = self.resolution, 8 if self.resolution == 32 else 4
        stages = []
        for a, b in pairwise(widths if self.deep else [self.channels, *widths]):
            halves = size > smallest
            size = size // 2 if halves else size
            stages.append(Stage(a, b, size, halves, size in attended))
        return stages


def _sizes(name: str, text: str) -> set[int]:
    """Sizes that no stage has are allowed, since the default, 64, also serves 32-pixel networks."""
    parts = str(text).split("_")
    if not all(part in ("0", "4", "8", "16", "32", "64", "128", "256") for part in parts):
        raise ModelError(f'{name} must be sizes from 4 to 256 joined by "_", like "32_64", or "0", not {text!r}')
    return {int(part) for part in parts}
