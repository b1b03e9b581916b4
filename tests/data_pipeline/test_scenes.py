"""Large TIFFs, read by windows and mapped with their georeference. GDAL, through rasterio, is the peer."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
import torch
from PIL import Image
from rasterio.control import GroundControlPoint
from support import assert_same_run, checkpoint, main, scene, train, write_geotiff

from data_pipeline.decoding import scenes, tiff
from data_pipeline.opening import open_images
from data_pipeline.options import ReadingOptions
from data_pipeline.purpose import Purpose
from evaluation import overlays, windows
from util.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
TILED = {"tiled": True, "blockxsize": 16, "blockysize": 32}


@pytest.fixture
def as_scenes(monkeypatch):
    """From then on, all but the smallest TIFFs count as scenes, and none may be decoded whole."""

    def begin():
        monkeypatch.setattr(scenes, "LEAST_PIXELS", 1000)
        monkeypatch.setattr(tiff, "_samples", lambda *_: pytest.fail("a scene was decoded whole"))

    return begin


def opened(path, **options):
    return open_images(path, ReadingOptions(**options), Purpose(full_precision=None))[0]


def random_windows(size, count=12):
    generator = np.random.default_rng(0)
    for _ in range(count):
        ends = [np.sort(generator.choice(side + 1, 2, replace=False)).tolist() for side in size]
        yield slice(*ends[0]), slice(*ends[1])


@pytest.mark.parametrize(
    ("dtype", "bands", "settings"),
    [
        ("uint16", 13, TILED | {"compress": "deflate", "predictor": 2}),
        ("uint16", 5, {"interleave": "band", "compress": "lzw", "blockysize": 7}),
        ("int16", 2, {"endianness": "big", "blockysize": 9}),
        ("float32", 4, TILED | {"interleave": "band"}),
        ("uint8", 3, TILED | {"compress": "jpeg", "photometric": "ycbcr"}),
        ("uint16", 2, TILED | {"sparse_ok": True, "nodata": 7, "compress": "zstd", "bigtiff": "yes"}),
    ],
)
def test_a_window_holds_what_gdal_reads_there(dtype, bands, settings, as_scenes):
    as_scenes()
    values = np.random.default_rng(0).integers(8, 250, (bands, 75, 50)).astype(dtype)
    if dtype == "uint8":  # JPEG's decoders enlarge colour in different ways, which only noise would show
        values = np.stack(np.broadcast_arrays(*np.ogrid[50:125, 20:70], 90)).astype(dtype)
    values[:, :40] = 7 if "nodata" in settings else values[:, :40]
    with rasterio.open(write_geotiff("a.tif", values, **settings)) as theirs:
        expected, ours = theirs.read(), scenes.open_scene("a.tif")
    for window in random_windows((75, 50)):
        found = ours.values(window).transpose(2, 0, 1)
        np.testing.assert_allclose(found, expected[:, *window], atol=2 * (dtype == "uint8"))


def test_bands_in_files_of_several_resolutions_give_windows_of_the_whole_image(monkeypatch):
    for band, side in {"B01": 12, "B02": 72, "B05": 36}.items():
        write_geotiff(
            f"data/a_{band}.tif", np.random.default_rng(side).integers(9000, size=(1, side, side), dtype="uint16")
        )
    images = opened("data", images="{id}_{band}.tif", bands=(2, 0, 1))
    whole = images.read(0)
    monkeypatch.setattr(scenes, "LEAST_PIXELS", 1000)
    assert images.scene_size(0) == (72, 72)
    for window in random_windows((72, 72)):
        torch.testing.assert_close(images.windowed(0)[:, *window], whole[:, *window], rtol=0, atol=1e-6)


def write_fields(folder, count=3, size=(50, 90)):
    """Scenes of five bands with a corner that has no data, and their masks with a palette."""
    generator = np.random.default_rng(0)
    for index in range(count):
        image, mask = scene(generator, size)
        values = 1 + 40 * image.transpose(2, 0, 1)[[0, 1, 2, 0, 1]].astype("uint16")
        values[:, 40:, 70:] = 0
        write_geotiff(f"{folder}/images/{index}.tif", values, nodata=0, compress="deflate", **TILED)
        with rasterio.open(write_geotiff(f"{folder}/masks/{index}.tif", mask[None], nodata=255), "r+") as file:
            file.write_colormap(1, {0: (200, 0, 0), 1: (0, 200, 0), 2: (0, 0, 200)})
    return folder


FLAGS = "--input_size 16 --epochs 1 --mean 0.07 --std 0.05 --depth 1"


def test_training_scoring_and_mapping_by_windows_give_what_whole_images_do(as_scenes, monkeypatch):
    whole = train("segment", write_fields("fields"), "whole", FLAGS)
    main("predict", "--checkpoint whole --input fields/images --output whole-maps")
    as_scenes()
    monkeypatch.setattr(windows, "_PANEL_VALUES", 1)  # so that a scene has two panels
    monkeypatch.setattr(scenes, "_STRIP_PIXELS", 2000)
    assert train("segment", "fields", "windows", FLAGS)["per_class"] == whole["per_class"]
    assert_same_run("whole", "windows")
    main("predict", "--checkpoint whole --input fields/images --output maps --overlays")
    assert main("check_data", "--data_path fields")["splits"]["train"]["sizes"] == {"50×90": 3}
    with rasterio.open("maps/1.tif") as ours, rasterio.open("fields/images/1.tif") as source:
        assert (ours.crs, ours.transform, ours.shape) == (source.crs, source.transform, source.shape)
        assert ours.nodata == 255 and np.array_equal(ours.read_masks(1), source.dataset_mask())
        assert np.array_equal(ours.read(1), tifffile.imread("whole-maps/1.tif")) and len(np.unique(ours.read(1))) > 2
    assert Image.open("maps/overlays/1.png").width > 512


def test_a_map_keeps_control_points_and_transparency_and_a_plain_tiff_gets_a_png(scenes):
    train("segment", scenes, "run", "--max_steps 1")
    pixels = np.full((4, 20, 30), 255, np.uint8)
    pixels[3, :, :5] = 0
    points = [
        GroundControlPoint(row, column, 5 + column / 9, 50 - row / 9) for row, column in [(0, 0), (0, 30), (20, 0)]
    ]
    write_geotiff("in/flight.tif", pixels, transform=None, gcps=points, crs="EPSG:4326", photometric="rgb", alpha="yes")
    tifffile.imwrite("in/plain.tif", pixels[:3].transpose(1, 2, 0))
    assert [Path(file).name for _, file in main("predict", "--checkpoint run --input in --output out")] == [
        "flight.tif",
        "plain.png",
    ]
    with rasterio.open("out/flight.tif") as ours:
        assert [(p.row, p.col, p.x, p.y) for p in ours.gcps[0]] == [(p.row, p.col, p.x, p.y) for p in points]
        assert ours.gcps[1] == "EPSG:4326" and np.array_equal(ours.read_masks(1), pixels[3])


def test_a_damaged_tile_is_refused_by_name_before_training(as_scenes):
    as_scenes()
    file = Path(write_fields("fields"), "images/2.tif")
    file.write_bytes(file.read_bytes()[:-300] + bytes(300))
    with pytest.raises(UsageError, match=r"cannot read fields/images/2\.tif"):
        train("segment", "fields", "run", FLAGS)


def test_adapt_learns_from_tiles_that_cover_each_scene(as_scenes):
    as_scenes()
    images = opened(f"{write_fields('fields')}/images")
    tiles = images.tiled(40)
    assert len(tiles) == 3 * 2 * 3
    torch.testing.assert_close(tiles.read(11), images.windowed(1)[:, 10:, 50:], equal_nan=True)
    train("adapt", "fields/images", "run", "--input_size 16 --epochs 1")
    assert checkpoint("run")["progress"]["training_images"] == 2 * 3 * 5


def test_a_large_image_is_shown_in_crops_at_its_own_scale_where_there_is_most_to_see():
    image, classes = torch.randint(256, (3, 700, 1500), dtype=torch.uint8), torch.zeros(700, 1500, dtype=torch.int16)
    classes[500:600:2, 1300:1400] = 1
    excerpts = overlays.Excerpts(image)
    for window in [
        (slice(0, 551), slice(0, 1333)),
        (slice(0, 551), slice(1333, 1500)),
        (slice(551, 700), slice(0, 1500)),
    ]:
        excerpts.add(window, classes[window])
    (_, _, overview), (name, pixels, crop) = excerpts.rows("a", 1)
    assert name == "a, from row 444 and column 1,244" and torch.equal(overview, classes[::2, ::2])
    assert torch.equal(pixels, image[:, 444:, 1244:]) and torch.equal(crop, classes[444:, 1244:])


@pytest.mark.parametrize("by_windows", [False, True])
def test_ignoring_the_code_that_a_tag_calls_no_data_keeps_the_first_class(by_windows, as_scenes):
    as_scenes() if by_windows else None
    codes = np.array([0, 10, 10, 20], np.uint8).repeat(10)
    write_geotiff("data/images/a.tif", np.full((3, 40, 40), 99, np.uint8))
    write_geotiff("data/masks/a.tif", np.tile(codes, (1, 40, 1)), nodata=0)
    Path("data/classes.txt").write_text("trees 10 10 10\nshrubs 20 20 20")
    shares = main("check_data", "--data_path data --ignore_index 0")["pixel_shares"]["train"]
    assert shares == {"classes": {"trees": 50, "shrubs": 25}, "unlabelled": 25}
