"""Tables as people publish them, labels that are not classes, and data that is opened to be scored."""

import csv
import json
import os
import random
import time

import numpy as np
import pytest
from layouts import contents, greys, inputs, make, notes, opened, png, shard, write
from support import train

from data_pipeline.readers.fetch import download
from models.errors import ModelError
from util.errors import UsageError
from util.text import decode

PAIRS = [(0, "a"), (1, "b"), (2, "a")]


def listed(root, labels, header="path,label"):
    """A table beside one image for each label."""
    make(root, *(f"img/{n:02}.png" for n in range(len(labels))))
    return write(root / "list.csv", header, *(f"img/{n:02}.png,{label}" for n, label in enumerate(labels)))


@pytest.mark.parametrize("folder", ["train_images", "train", "train/train", "images", "photos"])
@pytest.mark.parametrize("ids", [("x1", "x2", "x3"), ("0", "1", "2"), ("a.1", "a.2", "a.3")])
def test_ids_without_a_suffix_find_their_images(tmp_path, folder, ids):
    make(tmp_path / folder, f"{ids[0]}.png", f"{ids[1]}.JPG", f"{ids[2]}.png")
    write(tmp_path / "train.csv", "id_code,diagnosis", *map("{},{}".format, ids, "aba"))
    assert contents(tmp_path, "classes") == contents(tmp_path / "train.csv", "classes") == (PAIRS, None)
    assert opened(tmp_path).label_source == f'column "diagnosis" of {tmp_path / "train.csv"}'


def test_labels_that_are_also_ids_are_not_taken_for_the_images(tmp_path):
    make(tmp_path, *(f"images/{n}.png" for n in range(6)))
    write(tmp_path / "labels.csv", "label,id", *(f"{n % 2},{n}" for n in range(6)))
    assert contents(tmp_path)[0] == [(n, str(n % 2)) for n in range(6)]


@pytest.mark.parametrize("test_folder", ["test", "test/test", "test/unknown"])
def test_kaggles_test_set_and_sample_submission_are_not_held_out_data(tmp_path, test_folder):
    make(tmp_path, "train/1.png", "train/2.png", "train/3.png", f"{test_folder}/1.png", f"{test_folder}/2.png")
    write(tmp_path / "train.csv", "id,site,target", "1,a,a", "2,a,b", "3,b,a")
    write(tmp_path / "test.csv", "id,site", "1,a", "2,b")
    write(tmp_path / "sample_submission.csv", "id,target", "1,a", "2,a")
    assert contents(tmp_path, "classes") == (PAIRS, None)
    with pytest.raises(UsageError, match=r"no label|no held-out"):
        opened(tmp_path, "classes", scoring=True)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_metadata_in_each_split_gives_what_hugging_face_reads(tmp_path, suffix):
    datasets = pytest.importorskip("datasets")
    root = make(tmp_path / "set", "train/1.png", "train/sub/2.png", "train/3.png", "test/1.png")
    for split, rows in {"train": {"1.png": "a", "sub/2.png": "b", "3.png": "a"}, "test": {"1.png": "b"}}.items():
        as_json = [json.dumps({"file_name": name, "label": label}) for name, label in rows.items()]
        as_csv = ["file_name,label", *map(",".join, rows.items())]
        write(root / split / f"metadata.{suffix}", *(as_csv if suffix == "csv" else as_json))
    from datasets.packaged_modules.imagefolder.imagefolder import ImageFolder

    files = {split: [str(file) for file in (root / split).rglob("*.*")] for split in ("train", "test")}
    builder = ImageFolder(data_files=datasets.data_files.DataFilesDict.from_patterns(files), cache_dir="cache")
    builder.download_and_prepare()
    theirs = [[(row["image"].getpixel((0, 0)), row["label"]) for row in builder.as_dataset(s)] for s in files]
    assert list(contents(root, "classes")) == theirs == [PAIRS, [(3, "b")]]
    splits = opened(root)
    assert (splits.train.lasting_names()[1], splits.val.lasting_names()[0]) == ("train/sub/2.png", "test/1.png")


