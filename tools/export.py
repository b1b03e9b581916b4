import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from upath import UPath

from models.formats.exporting import export
from models.formats.remote import as_path, is_url
from models.record import RECORD_FILE
from tools.inputs import CheckpointOptions
from training.checkpoints import LAST
from util.config import parse_options
from util.errors import UsageError
from util.files import PARTIAL_PREFIX, needing_room
from util.options import option
from util.storage import has_atomic_writes, is_file, move, names_in, publish, remove, writing

EXPORTED_FILES = {
    "config.json",
    "preprocessor_config.json",
    "model.json",
    "model.safetensors",
    "model.onnx",
    "model.onnx.data",
    RECORD_FILE,
}


@dataclass(frozen=True)
class ExportOptions(CheckpointOptions):
    """Write a model, its class names and its preprocessing in another library's layout."""

    example = "export --checkpoint classifier --format onnx --output exported"
    main_options = "checkpoint format output weights overwrite"
    command = "export"

    format: Literal["timm", "transformers", "safetensors", "onnx"] = option("timm", "the layout", required=True)


def run(options: ExportOptions) -> Path | str:
    output, outputs = as_path(options.output), options.output_files()
    if is_url(str(output)):
        raise UsageError(f"cannot write to {output}: give a folder, or a bucket's URL")
    with writing(output):
        sources = [as_path(source).resolve() for source in outputs.inputs if not is_url(str(source))]
        present = set(names_in(output))
        if output.resolve() in sources or is_file(output) or LAST in present:  # a config.json would hide a run
            raise UsageError(f"--output must be a folder for the export alone, and {output} is not")
    outputs.check(output / name for name in sorted(EXPORTED_FILES))
    model = options.load_model()
    with tempfile.TemporaryDirectory(prefix="vision-recipes-") as staging:
        with needing_room(f"the export to the temporary folder {tempfile.gettempdir()} (TMPDIR)"):
            notes = export(model, options.format, Path(staging))
        # The settings come last: a reader takes a folder with a config.json for a whole one.
        files = sorted(Path(staging).iterdir(), key=lambda file: (file.name == "config.json", file.name))
        stale = (present & EXPORTED_FILES) - {file.name for file in files}  # a reader would take them for part of it
        if stale - {RECORD_FILE} and not options.overwrite:
            raise UsageError(
                f"{output} holds another kind of export ({min(stale - {RECORD_FILE})}): "
                "choose another --output, or replace it with --overwrite"
            )
        with writing(output):
            _publish(files, output)
            for name in stale:
                remove(output / name)
        for file in files:
            outputs.remember(output / file.name, file)
    print(*notes, f"wrote {', '.join(sorted(file.name for file in files))} to {output}", sep="\n")
    return str(output) if output.protocol else Path(str(output))


def _publish(files: list[Path], output: UPath) -> None:
    """No file gets its name before all of them have arrived, except in a store that cannot rename."""
    if has_atomic_writes(output):
        for file in files:
            publish(file, output / file.name)
        return
    partials = [output / f"{PARTIAL_PREFIX}{file.name}" for file in files]
    try:
        for file, partial in zip(files, partials, strict=True):
            publish(file, partial)
    except BaseException:
        for partial in partials:
            with suppress(Exception):  # the first failure is the cause
                remove(partial)
        raise
    for file, partial in zip(files, partials, strict=True):
        move(partial, output / file.name)


def main(argv: Sequence[object] | None = None) -> Path | str:
    return run(parse_options(ExportOptions, argv))
