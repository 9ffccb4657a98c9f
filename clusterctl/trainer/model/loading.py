"""Loads a transformers model from its folder: whole, sharded by ZeRO-3, or as shapes without weights.

In this module, a *tower* is the vision or audio encoder of a multimodal model.
"""

import copy
import re
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers
from torch import nn

from clusterctl.common.data import hub, lora_merge
from clusterctl.errors import BadInput, Error
from clusterctl.trainer import private
from clusterctl.trainer.model import zero


def folder_of(source: str) -> Path:
    """Returns the local folder of the model that `source`, a value of `model.path`, names.

    Raises ConnectionError if the model hub cannot be reached, so that the run is retried.
    """
    try:
        return hub.model_folder(source)
    except BadInput:
        raise
    except Error as error:  # the hub cannot be reached, and a retry may succeed
        raise ConnectionError(str(error)) from None


def config_of(source: str) -> Any:
    """Returns the model's config, with dropout switched off."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder_of(source))
    except (OSError, ValueError) as error:
        raise _does_not_load(source, error) from None
    text = config.get_text_config()
    for key, value in text.to_dict().items():
        if re.search("dropout|pdrop|layerdrop", key) and isinstance(value, float):
            setattr(text, key, 0.0)
        elif value == "gelu_new":
            setattr(text, key, "gelu_pytorch_tanh")  # the same function in one kernel
    return config


def is_multimodal(config: Any) -> bool:
    """Returns True if a model's config has a vision or audio encoder besides its language model."""
    return config.get_text_config() is not config


def skeleton(source: str, dtype: torch.dtype, **options: Any) -> Any:
    """Builds a model without loading or allocating its weights: parameters have shapes, but no memory."""
    config = config_of(source)
    try:
        with accelerate.init_empty_weights(include_buffers=False):
            return _auto_class(config).from_config(copy.deepcopy(config), dtype=dtype, **options).eval()
    except ValueError as error:
        raise _does_not_load(source, error) from None


def pretrained(source: str, dtype: torch.dtype, device: torch.device, **options: Any) -> Any:
    """Loads a model's weights directly onto the device, and freezes any vision or audio encoder.

    Inside `zero.sharded_loading`, the weights are sharded over the ranks as they load.
    """
    transformers.logging.disable_progress_bar()
    config = config_of(source)
    split = transformers.integrations.is_deepspeed_zero3_enabled()
    try:
        model, found = _auto_class(config).from_pretrained(
            folder_of(source),
            config=config,
            dtype=dtype,
            device_map=None if split else device,
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError) as error:
        raise _does_not_load(source, error) from None
    private.require("transformers", "_weight_conversions", model)  # `PolicyWeights` reverts these

    text_ids = _text_tensor_ids(model)
    tensors = model.state_dict(keep_vars=True)
    missing = sorted(name for name in found["missing_keys"] if id(tensors.get(name)) in text_ids)
    if missing:
        raise BadInput(
            f"model.path: {source} lacks {len(missing)} of the weights that its config calls for, such as "
            f"{missing[0]}, which would start as noise; name a whole causal language model"
        )
    if found["error_msgs"]:
        raise _does_not_load(source, found["error_msgs"][0])

    if dtype == torch.bfloat16:
        merge = lora_merge.find(folder_of(source))
        if merge:
            _round_without_bias(model, merge, device)

    for parameter in model.parameters():
        if id(parameter) not in text_ids:
            parameter.requires_grad_(False)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    model.generation_config = transformers.GenerationConfig()  # and not its own top-k, top-p and penalties
    return model


def _text_tensor_ids(model: Any) -> set[int]:
    """Returns the `id` of each weight and buffer that is not in a vision or audio encoder."""
    ids: set[int] = set()
    for part in top_level_text_modules(model):
        ids.update(map(id, part.state_dict(keep_vars=True).values()))
    return ids


@torch.no_grad()
def _round_without_bias(model: Any, merge: lora_merge.LoraMerge, device: torch.device) -> None:
    """Reloads the layers that have a LoRA adapter merged in, and rounds them to bf16 without bias.

    transformers has rounded each weight to the nearest bf16 value, which erases most of the adapter's small
    changes.
    """
    parameters = dict(model.named_parameters())
    for name, layer in merge.layers.items():
        weight = parameters.get(f"{layer}.weight")
        if weight is not None:
            with zero.gathered([weight], change=True):
                weight.copy_(lora_merge.rounded(merge.merged(name).to(device)))


def top_level_text_modules(model: Any) -> list[nn.Module]:
    """Returns a model's top-level parts that process text, which leaves out any vision or audio encoder."""
    if is_multimodal(model.config):
        return [model.get_decoder(), model.get_output_embeddings()]
    return [model]


def text_modules(model: Any) -> list[Any]:
    """Returns all of a model's submodules that process text, and none of a vision or audio encoder."""
    modules: list[Any] = []
    for part in top_level_text_modules(model):
        modules.extend(part.modules())
    return modules


def backbone(model: Any) -> Any:
    """Returns the part of a language model that turns token ids into the last hidden states.

    That is its outermost transformers model that contains the input embedding but not the output layer.
    """
    embedding = model.get_input_embeddings()
    both_ends = {embedding, model.get_output_embeddings()}
    parts = (part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))
    return next(part for part in parts if both_ends & set(part.modules()) == {embedding})


def _auto_class(config: Any) -> Any:
    """Returns the transformers Auto class with which to load a model.

    For a multimodal model it is one that loads the encoder too, so that the saved model has all that the
    checkpoint had.
    """
    if is_multimodal(config) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _does_not_load(source: str, error: object) -> BadInput:
    """Returns the error for a `model.path` that transformers cannot load, with the cause's first line."""
    reason = str(error).strip().partition("\n")[0]
    return BadInput(f"model.path: {source} cannot be loaded as a causal language model: {reason}")
