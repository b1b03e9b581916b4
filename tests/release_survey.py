"""What a version of the project offers to programs, and what a later one has lost of that.

As a script, with the release first on the path, it records the release's survey and makes its runs.
"""

import ast
import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
import io
import json
import shutil
import sys
from functools import cache
from pathlib import Path

import yaml

FAMILIES = {"pretrain": "mae", "finetune": "finetune", "linprobe": "linprobe", "cifar": "cifar", "biggan": "biggan"}
PACKAGES = ("data_pipeline", "evaluation", "models", "recipes", "tools", "training", "util", "vision_recipes")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
REQUIRED = "<required>"


def public_names(root):
    """{"module:Name.member": its parameters, or None if it is not callable}."""
    found = {}
    for file in [*root.glob("*.py"), *(file for package in PACKAGES for file in (root / package).rglob("*.py"))]:
        path = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        if path == "util.backends.xla" and not importlib.util.find_spec("torch_xla"):
            continue
        module = importlib.import_module(path)
        assert Path(module.__file__) == file
        for name in _public(_defined_in(file)):
            thing = getattr(module, name)
            found[f"{path}:{name}"] = _parameters(thing)
            for member in _members(thing):
                found[f"{path}:{name}.{member}"] = _parameters(getattr(thing, member, None))
    return found | {f"vision_recipes:{name}": None for name in sys.modules["vision_recipes"]._MODULES}


def broken_names(released):
    faults = []
    for full_name, parameters in released.items():
        path, _, dotted = full_name.partition(":")
        name, _, member = dotted.partition(".")
        thing = getattr(importlib.import_module(path), name, REQUIRED)
        if thing is REQUIRED or (member and not hasattr(thing, member) and member not in _members(thing)):
            faults.append(f"{full_name} is gone")
        elif parameters is not None:
            now = _parameters(getattr(thing, member, None) if member else thing, anywhere=True)
            faults += [f"{full_name} {fault}" for fault in broken_parameters(parameters, now)]
    return faults


def broken_parameters(before, now):
    """Each is {name: [kind, default]}. Yields how a call that `before` took could fail, or mean something else."""
    if now is None:
        yield "cannot be called"
        return
    order, order_now = ([name for name, (kind, _) in each.items() if kind in POSITIONAL] for each in (before, now))
    if order_now[: len(order)] != order:
        yield f"took {order} by position, and takes {order_now}"
    for name, (_, default) in before.items():
        if name not in now:
            yield f"has lost the parameter {name}"
        elif default not in (REQUIRED, now[name][1]):
            yield f"had {name}={default}, and has {name}={now[name][1]}"
    for name, (kind, default) in now.items():
        if name not in before and default == REQUIRED and not kind.startswith("VAR_"):
            yield f"needs the new parameter {name}"


def _public(names):
    return sorted({name for name in names if not name.startswith("_")})


def _defined_in(file):
    """A package's `__init__` also offers what it imports from the project."""
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (part.id for target in targets for part in _stored(target, ast.Name))
        elif isinstance(node, ast.ImportFrom) and file.stem == "__init__":
            is_ours = node.level or node.module.startswith(PACKAGES)
            yield from (alias.asname or alias.name for alias in node.names if is_ours)


def _stored(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind) and isinstance(node.ctx, ast.Store)]


def _is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith((*PACKAGES, "main_", "engine_"))


def _members(thing):
    """Methods, fields, and whatever is assigned to `self`, those of the project's base classes too."""
    owners = filter(_is_ours, thing.__mro__) if inspect.isclass(thing) else ()
    return sorted({name for owner in owners for name in _own_members(owner)})


@cache
def _own_members(owner):
    tree = ast.parse(inspect.cleandoc("\n" + inspect.getsource(owner)))
    assigned = [node.attr for node in _stored(tree, ast.Attribute) if getattr(node.value, "id", "") == "self"]
    protocol = {"__call__", "__enter__", "__getitem__", "__iter__", "__len__"} & vars(owner).keys()
    return [*_public([*vars(owner), *inspect.get_annotations(owner), *assigned]), *protocol]


