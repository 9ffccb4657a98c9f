"""The agent answers calls on stdin and stdout, so that one SSH session carries commands, files and HTTP.

A frame is a line of JSON, then as many bytes as its "size" says. A call names a function of this package,
which gets the frame's bytes as `data`. A function that yields bytes is answered by a frame for each piece.
The last frame holds "result" or "error". An error that has a fix also has the keys "problem" and "fix".
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import traceback
from importlib import import_module
from types import GeneratorType
from typing import IO, Any

from .. import Refusal, RefusalWithFix, describe
from ..host import limits

READY = b"\n\x00clusterctl agent ready\x00\n"  # whatever comes before it was printed by login scripts
TUNNEL = "agent.tunnel.serve"  # this call takes over the session, and no other call follows it


def frame(head: dict[str, Any], data: bytes = b"") -> bytes:
    """Encodes one message between laptop and agent: `head` as a line of JSON, followed by `data`."""
    return json.dumps({**head, "size": len(data)}).encode() + b"\n" + data


def serve() -> None:
    """Answers the laptop's calls from stdin, one at a time, until the SSH session ends."""
    # Private copies of the two pipes, which no child process can read from or write into.
    calls = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    limits.raise_soft(resource.RLIMIT_NPROC)  # a running Ray's threads count against it
    _send(replies, READY)

    for line in calls:
        call = json.loads(line)
        data = calls.read(call["size"])
        if len(data) < call["size"]:
            return
        if call["function"] == TUNNEL:
            return _function(TUNNEL)(calls, replies, **call["args"])
        _send(replies, frame(_answer(call, data, replies)))


def _function(wire_name: str) -> Any:
    """Returns the function that a dotted name such as "host.net.dial" refers to within this package."""
    module, _, name = wire_name.rpartition(".")
    # The import is relative, since this package has another name on a node than it has on the laptop.
    return getattr(import_module(f"..{module}", __package__), name)


def _answer(call: dict[str, Any], data: bytes, replies: IO[bytes]) -> dict[str, Any]:
    """Runs one call and returns the header of its last frame, which holds the result or the error.

    If the function is a generator, each piece that it yields is first sent as a frame of its own.
    """
    try:
        function = _function(call["function"])
        attached = {"data": data} if call["has_data"] else {}
        result = function(**call["args"], **attached)
        if not isinstance(result, GeneratorType):
            return {"result": result}
        with contextlib.closing(result):
            for piece in result:
                _send(replies, frame({}, piece))
        return {"result": None}
    except RefusalWithFix as error:
        return {"error": str(error), "problem": error.problem, "fix": error.fix}
    except (Refusal, OSError) as error:
        return {"error": describe(error)}
    except Exception:
        return {"error": "a fault in clusterctl itself; please report it:\n" + traceback.format_exc()}


def _send(replies: IO[bytes], data: bytes) -> None:
    """Writes `data` to the laptop at once. Exits this process if the laptop has disconnected."""
    try:
        replies.write(data)
        replies.flush()
    except BrokenPipeError:
        raise SystemExit(0) from None  # the laptop has disconnected
