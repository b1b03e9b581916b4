"""Where the data could be read in two ways, a refusal gives the flags for each. These tests follow them."""

import json
import sys
from pathlib import Path

import pytest
from layouts import advice, checked, png, put, put_masks, rows_of, shard, write
from support import command, train

from vision_recipes import api


def labels(**options):
    return [row[1] for row in rows_of(**options)]


def test_a_table_that_contradicts_the_class_folders():
    put("in", "part 1/1.png", "part 1/2.png", "part 2/3.png")
    write("in/my list.csv", "file,label", "1.png,a", "2.png,b", "3.png,a")
    by_table, by_folders = advice()
    assert (labels(**by_table), labels(**by_folders)) == (["a", "b", "a"], ["part 1", "part 1", "part 2"])


def test_a_table_that_agrees_with_the_class_folders_is_only_counted():
    put("in", "cat/1.png", "cat/2.png", "dog/3.png")
    write("in/list.csv", "file,label", "1.png,0", "2.png,0", "3.png,1")
    found, rows = checked()
    assert [row[1] for row in rows] == ["cat", "cat", "dog"] and list(found["unused"].values()) == [1]


def test_lists_of_splits_beside_class_folders():
    put("in", "cat/1.png", "cat/2.png", "dog/3.png")
    write("in/train.txt", "cat/1.png", "dog/3.png")
    write("in/test.txt", "cat/2.png")
    by_lists, by_folders = advice()
    assert rows_of(**by_lists) == [
        ("cat/1.png", "cat", "train"),
        ("dog/3.png", "dog", "train"),
        ("cat/2.png", "cat", "test"),
    ]
    assert {row[2] for row in rows_of(**by_folders)} == {"train"}


def test_a_table_of_numbers_for_a_flat_held_out_folder():
    put("in", "train/0/1.png", "train/1/2.png", "val/3.png", "val/4.png")
    write("in/val.csv", "site,path", "1,val/3.png", "0,val/4.png")
    by_table, by_folders = advice()
    assert (labels(**by_table), labels(**by_folders)) == (["0", "1", "1", "0"], ["0", "1"])


def test_a_list_of_held_out_images_alone_leaves_the_others_for_training():
    put("in", "cat/1.png", "cat/2.png", "dog/3.png")
    write("in/test.txt", "cat/2.png")
    assert [row[::2] for row in rows_of(**advice()[0])] == [
        ("cat/1.png", "train"),
        ("dog/3.png", "train"),
        ("cat/2.png", "test"),
    ]


def test_a_table_of_patients_beside_a_folder_for_each():
    put("in", *(f"p{patient}/{name}.png" for patient in range(4) for name in "ab"))
    write("in/labels.csv", "patient,diagnosis", *(f"p{patient},{patient % 2}" for patient in range(4)))
    assert set(labels(**advice()[0])) == {"p0", "p1", "p2", "p3"}


def test_a_folder_for_each_image_is_no_class():
    put("in", *(f"case{number}/scan.png" for number in range(24)))
    with pytest.raises(api.UsageError, match="24 different values for 24 images"):
        train("linprobe", "in", "run")
    assert api.check_data("in")["splits"]["train"]["per_class"] == {}


def test_splits_below_the_classes():
    put("in", "cat/train/1.png", "cat/test/2.png", "dog/train/3.png", "dog/test/4.png")
    [as_classes, _] = advice()
    assert [row[1:] for row in rows_of(**as_classes)] == [
        ("cat", "train"),
        ("dog", "train"),
        ("cat", "test"),
        ("dog", "test"),
    ]


def test_masks_beside_two_folders_of_images():
    put("in", "before/1.png", "after/1.png")
    put_masks("in", "label/1.png")
    assert rows_of(**advice()[0]) == [("after/1.png", "label/1.png", "train")]
    assert labels(task="single") == ["after", "before"]


def test_annotations_of_a_kind_that_is_not_read():
    put("in", "day/1.png", "night/2.png")
    write("in/instances.json", json.dumps({"images": [{"file_name": "day/1.png"}, {"file_name": "night/2.png"}]}))
    [by_folders] = advice()
    assert labels(**by_folders) == ["day", "night"]


def test_two_tables_that_could_be_the_list():
    put("in", "1.png", "2.png")
    write("in/coarse.csv", "file,label", "1.png,a", "2.png,b")
    write("in/fine.csv", "file,label", "1.png,c", "2.png,d")
    assert labels(**advice()[0]) == ["a", "b"]


