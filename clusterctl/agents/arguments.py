"""Gives a tool its arguments in the types that it declares."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError


def as_declared(tool: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Converts a call's arguments to the types of the tool's hints.

    Raises TypeError, with a message for the model to read, if an argument cannot be converted.
    """
    function = getattr(tool, "__func__", tool)  # all instances of a class then share the cached adapters
    adapters = _adapters(function)
    return {name: _typed(name, value, adapters.get(name)) for name, value in arguments.items()}


@functools.cache
def _adapters(function: Callable[..., Any]) -> dict[str, TypeAdapter[Any]]:
    """Returns a converter for each of the function's parameters that has a type hint."""
    config = ConfigDict(coerce_numbers_to_str=True)
    hints = get_type_hints(function)
    hints.pop("return", None)
    parameters = inspect.signature(function).parameters

    adapters: dict[str, TypeAdapter[Any]] = {}
    for name, hint in hints.items():
        if parameters[name].default is None:  # as in `note: str = None`
            hint = hint | None
        adapters[name] = TypeAdapter(hint, config=config)
    return adapters


def _typed(name: str, value: Any, adapter: TypeAdapter[Any] | None) -> Any:
    if adapter is None:  # the call itself will say that the tool has no such parameter
        return value
    try:
        typed = adapter.validate_python(value)
    except ValidationError as error:
        raise TypeError(f"{name} is {value!r:.80}: {error.errors()[0]['msg']}") from None

    if type(value) is int and type(typed) is float:
        return value  # an int serves where Python asks for a float, and keeps all of its digits
    return typed
