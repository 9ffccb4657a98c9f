"""From hidden states to the log-probs of chosen tokens, without ever holding all the logits.

Told which loss will follow, the head takes each chunk's gradient while it has the logits, and so computes
them once. The backward pass checks that this loss did follow.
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

CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}
FUSED = "the fused log-prob head"
SAME_SLOPES = 1e-5  # relative to the largest


@dataclass(frozen=True)
class LogitTransform:
    """What a model does after its output layer: a scale, and then a soft cap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, outputs: Tensor) -> Tensor:
        if self.cap:
            return (outputs * (self.scale / self.cap)).tanh_().mul_(self.cap)
        return outputs if self.scale == 1 else outputs * self.scale


IDENTITY = LogitTransform()


@dataclass(frozen=True)
class LossAhead:
    """The loss that the caller will take of the head's output, up to a constant factor.

    `of` is called with outputs whose later tokens are still zeros. So a token's gradient may depend on the
    tokens up to the next of `ends`, or with None on no later one. A wrong guess costs only time.
    """

    of: Callable[[Tensor], Tensor]
    ends: Sequence[int] | None = None

    def slopes(self, output: Tensor) -> Tensor:
        with torch.enable_grad():
            output = output.detach().clone().requires_grad_()
            return torch.autograd.grad(self.of(output).sum(), output)[0]


def distribution(outputs: Tensor, temperature: float, transform: LogitTransform) -> Tensor:
    """Returns the log-probs of the whole vocabulary in fp32, from the output layer's result."""
    logits = transform(outputs.float())
    return (logits if temperature == 1 else logits.div_(temperature)).log_softmax(-1)


