"""A sheet of the images that a model got most wrong."""

from collections.abc import Sequence

from PIL import Image, ImageDraw

from data_pipeline.audit import thumbnail
from data_pipeline.image_set import ImageSet
from evaluation.pictures import LINE, legible

SHOWN, _ACROSS, _SIDE, _CELL = 24, 6, 128, 200  # images, and then pixels


def mistakes_sheet(images: ImageSet, indices: Sequence[int], captions: Sequence[Sequence[str]]) -> Image.Image:
    """Under each image stand the end of its file's name, and its caption's lines."""
    height = _SIDE + LINE * (2 + max(map(len, captions), default=0))
    size = (_CELL * min(len(indices), _ACROSS), height * -(-len(indices) // _ACROSS)) if indices else (_CELL, 2 * LINE)
    picture = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(picture)
    if not indices:
        pen.text((4, 4), "no mistakes", fill="black")
    for place, (index, caption) in enumerate(zip(indices, captions, strict=True)):
        left, top = place % _ACROSS * _CELL + 4, place // _ACROSS * height + 4
        picture.paste(thumbnail(images, index, _SIDE), (left, top))
        for row, line in enumerate([images.name(index), *caption]):
            text, font = legible(line)
            while font.getlength(text) > _CELL - 8:  # a path's end tells more than its start
                text = f"...{text[-_CELL // 2 :][4:]}" if row == 0 else f"{text[: _CELL // 2][:-4]}..."
            pen.text((left, top + _SIDE + row * LINE), text, fill="black", font=font)
    return picture
