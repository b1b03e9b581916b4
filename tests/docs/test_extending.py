"""docs/extending.md: its files are written out, and its commands are run on tiny data."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, checkpoint, log_lines, main

from models.registry import REGISTRIES

PAGE = (ROOT / "docs" / "extending.md").read_text()
FILES = dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", PAGE, re.DOTALL))
COMMANDS = {block.split()[-1]: block.splitlines() for block in re.findall(r"```bash\n(.*?)```", PAGE, re.DOTALL)}
SHORT = "--epochs 1 --warmup_epochs 0 --batch_size 8 --train_images 16 --device cpu --precision fp32"

# By the folder of a block's last command: what must hold of its checkpoint and of its line of log.txt.
PROMISES = {
    "watched": lambda saved, line: line["train_contrast"] > 0 and line["val_contrast"] > 0,
    "stripes": lambda saved, line: saved["architecture"]["masking"] == "stripes",
    "shallow": lambda saved, line: saved["model"]["filters.weight"].shape == (64, 3, 5, 5),
    "turns_probe": lambda saved, line: has_encoder(saved, "turns", "encoder"),
    "ijepa_probe": lambda saved, line: has_encoder(saved, "ijepa", "target_encoder"),
    "shades": lambda saved, line: saved["architecture"]["target_width"] == 3,
    "factored": lambda saved, line: any("row_var" in state for state in saved["optimizer"]["state"].values()),
    "grades": lambda saved, line: saved["class_names"] == ["above 0", "above 1"] and line["grades_off"] <= 2,
}


def has_encoder(probe, run, part):
    key = "blocks.0.attn.qkv.weight"
    return probe["model"][key].equal(checkpoint(run)["model"][f"{part}.{key}"])


@pytest.fixture
def readers_folder(photos, monkeypatch):
    for name, code in FILES.items():
        Path(name).write_text(code)
    shutil.copytree(ROOT / "examples", "examples")
    for grade, colour in enumerate(("red", "green", "blue")):
        shutil.copytree(photos / "train" / colour, f"graded/{grade}")
    for registry in REGISTRIES.values():
        monkeypatch.setattr(registry, "added", {})
    yield
    for name in FILES:
        sys.modules.pop(name.removesuffix(".py"), None)


def test_no_block_of_the_page_goes_unrun():
    assert PAGE.count("```") == 2 * (len(FILES) + len(COMMANDS)) and COMMANDS.keys() == PROMISES.keys()
    assert all(any(name in lines[0] for lines in COMMANDS.values()) for name in FILES)


@pytest.mark.parametrize("folder", PROMISES)
def test_the_pages_commands_do_what_it_says(folder, readers_folder, photos, monkeypatch):
    for line in COMMANDS[folder]:
        program, name, *flags = f"{line} {SHORT}".split()
        flags += [] if "--data_path" in flags else ["--data_path", str(photos)]
        if program == "python":
            monkeypatch.setattr(sys, "argv", [name, *flags, "--patch_size", "2", "--depth", "1"])
            with pytest.raises(SystemExit, match=r"^0$"):
                runpy.run_path(name, run_name="__main__")
        else:
            main(name, ["--config", "quickstart", *flags])  # which a command without --data_path takes by itself
    assert PROMISES[folder](checkpoint(folder), log_lines(folder)[-1])
