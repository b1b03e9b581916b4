import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from models import ModelError
from models.formats.exporting import export
from models.formats.files import is_url
from models.formats.remote import file_system
from tools.inputs import CheckpointOptions
from util.config import parse_options
from util.errors import UsageError
from util.files import PARTIAL_PREFIX
from util.options import option
from util.storage import Location

EXPORTED_FILES = {"config.json", "preprocessor_config.json", "model.json", "model.safetensors", "model.onnx"}


@dataclass(frozen=True)
class ExportOptions(CheckpointOptions):
    """Write a model, its class names and its preprocessing in another library's layout."""

    format: Literal["timm", "transformers", "safetensors", "onnx"] = option("timm", "the layout", required=True)


def main(argv: Sequence[object] | None = None) -> Path | str:
    options = parse_options(ExportOptions, argv)
    output = Location(options.output)
    if is_url(output.url):
        raise UsageError(f"cannot write to {output}: give a folder, or a bucket's URL")
    with _writing_to(output):
        is_source = not is_url(options.checkpoint) and output.resolve() == Location(options.checkpoint).resolve()
        if is_source or output.is_file():
            raise UsageError(f"--output must be a folder for the export alone, and {output} is not")
    model = options.load_model()
    with _staging(output) as staging:
        notes = export(model, options.format, Path(staging))
        # The settings come last: a reader takes a folder with a config.json for a whole one.
        files = sorted(Path(staging).iterdir(), key=lambda file: (file.name == "config.json", file.name))
        with _writing_to(output):
            stale = EXPORTED_FILES.intersection(output.names()) - {file.name for file in files}
            if stale:  # a reader would take them for part of this export
                raise UsageError(f"{output} holds another kind of export ({min(stale)}): choose another --output")
            _publish(files, output)
    print(*notes, f"wrote {', '.join(sorted(file.name for file in files))} to {output}", sep="\n")
    return output.url if output.is_remote else Path(output.url)


def _staging(output: Location) -> tempfile.TemporaryDirectory[str]:
    """Beside a local output, so that its files only need renaming."""
    parent = None if output.is_remote else Path(output.resolve().url).parent
    with _writing_to(output):
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=parent, prefix=".export-")


def _publish(files: list[Path], output: Location) -> None:
    """No file gets its name before all of them have arrived."""
    if not output.is_remote:
        Path(output.url).mkdir(exist_ok=True)
        for file in files:
            file.replace(Path(output.url) / file.name)
        return
    system, folder = file_system(output.url)
    for file in files:
        (output / f"{PARTIAL_PREFIX}{file.name}").upload(file)
    for file in files:
        system.mv(f"{folder}/{PARTIAL_PREFIX}{file.name}", f"{folder}/{file.name}")


@contextmanager
def _writing_to(output: Location) -> Iterator[None]:
    try:
        yield
    except (UsageError, ModelError):
        raise
    except Exception as error:  # each driver has kinds of its own
        raise UsageError(f"cannot write to {output}: {str(error) or 'its file system is read-only'}") from None
