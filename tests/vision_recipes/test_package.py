"""The wheel, the sdist and the checkout, as a user's program meets them."""

import json
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from support import ROOT, arguments, installed, unpacked_wheel

from vision_recipes._checkout import prefixed, top_level


def write_own_packages():
    for name in ("models", "util"):
        Path(name).mkdir()
        Path(name, "__init__.py").write_text("OWN = True\n")


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".pyc")
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def assert_runs(place, program):
    done = installed(place, "-c", program)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.processes
def test_every_module_of_the_wheel_imports_and_changes_nothing_in_the_process(wheel):
    done = installed(wheel, shutil.copy(ROOT / "tests/import_everything.py", "."), wheel / "vision_recipes")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["changes"], found["short names"]) == ({}, [])
    assert found["modules"] > 150


@pytest.mark.processes
def test_a_checkout_trains_beside_a_users_own_models_and_util(photos):
    write_own_packages()
    program = f"""
import sys, models
path = sys.path[:]
from vision_recipes import main_pretrain
assert main_pretrain.main({arguments("pretrain", photos, "run", "--max_steps 1")})["steps"] == 1
import util, training.run, vision_recipes.training.run
from vision_recipes.models import load
assert models.OWN and util.OWN and load("run").config.embed_dim == 16
assert training.run is vision_recipes.training.run and sys.path[: len(path)] == path
assert not any(entry.endswith("vision_recipes") for entry in sys.path)
"""
    assert_runs(ROOT, program)


@pytest.mark.processes
def test_an_installed_copy_takes_no_short_name_and_adds_no_import_hook(wheel):
    program = """
import importlib.util, sys
finders = sys.meta_path[:]
import vision_recipes
assert sys.meta_path == finders
from vision_recipes import compare, main_pretrain
assert compare.main and main_pretrain.main
assert not any(map(importlib.util.find_spec, ("training", "util", "main_pretrain")))
"""
    assert_runs(wheel, program)


def test_in_a_checkout_both_spellings_give_the_same_module():
    import vision_recipes.main_cifar
    import vision_recipes.models.formats.files
    from vision_recipes.util import misc

    assert misc is sys.modules["util.misc"]
    assert vision_recipes.main_cifar is sys.modules["main_cifar"]
    assert vision_recipes.models.formats.files is sys.modules["models.formats.files"]
    with pytest.raises(ModuleNotFoundError):
        import vision_recipes.util.absent


def test_the_wheel_has_one_top_level_name_and_every_file_of_the_product(wheel):
    assert [path.name for path in wheel.iterdir() if path.suffix != ".dist-info"] == ["vision_recipes"]
    inside = contents(wheel / "vision_recipes")
    assert {"py.typed", "configs/mae/quickstart.yaml", "data_pipeline/sample/fashion_mnist.npz"} <= inside.keys()
    assert {file.name for file in ROOT.glob("*.py")} - inside.keys() == {"hatch_build.py"}
    assert not any(name.startswith(("tests/", "benchmarks/", "examples/")) for name in inside)


def test_the_sdist_builds_the_same_wheel_and_new_files_join_it_unlisted(wheel, tmp_path):
    from hatchling.builders.sdist import SdistBuilder

    [built] = SdistBuilder(str(ROOT)).build(directory=str(tmp_path))
    with tarfile.open(built) as archive:
        archive.extractall(tmp_path / "sdist", filter="data")
    [source] = (tmp_path / "sdist").iterdir()
    (source / "heads").mkdir()
    (source / "heads/__init__.py").write_text("")
    (source / "main_new.py").write_text("import heads\n")
    (source / "notes.py").write_text("")
    new = {"heads/__init__.py": b"", "main_new.py": b"from vision_recipes import heads\n"}
    rebuilt = unpacked_wheel(source, tmp_path)
    assert contents(rebuilt / "vision_recipes") == contents(wheel / "vision_recipes") | new


def test_an_editable_install_copies_no_code(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    [built] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["editable"])
    with zipfile.ZipFile(built) as archive:
        [pointer] = [name for name in archive.namelist() if ".dist-info/" not in name]
        assert archive.read(pointer).decode().strip() == str(ROOT)


def test_only_imports_of_the_project_get_the_prefix():
    source = '"""\nfrom util import x\n"""\nimport models as m\nimport utils\nif m:\n    from util.a import b\n'
    expected = source.replace("import models", "from vision_recipes import models")
    assert prefixed(source, top_level(ROOT)) == expected.replace("util.a", "vision_recipes.util.a")
    with pytest.raises(ImportError, match="from package import module"):
        prefixed("import util.misc", top_level(ROOT))