@pytest.mark.parametrize("name", ["2.png", "two words.png"])
def test_openmmlab_lists_are_read_from_meta(tmp_path, name):
    make(tmp_path, "train/1.png", f"train/{name}", "val/1.png")
    write(tmp_path / "meta/train.txt", "1.png 10", f"{name}  2 ")
    write(tmp_path / "meta/val.txt", "1.png 10")
    write(tmp_path / "README.txt", "See 1.png for an example.")
    for path in (tmp_path, tmp_path / "meta", tmp_path / "meta/{train,val}.txt"):
        assert contents(path, "classes") == ([(0, "10"), (1, "2")], [(2, "10")])


@pytest.mark.parametrize("header", ["path,site,species", "path,class,category", "path,label 1,label 2"])
def test_a_doubt_about_the_labels_is_refused_with_the_candidates_and_settled_by_a_flag(tmp_path, header):
    table, (_, first, second) = listed(tmp_path, ["x,a", "x,b", "y,a"], header), header.split(",")
    for path in (table, tmp_path):
        with pytest.raises(UsageError, match=f'"{first}", "{second}".*--label_column'):
            opened(path, "classes")
        assert contents(path, "classes", label_column=second.upper())[0] == PAIRS
        assert contents(path, "classes", label_column="3")[0] == PAIRS
        assert contents(path, "optional")[0] == [(0, None), (1, None), (2, None)]
    with pytest.raises(UsageError, match=f'no such column.*"{first}"'):
        opened(table, "classes", label_column="kind")


def test_a_doubt_about_the_images_is_refused_with_the_candidates_and_settled_by_a_flag(tmp_path):
    table = make(tmp_path, "1.png", "2.png", "3.png", "4.png") / "t.csv"
    write(table, "left,right,label", "1.png,3.png,a", "2.png,4.png,b")
    with pytest.raises(UsageError, match=r'"left", "right".*--path_column'):
        opened(table, "classes")
    assert contents(table, path_column="right")[0] == [(2, "a"), (3, "b")]
    write(table, "mask,image,label", "1.png,3.png,a", "2.png,4.png,b")
    assert contents(table)[0] == [(2, "a"), (3, "b")]


def test_a_named_column_of_ids_beats_a_column_of_other_files(tmp_path):
    make(tmp_path, "images/a1.png", "images/a2.png", "thumbnails/1.png", "thumbnails/2.png")
    table = write(tmp_path / "t.csv", "small,scan,label", "thumbnails/1.png,a1,a", "thumbnails/2.png,a2,b")
    assert contents(table, path_column="scan")[0] == PAIRS[:2]


@pytest.mark.parametrize("header", ["Photo.ID,Species.Name", "0,1", ",label", "Export of 2024/01/02", "Bild 1,Art"])
def test_an_unusual_header_is_not_taken_for_data(tmp_path, header):
    assert contents(listed(tmp_path, "aba", header), "classes")[0] == PAIRS


def test_a_stray_spelling_among_numbered_classes_is_pointed_out(tmp_path):
    assert '"about 0"' in notes(listed(tmp_path, ["0", "1", "about 0"]))


@pytest.mark.parametrize("names", [["0", "1", "\N{FULLWIDTH DIGIT ZERO}"], ["Cat", "cat", "dog"]])
def test_two_spellings_of_a_name_are_refused_unless_they_are_letters(tmp_path, names):
    with pytest.raises(UsageError, match=r"differ only in.*--lenient_data"):
        opened(listed(tmp_path, names))
    assert len(opened(listed(tmp_path, names), lenient_data=True).class_names) == 3
    assert opened(listed(tmp_path, "aAb")).class_names == ("A", "a", "b")


