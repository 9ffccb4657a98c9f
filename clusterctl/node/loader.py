"""Imports the rest of this package from memory, so that an SSH session leaves no file on the node.

This is the first code that a node runs. It must parse on Python 3.6, to report that the version is too old.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Dict, Optional

PACKAGE = "clusterctl_node"
TOO_OLD = "is too old for clusterctl"  # protocol: control/ssh/diagnose.py looks for it in the stderr of ssh


class Importer:
    """An import hook that loads PACKAGE from `files`, which maps each file's path to its source."""

    def __init__(self, files: Dict[str, str]) -> None:
        self.files = files

    def find_spec(self, name: str, *_: object) -> Optional[ModuleSpec]:
        path = self._path(name)
        if path is None:
            return None
        return ModuleSpec(name, self, is_package=path.endswith("__init__.py"))  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path = self._path(module.__name__)
        assert path
        exec(compile(self.files[path], module.__name__, "exec"), module.__dict__)

    def _path(self, name: str) -> Optional[str]:
        """Returns the path of a module's file, or None if the module is not ours."""
        top, *parts = name.split(".")
        if top != PACKAGE:
            return None

        for path in ("/".join([*parts, "__init__.py"]), "/".join(parts) + ".py"):
            if path in self.files:
                return path
        return None


def main(files: Dict[str, str]) -> None:
    """Checks Python's version, makes the sources in `files` importable, and answers the laptop's calls."""
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit("Python " + sys.version.split()[0] + " " + TOO_OLD)

    sys.meta_path.insert(0, Importer(files))
    import_module(PACKAGE + ".agent.server").serve()
