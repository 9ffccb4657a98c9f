"""Compiles a chat template in the environment that transformers gives it. The laptop has no transformers."""

import functools
import json
import re
from datetime import datetime
from typing import Any, NoReturn

import jinja2.sandbox

_DICT_ATTRIBUTES = frozenset(dir(dict))


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look `message.role` up as a key at once. Jinja first tries an attribute, which is far slower."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


@functools.cache
def compiled(source: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _fail
    sandbox.globals["strftime_now"] = datetime.now().strftime
    # transformers' {% generation %} only marks the assistant's tokens, so any block serves in its place.
    template = sandbox.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source))
    template.globals = dict(template.globals)  # each rendering copies them, and a ChainMap is slow to copy
    return template


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
