"""The manual: its links lead somewhere, its flags exist, its list of options is current, and its Python runs."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
from support import ROOT, checkpoint, hub_folder, main, scene, write_geotiff, write_photos

import vision_recipes
from docs import list_options
from util.options import spellings

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FLAG = re.compile(r"(?<![\w-])--(\w+)(?![\w-])")  # ours have underscores, and Slurm's have dashes


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose_of(page):
    return FENCED.sub("", text_of(page))


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


def code_lines():
    """The manual's inline code and the lines of its blocks, with the blocks' shell variables filled in."""
    for page in MANUAL:
        yield from re.findall(r"`([^`]+)`", prose_of(page))
        for _, block in FENCED.findall(text_of(page)):
            for name, value in re.findall(r'^(\w+)="(.*)"$', block, re.MULTILINE):
                block = block.replace(f"${name}", value)
            yield from block.replace("\\\n", " ").splitlines()


def flags_of(command):
    names = set(spellings(list_options.COMMANDS[command])) | {"help", "help_all"}
    return names | {"config", "print_config"} if command in vision_recipes.RECIPES else names


@pytest.mark.parametrize("page", [*MANUAL, *ROOT.glob("CHANGELOG.md")], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_to_one_heading_in_it(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchors_of(target).count(anchor) == 1, link


@pytest.mark.parametrize("command", list_options.COMMANDS)
def test_each_command_is_shown_and_only_with_flags_that_it_has(command):
    start = rf"(python (\S+ )?main_|vision-recipes )?{command}(\.py)? (?!=)"
    lines = [line for line in code_lines() if re.match(start, line)]
    assert lines
    for line in lines:
        assert not set(FLAG.findall(line)) - flags_of(command), line


def test_a_flag_that_the_text_names_belongs_to_some_command():
    named = {flag for line in code_lines() if line.startswith("--") for flag in FLAG.findall(line)}
    assert named and not named.difference(*map(flags_of, list_options.COMMANDS))


def test_benchmarks_are_shown_with_flags_that_their_help_lists(monkeypatch, capsys):
    shown = [found for line in code_lines() if (found := re.match(r"python -m benchmarks\.(\w+)(.*)", line))]
    assert shown
    for found in shown:
        script = ROOT / "benchmarks" / f"{found[1]}.py"
        monkeypatch.setattr(sys, "argv", [found[1], "--help" if "argparse" in text_of(script) else "--help_all"])
        with pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_path(str(script), run_name="__main__")
        assert not set(FLAG.findall(found[2])) - set(FLAG.findall(capsys.readouterr().out)), found[0]


def test_the_list_of_options_is_current_and_covers_every_command():
    assert text_of(list_options.PAGE) == list_options.page(), "run: python -m docs.list_options"
    commands = {name.replace("_", "-") for name in (*vision_recipes.RECIPES, *vision_recipes.TOOLS)}
    assert list_options.COMMANDS.keys() == commands
    listed = set(re.findall(r"`--(\w+)`", text_of(list_options.PAGE)))
    for options_class in list_options.COMMANDS.values():
        assert not {name for name, (_, negates) in spellings(options_class).items() if not negates} - listed


def test_the_python_examples_run_in_order_on_images_that_the_quickstart_resizes():
    write_photos(Path("photos/train"), {"red": 10, "blue": 10}, size=(75, 100))
    write_photos(Path("photos/val"), {"red": 2, "blue": 2}, size=(75, 100), seed=1)
    session = {}
    for _, code in FENCED.findall(text_of(ROOT / "docs/python.md")):
        exec(code, session)
    assert session["model"].config.input_size == (32, 32) and session["means"]["loss"] > 0
    assert session["features"].shape == (4, 96) and checkpoint("tuned")["epoch"] == 1


@pytest.mark.hub
def test_the_guide_takes_thirteen_bands_and_public_rgb_weights_to_a_georeferenced_map():
    hub_folder("facebook/dinov2-small")
    generator = np.random.default_rng(0)
    for name in [*(f"fields/images/{index}.tif" for index in range(7)), "new_scene.tif"]:
        image, mask = scene(generator, (42, 42) if "/" in name else (60, 75))
        bands = 1 + 20 * image.transpose(2, 0, 1)[np.arange(13) * 3 // 13].astype(np.uint16)
        bands[:, -4:, :9] = 0
        write_geotiff(name, bands, nodata=0)
        if "/" in name:
            write_geotiff(name.replace("images", "masks"), mask[None])
    for _, line in FENCED.findall(text_of(ROOT / "docs/guide.md").partition("## From GeoTIFFs")[2])[1:]:
        _, command, *flags = line.split()
        main(command, flags)
    assert checkpoint("mapper")["model"]["backbone.patch_embed.proj.weight"].shape == (384, 13, 14, 14)
    with rasterio.open("maps/new_scene.tif") as ours, rasterio.open("new_scene.tif") as source:
        assert (ours.crs, ours.transform) == (source.crs, source.transform)
        assert np.array_equal(ours.read_masks(1), source.dataset_mask())
        assert (ours.read(1) == mask)[(mask != 255) & (source.dataset_mask() > 0)].mean() > 0.8
