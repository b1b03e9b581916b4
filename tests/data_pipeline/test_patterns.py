"""Seeded properties of the patterns and of the join, against plain references."""

import glob
import random
from pathlib import Path

import pytest
from layouts import put, rows_of, write

from data_pipeline import arrow
from data_pipeline.readers.inventory import Inventory
from data_pipeline.readers.join import Asker, Candidates, Finder
from data_pipeline.readers.patterns import Pattern, literal
from util.errors import UsageError

FOLDERS, STEMS = ["a", "b", "ab", "a b", "é", "a.b", "a+", "(b)"], ["1", "12", "a1", "1.2", "a_1", "é"]


def random_tree(draw, root, count=30):
    names = {
        "/".join([*draw.choices(FOLDERS, k=draw.randrange(4)), f"{draw.choice(STEMS)}.{draw.choice(['png', 'jpg'])}"])
        for _ in range(count)
    }
    put(root, *names)
    return sorted(names)


@pytest.mark.parametrize("seed", range(5))
def test_wildcards_choose_what_pythons_glob_does(seed):
    draw = random.Random(seed)
    random_tree(draw, "in", 80)
    inventory, matched = Inventory(Path("in")), 0
    for _ in range(100):
        folders = draw.choices([*FOLDERS[:4], "*", "*", "**", "**", "a*", "?", "é", "(b)"], k=draw.randrange(3))
        pattern = "/".join([*folders, draw.choice(["*", "*.png", "1*", "?.jpg", "*1.*", "é.png"])])
        expected = {path for path in glob.glob(pattern, root_dir="in", recursive=True) if Path("in", path).is_file()}  # noqa: PTH207
        assert set(map(inventory.path, Pattern(pattern).select(inventory, inventory.is_free).files)) == expected, (
            pattern
        )
        matched += bool(expected)
    assert matched > 30


@pytest.mark.parametrize("seed", range(12))
def test_fields_come_back_from_the_paths_that_they_were_put_into(seed):
    draw = random.Random(seed)
    fields = draw.sample(["{split}", "{label}", "{group}", "{id}"], 4)
    pattern = "".join(field + draw.choice(["/", "/x/", "-", "@"]) for field in fields[:-1]) + fields[-1] + ".png"
    expected = set()
    for number in range(12):
        split, label, group = ("Train", "valid")[number > 7], ("cat", "sea lion")[number % 2], f"p{number // 4}"
        put("in", path := pattern.format(split=split, label=label, group=group, id=f"n{number}"))
        expected.add((path, label, "val" if number > 7 else "train", group))
    put("in", pattern.format(split="spare", label="cat", group="p", id="n"))
    assert set(rows_of(images=pattern)) == expected


def test_a_literal_matches_its_own_text():
    draw = random.Random(0)
    for _ in range(300):
        text = "x" + "".join(draw.choices("ab*?{},[]\\.^$|()+ é", k=6))
        assert Pattern(literal(text)).match(text), text


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{lable}/*", r"Did you mean .*\{label\}"),
        ("{label/*", "too many"),
        ("/data/*", "below"),
        ("{1..9999}", "limit"),
    ],
)
def test_a_faulty_pattern_is_refused(pattern, message):
    with pytest.raises(UsageError, match=message):
        Pattern(pattern)


@pytest.mark.parametrize("seed", range(8))
def test_an_entry_finds_a_file_that_ends_with_it_and_never_one_of_two_equals(seed):
    draw, root = random.Random(seed), Path("in").absolute()
    names = random_tree(draw, root)
    finder = Finder(lambda: Candidates(arrow.paths(f"{root}/{name}" for name in names)))
    tails = {"/".join(name.split("/")[-depth:]) for name in names for depth in (1, 2, 3, 4)}
    for entry in sorted(tails | {tail.rpartition(".")[0] for tail in tails} | {"9.png", "2.png", "png"}):
        [found] = finder.find(arrow.texts([entry]), Asker(root)).to_pylist()
        fitting = [name for name in names if f"/{name}".endswith((f"/{entry}", f"/{entry}.png", f"/{entry}.jpg"))]
        best = [name for name in fitting if entry in (name, name.rpartition(".")[0])] or fitting  # its own folder's
        paths = {found[key].decode().removeprefix(f"{root}/") for key in ("path", "rival") if found[key]}
        assert paths <= set(best) and len(paths) == min(len(best), 2), entry


@pytest.mark.parametrize("seed", range(10))
def test_each_row_keeps_its_label_however_much_of_its_path_it_spells(seed):
    draw = random.Random(seed)
    names = ["/".join([*draw.choices(FOLDERS, k=draw.randrange(4)), f"img{n}.png"]) for n in range(20)]
    put("in", *names)
    draw.shuffle(names)
    depth, suffix, slash = draw.randrange(1, 5), draw.choice([".png", ""]), draw.choice("/\\")
    entries = [slash.join(name.split("/")[-depth:]).removesuffix(".png") + suffix for name in names]
    write("in/list.csv", "file,label", *(f"{entry},c{n % 3}" for n, entry in enumerate(entries)))
    expected = [(name, f"c{n % 3}", "train") for n, name in enumerate(names)]
    assert rows_of("in/list.csv") == rows_of(table="list.csv") == expected
