"""Writing a model as ONNX. The file is run once in onnxruntime, and must give what the model does."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..biggan import Generator
from ..errors import ModelError
from ..protocols import features

TOLERANCE = 1e-3  # of the largest output


class _Features(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return features(self.model, images)


class _InOwnUnits(nn.Module):
    def __init__(self, model: nn.Module, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.model, self.mean, self.std = model, nn.Buffer(mean), nn.Buffer(std)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images) * self.std + self.mean


def write_onnx(
    model: Any, folder: Path, description: dict[str, Any], units: tuple[Tensor, Tensor] | None = None
) -> list[str]:
    """`units` are the mean and deviation that a regression's outputs are to be given back."""
    try:
        import onnxruntime
        from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass
    except ImportError:
        raise ModelError("--format onnx needs the `onnx` extra: pip install onnx onnxscript onnxruntime") from None
    module, output = _with_its_output(model, units)
    inputs = _inputs(model, count=2)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=[output],
            dynamic_shapes=[{0: "batch"} for _ in inputs],
            dynamo=True,
            verbose=False,
        )
    ClearMetadataAndDocStringPass()(program.model)  # each node has a stack trace, with this machine's paths
    program.model.metadata_props.update({name: json.dumps(value) for name, value in description.items()})
    program.save(folder / "model.onnx")
    (folder / "model.json").write_text(json.dumps(description, indent=2) + "\n")

    inputs = _inputs(model, count=3)  # other values and another batch than were traced
    with torch.no_grad():
        expected = module(*inputs.values())
    try:
        session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
        found = torch.from_numpy(session.run(None, {name: value.numpy() for name, value in inputs.items()})[0])
    except Exception as error:  # its errors share no class
        raise ModelError(f"onnxruntime cannot run the export, so nothing is written: {error}") from None
    difference = (found - expected).abs().max().item() if found.shape == expected.shape else torch.inf
    if not difference <= TOLERANCE * expected.abs().max().item() + 1e-6:
        raise ModelError(
            f"in onnxruntime, the export differs from the checkpoint by {difference:.3g}, so nothing is written. "
            "Use another --format, or other versions of torch and onnxscript"
        )
    return [
        f"model.onnx takes {' and '.join(inputs)}, and gives {output}",
        f"checked in onnxruntime: it differs from the checkpoint by {difference:.2g} at most",
    ]


def _with_its_output(model: Any, units: tuple[Tensor, Tensor] | None) -> tuple[nn.Module, str]:
    if isinstance(model, Generator):
        return model, "images"
    if not getattr(model.config, "nb_classes", 0):
        return _Features(model), "features"
    return (_InOwnUnits(model, *units), "values") if units else (model, "logits")


def _inputs(model: Any, count: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(count)
    if isinstance(model, Generator):
        labels = torch.arange(count) % model.config.n_classes
        return {"z": torch.randn(count, model.dim_z, generator=generator), "labels": labels}
    return {"images": torch.randn(count, model.config.in_chans, *model.config.input_size, generator=generator)}
