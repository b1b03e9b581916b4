"""Reading YAML and JSON configs. Scalars stay text, so `1e-3` and `32_64` mean what the option's type says."""

from pathlib import Path
from typing import Any

import yaml
from upath import UPath

from models.errors import ModelError
from models.formats.remote import as_path
from models.migration import migrate_config
from util.errors import UsageError, did_you_mean
from util.storage import is_file, read_start, reading
from util.text import decode

SHIPPED = Path(__file__).resolve().parent.parent / "configs"
MAX_BYTES = 1 << 20
MAX_NESTING = 16
_MAX_VALUES = 20_000
MAX_BASES = 64


def find_config(name: str | Path | UPath, *, beside: UPath | None = None, family: str = "") -> UPath:
    """A file of the user's, or a shipped one named `configs/mae/cifar10.yaml`, `mae/cifar10` or `cifar10`."""
    places = _places(str(name), beside or UPath(), family)
    for place in places:
        for path in (place, as_path(f"{place}.yaml")):
            with reading(path):
                if is_file(path):
                    return path
    shipped = [str(path.relative_to(SHIPPED.parent)) for path in SHIPPED.rglob("*.yaml")]
    shipped += [path.stem for path in (SHIPPED / family).glob("*.yaml")]
    raise UsageError(f"there is no config file {places[0]}.{did_you_mean(str(name), shipped)}")


def _places(name: str, beside: UPath, family: str) -> list[UPath]:
    if as_path(name).protocol:
        return [as_path(name)]
    portable = Path(name.replace("\\", "/")).expanduser()
    own = as_path(portable) if portable.is_absolute() else beside
    for part in () if portable.is_absolute() else portable.parts:
        own = own.parent if own.protocol and part == ".." else own / part  # buckets have no `..`
    shipped = [SHIPPED.parent / portable, SHIPPED / portable, SHIPPED / family / portable]
    return [own, *map(as_path, shipped)]


def read_mapping(path: str | Path | UPath, *, aliases: bool = True) -> dict[str, Any]:
    """The file's keys, with values that are text, lists or mappings. Nothing in it is executed."""
    path = as_path(path)
    with reading(path):
        raw = read_start(path, MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the {MAX_BYTES >> 20} MB that a config may be")
    text = decode(raw, path).replace(":\N{NO-BREAK SPACE}", ": ")  # as pasted from a web page
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, YAML may not
    try:
        _refuse_excess(text, path, aliases)
        node = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        line = "".join(text.splitlines()[mark.line : mark.line + 1]).strip() if mark else ""
        problem = f"{getattr(error, 'problem', None) or error}" + (f", in {line[:60]!r}" if line else "")
        raise UsageError(f"{path}{where}: not valid YAML: {problem}") from None
    if node is None:
        raise UsageError(f"{path} is empty")
    if not isinstance(node, yaml.MappingNode):
        raise UsageError(f"{path} must hold lines of the form `key: value`")
    return _plain(node, path)


def _refuse_excess(text: str, path: UPath, aliases: bool) -> None:
    """Reads only as far as the first limit that is passed, and expands no alias."""
    depth, values, expanded = 0, 0, len(text)
    lengths: dict[str | None, int | None] = {}  # by anchor; None for a list or a mapping
    for event in yaml.parse(text, Loader=yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        values += isinstance(event, yaml.NodeEvent)
        if isinstance(event, yaml.AliasEvent):
            where = f"{path}, line {event.start_mark.line + 1}" if event.start_mark else str(path)
            if not aliases:
                raise UsageError(f"{where}: no run writes an alias: put the value in the place of *{event.anchor}")
            if (length := lengths.get(event.anchor, 0)) is None:  # nested ones can expand without bound
                raise UsageError(f"{where}: an alias may repeat a single value, not a list or a mapping")
            if (expanded := expanded + length) > MAX_BYTES:
                raise UsageError(f"{where}: aliases make it larger than the {MAX_BYTES >> 20} MB that a config may be")
        elif isinstance(event, yaml.NodeEvent):
            lengths[event.anchor] = len(event.value) if isinstance(event, yaml.ScalarEvent) else None
        if depth > MAX_NESTING:
            raise UsageError(f"{path} nests deeper than the {MAX_NESTING} levels that a config may")
        if values > _MAX_VALUES:
            raise UsageError(f"{path} holds more than the {_MAX_VALUES:,} values that a config may")


def _plain(node: yaml.Node, path: UPath) -> Any:
    where = f"{path}, line {node.start_mark.line + 1}"
    if not node.tag.endswith((":str", ":seq", ":map", ":int", ":float", ":bool")):
        raise UsageError(f"{where}: a config holds plain values, not the tag {node.tag}")
    if isinstance(node, yaml.ScalarNode):
        if "\0" in node.value:
            raise UsageError(f"{where}: the value holds a NUL character, which no name or path can")
        # JSON escapes an emoji or a rare Chinese character as two halves, which YAML's reader leaves apart.
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, path) for item in node.value]
    mapping: dict[str, Any] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise UsageError(f"{where}: a key must be a plain name")
        if key.value in mapping:
            raise UsageError(f'{path}, line {key.start_mark.line + 1}: the key "{key.value}" is repeated')
        mapping[key.value] = _plain(value, path)
    return mapping


def read_with_bases(path: str | Path | UPath) -> list[tuple[UPath, dict[str, Any]]]:
    """The files that `base:` names, depth first, and then the file itself: later ones win."""
    layers: list[tuple[UPath, dict[str, Any]]] = []

    def visit(file: UPath, chain: tuple[UPath, ...]) -> None:
        if file.resolve() in [link.resolve() for link in chain]:
            raise UsageError(f"{chain[-1]}: base makes a cycle: {' -> '.join(map(str, (*chain, file)))}")
        if len(layers) + len(chain) > MAX_BASES:
            raise UsageError(f"{path}: base leads to more than {MAX_BASES} files")
        try:
            mapping = migrate_config(read_mapping(file), file)
        except ModelError as error:
            raise UsageError(str(error)) from None
        bases = mapping.pop("base", [])
        for base in bases if isinstance(bases, list) else filter(None, [bases]):
            try:
                found = find_config(str(base), beside=file.parent)
            except UsageError as error:
                raise UsageError(f"{file}: base: {error}") from None
            visit(found, (*chain, file))
        layers.append((file, mapping))

    visit(as_path(path), ())
    return layers
