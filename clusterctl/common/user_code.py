"""Loads a user's Python file in a worker process, and describes its errors. For rewards and agents."""

import importlib.util
import inspect
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from clusterctl.node.jobs import arguments

MODULE = "clusterctl_reward"
LOAD_SECONDS = 600  # the file may import torch and load a model
TOO_DEEP = "is nested too deeply for Python; split its longest expression"


class InvalidFunction(Exception):
    """The function or class is missing, or has the wrong signature or result."""


class FileFinder:
    """Imports the file as a package, so that it can import its neighbours with a dot or without."""

    def __init__(self, file: Path) -> None:
        self.file = file

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != MODULE:
            return None
        folders = [str(self.file.parent)]
        return importlib.util.spec_from_file_location(name, self.file, submodule_search_locations=folders)


def start_worker(module: str, file: Path, name: str, *descriptors: int) -> subprocess.Popen[bytes]:
    command, env = arguments.hidden(
        [sys.executable, "-uPm", module, str(file), name, *map(str, descriptors)],
        {**os.environ, "PYTHONPATH": os.pathsep.join(str(Path(one).absolute()) for one in sys.path)},
    )
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=descriptors, env=env)


def describe_exit(status: int) -> str:
    return (
        f"crashed: {signal.strsignal(-status)}" if status < 0 else f"ended its process with status {status}"
    )


def load(file: Path, name: str, kinds: str = "functions") -> Callable[..., Any]:
    """If there is no `name`, the error lists the file's `kinds`: its "functions" or its "classes"."""
    shadows = file.stem.isidentifier() and importlib.util.find_spec(file.stem)  # as math_verify.py does
    sys.path.insert(len(sys.path) if shadows else 0, str(file.parent))
    spec = FileFinder(file).find_spec(MODULE)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        code = compile(file.read_bytes(), file, "exec")
    except (RecursionError, MemoryError):  # the second is how the parser reports its own limit
        raise InvalidFunction(TOO_DEEP) from None
    exec(code, vars(module))

    found = getattr(module, name, None)
    if not callable(found):
        is_one = inspect.isclass if kinds == "classes" else inspect.isfunction
        defined = [key for key, value in vars(module).items() if is_one(value)]
        raise InvalidFunction(f"does not exist; the file's {kinds} are: {', '.join(defined) or 'none'}")
    return found


def explain(error: BaseException, folder: Path, blank: Callable[[str], str]) -> str:
    """Describe the error, with the lines of the user's own files that led to it. `blank` hides secrets."""
    if isinstance(error, InvalidFunction):
        return blank(str(error))
    frames = [(at.filename, at.lineno, at.line) for at in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno, error.text))
    trail = [
        f"  at {Path(file).name}, line {number}: {(line or '').strip()}"
        for file, number, line in frames
        if Path(file).is_relative_to(folder)
    ]
    return "\n".join([f"raised {type(error).__name__}: {blank(str(error))[:2000]}", *map(blank, trail[-5:])])
