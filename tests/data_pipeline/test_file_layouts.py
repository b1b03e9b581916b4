"""Folders, tables and shards. Each test image is one flat grey, which tells which file was read."""

import json

import numpy as np
import pytest
from layouts import contents, greys, inputs, make, notes, opened, png, shard
from PIL import Image

from data_pipeline.decoding.images import UnreadableImage
from util.errors import UsageError


def test_class_folders_match_torchvision(tmp_path):
    from torchvision.datasets import ImageFolder

    make(tmp_path, "b/2.png", "b/10.png", "B2/1.PNG", "10/1.png", "9/1.png", "é/1.png", "b/more/0.png")
    ours, theirs = opened(tmp_path), ImageFolder(tmp_path)
    assert list(ours.class_names) == theirs.classes
    assert [(ours.train.name(i), ours.train.labels[i]) for i in range(len(ours.train))] == theirs.samples
    assert ours.val is None


@pytest.mark.parametrize(
    ("train", "val"), [("train", "val"), ("Train", "Valid"), ("TRAINING", "validation"), ("train_set", "test_set")]
)
def test_a_class_keeps_its_label_when_val_lacks_another(tmp_path, train, val):
    make(tmp_path, f"{train}/a/1.png", f"{train}/b/1.png", f"{train}/c/1.png", f"{val}/a/1.png", f"{val}/c/1.png")
    assert contents(tmp_path) == ([(0, "a"), (1, "b"), (2, "c")], [(3, "a"), (4, "c")])


def test_val_is_preferred_to_test_and_an_unlabelled_test_is_not_scored(tmp_path):
    make(tmp_path / "x", "train/a/1.png", "train/b/1.png", "test/a/1.png", "val/b/1.png")
    assert contents(tmp_path / "x")[1] == [(3, "b")]
    make(tmp_path / "y", "train/a/1.png", "train/b/1.png", "test/1.png")
    assert contents(tmp_path / "y")[1] is None
    assert "has no labels" in notes(tmp_path / "y")


def test_a_class_only_in_val_is_refused_by_name(tmp_path):
    make(tmp_path, "train/roses/1.png", "train/tulips/1.png", "val/tulip/1.png")
    with pytest.raises(UsageError, match=r'lacks: "tulip"\. Did you mean "tulips"'):
        opened(tmp_path)


def test_both_unicode_spellings_of_a_class_are_one(tmp_path):
    make(tmp_path, "train/a/1.png", "train/caf\u00e9/1.png", "val/cafe\u0301/1.png")
    assert contents(tmp_path)[1] == [(2, "café")]


def test_litter_and_empty_classes_shift_no_label_and_are_reported_once(tmp_path):
    make(tmp_path, "a/1.png", "c/1.png", ".ipynb_checkpoints/1.png", "__MACOSX/a/._1.png", "a/._1.png", "c/._1.png")
    (tmp_path / "b").mkdir()
    assert contents(tmp_path) == ([(0, "a"), (1, "c")], None)
    assert [notes(tmp_path).count(word) for word in ("._*", "__MACOSX", ".ipynb_checkpoints", ": b/")] == [1] * 4


def test_a_class_may_be_called_train(tmp_path):
    make(tmp_path, "car/1.png", "test_tube/1.png", "train/1.png")
    assert contents(tmp_path) == ([(0, "car"), (1, "test_tube"), (2, "train")], None)


@pytest.mark.parametrize("inner", ["photos", "photos/photos", "photos/train", "train/images"])
def test_a_path_too_high_finds_the_only_data_set(tmp_path, inner):
    make(tmp_path / inner, "a/1.png", "b/1.png")
    assert contents(tmp_path) == ([(0, "a"), (1, "b")], None)


def test_a_path_above_several_things_is_refused_with_the_path_to_use(tmp_path):
    make(tmp_path, "flowers/train/a/1.png", "flowers/val/a/1.png", "screenshots/1.png")
    with pytest.raises(UsageError) as caught:
        opened(tmp_path)
    assert str(caught.value).endswith(f"give --data_path {tmp_path / 'flowers'}")


def test_held_out_images_are_never_taken_for_training_images(tmp_path):
    make(tmp_path, "val/a/1.png", "val/b/1.png")
    (tmp_path / "train").mkdir()
    with pytest.raises(UsageError, match="no train/ with images"):
        opened(tmp_path)


@pytest.mark.parametrize("names", [("1.png", "2.png"), ("all/1.png", "all/2.png"), ("1.png", "trip/day/2.png")])
def test_flat_and_nested_folders_are_unlabelled(tmp_path, names):
    assert contents(make(tmp_path, *names)) == ([(0, None), (1, None)], None)


def test_a_preview_beside_class_folders_does_not_cost_the_labels(tmp_path):
    make(tmp_path, "a/1.png", "a/2.png", "b/1.png", "b/2.png", "preview.png")
    assert contents(tmp_path)[0] == [(0, "a"), (1, "a"), (2, "b"), (3, "b")]


def test_links_are_followed_but_not_in_circles(tmp_path):
    make(tmp_path, "data/a/1.png", "elsewhere/1.png")
    (tmp_path / "data/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/a/up").symlink_to(tmp_path / "data")
    assert contents(tmp_path / "data")[0] == [(0, "a"), (1, "b")]


def test_an_unreadable_file_stays_listed_and_is_named_when_read(tmp_path):
    (make(tmp_path, "1.png") / "0.png").touch()
    images = opened(tmp_path).train
    assert len(images) == 2
    with pytest.raises(UnreadableImage, match=r"0\.png"):
        images.read(0)


