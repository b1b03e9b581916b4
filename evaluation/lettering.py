"""Users' text in pictures: it never draws as boxes, and different names never look the same."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from util.text import printable

MAX_LABEL = 24  # characters
_DEFAULT_FONT = "DejaVu Sans"  # comes with matplotlib


@cache
def fonts_for(text: str) -> tuple[list[str], set[str]]:
    """The font families that draw the text, and the characters that no font of this system has."""
    from matplotlib import font_manager, ft2font

    families, lacking = [_DEFAULT_FONT], {character for character in printable(text) if not character.isascii()}
    if not lacking:
        return families, lacking
    # Asking the system finds fonts that were installed after matplotlib made its list.
    for file in [font_manager.findfont(_DEFAULT_FONT), *sorted(font_manager.findSystemFonts())]:
        with suppress(OSError, RuntimeError, ValueError):  # a damaged font, or one of bitmaps
            font = ft2font.FT2Font(file)
            found = {character for character in lacking if font.get_char_index(ord(character))}
            if found and "lastresort" not in font.family_name.replace(" ", "").lower():  # its glyphs are the boxes
                if font.family_name not in families:
                    font_manager.fontManager.addfont(file)
                    families.append(font.family_name)
                lacking -= found
        if not lacking:
            break
    return families, lacking


def class_labels(names: Sequence[str], numbers: Sequence[int], lacking: set[str]) -> list[str]:
    """Short and distinct. `#3` is the class of that number, where its name cannot be drawn or told from another."""
    whole = [printable(name) for name in names]
    whole = [f"#{number}" if lacking & set(name) else name for name, number in zip(whole, numbers, strict=True)]
    labels = [_ends(name) for name in whole]
    uses = Counter(labels)
    labels = [
        label if uses[label] == 1 else _difference(name, whole) for name, label in zip(whole, labels, strict=True)
    ]
    if len({label.strip() for label in labels}) == len(labels):
        return labels
    return [f"#{n}" if label == f"#{n}" else f"#{n} {label}" for n, label in zip(numbers, labels, strict=True)]


def _ends(name: str) -> str:
    half = MAX_LABEL // 2
    return name if len(name) <= MAX_LABEL else f"{name[:half]}…{name[1 - half :]}"


def _difference(name: str, names: Sequence[str]) -> str:
    """The stretch in which a long name parts from the one that is most like it."""
    starts = (os.path.commonprefix([name, other]) for other in names if other != name)  # noqa: RUF071  (not paths)
    shared = max(map(len, starts), default=0)
    start = max(0, min(shared - MAX_LABEL // 2, len(name) - MAX_LABEL))
    end = start + MAX_LABEL
    return ("…" if start else "") + name[start:end] + ("…" if name[end:] else "")
