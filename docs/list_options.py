"""`python -m docs.list_options` writes options.md from the options' declarations."""

import inspect
import re
from pathlib import Path
from typing import Any

from main_adapt import AdaptOptions
from main_cifar import CifarOptions
from main_distill import DistillOptions
from main_finetune import FinetuneOptions
from main_linprobe import ProbeOptions
from main_pretrain import PretrainOptions
from main_segment import SegmentOptions
from recipes.few_labels.options import FitOptions
from recipes.gan.options import BigGANOptions
from tools import baselines, check_data, compare, embed, export, fid, predict, sample, suggest, sweep, visualize
from util.options import Spec, specs

PAGE = Path(__file__).with_name("options.md")
COMMANDS: dict[str, type] = {
    "suggest": suggest.SuggestOptions,
    "fit": FitOptions,
    "pretrain": PretrainOptions,
    "finetune": FinetuneOptions,
    "linprobe": ProbeOptions,
    "distill": DistillOptions,
    "adapt": AdaptOptions,
    "segment": SegmentOptions,
    "cifar": CifarOptions,
    "biggan": BigGANOptions,
    "predict": predict.PredictOptions,
    "embed": embed.EmbedOptions,
    "visualize": visualize.VisualizeOptions,
    "export": export.ExportOptions,
    "sample": sample.SampleOptions,
    "fid": fid.FidOptions,
    "check-data": check_data.CheckDataOptions,
    "sweep": sweep.SweepOptions,
    "compare": compare.CompareOptions,
    "baselines": baselines.BaselinesOptions,
}
_INTRODUCTION = """<!-- Do not edit: `python -m docs.list_options` writes this page. -->
# Options

Each option is a flag and a keyword of [`api`](python.md). A recipe's options are also the keys of its
[config](runs.md#options), which `--config` names and `--print_config` prints. The defaults here apply where no config
sets another value."""


def page() -> str:
    groups = _groups()
    index = ["| Command | Its groups of options |", "|---|---|"]
    for command in COMMANDS:
        titles = [title for title, (_, commands) in reversed(groups.items()) if command in commands]
        links = ", ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in titles)
        index.append(f"| `{command}` | {links} |")
    sections = [_section(title, names, commands) for title, (names, commands) in groups.items()]
    return "\n\n".join([_INTRODUCTION, "\n".join(index), *sections]) + "\n"


def _groups() -> dict[str, tuple[list[str], list[str]]]:
    """By title, the options and the commands that take them. A group is a shared class, or else one command's own."""
    shared, own = {}, {}
    for command, options_class in COMMANDS.items():
        own_names: list[str] = []
        for owner in reversed(options_class.__mro__):
            names = [name for name in specs(options_class) if _is_first_to_declare(owner, name)]
            commands = [name for name, other in COMMANDS.items() if issubclass(other, owner)]
            if commands == [command]:
                own_names = names + own_names
            elif names:
                title = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", owner.__name__.removesuffix("Options")).capitalize()
                shared[title] = names, commands
        if own_names:
            own[command] = own_names, [command]
    return shared | own


def _is_first_to_declare(owner: type, name: str) -> bool:
    return name in inspect.get_annotations(owner) and not any(hasattr(base, name) for base in owner.__bases__)


def _section(title: str, names: list[str], commands: list[str]) -> str:
    lines = [f"## {title}", ""]
    if len(commands) > 1:
        lines += [f"For {_listed(commands)}.", ""]
    lines += ["| Option | Meaning | Values | Default |", "|---|---|---|---|"]
    for name in names:
        # A command may declare an inherited option again, with its own meaning or limits. That gets another row.
        rows: dict[tuple[str, str, str], dict[str, Spec]] = {}
        for command in commands:
            spec = specs(COMMANDS[command])[name]
            rows.setdefault((_flags(spec), spec.declared.help, _values(spec)), {})[command] = spec
        for number, ((flags, meaning, values), by_command) in enumerate(rows.items()):
            where = f" in {_listed(list(by_command))}" if number else ""
            lines.append(f"| {flags}{where} | {_escaped(meaning)} | {values} | {_defaults(by_command)} |")
    return "\n".join(lines)


def _flags(spec: Spec) -> str:
    flags = _listed([f"--{name}" for name in (spec.name, *spec.declared.aliases)])
    return f"{flags} (opposite: `--{spec.declared.opposite}`)" if spec.declared.opposite else flags


def _values(spec: Spec) -> str:
    declared = spec.declared
    if declared.registry is not None:
        return _listed([name for name in spec.choices if name not in declared.registry.added]) + ", or a plugin's"
    if spec.choices:
        return _listed(list(spec.choices))
    kind = spec.kind.__args__[0] if spec.is_sequence else spec.kind
    text = {bool: "switch", int: "integer", float: "number"}.get(kind, "text") + " list" * spec.is_sequence
    if declared.low is not None and declared.high is not None:
        return f"{text}, {declared.low} to {declared.high}"
    limits = {"≥": declared.low, ">": declared.above, "≤": declared.high, "<": declared.below}
    return ", ".join([text, *(f"{sign} {limit}" for sign, limit in limits.items() if limit is not None)])


def _defaults(by_command: dict[str, Spec]) -> str:
    commands: dict[str, list[str]] = {}
    for command, spec in by_command.items():
        commands.setdefault("required" if spec.declared.required else _typed(spec.default), []).append(command)
    usual, *others = sorted(commands, key=lambda default: -len(commands[default]))
    exceptions = "".join(f"{default} in {_listed(commands[default])}; " for default in others)
    return f"{exceptions}otherwise {usual}" if others else usual


def _typed(value: Any) -> str:
    if value is None or value == ():
        return "unset"
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"`{' '.join(map(str, value)) if isinstance(value, tuple) else value}`"


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _escaped(text: str) -> str:
    return re.sub(r"[|<*]", r"\\\g<0>", text)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
