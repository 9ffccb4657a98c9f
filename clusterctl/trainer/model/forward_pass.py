"""Decides whether a model can run on packed sequences, or needs its own forward pass on padded rows.

Packing is used only where it gives the same results. There is no list of known models. What the config does
not say is tested on a replica of the architecture with random weights. That needs no checkpoint, and it finds
a soft cap, or a leak between sequences, that the real weights would hide.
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

TRIAL = "clusterctl_trial"  # the name under which the test's attention and mask functions are registered
PACKABLE_LAYERS = {"full_attention", "sliding_attention"}
TOKENS = 6  # of each sequence of a trial
HALF = TOKENS // 2
MAX_ERROR = 1e-3  # of hidden states in fp32, relative to their size
SMALL = 2.0**-12  # an output so small that only a scale changes it
LARGE = 2.0**40  # an output so large that it reveals a soft cap


@dataclass(frozen=True)
class ForwardPass:
    """How a model's forward pass is run: on packed sequences, on padded rows, or one sequence at a time."""

    why_not_packed: str | None = None  # for the log; None if the model can be packed
    alone: bool = False  # run each sequence alone, since its log-probs depend on the longest in its batch
    eager: bool = False  # use the model's own attention code, since no kernel has all of its terms
    logits: LogitTransform | None = IDENTITY  # what follows the output layer; None if we cannot reproduce it

    @property
    def packed(self) -> bool:
        """True if the model runs on packed sequences, which lie end to end without padding."""
        return self.why_not_packed is None

    def __str__(self) -> str:
        if self.packed:
            return "packed"
        rows = "one sequence at a time" if self.alone else "on padded rows"
        return f"the model's own, {rows} ({self.why_not_packed})"


@functools.cache
@torch.no_grad()
def choose(source: str, dtype: torch.dtype, device: torch.device, length: int | None) -> ForwardPass:
    """Tests the model at `source` on a random replica, and returns how its forward pass must be run.

    The choice holds for sequences of up to `length` tokens, or with None for the model's whole context.
    """
    config = loading.config_of(source).get_text_config()
    length = length or getattr(config, "max_position_embeddings", None) or TOKENS

    switch = rope_switch(config, length)
    layer_types = getattr(config, "layer_types", None) or ()
    unpackable = sorted(set(layer_types) - PACKABLE_LAYERS)
    reason = None
    if switch:
        reason = f"its RoPE changes beyond {switch} tokens"
    elif unpackable:
        reason = f"it has layers of {' and '.join(unpackable)}"

    with torch.random.fork_rng(devices=[]):
        replica = _replica(source, dtype if reason else torch.float32, device)
    if device.type == "cuda":  # before the replica's pass, which would be the kernels' first
        linear_attention.check(replica, dtype, device)

    tokens = torch.arange(3, 3 + TOKENS, device=device)[None]
    logits = _logit_transform(replica, tokens)
    trial = _Trial(length, device)
    if reason is None and logits is None:
        reason = "it transforms its logits by more than a scale and a soft cap"
    elif reason is None:
        reason = trial.problem(replica, tokens)

    eager = trial.eager or bool(getattr(config, "attn_logit_softcapping", None))
    return ForwardPass(reason, bool(switch), eager, logits)


def rope_switch(config: Any, length: int) -> int | None:
    """Returns the sequence length beyond which the model's RoPE (LongRoPE) switches to other frequencies.

    The switch affects all positions. Returns None if there is no switch below `length`.
    """
    settings = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in settings.values() if isinstance(value, dict)]
    for rope in [settings, *by_layer_type]:
        if rope.get("rope_type") == "longrope":
            switch = rope["original_max_position_embeddings"]
            if switch < length:
                return switch
    return None


def _replica(source: str, dtype: torch.dtype, device: torch.device) -> Any:
    """Builds the model with random weights, in little memory.

    All weights are views of one random tensor, which has the size of the largest of them.
    """
    model = loading.skeleton(source, dtype, attn_implementation="eager", experts_implementation="eager")
    size = max(parameter.numel() for parameter in model.parameters())
    spread = model.get_output_embeddings().in_features ** -0.5
    noise = torch.empty(size, dtype=dtype, device=device)
    noise.normal_(std=spread, generator=torch.Generator(device).manual_seed(0))

    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            values = noise[: parameter.numel()].view(parameter.shape).to(parameter.dtype)
            if values.dim() == 1:  # such as a norm's weight, which should be near 1
                values = values + 1
            setattr(module, name, nn.Parameter(values, requires_grad=False))
    return model.to(device)


