"""Reduces the memory that activations take in a training pass.

There are three ways: recomputing them in the backward pass (gradient checkpointing), offloading them to host
memory, and computing each MLP in tiles of tokens.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from clusterctl.common.config.memory_choices import TILES, Savings
from clusterctl.trainer import fast_paths, private
from clusterctl.trainer.model import loading

TILING = "tiled MLP"
OFFLOADING = "activations in host memory"
CHECKED_TOKENS = 4 * TILES + 3  # so that tiles differ in length

Forward = Callable[[Tensor], Tensor]


def apply(model: nn.Module, savings: Savings) -> None:
    """Turns gradient checkpointing, offloading and MLP tiling on or off for a model, as `savings` says.

    Call it between passes. `model` may also be a `Policy` or a `Critic`.
    """
    set_recomputation(model, savings.gradient_checkpointing, savings.offload_activations)
    for mlp in dense_mlps(model):
        is_tiled = isinstance(mlp.forward, partial) and mlp.forward.func is _tiled
        if savings.tile_mlp and not is_tiled:
            mlp.forward = partial(_tiled, mlp.forward)
        elif is_tiled and not savings.tile_mlp:
            mlp.forward = mlp.forward.args[0]  # the original method


def set_recomputation(model: nn.Module, on: bool, offload: bool = False) -> None:
    """Turns gradient checkpointing on or off. With `offload`, its saved inputs go to host memory."""
    inner: Any = next(part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))
    if on and not any(getattr(module, "gradient_checkpointing", False) for module in inner.modules()):
        # Newer releases of transformers have renamed this method.
        enable = (
            getattr(inner, "activation_checkpointing_enable", None) or inner.gradient_checkpointing_enable
        )
        enable({"use_reentrant": False})

    for module in inner.modules():  # a layer checkpoints only in training mode
        module.training = on and getattr(module, "gradient_checkpointing", False)
        if module.training:
            private.require("transformers", "_gradient_checkpointing_func", module)
            module._gradient_checkpointing_func = _offloaded if offload else _recomputed

    if on and not any(module.training for module in inner.modules()):
        raise private.missing("transformers", "gradient_checkpointing")


def _recomputed(function: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    """Calls `function` under gradient checkpointing, so its activations are recomputed in backward."""
    return checkpoint(function, *inputs, use_reentrant=False, **named)


def _offloaded(function: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    """Calls `function` under gradient checkpointing, and keeps its saved inputs in host memory.

    The copies to the host and back do not block. The GPU's stream keeps them in order.
    """

    def to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
        on_host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        return on_host.copy_(tensor.detach(), non_blocking=True), tensor.device

    def to_device(saved: tuple[Tensor, torch.device]) -> Tensor:
        on_host, device = saved
        return on_host.to(device, non_blocking=True)

    with torch.autograd.graph.saved_tensors_hooks(to_host, to_device):
        return _recomputed(function, *inputs, **named)


def dense_mlps(model: nn.Module) -> list[nn.Module]:
    """Returns the model's MLP modules that treat each token independently, so that they can be tiled.

    Mixture-of-experts MLPs are left out, since a router may weigh tokens against each other.
    """
    mlps = []
    for name, module in model.named_modules():
        if name.rpartition(".")[2] not in ("mlp", "feed_forward"):
            continue
        takes_only_states = len(inspect.signature(type(module).forward).parameters) == 2  # `self` counts too
        has_experts = any("expert" in inner for inner, _ in module.named_modules())
        if takes_only_states and not has_experts:
            mlps.append(module)
    return mlps


def _tiled(forward: Forward, hidden: Tensor) -> Tensor:
    """Runs an MLP on `hidden`, [..., hidden size], in `TILES` slices of its tokens, to save memory.

    Only each slice's input is kept. The backward pass recomputes one slice at a time.
    """
    if not torch.is_grad_enabled():
        return forward(hidden)

    rows = hidden.reshape(1, -1, hidden.shape[-1])
    tokens = rows.shape[1]
    if tokens < TILES:  # no tile is left out, and none is empty
        rows = nn.functional.pad(rows, (0, 0, 0, TILES - tokens))
    tiles = [_recomputed(forward, tile) for tile in rows.tensor_split(TILES, dim=1)]
    return torch.cat(tiles, dim=1)[:, :tokens].view(*hidden.shape[:-1], -1)


def verified(savings: Savings, source: str, dtype: torch.dtype, device: torch.device) -> Savings:
    """Tests offloading and MLP tiling on this device, and returns `savings` without any that fail.

    One fails if it raises an error or changes a result. `source` is the job's `model.path`.
    """
    if not savings.tile_mlp and not savings.offload_activations:
        return savings
    skeleton = loading.skeleton(source, dtype)
    size = skeleton.config.get_text_config().hidden_size
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(1, CHECKED_TOKENS, size, generator=generator).to(device, dtype)
    return savings._replace(
        offload_activations=savings.offload_activations and _offloading_works(hidden),
        tile_mlp=savings.tile_mlp and _tiling_works(skeleton, hidden),
    )


def _offloading_works(hidden: Tensor) -> bool:
    """Returns True if offloading activations to host memory leaves an output and its gradient unchanged."""
    fast = partial(_output_and_gradient, partial(_offloaded, torch.sin), hidden)
    plain = partial(_output_and_gradient, torch.sin, hidden)
    return fast_paths.verify(OFFLOADING, fast, plain, fast_paths.EXACT)


def _tiling_works(skeleton: Any, hidden: Tensor) -> bool:
    """Returns True if tiling leaves the outputs and gradients of each kind of the model's MLPs unchanged.

    It uses random weights, since the real ones may be sharded over the ranks.
    """
    kinds = {}
    for part in loading.top_level_text_modules(skeleton):
        for mlp in dense_mlps(part):
            kinds[type(mlp)] = mlp
    if not kinds:
        return fast_paths.turn_off(TILING, "the model has no dense MLP")

    generator = torch.Generator(hidden.device).manual_seed(0)
    mlps = [mlp.to_empty(device=hidden.device).requires_grad_(False) for mlp in kinds.values()]
    for mlp in mlps:
        for tensor in (*mlp.parameters(), *mlp.buffers()):
            tensor.normal_(std=hidden.shape[-1] ** -0.5, generator=generator)

    def results(tiles: bool) -> list[Tensor]:
        tensors = []
        for mlp in mlps:
            forward = partial(_tiled, mlp) if tiles else mlp
            tensors += _output_and_gradient(forward, hidden)
        return tensors

    return fast_paths.verify(
        TILING, partial(results, True), partial(results, False), fast_paths.ROUNDING[hidden.dtype]
    )


def _output_and_gradient(forward: Forward, hidden: Tensor) -> list[Tensor]:
    """Runs `forward` and a backward pass on `hidden`, and returns the output and the input's gradient."""
    hidden = hidden.detach().requires_grad_()
    output = forward(hidden)
    return [output, *torch.autograd.grad(output, hidden, hidden.detach().flip(1))]