def test_a_named_column_beats_class_folders(tmp_path):
    make(tmp_path, "part1/1.png", "part1/2.png", "part2/3.png")
    write(tmp_path / "t.csv", "path,dx", "part1/1.png,a", "part1/2.png,b", "part2/3.png,a")
    assert opened(tmp_path, images="{label}/*").class_names == ("part1", "part2")
    assert contents(tmp_path, label_column="dx")[0] == PAIRS


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["path,label", "1.png,a", '2.png,"b', "3.png,a"], 'line 3: a " is not closed'),
        (["path,label", '1.png,"a', '2.png,b"', "3.png,a"], 'line 2: a " is not closed'),
        (["path,label", "1.png,a", '"2.png,b', "3.png,a"], 'line 3: a " is not closed'),
        (["path,label", '1.png,"a', *["3.png,a"] * 20_000], 'line 2: a " is not closed'),
        (["path,label", "1.png,shark, white", "2.png,shark, tiger"], "line 2 has 3 cells"),
        (["path,kind", "1.png,cat", "2.png,shark, tiger"], "line 3 has 3 cells"),
        (["1.png,cat", "2.png,shark, tiger", "3.png,cat"], "line 2 has 3 cells"),
        (["path,label,site", "1.png,a,x", "2.png,x", "3.png,b,y"], "line 3 has 2 cells"),
        (["path,label", "1.png,a", "2.png,b", "./1.png,b"], r'line 4: .*1.png is labelled "b", and "a" too.*line 2'),
        (["path,label,split", "1.png,a,train", "2.png,b,train", "1.png,a,val"], r"line 4.*val split.*line 2"),
        (["9.png,a", "1.png,a", "2.png,b"], 'line 1: there is no file "9.png"'),
        (["9,a", "1,a", "2,b"], 'line 1: there is no file "9"'),
        (["f00d,a", "1,a", "2,b"], 'line 1: there is no file "f00d"'),
        (["0a4e1a29ffff,c", "1,a", "2,b"], 'line 1: there is no file "0a4e1a29ffff"'),
        (["path,label", "first.heic,c", "1.png,a", "2.png,b"], 'line 2: there is no file "first.heic"'),
        (["path,label", ",a", "1.png,a", "2.png,b"], 'line 2: there is no file ""'),
        (["id,label", "1,a", "2,b", "4,a"], r'line 4: "4" could be .*4\.\w+ or .*4\.'),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_malformed_row_is_refused_by_its_line(tmp_path, lines, message):
    make(tmp_path, "1.png", "2.png", "3.png", "4.png", "4.jpg")
    for path in (write(tmp_path / "t.csv", *lines), tmp_path):
        with pytest.raises(UsageError, match=message):
            opened(path, "classes")


def test_whatever_the_csv_module_writes_is_read_back(tmp_path):
    make(tmp_path, *(f"{n} é.png" for n in range(8)))
    draw = random.Random(0)
    for _ in range(60):
        names = draw.sample(["shark, white", 'a "b"', "x;y", "thé", "it's", "a|b", "path"], 2)
        rows = [{"file": f"{n} é.png", "label": names[n % 2], "note": "one\ntwo, 3"} for n in range(8)]
        columns, delimiter = draw.sample(list(rows[0]), 3), draw.choice(",;\t|")
        with (tmp_path / "t.csv").open("w", newline="", encoding=draw.choice(["utf-8", "utf-16", "cp1252"])) as file:
            writer = csv.DictWriter(file, columns, delimiter=delimiter, quoting=draw.choice([0, csv.QUOTE_ALL]))
            writer.writeheader()
            writer.writerows(rows)
        assert contents(tmp_path / "t.csv", lenient_data=True)[0] == [(n, names[n % 2]) for n in range(8)]


def test_a_repeated_row_cannot_land_on_both_sides_of_a_made_split(tmp_path):
    table = write(make(tmp_path, "1.png", "2.png") / "t.csv", "1.png,a", "2.png,b", f"{tmp_path}/1.png,a")
    assert contents(table)[0] == contents(table, lenient_data=True)[0] == PAIRS[:2]