def _logit_transform(model: Any, tokens: Tensor) -> LogitTransform | None:
    """Measures the scale and soft cap that a model applies to its output layer's result.

    It replaces that result with known numbers, and looks at the logits. Returns None if the model does
    anything else between its last hidden states and its logits.
    """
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
    if abs(scale - 1) < 1e-6:
        scale = 1.0
    top = logits[0, 1, 0].item()
    cap = top if top < LARGE**0.5 else None
    found = LogitTransform(scale, cap)
    return found if torch.allclose(found(given), logits, rtol=1e-4, atol=1e-4) else None


class _Trial:
    """A test of whether a model gives the same hidden states with packed attention as with its own."""

    def __init__(self, length: int, device: torch.device) -> None:
        self.places = torch.arange(length, device=device)
        self.eager = False
        transformers.AttentionInterface.register(TRIAL, _attend)
        transformers.AttentionMaskInterface.register(TRIAL, lambda mask_function, **_: _Mask(mask_function))

    def problem(self, model: Any, tokens: Tensor) -> str | None:
        """Returns why the model cannot run on packed sequences, or None if it can.

        `tokens` is [1, TOKENS].
        """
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
            found = _states_when_packed(model, tokens)
        except NotImplementedError as error:
            return str(error)
        except (TypeError, AttributeError, ValueError, IndexError, KeyError):
            return "its attention does not work through the interface of transformers alone"

        if not found.isfinite().all():
            return "its layers carry state from one sequence to the next"
        if _error(found, expected) > MAX_ERROR:
            return "its states change when sequences are packed"
        return None

    def check_layer(self, mask: Any, options: dict[str, Any]) -> None:
        """Raises NotImplementedError unless an attention layer's mask is causal within its declared window.

        The mask is checked at the job's full length. This also notes whether the layer needs eager attention.
        """
        self.eager |= bool(options.get("softcap")) or options.get("s_aux") is not None
        if not isinstance(mask, _Mask):
            raise NotImplementedError("it makes attention masks of its own")

        window = options.get("sliding_window") or math.inf
        keys = self.places
        queries = keys[[0, len(keys) // 2, -1], None]
        first = keys.new_zeros(())
        causal = (keys <= queries) & (queries - keys < window)
        if not torch.equal(mask.sees(first, first, queries, keys), causal):
            raise NotImplementedError(
                f"its attention mask is not plainly causal at a length of {len(keys)} tokens"
            )


@dataclass(frozen=True)
class _Mask:
    """Stands in for an attention mask in the packing test, and holds the function that defines the mask."""

    sees: Any  # (row, head, query position, key position) -> whether the query attends to the key


def _attend(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any = None, **options: Any
) -> Any:
    """The attention function of the packing test: checks the layer's mask, then runs packed attention."""
    if "trial" in options:
        options["trial"].check_layer(options.get("attention_mask", mask), options)
    return transformers.AttentionInterface()[attention.NAME](layer, query, key, value, **options)


def _states_when_packed(model: Any, tokens: Tensor) -> Tensor:
    """Returns the hidden states of the second half of `tokens`, computed in a pack with other sequences.

    The pack holds the tokens twice, and then their second half again, with the first half as its shared
    prefix. `tokens` is [1, TOKENS], and the result is [TOKENS - HALF, hidden size].
    """
    attention.use(model, attention.NAME)
    device = tokens.device
    lengths = [TOKENS, TOKENS, TOKENS - HALF]
    layout = Layout.of(lengths, [Prefix(), Prefix(), Prefix(1, HALF)]).to(device)
    with model.get_input_embeddings().register_forward_hook(_corrupt_other_sequences):
        output = loading.backbone(model)(
            input_ids=tokens[:, layout.positions],
            position_ids=layout.positions[None],
            use_cache=False,
            attend=attention.PackedAttention(lengths, device, fused=False, layout=layout),
        )
    return output[0][0, HALF - TOKENS :]


def _corrupt_other_sequences(_: nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
    """A forward hook that corrupts the embeddings which the test pack's last sequence must not attend to.

    If that sequence does depend on them, its states become NaN or change.
    """
    embeddings = embeddings.clone()
    embeddings[:, :TOKENS] = math.nan
    embeddings[:, TOKENS + HALF : 2 * TOKENS] *= -1  # not NaN, which would pass a causal mask
    return embeddings


def _error(found: Tensor, expected: Tensor) -> float:
    """Returns the norm of the difference between two tensors, relative to the norm of `expected`."""
    return ((found - expected).float().norm() / expected.float().norm()).item()
