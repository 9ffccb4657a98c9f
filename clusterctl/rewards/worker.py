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
BATCH = 64  # completions in one call of a batch function, or in flight with an async one


class Caller:
    """Calls a reward function as its signature asks."""

    def __init__(self, function: Function, context: FunctionContext, folder: Path) -> None:
        self.function = function
        self.folder = folder
        self.binding = bind(inspect.signature(function), context)
        check_answers(function, context)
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
            return [Grade(0.0, error=explain(error, self.folder, blank))] * len(batch)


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
            problem = explain(error, file.parent, blank)
        faulthandler.cancel_dump_traceback_later()
        requests.send((result, problem))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # the trainer has gone
        serve(Path(sys.argv[1]), sys.argv[2], Connection(int(sys.argv[3])), int(sys.argv[4]))
elif __name__ == "__mp_main__":  # a process that the reward spawned, which will unpickle its functions
    sys.meta_path.append(FileFinder(Path(sys.argv[1])))
