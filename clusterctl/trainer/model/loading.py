"""Loads a model of transformers from its folder: whole, split by ZeRO-3, or with no weights at all."""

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
    try:
        return hub.model_folder(source)
    except BadInput:
        raise
    except Error as error:  # the hub is out of reach, which another try may cure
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


def has_tower(config: Any) -> bool:
    """Whether the checkpoint holds an encoder of images or sound beside its language model."""
    return config.get_text_config() is not config


def skeleton(source: str, dtype: torch.dtype, **options: Any) -> Any:
    """Builds the model's modules and buffers. Its parameters have shapes, but no memory."""
    config = config_of(source)
    try:
        with accelerate.init_empty_weights(include_buffers=False):
            return _auto_class(config).from_config(copy.deepcopy(config), dtype=dtype, **options).eval()
    except ValueError as error:
        raise _does_not_load(source, error) from None


def pretrained(source: str, dtype: torch.dtype, device: torch.device, **options: Any) -> Any:
    """Loads weights straight to the device, or inside `zero.splitting` to their ranks. Freezes a tower."""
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
    text = {id(tensor) for part in text_half(model) for tensor in part.state_dict(keep_vars=True).values()}
    tensors = model.state_dict(keep_vars=True)
    missing = sorted(name for name in found["missing_keys"] if id(tensors.get(name)) in text)
    if missing:
        raise BadInput(
            f"model.path: {source} lacks {len(missing)} of the weights that its config calls for, such as "
            f"{missing[0]}, which would start as noise; name a whole causal language model"
        )
    if found["error_msgs"]:
        raise _does_not_load(source, found["error_msgs"][0])
    if dtype == torch.bfloat16 and (merge := lora_merge.find(folder_of(source))):
        _round_without_bias(model, merge, device)
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.requires_grad and id(parameter) in text)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    model.generation_config = transformers.GenerationConfig()  # and not its own top-k, top-p and penalties
    return model


@torch.no_grad()
def _round_without_bias(model: Any, merge: lora_merge.LoraMerge, device: torch.device) -> None:
    """Loads a LoRA run's adapted layers again: transformers has rounded most of the adapter away."""
    parameters = dict(model.named_parameters())
    for name, layer in merge.layers.items():
        weight = parameters.get(f"{layer}.weight")
        if weight is not None:
            with zero.gathered([weight], change=True):
                weight.copy_(lora_merge.rounded(merge.merged(name).to(device)))


def text_half(model: Any) -> list[nn.Module]:
    """Returns the modules that text passes through, which leaves out a vision or audio tower."""
    return [model.get_decoder(), model.get_output_embeddings()] if has_tower(model.config) else [model]


def backbone(model: Any) -> Any:
    """Returns the outermost part that has the embedding and no output layer. It gives the hidden states."""
    ends = {model.get_input_embeddings(), model.get_output_embeddings()}
    parts = (part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))
    return next(part for part in parts if ends & set(part.modules()) == {model.get_input_embeddings()})


def _auto_class(config: Any) -> Any:
    """Picks a class that loads the tower too, so that the trained model has all that the checkpoint had."""
    if has_tower(config) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _does_not_load(source: str, error: object) -> BadInput:
    reason = str(error).strip().partition("\n")[0]
    return BadInput(f"model.path: {source} is no causal language model that loads: {reason}")
