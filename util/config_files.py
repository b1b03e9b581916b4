"""Reading YAML and JSON configs. Scalars stay text, so `1e-3` and `32_64` mean what the option's type says."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from models.formats.files import is_url
from models.formats.remote import is_remote
from util.errors import UsageError, did_you_mean
from util.storage import Location
from util.text import decode

SHIPPED = Path(__file__).resolve().parent.parent / "configs"
MAX_BYTES = 1 << 20
MAX_NESTING = 16
_MAX_VALUES = 20_000
MAX_BASES = 64
File = Path | Location


def find_config(name: str | File, *, beside: File | None = None, family: str = "") -> File:
    """A file of the user's, or a shipped one named `configs/mae/cifar10.yaml`, `mae/cifar10` or `cifar10`."""
    places = _places(str(name), beside or Path(), family)
    for place in places:
        for path in (place, type(place)(f"{place}.yaml")):
            with reading(path):
                if path.is_file():
                    return path
    shipped = [str(path.relative_to(SHIPPED.parent)) for path in SHIPPED.rglob("*.yaml")]
    shipped += [path.stem for path in (SHIPPED / family).glob("*.yaml")]
    raise UsageError(f"there is no config file {places[0]}.{did_you_mean(str(name), shipped)}")


def _places(name: str, beside: File, family: str) -> list[File]:
    if is_remote(name):
        return [as_file(name)]
    portable = Path(name.replace("\\", "/")).expanduser()
    own = portable if portable.is_absolute() else as_file(beside)
    for part in () if portable.is_absolute() else portable.parts:
        own = own.parent if part == ".." and isinstance(own, Location) else own / part  # buckets have no `..`
    return [own, SHIPPED.parent / portable, SHIPPED / portable, SHIPPED / family / portable]


def as_file(name: str | File) -> File:
    """A `Path` on a disk, and a `Location` at a URL."""
    place = Location(name)
    return place if place.is_remote else Path(place.url)


@contextmanager
def reading(place: File) -> Iterator[None]:
    """A bucket's driver may raise anything: this makes it one message that names the place."""
    try:
        yield
    except Exception as error:
        if hasattr(error, "exit_status"):
            raise
        raise UsageError(f"cannot read {place}: {str(error) or type(error).__name__}") from None


def file_beside(source: str, name: str) -> Location | None:
    """A file of the run which a checkpoint or a folder belongs to, if it is there."""
    if is_url(source):  # a web server has no folders to look in
        return None
    place = Location(source)
    with reading(place):
        file = (place.parent if place.is_file() else place) / name
        return file if file.is_file() else None


def read_mapping(path: str | File, *, aliases: bool = True) -> dict[str, Any]:
    """The file's keys, with values that are text, lists or mappings. Nothing in it is executed."""
    path = as_file(path)
    with reading(path):
        raw = Location(path).read_bytes(MAX_BYTES + 1)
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


def _refuse_excess(text: str, path: File, aliases: bool) -> None:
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


def _plain(node: yaml.Node, path: File) -> Any:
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


def read_with_bases(path: str | File) -> list[tuple[File, dict[str, Any]]]:
    """The files that `base:` names, depth first, and then the file itself: later ones win."""
    layers: list[tuple[File, dict[str, Any]]] = []

    def visit(file: File, chain: tuple[File, ...]) -> None:
        if file.resolve() in [link.resolve() for link in chain]:
            raise UsageError(f"{chain[-1]}: base makes a cycle: {' -> '.join(map(str, (*chain, file)))}")
        if len(layers) + len(chain) > MAX_BASES:
            raise UsageError(f"{path}: base leads to more than {MAX_BASES} files")
        mapping = read_mapping(file)
        bases = mapping.pop("base", [])
        for base in bases if isinstance(bases, list) else filter(None, [bases]):
            try:
                found = find_config(str(base), beside=file.parent)
            except UsageError as error:
                raise UsageError(f"{file}: base: {error}") from None
            visit(found, (*chain, file))
        layers.append((file, mapping))

    visit(as_file(path), ())
    return layers
