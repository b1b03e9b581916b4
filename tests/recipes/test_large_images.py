"""Segmenting images that are far larger than the window."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score
from support import checkpoint, main

from data_pipeline.segmentation import crops
from data_pipeline.segmentation.masks import Masks

FLAGS = "--model smallnet --model_fields widths=8,8 --head_width 8 --input_size 16 --batch_size 2 --warmup_epochs 0"


def write(sizes, classes=3):
    rng = np.random.default_rng(0)
    for split, shapes in (("train", sizes), ("val", [(40, 50)])):
        for index, shape in enumerate(shapes):
            mask = rng.integers(0, classes, shape).astype(np.uint8 if classes < 256 else np.uint16)
            for kind, pixels in (("images", (40 + 80 * mask).astype(np.uint8)), ("masks", mask)):
                Path(f"data/{split}/{kind}").mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(f"data/{split}/{kind}/{index}.png")


def segment(folder, flags=""):
    return main("segment", f"--data_path data --output_dir {folder} {FLAGS} --epochs 2 {flags}")


@pytest.mark.parametrize(
    ("sizes", "windows"),
    [([(64, 64), (32, 32)], 20), ([(4, 160), (16, 32)], 12), ([(16, 16), (12, 20), (19, 19), (5, 5)], 4)],
)
def test_an_epoch_has_the_steps_of_the_same_pixels_in_tiles(sizes, windows):
    write(sizes)
    assert segment("run")["steps"] == 2 * windows // 2


def test_a_large_image_is_decoded_once_and_trains_as_if_it_were_decoded_for_each_crop(monkeypatch):
    write([(64, 48), (32, 32), (16, 16)])
    reads, read = [], Masks.read
    monkeypatch.setattr(Masks, "read", lambda self, entry: reads.append(entry) or read(self, entry))
    segment("kept")
    kept = len(reads)
    monkeypatch.setattr(crops, "_MOST_BYTES", 0)
    segment("decoded")
    assert kept < 12 and len(reads) - kept > 2 * (12 + 4)
    torch.testing.assert_close(checkpoint("kept")["model"], checkpoint("decoded")["model"], rtol=0, atol=0)


def test_a_run_that_stops_within_an_epoch_of_crops_goes_on_exactly():
    write([(64, 48), (32, 32)])
    segment("whole")
    segment("run", "--max_steps 3")
    segment("run", "--resume auto --max_steps 16")
    torch.testing.assert_close(checkpoint("run")["model"], checkpoint("whole")["model"], rtol=0, atol=0)


@pytest.mark.parametrize("classes", [3, 300])
def test_scoring_in_bands_counts_what_scikit_learn_does(classes):
    write([(64, 64)], classes)
    results = segment("run", "--ignore_index 1")
    main("predict", "--checkpoint run --input data/val/images --output found")
    truth, said = (np.array(Image.open(f"{folder}/0.png")) for folder in ("data/val/masks", "found"))
    assert results["miou"] == pytest.approx(100 * jaccard_score(truth[truth != 1], said[truth != 1], average="macro"))
