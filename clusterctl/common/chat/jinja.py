"""Compiles a chat template with the same Jinja settings as transformers, which the laptop does not have."""

import functools
import json
import re
from datetime import datetime
from typing import Any, NoReturn

import jinja2.sandbox
from jinja2.runtime import LoopContext
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_MISSING = object()


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """A faster Jinja sandbox that allows exactly what the standard one allows.

    The standard sandbox's attribute checks take most of the time of a rendering, so this one caches their
    results.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.allowed: set[tuple[type, str]] = set()

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind, attribute) in self.allowed:
            value = getattr(obj, attribute, _MISSING)
            if value is not _MISSING:
                return value

        value = super().getattr(obj, attribute)
        # Jinja's sandbox wraps `format` and `format_map`, so these must go through it every time.
        is_plain = kind in (str, LoopContext, Namespace) and not attribute.startswith("format")
        if is_plain and not isinstance(value, jinja2.Undefined):
            self.allowed.add((kind, attribute))
        return value


@functools.cache
def compiled(source: str) -> jinja2.Template:
    """Compiles the Jinja source of a chat template, with the filters and functions that transformers adds."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _fail
    sandbox.globals["strftime_now"] = datetime.now().strftime

    # transformers' {% generation %} only marks the assistant's tokens, so any block serves in its place.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source)
    template = sandbox.from_string(source)
    template.globals = dict(template.globals)  # each rendering copies them, and a ChainMap is slow to copy
    return template


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
