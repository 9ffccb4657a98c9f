"""The class of the Ray actor that does the copier's work on a node. See runner/nodes.py."""

from __future__ import annotations

from typing import Any, Callable

from . import endpoints


class CopyWorker:
    """A Ray actor that runs the copier's functions on one node, on behalf of the runner."""

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs `function` on this node, and returns its result, or a list of what it yields."""
        return endpoints.collected(function, *args)

    def answer(self) -> None:
        """Does nothing. The runner calls it as a liveness check, in another thread, while `call` is busy."""
