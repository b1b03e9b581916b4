"""The pretrained networks whose features are scored, each with the resizing that its published scores use."""

import hashlib
import importlib
import io
import sys
import threading
from abc import ABC, abstractmethod
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor, nn
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import normalize, resize

from models.errors import ModelError
from models.formats.files import locate
from models.formats.remote import as_path
from util.errors import UsageError, did_you_mean

_LOADING = threading.Lock()  # XLA replicas can be threads, and transformers patches PyTorch while it loads


class Extractor(nn.Module, ABC):
    resizing: str  # in words, for the record
    wanted: str  # what --extractor_weights takes
    source: str  # where the weights came from

    def prepare(self, image: Tensor) -> Tensor:
        """One uint8 [3, height, width] image, as `forward` takes it in a batch."""
        return image

    @abstractmethod
    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """`features` [batch, dimensions], and `logits` where the network has them."""

    def fingerprint(self) -> bytes:
        """Changes with the weights themselves, wherever they came from."""
        digest = hashlib.sha256()
        for name, tensor in self.state_dict().items():
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return digest.digest()

    def _local_source(self) -> Path:
        try:
            return locate(self.source) if as_path(self.source).protocol else Path(self.source).expanduser()
        except ModelError as error:
            raise self.unusable(error) from None

    def unusable(self, cause: object) -> UsageError:
        reason = " ".join(str(cause).split())[:300] or type(cause).__name__
        return UsageError(
            f"cannot load the {type(self).__name__} weights from {self.source}: {reason.rstrip('.')}. "
            f"Give {self.wanted} with --extractor_weights."
        )


class Inception(Extractor):
    """The 2015 TensorFlow Inception v3 that defines FID, as ported by torch-fidelity."""

    resizing = "bilinear to 299×299 as in TensorFlow 1, without antialiasing"

    def __init__(self, weights: str | None) -> None:
        super().__init__()
        library = _optional("torch_fidelity.feature_extractor_inceptionv3")
        self.source = weights or library.URL_INCEPTION_V3
        self.wanted = f"a copy of {library.URL_INCEPTION_V3}"
        file = self._local_source() if weights else None
        try:
            if file:
                state = torch.load(file, map_location="cpu", weights_only=True)
            else:
                with redirect_stdout(sys.stderr):  # standard output is for the scores
                    state = torch.hub.load_state_dict_from_url(self.source, map_location="cpu", weights_only=True)
        except OSError as error:
            raise self.unusable(error) from error
        except Exception as error:  # a damaged pickle can raise anything
            raise self.unusable("the file is damaged, or holds more than tensors") from error
        # torch-fidelity unpickles without restriction, so it gets only what has passed the safe loader.
        checked = io.BytesIO()
        torch.save(state, checked)
        checked.seek(0)
        try:
            self.network = library.FeatureExtractorInceptionV3("inception", ["2048", "logits_unbiased"], checked)
        except (RuntimeError, TypeError) as error:
            raise self.unusable("the file holds the weights of another network") from error

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features, logits = self.network(images)  # resizes and normalises by itself
        return {"features": features, "logits": logits}


class DINOv2(Extractor):
    """The class token after the last norm, which follows human judgement better (Stein et al., 2023)."""

    resizing = "bicubic with antialiasing to a shorter side of 256, then a centre crop of 224×224"
    wanted = "a Hub name or a folder that holds a DINOv2 model in transformers' format"

    def __init__(self, weights: str | None) -> None:
        super().__init__()
        transformers = _optional("transformers")
        self.source = weights or "facebook/dinov2-small"
        folder = self._local_source()
        source = str(folder) if folder.exists() else self.source
        if folder.is_absolute() and not folder.is_dir():
            raise self.unusable("there is no such folder")
        try:
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            if not config.model_type.startswith("dinov2"):
                raise ValueError(f"it is a {config.model_type} model")
            self.network, report = transformers.AutoModel.from_pretrained(
                source, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        except Exception as error:  # the Hub client, safetensors and transformers each have their own
            raise self.unusable(error) from error
        if missing := report["missing_keys"]:  # transformers would fill these with random numbers
            raise self.unusable(f"{len(missing)} tensors are missing, among them {min(missing)}")

    def fingerprint(self) -> bytes:
        config = self.network.config  # these change the features and leave no trace in the tensors
        return (
            super().fingerprint() + f"{config.num_attention_heads, config.hidden_act, config.layer_norm_eps}".encode()
        )

    def prepare(self, image: Tensor) -> Tensor:
        image = resize(image, [256], InterpolationMode.BICUBIC, antialias=True)
        top, left = ((side - 224) // 2 for side in image.shape[1:])
        return image[:, top : top + 224, left : left + 224]

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        pixels = normalize(images / 255, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
        # A copy, because the class token is a view that would keep every patch token alive.
        return {"features": self.network(pixel_values=pixels).pooler_output.clone()}


EXTRACTORS: dict[str, type[Inception | DINOv2]] = {"inception": Inception, "dinov2": DINOv2}


def load_extractor(name: str, weights: str | None = None) -> Extractor:
    """The network on the CPU, in eval mode, with its standard weights unless others are given."""
    if name not in EXTRACTORS:
        raise UsageError(f'the extractor is {" or ".join(EXTRACTORS)}, not "{name}".{did_you_mean(name, EXTRACTORS)}')
    _optional("torch_fidelity")  # KID needs it with either network: say so now, not after an hour of training
    with _LOADING:
        return EXTRACTORS[name](weights).eval().requires_grad_(False)


def _optional(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("_", "-")
        raise UsageError(f"scoring needs the `scores` extra ({error}): pip install {package}") from error
