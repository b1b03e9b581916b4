"""What describes a network, and the named sizes. Field names are also the names of the flags that set them."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from .errors import ModelError

Size = tuple[int, int]  # height, width


def as_size(size: Any) -> Size:
    sides = (size,) if isinstance(size, int) else tuple(size)
    if len(sides) not in (1, 2):
        raise ModelError(f"input_size is one number, or a height and a width, not {size}")
    return sides[0], sides[-1]


@dataclass(frozen=True, kw_only=True)
class ImageConfig:
    input_size: Size = (224, 224)
    in_chans: int = 3
    registered_as: str = field(default="", repr=False)  # a plugin's model, which may take the same class as another

    def __post_init__(self) -> None:
        object.__setattr__(self, "input_size", as_size(self.input_size))

    def as_classifier(self, probe: bool = False) -> "HeadConfig":
        """The network that fine-tuning, or probing, puts these weights into. It takes those whose names it has."""
        raise ModelError(f"{type(self).__name__} names no classifier for its weights: give it a method as_classifier")


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(ImageConfig):
    patch_size: int
    embed_dim: int
    depth: int
    num_heads: int
    mlp_ratio: float = 4.0
    norm_eps: float = 1e-6
    no_k_bias_in_vit: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        height, width = self.input_size
        if height % self.patch_size or width % self.patch_size:
            raise ModelError(f"patch_size {self.patch_size} does not divide input_size {height}×{width}")
        _check_width("embed_dim", self.embed_dim, "num_heads", self.num_heads)

    @property
    def grid(self) -> Size:
        return self.input_size[0] // self.patch_size, self.input_size[1] // self.patch_size

    def as_classifier(self, probe: bool = False) -> "HeadConfig":
        encoder = {field.name: getattr(self, field.name) for field in fields(EncoderConfig)}
        return replace(ViTConfig(**encoder), registered_as="", global_pool=not probe)


@dataclass(frozen=True, kw_only=True)
class MAEConfig(EncoderConfig):
    decoder_embed_dim: int = 512
    decoder_depth: int = 8
    decoder_num_heads: int = 16
    norm_pix_loss: bool = False
    mask_ratio: float = 0.75
    mask_downsampling: int = 1
    decoder_downsampling: int = 1
    pred_downsampling: int = 1
    cross_decoder: bool = False
    pred_share: float = 1.0  # of the hidden patches, in training
    masking: str = "random"
    target: str = "pixels"
    target_width: int | None = None  # measured when the model is built, and stored: loading then needs no plugin

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_width("decoder_embed_dim", self.decoder_embed_dim, "decoder_num_heads", self.decoder_num_heads)
        rows, columns = self.grid
        for name in ("mask_downsampling", "decoder_downsampling"):
            if rows % getattr(self, name) or columns % getattr(self, name):
                raise ModelError(f"{name} {getattr(self, name)} does not divide the {rows}×{columns} grid of patches")
        if self.decoder_downsampling % self.pred_downsampling:
            raise ModelError(
                f"pred_downsampling {self.pred_downsampling} does not divide "
                f"decoder_downsampling {self.decoder_downsampling}"
            )
        if self.cross_decoder and self.decoder_downsampling > 1:
            raise ModelError("cross_decoder has no grid of tokens to merge: leave decoder_downsampling at 1")
        if self.pred_share != 1 and not (self.cross_decoder and 0 < self.pred_share < 1):
            raise ModelError(f"pred_share {self.pred_share} needs cross_decoder, and lies above 0 and at most at 1")

    @property
    def pred_size(self) -> int:
        return self.patch_size * self.pred_downsampling

    @property
    def decoder_grid(self) -> Size:
        return self.grid[0] // self.decoder_downsampling, self.grid[1] // self.decoder_downsampling


@dataclass(frozen=True, kw_only=True)
class HeadConfig(ImageConfig):
    nb_classes: int = 0  # with none, the model returns its features
    drop_path: float = 0.0
    probe_head: bool = False  # batch norm before the linear layer
    probe_settings: dict[str, Any] = field(default_factory=dict, hash=False)  # of a probe that is not linear

    def as_classifier(self, probe: bool = False) -> "HeadConfig":
        return self


@dataclass(frozen=True, kw_only=True)
class ViTConfig(EncoderConfig, HeadConfig):
    global_pool: bool = True

    def as_classifier(self, probe: bool = False) -> HeadConfig:
        return self if self.nb_classes else replace(self, global_pool=not probe)


@dataclass(frozen=True, kw_only=True)
class NamedNetConfig(HeadConfig):
    model: str  # `resnet18_cifar`, `fastnet`, `smallnet`, or any name that timm knows
    widths: tuple[int, ...] = ()  # of `fastnet` or `smallnet`
    model_args: dict[str, Any] = field(default_factory=dict, hash=False)  # for timm, from the weights' own file


@dataclass(frozen=True, kw_only=True)
class ConvMAEConfig(ImageConfig):
    model: str  # this and the next two are the encoder's, as in `NamedNetConfig`
    widths: tuple[int, ...] = ()
    model_args: dict[str, Any] = field(default_factory=dict, hash=False)
    patch_size: int  # of the squares that are hidden and predicted: the encoder has no patches
    decoder_embed_dim: int = 32
    decoder_depth: int = 1
    norm_pix_loss: bool = False
    visible_weight: float = 0.0  # in the loss, where a hidden patch's is 1
    mask_ratio: float = 0.6
    mask_downsampling: int = 1
    masking: str = "random"
    target: str = "pixels"
    target_width: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        (height, width), side = self.input_size, self.patch_size * self.mask_downsampling
        if height % side or width % side:
            raise ModelError(f"patch_size × mask_downsampling, {side}, does not divide input_size {height}×{width}")

    @property
    def grid(self) -> Size:
        return self.input_size[0] // self.patch_size, self.input_size[1] // self.patch_size

    @property
    def pred_size(self) -> int:
        return self.patch_size

    def as_classifier(self, probe: bool = False) -> NamedNetConfig:
        names = ("input_size", "in_chans", "model", "widths", "model_args")
        return NamedNetConfig(**{name: getattr(self, name) for name in names})


AutoencoderConfig = MAEConfig | ConvMAEConfig


def _check_width(width_name: str, width: int, heads_name: str, heads: int) -> None:
    if width % heads:
        raise ModelError(f"{heads_name} {heads} does not divide {width_name} {width}")
    if width % 4:
        raise ModelError(f"{width_name} {width} must be a multiple of 4, for its sine-cosine positions")


def _sizes(patch: int, encoder: tuple[int, int, int], decoder: tuple[int, int, int]) -> dict[str, int]:
    names = ("patch_size", "embed_dim", "depth", "num_heads", "decoder_embed_dim", "decoder_depth", "decoder_num_heads")
    return dict(zip(names, (patch, *encoder, *decoder), strict=True))


_BASE, _LARGE, _HUGE, _DECODER = (768, 12, 12), (1024, 24, 16), (1280, 32, 16), (512, 8, 16)  # width, depth, heads
_PUBLISHED = {"base_patch16": (16, _BASE), "large_patch16": (16, _LARGE), "huge_patch14": (14, _HUGE)}
_SMALL = {"micro": ((96, 4, 3), (64, 1, 2)), "tiny": ((192, 12, 3), (192, 4, 3)), "small": ((384, 12, 6), (192, 4, 6))}

MAE_SIZES = {
    **{
        f"mae_vit_{name}{end}": _sizes(*size, _DECODER)
        for name, size in _PUBLISHED.items()
        for end in ("", "_dec512d8b")
    },
    **{f"mae_vit_base_patch{p}_dec384d12h8b": _sizes(p, _BASE, (384, 8, 12)) for p in (4, 8, 16, 24, 32, 64)},
    **{f"mae_vit_large_patch{p}_dec512d16h8b": _sizes(p, _LARGE, _DECODER) for p in (4, 8, 16, 24, 32)},
    **{f"mae_vit_{name}_patch{p}": _sizes(p, *size) for name, size in _SMALL.items() for p in (4, 8, 16)},
}
VIT_SIZES = {
    name.removeprefix("mae_").split("_dec")[0]: {key: n for key, n in sizes.items() if not key.startswith("decoder")}
    for name, sizes in MAE_SIZES.items()
}
PUBLISHED_HEADS = {
    "num_heads": {width: heads for width, _, heads in (_BASE, _LARGE, _HUGE)},
    "decoder_num_heads": {512: 16, 384: 12},
}


def named_sizes(name: object) -> dict[str, int] | None:
    return MAE_SIZES.get(str(name)) or VIT_SIZES.get(str(name))


def default_decoder(embed_dim: int) -> dict[str, int]:
    """The decoder that goes with an encoder of this width, for weights that come without one."""
    sizes = min(MAE_SIZES.values(), key=lambda candidate: abs(candidate["embed_dim"] - embed_dim))
    return {key: value for key, value in sizes.items() if key.startswith("decoder")}
