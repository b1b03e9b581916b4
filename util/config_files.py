"""Reading YAML and JSON configs. Scalars stay text, so `1e-3` and `32_64` mean what the option's type says."""

import json
from pathlib import Path
from typing import Any

import yaml

from util.errors import UsageError, did_you_mean

SHIPPED = Path(__file__).resolve().parent.parent / "configs"
MAX_BYTES = 1 << 20
MAX_NESTING = 16
MAX_BASES = 64


def find_config(name: str, *, beside: Path | None = None, family: str = "") -> Path:
    """A file of the user's, or a shipped one named `configs/mae/cifar10.yaml`, `mae/cifar10` or `cifar10`."""
    portable = Path(name.replace("\\", "/")).expanduser()
    places = [(beside or Path()) / portable, SHIPPED.parent / portable, SHIPPED / portable, SHIPPED / family / portable]
    for place in places:
        for path in (place, Path(f"{place}.yaml")):
            if path.is_file():
                return path
    shipped = [str(path.relative_to(SHIPPED.parent)) for path in SHIPPED.rglob("*.yaml")]
    raise UsageError(f"there is no config file {places[0]}.{did_you_mean(name, shipped)}")


def read_mapping(path: Path) -> dict[str, Any]:
    """The file's keys, with values that are text, lists or mappings. Nothing in it is executed."""
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path} is larger than the {MAX_BYTES >> 20} MB that a config may be")
    raw = path.read_bytes()
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    text = text.replace(":\N{NO-BREAK SPACE}", ": ")  # as pasted from a web page
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, YAML may not
    try:
        _refuse_deep_nesting(text, path)
        node = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise UsageError(f"{path}{where}: not valid YAML: {getattr(error, 'problem', None) or error}") from None
    if node is None:
        raise UsageError(f"{path} is empty")
    if not isinstance(node, yaml.MappingNode):
        raise UsageError(f"{path} must hold lines of the form `key: value`")
    return _plain(node, path, set())


def _refuse_deep_nesting(text: str, path: Path) -> None:
    depth = 0
    for event in yaml.parse(text, Loader=yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING:
            raise UsageError(f"{path} nests deeper than the {MAX_NESTING} levels that a config may")


def _plain(node: yaml.Node, path: Path, seen: set[int]) -> Any:
    where = f"{path}, line {node.start_mark.line + 1}"
    if not node.tag.endswith((":str", ":seq", ":map", ":int", ":float", ":bool")):
        raise UsageError(f"{where}: a config holds plain values, not the tag {node.tag}")
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if id(node) in seen:  # nested aliases can expand without bound
        raise UsageError(f"{where}: an alias may repeat a single value, not a list or a mapping")
    seen.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, path, seen) for item in node.value]
    mapping: dict[str, Any] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise UsageError(f"{where}: a key must be a plain name")
        if key.value in mapping:
            raise UsageError(f'{path}, line {key.start_mark.line + 1}: the key "{key.value}" is repeated')
        mapping[key.value] = _plain(value, path, seen)
    return mapping


def read_with_bases(path: Path) -> list[tuple[Path, dict[str, Any]]]:
    """The files that `base:` names, depth first, and then the file itself: later ones win."""
    layers: list[tuple[Path, dict[str, Any]]] = []

    def visit(file: Path, chain: tuple[Path, ...]) -> None:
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

    visit(path, ())
    return layers
