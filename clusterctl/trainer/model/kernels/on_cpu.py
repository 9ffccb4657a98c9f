"""Faster RMSNorm and SwiGLU for a CPU in fp32: fewer passes over memory, and fewer saved tensors."""

import functools
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from clusterctl.trainer import fast_paths
from clusterctl.trainer.model import loading, zero
from clusterctl.trainer.model.kernels.functions import same_code

NARROWEST = 128  # below this width, Python's time outweighs the gain
CPU = torch.device("cpu")


def install(model: Any) -> None:
    """Patches a model's RMSNorm and MLP layers to use this module's versions, where their code is Llama's.

    The patched layers call the same submodules, so the ranks need not agree on it under ZeRO-3.
    """
    from transformers.activations import ACT2FN
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

    modules = loading.text_modules(model)
    kinds: set[Any] = set(map(type, modules))
    norms = {kind for kind in kinds if same_code(kind.forward, LlamaRMSNorm.forward)}
    mlps = {kind for kind in kinds if same_code(kind.forward, LlamaMLP.forward)}
    for module in modules:
        if type(module) in norms:
            shape = zero.full_shape(module.weight)
            if len(shape) == 1 and shape[0] >= NARROWEST and _norm_agrees():
                module.forward = partial(_norm_forward, module)
        elif type(module) in mlps:
            is_silu = type(module.act_fn) in (nn.SiLU, type(ACT2FN["silu"]))
            if is_silu and module.up_proj.out_features >= NARROWEST and _swiglu_agrees():
                module.forward = partial(_mlp_forward, module)


def _norm_forward(norm: Any, states: Tensor) -> Tensor:
    """Runs an RMSNorm module with the fast CPU code, or with its own code unless it is fp32 on a CPU."""
    if not (states.is_cpu and states.dtype == norm.weight.dtype == torch.float32):
        return type(norm).forward(norm, states)
    if torch.is_grad_enabled():
        return _RmsNorm.apply(states, norm.weight, norm.variance_epsilon)
    return (states * _inverse_rms(states, norm.variance_epsilon)).mul_(norm.weight)


def _inverse_rms(states: Tensor, epsilon: float) -> Tensor:
    """Returns 1 / sqrt(mean(states ** 2) + epsilon) over the last dimension, as [..., 1]."""
    lengths = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
    return lengths.mul_(lengths).div_(states.shape[-1]).add_(epsilon).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    """RMSNorm as an autograd function that saves only its inputs and one number for each token."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        inverse = _inverse_rms(states, epsilon)
        ctx.save_for_backward(states, weight, inverse)
        return (states * inverse).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Computes RMSNorm's gradients with torch's LayerNorm kernel.

        That kernel includes a term for subtracting the mean, which RMSNorm lacks, so the term is cancelled
        afterwards.
        """
        states, weight, inverse = ctx.saved_tensors
        wanted = [True, ctx.needs_input_grad[1], False]
        no_mean = torch.zeros_like(inverse)
        grad_states, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, states, weight.shape, no_mean, inverse.contiguous(), weight, None, wanted
        )
        grad_states.addcmul_((grad @ weight)[..., None], inverse, value=1 / len(weight))
        return grad_states, grad_weight, None


def _mlp_forward(mlp: Any, states: Tensor) -> Tensor:
    """Runs a Llama-style MLP on `states`, [..., hidden size], with this module's SwiGLU."""
    gate = mlp.gate_proj(states)
    up = mlp.up_proj(states)
    gated = _SwiGlu.apply(gate, up) if torch.is_grad_enabled() else _gated(gate, up)
    return mlp.down_proj(gated)


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    """Returns `silu(gate) * up`, and allocates only one new tensor."""
    return nn.functional.silu(gate).mul_(up)


class _SwiGlu(torch.autograd.Function):
    """`silu(gate) * up` as an autograd function that saves only its two inputs."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gated(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = grad * up
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, _gated(gate, grad)


@functools.cache
def _norm_agrees() -> bool:
    """Checks once that this module's RMSNorm gives the same outputs and gradients as torch's."""
    epsilon = 0.1  # large enough to show
    return fast_paths.verify_with_gradients(
        "RMSNorm in fewer passes",
        lambda states, weight: [_RmsNorm.apply(states, weight, epsilon)],
        lambda states, weight: [nn.functional.rms_norm(states, weight.shape, weight, epsilon)],
        fast_paths.noise([(2, 37, 136), (136,)], torch.float32, CPU),
    )


@functools.cache
def _swiglu_agrees() -> bool:
    """Checks once that this module's SwiGLU gives the same outputs and gradients as plain torch code."""
    return fast_paths.verify_with_gradients(
        "SwiGLU in fewer passes",
        lambda gate, up: [_SwiGlu.apply(gate, up)],
        lambda gate, up: [nn.functional.silu(gate) * up],
        fast_paths.noise([(2, 37, 136)] * 2, torch.float32, CPU),
    )
