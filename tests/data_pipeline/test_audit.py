import json
import os

import numpy as np
import pytest
import tifffile
from layouts import opened
from PIL import Image
from support import main

from data_pipeline.audit import audit, contact_sheet


def write(root, pictures):
    for name, pixels in pictures.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name)


def noise(seed, height=6):
    return np.random.default_rng(seed).integers(0, 256, (height, 8, 3), np.uint8)


def test_counts_sizes_and_statistics_match_numpy(tmp_path):
    train = {"train/a/1.png": noise(0), "train/a/2.png": noise(1, 20) // 2, "train/b/1.png": noise(2)}
    write(tmp_path, {**train, "val/b/1.png": noise(3)})
    result = audit(opened(tmp_path))
    found = json.loads(json.dumps(result.as_dict()))["splits"]
    values = np.concatenate([pixels.reshape(-1, 3) for pixels in train.values()]) / 255
    assert found["train"]["mean"] == pytest.approx(values.mean(0))
    assert found["train"]["std"] == pytest.approx(values.std(0))
    assert found["train"]["sizes"] == {"6×8": 2, "20×8": 1}
    assert (found["train"]["per_class"], found["val"]["per_class"]) == ({"a": 2, "b": 1}, {"a": 0, "b": 1})
    assert result.problems == [] and "No problems" in result.report()


def test_leaks_conflicts_and_unreadable_files_are_listed_by_name(tmp_path):
    write(tmp_path, {"train/a/leak.png": noise(0), "val/a/leaked.bmp": noise(0)})
    write(tmp_path, {"train/a/this.png": noise(1), "train/b/that.tif": noise(1)})
    write(tmp_path, {"train/b/twin.png": noise(2), "train/b/twin2.png": noise(2)})
    (tmp_path / "val/a/void.jpg").touch()
    result = audit(opened(tmp_path))
    unreadable, leak, conflict = result.problems
    assert "void.jpg" in unreadable
    assert all(word in leak for word in ("both splits", "leak.png", "leaked.bmp"))
    assert all(word in conflict for word in ("labels", "this.png (a)", "that.tif (b)"))
    assert all(problem in result.report() for problem in result.problems)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 13])
def test_the_contact_sheet_shows_the_images_for_any_channel_count(tmp_path, channels, labelled):
    images = np.stack([np.full((channels, 16, 64), grey, np.uint8) for grey in (61, 122, 183)])
    np.savez(tmp_path / "a.npz", images=images, **({"labels": [0, 1, 1]} if labelled else {}))
    sheet = np.asarray(contact_sheet(opened(tmp_path)))
    assert all((sheet == grey).all(-1).sum() >= 96 * 24 for grey in (61, 122, 183))


def test_floating_point_bands_in_a_folder_whose_name_is_not_utf8_are_checked_in_their_own_units(tmp_path, capsys):
    values = np.random.default_rng(0).normal(300, 40, (4, 6, 8, 5)).astype(np.float32)
    for number, bands in enumerate(values):
        folder = tmp_path / "data" / os.fsdecode([b"caf\xe9", "猫".encode()][number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / f"{number}.tif", bands, photometric="minisblack", planarconfig="contig")
    found = main("check_data", "--data_path data --strict")["splits"]["train"]
    assert found["mean"] == pytest.approx(values.mean((0, 1, 2), np.float64))
    assert found["std"] == pytest.approx(values.std((0, 1, 2), np.float64))
    assert found["per_class"] == {r"caf\xe9": 2, "猫": 2}
    assert "the labels are from folder names" in capsys.readouterr().out
