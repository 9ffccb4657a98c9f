"""From hidden states to the log-probs of chosen tokens, without ever holding all the logits."""

from typing import Any

import torch
from torch import Tensor, nn

CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}


def distribution(hidden: Tensor, weight: Tensor, bias: Tensor | None, temperature: float) -> Tensor:
    """Log-probs of the whole vocabulary, in fp32."""
    logits = nn.functional.linear(hidden, weight, bias).float()
    return (logits if temperature == 1 else logits.div_(temperature)).log_softmax(-1)


class Head(nn.Module):
    """Stands in for a model's output layer, whose parameters it shares.

    It is one module call however many chunks there are, so that ZeRO-3 gathers as often on every rank.
    """

    def __init__(self, output: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = output.weight, output.bias

    def forward(self, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
        """Row 0 holds the log-prob of each target. Row 1, if asked for, holds the entropy there."""
        return _Chunked.apply(hidden, self.weight, self.bias, targets, temperature, entropy)


class _Chunked(torch.autograd.Function):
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
    ) -> Tensor:
        size = max(1, CHUNK_LOGITS[hidden.device.type] // len(weight))
        ctx.chunks = [slice(max(0, end - size), end) for end in range(len(hidden), 0, -size)][::-1]
        output = hidden.new_empty(1 + entropy, len(hidden), dtype=torch.float32)
        for rows in ctx.chunks:
            ctx.kept = None  # freed before the next is made
            ctx.kept = distribution(hidden[rows], weight, bias, temperature)
            output[0, rows] = ctx.kept.gather(1, targets[rows, None])[:, 0]
            if entropy:
                output[1, rows] = -ctx.kept.exp().mul_(ctx.kept).sum(1)
        ctx.save_for_backward(hidden, weight, bias, targets, output)
        ctx.temperature = temperature
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, output = ctx.saved_tensors
        grad = grad / ctx.temperature
        grad_hidden, grad_weight = torch.empty_like(hidden), None
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for rows in reversed(ctx.chunks):
            table, ctx.kept = ctx.kept, None
            if table is None:
                table = distribution(hidden[rows], weight, bias, ctx.temperature)
            # By the logits: a log-prob has the gradient onehot - p, and the entropy H has -p (log p + H).
            factor = grad[0, rows, None]
            if len(output) == 2:
                factor = (table + output[1, rows, None]).mul_(grad[1, rows, None]).add_(factor)
            table = table.exp_().mul_(-factor).scatter_add_(1, targets[rows, None], grad[0, rows, None])
            table = table.to(weight.dtype)
            grad_hidden[rows] = table @ weight
            if grad_weight is not None:
                grad_weight.addmm_(table.T, hidden[rows])
            elif ctx.needs_input_grad[1]:
                grad_weight = table.T @ hidden[rows]
            if grad_bias is not None:
                grad_bias += table.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None, None
