"""The process in which an agent's environments run, so that a hang or a crash spares the trainer.

Its arguments are the file, the class's name, and a pipe's descriptor. On the pipe, a request is (episode, a
method of `Instance`, its arguments), and a reply is (episode, result, problem or None). The first request
says whether the job has a `working_dir`, and its reply is the class's `Description`.

Each instance has a thread of its own, so no episode waits for another, and what `reset` opens is used by the
thread that opened it.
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

RESERVED = ("reset", "get_reward", "respond")  # the public methods that are not tools
MOST_CHARACTERS = 1 << 20  # of a text that leaves this process


class Instance:
    """One object of the user's class. It plays one episode at a time."""

    def __init__(self, make: Callable[[], Any], loop: asyncio.AbstractEventLoop) -> None:
        self.make = make
        self.loop = loop
        self.thread = ThreadPoolExecutor(1)
        self.object: Any = None

    def describe(self) -> dict[str, Any]:
        """Makes the object, and returns the fields of its `Description`."""
        self.object = self.make()
        if not hasattr(self.object, "reset"):
            raise InvalidFunction(
                "has no method reset; add `def reset(self, **row)`, which begins an episode"
            )

        tools = [tool_schema(name, method) for name, method in self._tools().items()]
        return {
            "tools": tools,
            "get_reward": hasattr(self.object, "get_reward"),
            "respond": hasattr(self.object, "respond"),
        }

    def _tools(self) -> dict[str, Callable[..., Any]]:
        """Returns the object's public methods, other than the reserved ones."""
        tools: dict[str, Callable[..., Any]] = {}
        for name in dir(self.object):
            if name.startswith("_") or name in RESERVED:
                continue
            if inspect.isdatadescriptor(getattr(type(self.object), name, None)):
                continue  # reading a property would run the user's code
            attribute = getattr(self.object, name)
            if inspect.ismethod(attribute):
                tools[name] = attribute
        return tools

    def reset(self, row: dict[str, Any], seed: int) -> str | None:
        """Begins an episode. `reset` gets the row's columns, and the seed if it has such a parameter."""
        if self.object is None:
            self.object = self.make()
        arguments = dict(row)
        if "seed" in inspect.signature(self.object.reset).parameters:
            arguments = {"seed": seed} | row
        return _text_or_none(self._result(self.object.reset(**arguments)))

    def respond(self, text: str) -> str | None:
        return _text_or_none(self._result(self.object.respond(text)))

    def call(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """Calls a tool. Returns the observation, written as TRL writes it, and whether the call failed."""
        try:
            tool = getattr(self.object, name)
            result = self._result(tool(**as_declared(tool, arguments)))
            return _text(result), False
        except BaseException as error:  # sys.exit() too, which the model's own code may call
            broken = _find_broken(error)
            if broken:
                raise broken from None
            return _text({"error": blank(_message(error))}), True

    def get_reward(self, wants_state: bool) -> tuple[Any, dict[str, Any]]:
        """Returns the episode's reward and, if wanted, the public attributes, which TRL's rewards read."""
        reward = None
        if hasattr(self.object, "get_reward"):
            reward = self._result(self.object.get_reward())
        state = self._public_attributes() if wants_state else {}
        return _plain(reward), state

    def _public_attributes(self) -> dict[str, Any]:
        attributes = {}
        for name in dir(self.object):
            if name.startswith("_"):
                continue
            with contextlib.suppress(Exception):  # a property may raise
                value = getattr(self.object, name)
                if not callable(value):
                    attributes[name] = _plain(value)
        return attributes

    def _result(self, value: Any) -> Any:
        """Returns what a method returned. That of an `async` method is awaited in the process's loop."""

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
    """Turns a value into an observation: valid text of a bounded length, with the job's secrets blanked.

    Every observation passes through here, since any may quote a secret, which the model must not read.
    """
    if _is_text_blocks(value) and len(value) > 0:
        value = "".join(str(block.get("text", "")) for block in value)
    text = blank(str(value))
    if len(text) > MOST_CHARACTERS:
        half = MOST_CHARACTERS // 2
        text = text[:half] + text[-half:]
    return text.encode(errors="replace").decode()


def _is_text_blocks(value: Any) -> bool:
    """True for a list of blocks such as `{"type": "text", "text": "..."}`, also if it is empty."""
    if not isinstance(value, list):
        return False
    return all(isinstance(block, dict) and block.get("type") == "text" for block in value)


def _text_or_none(value: Any) -> str | None:
    """Turns what `reset` or `respond` returned into an observation. It must be text or None."""
    if _is_text_blocks(value):
        return _text(value or "")
    if not isinstance(value, str | None):
        raise InvalidFunction(f"returned {blank(repr(value)):.200}; it must return text or None")
    if not value:
        return value
    return _text(value)


def _plain(value: Any) -> Any:
    """Converts a value to built-in types, so that another process can unpickle it without the user's code."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple | set):
        return [_plain(item) for item in value]
    if type(value) in (type(None), bool, int, float, str):
        return value
    return float(value) if hasattr(value, "__float__") else repr(value)


class InstancePool:
    """Serves the trainer's requests, each with the instance that plays its episode."""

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
        """Loads the class, and hands out requests until the pipe is closed."""
        keeps_folder = self.pipe.recv()
        if not keeps_folder:
            os.chdir(self.file.parent)
        try:
            make = load(self.file, self.name, "classes")
        except BaseException as error:
            self.pipe.send((0, None, explain(error, self.file.parent, blank)))
            return

        first = Instance(make, self.loop)
        first.thread.submit(self.answer, first, 0, "describe", ())
        while True:
            episode, method, arguments = self.pipe.recv()
            if method == "reset":
                self.playing[episode] = self.idle.pop() if self.idle else Instance(make, self.loop)
            instance = self.playing[episode]
            instance.thread.submit(self.answer, instance, episode, method, arguments)

    def answer(self, instance: Instance, episode: int, method: str, arguments: tuple[Any, ...]) -> None:
        """Calls a method of the instance, in the instance's thread, and sends the reply."""
        result = None
        problem = None
        try:
            result = getattr(instance, method)(*arguments)
        except BaseException as error:  # sys.exit() too
            problem = explain(error, self.file.parent, blank)

        if problem or method in ("describe", "get_reward"):
            self.playing.pop(episode, None)
            if problem is None:  # an instance that has failed is not used again
                self.idle.append(instance)
        with self.sending, contextlib.suppress(ConnectionError):
            self.pipe.send((episode, result, problem))


if __name__ == "__main__":
    faulthandler.enable()
    with contextlib.suppress(EOFError, ConnectionError):  # the trainer has gone
        InstancePool(Path(sys.argv[1]), sys.argv[2], Connection(int(sys.argv[3]))).serve()
    # Forces the exit after 5 seconds, since Python would wait for ever for the thread of a tool that hangs.
    faulthandler.dump_traceback_later(5, exit=True, file=os.open(os.devnull, os.O_WRONLY))
elif __name__ == "__mp_main__":  # a process that a tool spawned, which will unpickle its functions
    sys.meta_path.append(FileFinder(Path(sys.argv[1])))
