"""Liger's fused RMSNorm, SwiGLU and RoPE, in the layers whose code is that of Llama or Gemma."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from clusterctl.trainer import fast_paths
from clusterctl.trainer.model import loading, zero
from clusterctl.trainer.model.kernels.functions import plain, same_code

TOKENS = 131
NARROW, MANY_ROWS = 256, 32_771  # Liger has another kernel for so many rows of at most this width


class NormForm(NamedTuple):
    """One way to write RMSNorm."""

    model: type  # transformers' class
    epsilon: str  # the attribute that holds it
    offset: float  # of the weight
    casting: str  # Liger's name for what is computed in fp32

    def fits(self, module: nn.Module) -> bool:
        methods = [name for name in ("forward", "_norm") if hasattr(self.model, name)]
        return all(
            same_code(getattr(type(module), name, None), getattr(self.model, name)) for name in methods
        )


def install(model: Any, dtype: torch.dtype, device: torch.device) -> None:
    if not _is_installed():
        return
    modules = [module for part in loading.text_half(model) for module in part.modules()]
    for kind in dict.fromkeys(map(type, modules)):
        alike = [module for module in modules if type(module) is kind]
        _fuse_norms(alike, dtype, device)
        _fuse_swiglu(alike, dtype, device)
        _fuse_rope(alike[0], model.config.get_text_config(), dtype, device)


@functools.cache
def _is_installed() -> bool:
    everywhere = fast_paths.on_all_ranks(importlib.util.find_spec("liger_kernel") is not None)
    return everywhere or fast_paths.turn_off("Liger's kernels", "a node's runtime has no liger-kernel")


def _fuse_norms(norms: list[Any], dtype: torch.dtype, device: torch.device) -> None:
    from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    forms = (
        NormForm(LlamaRMSNorm, "variance_epsilon", 0.0, "llama"),
        NormForm(Gemma2RMSNorm, "eps", 1.0, "gemma"),
    )
    for form in (form for form in forms if form.fits(norms[0])):
        for norm in norms:
            shape = zero.full_shape(norm.weight)
            if len(shape) == 1 and _norm_agrees(form, shape[0], dtype, device):
                norm.forward = partial(_norm_forward, norm, form, dtype)


def _norm_forward(norm: Any, form: NormForm, dtype: torch.dtype, states: Tensor) -> Tensor:
    if states.dtype != dtype or norm.weight.dtype != dtype:
        return type(norm).forward(norm, states)
    return _rms_norm(form, getattr(norm, form.epsilon), states, norm.weight)


def _rms_norm(form: NormForm, epsilon: float, states: Tensor, weight: Tensor) -> Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    in_place = False  # a residual connection may still need the gradient that it would overwrite
    return LigerRMSNormFunction.apply(states, weight, epsilon, form.offset, form.casting, in_place)


@functools.cache
def _norm_agrees(form: NormForm, width: int, dtype: torch.dtype, device: torch.device) -> bool:
    epsilon = 0.1  # large enough to show
    own = form.model(width, epsilon)
    rows = [TOKENS, MANY_ROWS] if width <= NARROW else [TOKENS]
    inputs = fast_paths.noise([(width,), *((count, width) for count in rows)], dtype, device)

    def fused(weight: Tensor, *tables: Tensor) -> list[Tensor]:
        return [_rms_norm(form, epsilon, states, weight) for states in tables]

    def unfused(weight: Tensor, *tables: Tensor) -> list[Tensor]:
        return [torch.func.functional_call(own, {"weight": weight}, states) for states in tables]

    return _agrees(f"Liger's RMSNorm of width {width}", fused, unfused, inputs)


def _fuse_swiglu(mlps: list[Any], dtype: torch.dtype, device: torch.device) -> None:
    from transformers.activations import ACT2FN
    from transformers.models.llama.modeling_llama import LlamaMLP

    if not same_code(type(mlps[0]).forward, LlamaMLP.forward):
        return
    for mlp in mlps:
        is_silu = type(mlp.act_fn) in (nn.SiLU, type(ACT2FN["silu"]))
        if is_silu and _swiglu_agrees(mlp.up_proj.out_features, dtype, device):
            mlp.forward = partial(_mlp_forward, mlp)


def _mlp_forward(mlp: Any, states: Tensor) -> Tensor:
    return mlp.down_proj(_swiglu(mlp.gate_proj(states), mlp.up_proj(states)))


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Its backward pass overwrites both arguments."""
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)


