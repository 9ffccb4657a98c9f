"""LoRA on the linear layers of the language model."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from clusterctl.config.ppo import PpoJob, Train
from clusterctl.config.tasks import EvalJob
from clusterctl.data import lora_merge
from clusterctl.errors import BadInput
from clusterctl.trainer import private
from clusterctl.trainer.model import loading

ADAPTER = "default"  # peft's name for the only one
CONFIG_FILE, WEIGHTS_FILE = lora_merge.CONFIG_FILE, lora_merge.WEIGHTS_FILE
LAYER_PARTS = ("lora_A", "lora_B", "base_layer", "scaling", "fan_in_fan_out", "disable_adapters")  # of peft
EXPERT_PARTS = ("parameter_name", "get_delta_factors")  # of its layer around routed experts


def config(model: Any, train: Train) -> Any:
    """Returns peft's `LoraConfig` for a model that has no adapter yet."""
    import peft  # slow to import

    names = targets(model, train)
    return peft.LoraConfig(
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
    module, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    in_mamba = name.endswith(".out_proj") and hasattr(parent, "D")
    return isinstance(module, nn.Linear | Conv1D) and not hasattr(module, "top_k") and not in_mamba


def add(model: Any, train: Train) -> None:
    import peft

    settings = config(model, train)
    torch.manual_seed(train.seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
        try:
            peft.inject_adapter_in_model(settings, model)
        except ValueError as error:
            raise BadInput(f"peft cannot add LoRA to this model: {error}; set train.lora_targets") from None
    kind = private.require("peft", "tuners.lora.LoraLayer")
    for layer in [module for module in model.modules() if isinstance(module, kind)]:
        for name in LAYER_PARTS + (() if hasattr(layer.get_base_layer(), "weight") else EXPERT_PARTS):
            private.require("peft", name, layer)
        base = layer.base_layer
        if type(base) in (nn.Linear, Conv1D) and base.weight.dtype == torch.bfloat16:
            layer.forward, base.forward = partial(_adapted, layer), partial(_product_plus, base)


def merge_to_separate(job: PpoJob, dtype: str) -> lora_merge.LoraMerge | None:
    """A LoRA run's model is evaluated as its base with the adapter. Only fp32 can hold their merge."""
    if isinstance(job, EvalJob) and dtype != "float32":
        return lora_merge.find(loading.folder_of(job.model.path))
    return None


def can_separate(source: str, merge: lora_merge.LoraMerge) -> bool:
    """Whether the merged adapter is one that `add` could have made."""
    possible = targets(loading.skeleton(source, torch.bfloat16), Train())
    return merge.is_plain and {*merge.layers.values()} <= {*possible}


@torch.no_grad()
def separate(model: Any, merge: lora_merge.LoraMerge) -> None:
    """Turns a model that was loaded from a merge into the base with its adapter, as it was trained."""
    rank, alpha = merge.config["r"], float(merge.config["lora_alpha"])
    add(model, Train(lora_rank=rank, lora_alpha=alpha, lora_targets=[*merge.layers.values()]))
    for name, path in merge.layers.items():
        layer, (down, up) = model.get_submodule(path), merge.matrices(name)
        layer.base_layer.weight.copy_(merge.base(name, merge.merged(name).to(model.device)))
        layer.lora_A[ADAPTER].weight.copy_(down)
        layer.lora_B[ADAPTER].weight.copy_(up)


def _adapted(layer: Any, inputs: Tensor) -> Tensor:
    """peft adds the change to a product that is already rounded to bf16, which drops most of a small one."""
    scaling = 0 if layer.disable_adapters else layer.scaling[ADAPTER]
    return layer.base_layer(inputs, layer.lora_B[ADAPTER](layer.lora_A[ADAPTER](inputs) * scaling))


def _product_plus(base: Any, inputs: Tensor, change: Tensor) -> Tensor:
    """Replaces the base layer's forward pass, since ZeRO-3 gathers the weight only around that call."""
    rows = _AddThenRound.apply(change.flatten(0, -2), inputs.flatten(0, -2), base)
    return (rows if base.bias is None else rows + base.bias).view_as(change)


class _AddThenRound(torch.autograd.Function):
    """`addmm` with a frozen layer. Autograd would keep a view of the weight, which ZeRO-3 could not free."""

    @staticmethod
    def forward(context: Any, change: Tensor, rows: Tensor, base: Any) -> Tensor:
        context.matrix = lambda: base.weight if isinstance(base, Conv1D) else base.weight.T
        return torch.addmm(change, rows, context.matrix())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        return gradient, gradient @ context.matrix().T if context.needs_input_grad[1] else None, None


def has_fused_experts(model: nn.Module) -> bool:
    return any(name.rpartition(".")[0].endswith("experts") for name, _ in model.named_parameters())


def is_on_experts(names: Iterable[str]) -> bool:
    """Whether a checkpoint's tensor names show LoRA on routed experts, where clusterctl 0.1 put it too."""
    return any(".experts.lora_" in name for name in names)


def layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


@contextmanager
def disabled(model: nn.Module) -> Iterator[None]:
    adapted = layers(model).values()
    for layer in adapted:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in adapted:
            layer.enable_adapters(True)