def _parameters(thing, anywhere=False):
    if not callable(thing) or not (anywhere or (_is_ours(thing) and not isinstance(thing, dict))):
        return None
    try:
        parameters = inspect.signature(thing).parameters.values()
    except ValueError:  # an exception that keeps the built-in constructor
        return {}
    by_keyword = inspect.isclass(thing) and _is_options(thing) and not anywhere  # nobody counts through 80 options
    return {
        each.name: ["KEYWORD_ONLY" if by_keyword else each.kind.name, _shown(each.default)]
        for each in parameters
        if each.name != "self"
    }


def _shown(default):
    if default is inspect.Parameter.empty:
        return REQUIRED
    return default.__name__ if inspect.isroutine(default) else repr(default)


def _is_options(kind):
    return dataclasses.is_dataclass(kind) and any("declaration" in f.metadata for f in dataclasses.fields(kind))


def command_lines():
    """{"module:OptionsClass": [[flag, text], ...]}: every spelling of every option, with each of its choices."""
    import vision_recipes
    from util.options import spellings

    found = {}
    for command in (*(f"main_{name}" for name in FAMILIES), *vision_recipes.TOOLS):
        module = getattr(vision_recipes, command)
        [name] = [name for name in module.main.__code__.co_names if name.endswith("Options")]
        options = getattr(module, name)
        suffix = getattr(options, "suffix", "")  # that a tool's --output must have
        found[f"{module.__name__}:{name}"] = [
            [flag, text] for flag, (spec, _) in spellings(options).items() for text in _texts(spec, suffix)
        ]
    return found


def _texts(spec, suffix):
    """Values of each kind, and the edges of the range. The release refuses some, and those promise nothing."""
    limits = spec.declared
    usual = spec.choices or {bool: ["true", "no"], str: [f"some text{suffix}"]}.get(spec.kind, ["0.5", "4", "4 8"])
    return [*usual, "none", *(str(edge) for edge in (limits.low, limits.high, limits.unset) if edge is not None)]


def readings(lines):
    """{"module:OptionsClass": {a flag or key as typed: what it sets}}, without those that are refused."""
    from util.config import parse_options
    from util.errors import UsageError
    from util.options import read_option, specs

    found = {}
    for full_name, pairs in lines.items():
        path, _, name = full_name.partition(":")
        options = getattr(importlib.import_module(path), name)
        read = {f"the default of {name}": spec.default for name, spec in specs(options).items()}
        required = [word for spec in specs(options).values() for word in _least_words(spec, options)]
        parsed = set()
        for flag, text in pairs:
            with contextlib.suppress(UsageError):
                field, value = read_option(options, flag, text, file="config.yaml")
                read[f"{flag}: {text}"] = [field, value]
                if flag not in parsed:  # once for each flag, since building a parser is slow
                    read[f"--{flag} {text}"] = getattr(parse_options(options, [*required, f"--{flag}", text]), field)
                    parsed.add(flag)
        found[full_name] = read
    return json.loads(json.dumps(found))


def _least_words(spec, options):
    text = spec.choices[0] if spec.choices else spec.name + getattr(options, "suffix", "")
    return [f"--{spec.name}", text] if spec.declared.required else []


def printed_config(recipe, *flags):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        importlib.import_module(f"main_{recipe}").main([*flags, "--print_config"])
    return yaml.safe_load(printed.getvalue())


def record(root, folder):
    """Leaves each run of runs.json in stopped/, and resumed to its end in ended/."""
    for name, (recipe, flags, stop) in json.loads((folder / "runs.json").read_text()).items():
        main, stopped = importlib.import_module(f"main_{recipe}").main, folder / "stopped" / name
        main([*flags, "--output_dir", stopped, "--max_steps", stop])
        main([*flags, "--output_dir", shutil.copytree(stopped, folder / "ended" / name), "--resume", "auto"])
    configs = {
        recipe: {file.stem: printed_config(recipe, "--config", file) for file in root.glob(f"configs/{family}/*.yaml")}
        for recipe, family in FAMILIES.items()
    }
    lines = command_lines()
    survey = {"configs": configs, "lines": lines, "readings": readings(lines), "names": public_names(root)}
    (folder / "survey.json").write_text(json.dumps(survey))


if __name__ == "__main__":
    record(*map(Path, sys.argv[1:]))
