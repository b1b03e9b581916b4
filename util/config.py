"""From flags or keywords to an options object: defaults, then `base:` files, then `--config`, then flags."""

import argparse
import inspect
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

import yaml
from upath import UPath

from models.formats.files import locate, read_file
from models.migration import ADDED_OPTIONS, migrate_run
from util.config_files import SHIPPED, find_config, read_mapping, read_with_bases
from util.errors import UsageError, did_you_mean
from util.given_data import is_given
from util.help import described, short_help
from util.options import CommandOptions, Spec, plain_values, read_option, specs, spellings
from util.plugins import load_plugins
from util.storage import file_beside

Options = TypeVar("Options")
AUTOMATIC = ("auto", "automatic")  # values of --resume
_PRINT_CONFIG = "--print_config"  # its key among the flags, which is no keyword's name

# Two ways to say one thing: giving the key clears what an earlier layer said with the other.
CLEARS = {
    "blr": ["lr"],
    "batch_size": ["effective_batch_size", "largest_batch"],
    "effective_batch_size": ["batch_size"],
}
CLEARS |= {"data_path": ["val_data"]}  # and other data has other held-out images
# What `--resume` never takes from the run: its limits, its job, its folders, its code and its devices.
_FOR_ONE_START = {
    *(
        "max_steps",
        "max_hours",
        "eval",
        "lr_find",
        "resume",
        "start_epoch",
        "output_dir",
        "log_dir",
        "plugin",
        "overwrite",
    ),
    *("device", "nproc", "xla", "spmd", "xla_debug", "dist_url", "dist_on_itp", "world_size", "local_rank"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def parse_options(options_class: type[Options], argv: Sequence[object] | None, family: str | None = None) -> Options:
    """`family` is a recipe's folder under `configs/`. Tools have none, and take no config file."""
    return build_options(options_class, read_flags(options_class, argv, family), family)


def read_flags(options_class: type, argv: Sequence[object] | None, family: str | None = None) -> dict[str, Any]:
    """The flags' text by name. An item of `argv` may also be a dict of keywords, which is how `api.run` gives them."""
    argv = sys.argv[1:] if argv is None else argv
    words = [_underscored(str(word)) for word in argv if not isinstance(word, dict)]
    if {"-h", "--help"} & {*words}:
        print(short_help(options_class, family))
        raise SystemExit(0)
    parsed, unknown = _parser(options_class, family).parse_known_args(words)
    keywords = {name: value for item in argv if isinstance(item, dict) for name, value in item.items()}
    given, declared = vars(parsed) | keywords, specs(options_class)
    for word in unknown:
        if word.startswith("--"):
            read_option(options_class, word[2:].partition("=")[0], "")  # raises, with a suggestion
    if unknown:
        spec = next((spec for spec in declared.values() if spec.declared.positional and spec.name not in given), None)
        if spec is None:
            raise UsageError(f'unexpected argument "{unknown[0]}": options look like --name value')
        given[spec.name] = unknown if spec.is_sequence or unknown[1:] else unknown[0]
    if missing := [f"--{name}" for name, spec in declared.items() if spec.declared.required and name not in given]:
        raise UsageError(f"{' and '.join(missing)} must be given")
    return given


def build_options(options_class: type[Options], given: dict[str, Any], family: str | None = None) -> Options:
    """Checked options from flags or keywords, over the config file or the resumed run that those name."""
    given, declared, known = dict(given), specs(cast(type, options_class)), spellings(cast(type, options_class))
    print_config, python_call = given.pop(_PRINT_CONFIG, False), given.pop("python_call", None)
    config = str(given.pop("config", None) or "") if family else ""
    if unknown := [name for name in given if name not in known]:
        raise UsageError(f'unknown option "{unknown[0]}".{did_you_mean(unknown[0], [*known, "config"])}')
    if "plugin" in declared:  # first, since the other options may name what it registers
        _, named = read_option(options_class, "plugin", given.get("plugin", []))
        load_plugins(named if "plugin" in given else _plugins_of(config, family))
    flags = dict(read_option(options_class, name, value) for name, value in given.items())
    if is_given(flags.get("data_path")) and flags.setdefault("dataset", "auto") != "auto":
        raise UsageError(f'dataset="{flags["dataset"]}" is a download, and a Dataset is given too: leave one out')

    layers, saved_runtime_options = _config_layers(options_class, config, family, flags) if family else ([], {})
    values: dict[str, Any] = {"python_call": python_call} if issubclass(options_class, CommandOptions) else {}
    if config and family and issubclass(options_class, CommandOptions):
        values["config_files"] = tuple(str(file) for file, _ in read_with_bases(find_config(config, family=family)))
    for layer in (*layers, flags):
        cleared = {other for name in layer.keys() & CLEARS if layer[name] is not None for other in CLEARS[name]}
        values |= dict.fromkeys(cleared & declared.keys()) | layer
    options = options_class(**values)
    for name in sorted(saved_runtime_options.keys() - flags.keys()):
        value = saved_runtime_options[name]
        try:
            options = options_class(**values | {name: value})
            values[name] = value
        except UsageError as error:
            print(f"warning: the run's --{name} {value} is left out, since {error}", file=sys.stderr)
    if print_config:
        print(to_yaml(plain_values(options)), end="")
        raise SystemExit(0)
    return options


def to_yaml(values: dict[str, Any]) -> str:
    return "".join(
        yaml.safe_dump({key: value}, default_flow_style=None if isinstance(value, list) else False, allow_unicode=True)
        for key, value in values.items()
    )


def _plugins_of(config: str, family: str | None) -> list[str]:
    """Only a config that the user names may ask for one. A run's folder never does."""
    layers = read_with_bases(find_config(config, family=family)) if config and family else []
    named = [mapping["plugin"] for _, mapping in layers if "plugin" in mapping]
    return [] if not named or named[-1] in ("", "null") else named[-1] if isinstance(named[-1], list) else named[-1:]


def _config_layers(
    options_class: type, config: str, family: str, flags: dict[str, Any]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The resumed run's values and the files' and, beside them, its runtime options, to be kept where devices allow."""
    files = read_config(options_class, find_config(config, family=family)) if config else []
    given = {name: value for layer in (*files, flags) for name, value in layer.items()}
    resume, data, names_data = given.get("resume"), flags.get("data_path"), "dataset" in flags or "data_path" in flags
    source = given.get("output_dir") if resume in AUTOMATIC else resume
    values = _saved_values(options_class, source, is_bare=not (config or names_data))
    is_own_data = not names_data or (is_given(data) and values.get("data_path") == str(data))
    if values and (not given.get("eval") or (is_own_data and not config)):  # other data is scored on its own terms
        if values.get("val_data") and values.get("data_path") == str(given.get("data_path")):
            flags.setdefault("val_data", given.get("val_data", values["val_data"]))  # which naming the data would clear
        declared = specs(options_class)
        runtime = {name: values.pop(name) for name in list(values) if declared[name].declared.runtime}
        kept = runtime.keys() - _FOR_ONE_START - given.keys()
        kept -= {"cache_dir"} if config or names_data else set()  # a whole command keeps its machine's unsent saves
        return [values, *files], {name: runtime[name] for name in kept}
    quickstart = SHIPPED / family / "quickstart.yaml"  # a user's own recipe has only its defaults
    return read_config(options_class, quickstart) if quickstart.is_file() and not (config or names_data) else files, {}


def _saved_values(options_class: type, source: str | None, is_bare: bool) -> dict[str, Any]:
    """From the run's config.yaml or, for a checkpoint that was copied alone, from that. None of another recipe's."""
    if not source:
        return {}
    is_file = source.partition("?")[0].endswith(".pth")
    if saved := file_beside(source, "config.yaml"):
        has_begun = is_file or file_beside(source, "checkpoint-last.pth") or file_beside(source, "log.txt")
        stored = migrate_run(read_mapping(saved), {}, saved)[0] if has_begun or is_bare else {}
    else:
        content = read_file(locate(source)) if is_file else {}
        stored = content["args"] if "recipe" in content else {}
    known = spellings(options_class)
    stored = {name: value for name, value in stored.items() if name in known or name not in ADDED_OPTIONS}
    if not stored.keys() <= known.keys():
        return {}
    return dict(read_option(options_class, name, value, file=str(saved or source)) for name, value in stored.items())


def read_config(options_class: type, path: Path | UPath) -> list[dict[str, Any]]:
    """Typed values, one dict for each file of the `base:` chain."""
    layers = []
    for file, mapping in read_with_bases(path):
        layer: dict[str, Any] = {}
        for key, text in mapping.items():
            if not all(isinstance(item, str) for item in (text if isinstance(text, list) else [text])):
                raise UsageError(f'{file}: "{key}" holds nested values, but options are flat `key: value` lines')
            name, value = read_option(options_class, key, text, file=str(file))
            if name in layer:
                raise UsageError(f'{file}: the key "{key}" is repeated: {name} is already set')
            layer[name] = value
        layers.append(layer)
    return layers


def _underscored(word: str) -> str:
    if not word.startswith("--"):
        return word
    name, equals, value = word[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"


def _parser(options_class: type, family: str | None) -> argparse.ArgumentParser:
    parser = _Parser(
        usage="%(prog)s [options]",
        description=options_class.__doc__,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        add_help=False,
    )
    parser.add_argument("--help_all", action="help", help="show this list. --help shows its main part")
    if family:
        parser.add_argument("--config", metavar="FILE", help=f"a YAML or JSON file, or a name from configs/{family}/")
        parser.add_argument(
            _PRINT_CONFIG, dest=_PRINT_CONFIG, action="store_true", help="print the options as YAML, and stop"
        )
    groups = _help_groups(parser, options_class)
    for name, (spec, negated) in spellings(options_class).items():
        if name == spec.name:
            help = described(spec).replace("%", "%%")
        elif name == f"no_{spec.name}":
            help = argparse.SUPPRESS
        else:
            help = f"{'the opposite of' if negated else 'the same as'} --{spec.name}"
        groups[spec.name].add_argument(f"--{name}", help=help, **_shape(spec))
    return parser


def _help_groups(parser: argparse.ArgumentParser, options_class: type) -> dict[str, Any]:
    """An option is listed under the class that first declares it: `SavingOptions` is the heading "saving"."""
    groups: dict[str, Any] = {}
    for owner in options_class.__mro__:
        names = inspect.get_annotations(owner).keys() & specs(options_class).keys()
        if own := [name for name in names if not any(hasattr(base, name) for base in owner.__bases__)]:
            title = " ".join(re.findall(r"[A-Z][a-z]+|[A-Z]+(?![a-z])", owner.__name__.removesuffix("Options"))).lower()
            is_documented = owner is not options_class and not (owner.__doc__ or "").startswith(f"{owner.__name__}(")
            groups |= dict.fromkeys(own, parser.add_argument_group(title, owner.__doc__ if is_documented else None))
    return groups


def _shape(spec: Spec) -> dict[str, Any]:
    if spec.kind is bool:
        return {"nargs": "?", "const": "true", "metavar": "BOOL"}
    if spec.is_sequence:
        return {
            "nargs": "+",
            "metavar": "TEXT" if spec.kind == tuple[str, ...] else "N",
            "action": "extend" if spec.name == "plugin" else "store",
        }
    metavar = "{" + ",".join(spec.choices) + "}" if spec.choices else "TEXT" if spec.kind is str else "N"
    return {"metavar": metavar} | ({"nargs": "?", "const": spec.declared.bare} if spec.declared.bare else {})
