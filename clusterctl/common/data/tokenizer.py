"""Makes a model's `Tokenizer`: from transformers' in a trainer, and from the model's files in a trial.

The laptop lacks transformers, which also loads slowly.
"""

import contextlib
from typing import Any

import tokenizers

from clusterctl.common.chat.tokenizer import Tokenizer
from clusterctl.common.chat.vocabulary import PythonVocabulary, Vocabulary
from clusterctl.common.config.limits import context_length
from clusterctl.common.data.model_files import ModelReader, Unknown

# Where the model's own template is out of reach. It takes any chat, and shows each role.
_ANY_CHAT = """{% if tools %}[tools]\n{{ tools | tojson }}\n{% endif %}
{% for message in messages %}[{{ message.role }}]
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content }}{{ message.tool_calls | tojson if message.tool_calls }}
{% endfor %}{% if add_generation_prompt %}[assistant]\n{% endif %}"""


def from_transformers(tokenizer: Any, files: ModelReader) -> Tokenizer:
    """transformers' classes may split text in another way than tokenizer.json says, and theirs counts."""
    vocabulary: Vocabulary
    if hasattr(tokenizer, "backend_tokenizer"):
        vocabulary = Vocabulary(tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()))
    else:
        vocabulary = PythonVocabulary(tokenizer)
    named = {key: text for key, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
    stop_tokens = _stop_tokens(files, tokenizer.eos_token_id)
    return Tokenizer(vocabulary, tokenizer.chat_template, named, stop_tokens, context_length(files.config()))


def from_files(files: ModelReader) -> Tokenizer:
    config = files.config()  # a folder that holds no model must not pass for a model with no template
    settings = files.document("special_tokens_map.json", "{}") | files.document("tokenizer_config.json", "{}")
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    named = {key: one.get("content") if isinstance(one, dict) else one for key, one in named.items()}
    named = {key: text for key, text in named.items() if isinstance(text, str)}
    template = (files.read("chat_template.jinja") or b"").decode() or settings.get("chat_template")
    if isinstance(template, list):
        template = {one["name"]: one["template"] for one in template}
    elif template and files.folder and (for_tools := files.read("additional_chat_templates/tool_use.jinja")):
        template = {"default": template, "tool_use": for_tools.decode()}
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


def stand_in() -> Tokenizer:
    """For a model whose files are out of reach."""
    return Tokenizer(_only_control_tokens({}), _ANY_CHAT, {}, [])


def _only_control_tokens(numbers: dict[str, int]) -> Vocabulary:
    unknown = {"": max(numbers.values(), default=0) + 1}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers | unknown, unk_token=""))
    backend.add_special_tokens([*numbers])
    return Vocabulary(backend, exact=False)


def _stop_tokens(files: ModelReader, of_tokenizer: int | None) -> list[int]:
    config = files.config()
    tables = [config.get("text_config") or config]
    with contextlib.suppress(Unknown):
        tables.append(files.document("generation_config.json", "{}"))
    listed = [of_tokenizer, *(table.get("eos_token_id") for table in tables)]
    tokens = (token for one in listed for token in (one if isinstance(one, list) else [one]))
    return sorted({token for token in tokens if isinstance(token, int)})
