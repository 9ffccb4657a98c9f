"""The process in which a reward function runs, so that a hang or a crash spares the trainer.

Its arguments are the file, the function's name, and two descriptors.

The first descriptor carries requests and replies. The request (seconds, FunctionContext) loads the file, and
its result is how many completions a request may hold. The request (seconds, completions) has their grades as
its result. A reply is (result, problem), where the problem is a text or None.

On the second descriptor, faulthandler writes the stack if the process crashes or passes its deadline. Its
watchdog is a C thread, so it fires even while an extension holds the interpreter.
"""

import asyncio
import contextlib
import faulthandler
import inspect
import os
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from clusterctl.common.runfolder.redact import blank
from clusterctl.common.user_code import FileFinder, explain, load
from clusterctl.rewards import results
from clusterctl.rewards.arguments import bind, check_answers
from clusterctl.rewards.base import Completion, FunctionContext, Grade

Function = Callable[..., Any]
StartedCall = tuple[Any, dict[str, Any]] | BaseException  # its value and logged metrics, or what it raised
BATCH = 64  # completions in one call of a batch function, or in flight with an async one


class Caller:
    """Calls a reward function as its signature asks."""

    def __init__(self, function: Function, context: FunctionContext, folder: Path) -> None:
        self.function = function
        self.folder = folder
        self.binding = bind(inspect.signature(function), context)
        check_answers(function, context)

        candidates = (function, type(function).__call__)  # the second is for a callable object
        is_async = any(map(inspect.iscoroutinefunction, candidates))
        self.batch_size = BATCH if self.binding.convention.batched or is_async else 1
        self.loop = asyncio.new_event_loop()  # one for all calls, since a client may be bound to it

    def grade(
        self, completions: list[Completion], after_call: Callable[[], None] = lambda: None
    ) -> list[Grade]:
        """Returns a grade for each completion. `after_call` runs each time a call has been completed."""
        batches = [completions]
        if not self.binding.convention.batched:
            batches = [[completion] for completion in completions]
        # A plain function is called outside the event loop, since it may run one of its own.
        calls = [self._start(batch) for batch in batches]

        async def finish_one(batch: list[Completion], call: StartedCall) -> list[Grade]:
            grades = await self._finish(batch, call)
            after_call()
            return grades

        async def finish_all() -> list[list[Grade]]:
            return await asyncio.gather(*map(finish_one, batches, calls))

        grades_by_batch = self.loop.run_until_complete(finish_all())
        return [grade for grades in grades_by_batch for grade in grades]

    def _start(self, batch: list[Completion]) -> StartedCall:
        """Calls the function. An async one has only returned its coroutine by then."""
        logged: dict[str, Any] = {}
        try:
            args, named = self.binding.arguments(batch, logged)
            return self.function(*args, **named), logged
        except BaseException as error:  # sys.exit() too
            return error

    async def _finish(self, batch: list[Completion], call: StartedCall) -> list[Grade]:
        """Returns the grades of a call, once it has ended. If it failed, each grade has the error."""
        try:
            if isinstance(call, BaseException):
                raise call
            value, logged = call
            if inspect.isawaitable(value):
                value = await value
            return results.grades(value, logged, len(batch), self.binding.convention)
        except BaseException as error:
            return [Grade(0.0, error=explain(error, self.folder, blank))] * len(batch)


def serve(file: Path, name: str, requests: Connection, stack: int) -> None:
    """Answers requests until the trainer closes the connection."""
    faulthandler.enable(stack)
    while True:
        seconds, request = requests.recv()
        renew_deadline = partial(faulthandler.dump_traceback_later, seconds, file=stack, exit=True)
        renew_deadline()

        result: int | list[Grade] = 0
        problem = None
        try:
            if isinstance(request, FunctionContext):
                if not request.keeps_folder:
                    os.chdir(file.parent)
                caller = Caller(load(file, name), request, file.parent)
                result = caller.batch_size
            else:
                result = caller.grade(request, after_call=renew_deadline)
        except BaseException as error:
            problem = explain(error, file.parent, blank)

        faulthandler.cancel_dump_traceback_later()
        requests.send((result, problem))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # the trainer has gone
        serve(Path(sys.argv[1]), sys.argv[2], Connection(int(sys.argv[3])), int(sys.argv[4]))
elif __name__ == "__mp_main__":  # a process that the reward spawned, which will unpickle its functions
    sys.meta_path.append(FileFinder(Path(sys.argv[1])))