@pytest.mark.parametrize(
    ("labels", "looks"),
    [
        ([f"{n * 0.37:.2f}" for n in range(24)], "regression"),
        ([f'"{n},5"' for n in range(6)], "regression"),
        ([str(1000 + 7 * n) for n in range(24)], "regression"),
        (["cat", "dog", "cat dog", "dog"], "multi-label"),
        (["a|b", "a", "b"], "multi-label"),
        (['"[1, 2]"', "[1]", "[3]"], "multi-label"),
        ([f"a photograph taken on day{n}" for n in range(24)], "captions"),
        (["{'box': [1]}", "{'box': [2]}"], "boxes"),
        (["0.png", "1.png"], "segmentation"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_labels_that_are_not_classes_stop_a_classifier_and_nothing_else(tmp_path, labels, looks):
    table = listed(tmp_path, labels, "path,target")
    for path in (table, tmp_path):
        with pytest.raises(UsageError, match=looks):
            opened(path, "classes")
        assert contents(path, "optional")[0] == [(n, None) for n in range(len(labels))]
        assert len(opened(path, "classes", lenient_data=True).class_names) == len(set(labels))


@pytest.mark.parametrize(
    "names",
    [
        ["0.5", "1", "1.5"],
        ["red apple", "green apple", "red pear", "green pear"],
        ["dog", "hot dog", "tiger", "tiger shark", "shark", "sea lion"],
        ['"shark, white"', '"shark, tiger"'],
        [str(n) for n in range(12)],
    ],
)
def test_classes_that_resemble_other_labels_are_classes(tmp_path, names):
    assert len(opened(listed(tmp_path, names * 3), "classes").class_names) == len(names)


@pytest.mark.parametrize(
    ("header", "labels", "message"),
    [
        ("path,cat,dog", ["1,0", "1,1", "0,1"], "multi-label"),
        ("path,label", ["a, x", "a, y", "b"], "line 2 has 3 cells"),
    ],
)
def test_faulty_labels_do_not_cost_a_recipe_without_labels_an_image(tmp_path, header, labels, message):
    table = listed(tmp_path, labels, header)
    with pytest.raises(UsageError, match=message):
        opened(table, "classes")
    for use in ("optional", "none"):
        assert contents(table, use) == contents(tmp_path, use) == ([(0, None), (1, None), (2, None)], None)


def test_a_few_labels_beside_many_images_leave_pretraining_all_the_images(tmp_path):
    make(tmp_path, "1.png", "2.png", "3.png")
    write(tmp_path / "labels.csv", "id,label", "1,a", "2,b")
    assert (len(opened(tmp_path, "optional").train), len(opened(tmp_path, "classes").train)) == (3, 2)


def test_a_flat_val_is_held_out_from_pretraining_and_unused_by_a_classifier(tmp_path):
    make(tmp_path, "train/a/images/1.png", "train/b/images/1.png", "val/images/1.png")
    assert contents(tmp_path, "optional") == (PAIRS[:2], [(2, None)])
    assert contents(tmp_path, "classes") == (PAIRS[:2], None)
    assert "has no labels" in notes(tmp_path, "classes")


@pytest.mark.parametrize("layout", ["blank labels", "flat val"])
def test_pretraining_runs_on_data_whose_labels_a_classifier_could_not_use(tmp_path, layout):
    if layout == "blank labels":
        data = listed(tmp_path / "data", ["a"] * 6 + [""] * 18)
    else:
        data = make(tmp_path / "data", *(f"train/c{n % 2}/images/{n}.png" for n in range(16)), "val/images/1.png")
    assert np.isfinite(train("pretrain", data, "run", "--input_size 16 --epochs 1")["val_loss"])


@pytest.mark.parametrize(
    ("images", "masks"), [("images", "masks"), ("train/img", "train/GT"), ("train", "train_masks")]
)
def test_masks_are_neither_a_class_nor_images_to_pretrain_on(tmp_path, images, masks):
    make(tmp_path, f"{images}/1.png", f"{images}/2.png", f"{masks}/1.png", f"{masks}/2.png")
    with pytest.raises(UsageError, match="looks like segmentation"):
        opened(tmp_path, "classes")
    assert contents(tmp_path, "optional")[0] == [(0, None), (1, None)]
    assert len(opened(tmp_path, "optional", images="**/*.png").train) == 4


def test_masks_within_classes_are_left_out_and_a_class_may_be_called_mask(tmp_path):
    make(tmp_path / "x", "a/images/1.png", "b/images/1.png", "a/masks/1.png", "b/masks/1.png")
    assert contents(tmp_path / "x", "classes")[0] == PAIRS[:2]
    make(tmp_path / "y", "face/1.png", "face_mask/1.png", "mask/1.png", "no_mask/1.png", "train/1.png")
    assert len(opened(tmp_path / "y", "classes").class_names) == 5


@pytest.mark.parametrize(
    ("files", "path", "scored"),
    [
        (["val/a/1.png", "val/b/1.png"], ".", PAIRS[:2]),
        (["test/a/1.png"], ".", PAIRS[:1]),
        (["a/1.png"], ".", PAIRS[:1]),
        (["set/images/a/1.png"], ".", PAIRS[:1]),
        (["val/a/1.png", "val/b/1.png", "train/c/1.png", "test/c/1.png"], ".", PAIRS[:2]),
        (["train/a/1.png", "train/b/1.png", "val/a/1.png"], "train", PAIRS[:2]),
        (["train/train/a/1.png"], "train", PAIRS[:1]),
        (["train/a/1.png", "train/b/1.png"], ".", "no held-out split"),
        (["train/a/1.png", "train/b/1.png", "test/1.png"], ".", "no labels"),
    ],
)
def test_scoring_opens_the_held_out_split_or_all_but_training_images_only_by_name(tmp_path, files, path, scored):
    path = make(tmp_path / "data", *files) / path
    if isinstance(scored, str):
        with pytest.raises(UsageError, match=scored):
            opened(path, "classes", scoring=True)
    else:
        assert contents(path, "classes", scoring=True)[1] == scored


def test_scoring_a_folder_leaves_out_its_train_though_one_table_lists_both_splits(tmp_path):
    root = make(tmp_path / "set", "train/1.png", "test/1.png", "test/2.png")
    write(root / "metadata.csv", "file_name,label", "train/1.png,a", "test/1.png,b", "test/2.png,a")
    assert contents(root, "classes", scoring=True)[1] == PAIRS[1:]
    assert contents(root / "metadata.csv", "classes", scoring=True)[1] == PAIRS[1:]


def test_scoring_takes_training_tables_shards_and_arrays_only_by_name(tmp_path):
    write(make(tmp_path / "table", "img/1.png", "img/2.png") / "train.csv", "img/1.png,a", "img/2.png,b")
    for name in ("shards", "arrays"):
        (tmp_path / name).mkdir()
    shard(tmp_path / "shards/train-0.tar", {"1.png": png(0), "1.cls": b"a", "2.png": png(1), "2.cls": b"b"})
    np.save(tmp_path / "arrays/x_train.npy", np.arange(2, dtype=np.uint8).repeat(16).reshape(2, 4, 4))
    np.save(tmp_path / "arrays/y_train.npy", np.array(["a", "b"]))
    for file in (tmp_path / "table/train.csv", tmp_path / "shards/train-0.tar", tmp_path / "arrays/x_train.npy"):
        assert contents(file, "classes", scoring=True)[1] == PAIRS[:2]
        with pytest.raises(UsageError, match="no held-out split"):
            opened(file.parent, "classes", scoring=True)


@pytest.mark.parametrize(("encoding", "label"), [("shift_jis", "猫"), ("gbk", "狗"), ("utf-16-le", "é")])
def test_other_encodings_are_read_when_named(tmp_path, encoding, label):
    table = write(make(tmp_path, "1.png") / "t.csv", "path,label", f"1.png,{label}", encoding=encoding)
    assert opened(table, encoding=encoding).class_names == (label,)
    try:
        advice = notes(table)
    except UsageError as error:
        advice = str(error)
    assert "--encoding" in advice


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["", "a: é", "É,Ñ,ß,°±§\n" * 3, "{{}}!!@@##é$$", "1.png,b\n" * 999 + "größe"])
def test_text_that_is_no_prose_is_decoded(text, encoding):
    assert decode(text.encode(encoding), "file") == text


def test_a_wrong_encoding_is_refused():
    with pytest.raises(UsageError, match="no encoding"):
        decode(b"a", "file", "klingon")
    with pytest.raises(UsageError, match="file is not in the encoding ascii"):
        decode("é".encode(), "file", "ascii")


@pytest.mark.parametrize("unit", [b"x", b"1.png,"])
def test_a_line_of_48_megabytes_is_refused_at_once(tmp_path, unit):
    (tmp_path / "t.csv").write_bytes(b"path,label\n" + unit * (48_000_000 // len(unit)))
    start = time.process_time()
    with pytest.raises(UsageError, match="line 2 is longer than the limit of 1 MiB"):
        opened(tmp_path / "t.csv")
    assert time.process_time() - start < 1


def test_a_class_folder_whose_name_is_not_utf8_gets_a_name_that_can_be_saved(tmp_path):
    first, second = os.fsdecode(b"caf\xe8"), os.fsdecode(b"caf\xe9")
    make(tmp_path, f"train/{first}/1.png", f"train/{second}/1.png", f"val/{second}/1.png")
    assert contents(tmp_path) == ([(0, r"caf\xe8"), (1, r"caf\xe9")], [(2, r"caf\xe9")])


def test_keys_are_the_same_wherever_the_data_is_and_differ_between_splits(tmp_path):
    make(tmp_path / "here", "train/a/1.png", "train/b/1.png", "val/a/1.png").rename(tmp_path / "there")
    splits = opened(tmp_path / "there")
    assert (splits.train.lasting_names()[0], splits.val.lasting_names()[0]) == ("train/a/1.png", "val/a/1.png")
    assert splits.label_source == "folder names"
    assert greys(inputs(tmp_path / "there", channels=1)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("memory://bucket/photos", "does not exist"),
        ("memory:/bucket/photos", "lacks a slash"),
        ("simplecache::memory://a/{0..1}.tar", "0.tar does not exist"),
    ],
)
def test_a_url_is_never_taken_for_a_local_folder(tmp_path, url, cause):
    for opening in (opened, lambda path: inputs(path, channels=3)):
        with pytest.raises((UsageError, ModelError), match=cause):
            opening(url)
    with pytest.raises(UsageError, match="is a URL, and --dataset mnist is kept on a disk"):
        download("mnist", url, "file:///")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("above", ["", "images/", "{root}/images/"])
def test_a_table_of_train_and_test_folders_is_split_by_them(tmp_path, above):
    names = [above.format(root=tmp_path) + name for name in ("Test/1.png", "train/1.png", "train/2.png")]
    table = write(make(tmp_path, *names) / "labels.csv", "path,label", *map("{},{}".format, names, "aab"))
    assert contents(table, "classes") == ([(1, "a"), (2, "b")], [(0, "a")])
    assert (
        greys(opened(table, "classes", scoring=True).val) == greys(opened(tmp_path, "classes", scoring=True).val) == [0]
    )


def test_a_class_called_train_does_not_split_a_table(tmp_path):
    names = ["car/1.png", "train/1.png", "test/1.png"]
    table = write(make(tmp_path / "set", *names) / "labels.csv", "path,label", *map("{},{}".format, names, "aba"))
    assert contents(table, "classes") == (PAIRS, None)
    with pytest.raises(UsageError, match="no held-out split"):
        opened(table.parent, "classes", scoring=True, label_column="label")


@pytest.mark.parametrize(
    ("classes", "table", "lines", "expected"),
    [
        ("ab", "val/val_annotations.txt", ["x.png\tb\t0\t9", "y.png\ta\t3\t8"], [(2, "b"), (3, "a")]),
        ("01", "Val.csv", ["X1,ClassId,Path", "0,1,val/images/x.png", "1,0,val/images/y.png"], [(2, "1"), (3, "0")]),
        ("ab", "val.csv", ["path,label", "val/images/x.png,b", "train/a/1.png,a"], None),
    ],
)
def test_a_flat_val_beside_class_folders_takes_its_labels_from_its_table(tmp_path, classes, table, lines, expected):
    make(tmp_path, *(f"train/{name}/1.png" for name in classes), "val/images/x.png", "val/images/y.png")
    write(tmp_path / table, *lines)
    assert contents(tmp_path, "classes") == (list(enumerate(classes)), expected)
    assert ("is not used" in notes(tmp_path, "classes")) == (expected is None)
