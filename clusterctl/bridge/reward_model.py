"""Checks a reward model before OpenRLHF or verl starts.

With an unsuitable model, the trainer would fail late, or would silently train on meaningless rewards.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from clusterctl.bridge.convert import tokenizer_of
from clusterctl.common.config.external import ExternalPpoJob
from clusterctl.common.data import hub
from clusterctl.errors import BadInput

OTHERWISE = 'name another, or set engine = "builtin"'


def check(job: ExternalPpoJob, source: str) -> None:
    """Raises BadInput if the job's trainer cannot use the reward model `source`.

    It checks the model's output head, chat template and vocabulary, without loading the weights.
    """
    folder = hub.model_folder(source)
    tokenizer = tokenizer_of("reward.model", source)
    try:
        heads = [name for name, shape in _shapes(folder) if len(shape) == 2 and shape[0] == 1]
    except (SafetensorError, UnpicklingError, RuntimeError, EOFError) as error:
        raise BadInput(
            f"reward.model: cannot read the weights in {folder}: {error}; copy them again"
        ) from None
    if not heads:
        raise BadInput(
            f"reward.model: {source} has no head with one output; name a model that was trained as a reward "
            "model, or call this one from a reward.function"
        )
    if job.engine == "verl":
        if not tokenizer.chat_template:
            raise BadInput(f"reward.model: {source} has no chat template, which verl needs; {OTHERWISE}")
        return

    config = json.loads((folder / "config.json").read_bytes())
    head = config.get("value_head_prefix", job.extra.get("ds.value_head_prefix", "score"))
    policy = _base_vocabulary(tokenizer_of("model.path", job.model.path))
    vocabulary = tokenizer.get_vocab()
    differing = sum(vocabulary.get(token) != number for token, number in policy.items())
    if differing:
        raise BadInput(
            f"reward.model: {source} has different ids for {differing} of the policy's {len(policy)} tokens, "
            f"but OpenRLHF gives it the policy's token ids, so its rewards would mean nothing; {OTHERWISE}"
        )
    if f"{head}.weight" not in heads:
        raise BadInput(
            f"reward.model: {source} has {heads[-1]}, but OpenRLHF reads {head}.weight, so its rewards would "
            'be random; set extra.ds.value_head_prefix if the head is one layer, or engine = "builtin"'
        )


def _base_vocabulary(tokenizer: Any) -> dict[str, int]:
    """Returns a tokenizer's vocabulary without its added tokens.

    Those are left out because models of one family often differ in their spare and padding tokens.
    """
    added = tokenizer.get_added_vocab()
    return {token: number for token, number in tokenizer.get_vocab().items() if token not in added}


def _shapes(folder: Path) -> Iterator[tuple[str, list[int]]]:
    """Yields the name and shape of each tensor of a model, without loading the weights."""
    safetensors_files = sorted(folder.glob("model*.safetensors"))
    for file in safetensors_files:
        with safe_open(file, "pt") as weights:
            for name in list(weights.keys()):
                yield name, weights.get_slice(name).get_shape()
    if safetensors_files:
        return

    for file in folder.glob("pytorch_model*.bin"):
        tensors = torch.load(file, map_location="meta", weights_only=True)
        for name, tensor in tensors.items():
            yield name, list(tensor.shape)
