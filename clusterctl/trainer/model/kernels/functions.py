"""Recognizes functions of transformers by their bytecode, since each model has its own copy of them."""

import dis
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


def unwrapped(function: Any) -> Callable[..., Any]:
    """Returns the original torch function inside the wrappers by which transformers swaps in a kernel."""
    if isinstance(function, nn.Module):  # what the package `kernels` makes of it
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def same_code(one: Any, other: Any) -> bool:
    """Returns True if two functions have the same bytecode instructions and default arguments.

    Comparing their outputs would not be enough: it would miss a clamp that the test inputs never reach.
    """
    steps = _steps(one)
    return steps is not None and steps == _steps(other)


def _steps(function: Any) -> list[tuple[str, object]] | None:
    """Returns a function's default arguments and bytecode as a list, or None for a non-Python function."""
    function = unwrapped(function)
    if not inspect.isfunction(function):
        return None

    steps: list[tuple[str, object]] = [("defaults", function.__defaults__)]
    for instruction in dis.get_instructions(function):
        if instruction.opname != "NOP":
            steps.append((instruction.opname, instruction.argval))
    return steps
