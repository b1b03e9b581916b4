"""A plain convolutional network for few images and little compute. It takes any size and any number of channels."""

from itertools import accumulate, pairwise

from torch import Tensor, nn

from .architectures import NamedNetConfig
from .backbone import Backbone

DEFAULT_WIDTHS = (16, 32, 64, 128)


class SmallNet(Backbone):
    """Each width is a stage that halves the image: the first has one convolution, and the others two."""

    def __init__(self, config: NamedNetConfig) -> None:
        widths = config.widths or DEFAULT_WIDTHS
        super().__init__(config, widths[-1])
        head = self._modules.pop("head")
        self.stages = nn.Sequential(
            convolution(config.in_chans, widths[0], stride=2),
            *(nn.Sequential(convolution(a, b, stride=2), convolution(b, b)) for a, b in pairwise(widths)),
        )
        self.add_module("head", head)  # last: Muon and layer decay take the layers in order
        self.num_features, self.feature_info = widths[-1], [{"reduction": 2 ** len(widths)}]  # as timm names them

    def forward_features(self, imgs: Tensor) -> Tensor:
        """[batch, num_features, rows, columns], as timm's networks give it."""
        return self.stages(imgs)

    def stage_maps(self, imgs: Tensor) -> list[Tensor]:
        return list(accumulate(self.stages, lambda maps, stage: stage(maps), initial=imgs))[1:]

    def features(self, imgs: Tensor) -> Tensor:
        return self.forward_features(imgs).mean(dim=(2, 3))

    def tokens(self, imgs: Tensor) -> Tensor:
        return self.forward_features(imgs).flatten(2).transpose(1, 2)

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
        """The layers of timm's layer decay."""
        return {"blocks": r"^stages\.(\d+)"}


def convolution(inputs: int, width: int, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, width, kernel_size=3, stride=stride, padding=1, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(width), nn.ReLU(inplace=True))
