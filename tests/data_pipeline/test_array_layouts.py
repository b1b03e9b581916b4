import pickle

import numpy as np
import pytest
from layouts import inputs, opened
from PIL import Image

from data_pipeline.stores import arrays
from util.errors import UsageError


def random_images(channels=3, height=16, width=24):
    return np.random.default_rng(0).integers(0, 256, (6, channels, height, width), np.uint8)


def pixels(images):
    return np.stack([images.read(index) for index in range(len(images))])


@pytest.fixture(params=["in memory", "mapped"])
def storage(request, monkeypatch):
    if request.param == "mapped":
        monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 0)


@pytest.mark.parametrize("shape", [(1, 16, 24), (3, 24, 16), (4, 16, 16), (13, 16, 24), (13, 8, 8)])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_channels_may_come_first_or_last(tmp_path, storage, shape, axes):
    images = random_images(*shape)
    np.save(tmp_path / "a.npy", images.transpose(axes))
    assert np.array_equal(pixels(opened(tmp_path / "a.npy").train), images)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.uint16) * 257,
        lambda x: (x.astype(np.uint16) * 257).astype(">u2"),
        lambda x: x.astype(np.int64),
        lambda x: x.astype(np.float32),
        lambda x: (x / 255).astype(np.float16),
        lambda x: x / 127.5 - 1,
        np.asfortranarray,
    ],
)
def test_every_value_type_gives_the_same_pixels(tmp_path, storage, convert):
    images = random_images(1)
    np.savez(tmp_path / "a.npz", images=convert(images[:, 0]))
    assert np.array_equal(pixels(opened(tmp_path / "a.npz").train), images)


def test_splits_share_one_value_range(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=np.linspace(-1, 1, 128).reshape(2, 8, 8), x_test=np.full((1, 8, 8), 0.2))
    assert (pixels(opened(tmp_path / "a.npz").val) == 153).all()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_array_is_pickled_by_path(tmp_path, monkeypatch, save):
    monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 0)
    images = random_images(3, 64, 64)
    save(tmp_path / "a.npz", labels=np.arange(6), images=images)
    splits = opened(tmp_path / "a.npz")
    splits.train.read(0)
    assert len(message := pickle.dumps(splits)) < images.size / 10
    assert np.array_equal(pixels(pickle.loads(message).train), images)


@pytest.mark.parametrize(
    "spell", [lambda y: y, lambda y: y[:, None], lambda y: y * 1.0, lambda y: np.eye(3)[y], lambda y: y.astype("S")]
)
def test_labels_keep_their_meaning_across_splits(tmp_path, spell):
    x, y = random_images(), np.array([2, 0, 1, 1, 0, 2])
    np.savez(tmp_path / "a.npz", x_train=x, y_train=spell(y), x_test=x[:2], y_test=spell(y[:2]))
    splits = opened(tmp_path / "a.npz")
    assert (splits.class_names, splits.train.labels.tolist()) == (("0", "1", "2"), y.tolist())
    assert splits.val.labels.tolist() == [2, 0]
    assert np.array_equal(pixels(inputs(tmp_path / "a.npz", channels=3)), np.concatenate([x, x[:2]]))


def test_labels_and_class_names_are_found_beside_the_images(tmp_path):
    np.save(tmp_path / "images.npy", random_images())
    np.save(tmp_path / "labels.npy", [0, 2, 0, 2, 2, 2])
    assert opened(tmp_path / "images.npy").train.labels.tolist() == [0, 1, 0, 1, 1, 1]
    np.save(tmp_path / "class_names.npy", ["sea", "ice", "land"])
    assert opened(tmp_path).class_names == ("sea", "land")


def test_grey_and_colour_convert_as_in_pillow(tmp_path, storage):
    images = random_images()
    grey = np.stack([Image.fromarray(image.transpose(1, 2, 0)).convert("L") for image in images])[:, None]
    np.save(tmp_path / "colour.npy", images)
    np.save(tmp_path / "grey.npy", grey)
    assert np.array_equal(pixels(opened(tmp_path / "colour.npy", channels=1).train), grey)
    assert np.array_equal(pixels(inputs(tmp_path / "grey.npy", channels=3)), grey.repeat(3, 1))
    with pytest.raises(UsageError, match=r"colour\.npy\[0\] has 3 channel\(s\), but 4"):
        opened(tmp_path / "colour.npy", channels=4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"images": np.full((2, 8, 8), np.inf)}, "infinity"),
        ({"images": np.linspace(-2, 2.6, 128).reshape(2, 8, 8)}, "from -2 to 2.6"),
        ({"images": np.linspace(0, 4, 128).reshape(2, 8, 8)}, "from 0 to 4"),
        ({"images": np.zeros((2, 784))}, r"shape \(2, 784\)"),
        ({"images": np.zeros((2, 8, 8, 8))}, "channels could be"),
        ({"images": random_images(), "masks": random_images()}, "several arrays of images"),
        ({"images": random_images(), "labels": np.arange(5)}, "each of 6 images"),
        ({"images": random_images(), "labels": np.linspace(0, 1, 6)}, "--task regression"),
        ({"images": random_images(), "labels": np.array([{}] * 6)}, "pickled objects"),
    ],
)
def test_ambiguous_arrays_are_refused_with_the_cause(tmp_path, content, message):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(UsageError, match=message):
        opened(tmp_path / "a.npz")


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez)])
def test_a_truncated_array_is_named(tmp_path, name, save):
    save(tmp_path / name, random_images())
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-500])
    with pytest.raises(UsageError, match=f"{name} is truncated"):
        opened(tmp_path / name)


def test_twelve_bit_values_get_a_warning(tmp_path):
    np.save(tmp_path / "a.npy", random_images().astype(np.uint16) * 16)
    assert any("little of the 16-bit range" in note for note in opened(tmp_path).account.notes)
