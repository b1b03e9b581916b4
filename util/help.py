"""`--help`: one screen, with an example, the options that most users need, and the shipped configs.

An options class may name them as `example` and `main_options`. `--help_all` lists every flag.
"""

import inspect
import textwrap

from util.config_files import SHIPPED
from util.options import Spec, specs

WIDTH = 100


def short_help(options_class: type, family: str | None) -> str:
    declared = specs(options_class)
    names = [name for name in getattr(options_class, "main_options", "").split() if name in declared]
    # A user's own recipe inherits ours, and its own matter most.
    names += [] if "main_options" in vars(options_class) else _declared_in(options_class, declared)
    rows = {f"--{name}": described(declared[name]) for name in names}
    configs = sorted(file.stem for file in (SHIPPED / family).glob("*.yaml")) if family else []
    if family:
        rows["--config"] = "a YAML or JSON file of options" + f", or one of: {', '.join(configs)}" * bool(configs)
    rows["--help_all"] = f"lists all {len(declared)} options"
    lines = [*textwrap.wrap(options_class.__doc__ or "", WIDTH), ""]
    if example := vars(options_class).get("example"):
        lines += [f"  vision-recipes {example}", ""]
    indent = max(map(len, rows)) + 4
    for flag, text in rows.items():
        lines += textwrap.wrap(text, WIDTH, initial_indent=f"  {flag}".ljust(indent), subsequent_indent=" " * indent)
    return "\n".join(lines)


def described(spec: Spec) -> str:
    default = " ".join(map(str, spec.default)) if isinstance(spec.default, tuple) else spec.default
    shows_default = not spec.declared.required and default not in (None, "")
    return spec.declared.help + f" (default: {default})" * shows_default


def _declared_in(options_class: type, declared: dict[str, Spec]) -> list[str]:
    inherited = {name for base in options_class.__bases__ for name in dir(base)}
    return [name for name in inspect.get_annotations(options_class) if name in declared.keys() - inherited]
