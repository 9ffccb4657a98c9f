"""The first code that a node runs: it imports the rest of the package from memory, leaving no file.

It must parse on Python 3.6, to report that version.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Dict, Optional

PACKAGE = "clusterctl_node"
TOO_OLD = "is too old for clusterctl"  # protocol: remote/diagnose.py looks for it in the stderr of ssh


class Importer:
    def __init__(self, sources: Dict[str, str]) -> None:
        self.files = sources
        self.sources = {(PACKAGE + "." + k).replace(".__init__", ""): v for k, v in sources.items()}

    def find_spec(self, name: str, *_: object) -> Optional[ModuleSpec]:
        if name not in self.sources:
            return None
        return ModuleSpec(name, self, is_package=name == PACKAGE)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self.sources[module.__name__], module.__name__, "exec"), module.__dict__)


def main(sources: Dict[str, str]) -> None:
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit("Python " + sys.version.split()[0] + " " + TOO_OLD)
    sys.meta_path.insert(0, Importer(sources))
    import_module(PACKAGE + ".agent").serve()
