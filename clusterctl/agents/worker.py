"""The process in which an agent's environments run, so that a hang or a crash spares the trainer.

Arguments: the file, the class's name, and a descriptor. On that, a request is (episode, a method of
`Instance`, its arguments), and a reply is (episode, result, problem or None). The first request is the job's
`working_dir`, and its reply the class's `Description`. Each instance has a thread of its own, so no episode
waits for another, and what `reset` opens is used by the thread that opened it.
"""

import asyncio
import contextlib
import faulthandler
import inspect
import os
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from clusterctl.agents.arguments import as_declared
from clusterctl.agents.schemas import tool_schema
from clusterctl.common.runfolder.redact import blank
from clusterctl.common.user_code import FileFinder, InvalidFunction, explain, load
from clusterctl.errors import EnvironmentBroken

RESERVED = ("reset", "get_reward", "respond")
MOST_CHARACTERS = 1 << 20  # of a text that leaves this process


class Instance:
    """One object of the user's class. It plays one episode at a time."""

    def __init__(self, make: Callable[[], Any], loop: asyncio.AbstractEventLoop) -> None:
        self.make = make
        self.loop = loop
        self.thread = ThreadPoolExecutor(1)
        self.object: Any = None

    def describe(self) -> dict[str, Any]:
        self.object = self.make()
        if not hasattr(self.object, "reset"):
            raise InvalidFunction(
                "has no method reset; add `def reset(self, **row)`, which begins an episode"
            )
        names = [name for name in dir(self.object) if not name.startswith("_") and name not in RESERVED]
        names = [n for n in names if not inspect.isdatadescriptor(getattr(type(self.object), n, None))]
        methods = {name: method for name in names if inspect.ismethod(method := getattr(self.object, name))}
        tools = [tool_schema(*pair) for pair in methods.items()]
        return {"tools": tools} | {name: hasattr(self.object, name) for name in RESERVED[1:]}

    def reset(self, row: dict[str, Any], seed: int) -> str | None:
        self.object = self.make() if self.object is None else self.object
        seeded = {"seed": seed} if "seed" in inspect.signature(self.object.reset).parameters else {}
        return _text_or_none(self._result(self.object.reset(**seeded | row)))

    def respond(self, text: str) -> str | None:
        return _text_or_none(self._result(self.object.respond(text)))

    def call(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """Returns the observation, and whether the call failed. Both forms are TRL's."""
        try:
            tool = getattr(self.object, name)
            return _text(self._result(tool(**as_declared(tool, arguments)))), False
        except BaseException as error:  # sys.exit() too, which the model's own code may call
            broken = _find_broken(error)
            if broken:
                raise broken from None
            return _text({"error": blank(_message(error))}), True

    def get_reward(self, wants_state: bool) -> tuple[Any, dict[str, Any]]:
        """Also returns the public attributes, which TRL's reward functions read."""
        reward = self._result(self.object.get_reward()) if hasattr(self.object, "get_reward") else None
        state = {}
        for name in dir(self.object) if wants_state else ():
            with contextlib.suppress(Exception):  # a property may raise
                if not name.startswith("_") and not callable(value := getattr(self.object, name)):
                    state[name] = _plain(value)
        return _plain(reward), state

    def _result(self, value: Any) -> Any:
        async def wait() -> tuple[Any, BaseException | None]:
            try:
                return await value, None
            except BaseException as error:  # sys.exit() would end the loop
                return None, error

        if not inspect.isawaitable(value):
            return value
        result, error = asyncio.run_coroutine_threadsafe(wait(), self.loop).result()
        if error:
            raise error
        return result


def _find_broken(error: BaseException) -> EnvironmentBroken | None:
    """Returns the `EnvironmentBroken` that the error is, or that a task group has wrapped in it."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(_find_broken, error.exceptions)), None)
    return error if isinstance(error, EnvironmentBroken) else None


def _message(error: BaseException) -> str:
    """Returns the error's text, with its type where the text alone would tell the model nothing."""
    text = str(error)
    return text if text and isinstance(error, Exception) else repr(error)


def _text(value: Any) -> str:
    """Every observation passes through here. It may quote a secret, which the model must not read."""
    blocks = value if isinstance(value, list) else []
    if blocks and all(isinstance(block, dict) and block.get("type") == "text" for block in blocks):
        value = "".join(str(block.get("text", "")) for block in blocks)
    text = blank(str(value))
    half = MOST_CHARACTERS // 2
    text = text if len(text) <= MOST_CHARACTERS else text[:half] + text[-half:]
    return text.encode(errors="replace").decode()


def _text_or_none(value: Any) -> str | None:
    if isinstance(value, list) and all(isinstance(one, dict) and one.get("type") == "text" for one in value):
        return _text(value or "")
    if not isinstance(value, str | None):
        raise InvalidFunction(f"returned {blank(repr(value)):.200}; it must return text or None")
    return value and _text(value)


def _plain(value: Any) -> Any:
    """Makes a value of types that another process knows."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple | set):
        return [*map(_plain, value)]
    if type(value) in (type(None), bool, int, float, str):
        return value
    return float(value) if hasattr(value, "__float__") else repr(value)


class InstancePool:
    def __init__(self, file: Path, name: str, pipe: Connection) -> None:
        self.file = file
        self.name = name
        self.pipe = pipe
        self.playing: dict[int, Instance] = {}
        self.idle: list[Instance] = []  # as in TRL, an instance is made once and reset often
        self.sending = threading.Lock()
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def serve(self) -> None:
        os.chdir("." if self.pipe.recv() else self.file.parent)
        try:
            make = load(self.file, self.name, "classes")
        except BaseException as error:
            return self.pipe.send((0, None, explain(error, self.file.parent, blank)))
        first = Instance(make, self.loop)
        first.thread.submit(self.answer, first, 0, "describe", ())
        while True:
            episode, method, arguments = self.pipe.recv()
            if method == "reset":
                self.playing[episode] = self.idle.pop() if self.idle else Instance(make, self.loop)
            instance = self.playing[episode]
            instance.thread.submit(self.answer, instance, episode, method, arguments)

    def answer(self, instance: Instance, episode: int, method: str, arguments: tuple[Any, ...]) -> None:
        result = problem = None
        try:
            result = getattr(instance, method)(*arguments)
        except BaseException as error:  # sys.exit() too
            problem = explain(error, self.file.parent, blank)
        if problem or method in ("describe", "get_reward"):
            self.playing.pop(episode, None)
            self.idle += [instance] * (problem is None)
        with self.sending, contextlib.suppress(ConnectionError):
            self.pipe.send((episode, result, problem))


if __name__ == "__main__":
    faulthandler.enable()
    with contextlib.suppress(EOFError, ConnectionError):  # the trainer has gone
        InstancePool(Path(sys.argv[1]), sys.argv[2], Connection(int(sys.argv[3]))).serve()
    faulthandler.dump_traceback_later(5, exit=True, file=os.open(os.devnull, os.O_WRONLY))  # if a tool hangs
elif __name__ == "__mp_main__":  # a process that a tool spawned, which will unpickle its functions
    sys.meta_path.append(FileFinder(Path(sys.argv[1])))
