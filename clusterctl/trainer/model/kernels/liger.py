"""Swaps in Liger's fused GPU kernels for RMSNorm, SwiGLU and RoPE, where the code is Llama's or Gemma's."""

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
from clusterctl.trainer.model.kernels.functions import same_code, unwrapped

TOKENS = 131  # in the inputs of each check
# Liger has a separate RMSNorm kernel for this many rows of at most this width, so that is checked too.
NARROW = 256
MANY_ROWS = 32_771


class NormForm(NamedTuple):
    """A variant of RMSNorm in transformers, such as Llama's or Gemma's, with Liger's settings for it."""

    model: type  # transformers' class
    epsilon: str  # the attribute that holds it
    offset: float  # of the weight
    casting: str  # Liger's name for what is computed in fp32

    def fits(self, module: nn.Module) -> bool:
        """Returns True if the module's code is the same as that of this variant of RMSNorm."""
        methods = [name for name in ("forward", "_norm") if hasattr(self.model, name)]
        return all(
            same_code(getattr(type(module), name, None), getattr(self.model, name)) for name in methods
        )


def install(model: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Patches a model's RMSNorm, SwiGLU and RoPE to use Liger's kernels, where those pass their checks."""
    if not _is_installed():
        return
    modules = loading.text_modules(model)
    for kind in dict.fromkeys(map(type, modules)):
        alike = [module for module in modules if type(module) is kind]
        _fuse_norms(alike, dtype, device)
        _fuse_swiglu(alike, dtype, device)
        _fuse_rope(alike[0], model.config.get_text_config(), dtype, device)


@functools.cache
def _is_installed() -> bool:
    """Returns True if every learner rank has liger-kernel installed, and logs a warning if not."""
    everywhere = fast_paths.on_all_ranks(importlib.util.find_spec("liger_kernel") is not None)
    if everywhere:
        return True
    return fast_paths.turn_off("Liger's kernels", "a node's runtime has no liger-kernel")


def _fuse_norms(norms: list[Any], dtype: torch.dtype, device: torch.device) -> None:
    """Makes modules of one class use Liger's RMSNorm, if they are a known RMSNorm and the kernel is right."""
    from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    forms = (
        NormForm(LlamaRMSNorm, "variance_epsilon", 0.0, "llama"),
        NormForm(Gemma2RMSNorm, "eps", 1.0, "gemma"),
    )
    for form in forms:
        if not form.fits(norms[0]):
            continue
        for norm in norms:
            shape = zero.full_shape(norm.weight)
            if len(shape) == 1 and _norm_agrees(form, shape[0], dtype, device):
                norm.forward = partial(_norm_forward, norm, form, dtype)


def _norm_forward(norm: Any, form: NormForm, dtype: torch.dtype, states: Tensor) -> Tensor:
    """Runs an RMSNorm module with Liger's kernel, or with its own code for an unchecked dtype."""
    if states.dtype != dtype or norm.weight.dtype != dtype:
        return type(norm).forward(norm, states)
    return _rms_norm(form, getattr(norm, form.epsilon), states, norm.weight)


def _rms_norm(form: NormForm, epsilon: float, states: Tensor, weight: Tensor) -> Tensor:
    """Applies Liger's RMSNorm kernel to `states`, [..., width], with `weight`, [width]."""
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    in_place = False  # a residual connection may still need the gradient that it would overwrite
    return LigerRMSNormFunction.apply(states, weight, epsilon, form.offset, form.casting, in_place)


@functools.cache
def _norm_agrees(form: NormForm, width: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Checks once that Liger's RMSNorm matches transformers' for this variant and width, on all ranks."""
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
    """Makes modules of one class use Liger's SwiGLU, if they are Llama's MLP and the kernel is right."""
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
    """Returns `silu(gate) * up` by Liger's kernel, whose backward pass overwrites both arguments."""
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)


@functools.cache
def _swiglu_agrees(width: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Checks once that Liger's SwiGLU matches plain torch at this width, on all ranks."""
    return _agrees(
        f"Liger's SwiGLU of width {width}",
        lambda gate, up: [_swiglu(gate.clone(), up.clone())],
        lambda gate, up: [nn.functional.silu(gate) * up],
        fast_paths.noise([(1, TOKENS, width)] * 2, dtype, device),
    )


def _fuse_rope(rotary: nn.Module, config: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Makes a model's attention apply RoPE with Liger's kernel, if its RoPE code is the same as Llama's.

    It replaces `apply_rotary_pos_emb` in the model's Python module. Does nothing unless `rotary` is such a
    rotary embedding, and the kernel passes its check.
    """
    from transformers.models.llama import modeling_llama as llama

    code: Any = sys.modules[type(rotary).__module__]
    pairs = [(type(rotary).forward, llama.LlamaRotaryEmbedding.forward)]
    for name in ("apply_rotary_pos_emb", "rotate_half"):
        pairs.append((getattr(code, name, None), getattr(llama, name)))
    if not all(same_code(own, llamas) for own, llamas in pairs):
        return

    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = 2 * len(rotary.inv_freq)
    sizes = (heads, kv_heads, head_size)
    unfused = unwrapped(code.apply_rotary_pos_emb)
    if _rope_agrees(unfused, *sizes, dtype, device):
        code.apply_rotary_pos_emb = _rope_for(unfused, sizes, dtype, device)


def _rope_for(
    unfused: Callable[..., Any], sizes: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[..., Any]:
    """Returns an `apply_rotary_pos_emb` that uses Liger's kernel for inputs like those that were checked.

    Other inputs go to `unfused`, since all models of one architecture call the same function. `sizes` are the
    query heads, the key heads and the head size.
    """

    @functools.wraps(unfused)
    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
        is_checked = (q.shape[1], k.shape[1], q.shape[-1]) == sizes and cos.shape == (1, *q.shape[2:])
        if is_checked and unsqueeze_dim == 1 and (q.dtype, q.device.type) == (dtype, device.type):
            return _rope(q, k, cos, sin)
        return unfused(q, k, cos, sin, unsqueeze_dim)

    return rotate


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """Applies Liger's RoPE kernel to queries and keys of [rows, heads, tokens, head size], not in place.

    `cos` and `sin` are [1, tokens, head size].
    """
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
    """Checks once that Liger's RoPE matches the model's own function for these head sizes, on all ranks."""
    shapes = [(1, TOKENS, heads, size), (1, TOKENS, kv_heads, size), (1, TOKENS, size // 2)]
    q, k, half = fast_paths.noise(shapes, dtype, device)
    angles = torch.cat([half, half], -1)

    def rotated(function: Callable[..., Any], q: Tensor, k: Tensor) -> Any:
        return function(q.transpose(1, 2), k.transpose(1, 2), angles.cos(), angles.sin())

    return _agrees("Liger's RoPE", partial(rotated, _rope), partial(rotated, unfused), [q, k])


def _agrees(
    name: str, fused: fast_paths.Function, unfused: fast_paths.Function, inputs: list[Tensor]
) -> bool:
    """Returns True if a fused kernel matches the unfused code, in outputs and gradients, on every rank.

    The ranks must decide alike, since ZeRO-3 needs all of them to call the same modules.
    """
    return fast_paths.on_all_ranks(fast_paths.verify_with_gradients(name, fused, unfused, inputs))
