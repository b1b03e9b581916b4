import json
import time
import uuid
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support import serving
from upath import UPath

from util.config_files import SHIPPED, find_config, read_mapping, read_with_bases
from util.errors import UsageError


def bucket_with(files):
    root = f"memory://{uuid.uuid4().hex}"
    for name, text in files.items():
        fsspec.filesystem("memory").pipe(f"{root}/{name}", text.encode())
    return root


@pytest.mark.parametrize("named", [str, UPath])
def test_a_config_in_a_bucket_finds_bases_beside_it_above_it_on_disk_and_among_the_shipped(named):
    local = Path("local.yaml").absolute()
    local.write_text("seed: 1")
    root = bucket_with(
        {
            "a/c.yaml": f"base: [mae/quickstart, ./near, ../above.yaml, {local}]\nseed: 4",
            "a/near.yaml": "seed: 2",
            "above.yaml": "seed: 3",
        }
    )
    layers = read_with_bases(find_config(named(f"{root}/a/c")))
    assert layers[-5][0] == SHIPPED / "mae/quickstart.yaml"
    assert layers[-4:] == [
        (UPath(f"{root}/a/near.yaml"), {"seed": "2"}),
        (UPath(f"{root}/above.yaml"), {"seed": "3"}),
        (local, {"seed": "1"}),
        (UPath(f"{root}/a/c.yaml"), {"seed": "4"}),
    ]


def test_a_config_on_a_web_server_finds_its_bases():
    Path("site/a").mkdir(parents=True)
    Path("site/a/c.yaml").write_text("base: [../above, cifar/quickstart]\nseed: 4")
    Path("site/above.yaml").write_text("seed: 3")
    with serving(Path("site")) as (url, _):
        layers = read_with_bases(find_config(f"{url}/a/c"))
    assert (str(layers[0][0]), layers[0][1], layers[-1][1]) == (f"{url}/above.yaml", {"seed": "3"}, {"seed": "4"})


def test_a_local_config_stays_a_path_and_may_have_its_base_in_a_bucket():
    root = bucket_with({"b.yaml": "seed: 1"})
    Path("c.yaml").write_text(f"base: {root}/b.yaml")
    assert find_config("c") == find_config(UPath("c.yaml")) == Path("c.yaml")
    assert read_with_bases("c.yaml") == [(UPath(f"{root}/b.yaml"), {"seed": "1"}), (Path("c.yaml"), {})]


def test_a_cycle_a_missing_file_and_a_failing_bucket_are_each_named(monkeypatch):
    root = bucket_with({"a/c.yaml": "base: ../a/c"})
    with pytest.raises(UsageError, match="cycle"):
        read_with_bases(f"{root}/a/c.yaml")
    with pytest.raises(UsageError, match=f"no config file {root}/other"):
        find_config(f"{root}/other")
    with pytest.raises(ValueError, match="lacks a slash"):
        find_config(Path(f"{root}/a/c.yaml"))

    def denied(*arguments, **keywords):
        raise RuntimeError("403: no access")

    monkeypatch.setattr(MemoryFileSystem, "info", denied)
    with pytest.raises(UsageError, match=r"cannot read memory://.*403: no access"):
        find_config(f"{root}/a/c.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100_000}]", "line 2: aliases make it larger"),
        ("a: &a [x]\nb: &b [*a, *a]\nc: [*b, *b]", "line 2: an alias may repeat a single value"),
        ("a: &a [*a]", "an alias may repeat a single value"),
        ("a: &a {x: 1}\nb: {<<: *a}", "an alias may repeat a single value"),
        (f"a: [{'1,' * 400_000}]", "20,000 values"),
    ],
    ids=["long value", "nested", "itself", "merged", "many values"],
)
def test_a_config_that_would_grow_huge_is_refused_at_once(text, message):
    Path("c.yaml").write_text(text)
    started = time.process_time()
    with pytest.raises(UsageError, match=message):
        read_mapping("c.yaml")
    assert time.process_time() - started < 2


def test_an_alias_may_repeat_a_value():
    Path("c.yaml").write_text("lr: &rate 1e-3\nmin_lr: *rate")
    assert read_mapping("c.yaml") == {"lr": "1e-3", "min_lr": "1e-3"}


def test_text_that_json_escaped_is_read_as_it_was():
    values = {"data_path": "📷/𠮷/café/caf\udce9"}
    Path("c.json").write_text(json.dumps(values))
    assert read_mapping("c.json") == values


@pytest.mark.parametrize(
    ("text", "message"),
    [("```yaml\nseed: 1\n```", "line 1: not valid YAML.*in '```yaml'"), ('{"data_path": "a\\u0000"}', "NUL")],
)
def test_what_does_not_belong_in_a_config_is_named(text, message):
    Path("c.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_mapping("c.yaml")
