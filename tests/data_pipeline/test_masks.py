"""Masks as users save them give the same class numbers, or a refusal that names the file."""

import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from layouts import groups
from PIL import ExifTags, Image, ImageOps
from support import main, scene, write_scenes

from data_pipeline.draws import Draws
from data_pipeline.opening import open_splits
from data_pipeline.purpose import Purpose
from data_pipeline.segmentation.views import ScaledCropView, images_and_masks, with_mask_plane
from tools.check_data import CheckDataOptions
from util.errors import UsageError

COLOURS = np.array([(0, 0, 0), (128, 64, 128), (0, 128, 192)], np.uint8)
LEGEND = "sky 0 0 0\nmain road 128 64 128\ncar 0 128 192\n"
NAMES = ("sky", "main road", "car")
MASKS = [np.arange(24, dtype=np.uint8).reshape(4, 6) // width % 3 for width in (1, 2, 5)]


def put(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str | bytes):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    else:
        (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(name)


def write(masks, legend=None, image="data/images/{}.png", mask="data/masks/{}.png"):
    for index, content in enumerate(masks):
        put(image.format(index), COLOURS[MASKS[index]])
        put(mask.format(index), content)
    if legend:
        put("data/classes.txt", legend)


def opened(path="data", ignore_index=None, **options):
    splits = open_splits(CheckDataOptions(data_path=path, ignore_index=ignore_index, **options), Purpose("masks"))
    splits.masks.refuse_problems()
    return splits


def numbers(splits, split="train"):
    return np.array([splits.masks.read(row).numpy() for row in getattr(splits, split).entries])


def with_palette(mask, colours):
    picture = Image.fromarray(mask)
    picture.putpalette(np.asarray(colours, np.uint8).ravel().tolist())
    return picture


FORMS = {
    "grey": (lambda mask: mask, None),
    "16 bits": (lambda mask: mask.astype(np.uint16), None),
    "16-bit RGB": (lambda mask: imagecodecs.png_encode(np.dstack([mask] * 3).astype(np.uint16)), None),
    "grey as RGB": (lambda mask: np.dstack([mask] * 3), None),
    "palette": (lambda mask: with_palette(mask, COLOURS[::-1]), None),
    "palette of listed colours": (lambda mask: with_palette(2 - mask, COLOURS[::-1]), LEGEND),
    "palette of other colours": (lambda mask: with_palette(mask, [(0, 0, 0), (9, 0, 0), (0, 9, 0)]), LEGEND),
    "grey, with colours for show": (lambda mask: mask, LEGEND),
    "colours": (lambda mask: COLOURS[mask], LEGEND),
    "colours on nothing": (lambda mask: np.dstack([COLOURS[mask], (255 * (mask > 0)).astype(np.uint8)]), LEGEND),
    "grey levels": (lambda mask: np.uint8([255, 0, 128])[mask], "a 255 255 255\nb 0 0 0\nc 128 128 128"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_mask_gives_its_class_numbers(form):
    write(map(FORMS[form][0], MASKS), FORMS[form][1])
    assert (numbers(opened()) == MASKS).all()


def test_class_numbers_above_a_byte_and_tiffs_of_any_type():
    write([])
    for index, kind in enumerate((np.uint16, np.int32, np.float32)):
        put(f"data/images/{index}.png", COLOURS[MASKS[index]])
        Path("data/masks").mkdir(exist_ok=True)
        tifffile.imwrite(f"data/masks/{index}.tif", MASKS[index].astype(kind) * 255)
    put("data/classes.txt", "\n".join(f"kind {number}" for number in range(511)))
    assert (numbers(opened()) == np.array(MASKS, int) * 255).all()


@pytest.mark.parametrize("legend", [None, "skin\nlesion", "0 skin\n255 lesion"])
@pytest.mark.parametrize("white", [np.uint8(255), np.uint16(65535), np.True_])
def test_black_and_white_are_two_classes(white, legend):
    write([(MASKS[0] > 1) * white, np.zeros((4, 6), np.uint8)], legend)
    splits = opened()
    assert len(splits.class_names) == 2 and (numbers(splits) == [MASKS[0] > 1, 0 * MASKS[1]]).all()


@pytest.mark.parametrize(("void", "flag"), [(255, None), (11, 11), (2, 2)])
def test_unlabelled_pixels(void, flag):
    write(np.where(mask == 2, void, mask).astype(np.uint8) for mask in MASKS)
    assert (numbers(opened(ignore_index=flag)) == np.where(np.array(MASKS) == 2, -1, np.array(MASKS, int))).all()


@pytest.mark.parametrize(
    "legend",
    [
        "sky\nmain road\ncar",
        "\ufeffClasses of my set:\r\n\r\nsky \r\nmain road\r\n\r\ncar\r\n\r\n",
        "sky\nmain road\ncar\n".encode("utf-16"),
        "# id name\n2 car\n0 sky\n1 main road\n255 void",
        "id;name\n0;sky\n1;main road\n2;car\n;\n",
        "car: 2\nsky: 0\nmain road: 1",
        'name,r,g,b\nsky, 0, 0, 0\n"main road",128,64,128\ncar,0,128,192',
        "0 0 0\tsky\n128 64 128\tmain road\n0 128 192\tcar",
        "sky #000000\nmain road #804080\ncar (0, 128, 192)",
    ],
)
def test_classes_txt_as_people_write_it(legend):
    write(MASKS, legend)
    splits = opened()
    assert splits.class_names == NAMES and (numbers(splits) == MASKS).all()


def test_a_number_that_is_part_of_a_name_stays_there():
    write(MASKS, "grade 1\ngrade 2\ngrade 3")
    assert opened().class_names == ("grade 1", "grade 2", "grade 3")


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("data/{split}/images/{}.png", "data/{split}/masks/{}.png"),
        ("data/Images/{split}/{}.JPG", "data/Annotations/{split}/{}.PNG"),
        ("data/{split}/a{}.png", "data/{split}_labels/A{}_L.png"),
        ("data/{split}/img/img_{}.png", "data/{split}/labels/mask_{}.bmp"),
        ("data/images/{split}/{}_sat.jpg", "data/masks/{split}/{}_mask.png"),
        ("data/images/{split}/{}.jpg", "data/masks/{split}/{}.jpg.png"),
        ("data/images/{split}/{}/x_training.tif", "data/masks/{split}/{}/x_manual1.png"),
    ],
)
def test_layouts(image, mask):
    write(MASKS, None, image.replace("{split}", "train"), mask.replace("{split}", "train"))
    write(MASKS[:0:-1], None, image.replace("{split}", "Validation"), mask.replace("{split}", "Validation"))
    put(image.replace("{split}", "test").format(0), COLOURS[MASKS[0]])
    splits = opened()
    assert (numbers(splits) == MASKS).all() and (numbers(splits, "val") == MASKS[:0:-1]).all()


def test_a_stem_that_begins_with_another_keeps_its_own_mask():
    for stem, mask in zip(("eye", "eye_L", "eye_1"), MASKS, strict=True):
        put(f"data/images/{stem}.png", COLOURS[mask])
        put(f"data/masks/{stem}_mask.png", mask)
    assert (numbers(opened()) == [MASKS[0], MASKS[2], MASKS[1]]).all()


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("image,mask,split,video", "images/{0}.png,masks/{0}.png,{1},{0}"),
        ("My scenes\n\nMask;Frame;Set;Video", "masks\\{0}.png;{0}.png;{1};{0}"),
        ("file,label,split,video", "{0}.png,{0}.png,{1},{0}"),
    ],
)
def test_a_table_with_a_column_of_masks(header, row):
    write(MASKS, "sky\nmain road\ncar")
    put("data/list.csv", "\n".join([header, *map(row.format, (2, 0, 1), ("train", "train", "val"))]))
    splits = opened("data/list.csv", group_column="video")
    assert (numbers(splits) == [MASKS[2], MASKS[0]]).all() and (numbers(splits, "val") == MASKS[1]).all()
    assert splits.class_names == NAMES and groups(splits) == ["2", "0"] and "images" in splits.train.name(0)
    Path("data/masks/0.png").unlink()
    with pytest.raises(UsageError, match=r"list\.csv, line \d: there is no mask"):
        opened("data/list.csv")


