import io
import pickle
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from data_pipeline import read_image
from data_pipeline.decoding.images import UnreadableImage

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    file.seek(0)
    return file


def read(file, *args, **options):
    return read_image(file, *args, **options).permute(1, 2, 0).numpy()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def test_a_png_named_jpeg_is_read_exactly(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.JPEG", "PNG")
    assert np.array_equal(read(tmp_path / "a.JPEG"), PIXELS)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_unless_ignored(format, orientation):
    file = saved(Image.fromarray(PIXELS), format, exif=turned(orientation))
    assert np.array_equal(read(file), ImageOps.exif_transpose(Image.open(file)))
    assert np.array_equal(read(file, ignore_exif=True), Image.open(file))


def test_a_tiff_is_turned_once():
    assert np.array_equal(read(saved(Image.fromarray(PIXELS), "TIFF", exif=turned(3))), PIXELS[::-1, ::-1])


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bit_values_are_divided_by_257(format):
    values = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
    assert np.array_equal(read(saved(Image.fromarray(values), format), 1)[..., 0], np.round(values / 257))


def test_transparency_is_laid_over_white_unless_alpha_is_asked_for():
    rgba = np.random.default_rng(1).integers(0, 256, (8, 8, 4), np.uint8)
    file, alpha = saved(Image.fromarray(rgba), "PNG"), rgba[..., 3:] / 255
    assert np.abs(read(file) - (rgba[..., :3] * alpha + 255 * (1 - alpha))).max() <= 1
    assert np.array_equal(read(file, 4), rgba)


def test_a_transparent_palette_entry_is_white():
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([10, 20, 30, 40, 50, 60])
    assert read(saved(image, "PNG", transparency=1)).tolist() == [[[10, 20, 30], [255, 255, 255]]]


def test_cmyk_and_grey_become_their_colours():
    assert np.abs(read(saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")) - [255, 0, 0]).max() <= 2
    assert (read(saved(Image.new("L", (8, 8), 77), "PNG")) == [77, 77, 77]).all()


@pytest.mark.parametrize("format", ["GIF", "TIFF"])
def test_the_first_frame_is_read_and_the_file_is_closed(tmp_path, monkeypatch, format):
    red, blue = Image.new("RGB", (4, 4), "red"), Image.new("RGB", (4, 4), "blue")
    file = saved(red, format, save_all=True, append_images=[blue])
    monkeypatch.setattr(type(tmp_path), "open", lambda path, mode: file)
    assert (read(tmp_path / "frames") == [255, 0, 0]).all()
    assert file.closed


@pytest.mark.parametrize("orientation", [1, 6])
def test_reduced_decoding_is_never_smaller_than_asked(orientation):
    file = saved(Image.new("RGB", (400, 160)), "JPEG", exif=turned(orientation))
    full = np.array(read_image(file).shape[1:])
    for wanted in np.random.default_rng(0).integers(1, full, (40, 2)):
        assert (read_image(file, at_least=tuple(wanted.tolist())).shape[1:] >= wanted).all()
    assert (read_image(file, at_least=tuple((full // 4).tolist())).shape[1:] == full // 4).all()


def png_of_size(width, height):
    content = saved(Image.new("L", (1, 1)), "PNG").getvalue()
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (saved(Image.fromarray(PIXELS), "JPEG").getvalue()[:-60], "truncated"),
        (saved(Image.fromarray(PIXELS), "PNG").getvalue()[:-200], "truncated"),
        (b"<html>Not found</html>", "no supported image format"),
        (png_of_size(17_000, 17_000), "268,435,456 pixels"),
        (png_of_size(100_000, 100_000), "268,435,456 pixels"),
        (saved(Image.new("F", (2, 2), 900), "TIFF").getvalue(), "rescale"),
    ],
    ids=["empty", "cut jpeg", "cut png", "web page", "large", "huge", "floats"],
)
def test_an_unreadable_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(UnreadableImage, match=rf"(?i)bad\.jpg: .*{cause}") as caught:
        read_image(tmp_path / "bad.jpg")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.exit_status) == (str(caught.value), 2)
