"""Decides how a model reads a micro-batch: packed where that is exact, and else by its own forward pass.

There is no list of models. What the config does not say is tested on a replica of the architecture with
random weights. That needs no checkpoint, and finds a soft cap or a leak that the real weights would hide.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from clusterctl.trainer.model import attention, loading
from clusterctl.trainer.model.kernels import linear_attention
from clusterctl.trainer.model.logprobs import IDENTITY, LogitTransform
from clusterctl.trainer.model.packing import Layout, Prefix

TRIAL = "clusterctl_trial"  # an implementation of attention and of masks, as transformers names them
PACKABLE_LAYERS = {"full_attention", "sliding_attention"}
TOKENS = 6  # of each sequence of a trial
HALF = TOKENS // 2
MAX_ERROR = 1e-3  # of hidden states in fp32, relative to their size
SMALL, LARGE = 2.0**-12, 2.0**40  # logits that show a scale, and a cap


@dataclass(frozen=True)
class ForwardPass:
    why_not_packed: str | None = None
    alone: bool = False  # a sequence's log-probs depend on the longest sequence beside it
    eager: bool = False  # only the model's own attention code has all of its terms
    logits: LogitTransform | None = IDENTITY  # None if only the model itself can make them

    @property
    def packed(self) -> bool:
        return self.why_not_packed is None

    def __str__(self) -> str:
        if self.packed:
            return "packed"
        rows = "one sequence at a time" if self.alone else "on padded rows"
        return f"the model's own, {rows} ({self.why_not_packed})"


@functools.cache
@torch.no_grad()
def choose(source: str, dtype: torch.dtype, device: torch.device, length: int | None) -> ForwardPass:
    """Chooses the pass for sequences of up to `length` tokens, or by default the model's whole context."""
    config = loading.config_of(source).get_text_config()
    length = length or getattr(config, "max_position_embeddings", None) or TOKENS
    switch = rope_switch(config, length)
    others = sorted(set(getattr(config, "layer_types", None) or ()) - PACKABLE_LAYERS)
    reason = f"it has layers of {' and '.join(others)}" if others else None
    reason = f"its RoPE changes beyond {switch} tokens" if switch else reason
    with torch.random.fork_rng(devices=[]):
        replica = _replica(source, dtype if reason else torch.float32, device)
    if device.type == "cuda":  # before the replica's pass, which would be the kernels' first
        linear_attention.check(replica, dtype, device)
    tokens = torch.arange(3, 3 + TOKENS, device=device)[None]
    logits = _logit_transform(replica, tokens)
    trial = _Trial(length, device)
    if reason is None:
        reason = trial.problem(replica, tokens) if logits else "its logits are more than a scale and a cap"
    eager = trial.eager or bool(getattr(config, "attn_logit_softcapping", None))
    return ForwardPass(reason, bool(switch), eager, logits)


def rope_switch(config: Any, length: int) -> int | None:
    """Returns the length beyond which RoPE changes all positions' frequencies, if it is below `length`."""
    settings = getattr(config, "rope_parameters", None) or {}
    for rope in [settings, *(value for value in settings.values() if isinstance(value, dict))]:
        if rope.get("rope_type") == "longrope" and (at := rope["original_max_position_embeddings"]) < length:
            return at
    return None


def _replica(source: str, dtype: torch.dtype, device: torch.device) -> Any:
    """Builds the model with random weights. All are views of one tensor, as large as the largest."""
    model = loading.skeleton(source, dtype, attn_implementation="eager", experts_implementation="eager")
    size = max(parameter.numel() for parameter in model.parameters())
    spread = model.get_output_embeddings().in_features ** -0.5
    noise = torch.empty(size, dtype=dtype, device=device)
    noise.normal_(std=spread, generator=torch.Generator(device).manual_seed(0))
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            values = noise[: parameter.numel()].view(parameter.shape).to(parameter.dtype)
            setattr(module, name, nn.Parameter(values + 1 if values.dim() == 1 else values, False))
    return model.to(device)


