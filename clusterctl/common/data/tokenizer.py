"""Builds a model's `Tokenizer`: from transformers in a trainer, and from the model's files for `try`.

The laptop does not have transformers, which is also slow to import.
"""

import contextlib
from typing import Any

import tokenizers

from clusterctl.common.chat.tokenizer import Tokenizer
from clusterctl.common.chat.vocabulary import PythonVocabulary, Vocabulary
from clusterctl.common.config.limits import context_length
from clusterctl.common.data.model_files import ModelReader, Unknown

# The chat template for a model whose own cannot be read. It accepts any chat, and shows each message's role.
_ANY_CHAT = """{% if tools %}[tools]\n{{ tools | tojson }}\n{% endif %}
{% for message in messages %}[{{ message.role }}]
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content }}{{ message.tool_calls | tojson if message.tool_calls }}
{% endfor %}{% if add_generation_prompt %}[assistant]\n{% endif %}"""


def from_transformers(tokenizer: Any, files: ModelReader) -> Tokenizer:
    """Builds our `Tokenizer` from a tokenizer that transformers has loaded.

    The loaded tokenizer is used, and not tokenizer.json, because transformers' classes may split text
    differently from what that file says.
    """
    vocabulary: Vocabulary
    if hasattr(tokenizer, "backend_tokenizer"):
        vocabulary = Vocabulary(tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()))
    else:
        vocabulary = PythonVocabulary(tokenizer)
    named = {key: text for key, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
    stop_tokens = _stop_tokens(files, tokenizer.eos_token_id)
    return Tokenizer(vocabulary, tokenizer.chat_template, named, stop_tokens, context_length(files.config()))


def from_files(files: ModelReader) -> Tokenizer:
    """Builds our `Tokenizer` from a model's files, without transformers.

    If tokenizer.json cannot be read, the vocabulary has only the control tokens, and token counts are not
    exact.
    """
    config = files.config()  # a folder that holds no model must not pass for a model with no template
    settings = files.document("special_tokens_map.json", "{}") | files.document("tokenizer_config.json", "{}")
    named = _named_tokens(settings)
    template = _chat_template(files, settings)

    try:
        backend = tokenizers.Tokenizer.from_buffer(files.read("tokenizer.json") or b"")
    except (Unknown, ValueError):
        added = settings.get("added_tokens_decoder", {})
        vocabulary = _only_control_tokens({token["content"]: int(number) for number, token in added.items()})
    else:
        backend.add_special_tokens([*named.values()])  # as transformers does
        vocabulary = Vocabulary(backend)
    stop_tokens = _stop_tokens(files, vocabulary.controls.get(named.get("eos_token", "")))
    return Tokenizer(vocabulary, template, named, stop_tokens, context_length(config))


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Returns the text of each special token that a tokenizer's settings name, such as `eos_token`."""
    named = {}
    for key, token in settings.items():
        text = token.get("content") if isinstance(token, dict) else token
        if key.endswith("_token") and isinstance(text, str):
            named[key] = text
    return named


def _chat_template(files: ModelReader, settings: dict[str, Any]) -> Any:
    """Returns a model's chat template, or a dict of templates by name if it has several, or None."""
    in_own_file = files.read("chat_template.jinja")
    template = in_own_file.decode() if in_own_file else settings.get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}

    if template and files.folder:
        for_tools = files.read("additional_chat_templates/tool_use.jinja")
        if for_tools:
            return {"default": template, "tool_use": for_tools.decode()}
    return template


def stand_in() -> Tokenizer:
    """Returns a placeholder tokenizer with a generic chat template, for a model that cannot be read."""
    return Tokenizer(_only_control_tokens({}), _ANY_CHAT, {}, [])


def _only_control_tokens(numbers: dict[str, int]) -> Vocabulary:
    """Returns an inexact vocabulary that knows only the given control tokens and their ids."""
    unknown = {"": max(numbers.values(), default=0) + 1}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers | unknown, unk_token=""))
    backend.add_special_tokens([*numbers])
    return Vocabulary(backend, exact=False)


def _stop_tokens(files: ModelReader, of_tokenizer: int | None) -> list[int]:
    """Returns every end-of-sequence token id in the tokenizer, config.json and generation_config.json."""
    config = files.config()
    tables = [config.get("text_config") or config]
    with contextlib.suppress(Unknown):
        tables.append(files.document("generation_config.json", "{}"))
    listed = [of_tokenizer, *(table.get("eos_token_id") for table in tables)]

    tokens: list[Any] = []
    for entry in listed:
        tokens += entry if isinstance(entry, list) else [entry]
    return sorted({token for token in tokens if isinstance(token, int)})
