"""Loads a user's Python file in a worker process, and describes its errors. Rewards and agents use it."""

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
from types import ModuleType
from typing import Any

from clusterctl.node.jobs import arguments

MODULE = "clusterctl_reward"  # the name under which the user's file is imported
LOAD_SECONDS = 600  # the file may import torch and load a model
TOO_DEEP = "is nested too deeply for Python; split its longest expression"
LONGEST_ERROR = 2000  # characters of an error's own text that are shown
MOST_FRAMES = 5  # lines of the user's code that are shown for an error


class InvalidFunction(Exception):
    """The function or class is missing, or has the wrong signature or result."""


class FileFinder:
    """Imports the file as a package, so that both relative and absolute imports find the files beside it."""

    def __init__(self, file: Path) -> None:
        self.file = file

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != MODULE:
            return None
        folders = [str(self.file.parent)]
        return importlib.util.spec_from_file_location(name, self.file, submodule_search_locations=folders)


def start_worker(module: str, file: Path, name: str, *descriptors: int) -> subprocess.Popen[bytes]:
    """Starts our `module` in a new process, to serve `name` in the user's `file` on the descriptors."""
    search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    command, env = arguments.hidden(
        [sys.executable, "-uPm", module, str(file), name, *map(str, descriptors)],
        {**os.environ, "PYTHONPATH": search_path},
    )
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=descriptors, env=env)


def describe_exit(status: int) -> str:
    """Returns how a worker process ended, as the end of a sentence about it."""
    if status < 0:
        return f"crashed: {signal.strsignal(-status)}"
    return f"ended its process with status {status}"


def load(file: Path, name: str, kinds: str = "functions") -> Callable[..., Any]:
    """Runs the file, and returns the function or class of this name.

    If there is none, the error lists the file's `kinds`: its "functions" or its "classes".
    """
    module = _run_as_module(file)
    found = getattr(module, name, None)
    if not callable(found):
        is_of_kind = inspect.isclass if kinds == "classes" else inspect.isfunction
        defined = [key for key, value in vars(module).items() if is_of_kind(value)]
        raise InvalidFunction(f"does not exist; the file's {kinds} are: {', '.join(defined) or 'none'}")
    return found


def _run_as_module(file: Path) -> ModuleType:
    # A file with the name of a library, such as math_verify.py, must still be able to import that library.
    has_name_of_library = file.stem.isidentifier() and importlib.util.find_spec(file.stem)
    if has_name_of_library:
        sys.path.append(str(file.parent))
    else:
        sys.path.insert(0, str(file.parent))

    spec = FileFinder(file).find_spec(MODULE)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    try:
        code = compile(file.read_bytes(), file, "exec")
    except (RecursionError, MemoryError):  # the parser reports its own limit as a MemoryError
        raise InvalidFunction(TOO_DEEP) from None
    exec(code, vars(module))
    return module


def explain(error: BaseException, folder: Path, blank: Callable[[str], str]) -> str:
    """Describes the error, with the lines of the files in `folder` that led to it. `blank` hides secrets."""
    if isinstance(error, InvalidFunction):
        return blank(str(error))

    stack = traceback.extract_tb(error.__traceback__)
    frames = [(frame.filename, frame.lineno, frame.line) for frame in stack]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno, error.text))

    own_lines = []
    for file, number, line in frames:
        if Path(file).is_relative_to(folder):
            code = (line or "").strip()
            own_lines.append(blank(f"  at {Path(file).name}, line {number}: {code}"))

    text = blank(str(error))[:LONGEST_ERROR]
    return "\n".join([f"raised {type(error).__name__}: {text}", *own_lines[-MOST_FRAMES:]])
