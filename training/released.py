"""Options that came after a release, with the value that computes what the release did."""

from typing import Any

from util.options import specs

BEFORE_THE_OPTION: dict[str, Any] = {"standing_stats_per_rank": True, "lenient_data": True, "full_precision": False}


def continue_as_begun(options: Any, saved: dict[str, Any]) -> None:
    """Gives a resumed run the release's values, in place: a script of that release holds this very object."""
    options_class: type = type(options)
    declared = specs(options_class)
    for name, released in BEFORE_THE_OPTION.items():
        is_default = name in declared and getattr(options, name) == declared[name].default
        if is_default and saved.get(name, released) == released:
            object.__setattr__(options, name, released)
