"""LoRA on the linear layers of the language model."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.config.training import Train
from clusterctl.common.data import lora_merge, offline_imports
from clusterctl.errors import BadInput
from clusterctl.trainer import private
from clusterctl.trainer.model import frozen_linear, loading

ADAPTER = "default"  # peft's name for the only one
SIDES = ("lora_A", "lora_B")
START = "start"  # a buffer beside each, where the adapter did not start at zero
WEIGHTS_FILE = lora_merge.WEIGHTS_FILE
LAYER_PARTS = ("lora_A", "lora_B", "base_layer", "scaling", "fan_in_fan_out", "disable_adapters")  # of peft
EXPERT_PARTS = ("parameter_name", "get_delta_factors")  # of its layer around routed experts


def config(model: Any, train: Train) -> Any:
    """Returns peft's `LoraConfig` for a model that has no adapter yet."""
    names = targets(model, train)
    return offline_imports.peft().LoraConfig(
        task_type="CAUSAL_LM",
        r=train.lora_rank,
        lora_alpha=train.lora_alpha or 2 * train.lora_rank,
        target_modules=(train.lora_targets or "all-linear") if train._lora_on_experts else names,
        fan_in_fan_out=isinstance(model.get_submodule(names[0]), Conv1D),
    )


def targets(model: Any, train: Train) -> list[str]:
    """Returns the full names of the layers to adapt. Short ones would also match a tower or fused experts."""
    text = {module for part in loading.text_half(model) for module in part.modules()}
    wanted = tuple(f".{name}" for name in train.lora_targets or ())
    named = {
        name: module
        for name, module in model.named_modules()
        if module in text and (not wanted or f".{name}".endswith(wanted))
    }
    head = model.get_output_embeddings()
    if wanted and any(module is head or isinstance(module, nn.Embedding) for module in named.values()):
        raise BadInput(
            f"train.lora_targets is {train.lora_targets}, which takes in an embedding or the output layer; "
            "name only linear layers inside the blocks"
        )
    text.discard(head)
    possible = [name for name, m in model.named_modules() if m in text and _is_adaptable(model, name)]
    names = [name for name in possible if name in named]
    if not names:
        known = {name.rpartition(".")[2] for name in possible}
        raise BadInput(
            f"train.lora_targets is {train.lora_targets}, which names no linear layer of the model; "
            f"choose from {', '.join(sorted(known))}"
        )
    return names


def _is_adaptable(model: nn.Module, name: str) -> bool:
    """A router is no plain linear layer, and Mamba's kernels read `out_proj`'s weight without calling it."""
    module = model.get_submodule(name)
    parent = model.get_submodule(name.rpartition(".")[0])
    in_mamba = name.endswith(".out_proj") and hasattr(parent, "D")
    return isinstance(module, nn.Linear | Conv1D) and not hasattr(module, "top_k") and not in_mamba


