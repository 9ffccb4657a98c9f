"""Gives a tool its arguments in the types that it declares."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError


def as_declared(tool: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Raises TypeError, for the model to read, if an argument cannot be given its type."""
    adapters = _adapters(getattr(tool, "__func__", tool))
    return {name: _typed(name, value, adapters.get(name)) for name, value in arguments.items()}


@functools.cache
def _adapters(function: Callable[..., Any]) -> dict[str, TypeAdapter[Any]]:
    config = ConfigDict(coerce_numbers_to_str=True)
    hints = get_type_hints(function)
    hints.pop("return", None)
    defaults = inspect.signature(function).parameters
    optional = {name for name in hints if defaults[name].default is None}  # as in `note: str = None`
    return {
        n: TypeAdapter(hint | None if n in optional else hint, config=config) for n, hint in hints.items()
    }


def _typed(name: str, value: Any, adapter: TypeAdapter[Any] | None) -> Any:
    if adapter is None:  # the call itself will say that the tool has no such parameter
        return value
    try:
        typed = adapter.validate_python(value)
    except ValidationError as error:
        raise TypeError(f"{name} is {value!r:.80}: {error.errors()[0]['msg']}") from None
    # An int serves where Python asks for a float, and keeps all of its digits.
    return value if type(value) is int and type(typed) is float else typed
