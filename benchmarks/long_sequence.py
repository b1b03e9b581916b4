"""Does long-sequence pretraining help segmentation? See docs/results.md.

    python -m benchmarks.long_sequence --data_path camvid --ignore_index 11 --output_dir study

Started again, it continues. Pretraining sees only the training images, and each run is scored once, at its end.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import torch.nn.functional as F
from PIL import Image

import main_pretrain
import main_segment
from data_pipeline.opening import open_splits
from data_pipeline.options import MaskOptions, SourceOptions
from data_pipeline.purpose import Purpose
from data_pipeline.views import CentreView
from util.cli import exit_with
from util.config import parse_options
from util.files import write_picture, write_text
from util.options import option

_PATCH, _UNLABELLED = 8, 255
_BOTH = "--optimizer muon --precision fp32 --device cpu --eval_interval 100000 --log_interval 1000"
_PRETRAINING = f"--model mae_vit_micro_patch{_PATCH} --target hog --lr 4e-3 --batch_size 16 --min_crop 0.3 {_BOTH}"
# A linear head, since the conv head's own convolutions would hide what the backbone knows.
_SEGMENTING = f"--head linear --lr 2e-3 --batch_size 8 --min_scale 0.9 --max_scale 1.5 --balance {_BOTH}"


@dataclass(frozen=True)
class _StudyOptions(MaskOptions):
    """Segment after plain MAE, after long-sequence MAE, and from scratch."""

    data_path: str = option("", "images and masks, with a held-out split", required=True)
    output_dir: str = option("", "for the scaled data and the runs", required=True)
    size: tuple[int, ...] = option((96, 128), "the height and width that the data is scaled to", low=4 * _PATCH)
    pretraining_epochs: int = option(60, "of both kinds", low=1)
    epochs: int = option(15, "of segmentation", low=1)
    longer_epochs: int = option(45, "of a second run from scratch, for about the long sequences' total time", low=1)
    seeds: tuple[int, ...] = option((0, 1, 2), "each has its own pretraining", low=0)


@dataclass(frozen=True)
class _Masked(MaskOptions, SourceOptions):
    pass


def _scaled_copy(options: _StudyOptions, folder: Path) -> None:
    splits = open_splits(_Masked(data_path=options.data_path, ignore_index=options.ignore_index), Purpose("masks", 3))
    assert splits.masks is not None
    splits.masks.refuse_problems()
    size = options.size[0], options.size[-1]
    for split, images in (("train", splits.train), ("val", splits.held_out)):
        for index, row in enumerate(images.entries.tolist()):
            image = CentreView(size, squash=True)(images.read(index)[None])[0].permute(1, 2, 0)
            mask = F.interpolate(splits.masks.read(row)[None, None].float(), size, mode="nearest-exact")[0, 0]
            for part, pixels in (("images", image), ("masks", mask.where(mask >= 0, _UNLABELLED).byte())):
                write_picture(folder / split / part / f"{index:06}.png", Image.fromarray(pixels.numpy()))
    write_text(folder / "classes.txt", "\n".join(splits.class_names))


def _finished(recipe: Any, flags: str, folder: Path, *paths: object) -> dict[str, Any]:
    if (folder / "results.json").exists():
        return json.loads((folder / "results.json").read_text())
    return recipe.main([*flags.split(), *paths, "--resume", "auto", "--output_dir", folder])


def _arms(options: _StudyOptions, seed: int) -> dict[str, tuple[float, float]]:
    """Each one's mIoU and seconds.

    As in the paper, long sequences are the same patches of an image of twice the side, hidden in groups of 2×2.
    """
    root, (height, width), found = Path(options.output_dir), (options.size[0], options.size[-1]), {}
    data = "--data_path", root / "data"

    def schedule(epochs: int) -> str:
        return f"--seed {seed} --epochs {epochs} --warmup_epochs {epochs / 15}"

    def segment(name: str, epochs: int, *start: object) -> tuple[float, float]:
        flags = f"{_SEGMENTING} {schedule(epochs)} --input_size {height} {width} --ignore_index {_UNLABELLED}"
        results = _finished(main_segment, flags, root / f"{name}-seed{seed}", *data, *start)
        return results["miou"], sum(results["spent"].values())

    for name, shape in (
        ("plain", f"--input_size {height // 2} {width // 2}"),
        ("long", f"--input_size {height} {width} --mask_downsampling 2"),
    ):
        folder, flags = root / f"{name}-pretraining-seed{seed}", f"{_PRETRAINING} {shape}"
        spent = _finished(main_pretrain, f"{flags} {schedule(options.pretraining_epochs)}", folder, *data)["spent"]
        miou, seconds = segment(name, options.epochs, "--finetune", folder)
        found[name] = miou, seconds + sum(spent.values())
    for name, epochs in (("scratch", options.epochs), ("scratch-longer", options.longer_epochs)):
        found[name] = segment(name, epochs, "--model", f"vit_micro_patch{_PATCH}")
    return found


def main(argv: Sequence[object] | None = None) -> dict[str, list[float]]:
    options = parse_options(_StudyOptions, argv)
    if not (Path(options.output_dir) / "data/classes.txt").exists():
        _scaled_copy(options, Path(options.output_dir) / "data")
    by_seed, scores = [_arms(options, seed) for seed in options.seeds], {}
    print("| Start | mIoU by seed | Mean ± deviation | Minutes |\n|---|---|---|---|")
    for name in by_seed[0]:
        scores[name] = mious = [each[name][0] for each in by_seed]
        spread, minutes = stdev(mious) if mious[1:] else 0, mean(each[name][1] for each in by_seed) / 60
        print(f"| {name} | {', '.join(f'{m:.2f}' for m in mious)} | {mean(mious):.1f} ± {spread:.1f} | {minutes:.1f} |")
    return scores


if __name__ == "__main__":
    exit_with(main)
