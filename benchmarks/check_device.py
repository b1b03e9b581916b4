"""Checks the GPU or TPU that is here, without a network, and writes one short report. See docs/performance.md.

make check-device
"""

import importlib.util
import os
import platform
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from benchmarks.device_checks import Check, checks_for
from training.report import provenance
from util.cli import exit_with
from util.cluster import usable_cores
from util.config import parse_options
from util.errors import RunError, UsageError, did_you_mean
from util.files import write_text
from util.options import option

ROOT = Path(__file__).resolve().parent.parent
BEFORE_BENCHMARKS = 0.65  # the share of the time that the other checks may take
HANG_SECONDS = 150  # for one of those


@dataclass(frozen=True)
class CheckOptions:
    """Run each recipe, the device's tests and the benchmark on the GPU or TPU that is here."""

    device: Literal["auto", "gpu", "tpu", "cpu"] = option("auto", "gpu and tpu fail if there is none")
    minutes: float = option(7.5, "whatever has not ended by then is reported as not run", above=0)
    only: tuple[str, ...] = option((), "these checks, by their names in the report")
    output_dir: str = option("output_dir/check-device", "for report.txt, and all that the checks print")


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "FAILED", "not run"]
    words: str


def find_device() -> tuple[str, str]:
    """Its kind, and a sentence for the report. A TPU serves one process, so this one does not start it."""
    if torch.cuda.is_available():
        return "gpu", f"{torch.cuda.device_count()} GPU(s), CUDA {torch.version.cuda}"
    why = "sees no GPU" if torch.version.cuda else "was built without CUDA"
    try:
        from util.backends import xla
    except UsageError:
        return "cpu", f"no accelerator: this torch {why}, and torch_xla is not installed"
    return ("cpu", f"no accelerator: this torch {why}, and there is no TPU") if xla.on_cpu() else ("tpu", "a TPU")


def run_check(check: Check, seconds: float, log: Path) -> Outcome:
    """`seconds` is the time that is left for it."""
    if check.needs and importlib.util.find_spec(check.needs) is None:
        return Outcome("not run", f"it needs {check.needs}, which is not installed")
    if seconds <= 0:
        return Outcome("not run", "no time was left")
    check.prepare()
    limit = seconds if check.is_benchmark else min(seconds, HANG_SECONDS)
    status = _run_python(check.arguments, limit, log)
    output = log.read_text(errors="replace")
    last_lines = "\n".join(line[:200] for line in output.strip().splitlines()[-4:])
    if status is None and limit == seconds:
        return Outcome("not run", f"time ran out after {limit:.0f} s of it")
    if status != 0:
        cause = f"no end after {limit:.0f} s" if status is None else f"exit status {status}"
        return Outcome("FAILED", f"{cause}\n{last_lines}")
    try:
        return Outcome("passed", check.read(output))
    except RunError as error:
        return Outcome("FAILED", str(error))


def _run_python(arguments: list[str], seconds: float, log: Path) -> int | None:
    """The exit status, or None if it had to be ended. Its ranks and workers end with it, and free the device."""
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("w") as file:
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=offline, stdout=file, stderr=file, start_new_session=True)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _heading(device: str) -> list[str]:
    facts = provenance()
    return [
        f"vision-recipes check-device, commit {(facts['git_commit'] or 'unknown')}",
        ", ".join(f"{name} {version}" for name, version in facts["versions"].items()),
        f"{platform.platform()}, {usable_cores()} cores, {device}",
        "",
    ]


def _chosen(checks: list[Check], only: Sequence[str]) -> list[Check]:
    names = [check.name for check in checks]
    for name in only:
        if name not in names:
            raise UsageError(f'this device has no check named "{name}".{did_you_mean(name, names)}')
    return [check for check in checks if check.name in (only or names)]


def main(argv: Sequence[object] | None = None) -> str:
    """Returns the report."""
    options, started = parse_options(CheckOptions, argv), time.monotonic()
    kind, device = ("cpu", "no accelerator: --device cpu") if options.device == "cpu" else find_device()
    if options.device not in ("auto", kind):
        raise UsageError(f"--device {options.device} was asked for, and this machine has {device}")
    folder = Path(options.output_dir)
    folder.mkdir(parents=True, exist_ok=True)
    lines, counts = _heading(device), Counter[str]()
    print("\n".join(lines), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        checks = _chosen(checks_for(kind, torch.cuda.device_count(), Path(scratch)), options.only)
        for number, check in enumerate(checks, 1):
            begun, share = time.monotonic(), 1 if check.is_benchmark else BEFORE_BENCHMARKS
            outcome = run_check(check, started + 60 * options.minutes * share - begun, folder / f"{number}.log")
            counts[outcome.status] += 1
            start = f"{number:2} {check.name:15} {outcome.status:8}{time.monotonic() - begun:4.0f} s  "
            lines.append(start + textwrap.indent(outcome.words, " " * len(start)).lstrip())
            print(lines[-1], flush=True)
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    ending = ["", f"{summary}, in {(time.monotonic() - started) / 60:.1f} minutes."]
    if kind == "cpu":
        ending.append("NO GPU OR TPU WAS CHECKED. This ran on the CPU at a tiny size, and its speeds mean nothing.")
    report = "\n".join([*lines, *ending, ""])
    write_text(folder / "report.txt", report)
    print("\n".join(ending), f"The report to send is {folder / 'report.txt'}", sep="\n")
    if counts["FAILED"] or not counts["passed"]:
        raise RunError(f"{summary}: each check's whole output is in {folder}, under its number")
    return report


if __name__ == "__main__":
    exit_with(main)
