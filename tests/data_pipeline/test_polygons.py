"""Masks as COCO's and LabelMe's JSON."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from support import main, train

from data_pipeline.opening import open_splits
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import NoMasks, Purpose
from util.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools', under NumPy 2
SIZE = HEIGHT, WIDTH = 40, 56
CATEGORIES = [{"id": 7, "name": "tree"}, {"id": 3, "name": "roof"}]


def box(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


def write_image(file, **settings):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(
        np.random.default_rng(list(str(file).encode())).integers(256, size=(*SIZE, 3), dtype=np.uint8)
    ).save(file, **settings)


def write_coco(file, images, shapes, categories=CATEGORIES, encoding="utf-8"):
    """`shapes` has each image's pairs of a category and a segmentation."""
    content = {"images": [], "annotations": [], "categories": categories}
    for number, own in enumerate(shapes):
        write_image(Path(images, f"{number:02}.png"))
        content["images"].append({"id": number + 10, "file_name": f"{number:02}.png", "height": HEIGHT, "width": WIDTH})
        for category, shape in own:
            each = {
                "image_id": number + 10,
                "category_id": category,
                "segmentation": shape,
                "iscrowd": int(isinstance(shape, dict)),
            }
            content["annotations"].append({"id": len(content["annotations"]), **each})
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(json.dumps(content, indent=1), encoding)


def write_labelme(file, shapes, image_path=None, **settings):
    write_image(file, **settings)
    listed = [
        {"label": label, "shape_type": kind, "points": points, **dict(more)} for label, kind, points, *more in shapes
    ]
    content = {"shapes": listed, "imagePath": image_path or Path(file).name, "imageHeight": HEIGHT, "imageWidth": WIDTH}
    Path(file).with_suffix(".json").write_text(json.dumps(content))


def opened(path="data", **options):
    splits = open_splits(SourceOptions(data_path=path, **options), Purpose("masks"))
    splits.masks.refuse_problems()
    return splits


def masks_of(splits, images=None):
    return [splits.masks.read(entry).numpy() for entry in (images or splits.train).entries.tolist()]


def test_polygons_and_run_lengths_cover_the_pixels_that_pycocotools_gives_them():
    generator, shapes = np.random.default_rng(0), []
    for number in range(60):
        centre = generator.uniform(-5, 55, 2)
        polygons = [
            (centre + generator.normal(0, 9, (generator.integers(3, 9), 2))).round(number % 3).ravel().tolist()
            for _ in range(1 + number % 2)
        ]
        blobs = np.asfortranarray(generator.random(SIZE).cumsum(axis=0) % 9 < 3, np.uint8)
        runs = np.diff(np.flatnonzero(np.r_[1, np.diff(np.r_[0, blobs.ravel("F")]), 1]) - 1)
        packed = {"size": list(SIZE), "counts": rle.encode(blobs)["counts"].decode()}
        plain = {"size": list(SIZE), "counts": [int(runs[0]) - 1, *runs[1:].tolist()]}
        shapes.append([(3, polygons if number < 50 else packed if number < 55 else plain)])
    write_coco("data/labels.json", "data", shapes)
    theirs = COCO("data/labels.json")
    for number, ours in enumerate(masks_of(opened())):
        assert np.array_equal(ours, theirs.annToMask(theirs.anns[number])), number


def test_a_smaller_shape_lies_over_a_larger_one_in_either_order():
    large, small = (7, [box(4, 4, 30, 30)]), (3, [box(10, 10, 20, 36)])
    write_coco("data/labels.json", "data", [[large, small], [small, large], []])
    expected = np.zeros(SIZE)
    expected[4:30, 4:30], expected[10:36, 10:20] = 2, 1
    splits = opened()
    assert splits.class_names == ("background", "roof", "tree")
    assert np.array_equal(masks_of(splits), [expected, expected, 0 * expected])
    assert "1 listed image(s) have no shape" in " ".join(splits.account.notes)


SHAPES = [[(3, [box(2, 2, 20, 20)]), (7, [box(25, 5 + n, 50, 30)])] for n in range(3)]
ROBOFLOW = [
    {"id": 0, "name": "town", "supercategory": "none"},
    *(each | {"supercategory": "town"} for each in CATEGORIES),
]


