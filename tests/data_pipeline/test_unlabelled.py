"""Images without a label are ordinary rows, and data may come as a DataFrame or a list of paths."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from layouts import checked, png, put, rows_of, shard, write
from support import TINY_KEYWORDS, assert_same_run, checkpoint

from vision_recipes import api

CLASSIFIER = TINY_KEYWORDS["finetune"] | {"input_size": 8, "max_steps": 1, "val_share": 0.25}
NAMES = ["a", "b"] * 8 + [None] * 8
PIXELS = np.arange(24, dtype=np.uint8).repeat(16).reshape(24, 4, 4)
NUMBERS = [{"a": 0, "b": 1, None: -1}[name] for name in NAMES]


def table(blank):
    put("in", *(f"{n:02}.png" for n in range(24)))
    return write("in/list.csv", "path,label", *(f"{n:02}.png,{name or blank}" for n, name in enumerate(NAMES)))


def arrays():
    np.savez("a.npz", images=PIXELS, labels=NUMBERS)
    return "a.npz"


def shards():
    members = {f"{n}.cls": name.encode() for n, name in enumerate(NAMES) if name}
    return shard("a.tar", members | {f"{n}.png": png(n) for n in range(24)})


def frame():
    return pd.read_csv(table("")).assign(path=lambda rows: "in/" + rows["path"])


FORMS = {
    **{f"a cell of {blank!r}": lambda blank=blank: table(blank) for blank in ("", "NA", "#N/A", "nan", "unlabeled")},
    "a folder": lambda: put("in", *(f"{name or 'Unlabelled'}/{n}.png" for n, name in enumerate(NAMES))),
    "a folder beside train": lambda: put(
        "in", *(f"train/{name}/{n}.png" if name else f"unlabeled/{n}.png" for n, name in enumerate(NAMES))
    ),
    "a Dataset": lambda: list(zip(PIXELS, NUMBERS, strict=True)),
    "arrays": arrays,
    "shards": shards,
    "a DataFrame": frame,
}


@pytest.mark.parametrize("form", FORMS)
def test_they_are_counted_and_a_classifier_trains_on_the_others(form, capsys):
    data = FORMS[form]()
    found = api.check_data(data)
    assert found["unlabelled"] == 8 and list(found["splits"]["train"]["per_class"].values()) == [8, 8]
    results = api.finetune(data, output_dir="run", **CLASSIFIER)
    assert results["n"] == 4 and len(results["per_class"]) == 2
    assert "8 image(s) are left out, which leaves 16" in capsys.readouterr().out


def test_pretraining_uses_them_and_holds_out_the_labelled_images_that_a_classifier_does(capsys):
    api.pretrain(table(""), output_dir="mae", input_size=8, max_steps=1, val_share=0.25, **TINY_KEYWORDS["pretrain"])
    assert "left out" not in capsys.readouterr().out
    api.finetune("in", output_dir="run", **CLASSIFIER)
    pretraining, classifier = (Path(run, "held_out.txt").read_text().split() for run in ("mae", "run"))
    assert pretraining[:4] == classifier and len(pretraining) == 6


@pytest.mark.parametrize(("task", "cells"), [("regression", ["1.5", "nan", "3"]), ("multilabel", ["a b", "NA", "b"])])
def test_other_tasks_have_the_same_missing_values(task, cells):
    put("in", "0.png", "1.png", "2.png")
    write("in/list.csv", "path,target", *map("{}.png,{}".format, range(3), cells))
    assert api.check_data("in", task=task)["unlabelled"] == 1


def test_lenient_data_takes_labels_as_they_are_written():
    found = api.check_data(table("NA"), lenient_data=True)
    assert (found["unlabelled"], found["splits"]["train"]["per_class"]) == (0, {"NA": 8, "a": 8, "b": 8})


def test_minus_one_beside_one_is_a_class():
    assert api.check_data(list(zip(PIXELS, [-1, 1] * 12, strict=True)))["splits"]["train"]["per_class"] == {
        "-1": 12,
        "1": 12,
    }


def test_images_that_have_no_row_are_counted_or_else_negatives():
    put("in/train_images", "a.png", "b.png", "sound.png")
    write("in/train.csv", "ImageId,ClassId", "a.png,1", "a.png,2", "b.png,2")
    assert list(api.check_data("in", task="multilabel")["unused"].values()) == [1]
    found = api.check_data("in", task="multilabel", blank="negative")
    assert (found["splits"]["train"]["images"], found["unlabelled"], found["unused"]) == (3, 0, {})


def test_a_dataframe_and_pairs_train_as_their_table_does():
    rows = frame()
    pairs = [(Path(path), name) for path, name in zip(rows["path"], NAMES, strict=True)]
    for run, data in {"table": "in/list.csv", "frame": rows, "indexed": rows.set_index("path"), "pairs": pairs}.items():
        api.finetune(data, output_dir=run, **CLASSIFIER)
        assert_same_run(run, "table")


def test_a_run_on_a_dataframe_resumes_with_it():
    options = CLASSIFIER | {"max_steps": 2, "resume": "auto"}
    api.finetune(frame(), output_dir="whole", **options)
    api.finetune(frame(), output_dir="run", **CLASSIFIER)
    api.finetune(frame(), output_dir="run", **options)
    assert_same_run("run", "whole")


def test_a_list_of_paths_is_pretrained_on_and_embedded_in_its_own_order():
    paths = list(frame()["path"])
    api.pretrain(paths, output_dir="mae", input_size=8, max_steps=1, **TINY_KEYWORDS["pretrain"])
    assert checkpoint("mae")["step"] == 1
    np.testing.assert_allclose(api.embed("mae", paths[::-1])[::-1], api.embed("mae", "in"), atol=1e-5)
    with pytest.raises(api.UsageError, match=r'row 25: there is no file "gone\.png"'):
        api.check_data([*paths, "gone.png"])


@pytest.mark.parametrize("form", ["a folder", "a cell of 'NA'", "arrays", "shards", "a DataFrame"])
def test_the_manifest_keeps_them(form):
    found, rows = checked(FORMS[form]())
    Path("listed.csv").rename("first.csv")
    again = api.check_data("first.csv")
    assert (again["splits"], again["unlabelled"]) == (found["splits"], 8) and rows_of("first.csv") == rows


def test_the_manifest_never_replaces_the_data_and_is_refused_for_a_dataset():
    with pytest.raises(api.UsageError, match="part of the data"):
        api.check_data("in", manifest=table(""))
    with pytest.raises(api.UsageError, match=r"a table names files.*--manifest"):
        api.check_data(FORMS["a Dataset"](), manifest="listed.csv")
