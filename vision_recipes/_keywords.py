"""`python -m vision_recipes._keywords` writes keywords.py anew, after a change to an option or to `api`."""

import importlib
from pathlib import Path

from ._calling import KEYWORDS, type_of

FILE = Path(__file__).with_name("keywords.py")
_HEAD = '''"""The keywords of `api`, for editors. Do not edit: `python -m vision_recipes._keywords` writes it."""

# ruff: noqa: E501
# fmt: off
from collections.abc import Sequence
from typing import Literal, TypedDict

from ._calling import Text
'''


def source() -> str:
    """Each keyword stands once, with the others that the same calls take, in a class named after the first."""
    importlib.import_module(".api", __package__)
    callers: dict[str, list[str]] = {}
    for name, declared in KEYWORDS.items():
        lines = ["config: Text | None"] * ("resume" in declared)
        for line in lines + [f"{option}: {type_of(spec)}" for option, spec in declared.items()]:
            callers.setdefault(line, []).append(name)
    groups: dict[tuple[str, ...], list[str]] = {}
    for line, names in callers.items():
        groups.setdefault(tuple(names), []).append(line)
    shared: dict[str, tuple[str, ...]] = {}
    for group in (group for group in groups if group[1:]):
        title = f"_{_title(groups[group][0].partition(':')[0])}"
        shared[title + _title(group[0]) * (title in shared)] = group
    classes = [_class(title, [], groups[group]) for title, group in shared.items()]
    for name in KEYWORDS:
        bases = [title for title, group in shared.items() if name in group]
        classes.append(_class(_title(name), bases, groups.get((name,), [])))
    return _HEAD + "".join(classes)


def _title(name: str) -> str:
    return name.title().replace("_", "")


def _class(title: str, bases: list[str], lines: list[str]) -> str:
    body = "".join(f"    {line}\n" for line in lines or ["pass"])
    return f"\n\nclass {title}({', '.join(bases or ['TypedDict'])}, total=False):\n{body}"


if __name__ == "__main__":
    FILE.write_text(source(), encoding="utf-8")
