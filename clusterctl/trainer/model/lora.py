"""Adds LoRA adapters to the linear layers of a language model, with the peft library."""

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

ADAPTER = "default"  # peft's name for a model's only adapter
SIDES = ("lora_A", "lora_B")
START = "start"  # names a buffer with each matrix's initial value, if training continues an earlier adapter
WEIGHTS_FILE = lora_merge.WEIGHTS_FILE
# The attributes that we rely on in peft's LoRA layers, and in its layers around routed experts.
LAYER_PARTS = ("lora_A", "lora_B", "base_layer", "scaling", "fan_in_fan_out", "disable_adapters")
EXPERT_PARTS = ("parameter_name", "get_delta_factors")


def config(model: Any, train: Train) -> Any:
    """Returns peft's `LoraConfig` for a model that has no adapter yet."""
    names = targets(model, train)
    target_modules: Any = names
    if train._lora_on_experts:
        target_modules = train.lora_targets or "all-linear"
    return offline_imports.peft().LoraConfig(
        task_type="CAUSAL_LM",
        r=train.lora_rank,
        lora_alpha=train.lora_alpha or 2 * train.lora_rank,
        target_modules=target_modules,
        fan_in_fan_out=isinstance(model.get_submodule(names[0]), Conv1D),
    )


def targets(model: Any, train: Train) -> list[str]:
    """Returns the full names of the linear layers that get a LoRA adapter, as `train.lora_targets` selects.

    Short names would also match layers of a vision or audio encoder, or fused experts. Raises BadInput if the
    targets include an embedding or the output layer, or match no linear layer.
    """
    text = set(loading.text_modules(model))
    wanted = tuple(f".{name}" for name in train.lora_targets or ())
    named = {
        name: module
        for name, module in model.named_modules()
        if module in text and (not wanted or f".{name}".endswith(wanted))
    }

    head = model.get_output_embeddings()
    if wanted and any(module is head or isinstance(module, nn.Embedding) for module in named.values()):
        raise BadInput(
            f"train.lora_targets is {train.lora_targets}, which includes an embedding or the output layer; "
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
    """Returns True if the named module is a linear layer on which a LoRA adapter would work.

    An MoE router is not a plain linear layer. Mamba's `out_proj` is left out too, since its kernels read that
    weight without calling the layer.
    """
    module = model.get_submodule(name)
    parent = model.get_submodule(name.rpartition(".")[0])
    in_mamba = name.endswith(".out_proj") and hasattr(parent, "D")
    return isinstance(module, nn.Linear | Conv1D) and not hasattr(module, "top_k") and not in_mamba


def add(model: Any, train: Train) -> None:
    """Adds a LoRA adapter to the model in place, initialized so that the model's outputs do not change.

    If `model.merge` is set, the model comes from an earlier LoRA run, and the new adapter starts as that
    run's.
    """
    settings = config(model, train)
    torch.manual_seed(train.seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
        try:
            offline_imports.peft().inject_adapter_in_model(settings, model)
        except ValueError as error:
            raise BadInput(f"peft cannot add LoRA to this model: {error}; set train.lora_targets") from None

    layer_class = private.require("peft", "tuners.lora.LoraLayer")
    for layer in [module for module in model.modules() if isinstance(module, layer_class)]:
        _require_peft_parts(layer)
        _add_before_rounding(layer)

    merge = getattr(model, "merge", None)
    if merge:
        _start_from(model, merge)


def _require_peft_parts(layer: Any) -> None:
    """Raises an error unless one of peft's LoRA layers has all the attributes that we rely on."""
    names = list(LAYER_PARTS)
    wraps_experts = not hasattr(layer.get_base_layer(), "weight")
    if wraps_experts:
        names += EXPERT_PARTS
    for name in names:
        private.require("peft", name, layer)


def _add_before_rounding(layer: Any) -> None:
    """Patches a LoRA layer over a bf16 or NF4 base, so that it adds the adapter's output before rounding."""
    base = layer.base_layer
    in_bf16 = type(base) in (nn.Linear, Conv1D) and base.weight.dtype == torch.bfloat16
    if in_bf16 or isinstance(base, frozen_linear.Nf4Layer):
        # The sum is made within the base layer's own call, since ZeRO-3 gathers the weight only around that.
        layer.forward = partial(_adapted, layer)
        base.forward = partial(frozen_linear.linear_plus, base)


def find_merge_to_undo(job: TrainJob, dtype: str) -> lora_merge.LoraMerge | None:
    """Returns the merged LoRA model that an evaluation must run as base plus separate adapter, or None.

    That is needed when the job evaluates a LoRA run's model in bf16 or NF4, since only fp32 weights can hold
    the merged adapter without losing it.
    """
    if not job.kind.trains and (dtype != "float32" or job.model.quantization):
        return lora_merge.find(loading.folder_of(job.model.path))
    return None


def can_unmerge(source: str, merge: lora_merge.LoraMerge) -> bool:
    """Returns True if a merged LoRA model's adapter is of a kind that `add` can rebuild as a separate one."""
    possible = targets(loading.skeleton(source, torch.bfloat16), Train())
    return merge.is_plain and set(merge.layers.values()) <= set(possible)


def unmerge(model: Any, merge: lora_merge.LoraMerge) -> None:
    """Splits a model loaded from merged LoRA weights into its base and its adapter again, in place."""
    rank = merge.config["r"]
    alpha = float(merge.config["lora_alpha"])
    model.merge = merge
    add(model, Train(lora_rank=rank, lora_alpha=alpha, lora_targets=list(merge.layers.values())))


@torch.no_grad()
def _start_from(model: Any, merge: lora_merge.LoraMerge) -> None:
    """Moves an earlier run's merged LoRA adapter out of the model's weights and into the new adapter.

    The earlier adapter fills the first ranks of the new one. Raises BadInput if the new one has a lower rank
    or lacks a layer.
    """
    settings = model.peft_config[ADAPTER]
    adapted = layers(model)
    rank = merge.config["r"]
    scaling = merge.config["lora_alpha"] / rank

    why = "in NF4, training continues the LoRA adapter of model.path"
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
    """Returns one matrix of a LoRA layer: "lora_A" is [rank, inputs], and "lora_B" is [outputs, rank]."""
    return getattr(layer, side)[ADAPTER].weight


def _adapted(layer: Any, inputs: Tensor) -> Tensor:
    """The forward pass of a LoRA layer, which adds the adapter's output before the result is rounded.

    peft's own adds it to a product that is already rounded to bf16, which loses most of a small change.
    """
    scaling = 0 if layer.disable_adapters else layer.scaling[ADAPTER]
    down = layer.lora_A[ADAPTER]
    up = layer.lora_B[ADAPTER]
    return layer.base_layer(inputs, up(down(inputs) * scaling))


def has_fused_experts(model: nn.Module) -> bool:
    """Returns True if the model stores its MoE experts as stacked tensors, and not as separate layers."""
    return any(name.rpartition(".")[0].endswith("experts") for name, _ in model.named_parameters())


def is_on_experts(names: Iterable[str]) -> bool:
    """Returns True if a checkpoint's tensor names include LoRA matrices on routed MoE experts.

    clusterctl 0.1 put adapters there too.
    """
    return any(".experts.lora_" in name for name in names)


def layers(model: nn.Module) -> dict[str, Any]:
    """Returns the model's LoRA layers, by their module names."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


@contextmanager
def disabled(model: nn.Module) -> Iterator[None]:
    """Undoes the adapter's training inside the `with` block, so that the model acts as the reference model.

    A new adapter is switched off. One that continues an earlier run's adapter gets its initial values back.
    """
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
