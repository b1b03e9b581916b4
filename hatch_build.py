"""Puts the repository's top level inside a wheel's one package, with its imports prefixed to match."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PrefixImports(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._copies = tempfile.TemporaryDirectory()
        if version == "editable":  # the checkout itself is imported
            return
        root = Path(self.root)
        imports = runpy.run_path(str(root / "vision_recipes" / "_checkout.py"))
        names = imports["top_level"](root)
        for part in [*names.values(), root / "configs", root / "vision_recipes"]:
            for file in part.rglob("*") if part.is_dir() else [part]:
                place = file.relative_to(root)
                if file.is_dir() or self.build_config.path_is_excluded(str(place)):
                    continue
                if file.suffix in (".py", ".pyi"):
                    source, file = file.read_text("utf-8"), Path(self._copies.name, place)
                    file.parent.mkdir(parents=True, exist_ok=True)
                    file.write_text(imports["prefixed"](source, names), "utf-8")
                inside = place if part.name == "vision_recipes" else "vision_recipes" / place
                build_data["force_include"][str(file)] = inside.as_posix()

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._copies.cleanup()
