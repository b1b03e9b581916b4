import io
import struct
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from layouts import opened
from PIL import Image, ImageOps, PngImagePlugin
from support import command

from data_pipeline import read_image
from data_pipeline.decoding.images import UnreadableImage, decode_values
from util.errors import UsageError

WORDS = np.random.default_rng(0).integers(0, 2**16, (12, 20, 13), np.uint16)
BYTES = (WORDS >> 8).astype(np.uint8)


def tiff(values, **settings):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **settings)
    return file


def shown(file, channels=3):
    return read_image(file, channels).permute(1, 2, 0).numpy()


def exact(file, channels, frame=None):
    return decode_values(file, channels, None, False, frame).permute(1, 2, 0).double().numpy()


def words(file, channels, frame=None):
    return np.rint(exact(file, channels, frame) * 65535)


def dicom(values, kind="MONOCHROME2", bits=12, **tags):
    content = pydicom.Dataset()
    content.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    content.set_pixel_data(values, kind, bits)
    content.update(tags)
    file = io.BytesIO()
    content.save_as(file, enforce_file_format=True)
    return file


@pytest.mark.parametrize("bands", [2, 3, 4, 13])
@pytest.mark.parametrize(
    "write",
    [
        lambda x: tiff(x, photometric="minisblack", planarconfig="contig"),
        lambda x: tiff(x, photometric="minisblack", planarconfig="contig", byteorder=">", bigtiff=True),
        lambda x: tiff(x, photometric="minisblack", planarconfig="contig", compression="lzw", tile=(16, 16)),
        lambda x: tiff(x.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate", compression="zlib"),
        lambda x: tiff(x.transpose(2, 0, 1), photometric="minisblack"),
        lambda x: tiff(x.transpose(2, 0, 1), photometric="minisblack", metadata=None),
        lambda x: tiff(x.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"}),
    ],
    ids=["interleaved", "big-endian", "tiled", "planar", "array", "pages", "ImageJ"],
)
def test_every_band_of_a_tiff_is_read_exactly_however_it_is_laid_out(write, bands):
    assert np.array_equal(words(write(WORDS[..., :bands]), bands), WORDS[..., :bands])


def test_an_array_that_tifffile_wrote_with_a_page_for_each_row_is_one_image():
    cube = np.random.default_rng(1).integers(0, 2**16, (16, 16, 13), np.uint16)
    assert np.array_equal(words(tiff(cube), 13), cube)


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("values", [BYTES, WORDS], ids=["8 bits", "16 bits"])
@pytest.mark.parametrize("bands", [3, 4])
def test_colour_tiffs_are_the_pictures_that_pillow_shows_planar_or_not(values, bands, channels):
    values = values[..., :bands].copy()
    values[..., 3:] = np.iinfo(values.dtype).max * (values[..., 3:] % 2)
    picture = Image.open(tiff(values, photometric="rgb"))
    if channels != 4:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    expected = np.atleast_3d(picture.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels]))
    planar = tiff(values.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    for file in (tiff(values, photometric="rgb"), planar):
        assert np.array_equal(shown(file, channels), expected)
        assert np.abs(exact(file, channels) * 255 - expected).max() < 2.5


@pytest.mark.parametrize("mark", ["unspecified", "unassalpha"])
@pytest.mark.parametrize("values", [BYTES, WORDS], ids=["8 bits", "16 bits"])
def test_a_fourth_band_is_data_and_not_opacity(tmp_path, values, mark):
    file = tiff(values[..., :4], photometric="rgb", extrasamples=[mark])
    assert np.array_equal(shown(file, 4), BYTES[..., :4]) and np.array_equal(shown(file), BYTES[..., :3])
    (tmp_path / "1.tif").write_bytes(file.getvalue())
    assert opened(tmp_path, full_precision=None).train.channels == 4


def test_premultiplied_alpha_is_undone_as_in_pillow():
    premultiplied = np.asarray(Image.fromarray(BYTES[..., :4]).convert("RGBa"))
    file = tiff(premultiplied, photometric="rgb", extrasamples=["assocalpha"])
    assert np.array_equal(shown(file, 4), Image.open(file).convert("RGBA"))


@pytest.mark.parametrize(("values", "white"), [(BYTES, 255), (WORDS, 65535)])
def test_zero_is_white_where_a_tiff_says_so(values, white):
    file = tiff(values[..., 0], photometric="miniswhite")
    assert np.array_equal(shown(file, 1), np.rint((white - values[..., :1]) / white * 255))
    assert np.array_equal(np.rint(exact(file, 1) * white), white - values[..., :1])


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.float16, np.float32, np.float64])
def test_signed_and_floating_point_values_are_kept_and_refused_as_bytes(dtype):
    values = (WORDS[..., 0] // 32 - 1000.0).astype(dtype)
    assert np.array_equal((exact if values.dtype.kind == "f" else words)(tiff(values), 1)[..., 0], values)
    with pytest.raises(UnreadableImage, match="--full_precision"):
        read_image(tiff(values))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_as_a_photograph_is(orientation):
    picture = Image.fromarray(BYTES[..., :3])
    picture.getexif()[0x0112] = orientation
    file = tiff(BYTES[..., :3], extratags=[(0x0112, "H", 1, orientation)])
    assert np.array_equal(shown(file), ImageOps.exif_transpose(picture))


@pytest.mark.parametrize("mode", ["1", "P", "CMYK", "YCbCr", "LA"])
def test_other_kinds_of_tiff_are_read_as_pillow_shows_them(mode):
    file = io.BytesIO()
    Image.fromarray(BYTES[..., :3]).convert(mode).save(file, "TIFF")
    if mode == "YCbCr" and int(Image.__version__.partition(".")[0]) < 13:  # which cannot read it unless compressed
        with pytest.raises(UnreadableImage):
            shown(file, 4)
        Image.fromarray(BYTES[..., :3]).convert(mode).save(file := io.BytesIO(), "TIFF", compression="tiff_lzw")
    assert np.array_equal(shown(file, 4), Image.open(file).convert("RGBA"))


@pytest.mark.parametrize("bands", [1, 3, 4])
def test_a_sixteen_bit_png_keeps_its_low_bytes(bands):
    file = io.BytesIO(imagecodecs.png_encode(np.ascontiguousarray(WORDS[..., :bands])))
    assert np.array_equal(words(file, bands), WORDS[..., :bands])


def claiming_size(side):
    file = tiff(BYTES[..., 0])
    file.seek(0)
    for tag in ("ImageWidth", "ImageLength"):
        offset = tifffile.TiffFile(io.BytesIO(file.getvalue())).pages.first.tags[tag].valueoffset
        file.getbuffer()[offset : offset + 4] = struct.pack("<I", side)
    return file


@pytest.mark.parametrize(
    ("file", "channels", "cause"),
    [
        (tiff(WORDS, photometric="minisblack", planarconfig="contig"), 3, "13 band"),
        (tiff(WORDS[..., 0]), 13, "1 band"),
        (tiff(np.full((4, 4), np.inf, np.float32)), 1, "infinity"),
        (tiff(np.ones((4, 4), np.complex64)), 1, "complex64"),
        (io.BytesIO(tiff(WORDS[..., 0]).getvalue()[:-100]), 1, "failed to read"),
        (claiming_size(100_000), 1, "268,435,456 pixels"),
        (dicom(WORDS[..., 0], bits=16, Rows=60_000, Columns=60_000), 1, "268,435,456 pixels"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused_with_its_cause(file, channels, cause):
    with pytest.raises(UnreadableImage, match=cause):
        exact(file, channels)


def test_a_ct_scan_is_read_in_hounsfield_units_and_shown_through_its_window():
    stored = WORDS[..., 0] >> 4
    file = dicom(stored, RescaleSlope=1, RescaleIntercept=-1024, WindowCenter=[40, 0], WindowWidth=[1500, 9])
    assert np.array_equal(words(file, 1)[..., 0], stored - 1024.0)
    windowed = pydicom.pixels.apply_windowing(stored - 1024.0, pydicom.dcmread(io.BytesIO(file.getvalue())))
    assert np.abs(shown(file, 1)[..., 0] - (windowed + 1024) / 4095 * 255).max() <= 0.51


def test_an_inverted_radiograph_is_the_same_image_as_a_plain_one():
    stored = WORDS[..., 0] >> 4
    inverted = dicom(4095 - stored, "MONOCHROME1")
    assert np.array_equal(words(inverted, 1)[..., 0], stored)
    assert np.array_equal(shown(inverted, 1)[..., 0], np.rint(stored / 4095 * 255))


def test_signed_colour_and_many_frame_dicom_files():
    signed = np.moveaxis(WORDS.view(np.int16), 2, 0).copy()
    assert np.array_equal(words(dicom(signed, bits=16), 1, frame=2)[..., 0], signed[2])
    assert np.array_equal(shown(dicom(BYTES[..., :3].copy(), "RGB", 8)), BYTES[..., :3])


def published(name):
    """pydicom ships files that DCMTK, GDCM and scanners encoded."""
    return Path(pydicom.__file__).parent / "data/test_files" / f"{name}.dcm"


@pytest.mark.parametrize(
    ("compressed", "plain", "tolerance"),
    [
        ("MR_small_jpeg_ls_lossless", "MR_small", 0),
        ("SC_rgb_jpeg_gdcm", "SC_rgb_rle", 0),  # JPEG Lossless
        ("SC_rgb_jls_lossy_line", "SC_rgb_rle", 2),
        ("SC_rgb_jls_lossy_sample", "SC_rgb_rle", 2),
    ],
)
def test_compressed_dicom_files_equal_their_plain_twins(compressed, plain, tolerance):
    expected = pydicom.dcmread(published(plain)).pixel_array
    found = exact(published(compressed), 3).squeeze() * (255 if expected.ndim == 3 else 65535)
    assert np.abs(np.rint(found) - np.atleast_3d(expected)).max() <= tolerance


def test_a_twelve_bit_jpeg_gives_the_values_that_dcmtk_decodes():
    found = words(published("JPGExtended"), 1)[..., 0]
    assert found.shape == (1024, 256) and (found[420, 140], found[230, 120], found.max()) == (244, 95, 264)


SLICES = np.moveaxis(WORDS[..., :5], 2, 0).copy()


def page_by_page(slices):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for each in slices:
            writer.write(each)
    return file


@pytest.mark.parametrize(
    "write",
    [
        lambda x: dicom(x, bits=16),
        lambda x: tiff(x, imagej=True, metadata={"axes": "ZYX"}),
        lambda x: tiff(x, imagej=True, metadata={"axes": "TYX"}, truncate=True),
        lambda x: tiff(x, ome=True, metadata={"axes": "ZYX"}),
        lambda x: tiff(x, metadata=None),
        lambda x: tiff(x, volumetric=True, tile=(16, 16)),
        lambda x: tiff(np.stack([x] * 3, axis=3), photometric="rgb"),
        lambda x: tiff(np.stack([x] * 3, axis=1), imagej=True, metadata={"axes": "ZCYX"}),
        page_by_page,
    ],
    ids=["DICOM", "ImageJ", "one block", "OME", "pages", "volumetric", "RGB", "channels", "page by page"],
)
def test_a_volume_is_refused_by_name_until_one_of_its_frames_is_chosen(tmp_path, write):
    (tmp_path / "scan.tif").write_bytes(write(SLICES).getvalue())
    for frame in (None, 5):
        with pytest.raises(UsageError, match=r"scan\.tif is a volume of 5 frames.*--frame"):
            opened(tmp_path, full_precision=None, frame=frame)
    found = opened(tmp_path, full_precision=None, frame=3).train.read(0)
    assert (np.rint(found.numpy() * 65535) == SLICES[3]).all()


def test_animations_stereo_photographs_and_overviews_are_not_volumes(tmp_path):
    red, blue = Image.new("RGB", (8, 8), "red"), Image.new("RGB", (8, 8), "blue")
    for name, format in (("a.gif", "GIF"), ("b.jpg", "MPO"), ("c.png", "PNG"), ("d.webp", "WEBP")):
        red.save(tmp_path / name, format, save_all=True, append_images=[blue])
    with tifffile.TiffWriter(tmp_path / "e.tif") as writer:
        writer.write(np.asarray(red), metadata=None)
        writer.write(np.asarray(blue)[:4, :4], subfiletype=1, metadata=None)
    images = opened(tmp_path).train
    assert [images.read(index)[0].min() > 240 for index in range(len(images))] == [True] * 5


def test_dicom_without_pydicom_names_the_extra(monkeypatch):
    file = dicom(WORDS[..., 0], bits=16)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UsageError, match="`dicom` extra"):
        read_image(file)


def test_a_png_with_a_large_profile_or_comment_is_read():
    comment = PngImagePlugin.PngInfo()
    comment.add_text("history", "x" * (2 << 20), zip=True)
    for metadata in ({"icc_profile": bytes(2 << 20)}, {"pnginfo": comment}):
        file = io.BytesIO()
        Image.fromarray(BYTES[..., :3]).save(file, "PNG", **metadata)
        assert np.array_equal(shown(file), BYTES[..., :3])


def test_pillows_limits_neither_change_nor_apply():
    script = """
import io
from PIL import Image, PngImagePlugin
limits = lambda: (Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK)
Image.MAX_IMAGE_PIXELS = 10
before = limits()
from data_pipeline import read_image
for format in ("PNG", "JPEG", "TIFF"):
    Image.new("RGB", (9, 9)).save(file := io.BytesIO(), format)
    assert read_image(file).shape == (3, 9, 9) and limits() == before
"""
    ended = command("-W", "error::RuntimeWarning", "-c", script)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize("place", [0, 1], ids=["probed", "not probed"])
@pytest.mark.parametrize(
    ("usual", "odd", "cause"),
    [
        (BYTES[..., 0], WORDS[..., 0], "holds 16 bits or more, but other images of the data hold 8 bits"),
        (WORDS[..., 0], WORDS[..., 0].astype(np.float32), "holds floats"),
        (WORDS[..., 0], BYTES[..., 0], "holds 8 bits"),
        (WORDS[..., :4], WORDS[..., :3], "lacks the others' fourth band"),
    ],
)
def test_a_file_unlike_its_set_is_refused_by_name(tmp_path, usual, odd, cause, place):
    for number in range(40):
        values = odd if number == place else usual
        colours = {"photometric": "rgb", "extrasamples": [0] * (values.shape[2] - 3)} if values.ndim == 3 else {}
        tifffile.imwrite(tmp_path / f"{number:02}.tif", values, **colours)
    with pytest.raises(UsageError, match=rf"0{place}\.tif {cause}"):
        opened(tmp_path, full_precision=None).train.read(place)
