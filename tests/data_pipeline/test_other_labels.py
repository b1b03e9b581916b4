"""Several labels, numbers and groups, from every layout that can hold them."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from layouts import greys, groups, make, opened, png, shard
from support import TINY_KEYWORDS, main
from test_datasets import opened as opened_dataset

from data_pipeline.splits.selection import held_out_groups
from training.labels import with_targets
from training.tasks import TASKS
from util.errors import UsageError
from vision_recipes import api

PETS = [[1, 0], [1, 1], [0, 0], [0, 1]]  # cat, dog
SIZES = [[0.5, 10], [1.25, -20], [2, 30], [1234.5, 45]]  # age, mass


def listed(header, rows, separator=",", name="list.csv"):
    make(Path("data"), *(f"{number}.png" for number in range(len(rows))))
    lines = [f"{number}.png{separator}{row}" for number, row in enumerate(rows)]
    Path("data", name).write_text("\n".join([f"path{separator}{header}"] * bool(header) + lines))
    return "data"


def read(path, task, **options):
    """The outputs' names, and each training image's labels in their own units."""
    return in_own_units(pickle.loads(pickle.dumps(opened(path, TASKS[task].label_kind, **options))), task)


def in_own_units(splits, task):
    splits = with_targets(replace(splits, val=splits.val or splits.train), task, None, may_lack=False)
    assert greys(splits.train) == list(range(len(splits.train)))
    values = splits.train.labels * np.array(splits.fitted.get("std", 1)) + splits.fitted.get("mean", 0)
    return list(splits.class_names), values.round(6).tolist()


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("cat,dog", ["1,0", "1,1", "0,0", "0,1"]),
        ("cat,dog", ["TRUE,no", "1.0,Yes", "0.0,false", "0,1"]),
        ("id,cat,dog", ["a,1,0", "b,1,1", "c,0,0", "d,0,1"]),
        ("tags", ["cat", "cat dog", "", "dog"]),
        ("labels,site", ["cat,x", "dog | cat,y", ",x", "dog|dog,y"]),
        ("tags", ["cat;", "cat; dog", "", "dog"]),
        ("tags", ["cat", '"cat, dog"', "", "dog"]),
        ("tags", ["['cat']", "\"['cat', 'dog']\"", "[]", '"[""dog""]"']),
        ("tags", ["['cat']", "['cat' 'dog']", "[]", "['dog']"]),
        ("", ["cat", "cat|dog", "", "dog"]),
    ],
)
def test_every_spelling_of_several_labels_gives_the_same_targets(header, rows):
    assert read(listed(header, rows), "multilabel") == (["cat", "dog"], PETS)


def test_names_may_have_spaces_be_numbers_or_have_a_row_each():
    assert read(listed("tags", ["big cat", "big cat|dog", "", "dog"]), "multilabel") == (["big cat", "dog"], PETS)
    assert read(listed("tags", ["2", "10 2", "", "10"]), "multilabel") == (["2", "10"], PETS)
    assert read(listed("tags", ["1 0", "1 1", "0 0", "0 1"]), "multilabel") == (["0", "1"], PETS)
    rows = ["big cat", "dog\n1.png,big cat\n1.png,dog", "", "dog"]
    assert read(listed("tags", rows), "multilabel") == (["big cat", "dog"], PETS)


@pytest.mark.parametrize(
    ("header", "rows", "separator", "options"),
    [
        ("age,mass", ["0.5,10", "1.25,-20", "2,3e1", "1234.5,+45"], ",", {}),
        ("age;mass", ["0,5;10", "1,25;-20", "2;30,0", "1234,5;45"], ";", {}),
        ("age,mass", ['"0,5",10', '"1,25",-20', "2,30", '"1234,5",45'], ",", {}),
        ("mass,fold,age", ["10,0,0.5", "-20,1,1.25", "30,0,2", "45,1,1234.5"], ",", {"label_column": "Age, mass"}),
    ],
)
def test_every_spelling_of_numbers_gives_the_same_targets(header, rows, separator, options):
    assert read(listed(header, rows, separator), "regression", **options) == (["age", "mass"], SIZES)


def test_three_digits_after_every_comma_are_decimals_only_if_the_user_says_so():
    with pytest.raises(UsageError, match=r"may mark thousands.*--lenient_data"):
        read(listed("size", ["1,250", "12,500"], ";"), "regression")
    assert read("data", "regression", lenient_data=True) == (["size"], [[1.25], [12.5]])


def test_a_held_out_table_is_matched_by_heading_and_one_without_labels_is_not_used():
    listed("age,mass", ["1,10", "3,30"], name="train.csv")
    make(Path("data"), "8.png")
    Path("data/val.csv").write_text("Mass,path,age\n40,8.png,1")
    splits = with_targets(opened("data", "values"), "regression", None, may_lack=False)
    assert splits.val.labels.tolist() == [[-1, 2]]
    Path("data/val.csv").write_text("path\n8.png")
    assert opened("data", "values").val is None


@pytest.mark.parametrize(
    ("task", "names", "rows"), [("multilabel", ["cat", "dog"], PETS), ("regression", ["age", "mass"], SIZES)]
)
def test_parquet_shards_and_arrays_give_what_a_table_does(task, names, rows):
    images, by_name = [png(grey) for grey in range(4)], dict(zip(names, np.array(rows).T.tolist(), strict=True))
    pq.write_table(pa.table({"image": images, **by_name}), "columns.parquet")
    pq.write_table(pa.table({"image": images, "label": rows}), "lists.parquet")
    members = {f"{n}.png": image for n, image in enumerate(images)}
    records = [dict(zip(names, row, strict=True)) | {"label": row} for row in rows]
    shard("a.tar", members | {f"{n}.json": json.dumps(record).encode() for n, record in enumerate(records)})
    pixels = np.arange(4, dtype=np.uint8)[:, None, None] * np.ones((4, 8, 8), np.uint8)
    np.savez("named.npz", images=pixels, labels=rows, class_names=names)
    np.savez("plain.npz", x=pixels, y=rows)
    assert read("columns.parquet", task) == read("named.npz", task) == (names, rows)
    assert read("a.tar", task, label_key=",".join(names)) == (names, rows)
    assert read("lists.parquet", task) == read("a.tar", task) == read("plain.npz", task) == (["0", "1"], rows)


def test_the_hubs_lists_of_classes_get_their_names():
    datasets = pytest.importorskip("datasets")
    rows = {"image": [{"bytes": png(grey), "path": None} for grey in range(4)], "pets": [[1], [0, 1], [], [0]]}
    features = {"image": datasets.Image(), "pets": datasets.Sequence(datasets.ClassLabel(names=["dog", "cat"]))}
    dataset = datasets.Dataset.from_dict(rows, datasets.Features(features))
    dataset.to_parquet("pets.parquet")
    assert in_own_units(opened_dataset(dataset, labels="sets", label_column="pets"), "multilabel") == (
        ["cat", "dog"],
        PETS,
    )
    assert read("pets.parquet", "multilabel") == (["cat", "dog"], PETS)


@pytest.mark.parametrize(
    ("task", "header", "rows", "message"),
    [
        ("multilabel", "label", ["0.5", "1.5", "2.5"], "--task regression"),
        ("multilabel", "a,b", ["1,0", "0,0.5", "1,1"], 'line 3: "b" is "0.5".*--task regression'),
        ("multilabel", "a,b", ["1,0", "0,", "1,1"], 'line 3: "b" is missing'),
        ("multilabel", "a,fold,b", ["1,7,0", "0,8,1", "1,7,1"], "--label_column a,b"),
        ("regression", "label", ["cat", "dog", "cat"], "--task single"),
        ("regression", "label", ["cat|dog", "dog", "cat"], "--task multilabel"),
        ("regression", "age", ["1", "1e999", "3"], "line 3"),
        ("regression", "age", ["1", "2 kg", "3"], 'line 3: "age" is "2 kg"'),
        ("regression", "age", ["1", "2,5", "3"], "line 3 has 3 cells"),
        ("regression", "age", ["1", "2\n1.png,3", "3"], r"line 3 has 2 value"),
        ("regression", "price", ["950", '"1,200"', "30"], "may mark thousands"),
        ("regression", "price", ['"9,5"', "1.200", "30"], "may mark thousands"),
        ("regression", "age", ["4", "4", "4"], "the same for every training image"),
    ],
)
def test_labels_that_do_not_fit_the_task_are_refused_with_their_place_or_the_flag(task, header, rows, message):
    with pytest.raises(UsageError, match=message):
        read(listed(header, rows), task)


@pytest.mark.parametrize(
    ("header", "rows", "task"),
    [
        ("cat,dog", ["1,0", "1,1", "0,1"], "multilabel"),
        ("label", ["cat", "cat dog", "dog"], "multilabel"),
        ("label", ["cat\n0.png,dog", "cat", "dog"], "multilabel"),
        ("label", ["0.5", "1.5", "2.25"], "regression"),
        ("label", ['"[0.5, 1]"', '"[1.5, 2]"', '"[2, 3]"'], "regression"),
        ("age,mass", ["0.5,10", "1.5,20", "2,30"], "regression"),
    ],
)
def test_the_flag_that_a_classifier_names_reads_the_data(header, rows, task):
    with pytest.raises(UsageError, match=f"--task {task}"):
        opened(listed(header, rows), "classes")
    assert len(read("data", task)[1]) == 3


@pytest.mark.parametrize(
    ("task", "header", "rows", "other"),
    [
        ("multilabel", "label", ["cat", "dog", "cat"], "single"),
        ("regression", "a,b", ["1,0", "0,1", "1,1"], "multilabel"),
    ],
)
def test_a_named_task_is_trusted_and_a_likelier_one_is_mentioned(task, header, rows, other, capsys):
    assert len(read(listed(header, rows), task)[1]) == 3 and f"--task {other}" in capsys.readouterr().err


def test_a_made_split_of_numbers_takes_its_share_whether_or_not_a_group_has_one_value():
    listed("age,patient", [f"{number // 10}.5,p{number // 10}" for number in range(100)])
    for options in ({"label_column": "age"}, {"group_column": "patient"}):
        assert (
            api.finetune("data", task="regression", val_share=0.2, max_steps=1, **TINY_KEYWORDS["finetune"], **options)[
                "n"
            ]
            == 20
        )


def test_no_group_is_divided_every_class_trains_and_the_share_is_near():
    for seed in range(100):
        generator = np.random.default_rng(seed)
        groups = generator.integers(60, size=400)
        labels = generator.choice(3, 400, p=[0.8, 0.15, 0.05]) if seed % 2 else np.digitize(groups, [45, 57])
        is_held = np.isin(np.arange(400), held_out_groups(groups, labels, 0.2))
        assert set(groups[is_held]).isdisjoint(groups[~is_held]) and abs(is_held.mean() - 0.2) < 0.05
        assert set(labels[is_held]) == set(labels[~is_held]) == {0, 1, 2}


def test_groups_come_from_every_layout_and_missing_ones_are_refused():
    ids, labels, images = ["007", "7", "8", "8.0"], ["a", "b", "a", "b"], [png(grey) for grey in range(4)]
    pq.write_table(pa.table({"image": images, "kind": labels, "site": ids}), "a.parquet")
    members = {f"{n}.json": json.dumps({"label": labels[n], "site": ids[n]}).encode() for n in range(4)}
    shard("a.tar", members | {f"{n}.png": image for n, image in enumerate(images)})
    np.savez("a.npz", images=np.zeros((4, 8, 8), np.uint8), labels=labels, site=ids)
    for path in (listed("kind,site", list(map("{},{}".format, labels, ids))), "a.parquet", "a.tar", "a.npz"):
        splits = opened(path, "classes", group_column="site")
        assert (groups(splits), splits.class_names) == (["7", "7", "8", "8"], ("a", "b"))
    with pytest.raises(UsageError, match="line 3: the group is missing"):
        opened(listed("label,site", ["a,1", "b,", "a,2"]), "classes", group_column="site")
    with pytest.raises(UsageError, match='"site", but folders has no such column'):
        opened(make(Path("folders"), "a/0.png", "b/0.png"), "classes", group_column="site")


def test_val_data_is_matched_by_heading_and_its_groups_are_compared():
    listed("age,mass,patient", ["1,10,a", "3,30,b"])
    make(Path("other"), "0.png")
    Path("other/list.csv").write_text("patient,mass,path,age\nb,40,0.png,1")
    splits = opened("data", "values", val_data="other/list.csv", group_column="patient", ignore_groups=True)
    splits = with_targets(splits, "regression", None, may_lack=False)
    assert splits.val.labels.tolist() == [[-1, 2]] and 'such as "b", are in both' in "".join(splits.account.notes)


class Items(list):
    """A Dataset that can have `classes`."""


@pytest.mark.parametrize(
    ("task", "names", "rows"), [("multilabel", ["cat", "dog"], PETS), ("regression", ["age", "mass"], SIZES)]
)
def test_a_dataset_gives_what_a_table_does(task, names, rows):
    def found(data, **options):
        splits = opened_dataset(data, labels=TASKS[task].label_kind, **options)
        return in_own_units(splits, task)

    images = [np.full((8, 8), grey, np.uint8) for grey in range(4)]
    pairs = Items(zip(images, torch.tensor(rows).float(), strict=True))
    assert found(pairs) == (["0", "1"], rows)
    with pytest.raises(UsageError, match=f"--task {task}"):
        opened_dataset(pairs)
    pairs.classes = names
    records = [{"image": image, **dict(zip(names, row, strict=True))} for image, row in zip(images, rows, strict=True)]
    assert found(pairs) == found(records, label_column=",".join(names)) == (names, rows)


def test_the_api_trains_on_a_datasets_numbers_and_keeps_its_groups_whole():
    items = [{"image": np.full((8, 8), 10 * n, np.uint8), "label": n / 4, "site": n // 4} for n in range(20)]
    options = TINY_KEYWORDS["finetune"] | {"epochs": 1, "val_share": 0.2, "output_dir": "run"}
    assert api.finetune(items, task="regression", group_column="site", **options)["mae"] > 0
    held = list(map(int, Path("run/held_out.txt").read_text().split()))
    assert len(held) == 4 and len({index // 4 for index in held}) == 1
    assert [len(row) for row in api.predict("run", items[:2])] == [2, 2]


def test_check_data_reads_the_labels_as_the_task_does(capsys):
    main("check_data", f"--data_path {listed('tags', ['cat', 'cat dog', 'cat'])} --task multilabel")
    assert "cat 3, dog 1" in (shown := capsys.readouterr().out) and "No labels" not in shown
    with pytest.raises(UsageError, match="line 3"):
        main("check_data", f"--data_path {listed('age', ['1', 'old', '2'])} --task regression")
