"""What `make check-device` runs on each kind of device, and how it reads each outcome."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.made_up import write_jpegs, write_shards
from util.errors import RunError

RECIPES = {  # each one's metric, and the flags that it adds to its quickstart
    "pretrain": ("val_loss", ["--val_images", "256"]),
    "finetune": ("acc1", []),
    "linprobe": ("acc1", []),
    "cifar": ("acc1", []),
    "biggan": ("pixel_distance", ["--extractor", "none"]),
    "distill": ("val_loss", ["--val_images", "256"]),
    "adapt": ("rank", ["--val_images", "256"]),
    "segment": ("miou", []),
}
CASES = {"gpu": ("mae_base", "cifar_fast", "mae_base_jpeg"), "tpu": ("mae_base",), "cpu": ("mae_base",)}
ON_DEVICE = {"gpu": ["--device", "cuda"], "tpu": ["--xla"], "cpu": ["--device", "cpu"]}
AGREEMENT = 1e-4


@dataclass(frozen=True)
class Check:
    name: str
    arguments: list[str]  # Python's
    read: Callable[[str], str]  # from the command's output to the report's words. It raises RunError on a fault
    needs: str | None = None  # a package that is not always installed
    is_benchmark: bool = False
    prepare: Callable[[], object] = lambda: None  # writes its data


def checks_for(kind: str, gpus: int, scratch: Path) -> list[Check]:
    """The most telling come first, since time may run out."""
    device, steps = ON_DEVICE[kind], 2 if kind == "cpu" else 20
    checks = [_recipe(name, name, scratch / name, steps, device) for name in RECIPES]
    stopped = scratch / "pretrain"
    checks.append(_recipe("resume", "pretrain", stopped, 2 * steps, [*device, "--resume", str(stopped)]))
    checks.append(_streaming(scratch, steps, device))
    if kind != "tpu":  # which `fit` does not take
        flags = ["--public", "none", "--minutes", "0.3", "--train_images", "100", "--output_dir", str(scratch / "fit")]
        checks.append(Check("fit", ["-m", "vision_recipes", "fit", *flags, *device], partial(_fitted, scratch / "fit")))
    if kind != "cpu":
        layouts = {"as on the CPU": device}
        if kind == "tpu":
            layouts["--spmd"] = [*device, "--spmd"]
        elif gpus > 1:
            layouts["2 GPUs"] = [*device, "--nproc", "2"]
            layouts["2 GPUs, --fsdp"] = [*device, "--nproc", "2", "--fsdp"]
        checks += agreement_checks(layouts, scratch)
    if kind == "gpu":
        # Compiling five recipes would take all the time. The benchmark compiles too.
        tests = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/util/test_gpu.py", "-k", "not compiles"]
        checks.append(Check("GPU tests", tests, _last_line, needs="pytest"))
    size = ["--trial", "--rounds", "1"] if kind == "cpu" else ["--rounds", "3"]
    for case in CASES[kind]:
        file = scratch / f"{case}.json"
        command = ["-m", "benchmarks.speed", *device, *size, "--only", case, "--output", str(file)]
        checks.append(Check(case, command, partial(_rates, file), needs="transformers", is_benchmark=True))
    return checks


def _streaming(scratch: Path, steps: int, device: list[str]) -> Check:
    """Shards at a file:// URL take a bucket's way: through fsspec, into a cache of half their size."""
    shards = scratch / "shards"
    flags = ["--data_path", shards.as_uri(), "--max_cache_gb", "0.012", "--cache_dir", str(scratch / "cache")]
    streamed = _recipe("streaming", "pretrain", scratch / "streamed", steps, [*flags, *device])
    return replace(
        streamed, prepare=lambda: write_shards(write_jpegs(scratch / "photos", 64, (96, 96)), shards, 24, 128)
    )


def agreement_checks(layouts: dict[str, list[str]], scratch: Path) -> list[Check]:
    """Five steps in fp32 must give the same held-out loss as on the CPU."""
    exact, reference = ["--precision", "fp32"], scratch / "reference"
    checks = [_recipe("CPU's answer", "pretrain", reference, 5, [*exact, *ON_DEVICE["cpu"]])]
    for number, (name, flags) in enumerate(layouts.items()):
        folder = scratch / f"layout-{number}"
        arguments = _recipe(name, "pretrain", folder, 5, [*exact, *flags]).arguments
        checks.append(Check(name, arguments, partial(_agreement, folder, reference)))
    return checks


def _recipe(name: str, recipe: str, folder: Path, steps: int, flags: list[str]) -> Check:
    metric, own_flags = RECIPES[recipe]
    arguments = [f"main_{recipe}.py", "--config", "quickstart", "--effective_batch_size", "64", *own_flags, *flags]
    arguments += ["--max_steps", str(steps), "--output_dir", str(folder)]
    return Check(name, arguments, partial(_trained, folder, metric, steps))


def _results(folder: Path) -> dict:
    if not (folder / "results.json").exists():
        raise RunError(f"the {folder.name} run left no results.json")
    return json.loads((folder / "results.json").read_text())


def _trained(folder: Path, metric: str, steps: int, output: str) -> str:
    results = _results(folder)
    words = f"{results['steps']} steps on {results['hardware']} in {results['dtype']}, {metric} {results[metric]:.4g}"
    if results["xla_fallbacks"]:
        raise RunError(f"{words}; these fell back to the CPU: {', '.join(results['xla_fallbacks'])}")
    if results["steps"] != steps or not math.isfinite(results[metric]):
        raise RunError(words)
    return words


def _fitted(folder: Path, output: str) -> str:
    results = _results(folder)
    words = f"{results['estimate']['value']:.1f}% estimated from 100 labels, on {results['hardware']}"
    if not results["estimate"]["value"] > 40:  # guessing gives 10
        raise RunError(words)
    return words


def _agreement(folder: Path, reference: Path, output: str) -> str:
    found, expected = _results(folder), _results(reference)
    error = abs(found["val_loss"] / expected["val_loss"] - 1)
    words = f"val_loss on {found['hardware']} differs from the CPU's by {error:.1e}"
    if not error <= AGREEMENT:
        raise RunError(f"{words}, which is more than {AGREEMENT:.0e}")
    return words


def _last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def _rates(file: Path, output: str) -> str:
    results = json.loads(file.read_text())
    [rows] = results["cases"].values()
    lines = [f"{results['precision']}, matrix products at {results['peak'] / 1e9:,.0f} GFLOP/s"]
    for row in rows:
        peak = f", {row['of_peak']:.0%} of peak" if row["of_peak"] else ""
        rate = f"{row['images_per_second']:,.0f} images/s, {row['batch_ms']:,.1f} ms a batch"
        lines.append(f"{row['name']}: {rate}, ratio {row['ratio']:.2f}{peak}")
    return "\n".join(lines)
