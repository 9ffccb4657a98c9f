"""Computes the log-probs of target tokens from hidden states, in chunks, so that all logits never coexist.

Normally the backward pass must compute each chunk's logits again. If the caller says in advance which loss it
will take (`FusedLoss`), the head takes each chunk's gradient in the forward pass, while it has the logits.
The backward pass checks that the caller did take that loss.

In this module, *slopes* are the gradient of the loss with respect to the head's output.
"""

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from clusterctl.common.runfolder.records import warn
from clusterctl.trainer import fast_paths

CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}  # the most logits in one chunk, by device
FUSED = "the fused log-prob head"
SAME_SLOPES = 1e-5  # the tolerance between predicted and actual slopes, relative to the largest


@dataclass(frozen=True)
class LogitTransform:
    """Turns the output layer's result into a model's logits: a scale, then an optional soft cap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, outputs: Tensor) -> Tensor:
        if self.cap:
            return (outputs * (self.scale / self.cap)).tanh_().mul_(self.cap)
        return outputs if self.scale == 1 else outputs * self.scale


IDENTITY = LogitTransform()


@dataclass(frozen=True)
class FusedLoss:
    """The loss that the caller will compute from the log-probs, announced before the forward pass.

    `of` maps the head's output to that loss, up to a constant factor. It is called while the later tokens'
    outputs are still zeros. So a token's gradient may depend on the tokens up to the next index in `ends`,
    or, if `ends` is None, on no later token. Announcing the wrong loss costs only time.
    """

    of: Callable[[Tensor], Tensor]
    ends: Sequence[int] | None = None

    def slopes(self, output: Tensor) -> Tensor:
        """Returns the gradient of the announced loss with respect to `output`, which is [1 or 2, tokens]."""
        with torch.enable_grad():
            output = output.detach().clone().requires_grad_()
            return torch.autograd.grad(self.of(output).sum(), output)[0]


def distribution(outputs: Tensor, temperature: float, transform: LogitTransform) -> Tensor:
    """Returns fp32 log-probs over the vocabulary, from the output layer's result.

    Both are [rows, vocabulary].
    """
    logits = transform(outputs.float())
    if temperature != 1:
        logits.div_(temperature)
    return logits.log_softmax(-1)


def of_logits(logits: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
    """Returns the log-probs of `targets`, [tokens], from full logits, [tokens, vocabulary].

    The result is [1, tokens], or [2, tokens] with the entropies in row 1. This replaces `LogprobHead` for a
    model that must compute its own logits.
    """
    table = (logits.float() / temperature).log_softmax(-1)
    rows = [table.gather(1, targets[:, None])[:, 0]]
    if entropy:
        rows.append(-(table.exp() * table).sum(1))
    return torch.stack(rows)


class LogprobHead(nn.Module):
    """A replacement for a model's output layer, which returns the log-probs of target tokens and not logits.

    It shares that layer's parameters. It is one module call however many chunks it computes, so that ZeRO-3
    gathers the weight equally often on every rank.
    """

    def __init__(self, output: nn.Linear, transform: LogitTransform = IDENTITY) -> None:
        super().__init__()
        self.weight = output.weight
        self.bias = output.bias
        self.transform = transform

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor,
        temperature: float,
        entropy: bool,
        fused_loss: FusedLoss | None = None,
    ) -> Tensor:
        """Returns the log-probs of `targets`, [tokens], given `hidden`, [tokens, hidden size].

        The result is fp32 and [1, tokens]. With `entropy` it is [2, tokens], and row 1 holds the entropies.
        """
        fused = (
            fused_loss and torch.is_grad_enabled() and _is_sound(hidden.device, hidden.dtype, self.transform)
        )
        rows = max(1, CHUNK_LOGITS[hidden.device.type] // len(self.weight))
        settings = _Settings(temperature, entropy, self.transform, rows, fused_loss if fused else None)
        return _ChunkedLogprobs.apply(hidden, self.weight, self.bias, targets, settings)


class _Settings(NamedTuple):
    """The non-tensor arguments of one chunked computation of log-probs."""

    temperature: float
    entropy: bool
    transform: LogitTransform
    rows: int  # of a chunk, at most
    fused_loss: FusedLoss | None

    def chunks(self, count: int) -> list[tuple[slice, bool]]:
        """Splits `count` tokens into chunks, and returns each one's slice and whether its gradient is early.

        An early gradient is taken in the forward pass. That needs a `FusedLoss`, and a chunk that ends at one
        of its `ends`. The last chunk is never early, since its logits are still there in the backward pass.
        """
        ends: Sequence[int] = ()
        if self.fused_loss:
            ends = self.fused_loss.ends or range(count)

        chunks = []
        end = count
        while end:
            start = max(0, end - self.rows)
            if start:  # move the start up to the next of `ends`, if one lies within the chunk
                index = bisect.bisect_left(ends, start)
                if index < len(ends) and ends[index] < end:
                    start = ends[index]
            is_early = end < count and end in ends
            chunks.append((slice(start, end), is_early))
            end = start
        return chunks[::-1]


class _Chunk:
    """The log-probs over the whole vocabulary for one slice of tokens: `table` is [rows, vocabulary].

    `inputs` are the hidden states, the output layer's weight and bias, and the targets, for all tokens.
    """

    def __init__(self, rows: slice, inputs: Sequence[Any], settings: _Settings) -> None:
        self.rows = rows
        self.settings = settings
        hidden, weight, bias, targets = inputs
        self.targets = targets[rows, None]

        logits = settings.transform(nn.functional.linear(hidden[rows], weight, bias).float())
        if settings.temperature != 1:
            logits.div_(settings.temperature)
        self.capped = logits if settings.transform.cap else None  # needed for the gradient of the soft cap
        self.table = logits.log_softmax(-1)

    def write(self, output: Tensor) -> None:
        """Writes this chunk's target log-probs, and entropies if wanted, into `output`, [1 or 2, tokens]."""
        output[0, self.rows] = self.table.gather(1, self.targets)[:, 0]
        if self.settings.entropy:
            output[1, self.rows] = -self.table.exp().mul_(self.table).sum(1)

    def gradient(self, output: Tensor, slopes: Tensor) -> Tensor:
        """Returns the loss's gradient with respect to the output layer's result, as [rows, vocabulary].

        `slopes` is the loss's gradient with respect to `output`; both are [1 or 2, tokens]. This overwrites
        `table`, so it can be called only once.
        """
        temperature = self.settings.temperature
        transform = self.settings.transform
        slopes = slopes[:, self.rows, None] * (transform.scale / temperature)

        # The gradient in the logits is onehot - p for a log-prob, and -p (log p + H) for the entropy H.
        factor = -slopes[0]
        if self.settings.entropy:
            factor = (self.table + output[1, self.rows, None]).mul_(-slopes[1]).add_(factor)
        gradient = self.table.exp_().mul_(factor).scatter_add_(1, self.targets, slopes[0])
        if transform.cap and self.capped is not None:  # the slope of tanh is 1 - tanh squared
            gradient.mul_(self.capped.mul_(temperature / transform.cap).square_().neg_().add_(1))
        return gradient


