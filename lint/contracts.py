"""import-linter's contracts, over the scripts and engines too. Its own `root_packages` can only be folders."""

import runpy
from pathlib import Path
from typing import Any

import grimp
from importlinter.contracts.layers import LayersContract
from importlinter.contracts.protected import ProtectedContract
from importlinter.domain.contract import ContractCheck, InvalidContractOptions

ROOT = Path(__file__).resolve().parent.parent
# Not imported: `vision_recipes` would then take the whole checkout for its submodules.
_top_level = runpy.run_path(str(ROOT / "vision_recipes" / "_checkout.py"))["top_level"]
NAMES = [*_top_level(ROOT), "vision_recipes"]


def _whole_graph() -> grimp.ImportGraph:
    return grimp.build_graph(*NAMES, include_external_packages=True, cache_dir=None)


class Layers(LayersContract):
    def validate(self) -> None:
        super().validate()
        layers: Any = self.layers
        if missing := set(NAMES) - {tail.name for layer in layers for tail in layer.module_tails}:
            raise InvalidContractOptions({"layers": f"Give these a layer: {', '.join(sorted(missing))}."})

    def check(self, graph: grimp.ImportGraph, verbose: bool, **kwargs: Any) -> ContractCheck:
        return super().check(_whole_graph(), verbose, **kwargs)


class Protected(ProtectedContract):
    def check(self, graph: grimp.ImportGraph, verbose: bool, **kwargs: Any) -> ContractCheck:
        return super().check(_whole_graph(), verbose, **kwargs)
