"""Checks the kernels of flash-linear-attention, which transformers uses whenever they can be imported."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from clusterctl.trainer import fast_paths
from clusterctl.trainer.model import loading
from clusterctl.trainer.model.kernels.functions import unwrapped

ROWS = 2


class Rule(NamedTuple):
    """A linear-attention function in a model's code, and the kernel that transformers calls in its place."""

    function: str
    kernel: str  # below `fla.ops`
    decays_by_channel: bool
    tokens: int  # in the check's inputs; 1 for a decoding step, which has no backward pass


RULES = (
    Rule("torch_chunk_gated_delta_rule", "gated_delta_rule.chunk_gated_delta_rule", False, 150),
    Rule("torch_recurrent_gated_delta_rule", "gated_delta_rule.fused_recurrent_gated_delta_rule", False, 1),
    Rule("chunk_kimi_delta_attention", "kda.chunk_kda", True, 150),
    Rule("recurrent_kimi_delta_attention", "kda.fused_recurrent_kda", True, 1),
)
_on_kernels: set[Rule] = set()


def check(model: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Tests each linear-attention kernel that a model would use, and swaps in torch code where one fails."""
    sizes = _sizes(model.config.get_text_config())
    for code, rule in _rules(model):
        _check(code, rule, sizes, dtype, device)


def describe(model: Any) -> list[str]:
    """Returns a log line that says which code computes the model's linear attention in training.

    The list is empty if the model has no linear attention.
    """
    rules = {rule for _, rule in _rules(model) if rule.tokens > 1}
    if not rules:
        return []
    source = "flash-linear-attention's kernel" if rules <= _on_kernels else "transformers' slow torch code"
    return [f"linear attention: {source}"]


def _rules(model: Any) -> Iterator[tuple[ModuleType, Rule]]:
    """Yields each known linear-attention function in a model's code, with the Python module that has it."""
    names = {type(module).__module__ for module in loading.text_modules(model)}
    for name in sorted(names):
        code = sys.modules[name]
        for rule in RULES:
            if hasattr(code, rule.function):
                yield code, rule


def _sizes(config: Any) -> tuple[int, int, int]:
    """Returns the sizes of a model's linear attention: its value heads, its key size and its value size."""
    heads = getattr(config, "linear_num_value_heads", None) or getattr(config, "linear_num_heads", 4)
    size = getattr(config, "linear_head_dim", 128)
    key_size = getattr(config, "linear_key_head_dim", size)
    value_size = getattr(config, "linear_value_head_dim", size)
    return heads, key_size, value_size


@functools.cache
def _check(
    code: ModuleType, rule: Rule, sizes: tuple[int, int, int], dtype: torch.dtype, device: torch.device
) -> None:
    """Compares a linear-attention kernel with transformers' torch code, which replaces it if they differ."""
    dispatching = getattr(code, rule.function)
    reference = unwrapped(dispatching)
    module, _, kernel = rule.kernel.rpartition(".")

    def on_kernel(*args: Any, **options: Any) -> Any:
        importlib.import_module(f"fla.ops.{module}")  # transformers hides why it does not import
        return dispatching(*args, **options)

    heads, key, value = sizes
    each = (ROWS, rule.tokens, heads)
    decay = (*each, key) if rule.decays_by_channel else each
    shapes = [(*each, key), (*each, key), (*each, value), decay, each, (ROWS, heads, key, value)]
    inputs = fast_paths.noise(shapes, dtype, device)

    fast = functools.partial(_call, on_kernel)
    slow = functools.partial(_call, reference)
    name = f"flash-linear-attention's {kernel}"
    if rule.tokens > 1:
        agrees = fast_paths.verify_with_gradients(name, fast, slow, inputs)
    else:
        agrees = fast_paths.verify(
            name, lambda: fast(*inputs), lambda: slow(*inputs), fast_paths.ROUNDING[dtype]
        )
    if agrees:
        _on_kernels.add(rule)
    else:
        setattr(code, rule.function, reference)


def _call(
    rule: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor, state: Tensor
) -> list[Tensor]:
    """Calls a linear-attention function as a model's layer would, and returns the output and the final state.

    `q`, `k` and `v` are [rows, tokens, heads, size], and `state` is [rows, heads, key size, value size].
    """
    options = {"initial_state": state.float(), "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    slow_decay = nn.functional.logsigmoid(decay.float() + 3)  # so that a state reaches the next chunk
    return list(rule(q, k, v, g=slow_decay, beta=rate.sigmoid(), **options))
