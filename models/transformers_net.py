"""Any vision encoder that transformers builds, as a backbone. Nothing here knows one family from another."""

import inspect
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .architectures import HeadConfig, Size
from .backbone import Backbone
from .errors import ModelError

_LAST_STRIDE = 32  # of nearly every network that has stages
# They would have transformers fetch or run something else, such as a kernel from the Hub, or they describe no network.
_LEFT_OUT = re.compile(
    r"_.*|.*implementation|auto_map|architectures|(torch_)?dtype|id2label|label2id|num_labels|.*_version"
)


@dataclass(frozen=True, kw_only=True)
class TransformersConfig(HeadConfig):
    model: str  # transformers' `model_type`
    model_args: dict[str, Any] = field(hash=False)  # the rest of its config
    embed_dim: int  # of the features
    has_stages: bool  # or else all its layers have the same tokens
    has_pooler: bool = True  # False where the weights come without the one that its class would have

    @property
    def patch_size(self) -> int:
        """Sides are best its multiples."""
        return _LAST_STRIDE if self.has_stages else _first_stride(self.model_args)


def library() -> Any:
    try:
        import transformers
    except ImportError:
        raise ModelError("these weights need the `transformers` extra: pip install transformers") from None
    return transformers


@contextmanager
def quiet_library() -> Iterator[Any]:
    """Its reports of unused weights and its progress bars say nothing that ours do not."""
    logging = library().utils.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error(), logging.disable_progress_bar()
    try:
        yield library()
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def plain_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name != "model_type" and not _LEFT_OUT.fullmatch(name)}


def encoder_class(model_type: str, arguments: dict[str, Any]) -> tuple[Any, Any]:
    """The class that `AutoModel` takes, and its config. No repository's own code is ever looked at."""
    transformers, arguments = library(), plain_arguments(arguments)
    if model_type not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f'transformers {transformers.__version__} has no model "{model_type}", and a repository\'s own code is '
            "never run: upgrade transformers, or take the model's timm/ version"
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    found = transformers.MODEL_MAPPING.get(config_class, None)
    is_composite = config_class.sub_configs or any("backbone" in name and arguments[name] for name in arguments)
    if is_composite or model_type.startswith("timm") or getattr(found, "main_input_name", None) != "pixel_values":
        raise ModelError(f'"{model_type}" is no plain encoder of images: give the backbone that it was built on')
    if arguments.get("quantization_config"):
        raise ModelError("quantised weights are not read: give the model that they were made from")
    return found, config_class(**arguments)


def pooler_argument(model_class: Any, has_pooler: bool) -> dict[str, bool]:
    takes_it = "add_pooling_layer" in inspect.signature(model_class.__init__).parameters
    return {"add_pooling_layer": False} if takes_it and not has_pooler else {}