class _Sums:
    """Sums, over chunks, the gradients of the hidden states and of the output layer's weight and bias."""

    def __init__(self, needed: Sequence[bool]) -> None:
        self.needs_weight = needed[1]
        self.needs_bias = needed[2]
        # Each is None until the first chunk is added, and stays None if it is not needed.
        self.hidden: Any = None
        self.weight: Any = None
        self.bias: Any = None

    def add(self, inputs: Sequence[Any], rows: slice, gradient: Tensor) -> None:
        """Backpropagates one chunk's `gradient`, [rows, vocabulary], through the output layer."""
        hidden, weight, bias, _ = inputs
        gradient = gradient.to(weight.dtype)

        is_first = self.hidden is None
        if is_first:
            self.hidden = torch.zeros_like(hidden)
            if self.needs_weight:
                self.weight = gradient.T @ hidden[rows]
            if self.needs_bias:
                self.bias = torch.zeros_like(bias)
        elif self.needs_weight:
            self.weight.addmm_(gradient.T, hidden[rows])

        self.hidden[rows] = gradient @ weight
        if self.needs_bias:
            self.bias += gradient.sum(0)

    def scale(self, factor: float) -> None:
        """Multiplies the gradients accumulated so far by `factor`."""
        for part in (self.hidden, self.weight, self.bias):
            if part is not None:
                part.mul_(factor)


