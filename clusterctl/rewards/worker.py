"""The process in which a reward function runs, so that a hang or a crash cannot take the trainer along.

Arguments: the file, the function's name, and two descriptors. On the first, each request is
(seconds, sample or None to load the file) and each reply is (reward, problem or None). On the second,
faulthandler leaves the stack if the process crashes or passes the deadline; its watchdog is a C thread,
so it fires even while an extension holds the interpreter.
"""

import contextlib
import faulthandler
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from clusterctl.rewards.base import Sample, as_reward, brief

Function = Callable[[str, str, str | None], object]


class Unfit(Exception):
    """The function is missing, or does not keep the contract."""


def load(file: Path, name: str) -> Function:
    sys.path.insert(0, str(file.parent))
    spec = importlib.util.spec_from_file_location("clusterctl_reward", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    function = getattr(module, name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise Unfit(f"does not exist; the file's functions are: {', '.join(defined) or 'none'}")
    try:
        inspect.signature(function).bind("", "", None)
    except TypeError:
        raise Unfit(f"takes {inspect.signature(function)}; make it take (prompt, response, answer)") from None
    return function


def call(function: Function, sample: Sample) -> float:
    value = function(*sample)
    reward = as_reward(value)
    if reward is None:
        raise Unfit(f"returned {brief(value)}; it must return one finite number")
    return reward


def explain(error: BaseException, folder: Path) -> str:
    """The error, and the lines of the user's own files that led to it."""
    frames = [(at.filename, at.lineno, at.line) for at in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno, error.text))
    trail = [
        f"  at {Path(file).name}, line {number}: {(line or '').strip()}"
        for file, number, line in frames
        if Path(file).parent == folder
    ]
    return "\n".join([f"raised {type(error).__name__}: {str(error)[:2000]}", *trail[-5:]])


def serve(file: Path, name: str, requests: Connection, stack: int) -> None:
    faulthandler.enable(stack)
    while True:
        seconds, sample = requests.recv()
        reward, problem = 0.0, None
        faulthandler.dump_traceback_later(seconds, file=stack, exit=True)
        try:
            if sample is None:
                function = load(file, name)
            else:
                reward = call(function, sample)
        except Unfit as unfit:
            problem = str(unfit)
        except BaseException as error:  # sys.exit() too
            problem = explain(error, file.parent)
        faulthandler.cancel_dump_traceback_later()
        requests.send((reward, problem))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # the trainer has gone
        serve(Path(sys.argv[1]), sys.argv[2], Connection(int(sys.argv[3])), int(sys.argv[4]))
