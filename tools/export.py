import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from models.formats.exporting import export
from tools.inputs import CheckpointOptions
from util.config import parse_options
from util.errors import UsageError
from util.options import option

EXPORTED_FILES = {"config.json", "preprocessor_config.json", "model.json", "model.safetensors", "model.onnx"}


@dataclass(frozen=True)
class ExportOptions(CheckpointOptions):
    """Write a model, its class names and its preprocessing in another library's layout."""

    format: Literal["timm", "transformers", "safetensors", "onnx"] = option("timm", "the layout", required=True)


def main(argv: Sequence[object] | None = None) -> Path:
    options = parse_options(ExportOptions, argv)
    model, output = options.load_model(), Path(options.output)
    if output.is_file() or output.resolve() == Path(options.checkpoint).resolve():
        raise UsageError(f"--output must be a folder for the export alone, and {output} is not")
    output.resolve().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.resolve().parent, prefix=".export-") as staging:
        notes = export(model, options.format, Path(staging))
        files = sorted(Path(staging).iterdir())
        stale = {name for name in EXPORTED_FILES if (output / name).exists()} - {file.name for file in files}
        if stale:  # a reader would take them for part of this export
            raise UsageError(f"{output} holds another kind of export ({min(stale)}): choose another --output")
        output.mkdir(exist_ok=True)
        for file in files:
            file.replace(output / file.name)
    print(*notes, f"wrote {', '.join(file.name for file in files)} to {output}", sep="\n")
    return output
