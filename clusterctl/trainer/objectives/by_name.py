"""Calls a loss or an advantage estimator with only those arguments that it names."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Result = TypeVar("Result")


@functools.cache
def parameters_of(function: Callable[..., Any]) -> tuple[str, ...]:
    """Returns the names of a function's parameters."""
    return tuple(inspect.signature(function).parameters)


def call_by_name(function: Callable[..., Result], offered: Mapping[str, Any]) -> Result:
    """Calls the function with those of the offered arguments for which it has a parameter."""
    arguments = {name: offered[name] for name in parameters_of(function) if name in offered}
    return function(**arguments)