@pytest.mark.parametrize(
    ("file", "images", "settings"),
    [
        ("{}/_annotations.coco.json", "{}", {"categories": ROBOFLOW}),
        ("annotations/instances_{}.json", "images/{}", {"encoding": "utf-8-sig"}),  # CVAT
        ("annotations/instances_{}2017.json", "{}2017", {"encoding": "utf-16"}),
    ],
)
def test_the_tools_layouts_keep_their_splits(file, images, settings):
    for split, shapes in (("train", SHAPES), ("valid", SHAPES[2:])):
        write_coco(f"data/{file.format(split)}", f"data/{images.format(split)}", shapes, **settings)
    Path("data/notes.json").write_text("{}")
    splits = opened()
    assert splits.class_names == ("background", "roof", "tree") and len(splits.train) == 3
    assert "valid" in splits.val.name(0) and np.array_equal(masks_of(splits, splits.val)[0], masks_of(splits)[2])
    named = opened(f"data/{file.format('train')}", val_data=f"data/{file.format('valid')}")
    assert (len(named.train), named.val.name(0)) == (3, splits.val.name(0))


def test_labelmes_shapes():
    stream = io.BytesIO()
    Image.fromarray(255 * np.eye(4, dtype=np.uint8)).save(stream, "PNG")
    shapes = [
        ("water", "rectangle", [[20, 12], [2, 2]]),
        ("Tree", "circle", [[40, 20], [40, 30]]),
        ("__ignore__", "polygon", [[0, 30], [10, 30], [10, 40], [0, 40]]),
        ("water", "mask", [[20, 30], [23, 33]], ("mask", base64.b64encode(stream.getvalue()).decode())),
        ("pole", "point", [[5, 5]]),
    ]
    write_labelme("data/a.png", shapes, "..\\..\\Desktop\\old name.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3  # LabelMe shows it upright
    write_labelme("data/b.jpg", shapes, exif=exif)
    splits = opened()
    first, second = masks_of(splits)
    assert splits.class_names == ("background", "Tree", "water") and np.array_equal(first, second)
    assert (first[2:12, 2:20] == 2).all() and (first == 2).sum() == 184 and (first[30:, :10] == -1).all()
    assert (first[30:34, 20:24] == 2 * np.eye(4)).all() and (first == 1).sum() == pytest.approx(np.pi * 100, abs=6)
    assert splits.account.unused["points and lines, which have no area"] == 2


def test_a_model_trains_on_them_and_scores_other_files_by_its_own_class_numbers():
    write_coco("data/labels.json", "data", SHAPES)
    assert list(train("segment", "data", "run", "--input_size 16 --max_steps 1")["per_class"]) == [
        "background",
        "roof",
        "tree",
    ]
    write_labelme("new/a.png", [("tree", "rectangle", [[0, 0], [10, 10]])])
    scored = main("segment", "--eval --finetune run --data_path new --output_dir scored")["per_class"]
    assert [each["n"] for each in scored.values()] == [HEIGHT * WIDTH - 100, 0, 100]
    write_labelme("new/b.png", [("pond", "rectangle", [[0, 0], [10, 10]])])
    with pytest.raises(UsageError, match=r'b\.json.*"pond", which is not among'):
        main("segment", "--eval --finetune run --data_path new --output_dir refused")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"categories"', "", "not whole JSON"),
        ('"file_name"', '"name"', "lacks 'file_name'"),
        ('"01.png"', '"gone.png"', "has no such image"),
        ('"01.png"', '"00.png"', "twice"),
        ('"category_id": 3', '"category_id": 4', "not listed"),
        ('"height": 40', '"height": 41', "size of its image"),
        ("[[2, 2, 20,", "[[2, 20,", "malformed"),
        ("[[2, 2, 20,", "[[2, NaN, 20,", "no number"),
        ("[[2, 2, 20,", "[[2, 1e12, 20,", "far outside"),
        ("[[2, 2, 20, 2, 20, 20, 2, 20]]", "[]", "only a box"),
        ("[[2, 2, 20, 2, 20, 20, 2, 20]]", '{"size": [40, 56], "counts": [5, 5]}', "do not add up"),
        ("[[2, 2, 20, 2, 20, 20, 2, 20]]", '{"size": [40, 56], "counts": "55"}', "do not add up"),
        ("[[2, 2, 20, 2, 20, 20, 2, 20]]", '{"size": [56, 40], "counts": [2240]}', "run lengths are for"),
    ],
)
def test_a_malformed_file_is_refused_by_name(old, new, cause):
    write_coco(file := Path("data/labels.json"), "data", SHAPES)
    file.write_text(json.dumps(json.loads(file.read_text())).replace(old, new, 1))
    with pytest.raises(UsageError, match=rf"labels\.json.*{cause}"):
        opened()


def test_two_files_for_one_image_are_refused_with_a_way_out_and_boxes_alone_are_no_masks():
    write_coco("data/first.json", "data", SHAPES)
    write_coco("data/second.json", "data", SHAPES)
    with pytest.raises(UsageError, match=r"--masks first\.json"):
        opened()
    assert len(opened(masks="first.json").train) == 3
    write_coco("boxes/labels.json", "boxes", [[(3, [])]] * 2)
    with pytest.raises(NoMasks):
        opened("boxes")
