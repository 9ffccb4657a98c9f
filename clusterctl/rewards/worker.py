"""The process in which a reward function runs, so that a hang or a crash spares the trainer.

Arguments: the file, the function's name, and two descriptors. On the first, a request is (seconds, a
FunctionContext) to load the file, or (seconds, completions). A reply is (result, problem or None): how many
completions a request may hold, or their grades. On the second,
faulthandler leaves the stack if the process crashes or passes the deadline; its watchdog is a C thread,
so it fires even while an extension holds the interpreter.
"""

import asyncio
import contextlib
import faulthandler
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from clusterctl.rewards import results
from clusterctl.rewards.arguments import InvalidFunction, bind, changes
from clusterctl.rewards.base import TOO_DEEP, Completion, FunctionContext, Grade, Sample
from clusterctl.runfolder.records import warn

Function = Callable[..., Any]
MODULE = "clusterctl_reward"
BATCH = 64  # completions in one call of a batch function, or in flight with an async one


class RewardFinder:
    """Imports the reward's file as a package, so that it can import its neighbours with a dot or without."""

    def __init__(self, file: Path) -> None:
        self.file = file

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != MODULE:
            return None
        folders = [str(self.file.parent)]
        return importlib.util.spec_from_file_location(name, self.file, submodule_search_locations=folders)


def load(file: Path, name: str) -> Function:
    shadows = file.stem.isidentifier() and importlib.util.find_spec(file.stem)  # as math_verify.py does
    sys.path.insert(len(sys.path) if shadows else 0, str(file.parent))
    spec = RewardFinder(file).find_spec(MODULE)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        code = compile(file.read_bytes(), file, "exec")
    except (RecursionError, MemoryError):  # the second is how the parser reports its own limit
        raise InvalidFunction(TOO_DEEP) from None
    exec(code, vars(module))

    function = getattr(module, name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InvalidFunction(f"does not exist; the file's functions are: {', '.join(defined) or 'none'}")
    return function


class Caller:
    """Calls a reward function as its signature asks."""

    def __init__(self, function: Function, context: FunctionContext, folder: Path) -> None:
        self.function, self.folder = function, folder
        self.binding = bind(signature := inspect.signature(function), context)
        for change in changes(signature, self.binding, context):
            warn(change)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.most = BATCH if self.binding.convention.batched or self.is_async else 1
        self.loop = asyncio.new_event_loop()  # one for all calls, since a client may be bound to it

    def grade(
        self, completions: list[Completion], after_call: Callable[[], None] = lambda: None
    ) -> list[Grade]:
        calls = [completions] if self.binding.convention.batched else [[one] for one in completions]
        # A plain function is called outside the loop, since it may run one of its own.
        started = [self._start(batch) for batch in calls]

        async def finish() -> list[list[Grade]]:
            async def one(batch: list[Completion], call: Any) -> list[Grade]:
                grades = await self._finish(batch, call)
                after_call()
                return grades

            return await asyncio.gather(*map(one, calls, started))

        return [grade for grades in self.loop.run_until_complete(finish()) for grade in grades]

    def _start(self, batch: list[Completion]) -> tuple[Any, dict[str, Any]] | BaseException:
        logged: dict[str, Any] = {}
        try:
            args, named = self.binding.arguments(batch, logged)
            return self.function(*args, **named), logged
        except BaseException as error:  # sys.exit() too
            return error

    async def _finish(self, batch: list[Completion], started: Any) -> list[Grade]:
        try:
            if isinstance(started, BaseException):
                raise started
            value, logged = started
            value = await value if inspect.isawaitable(value) else value
            return results.grades(value, logged, len(batch), self.binding.convention)
        except BaseException as error:
            return [Grade(0.0, error=explain(error, self.folder))] * len(batch)


def call(function: Function, sample: Sample) -> float:
    """Score one sample in this process."""
    [grade] = Caller(function, FunctionContext(), Path()).grade([Completion(*sample)])
    if grade.error:
        raise InvalidFunction(grade.error)
    return grade.total


def explain(error: BaseException, folder: Path) -> str:
    """Describe the error, with the lines of the user's own files that led to it."""
    if isinstance(error, InvalidFunction):
        return str(error)
    frames = [(at.filename, at.lineno, at.line) for at in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno, error.text))
    trail = [
        f"  at {Path(file).name}, line {number}: {(line or '').strip()}"
        for file, number, line in frames
        if Path(file).is_relative_to(folder)
    ]
    return "\n".join([f"raised {type(error).__name__}: {str(error)[:2000]}", *trail[-5:]])


def serve(file: Path, name: str, requests: Connection, stack: int) -> None:
    faulthandler.enable(stack)
    while True:
        seconds, request = requests.recv()
        result: int | list[Grade] = 0
        problem = None
        renew_deadline = partial(faulthandler.dump_traceback_later, seconds, file=stack, exit=True)
        renew_deadline()
        try:
            if isinstance(request, FunctionContext):
                os.chdir("." if request.keeps_folder else file.parent)
                caller = Caller(load(file, name), request, file.parent)
                result = caller.most
            else:
                result = caller.grade(request, after_call=renew_deadline)
        except BaseException as error:
            problem = explain(error, file.parent)
        faulthandler.cancel_dump_traceback_later()
        requests.send((result, problem))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # the trainer has gone
        serve(Path(sys.argv[1]), sys.argv[2], Connection(int(sys.argv[3])), int(sys.argv[4]))
elif __name__ == "__mp_main__":  # a process that the reward spawned, which will unpickle its functions
    sys.meta_path.append(RewardFinder(Path(sys.argv[1])))
