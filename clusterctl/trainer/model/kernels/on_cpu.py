"""RMSNorm and SwiGLU on a CPU in fp32, with fewer passes over memory, and fewer tensors kept for later."""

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
    """Replaces the layers whose code is Llama's. They call the same modules, so ranks need not agree."""
    from transformers.activations import ACT2FN
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

    modules: list[Any] = [module for part in loading.text_half(model) for module in part.modules()]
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
    if not (states.is_cpu and states.dtype == norm.weight.dtype == torch.float32):
        return type(norm).forward(norm, states)
    if torch.is_grad_enabled():
        return _RmsNorm.apply(states, norm.weight, norm.variance_epsilon)
    return (states * _inverse_rms(states, norm.variance_epsilon)).mul_(norm.weight)


def _inverse_rms(states: Tensor, epsilon: float) -> Tensor:
    lengths = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
    return lengths.mul_(lengths).div_(states.shape[-1]).add_(epsilon).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        inverse = _inverse_rms(states, epsilon)
        ctx.save_for_backward(states, weight, inverse)
        return (states * inverse).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """LayerNorm's kernel does the work. Its term for the mean, which RMSNorm lacks, is taken back."""
        states, weight, inverse = ctx.saved_tensors
        wanted = [True, ctx.needs_input_grad[1], False]
        no_mean = torch.zeros_like(inverse)
        grad_states, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, states, weight.shape, no_mean, inverse.contiguous(), weight, None, wanted
        )
        return (
            grad_states.addcmul_((grad @ weight)[..., None], inverse, value=1 / len(weight)),
            grad_weight,
            None,
        )


def _mlp_forward(mlp: Any, states: Tensor) -> Tensor:
    gate = mlp.gate_proj(states)
    up = mlp.up_proj(states)
    return mlp.down_proj(_SwiGlu.apply(gate, up) if torch.is_grad_enabled() else _gated(gate, up))


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.silu(gate).mul_(up)


class _SwiGlu(torch.autograd.Function):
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
    epsilon = 0.1  # large enough to show
    return fast_paths.verify_with_gradients(
        "RMSNorm in fewer passes",
        lambda states, weight: [_RmsNorm.apply(states, weight, epsilon)],
        lambda states, weight: [nn.functional.rms_norm(states, weight.shape, weight, epsilon)],
        fast_paths.noise([(2, 37, 136), (136,)], torch.float32, CPU),
    )


@functools.cache
def _swiglu_agrees() -> bool:
    return fast_paths.verify_with_gradients(
        "SwiGLU in fewer passes",
        lambda gate, up: [_SwiGlu.apply(gate, up)],
        lambda gate, up: [nn.functional.silu(gate) * up],
        fast_paths.noise([(2, 37, 136)] * 2, torch.float32, CPU),
    )
