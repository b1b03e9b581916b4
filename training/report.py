"""What a run writes for people: TensorBoard, Weights & Biases, log.txt, pictures and results.json. Master only."""

import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from data_pipeline.image_set import Splits
from evaluation.plots import plot_curves
from models.biggan import BigGANConfig
from training.batching import Batches
from training.options import RunOptions
from util import misc
from util.config import to_yaml
from util.errors import UsageError
from util.files import to_json, write_picture, write_text
from util.options import plain_values

ROOT = Path(__file__).resolve().parent.parent
NOT_SAVED = ("output_dir", "log_dir", "resume", "start_epoch")  # so that `--config config.yaml` starts a run of its own


class Report:
    def __init__(self, folder: Path, options: RunOptions) -> None:
        self.folder, self.options = folder, options
        self._board: Any = None
        self._wandb: Any = None

    def start(self, history: list[dict[str, Any]], position: int) -> None:
        """Whatever an earlier attempt logged after `position` (epoch × 1000) is about to be done again."""
        from torch.utils.tensorboard import SummaryWriter

        values = {name: value for name, value in plain_values(self.options).items() if name not in NOT_SAVED}
        if self.options.wandb:
            self._start_wandb(values)
        write_text(self.folder / "config.yaml", to_yaml(values))
        self.write_log(history)
        self._board = SummaryWriter(self.options.log_dir or self.folder, purge_step=position + 1 if position else None)

    def _start_wandb(self, config: dict[str, Any]) -> None:
        try:
            import wandb
        except ImportError:
            raise UsageError("--wandb needs the `wandb` extra: pip install wandb") from None
        id_file = self.folder / "wandb-id.txt"  # a resumed run continues its own curves
        known = id_file.read_text() if id_file.exists() else None
        name, project = self.folder.name, self.options.wandb_project
        try:
            self._wandb = wandb.init(
                project=project, name=name, dir=self.folder, config=config, id=known, resume="allow"
            )
        except wandb.Error as error:
            raise UsageError(f"--wandb could not start: {error}. WANDB_MODE=offline logs without an account") from None
        self._wandb.define_metric("*", step_metric="epoch_1000x")
        write_text(id_file, self._wandb.id)

    def add_scalar(self, tag: str, value: float, position: int) -> None:
        if self._board:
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

    def write_log(self, history: list[dict[str, Any]]) -> None:
        write_text(self.folder / "log.txt", "".join(map(to_json, history)))

    def write_curves(self, history: list[dict[str, Any]]) -> None:
        write_picture(self.folder / "curves.png", plot_curves({"": [history]}))

    def write_results(self, results: dict[str, Any]) -> None:
        write_text(self.folder / "results.json", to_json(results, indent=2))

    def close(self) -> None:
        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.finish()


def opening_lines(splits: Splits, model: Any, batches: Batches, rates: str, precision: str) -> str:
    config = model.config
    is_gan = isinstance(config, BigGANConfig)
    shape = (config.channels, config.resolution, config.resolution) if is_gan else (config.in_chans, *config.input_size)
    held_out = f" and {len(splits.val):,} held-out" if splits.val else ""
    classes = f", {len(splits.class_names)} classes" if splits.class_names else ""
    name, millions = type(model).__name__.removeprefix("FSDP"), sum(p.numel() for p in model.parameters()) / 1e6
    return (
        f"devices: {misc.backend().describe()}, {precision}\n"
        f"data: {splits.description}, {len(splits.train):,} training{held_out} images{classes}\n"
        f"model: {name}, {millions:.2f} M parameters, images of {'×'.join(map(str, shape))}\n"
        f"batch: {batches}\n"
        f"learning rate: {rates}"
    )


def provenance() -> dict[str, Any]:
    """What a run's figures were computed on."""
    versions = {"python": platform.python_version()}
    for package in ("vision-recipes", "torch", "torchvision", "torch_xla", "timm"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    commit = None
    if (ROOT / ".git").exists():  # an installed copy may lie inside some other repository
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            commit = subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    backend = misc.backend()
    return {
        "devices": backend.device_count,
        "hardware": backend.describe(),
        "xla_compiles": backend.compilations(),
        "xla_fallbacks": backend.fallbacks(),
        "versions": versions,
        "git_commit": commit,
    }
