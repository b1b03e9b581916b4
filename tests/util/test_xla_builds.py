"""Machines for which torch_xla has no wheel, or on which it does not load."""

import importlib.util
import platform
import tomllib

import pytest
from packaging.requirements import Requirement
from support import ROOT

from util.backends import xla_builds


@pytest.mark.parametrize(
    ("system", "machine", "python", "has_wheel"),
    [
        ("linux", "x86_64", "3.13", True),
        ("linux", "x86_64", "3.14", False),
        ("linux", "aarch64", "3.12", False),
        ("darwin", "arm64", "3.12", False),
    ],
)
def test_the_extra_asks_for_torch_xla_only_where_it_has_a_wheel_and_takes_kaggles(system, machine, python, has_wheel):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    here = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    extra = list(map(Requirement, project["optional-dependencies"]["xla"]))
    assert {each.marker.evaluate(here) for each in extra} == {has_wheel}
    kaggle = {"torch": "2.8.0", "torchvision": "0.23.0", "torch_xla": "2.8.0"}
    wanted = [each for each in (*extra, *map(Requirement, project["dependencies"])) if each.name in kaggle]
    assert len(wanted) == 5 and all(kaggle[each.name] in each.specifier for each in wanted)


def test_a_missing_libpython_and_a_missing_build_are_named(monkeypatch):
    error = ImportError("libpython3.11.so.1.0: cannot open shared object file: No such file or directory")
    assert "library libpython3.11.so.1.0, which is missing" in xla_builds.why_no_xla(error)
    assert "apt install libpython3.11`" in xla_builds.why_no_xla(error)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert "has no build for" in (said := xla_builds.why_no_xla(ImportError())) and "pip install" not in said
