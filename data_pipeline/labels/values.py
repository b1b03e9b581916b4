"""One spelling for each label, and the one list of values that mean "no label"."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

NO_CLASS = -1  # among the numbers of classes
MISSING = {  # as R, pandas, databases and spreadsheets write it
    *("", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!"),
}
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_FLAGS = {"1": 1, "1,0": 1, "true": 1, "yes": 1, "y": 1, "0": 0, "0,0": 0, "false": 0, "no": 0, "n": 0, "-1": -1}


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def flag_of(text: str) -> int | None:
    return _FLAGS.get(class_name(text).casefold())


def as_text(value: object) -> str | None:
    """A value of JSON, Parquet or Python, as a spreadsheet would hold it."""
    if isinstance(value, dict) and "path" in value:  # how Hugging Face's datasets refer to a file
        value = value["path"]
    return None if value is None else str(value).strip()


def escaped(name: str) -> str:
    """Bytes of a file's name that are not UTF-8 become escapes such as \\xe9, which a checkpoint can keep."""
    return name.encode(errors="backslashreplace").decode().replace("\\udc", "\\x")


def class_name(value: object) -> str:
    """3, "3" and 3.0 are one class, and so are an accent's two Unicode forms, and the kinds of space."""
    text = " ".join(unicodedata.normalize("NFC", escaped(str(value))).split())
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """In numeric order if all are whole numbers, and otherwise sorted."""
    classes = sorted(set(names))
    return tuple(sorted(classes, key=int) if all(re.fullmatch(r"-?\d{1,99}", name) for name in classes) else classes)


def other_spellings(names: Iterable[str]) -> str:
    """Ends "the labels…" if two differ only in case or form. Single letters may well, as in an alphabet."""
    firsts: dict[str, str] = {}
    for name in names:
        first = firsts.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)
        if first != name and not (len(name) == 1 and name.isalpha()):
            return f'have "{first}" and "{name}", which differ only in case or form: spell them alike'
    return ""


def distinct_names(stored: Sequence[Any]) -> tuple[str, ...]:
    """Classes that share a name, as ImageNet's two cranes do, stay apart. torchvision gives each several names."""
    names = [class_name(name[0] if isinstance(name, list) else name) for name in stored]
    counts = Counter(names)
    return tuple(f"{name} ({number})" if counts[name] > 1 else name for number, name in enumerate(names))


def with_names(numbers: list[Any], names: Sequence[str]) -> list[Any]:
    return [names[each] if type(each) is int and 0 <= each < len(names) else each for each in numbers]