def add(model: Any, train: Train) -> None:
    """Adds an adapter that changes nothing. If the model has a `merge`, it starts as the adapter of that."""
    settings = config(model, train)
    torch.manual_seed(train.seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
        try:
            offline_imports.peft().inject_adapter_in_model(settings, model)
        except ValueError as error:
            raise BadInput(f"peft cannot add LoRA to this model: {error}; set train.lora_targets") from None
    kind = private.require("peft", "tuners.lora.LoraLayer")
    for layer in [module for module in model.modules() if isinstance(module, kind)]:
        for name in LAYER_PARTS + (() if hasattr(layer.get_base_layer(), "weight") else EXPERT_PARTS):
            private.require("peft", name, layer)
        base = layer.base_layer
        in_bf16 = type(base) in (nn.Linear, Conv1D) and base.weight.dtype == torch.bfloat16
        if in_bf16 or isinstance(base, frozen_linear.Nf4Layer):
            # Within the base layer's own call, since ZeRO-3 gathers the weight only around that.
            layer.forward, base.forward = partial(_adapted, layer), partial(frozen_linear.product_plus, base)
    merge = getattr(model, "merge", None)
    if merge:
        _start_from(model, merge)


def merge_to_separate(job: TrainJob, dtype: str) -> lora_merge.LoraMerge | None:
    """A LoRA run's model is evaluated as its base with the adapter. Only fp32 can hold their merge."""
    if not job.kind.trains and (dtype != "float32" or job.model.quantization):
        return lora_merge.find(loading.folder_of(job.model.path))
    return None


def can_separate(source: str, merge: lora_merge.LoraMerge) -> bool:
    """Whether the merged adapter is one that `add` could have made."""
    possible = targets(loading.skeleton(source, torch.bfloat16), Train())
    return merge.is_plain and {*merge.layers.values()} <= {*possible}


def separate(model: Any, merge: lora_merge.LoraMerge) -> None:
    """Turns a model that was loaded from a merge into the base with its adapter, as it was trained."""
    rank = merge.config["r"]
    alpha = float(merge.config["lora_alpha"])
    model.merge = merge
    add(model, Train(lora_rank=rank, lora_alpha=alpha, lora_targets=[*merge.layers.values()]))


@torch.no_grad()
def _start_from(model: Any, merge: lora_merge.LoraMerge) -> None:
    """Takes the merged adapter out of the weights, and makes it the first ranks of the new one."""
    settings = model.peft_config[ADAPTER]
    adapted = layers(model)
    rank = merge.config["r"]
    scaling = merge.config["lora_alpha"] / rank
    why = "in NF4, training goes on with the adapter of model.path"
    if settings.r < rank:
        raise BadInput(f"train.lora_rank is {settings.r}, but {why}, whose rank is {rank}; set that or more")
    left_out = [name for name in merge.layers.values() if name not in adapted]
    if left_out:
        raise BadInput(f"train.lora_targets leaves out {left_out[0]}, but {why}, which has it; add it")
    for name, path in merge.layers.items():
        layer = adapted[path]
        down, up = merge.matrices(name)
        if not isinstance(layer.base_layer, frozen_linear.Nf4Layer):
            layer.base_layer.weight.copy_(merge.base(name, merge.merged(name).to(model.device)))
        _matrix(layer, "lora_A")[:rank] = down
        _matrix(layer, "lora_B")[:, :rank] = up * (scaling / layer.scaling[ADAPTER])
        for side in SIDES:
            getattr(layer, side).register_buffer(START, _matrix(layer, side).clone(), persistent=False)
    settings.base_model_name_or_path = merge.config.get("base_model_name_or_path")
    settings.revision = merge.config.get("revision")


def _matrix(layer: Any, side: str) -> nn.Parameter:
    return getattr(layer, side)[ADAPTER].weight


def _adapted(layer: Any, inputs: Tensor) -> Tensor:
    """peft adds the change to a product that is already rounded to bf16, which drops most of a small one."""
    scaling = 0 if layer.disable_adapters else layer.scaling[ADAPTER]
    return layer.base_layer(inputs, layer.lora_B[ADAPTER](layer.lora_A[ADAPTER](inputs) * scaling))


def has_fused_experts(model: nn.Module) -> bool:
    return any(name.rpartition(".")[0].endswith("experts") for name, _ in model.named_parameters())


def is_on_experts(names: Iterable[str]) -> bool:
    """Whether a checkpoint's tensor names show LoRA on routed experts, where clusterctl 0.1 put it too."""
    return any(".experts.lora_" in name for name in names)


def layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


@contextmanager
def disabled(model: nn.Module) -> Iterator[None]:
    """Makes it the model that training began with: the base, with any adapter that came with it."""
    with ExitStack() as stack:
        for layer in layers(model).values():
            if not hasattr(layer.lora_A, START):
                layer.enable_adapters(False)
                stack.callback(layer.enable_adapters, True)
                continue
            for side in SIDES:
                matrix = _matrix(layer, side)
                stack.callback(setattr, matrix, "data", matrix.data)
                matrix.data = getattr(getattr(layer, side), START)
        yield
