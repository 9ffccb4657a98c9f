"""Holds fewer activations in a training pass: by recomputation, by host memory, and by tiles of the MLP."""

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
    """Switches the savings between passes. `model` may also be a `Policy` or a `Critic`."""
    set_recomputation(model, savings.gradient_checkpointing, savings.offload_activations)
    for mlp in dense_mlps(model):
        is_tiled = isinstance(mlp.forward, partial) and mlp.forward.func is _tiled
        if savings.tile_mlp != is_tiled:
            mlp.forward = mlp.forward.args[0] if is_tiled else partial(_tiled, mlp.forward)


def set_recomputation(model: nn.Module, on: bool, offload: bool = False) -> None:
    inner: Any = next(part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))
    if on and not any(getattr(module, "gradient_checkpointing", False) for module in inner.modules()):
        enable = getattr(inner, "activation_checkpointing_enable", None)  # its newer name
        (enable or inner.gradient_checkpointing_enable)({"use_reentrant": False})
    for module in inner.modules():  # a layer checkpoints only in training mode
        module.training = on and getattr(module, "gradient_checkpointing", False)
        if module.training:
            private.require("transformers", "_gradient_checkpointing_func", module)
            module._gradient_checkpointing_func = _offloaded if offload else _recomputed
    if on and not any(module.training for module in inner.modules()):
        raise private.missing("transformers", "gradient_checkpointing")


def _recomputed(function: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    return checkpoint(function, *inputs, use_reentrant=False, **named)


def _offloaded(function: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    """The inputs wait in host memory for the backward pass. The GPU's stream orders both copies."""

    def to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
        on_host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        return on_host.copy_(tensor.detach(), non_blocking=True), tensor.device

    def back(saved: tuple[Tensor, torch.device]) -> Tensor:
        return saved[0].to(saved[1], non_blocking=True)

    with torch.autograd.graph.saved_tensors_hooks(to_host, back):
        return _recomputed(function, *inputs, **named)


def dense_mlps(model: nn.Module) -> list[nn.Module]:
    """Returns the MLPs that map each token by itself. A router may weigh tokens against each other."""
    return [
        module
        for name, module in model.named_modules()
        if name.rpartition(".")[2] in ("mlp", "feed_forward")
        and len(inspect.signature(type(module).forward).parameters) == 2  # itself, and the hidden states
        and not any("expert" in inner for inner, _ in module.named_modules())
    ]


def _tiled(forward: Forward, hidden: Tensor) -> Tensor:
    """Keeps only each tile's input, and computes one tile again at a time in the backward pass."""
    if not torch.is_grad_enabled():
        return forward(hidden)
    rows = hidden.reshape(1, -1, hidden.shape[-1])
    tokens = rows.shape[1]
    if tokens < TILES:  # no tile is left out, and none is empty
        rows = nn.functional.pad(rows, (0, 0, 0, TILES - tokens))
    tiles = [_recomputed(forward, tile) for tile in rows.tensor_split(TILES, dim=1)]
    return torch.cat(tiles, dim=1)[:, :tokens].view(*hidden.shape[:-1], -1)


def verified(savings: Savings, source: str, dtype: torch.dtype, device: torch.device) -> Savings:
    """Returns the savings without those that fail, or change a result, on this device."""
    if not savings.tile_mlp and not savings.offload_activations:
        return savings
    skeleton = loading.skeleton(source, dtype)
    size = skeleton.config.get_text_config().hidden_size
    hidden = torch.randn(1, CHECKED_TOKENS, size, generator=torch.Generator().manual_seed(0)).to(
        device, dtype
    )
    return savings._replace(
        offload_activations=savings.offload_activations and _offloading_works(hidden),
        tile_mlp=savings.tile_mlp and _tiling_works(skeleton, hidden),
    )


def _offloading_works(hidden: Tensor) -> bool:
    fast, plain = (partial(_both_ways, one, hidden) for one in (partial(_offloaded, torch.sin), torch.sin))
    return fast_paths.verify(OFFLOADING, fast, plain, fast_paths.EXACT)


def _tiling_works(skeleton: Any, hidden: Tensor) -> bool:
    """Tries each kind of MLP with random weights. The model's own may be split among the ranks."""
    kinds = {type(mlp): mlp for part in loading.text_half(skeleton) for mlp in dense_mlps(part)}
    if not kinds:
        return fast_paths.turn_off(TILING, "the model has no dense MLP")
    generator = torch.Generator(hidden.device).manual_seed(0)
    mlps = [mlp.to_empty(device=hidden.device).requires_grad_(False) for mlp in kinds.values()]
    for tensor in (tensor for mlp in mlps for tensor in (*mlp.parameters(), *mlp.buffers())):
        tensor.normal_(std=hidden.shape[-1] ** -0.5, generator=generator)

    def results(tiles: bool) -> list[Tensor]:
        forwards = [partial(_tiled, mlp) if tiles else mlp for mlp in mlps]
        return [result for forward in forwards for result in _both_ways(forward, hidden)]

    return fast_paths.verify(
        TILING, partial(results, True), partial(results, False), fast_paths.ROUNDING[hidden.dtype]
    )


def _both_ways(forward: Forward, hidden: Tensor) -> list[Tensor]:
    """Returns the output, and a gradient of the input."""
    hidden = hidden.detach().requires_grad_()
    output = forward(hidden)
    return [output, *torch.autograd.grad(output, hidden, hidden.detach().flip(1))]
