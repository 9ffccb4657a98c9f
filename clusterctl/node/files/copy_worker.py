"""The class of the Ray actor that does the copier's work on a node. See runner/nodes.py."""

from __future__ import annotations

from typing import Any, Callable

from . import copier


class CopyWorker:
    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return copier.collected(function, *args)

    def answer(self) -> None:
        """A sign of life, given in another thread while a call goes on."""
