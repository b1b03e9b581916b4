"""Races our recipes and loaders against their peers, on the device that is here. See docs/performance.md.

python -m benchmarks.speed --cifar cifar10-jpeg --photos flowers
"""

import importlib.metadata
import importlib.util
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any, Literal

from benchmarks.cases import CASES, Case, Setting
from benchmarks.made_up import write_jpegs
from benchmarks.peak import report_device
from benchmarks.timing import Child, Device, Timing, time_in_turns
from util.cli import exit_with
from util.config import parse_options
from util.errors import RunError, UsageError, did_you_mean
from util.files import to_json, write_text
from util.options import option

GPU_ONLY = ("mae_base_jpeg", "cifar_fast")
HOST_ONLY = ("scale", "xla_loop")
GPU_SECONDS = 420  # no case starts later, so that the whole takes at most 8 minutes
ON_XLA = ("mae_base", "vit", "xla_loop")
COLUMNS = {
    "name": ("", "{}"),
    "images_per_second": ("Images/s", "{:,.1f}"),
    "batch_ms": ("ms a batch", "{:,.1f}"),
    "spread": ("Spread", "±{:.1%}"),
    "ratio": ("Ratio", "{:.2f}"),
    "memory_mb": ("Peak MB", "{:,.0f}"),
    "waiting": ("Waits for data", "{:.0%}"),
    "of_peak": ("Of peak", "{:.0%}"),
    "graphs": ("Graphs a step", "{:.2f}"),
    "set_up": ("Set-up s", "{:.1f}"),
    "warm_up": ("Compile and warm-up s", "{:.1f}"),
}


@dataclass(frozen=True)
class SpeedOptions:
    """Time our recipes and loaders against their peers."""

    cifar: str | None = option(None, "a folder with train/ and val/ of 32-pixel images; unset: made-up ones")
    photos: str | None = option(None, "a folder with train/ and val/ of photographs; unset: made-up ones")
    only: tuple[str, ...] = option((), f"these cases, of: {', '.join(CASES)}")
    device: str | None = option(None, "cpu or cuda; unset: a GPU if there is one")
    xla: bool = option(False, "time the models on XLA's device")
    precision: Literal["auto", "fp32", "tf32", "bf16"] = option("auto", "for both sides")
    rounds: int | None = option(None, "turns for each variant; unset: the case's own", low=1)
    trial: bool = option(False, "tiny sizes, which show only that everything runs")
    output: str | None = option(None, "also write the metrics to this JSON file")


def summarise(case: Case, timings: list[Timing], peak: float) -> list[dict[str, Any]]:
    """A ratio is the median over rounds, each against the first variant's time in the same round."""
    charged = case.batch / case.epoch if case.epoch else 0
    seconds = [[taken / case.batches + charged * timing.set_up for taken in timing.rounds] for timing in timings]
    return [
        {
            "name": variant.name,
            "images_per_second": case.batch / median(own),
            "batch_ms": 1000 * median(own),
            "spread": median(abs(taken - median(own)) for taken in own) / median(own),
            "ratio": median(first / taken for first, taken in zip(seconds[0], own, strict=True)),
            "memory_mb": timing.memory / 1e6,
            "waiting": sum(timing.waited) / sum(timing.rounds),
            "of_peak": case.flops * case.batch / median(own) / peak if case.flops else None,
            "graphs": timing.graphs / (case.batches * len(own)) or None,
            "set_up": timing.set_up,
            "warm_up": timing.warm_up,
            "rounds": timing.rounds,
        }
        for variant, timing, own in zip(case.variants, timings, seconds, strict=True)
    ]


def table(rows: list[dict[str, Any]]) -> str:
    shown = [key for key in COLUMNS if rows[0][key] is not None]
    cells = [[COLUMNS[key][0] for key in shown], *([COLUMNS[key][1].format(row[key]) for key in shown] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


def chosen_cases(options: SpeedOptions, kind: str) -> list[str]:
    for name in options.only:
        if name not in CASES:
            raise UsageError(f'there is no case named "{name}".{did_you_mean(name, CASES)}')
    has_xla = importlib.util.find_spec("torch_xla") is not None
    left_out = HOST_ONLY if kind == "cuda" else GPU_ONLY + ("xla_loop",) * (not has_xla)
    return list(options.only or (ON_XLA if options.xla else (name for name in CASES if name not in left_out)))


def _folder(given: str | None, stand_in: Path, count: int, size: tuple[int, int]) -> Callable[[], Path]:
    if given and not all((Path(given) / split).is_dir() for split in ("train", "val")):
        raise UsageError(f"{given} needs a train/ and a val/ folder, each with a folder for each class")
    return cache(lambda: Path(given).resolve() if given else write_jpegs(stand_in, count, size))


def _examine(device: Device, trial: bool) -> tuple[bool, str, str, str, float]:
    child = Child("the device", report_device, device, 64 if trial else None)
    try:
        return child.answer()
    finally:
        child.end()


def main(argv: Sequence[object] | None = None) -> dict[str, Any]:
    options, started = parse_options(SpeedOptions, argv), time.monotonic()
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("the benchmark needs transformers, which is one of the peers: pip install transformers")
    device = Device(options.device, options.xla, options.precision)
    is_host, kind, description, precision, peak = _examine(device, options.trial)
    device, names = replace(device, precision=precision), chosen_cases(options, kind)
    versions = {name: importlib.metadata.version(name) for name in ("torch", "torchvision", "timm", "transformers")}
    data = {"32-pixel images": options.cifar or "made up", "photographs": options.photos or "made up"}
    print(f"{description}, {precision}, matrix products at {peak / 1e9:,.0f} GFLOP/s")
    print("; ".join(f"{name}: {value}" for name, value in (versions | data).items()), flush=True)

    results: dict[str, Any] = {"device": description, "precision": precision, "peak": peak, **versions, "cases": {}}
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        small = _folder(options.cifar, scratch / "small", 200 if options.trial else 50_000, (32, 32))
        photos = _folder(options.photos, scratch / "photos", 20 if options.trial else 500, (375, 500))
        for name in names:
            if kind == "cuda" and not options.only and time.monotonic() - started > GPU_SECONDS:
                print(f"\n{name}: left out for lack of time. Run it with --only {name}")
                continue
            case = CASES[name](Setting(small, photos, scratch, is_host, kind == "cuda", options.trial))
            print(f"\n{name}: {case.title}. Batch {case.batch}\n", flush=True)
            place, rounds = replace(device, xla=device.xla or case.xla), options.rounds or case.rounds
            if case.xla and is_host and options.precision == "auto":
                place = replace(place, precision="fp32")  # as the recipes choose on XLA's CPU device
            try:
                timings = time_in_turns(
                    case.variants, place, case.batches, rounds, case.lead_in, is_host or not place.xla
                )
            except RunError as error:
                print(error, flush=True)  # the other cases' metrics are still worth having
                failed.append(name)
                continue
            results["cases"][name] = summarise(case, timings, peak)
            print(table(results["cases"][name]), flush=True)
            if options.output:
                write_text(Path(options.output), to_json(results, indent=2))
    print(f"\n{(time.monotonic() - started) / 60:.1f} minutes")
    if failed:
        raise RunError(f"these cases failed: {', '.join(failed)}")
    return results


if __name__ == "__main__":
    exit_with(main)
