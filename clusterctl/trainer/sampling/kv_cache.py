"""The KV cache with which the `transformers` back end decodes models that support packed sequences."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from clusterctl.trainer.model import attention, cpu, loading, networks


def prefill(
    backbone: Any, prompts: list[list[int]], store: Callable[[nn.Module, Tensor, Tensor, Tensor], None]
) -> Tensor:
    """Runs the model on the prompts, and returns each one's last hidden state as [prompts, hidden].

    Equal prompts are computed once. For each attention layer, `store(layer, keys, values, sources)` is
    called. The keys and values are [packed tokens, heads, head size]. `sources` is [prompts, longest prompt],
    and holds the index of each prompt's tokens among the packed tokens.
    """
    device = backbone.device
    unique = list(dict.fromkeys(map(tuple, prompts)))
    lengths = [len(prompt) for prompt in unique]
    packed = attention.PackedAttention(lengths, device)
    starts = packed.bounds[[unique.index(tuple(prompt)) for prompt in prompts]].long()

    # Positions after a prompt's end repeat its last token. They must be masked.
    lasts = torch.tensor([len(prompt) - 1 for prompt in prompts], device=device)
    sources = starts[:, None] + torch.arange(max(lengths), device=device).minimum(lasts[:, None])

    def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
        store(layer, k, v, sources)
        return packed(layer, q, k, v, *options)

    tokens = torch.tensor([token for prompt in unique for token in prompt], device=device)
    states = networks.hidden_states(backbone, tokens, packed.layout.positions, attend)
    return states[sources[:, -1]]


class KvCache:
    """The attention keys and values of a batch that is being decoded, with one row for each response.

    Each layer has them as [rows, heads, positions, head size], allocated once at their full length.
    """

    def __init__(self, model: Any, prompts: list[list[int]], new_tokens: list[int]) -> None:
        self.backbone = loading.backbone(model)
        self.device = model.device
        self.prompts = prompts
        self.ends = torch.tensor([len(prompt) for prompt in prompts], device=self.device)
        self.used = max(map(len, prompts))
        # A row that has ended may stay in the batch, but must not pass the model's last position.
        self.limits = self.ends + torch.tensor(new_tokens, device=self.device) - 1
        self.places = max(len(prompt) + count for prompt, count in zip(prompts, new_tokens, strict=True))
        self.layers: dict[nn.Module, list[Tensor]] = {}

    def prefill(self) -> Tensor:
        """Fills the cache from the prompts, and returns each row's last hidden state as [rows, hidden]."""

        def store(layer: nn.Module, k: Tensor, v: Tensor, sources: Tensor) -> None:
            self.layers[layer] = []
            for part in (k, v):
                held = part.new_zeros(len(self.prompts), part.shape[1], self.places, part.shape[2])
                held[:, :, : self.used] = part[sources].transpose(1, 2)
                self.layers[layer].append(held)

        return prefill(self.backbone, self.prompts, store)

    def advance(self, tokens: Tensor) -> Tensor:
        """Feeds one new token for each row, as [rows], and returns the hidden states as [rows, hidden]."""
        self.used = min(self.used + 1, self.places)
        rows = torch.arange(len(tokens), device=self.device)
        # A key's age is how many tokens before the current one it lies. `ages` is [rows, 1, 1, positions].
        ages = (self.ends[:, None] - torch.arange(self.used, device=self.device))[:, None, None]
        visible = ages >= 0

        def attend(
            layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            keys, values = self.layers[layer]
            keys[rows, :, self.ends] = k
            values[rows, :, self.ends] = v
            keys = keys[:, :, : self.used]
            values = values[:, :, : self.used]

            # The query heads that share a key head are treated as that many query tokens, so that no key
            # needs to be repeated.
            grouped = q.reshape(len(rows), k.shape[1], -1, q.shape[2])
            mask = visible & (ages < window) if window else visible
            return cpu.attention(grouped, keys, values, mask, scale=scale).flatten(1, 2)

        states = networks.hidden_states(self.backbone, tokens, self.ends, attend)
        self.ends = (self.ends + 1).minimum(self.limits)
        return states

    def keep(self, rows: list[int]) -> None:
        """Shrinks the batch to the given rows, and frees the keys and values of the others."""
        self.ends = self.ends[rows]
        self.limits = self.limits[rows]
        for stores in self.layers.values():
            stores[:] = [store[rows] for store in stores]
