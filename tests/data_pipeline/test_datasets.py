"""A user's own Dataset as the data."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import TINY_KEYWORDS, assert_same_run, checkpoint, log_lines, main
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from data_pipeline.draws import Draws
from data_pipeline.loading.batches import BatchMaker, images_and_labels
from data_pipeline.opening import open_splits
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Purpose
from data_pipeline.readers.datasets import given_data
from data_pipeline.views import CentreView
from vision_recipes import api

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 6, 8, 3), np.uint8)
CLASSIFIER = TINY_KEYWORDS["finetune"]


def opened(data, val=None, *, channels=None, deep=None, labels="classes", **options):
    options = SourceOptions(data_path=given_data(data), val_data=None if val is None else given_data(val), **options)
    return open_splits(options, Purpose(labels, channels, deep))


def read(images):
    return images.batch(np.arange(len(images))).permute(0, 2, 3, 1).numpy()


def named(splits, images=None):
    return [splits.class_names[label] for label in (images or splits.train).labels]


class Counting(torch.utils.data.Dataset):
    def __init__(self, labels, **listed):
        self.given, self.asked = labels, set()
        vars(self).update(listed)

    def __len__(self):
        return len(self.given)

    def __getitem__(self, index):
        self.asked.add(index)
        return PIXELS[index], self.given[index]


@pytest.mark.parametrize(
    "form",
    [
        Image.fromarray,
        lambda pixels: pixels.transpose(2, 0, 1),
        lambda pixels: pixels.astype(np.int64),
        lambda pixels: pixels.astype(np.float32),
        lambda pixels: pixels / 255,
        lambda pixels: torch.tensor(pixels),
        lambda pixels: transforms.ToTensor()(pixels).requires_grad_(),
        lambda pixels: (pixels,),
        lambda pixels: {"id": 3, "Image": Image.fromarray(pixels).convert("RGBA")},
        lambda pixels: {"scan": pixels, "note": "text"},
    ],
)
def test_bytes_in_any_form_are_read_as_those_bytes(form):
    splits = opened(list(map(form, PIXELS)))
    assert read(splits.train).dtype == np.uint8 and not splits.account.notes
    np.testing.assert_array_equal(read(splits.train), PIXELS)


def test_grey_and_colour_convert_as_in_pillow():
    grey = np.stack([Image.fromarray(pixels).convert("L") for pixels in PIXELS])
    np.testing.assert_array_equal(read(opened(PIXELS, channels=1).train)[..., 0], grey)
    np.testing.assert_array_equal(read(opened(grey).train)[..., 0], grey)
    np.testing.assert_array_equal(read(opened(grey, channels=3).train), grey[..., None].repeat(3, axis=3))


def test_other_values_keep_their_precision_or_are_scaled_aloud_or_refused():
    centred, standardised, wide = PIXELS / 127.5 - 1, (PIXELS - 120.0) / 58, PIXELS.astype(np.uint16) * 16
    np.testing.assert_allclose(read(opened(standardised).train), standardised, rtol=1e-6)
    np.testing.assert_allclose(read(opened(wide).train), wide / 65535, rtol=1e-6)
    as_bytes = opened(centred, deep=False)
    np.testing.assert_array_equal(read(as_bytes.train), PIXELS)
    assert "-1 as black and 1 as white" in as_bytes.account.notes[0]
    with pytest.raises(api.UsageError, match="8 bits cannot show"):
        opened(standardised, deep=False)
    with pytest.raises(api.UsageError, match="holds 8 bits, but other images of the data hold floats"):
        opened(standardised, PIXELS[:9], labels="optional")
    for faint in (PIXELS * 1e-9, PIXELS // 16 * 1.0):  # near whole numbers, and yet no bytes
        np.testing.assert_allclose(read(opened(faint).train), faint, rtol=1e-6)


@pytest.mark.parametrize(("odd", "message"), [(PIXELS[1] * 1.0, "one scale"), (PIXELS[1] * np.nan, "NaN")])
def test_an_item_that_was_not_probed_is_held_to_the_scale_of_the_others(odd, message):
    images = opened([odd if index == 1 else pixels / 255 for index, pixels in enumerate(PIXELS)]).train
    with pytest.raises(api.UsageError, match=rf"dataset\[1\].*{message}"):
        read(images)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DataLoader(PIXELS), "give its .dataset"),
        (iter(PIXELS), "cannot be read by index"),
        ({"train": PIXELS}, "give one split"),
        ([], "empty"),
        (PIXELS[0], "one image or several"),
        (["a.png"], 'files that are not in .* "a.png"'),
        ([{"left": PIXELS[0], "right": PIXELS[1]}], "path_column"),
        ([(pixels, pixels) for pixels in PIXELS], "a label is a number, a name or a list"),
        ([(pixels, index / 7) for index, pixels in enumerate(PIXELS)], "--lenient_data"),
        (Counting([0, 5], classes=["a", "b"]), "has the label 5, but 2 class names"),
        (ConcatDataset([Counting([0], classes=["a"]), Counting([0], classes=["b"])]), "different classes"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(data, message):
    with pytest.raises(api.UsageError, match=message):
        opened(data)


def test_listed_labels_spare_the_reading_and_keep_their_names_through_a_subset():
    labels = [2, 0] * 20
    data = Counting(labels, targets=torch.tensor(labels), classes=["zebra", "unseen", "ant"])
    splits = opened(Subset(data, range(39, 0, -1)))
    assert splits.class_names == ("zebra", "unseen", "ant") and splits.train.labels.tolist() == labels[:0:-1]
    assert len(data.asked) == 16


def test_a_list_of_labels_that_the_items_contradict_is_never_used():
    assert named(opened(Counting([1, 0] * 20, targets=[0, 1] * 20))) == ["1", "0"] * 20
    images = opened(Counting([0, 0, *[0, 1] * 19], targets=[0, 1] * 20)).train
    with pytest.raises(api.UsageError, match=r"dataset\[1\] has the label 0, but its Dataset lists 1"):
        read(images)


def test_labels_may_be_tensors_names_or_one_hot():
    numbers = torch.arange(40) % 3
    for labels in (numbers, numbers[:, None].float(), torch.eye(3)[numbers]):
        assert opened(TensorDataset(torch.tensor(PIXELS), labels)).train.labels.tolist() == numbers.tolist()
    assert named(opened(Counting(["b", "a"] * 3))) == ["b", "a"] * 3


def test_a_hugging_face_dataset_gives_its_class_names_without_decoding_its_images(monkeypatch):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(img=datasets.Image(), kind=datasets.ClassLabel(names=["zebra", "ant"]))
    columns = {"img": list(map(Image.fromarray, PIXELS)), "kind": [0, 0, 1, 1] * 10}
    data = datasets.Dataset.from_dict(columns, features).select(range(39, -1, -1))
    decode, decoded = datasets.Image.decode_example, set()
    monkeypatch.setattr(
        datasets.Image, "decode_example", lambda self, value, **_: decoded.add(value["bytes"]) or decode(self, value)
    )
    splits = opened(data)
    assert len(decoded) == 16 and named(splits) == ["ant", "ant", "zebra", "zebra"] * 10
    for formatted in (data, data.with_format("torch"), data.with_format("numpy")):
        np.testing.assert_array_equal(read(opened(formatted).train), PIXELS[::-1])


def test_held_out_labels_mean_what_the_training_labels_do():
    train = Counting([0, 1, 2] * 3, classes=["c", "b", "a"])
    for val in (Counting([1, 0], classes=["c", "a"]), Counting([2, 0]), Counting(["a", "c"])):
        splits = opened(train, val)
        assert named(splits, splits.val) == ["a", "c"]
    raw = opened(train, Counting(["a", "c"]), labels="values")
    assert raw.raw_labels.take(raw.val.entries).texts() == ["a", "c"]
    with pytest.raises(api.UsageError, match='lacks: "d"'):
        opened(train, Counting(["a", "d"]))


def test_datasets_train_the_same_weights_as_the_folders_that_they_read(photos):
    train, val = (ImageFolder(photos / split, transforms.ToTensor()) for split in ("train", "val"))
    api.finetune(photos, output_dir="folders", max_steps=3, **CLASSIFIER)
    api.finetune(train, val_data=val, output_dir="datasets", max_steps=3, **CLASSIFIER)
    api.finetune(photos / "train", val_data=photos / "val", output_dir="paths", max_steps=3, **CLASSIFIER)
    assert_same_run("datasets", "folders")
    assert_same_run("paths", "folders")


def noisy(image):
    noise = torch.randint(9, (1,)).item() + np.random.randint(9) + random.randrange(9)
    return np.asarray(image) // 2 + noise


def test_random_transforms_are_drawn_anew_in_each_epoch_and_a_generator_of_their_own_is_reported(photos):
    images = opened(ImageFolder(photos / "val", noisy)).train
    batches = BatchMaker(images, CentreView((16, 16), 1.0), images_and_labels, substitute=False)
    first, again, second = (batches[Draws(0, epoch, np.arange(13))][0][0] for epoch in (0, 0, 1))
    assert images.store.is_random and torch.equal(first, again) and not torch.equal(first, second)
    generator = np.random.default_rng()
    unseeded = opened(ImageFolder(photos / "val", lambda image: generator.permutation(np.asarray(image))))
    assert "cannot be repeated" in unseeded.account.notes[0]


def test_a_run_on_random_transforms_resumes_exactly_and_knows_its_own_dataset(photos, capsys):
    def data():
        return ImageFolder(photos / "train", noisy)

    whole = api.finetune(data(), output_dir="whole", **CLASSIFIER)
    api.finetune(data(), output_dir="run", max_steps=8, num_workers=1, **CLASSIFIER)
    with pytest.raises(api.UsageError, match=r"give that to vision_recipes\.api again"):
        main("finetune", "--resume run")
    api.finetune(data(), output_dir="run", resume="auto", num_workers=0)
    assert_same_run("run", "whole")
    assert checkpoint("run")["architecture"]["input_size"] in ([16, 16], (16, 16)) and len(log_lines("run")) == 2
    held = Path("run/held_out.txt").read_text().split()
    assert len(held) == 5 and all((photos / "train" / name).is_file() for name in held)

    own = api.finetune(data(), finetune="run/checkpoint-last.pth", eval=True, precision="fp32")
    assert (own["scored_on"], own["acc1"]) == (whole["scored_on"], whole["acc1"])
    assert "warning" not in capsys.readouterr().err
    other = api.finetune(ImageFolder(photos / "train"), finetune="run", eval=True)
    _, *rows = Path(other["output_dir"], "predictions.csv").read_text().splitlines()
    assert [row.split(",")[0] for row in rows] == [f"{photos}/train/{name}" for name in held]


class Turned(Counting):
    def __getitem__(self, index):
        turns = random.randrange(4)
        return np.rot90(PIXELS[index, :, :6], turns), turns


def test_labels_that_change_with_a_random_transform_are_refused_where_they_are_needed():
    with pytest.raises(api.UsageError, match="changes with its random transform"):
        opened(Turned(range(40)))
    assert opened(Turned(range(40)), labels="optional").train.labels is None


def test_a_listed_label_that_is_missing_does_not_stop_pretraining():
    labels = [np.nan if index == 1 else float(index % 2) for index in range(40)]
    np.testing.assert_array_equal(read(opened(Counting(labels, targets=labels), labels="optional").train), PIXELS)
