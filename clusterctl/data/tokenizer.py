"""A model's chat template and tokens without transformers, which the laptop lacks and which loads slowly.

It has the part of transformers' interface that `templates.render` uses. The trainers use transformers itself.
"""

import contextlib
import functools
import json
import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NoReturn, Self

import jinja2.sandbox
import tokenizers

from clusterctl.data.model_files import ModelReader, Unknown

# Where the model's own template is out of reach: it takes any chat, and shows each role.
_ANY_CHAT = """{% if tools %}[tools]\n{{ tools | tojson }}\n{% endif %}
{% for message in messages %}
{% if messages | length > 1 %}[{{ message.role }}]\n{% endif %}
{{ message.content }}{{ message.tool_calls or "" }}{{ "" if loop.last else "\\n" }}{% endfor %}"""


@dataclass(frozen=True)
class LightTokenizer:
    chat_template: Any = _ANY_CHAT  # text, or texts by name
    special_tokens: dict[str, str] = field(default_factory=dict)
    vocabulary: tokenizers.Tokenizer | None = None  # without it, tokens are not counted
    stop_tokens: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, files: ModelReader) -> Self:
        config = files.config()  # a folder that holds no model must not pass for a model with no template
        settings = files.document("special_tokens_map.json", "{}") | files.document(
            "tokenizer_config.json", "{}"
        )
        tokens = {key: value for key, value in settings.items() if key.endswith("_token")}
        tokens = {key: one.get("content") if isinstance(one, dict) else one for key, one in tokens.items()}
        template = (files.read("chat_template.jinja") or b"").decode() or settings.get("chat_template")
        if isinstance(template, list):
            template = {one["name"]: one["template"] for one in template}
        vocabulary = None
        with contextlib.suppress(Unknown, ValueError):
            vocabulary = tokenizers.Tokenizer.from_buffer(files.read("tokenizer.json") or b"")
            vocabulary.no_truncation()
            vocabulary.no_padding()
        tokens = {key: text for key, text in tokens.items() if isinstance(text, str)}
        tables = [config.get("text_config") or config]
        with contextlib.suppress(Unknown):
            tables.append(files.document("generation_config.json", "{}"))
        ends = [table.get("eos_token_id") for table in tables]
        ends.append(vocabulary.token_to_id(tokens.get("eos_token", "")) if vocabulary else None)
        ids = {
            one for end in ends for one in (end if isinstance(end, list) else [end]) if isinstance(one, int)
        }
        return cls(template, tokens, vocabulary, sorted(ids))

    @property
    def bos_token(self) -> str | None:
        return self.special_tokens.get("bos_token")

    def encode(self, text: str, add_special_tokens: bool = False, verbose: bool = False) -> list[int]:
        return (
            self.vocabulary.encode(text, add_special_tokens=add_special_tokens).ids if self.vocabulary else []
        )

    def apply_chat_template(self, messages: Any, tokenize: bool, tools: Any = None, **options: Any) -> str:
        template = self.chat_template
        if isinstance(template, dict):
            template = template["tool_use" if tools and "tool_use" in template else "default"]
        return _compiled(template).render(
            self.special_tokens | options, messages=messages, tools=tools, documents=None
        )


@functools.cache
def _compiled(template: str) -> jinja2.Template:
    def fail(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.globals |= {"raise_exception": fail, "strftime_now": datetime.now().strftime}
    # transformers' {% generation %} only marks the assistant's tokens, so any block serves in its place.
    return jinja.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template))
