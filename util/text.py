"""Decoding a user's file, and making any text safe to print."""

import unicodedata
from collections.abc import Iterable

from charset_normalizer import from_bytes

from util.errors import UsageError

# What editors and spreadsheets save. Nearly any bytes are valid Windows-1252, so it comes last.
_DETECTED = ["utf_8", "utf_16", "cp1252"]


def encoding_of(content: bytes, where: object, way_out: str = "Save it as UTF-8.") -> str:
    # A list of paths is no prose, so how much like prose it reads must not count against an encoding.
    matches = from_bytes(content, cp_isolation=_DETECTED, threshold=float("inf"), preemptive_behaviour=False)
    if not matches:
        raise UsageError(f"{where} is not text in UTF-8, UTF-16 or Windows-1252. {way_out}")
    return min((match.encoding for match in matches), key=_DETECTED.index)


def decode(content: bytes, where: object, encoding: str | None = None) -> str:
    """The text, without a byte-order mark. `where` names the file in an error."""
    encoding = encoding or encoding_of(content, where)
    try:
        return content.decode(encoding).removeprefix("\N{BYTE ORDER MARK}")
    except LookupError:
        raise UsageError(f'--encoding is "{encoding}", which is no encoding. Try cp1251, gbk or shift_jis.') from None
    except UnicodeError as error:
        raise UsageError(f"{where} is not in the encoding {encoding}: {error}") from None


def printable(text: str, lacking: Iterable[str] = ()) -> str:
    """With escapes, such as `\\n` and `\\xe9`, for control characters, bytes that were not UTF-8, and the `lacking`."""
    lacking = set(lacking)

    def spelt(character: str) -> str:
        if "\udc80" <= character <= "\udcff":  # how Python holds such a byte of a file's name
            return f"\\x{ord(character) - 0xDC00:02x}"
        is_shown = character.isprintable() and character not in lacking
        return character if is_shown else character.encode("unicode_escape").decode()

    return "".join(map(spelt, unicodedata.normalize("NFC", text)))
