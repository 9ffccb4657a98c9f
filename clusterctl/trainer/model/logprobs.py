"""From hidden states to the log-probs of chosen tokens, without ever holding all the logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}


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


def distribution(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    temperature: float,
    transform: LogitTransform = IDENTITY,
) -> Tensor:
    """Returns the log-probs of the whole vocabulary, in fp32."""
    logits = transform(nn.functional.linear(hidden, weight, bias).float())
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
        self.weight, self.bias, self.transform = output.weight, output.bias, transform

    def forward(self, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
        """Row 0 holds the log-prob of each target. Row 1, if asked for, holds the entropy there."""
        return _ChunkedLogprobs.apply(
            hidden, self.weight, self.bias, targets, temperature, entropy, self.transform
        )


class _ChunkedLogprobs(torch.autograd.Function):
    """The backward pass computes each chunk of logits again, but for the last, which is still at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        entropy: bool,
        transform: LogitTransform,
    ) -> Tensor:
        size = max(1, CHUNK_LOGITS[hidden.device.type] // len(weight))
        ctx.chunks = [slice(max(0, end - size), end) for end in range(len(hidden), 0, -size)][::-1]
        output = hidden.new_empty(1 + entropy, len(hidden), dtype=torch.float32)
        for rows in ctx.chunks:
            ctx.kept = None  # freed before the next is made
            ctx.kept = distribution(hidden[rows], weight, bias, temperature, transform)
            output[0, rows] = ctx.kept.gather(1, targets[rows, None])[:, 0]
            if entropy:
                output[1, rows] = -ctx.kept.exp().mul_(ctx.kept).sum(1)
        ctx.save_for_backward(hidden, weight, bias, targets, output)
        ctx.temperature, ctx.transform = temperature, transform
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, output = ctx.saved_tensors
        grad = grad * (ctx.transform.scale / ctx.temperature)
        grad_hidden, grad_weight = torch.empty_like(hidden), None
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for rows in reversed(ctx.chunks):
            table, ctx.kept = ctx.kept, None
            if table is None:
                table = distribution(hidden[rows], weight, bias, ctx.temperature, ctx.transform)
            # The gradient in the logits is onehot - p for a log-prob, and -p (log p + H) for the entropy H.
            factor = grad[0, rows, None]
            if len(output) == 2:
                factor = (table + output[1, rows, None]).mul_(grad[1, rows, None]).add_(factor)
            table = table.exp_().mul_(-factor).scatter_add_(1, targets[rows, None], grad[0, rows, None])
            if cap := ctx.transform.cap:  # the slope of tanh is 1 - tanh squared
                capped = ctx.transform(nn.functional.linear(hidden[rows], weight, bias).float())
                table.mul_(capped.div_(cap).square_().neg_().add_(1))
            table = table.to(weight.dtype)
            grad_hidden[rows] = table @ weight
            if grad_weight is not None:
                grad_weight.addmm_(table.T, hidden[rows])
            elif ctx.needs_input_grad[1]:
                grad_weight = table.T @ hidden[rows]
            if grad_bias is not None:
                grad_bias += table.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None, None, None
