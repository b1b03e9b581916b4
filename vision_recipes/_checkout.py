"""Makes a checkout, whose source says `from util import misc`, import as a wheel does: as `vision_recipes.util`.

An installed copy never imports this. It needs only the standard library, since the wheel's build hook runs it too.
"""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Collection, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

PREFIX = "vision_recipes."
_NOT_INSTALLED = ("benchmarks", "examples", "tests", "vision_recipes")


def top_level(root: Path) -> dict[str, Path]:
    """The scripts, engines and packages, by their short names."""
    packages = [file.parent for file in root.glob("*/__init__.py") if file.parent.name not in _NOT_INSTALLED]
    return {path.stem: path for path in sorted([*root.glob("main_*.py"), *root.glob("engine_*.py"), *packages])}


def prefixed(source: str, names: Collection[str]) -> str:
    """The source with its imports of those names taken from `vision_recipes`. Lines keep their numbers."""
    lines = source.split("\n")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and not node.level and str(node.module).partition(".")[0] in names:
            old, new = f"from {node.module} ", f"from {PREFIX}{node.module} "
        elif isinstance(node, ast.Import) and any(alias.name.partition(".")[0] in names for alias in node.names):
            if len(node.names) > 1 or "." in node.names[0].name:
                raise ImportError(f"`{ast.unparse(node)}` cannot be given a prefix: write `from package import module`")
            old, new = "import ", "from vision_recipes import "
        else:
            continue
        lines[node.lineno - 1] = lines[node.lineno - 1].replace(old, new, 1)
    return "\n".join(lines)


class CheckoutFinder:
    """An import finder that loads each module once, under one of its names, and makes the other an alias of it."""

    def __init__(self, root: Path) -> None:
        self.root, self.names = root, top_level(root)
        # A checkout is loaded under its short names, unless a user has one of them and it is not too late.
        self.short_is_real = not any(map(self._is_taken, self.names)) or any(
            name in sys.modules and not self._is_taken(name) for name in self.names
        )

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        short = name.removeprefix(PREFIX)
        top = short.partition(".")[0]
        is_alias = top in self.names and (name != short) == self.short_is_real and not self._is_taken(top)
        if not is_alias and name == short:
            return None
        spec = PathFinder.find_spec(name, path or [str(self.root)])
        if spec and spec.origin and is_alias:
            spec.loader = _Alias(name, spec.origin)
        elif spec and spec.origin and not (self.short_is_real and top not in self.names):
            spec.loader = _Prefixing(name, spec.origin, self.names)
        return spec

    def _is_taken(self, name: str) -> bool:
        """Whether the short name is somebody else's. A folder that holds no code, such as `models/`, takes none."""
        if name in sys.modules:
            spec = getattr(sys.modules[name], "__spec__", None)
            return not (spec and spec.origin and self._is_ours(name, spec.origin))
        found = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)
        if not (spec := next(filter(None, found), None)):
            return False
        if spec.origin:
            return not self._is_ours(name, spec.origin)
        return any(any(Path(folder).glob("*.py")) for folder in spec.submodule_search_locations or ())

    def _is_ours(self, name: str, file: str) -> bool:
        return Path(file).resolve().is_relative_to(self.names[name].resolve())


class _Alias(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        real = self.name.removeprefix(PREFIX) if self.name.startswith(PREFIX) else PREFIX + self.name
        sys.modules[self.name] = importlib.import_module(real)
        # Importing a submodule anew would put it in place of a function that has its name.
        for name in [name for name in sys.modules.copy() if name.startswith(f"{real}.")]:
            sys.modules.setdefault(self.name + name.removeprefix(real), sys.modules[name])


class _Prefixing(SourceFileLoader):
    """Reads a checkout's file as a wheel would hold it. The cached bytecode is left to the plain spelling."""

    def __init__(self, name: str, path: str, names: Collection[str]) -> None:
        super().__init__(name, path)
        self._names = names

    def get_code(self, fullname: str) -> CodeType:
        source = importlib.util.decode_source(self.get_data(self.path))
        return compile(prefixed(source, self._names), self.path, "exec", dont_inherit=True)