@pytest.mark.parametrize(
    "files",
    [("small/1.png", "large/1.png"), ("a/x/1.png", "b/x/1.png"), ("x/1.png", "x/1.jpg"), ("a/1.png", "a/b/1.png")],
)
def test_an_id_that_fits_two_files(files):
    put("in", *files, *(file.replace("1", "2") for file in files))
    write("in/list.csv", "id,label", "1,a", "2,b")
    rows = rows_of(label_column="label", **advice(label_column="label")[0])
    assert [row[1] for row in rows] == ["a", "b"] and rows[1][0] == rows[0][0].replace("1", "2")


def test_two_masks_for_an_image():
    put("in/scans", "a.png", "b.png")
    put_masks("in/labels", *(f"{stem}_{kind}.png" for stem in "ab" for kind in ("coarse", "fine")))
    assert labels(**advice()[0]) == ["labels/a_coarse.png", "labels/b_coarse.png"]


def test_masks_that_are_a_class_after_all():
    put("in", "images/1.png", "masks/1.png")
    [as_classes] = advice(task="single")
    assert labels(task="single", **as_classes) == ["images", "masks"]


def test_two_folders_for_one_split():
    put("in", *(f"{split}/{name}/1.png" for split in ("train", "val", "valid") for name in "ab"))
    assert [row[0] for row in rows_of(**advice()[0])] == [
        "train/a/1.png",
        "train/b/1.png",
        "val/a/1.png",
        "val/b/1.png",
    ]


@pytest.mark.parametrize("name", ["p{0}/p{0}_{1}.png", "all/{0}_{1}.png", "p{0}/{1}.png", "c{2}/{0}-{1}.png"])
@pytest.mark.parametrize("bands", [("B02", "B8A"), ("red", "green", "yellow")])
def test_a_file_for_each_band(name, bands):
    put("in", *(name.format(image, band, image % 2) for image in range(4) for band in bands))
    stacked, apart = (api.check_data("in", **flags)["splits"]["train"] for flags in advice())
    assert (stacked["images"], len(stacked["mean"]), apart["images"]) == (4, len(bands), 4 * len(bands))
    assert stacked["per_class"] == ({"c0": 2, "c1": 2} if name.startswith("c") else {})


def test_files_without_a_suffix():
    put("in", "IM0001", "IM0002")
    assert rows_of(**advice()[0]) == [("IM0001", "train"), ("IM0002", "train")]


def test_blanks_among_flags():
    put("in", "1.png", "2.png", "3.png")
    write("in/list.csv", "file,cat,dog", "1.png,1,", "2.png,0,1", "3.png,1,0")
    negative, missing = (api.check_data("in", task="multilabel", **flags) for flags in advice(task="multilabel"))
    assert (negative["unlabelled"], missing["unlabelled"]) == (0, 1)


def test_a_named_task_is_trusted_with_names_that_join_others():
    put("in", "1.png", "2.png", "3.png")
    write("in/list.csv", "file,label", "1.png,cat", "2.png,dog", "3.png,cat dog")
    with pytest.raises(api.UsageError, match=r"--task multilabel.*--task single"):
        train("linprobe", "in", "run")
    assert labels(task="single") == ["cat", "dog", "cat dog"]


@pytest.mark.parametrize(
    ("data", "option", "value"),
    [
        *(("in", option, "name") for option in ("label_column", "path_column", "label_key", "group_column")),
        *(("in", option, "nothing/*.png") for option in ("images", "masks", "table")),
        ("in", "encoding", "gbk"),
        ("in", "blank", "negative"),
        ("a.tar", "images", "*.png"),
        ("a.tar", "path_column", "image"),
        (None, "table", "list.csv"),
    ],
)
def test_an_option_that_nothing_used_is_refused(data, option, value):
    put("in", "a/1.png", "b/2.png")
    shard("a.tar", {"1.png": png(0), "1.cls": b"a"})
    with pytest.raises(api.UsageError, match=f"--{option}"):
        api.check_data(data, **{option: value})


def test_a_run_says_how_it_read_the_data_and_what_it_left(photos, capsys):
    Path("in").mkdir()
    for name in ("train", "val"):
        Path("in", name).symlink_to(photos / name)
    write("in/notes.md", "Taken in May.")
    train("linprobe", "in", "run", "--max_steps 1")
    shown = capsys.readouterr().out
    assert "read as: --images '{split}/{label}/**/*.png'" in shown and "not used: 1 (" in shown and "notes.md" in shown


@pytest.mark.processes
@pytest.mark.skipif(sys.platform == "win32", reason="its consoles take any text")
def test_an_ascii_terminal_gets_escapes():
    put("in", "é/1.png", "b/2.png")
    done = command("-m", "vision_recipes", "check-data", "--data_path", "in", PYTHONIOENCODING="ascii")
    assert done.returncode == 0 and "\\xe9" in done.stdout, done.stderr