def of_logits(logits: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
    """Returns what `LogprobHead` gives, for a model that must compute its own logits."""
    table = (logits.float() / temperature).log_softmax(-1)
    rows = [table.gather(1, targets[:, None])[:, 0]]
    if entropy:
        rows.append(-(table.exp() * table).sum(1))
    return torch.stack(rows)


class LogprobHead(nn.Module):
    """Stands in for a model's output layer, whose parameters it shares.

    It is one module call however many chunks there are, so that ZeRO-3 gathers as often on every rank.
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
        ahead: LossAhead | None = None,
    ) -> Tensor:
        """Row 0 holds the log-prob of each target. Row 1, if asked for, holds the entropy there."""
        fused = ahead and torch.is_grad_enabled() and _is_sound(hidden.device, hidden.dtype, self.transform)
        rows = max(1, CHUNK_LOGITS[hidden.device.type] // len(self.weight))
        settings = _Settings(temperature, entropy, self.transform, rows, ahead if fused else None)
        return _ChunkedLogprobs.apply(hidden, self.weight, self.bias, targets, settings)


class _Settings(NamedTuple):
    temperature: float
    entropy: bool
    transform: LogitTransform
    rows: int  # of a chunk, at most
    ahead: LossAhead | None

    def chunks(self, count: int) -> list[tuple[slice, bool]]:
        """Returns each chunk's rows, and whether its gradient is taken in the forward pass.

        That of the last is not, since it is still at hand in the backward pass.
        """
        ends = (self.ahead.ends or range(count)) if self.ahead else ()
        chunks = []
        end = count
        while end:
            start = max(0, end - self.rows)
            if start and (at := bisect.bisect_left(ends, start)) < len(ends) and ends[at] < end:
                start = ends[at]
            chunks.append((slice(start, end), end < count and end in ends))
            end = start
        return chunks[::-1]


class _Chunk:
    """The log-probs of the whole vocabulary, for some rows."""

    def __init__(self, rows: slice, inputs: Sequence[Any], settings: _Settings) -> None:
        self.rows = rows
        self.inputs = inputs
        self.settings = settings
        hidden, weight, bias, _ = inputs
        logits = settings.transform(nn.functional.linear(hidden[rows], weight, bias).float())
        self.capped = logits if settings.transform.cap else None  # divided by the temperature
        self.table = (logits if settings.temperature == 1 else logits.div_(settings.temperature)).log_softmax(
            -1
        )

    def write(self, output: Tensor) -> None:
        output[0, self.rows] = self.table.gather(1, self.inputs[3][self.rows, None])[:, 0]
        if self.settings.entropy:
            output[1, self.rows] = -self.table.exp().mul_(self.table).sum(1)

    def gradient(self, output: Tensor, slopes: Tensor) -> Tensor:
        """Returns the gradient in the output layer's result, from that in `output`. It uses up the table."""
        temperature = self.settings.temperature
        transform = self.settings.transform
        slopes = slopes[:, self.rows, None] * (transform.scale / temperature)
        # The gradient in the logits is onehot - p for a log-prob, and -p (log p + H) for the entropy H.
        factor = -slopes[0]
        if self.settings.entropy:
            factor = (self.table + output[1, self.rows, None]).mul_(-slopes[1]).add_(factor)
        gradient = self.table.exp_().mul_(factor).scatter_add_(1, self.inputs[3][self.rows, None], slopes[0])
        if transform.cap and self.capped is not None:  # the slope of tanh is 1 - tanh squared
            gradient.mul_(self.capped.mul_(temperature / transform.cap).square_().neg_().add_(1))
        return gradient


class _Sums:
    """The gradients of the hidden states, the weight and the bias, over the chunks so far."""

    def __init__(self, needed: Sequence[bool]) -> None:
        self.needed = needed
        self.parts: list[Any] = [None, None, None]

    def add(self, inputs: Sequence[Any], rows: slice, gradient: Tensor) -> None:
        hidden, weight, bias, _ = inputs
        gradient = gradient.to(weight.dtype)
        parts = self.parts
        if parts[0] is None:
            parts[0] = torch.zeros_like(hidden)
            parts[1] = gradient.T @ hidden[rows] if self.needed[1] else None
            parts[2] = torch.zeros_like(bias) if self.needed[2] else None
        elif self.needed[1]:
            parts[1].addmm_(gradient.T, hidden[rows])
        parts[0][rows] = gradient @ weight
        if self.needed[2]:
            parts[2] += gradient.sum(0)

    def scale(self, factor: float) -> None:
        for part in self.parts:
            if part is not None:
                part.mul_(factor)


class _ChunkedLogprobs(torch.autograd.Function):
    """The backward pass computes again only those chunks that are neither done nor still at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, settings: _Settings
    ) -> Tensor:
        inputs = hidden, weight, bias, targets
        output = hidden.new_zeros(1 + settings.entropy, len(hidden), dtype=torch.float32)
        ctx.settings, ctx.sums, ctx.guesses = settings, _Sums(ctx.needs_input_grad), {}
        for rows, early in settings.chunks(len(hidden)):
            ctx.kept = None  # freed before the next is made
            ctx.kept = _Chunk(rows, inputs, settings)
            ctx.kept.write(output)
            if early and settings.ahead:
                slopes = settings.ahead.slopes(output)
                ctx.sums.add(inputs, rows, ctx.kept.gradient(output, slopes))
                ctx.guesses[rows.start] = slopes[:, rows]
        ctx.save_for_backward(*inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output = ctx.saved_tensors
        sums = ctx.sums
        guesses = ctx.guesses
        ctx.sums, ctx.guesses = _Sums(ctx.needs_input_grad), {}  # autograd copies what others still hold
        left = [rows for rows, _ in ctx.settings.chunks(len(slopes[0]))]
        if guesses:
            found = torch.cat([slopes[:, rows] for rows in left if rows.start in guesses], 1)
            factor = _factor(found, torch.cat([*guesses.values()], 1))
            if factor is None:
                sums = _Sums(ctx.needs_input_grad)
            else:
                sums.scale(factor)
                left = [rows for rows in left if rows.start not in guesses]
        for rows in reversed(left):
            chunk = ctx.kept
            ctx.kept = None
            chunk = chunk or _Chunk(rows, inputs, ctx.settings)
            sums.add(inputs, rows, chunk.gradient(output, slopes))
        return *sums.parts, None, None


def _factor(slopes: Tensor, guessed: Tensor) -> float | None:
    """Returns the number by which the slopes are a multiple of those guessed, if they are. The host waits."""
    slopes, guessed = torch.stack([slopes, guessed]).cpu().double()
    factor = ((slopes * guessed).sum() / guessed.square().sum()).item() if guessed.any() else 0.0
    if (slopes - factor * guessed).abs().max() <= SAME_SLOPES * slopes.abs().max():
        return factor
    if slopes.isfinite().all():
        _report_other_loss()
    return None


@functools.cache
def _report_other_loss() -> None:
    warn(f"a token's loss depends on later tokens, so {FUSED} computes such logits again, which is slower")


@functools.cache
def _is_sound(device: torch.device, dtype: torch.dtype, transform: LogitTransform) -> bool:
    """Holds three chunks against autograd through whole logits. The verdict changes no collective."""
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    shapes = (40, 64), (256, 64), (256,)
    leaves = [(random(shape) / 2).to(device, dtype).requires_grad_() for shape in shapes]
    targets, weights = torch.arange(40, device=device), random(2, 40).to(device)
    ahead = LossAhead(lambda output: output.square() * weights)

    def results(output: Tensor) -> list[Tensor]:
        return [output, *torch.autograd.grad(ahead.of(output).mean(), leaves)]

    def fused() -> list[Tensor]:
        return results(_ChunkedLogprobs.apply(*leaves, targets, _Settings(0.7, True, transform, 16, ahead)))

    def plain() -> list[Tensor]:
        logits = nn.functional.linear(*leaves).float() * transform.scale
        logits = (logits / transform.cap).tanh() * transform.cap if transform.cap else logits
        return results(of_logits(logits, targets, 0.7, True))

    return fast_paths.verify(FUSED, fused, plain, fast_paths.ROUNDING[dtype])