def test_val_data_is_read_as_the_training_masks_are():
    write([COLOURS[mask] for mask in MASKS], LEGEND)
    write([COLOURS[MASKS[2]]], None, "other/images/{}.png", "other/masks/{}.png")
    assert (numbers(opened(val_data="other"), "val") == MASKS[2]).all()


@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize("mask_is", ["stored alike", "tagged", "upright"])
def test_a_mask_turns_with_its_image(turn, mask_is):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = turn
    write(MASKS[2:])
    Image.fromarray(COLOURS[MASKS[2]]).save("data/images/0.png", exif=exif)
    Image.fromarray(MASKS[2]).save("tagged.png", exif=exif)
    with Image.open("tagged.png") as tagged:
        expected = np.array(ImageOps.exif_transpose(tagged))
    if mask_is == "tagged":
        shutil.copy("tagged.png", "data/masks/0.png")
    elif mask_is == "upright" and turn >= 5:  # only its shape can show that
        put("data/masks/0.png", expected)
    splits = opened()
    assert (numbers(splits)[0] == expected).all()
    assert (splits.train.read(0).permute(1, 2, 0).numpy() == COLOURS[expected]).all()


def noisy(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


FAULTS = {
    "missing": (lambda: Path("data/masks/1.png").unlink(), r"images/1\.png has no mask"),
    "size": (lambda: put("data/masks/1.png", MASKS[1][:3]), r"masks/1\.png is 3 pixels high and 6 wide, and its"),
    "value": (lambda: put("data/masks/1.png", MASKS[1] + 1), r"masks/1\.png has the value\(s\) 3, .* --ignore_index 3"),
    "colour": (lambda: put("data/masks/1.png", COLOURS[MASKS[1]]), r"masks/1\.png has the colour\(s\) 0 128 192"),
    "damaged": (lambda: put("data/masks/1.png", b"\x89PNG"), r"masks/1\.png is no usable mask"),
    "photograph": (lambda: put("data/masks/1.png", noisy(99, 99, 3)), r"1\.png .* different values"),
    "lossy": (lambda: Image.fromarray(MASKS[1]).save("data/masks/1.png", "JPEG"), r"1\.png .* lossy JPEG"),
    "alpha": (lambda: put("data/masks/1.png", np.dstack([0 * MASKS[1], MASKS[1]])), r"1\.png .* transparency"),
    "two masks": (lambda: put("data/masks/1.bmp", MASKS[1]), r"images/1\.png has two masks"),
    "two images": (lambda: put("data/images/1.bmp", MASKS[1]), r"masks/1\.png fits both"),
    "two folders": (lambda: shutil.copytree("data/masks", "data/labels"), "two masks, labels/0.png and masks/0.png"),
    "same name": (lambda: put("data/classes.txt", "a\nb\na"), "line 3 has the same name as .*line 1"),
    "half a legend": (lambda: put("data/classes.txt", "a\nb 1 2 3\nc 4 5 6"), "line 1 has no colour"),
    "no masks": (lambda: shutil.rmtree("data/masks"), "data has no masks"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_mask_is_refused_by_file(fault):
    write(MASKS, "sky\nmain road\ncar")
    FAULTS[fault][0]()
    with pytest.raises(UsageError, match=FAULTS[fault][1]):
        opened()


@pytest.mark.parametrize(
    ("masks", "flag", "message"),
    [
        ([with_palette(MASKS[0], COLOURS), with_palette(MASKS[1], COLOURS[::-1])], None, "one colour is number"),
        ([MASKS[0] // 2, MASKS[1] // 2 * 255], None, r"0\.png holds 1, and .*1\.png holds 255"),
        ([np.uint8([0, 128, 255])[MASKS[0]]], None, "grey levels"),
        ([MASKS[0] // 2 * 255], 255, "fewer than two classes. Masks of 0 and 255"),
    ],
)
def test_masks_that_could_mean_two_things_are_refused(masks, flag, message):
    write(masks)
    with pytest.raises(UsageError, match=message):
        opened(ignore_index=flag)


def test_check_data_shows_each_classes_share_and_lists_every_fault(capsys):
    write(MASKS, "sky\nmain road\ncar")
    shares = main("check_data", "--data_path data --ignore_index 2")["pixel_shares"]["train"]
    counts = 100 * np.bincount(np.ravel(MASKS)) / 72
    assert [*shares["classes"].values(), shares["unlabelled"]] == pytest.approx([*counts[:2], 0, counts[2]])
    assert f"{counts[1]:.2f}%" in capsys.readouterr().out
    put("data/masks/0.png", MASKS[0] + 7)
    put("data/masks/2.png", MASKS[2].T)
    Path("data/masks/1.png").unlink()
    with pytest.raises(UsageError, match="3 mask"):
        main("check_data", "--data_path data")
    report = capsys.readouterr().out
    assert all(fault in report for fault in ("0.png has the value(s) 7", "1.png has no mask", "2.png is 6 pixels"))


@pytest.mark.parametrize("seed", range(5))
def test_a_crop_moves_the_mask_with_the_image_and_invents_no_class(seed):
    generator = np.random.default_rng(seed)
    write_scenes(Path("data"), [(8, 8)] * 8)
    for index in range(8):
        mask = scene(generator, tuple(generator.integers(20, 90, 2)))[1] % 255 * 2  # nothing is of class 1 or 3
        put(f"data/images/{index:03}.png", np.dstack([10 + mask * 50] * 3))
        put(f"data/masks/{index:03}.png", mask)
    splits = opened()
    both, draws = with_mask_plane(splits.train, splits.masks), Draws(seed, 0, np.arange(8))
    images, masks = images_and_masks(ScaledCropView((40, 48)).each(list(map(both.read, range(8))), draws), None, draws)
    assert images.dtype == torch.uint8 and set(masks.unique().tolist()) == {-1, 0, 2, 4}
    assert ((images[:, 0] == 0) == (masks == -1)).all()  # padding is unlabelled
    edges = torch.nn.functional.max_pool2d(masks.float(), 5, 1, 2) != -torch.nn.functional.max_pool2d(
        -masks.float(), 5, 1, 2
    )
    inside = ~edges & (masks >= 0)
    assert ((images[:, 0] - (10 + 50 * masks)).abs()[inside] < 25).all() and inside.float().mean() > 0.3


@pytest.mark.parametrize("void", ["", "\nvoid"])
def test_a_title_that_would_shift_the_classes_is_refused(void):
    masks = [*MASKS[:2], np.where(np.eye(4, 6), np.uint8(255), MASKS[2])]
    write(masks, f"My streets\nsky\nmain road\ncar{void}")
    with pytest.raises(UsageError, match=r"classes\.txt may be a title"):
        opened()
    write(masks, f"sky\nmain road\ncar{void}")
    assert opened().class_names[:3] == NAMES
    write(masks, "0 sky\n1 main road\n2 car\n3 tram")
    assert opened().class_names == (*NAMES, "tram")


@pytest.mark.parametrize("recipe", ["segment", "finetune"])
def test_hold_out_and_val_data_are_refused_together(recipe):
    write(MASKS)
    with pytest.raises(UsageError, match="both choose the held-out images"):
        main(recipe, "--data_path data --val_data data --hold_out")