def _logit_transform(model: Any, tokens: Tensor) -> LogitTransform | None:
    """Finds what the model does after its output layer, by replacing that output with known numbers."""
    head = model.get_output_embeddings()
    given = torch.linspace(-100, 100, TOKENS * head.out_features, device=tokens.device).view(1, TOKENS, -1)
    given[0, 0] = SMALL
    given[0, 1] = LARGE
    seen: list[Tensor] = []

    def replace(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        seen.append(inputs[0])
        return given.clone()

    with head.register_forward_hook(replace):
        logits = model(input_ids=tokens, use_cache=False).logits.float()
    states = loading.backbone(model)(input_ids=tokens, use_cache=False)[0]
    if len(seen) != 1 or logits.shape != given.shape or seen[0].shape != states.shape:
        return None
    if _error(seen[0], states) > torch.finfo(states.dtype).eps ** 0.5:
        return None
    scale = logits[0, 0, 0].item() / SMALL
    top = logits[0, 1, 0].item()
    found = LogitTransform(1.0 if abs(scale - 1) < 1e-6 else scale, top if top < LARGE**0.5 else None)
    return found if torch.allclose(found(given), logits, rtol=1e-4, atol=1e-4) else None


class _Trial:
    """Runs a model with packed attention, and notes each way in which that differs from its own."""

    def __init__(self, length: int, device: torch.device) -> None:
        self.places = torch.arange(length, device=device)
        self.eager = False
        transformers.AttentionInterface.register(TRIAL, _attend)
        transformers.AttentionMaskInterface.register(TRIAL, lambda mask_function, **_: _Mask(mask_function))

    def problem(self, model: Any, tokens: Tensor) -> str | None:
        backbone = loading.backbone(model)
        device = tokens.device
        expected = backbone(input_ids=tokens, use_cache=False)[0][0, HALF:]
        positions = torch.arange(TOKENS, device=device)[None]
        layers = model.config.get_text_config().num_hidden_layers
        try:
            attention.use(model, TRIAL)
            attend = attention.PackedAttention([TOKENS], device, fused=False)
            backbone(input_ids=tokens, position_ids=positions, use_cache=False, attend=attend, trial=self)
            if attend.calls != layers:
                return "not all of its layers use the attention interface of transformers"
            attention.use(model, attention.NAME)
            # The tokens come twice, and then their second half again, with the first half as its prefix.
            lengths = [TOKENS, TOKENS, TOKENS - HALF]
            layout = Layout.of(lengths, [Prefix(), Prefix(), Prefix(1, HALF)]).to(device)
            with model.get_input_embeddings().register_forward_hook(_spoil_others):
                found = backbone(
                    input_ids=tokens[:, layout.positions],
                    position_ids=layout.positions[None],
                    use_cache=False,
                    attend=attention.PackedAttention(lengths, device, fused=False, layout=layout),
                )[0][0, HALF - TOKENS :]
        except NotImplementedError as error:
            return str(error)
        except (TypeError, AttributeError, ValueError, IndexError, KeyError):
            return "its attention does not work through the interface of transformers alone"
        if not found.isfinite().all():
            return "its layers carry state from one sequence to the next"
        return "its states change when sequences are packed" if _error(found, expected) > MAX_ERROR else None

    def check_layer(self, mask: Any, options: dict[str, Any]) -> None:
        """At the job's length, the mask must be causal within the window that the layer declares."""
        self.eager |= bool(options.get("softcap")) or options.get("s_aux") is not None
        if not isinstance(mask, _Mask):
            raise NotImplementedError("it makes attention masks of its own")
        window = options.get("sliding_window") or math.inf
        keys = self.places
        queries = keys[[0, len(keys) // 2, -1], None]
        first = keys.new_zeros(())
        causal = (keys <= queries) & (queries - keys < window)
        if not torch.equal(mask.sees(first, first, queries, keys), causal):
            raise NotImplementedError(f"its attention mask is more than causal within {len(keys)} tokens")


@dataclass(frozen=True)
class _Mask:
    sees: Any  # from a row, a head, a query's place and a key's to whether the query attends to the key


def _attend(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any = None, **options: Any
) -> Any:
    if "trial" in options:
        options["trial"].check_layer(options.get("attention_mask", mask), options)
    return transformers.AttentionInterface()[attention.NAME](layer, query, key, value, **options)


def _spoil_others(_: nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
    """Spoils what the last sequence must not see. NaN spreads to all that depends on it."""
    embeddings = embeddings.clone()
    embeddings[:, :TOKENS] = math.nan
    embeddings[:, TOKENS + HALF : 2 * TOKENS] *= -1  # not NaN, which would pass a causal mask
    return embeddings


def _error(found: Tensor, expected: Tensor) -> float:
    return ((found - expected).float().norm() / expected.float().norm()).item()
