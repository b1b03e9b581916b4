import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from upath import UPath

from models.formats.exporting import export
from models.formats.remote import as_path, is_url
from models.record import RECORD_FILE
from tools.inputs import CheckpointOptions
from util.config import parse_options
from util.errors import UsageError
from util.files import PARTIAL_PREFIX
from util.options import option
from util.storage import is_file, move, names_in, publish, writing

EXPORTED_FILES = {
    "config.json",
    "preprocessor_config.json",
    "model.json",
    "model.safetensors",
    "model.onnx",
    RECORD_FILE,
}


@dataclass(frozen=True)
class ExportOptions(CheckpointOptions):
    """Write a model, its class names and its preprocessing in another library's layout."""

    format: Literal["timm", "transformers", "safetensors", "onnx"] = option("timm", "the layout", required=True)


def run(options: ExportOptions) -> Path | str:
    output = as_path(options.output)
    if is_url(str(output)):
        raise UsageError(f"cannot write to {output}: give a folder, or a bucket's URL")
    with writing(output):
        is_source = not is_url(options.checkpoint) and output.resolve() == as_path(options.checkpoint).resolve()
        if is_source or is_file(output):
            raise UsageError(f"--output must be a folder for the export alone, and {output} is not")
    model = options.load_model()
    with tempfile.TemporaryDirectory(prefix="vision-recipes-") as staging:
        notes = export(model, options.format, Path(staging))
        # The settings come last: a reader takes a folder with a config.json for a whole one.
        files = sorted(Path(staging).iterdir(), key=lambda file: (file.name == "config.json", file.name))
        with writing(output):
            stale = EXPORTED_FILES.intersection(names_in(output)) - {file.name for file in files}
            if stale:  # a reader would take them for part of this export
                raise UsageError(f"{output} holds another kind of export ({min(stale)}): choose another --output")
            _publish(files, output)
    print(*notes, f"wrote {', '.join(sorted(file.name for file in files))} to {output}", sep="\n")
    return str(output) if output.protocol else Path(str(output))


def _publish(files: list[Path], output: UPath) -> None:
    """No file gets its name before all of them have arrived."""
    for file in files:
        publish(file, output / f"{PARTIAL_PREFIX}{file.name}")
    for file in files:
        move(output / f"{PARTIAL_PREFIX}{file.name}", output / file.name)


def main(argv: Sequence[object] | None = None) -> Path | str:
    return run(parse_options(ExportOptions, argv))