class TransformersNet(Backbone):
    """Its features are the library's `pooler_output`. Without one, they are the class token, or else the mean patch."""

    config: TransformersConfig

    def __init__(self, config: TransformersConfig, encoder: Any = None) -> None:
        """`encoder` is one that the library has loaded."""
        super().__init__(config, config.embed_dim)
        arguments = config.model_args | {"num_channels": config.in_chans}
        arguments |= {"drop_path_rate": config.drop_path} if "drop_path_rate" in arguments else {}
        with quiet_library():
            model_class, own_config = encoder_class(config.model, arguments)
            self.encoder = encoder or model_class(own_config, **pooler_argument(model_class, config.has_pooler))
        self.add_module("head", self._modules.pop("head"))  # last, as Muon and layer decay expect
        side = config.model_args.get("image_size")
        resizes = "interpolate_pos_encoding" in inspect.signature(self.encoder.forward).parameters
        is_own_size = config.input_size == (tuple(side) if isinstance(side, list | tuple) else (side, side))
        self.keywords = {"interpolate_pos_encoding": True} if resizes and not is_own_size else {}
        for name, parameter in self.encoder.named_parameters():
            if name.endswith("mask_token"):  # only pretraining uses it, and DDP would wait for its gradient
                parameter.requires_grad_(False)
        self._published = _published_names(self.encoder)
        self.register_state_dict_post_hook(_to_published_names)
        self.register_load_state_dict_pre_hook(_to_own_names)
        if not encoder and not next(self.parameters()).is_meta:
            self._try_size()

    def _try_size(self) -> None:
        height, width = self.config.input_size
        try:
            with torch.no_grad():
                self.eval().features(torch.zeros(1, self.config.in_chans, height, width))
        except (RuntimeError, ValueError, TypeError) as error:
            raise ModelError(
                f"transformers' {self.config.model} does not take {self.config.in_chans} bands of {height}×{width} "
                f"pixels ({error}): give another --input_size, or --bands"
            ) from None
        self.train()

    def outputs(self, imgs: Tensor, of_layers: bool = False) -> Any:
        return self.encoder(pixel_values=imgs, output_hidden_states=of_layers, return_dict=True, **self.keywords)

    def features(self, imgs: Tensor) -> Tensor:
        outputs = self.outputs(imgs)
        pooled = outputs.get("pooler_output")
        return self._summaries(outputs.last_hidden_state)[0] if pooled is None else pooled.flatten(1)

    def tokens(self, imgs: Tensor) -> Tensor:
        return self._as_map(self.outputs(imgs).last_hidden_state).flatten(2).transpose(1, 2)

    def stage_maps(self, imgs: Tensor) -> list[Tensor]:
        """The last map of each size, the finest first."""
        outputs = self.outputs(imgs, of_layers=self.config.has_stages)
        maps = map(self._as_map, [*(outputs.get("hidden_states") or ()), outputs.last_hidden_state])
        return list({each.shape[2:]: each for each in maps if each.shape[2:] != imgs.shape[2:]}.values())

    def block_summaries(self, imgs: Tensor) -> list[Tensor]:
        """Of a network without stages: each block's class token, if it has one, and its mean patch."""
        blocks = self.outputs(imgs, of_layers=True).hidden_states[1:]
        return [torch.cat(self._summaries(nn.functional.layer_norm(x, x.shape[-1:])), dim=1) for x in blocks]

    def _summaries(self, hidden: Tensor) -> list[Tensor]:
        grid = self._as_map(hidden)
        has_class_token = hidden.ndim == 3 and hidden.shape[1] > grid.shape[2] * grid.shape[3]
        return [hidden[:, 0]] * has_class_token + [grid.mean(dim=(2, 3))]

    def _as_map(self, hidden: Tensor) -> Tensor:
        """[batch, width, rows, columns]. Class and register tokens come first, and are left out."""
        if hidden.ndim == 4:
            return hidden
        rows, columns = self._grid(hidden.shape[1])
        return hidden[:, hidden.shape[1] - rows * columns :].transpose(1, 2).unflatten(2, (rows, columns))

    def _grid(self, tokens: int) -> Size:
        """The finest that this many tokens fill. Stages pad an odd side or cut it, and a ViT cuts it."""
        (height, width), stride = self.config.input_size, _first_stride(self.config.model_args)
        while True:
            for whole in (math.ceil, math.floor) if self.config.has_stages else (math.floor,):
                if (rows := whole(height / stride)) * (columns := whole(width / stride)) <= tokens:
                    return rows, columns
            stride *= 2

    def distance_from_head(self, parameter_name: str) -> int:
        """In blocks, for layer decay. Those are the members of the innermost lists of modules."""
        lists = [name for name, module in self.named_modules() if isinstance(module, nn.ModuleList)]
        innermost = {name for name in lists if not any(other.startswith(f"{name}.") for other in lists)}
        names = [name for name, _ in self.named_modules()]
        place, owner = names.index(owner := parameter_name.rpartition(".")[0]), f"{owner}."
        blocks = [(index, name) for index, name in enumerate(names) if name.rpartition(".")[0] in innermost]
        later = sum(index > place for index, _ in blocks)
        return later + (later == len(blocks) or any(owner.startswith(f"{name}.") for _, name in blocks))

    def no_weight_decay(self) -> set[str]:
        return {name for name, _ in self.named_parameters() if re.search("token|position", name)}

    def set_grad_checkpointing(self) -> None:
        if not self.encoder.supports_gradient_checkpointing:
            raise ModelError(f"transformers' {self.config.model} has no --activation_checkpointing: leave it out")
        self.encoder.gradient_checkpointing_enable({"use_reentrant": False})


def _first_stride(arguments: dict[str, Any]) -> int:
    patch = arguments.get("patch_size")
    return patch if isinstance(patch, int) else 1


def _published_names(encoder: Any) -> dict[str, str]:
    """The library renames its modules between versions, and keeps the names in its files. So checkpoints take those."""
    from transformers.core_model_loading import revert_weight_conversion

    blanks = {key: torch.empty_like(value, device="meta") for key, value in encoder.state_dict().items()}
    own = {id(value): key for key, value in blanks.items()}
    published = revert_weight_conversion(encoder, dict(blanks)).items()
    return {own[id(value)]: key for key, value in published if id(value) in own}


def _rename(state: dict[str, Tensor], prefix: str, names: dict[str, str]) -> None:
    prefix, renamed = f"{prefix}encoder.", {}
    for key in [key for key in state if key.startswith(prefix)]:
        layer, adapted, rest = key.removeprefix(prefix).partition(".parametrizations.")
        name = f"{layer}.weight" if adapted else layer
        name = names.get(name, name)
        renamed[prefix + (name.removesuffix(".weight") + adapted + rest if adapted else name)] = state.pop(key)
    state.update(renamed)


def _to_published_names(net: TransformersNet, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    _rename(state, prefix, net._published)


def _to_own_names(net: TransformersNet, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
    _rename(state, prefix, {published: own for own, published in net._published.items()})