@pytest.mark.parametrize(("peak", "warned"), [(4095, True), (60_000, False)])
def test_little_use_of_sixteen_bits_gets_a_warning(tmp_path, peak, warned):
    Image.fromarray(np.array([[0, peak]], np.uint16)).save(tmp_path / "scan.png")
    assert ("16-bit" in notes(tmp_path)) == warned


def test_wrong_paths_and_channels_say_what_to_do(tmp_path):
    make(tmp_path, "photos/1.png", "phone/1.heic")
    with pytest.raises(UsageError, match=r"Did you mean .*photos"):
        opened(tmp_path / "fotos")
    with pytest.raises(UsageError, match=r"no images.*1\.heic"):
        opened(tmp_path / "phone")
    with pytest.raises(UsageError, match="--in_chans is 13"):
        opened(tmp_path / "photos", channels=13)


def test_inputs_are_all_images_in_order_whatever_the_layout(tmp_path):
    make(tmp_path, "z.png", "train/a/1.png", "val/only here/1.png", "val/.hidden/1.png")
    assert greys(inputs(tmp_path, channels=3)) == [0, 1, 2]
    one = inputs(tmp_path / "z.png", channels=1)
    assert (one.name(0), one.read(0).shape) == (str(tmp_path / "z.png"), (1, 4, 4))


TABLE = "path,label,split\nimg/1.png,thé,train\nimg/é 2.png,cat,train\nimg/3.png,thé,val\n"


@pytest.fixture
def table(tmp_path):
    return make(tmp_path, "img/1.png", "img/é 2.png", "img/3.png") / "list.csv"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE.replace(",", ";").replace("\n", "\r\n").replace("/", "\\"),
        TABLE.replace(",", "\t").replace("\n", "\r"),
        "sep=;\n" + TABLE.replace(",", ";"),
        "My photos,,\n,,\n" + TABLE.replace("\n", "\n,,\n\n"),
        TABLE.replace(",", " , ").replace("path , label , split", "File Name,Species,Set"),
        TABLE.partition("\n")[2],
        ',Split,Class,File,Size\n0,Train,"thé",img/1.png,4\n1,Train,cat,"img/é 2.png",5\n2,Valid,thé,img/3.png,6',
    ],
    ids=["clean", "windows", "tabs", "sep", "title", "spaces", "no header", "pandas"],
)
def test_a_table_means_the_same_however_it_was_saved(table, text, encoding):
    table.write_bytes(text.encode(encoding))
    assert contents(table) == ([(0, "thé"), (1, "cat")], [(2, "thé")])
    assert greys(inputs(table, channels=3)) == [0, 1, 2]


def test_a_table_beside_an_unlabelled_folder_gives_it_labels_in_numeric_order(table):
    table.write_text("path,label\nimg/1.png,10\nimg/é 2.png,9.0\nimg/3.png,9\n", "utf-8")
    splits = opened(table.parent)
    assert (splits.class_names, splits.train.labels.tolist()) == (("9", "10"), [1, 0, 0])


def test_a_table_for_each_split_may_name_files_in_its_own_folder(tmp_path):
    make(tmp_path, "train/1.png", "train/2.png", "val/1.png")
    (tmp_path / "train.csv").write_text("file,label\n1.png,a\n2.png,b\n")
    (tmp_path / "val.csv").write_text("file,label\n1.png,b\n")
    assert contents(tmp_path) == ([(0, "a"), (1, "b")], [(2, "b")])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3.png", "4.png", 'line 4: there is no file "img/4.png"'),
        ("val", "maybe", 'line 4: the split is "maybe"'),
        ("thé,val", "dog,val", 'lacks: "dog"'),
        (".png", ".doc", "no column of image paths"),
    ],
)
def test_a_faulty_table_is_refused_with_the_place(table, old, new, message):
    table.write_text(TABLE.replace(old, new), "utf-8")
    with pytest.raises(UsageError, match=message):
        opened(table)


def test_shards_give_each_image_its_own_label(tmp_path):
    long = "folder.v2/" * 20
    shard(
        tmp_path / "x-train-00.tar", {"a.cls": b"10\n", "a.png": png(1), "._a.png": b"", "b.png": png(2), "b.cls": b"2"}
    )
    shard(tmp_path / "x-train-01.tar", {f"{long}a.png": png(3), f"{long}a.json": json.dumps({"label": 2}).encode()})
    shard(tmp_path / "x-val-00.tar", {"./a.png": png(4), "./a.cls": b"10"})
    train = [(1, "10"), (2, "2"), (3, "2")]
    assert contents(tmp_path) == (train, [(4, "10")])
    assert contents(tmp_path / "x-train-{00..01}.tar") == (train, None)
    assert greys(inputs(tmp_path, channels=1)) == [1, 2, 3, 4]


def test_a_damaged_member_is_named_with_its_shard(tmp_path):
    images = opened(shard(tmp_path / "0.tar", {"a.png": png(1)[:40]})).train
    with pytest.raises(UnreadableImage, match=r"0\.tar:a\.png"):
        images.read(0)


@pytest.mark.parametrize("length", [0, 600, 1024, 1100, 1600])
def test_a_shard_cut_anywhere_is_refused(tmp_path, length):
    file = shard(tmp_path / "0.tar", {"a.png": png(1), "b.png": png(2)})
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(UsageError, match=r"0\.tar is truncated"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("name", "mode", "members", "message"),
    [
        ("0.tar", "w:gz", {"a.png": png(1)}, "compressed"),
        ("0.tar", "w", {"a.left.png": png(1), "a.right.png": png(1)}, "two images in one sample"),
    ],
    ids=["gzip named tar", "two images"],
)
def test_unusable_shards_are_refused_with_the_cause(tmp_path, name, mode, members, message):
    shard(tmp_path / name, members, mode)
    with pytest.raises(UsageError, match=message):
        opened(tmp_path)
