"""Races each recipe's training step against the released commit's, in turns. A ratio above 1 means slower now.

python -m benchmarks.against_release
"""

import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from benchmarks.stand_ins import write_folder
from util.cli import exit_with
from util.config import parse_options
from util.errors import RunError, UsageError, did_you_mean
from util.options import option

RELEASE = "468f222"
ROOT = Path(__file__).resolve().parent.parent
WARM_UP_STEPS, TURN_SECONDS = 5, 0.3

_VIT, _GAN = "--depth 1 --embed_dim 16 --num_heads 2", "--G_ch 2 --D_ch 2"
# The quickstarts' models are small, so that a cost added to the loop shows. Each case: recipe, flags, a trial's flags.
CASES = {
    "pretrain": ("pretrain", "", _VIT),
    "pretrain_jpeg": ("pretrain", "--data_path {photos} --input_size 32 --num_workers 0", _VIT),
    "finetune": ("finetune", "--mixup 0.8 --cutmix 1 --reprob 0.25 --drop_path 0.1 --model_ema --clip_grad 1", _VIT),
    "linprobe": ("linprobe", "--no_cache_features --optimizer lars --batch_size 32", _VIT),
    "cifar": ("cifar", "", "--widths 8 8"),
    "biggan": ("biggan", "--sample_every 1000000", _GAN),
}


@dataclass(frozen=True)
class RaceOptions:
    """Time each recipe's training step against the release's."""

    only: tuple[str, ...] = option((), f"these cases, of: {', '.join(CASES)}")
    rounds: int = option(40, f"turns for each side, of about {TURN_SECONDS} s", low=2)
    flags: str = option("", 'more flags for both sides, as in --flags="--precision fp32"')
    trial: bool = option(False, "tiny sizes, which show only that everything runs")


def has_release() -> bool:
    command = ["git", "-C", str(ROOT), "cat-file", "-e", RELEASE]
    return shutil.which("git") is not None and subprocess.run(command, capture_output=True).returncode == 0


def unpack_release(folder: Path) -> Path:
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", "--format=zip", "-0", RELEASE])
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    return folder


class _Side:
    """A process that has one version of the project on its path."""

    def __init__(self, name: str, code: Path) -> None:
        self.name = name
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", ROOT / "benchmarks" / "paced_recipes.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": str(code)},
        )

    def tell(self, message: object) -> None:
        print(json.dumps(message), file=self._process.stdin, flush=True)

    def ask(self, message: object) -> float:
        self.tell(message)
        if not (answer := self._process.stdout.readline()):
            raise RunError(f"the {self.name} code failed, as it says above")
        return float(answer)

    def end(self) -> None:
        self._process.communicate()


def compare(release: Sequence[float], new: Sequence[float], steps: int) -> dict[str, Any]:
    """Of each round's seconds. The median ignores a disturbed round; the totals count the rare steps that log."""
    low, middle, high = quantiles(
        [ours / theirs for ours, theirs in zip(new, release, strict=True)], method="inclusive"
    )
    return {
        "release_ms": 1000 * median(release) / steps,
        "new_ms": 1000 * median(new) / steps,
        "ratio": middle,
        "quartiles": [low, high],
        "of_totals": sum(new) / sum(release),
    }


def _race(sides: list[_Side], name: str, scratch: Path, options: RaceOptions) -> dict[str, Any]:
    recipe, flags, tiny = CASES[name]
    flags = f"--config quickstart --epochs 100000 --eval_interval 100000 {flags}"
    if options.trial:
        flags += f" {tiny} --batch_size 4 --data_path {{photos}}"
    words = [word.format(photos=scratch / "photos") for word in flags.split()] + shlex.split(options.flags)
    for side in sides:
        side.ask([recipe, [*words, "--output_dir", str(scratch / f"{name}-{side.name}")]])
        side.ask(1 if options.trial else WARM_UP_STEPS)
    steps = 1 if options.trial else max(1, round(TURN_SECONDS / min(side.ask(1) for side in sides)))
    seconds: dict[str, list[float]] = {side.name: [] for side in sides}
    for number in range(2 if options.trial else options.rounds):
        for side in sides[:: -1 if number % 2 else 1]:  # so that a drift in speed favours nobody
            seconds[side.name].append(side.ask(steps))
    for side in sides:
        side.tell(0)
    return compare(seconds["release"], seconds["new"], steps)


def main(argv: Sequence[object] | None = None) -> dict[str, dict[str, Any]]:
    options, rows = parse_options(RaceOptions, argv), {}
    if unknown := [name for name in options.only if name not in CASES]:
        raise UsageError(f'there is no case named "{unknown[0]}".{did_you_mean(unknown[0], CASES)}')
    if not has_release():
        raise UsageError(f"this copy has no history that holds {RELEASE}: run it in a full clone, with git installed")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        write_folder(scratch / "photos", *((20, (32, 32)) if options.trial else (1000, (192, 256))))
        sides = [_Side("release", unpack_release(scratch / "release")), _Side("new", ROOT)]
        print(f"| Case | {RELEASE}, ms a step | Now | Median ratio | Its quartiles | Ratio of totals |\n{'|---' * 6}|")
        line = "| {0} | {release_ms:.1f} | {new_ms:.1f} | {ratio:.3f} | {quartiles[0]:.3f} to {quartiles[1]:.3f} "
        try:
            for name in options.only or CASES:
                rows[name] = _race(sides, name, scratch, options)
                print((line + "| {of_totals:.3f} |").format(name, **rows[name]), flush=True)
        finally:
            for side in sides:
                side.end()
    return rows


if __name__ == "__main__":
    exit_with(main)