@functools.cache
def _swiglu_agrees(width: int, dtype: torch.dtype, device: torch.device) -> bool:
    return _agrees(
        f"Liger's SwiGLU of width {width}",
        lambda gate, up: [_swiglu(gate.clone(), up.clone())],
        lambda gate, up: [nn.functional.silu(gate) * up],
        fast_paths.noise([(1, TOKENS, width)] * 2, dtype, device),
    )


def _fuse_rope(rotary: nn.Module, config: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Replaces the function that the model's attention calls, if `rotary` makes its angles as Llama does."""
    from transformers.models.llama import modeling_llama as llama

    code: Any = sys.modules[type(rotary).__module__]
    pairs = [(type(rotary).forward, llama.LlamaRotaryEmbedding.forward)]
    pairs += [
        (getattr(code, name, None), getattr(llama, name)) for name in ("apply_rotary_pos_emb", "rotate_half")
    ]
    if not all(same_code(*pair) for pair in pairs):
        return
    heads = config.num_attention_heads
    sizes = heads, getattr(config, "num_key_value_heads", None) or heads, 2 * len(rotary.inv_freq)
    unfused = plain(code.apply_rotary_pos_emb)
    if _rope_agrees(unfused, *sizes, dtype, device):
        code.apply_rotary_pos_emb = _rope_for(unfused, sizes, dtype, device)


def _rope_for(
    unfused: Callable[..., Any], sizes: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[..., Any]:
    """All models of one architecture call the result, so it is fused only for inputs like those checked."""

    @functools.wraps(unfused)
    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
        is_checked = (q.shape[1], k.shape[1], q.shape[-1]) == sizes and cos.shape == (1, *q.shape[2:])
        if is_checked and unsqueeze_dim == 1 and (q.dtype, q.device.type) == (dtype, device.type):
            return _rope(q, k, cos, sin)
        return unfused(q, k, cos, sin, unsqueeze_dim)

    return rotate


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """Takes [rows, heads, tokens, head size]. This kernel leaves its arguments alone."""
    from liger_kernel.ops.rope import LigerStridedRopeFunction

    size = q.shape[-1]
    token_axis = 1
    both = LigerStridedRopeFunction.apply(
        q.transpose(1, 2), k.transpose(1, 2), cos[0], sin[0], size, token_axis
    )
    return [part.transpose(1, 2) for part in both]


@functools.cache
def _rope_agrees(
    unfused: Callable[..., Any],
    heads: int,
    kv_heads: int,
    size: int,
    dtype: torch.dtype,
    device: torch.device,
) -> bool:
    shapes = [(1, TOKENS, heads, size), (1, TOKENS, kv_heads, size), (1, TOKENS, size // 2)]
    q, k, half = fast_paths.noise(shapes, dtype, device)
    angles = torch.cat([half, half], -1)

    def rotated(function: Callable[..., Any], q: Tensor, k: Tensor) -> Any:
        return function(q.transpose(1, 2), k.transpose(1, 2), angles.cos(), angles.sin())

    return _agrees("Liger's RoPE", partial(rotated, _rope), partial(rotated, unfused), [q, k])


def _agrees(
    name: str, fused: fast_paths.Function, unfused: fast_paths.Function, inputs: list[Tensor]
) -> bool:
    """ZeRO-3 needs all ranks to call the same modules."""
    return fast_paths.on_all_ranks(fast_paths.verify_with_gradients(name, fused, unfused, inputs))