class _ChunkedLogprobs(torch.autograd.Function):
    """The autograd function that computes target log-probs one chunk of tokens at a time.

    The backward pass recomputes a chunk's logits only if the forward pass has neither taken that chunk's
    gradient nor kept its logits.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, settings: _Settings
    ) -> Tensor:
        inputs = hidden, weight, bias, targets
        output_rows = 2 if settings.entropy else 1
        output = hidden.new_zeros(output_rows, len(hidden), dtype=torch.float32)
        ctx.settings = settings
        ctx.sums = _Sums(ctx.needs_input_grad)
        ctx.guesses = {}  # the predicted slopes of each early chunk, by its first row

        for rows, early in settings.chunks(len(hidden)):
            ctx.kept = None  # freed before the next is made
            ctx.kept = _Chunk(rows, inputs, settings)
            ctx.kept.write(output)
            if early and settings.fused_loss:
                slopes = settings.fused_loss.slopes(output)
                ctx.sums.add(inputs, rows, ctx.kept.gradient(output, slopes))
                ctx.guesses[rows.start] = slopes[:, rows]
        ctx.save_for_backward(*inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output = ctx.saved_tensors
        sums = ctx.sums
        guesses = ctx.guesses
        # Drop the context's references, since autograd copies a gradient that something else still holds.
        ctx.sums = _Sums(ctx.needs_input_grad)
        ctx.guesses = {}

        remaining = [rows for rows, _ in ctx.settings.chunks(len(slopes[0]))]
        if guesses:
            found = torch.cat([slopes[:, rows] for rows in remaining if rows.start in guesses], 1)
            factor = _factor(found, torch.cat(list(guesses.values()), 1))
            if factor is None:  # the caller took another loss, so the early gradients are useless
                sums = _Sums(ctx.needs_input_grad)
            else:
                sums.scale(factor)
                remaining = [rows for rows in remaining if rows.start not in guesses]

        for rows in reversed(remaining):
            chunk = ctx.kept  # the last chunk is still there from the forward pass
            ctx.kept = None
            if chunk is None:
                chunk = _Chunk(rows, inputs, ctx.settings)
            sums.add(inputs, rows, chunk.gradient(output, slopes))
        return sums.hidden, sums.weight, sums.bias, None, None


def _factor(slopes: Tensor, guessed: Tensor) -> float | None:
    """Returns the number c for which the actual gradient `slopes` equals c * `guessed`, or else None.

    It copies both tensors to the CPU, so it waits for the GPU.
    """
    slopes, guessed = torch.stack([slopes, guessed]).cpu().double()
    factor = 0.0
    if guessed.any():
        factor = ((slopes * guessed).sum() / guessed.square().sum()).item()  # by least squares

    if (slopes - factor * guessed).abs().max() <= SAME_SLOPES * slopes.abs().max():
        return factor
    if slopes.isfinite().all():
        _report_other_loss()
    return None


@functools.cache
def _report_other_loss() -> None:
    """Warns, once in each process, that the gradients taken early did not fit the actual loss."""
    warn(f"a token's loss depends on later tokens, so {FUSED} must compute its logits twice, which is slower")


@functools.cache
def _is_sound(device: torch.device, dtype: torch.dtype, transform: LogitTransform) -> bool:
    """Checks once that the fused log-prob head gives the outputs and gradients of plain autograd.

    The test has three chunks. Ranks need not agree on the result, since it changes no collective.
    """
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    shapes = (40, 64), (256, 64), (256,)
    leaves = [(random(shape) / 2).to(device, dtype).requires_grad_() for shape in shapes]
    targets = torch.arange(40, device=device)
    weights = random(2, 40).to(device)
    fused_loss = FusedLoss(lambda output: output.square() * weights)

    def results(output: Tensor) -> list[Tensor]:
        return [output, *torch.autograd.grad(fused_loss.of(output).mean(), leaves)]

    def fused() -> list[Tensor]:
        settings = _Settings(
            temperature=0.7, entropy=True, transform=transform, rows=16, fused_loss=fused_loss
        )
        return results(_ChunkedLogprobs.apply(*leaves, targets, settings))

    def plain() -> list[Tensor]:
        logits = nn.functional.linear(*leaves).float() * transform.scale
        if transform.cap:
            logits = (logits / transform.cap).tanh() * transform.cap
        return results(of_logits(logits, targets, 0.7, True))

    return fast_paths.verify(FUSED, fused, plain, fast_paths.ROUNDING[dtype])
