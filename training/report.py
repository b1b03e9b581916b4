"""What a run writes for people: TensorBoard, Weights & Biases, log.txt, pictures and results.json. Master only."""

import platform
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from upath import UPath

from evaluation.plots import plot_curves
from models.migration import FORMAT_VERSION
from models.secrets import without_secrets
from training.folder import FAILURE, RESULTS
from training.options import RunOptions
from util import misc
from util.config import to_yaml
from util.errors import DiskFull, Diverged, UsageError, explained_if_disk_full
from util.files import needing_room, to_json, write_picture, write_text
from util.options import plain_values
from util.storage import is_file, read_text

ROOT = Path(__file__).resolve().parent.parent
# So that `--config config.yaml` starts a run of its own, and a run's folder never names code to import.
NOT_SAVED = ("output_dir", "log_dir", "resume", "start_epoch", "plugin")


class Report:
    """`place` and `events` differ from `folder` for a run in a bucket: see `RunFolder`."""

    def __init__(self, folder: Path, options: RunOptions, place: UPath, events: Path) -> None:
        self.folder, self.options = folder, options
        self._place, self._events = place, events
        self._board: Any = None
        self._wandb: Any = None
        self._held = ExitStack()

    def start(self, history: list[dict[str, Any]], position: int) -> None:
        """Whatever an earlier attempt logged after `position` (epoch × 1000) is about to be done again."""
        from torch.utils.tensorboard import SummaryWriter

        if self.options.wandb:
            self._start_wandb(self._config())
        self.write_log(history)
        self._held.enter_context(_threads_quiet_on_a_full_disk())
        with needing_room(self._events):
            self._board = SummaryWriter(self._events, purge_step=position + 1 if position else None, flush_secs=30)

    def _config(self) -> dict[str, Any]:
        return {name: value for name, value in plain_values(self.options).items() if name not in NOT_SAVED}

    def _start_wandb(self, config: dict[str, Any]) -> None:
        try:
            import wandb
        except ImportError:
            raise UsageError("--wandb needs the `wandb` extra: pip install wandb") from None
        id_file = self._place / "wandb-id.txt"  # a resumed run continues its own curves
        known = read_text(id_file) if is_file(id_file) else None
        name, project = self._place.name, self.options.wandb_project
        records = None if self._place.protocol else self.folder  # a bucket's local folder does not last
        typed, sys.argv = sys.argv, list(map(without_secrets, sys.argv))  # wandb records the command line
        try:
            self._wandb = wandb.init(project=project, name=name, dir=records, config=config, id=known, resume="allow")
        except wandb.Error as error:
            raise UsageError(f"--wandb could not start: {error}. WANDB_MODE=offline logs without an account") from None
        finally:
            sys.argv = typed
        self._wandb.define_metric("*", step_metric="epoch_1000x")
        write_text(self.folder / id_file.name, self._wandb.id)

    def add_scalar(self, tag: str, value: float, position: int) -> None:
        if self._board:
            with needing_room(self._events):
                self._board.add_scalar(tag, value, position)
        if self._wandb:
            self._wandb.log({tag: value, "epoch_1000x": position})

    def add_picture(self, name: str, picture: Image.Image, position: int) -> None:
        write_picture(self.folder / f"{name}.png", picture)
        if self._board:
            self._board.add_image(name, np.array(picture.convert("RGB")), position, dataformats="HWC")
        if self._wandb:
            import wandb

            self._wandb.log({name: wandb.Image(picture), "epoch_1000x": position})

    def write_config(self) -> None:
        write_text(self.folder / "config.yaml", to_yaml({"format_version": FORMAT_VERSION} | self._config()))

    def write_log(self, history: list[dict[str, Any]]) -> None:
        write_text(self.folder / "log.txt", "".join(map(to_json, history)))

    def write_curves(self, history: list[dict[str, Any]]) -> None:
        write_picture(self.folder / "curves.png", plot_curves({"": [history]}))

    def write_results(self, results: dict[str, Any]) -> None:
        write_text(self.folder / RESULTS, to_json(results, indent=2))

    def write_failure(self, error: Exception, steps: int) -> None:
        failure = {"error": str(error), "diverged": isinstance(error, Diverged), "steps": steps}
        with suppress(OSError):  # a full disk may be what failed
            write_text(self.folder / FAILURE, to_json(failure, indent=2))

    def close(self) -> None:
        with self._held, needing_room(self._events):
            if self._board:
                self._board.close()
        if self._wandb:
            self._wandb.finish()


@contextmanager
def _threads_quiet_on_a_full_disk() -> Iterator[None]:
    """TensorBoard's thread would print a traceback, though the next call of its writer raises the same error."""
    usual = threading.excepthook

    def show(failure: threading.ExceptHookArgs) -> None:
        error = failure.exc_value
        if not (isinstance(error, OSError) and isinstance(explained_if_disk_full(error), DiskFull)):
            usual(failure)

    threading.excepthook = show
    try:
        yield
    finally:
        threading.excepthook = usual


@contextmanager
def optional_picture(name: str) -> Iterator[None]:
    """A picture that cannot be drawn is only a warning."""
    try:
        yield
    except Exception as error:
        misc.warn(f"{name}.png could not be drawn, and the run goes on: {str(error) or type(error).__name__}")


@cache
def _code() -> tuple[dict[str, str], str | None]:
    """The versions and the commit. A process goes on with the code that it has loaded."""
    versions = {"python": platform.python_version()}
    for package in ("vision-recipes", "torch", "torchvision", "torch_xla", "timm"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    commit = None
    if (ROOT / ".git").exists():  # an installed copy may lie inside some other repository
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            commit = subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    return versions, commit


def provenance() -> dict[str, Any]:
    """What a run's metrics were computed on."""
    backend, (versions, commit) = misc.backend(), _code()
    return {
        "devices": backend.device_count,
        "hardware": backend.describe(),
        "xla_compiles": backend.compilations(),
        "xla_fallbacks": backend.fallbacks(),
        "versions": dict(versions),
        "git_commit": commit,
    }
