"""Recognizes a function of transformers by its code, which each model has a copy of."""

import dis
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


def plain(function: Any) -> Callable[..., Any]:
    """Returns the torch function under the decorators by which transformers lets a kernel replace it."""
    if isinstance(function, nn.Module):  # what the package `kernels` makes of it
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def same_code(one: Any, other: Any) -> bool:
    """Whether two functions take the same steps. Numbers alone would miss a clamp that they never reach."""
    steps = _steps(one)
    return steps is not None and steps == _steps(other)


def _steps(function: Any) -> list[tuple[str, object]] | None:
    function = plain(function)
    if not inspect.isfunction(function):
        return None
    instructions = (step for step in dis.get_instructions(function) if step.opname != "NOP")
    return [("defaults", function.__defaults__), *((step.opname, step.argval) for step in instructions)]
