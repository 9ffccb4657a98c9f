"""Tokenizers with a byte for each token and a real chat template, whose control tokens they know."""

import re
from pathlib import Path

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from clusterctl.common.chat.tokenizer import Tokenizer
from clusterctl.common.chat.vocabulary import Vocabulary

REPO = Path(__file__).parents[3]
TRL_VERSION = re.search(r"TRL_VERSION := (.*)", (REPO / "mk/trainer.mk").read_text())[1]
TRL = REPO / f".build/trl-{TRL_VERSION}"
BOS, EOS = "<|bos|>", "<|eos|>"
_SPECIAL = re.compile(
    r"<[|\uff5c][^<>\s{}'+]+>|<[^<>\s{}'\"+]+\|>|<(?:start|end)_\w+>|<escape>|</?s>|\[\|\w+\|\]"
    r"|\[/?(?:INST|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS|SYSTEM_PROMPT|ARGS|CALL_ID)\]"
)
_PLAIN = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # added, but not special, as in Qwen
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]  # some templates put these together


def trl_template(name):
    file = TRL / f"trl/chat_templates/{name}.jinja"
    return file.read_text() if file.exists() else pytest.skip("`make test-setup` installs TRL's templates")


def trl_names():
    return sorted(f.stem for f in TRL.glob("trl/chat_templates/*.jinja") if not f.stem.endswith("_training"))


def byte_backend():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def tokenizer_for(template, stops=(), backend=None):
    """Its only stop token is one that most templates never write, unless `stops` names more."""
    backend = backend or byte_backend()
    backend.add_special_tokens([BOS, EOS, *sorted({*_SPECIAL.findall(template), *_ROLES, *stops})])
    backend.add_tokens([AddedToken(text, normalized=False) for text in _PLAIN])
    stop_tokens = [backend.token_to_id(text) for text in (EOS, *stops)]
    return Tokenizer(Vocabulary(backend), template, {"bos_token": BOS, "eos_token": EOS}, stop_tokens)


def marked(pieces):
    return "".join(f"⟦{text}⟧" if trained else text for text, trained in pieces)
