"""The KV cache with which the `transformers` back end decodes a model that can be packed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from clusterctl.trainer.model import attention, cpu, loading, networks


def prefill(
    backbone: Any, prompts: list[list[int]], store: Callable[[nn.Module, Tensor, Tensor, Tensor], None]
) -> Tensor:
    """Returns the hidden state after each prompt. Equal prompts are computed once.

    `store` gets each layer, its keys and values, and each prompt's places in these as [prompts, longest].
    """
    device = backbone.device
    unique = list(dict.fromkeys(map(tuple, prompts)))
    lengths = [len(prompt) for prompt in unique]
    packed = attention.PackedAttention(lengths, device)
    starts = packed.bounds[[unique.index(tuple(prompt)) for prompt in prompts]].long()
    # Places after a prompt's end repeat its last token. They must be masked.
    lasts = torch.tensor([len(prompt) - 1 for prompt in prompts], device=device)
    sources = starts[:, None] + torch.arange(max(lengths), device=device).minimum(lasts[:, None])

    def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
        store(layer, k, v, sources)
        return packed(layer, q, k, v, *options)

    tokens = torch.tensor([token for prompt in unique for token in prompt], device=device)
    return networks.hidden_states(backbone, tokens, packed.layout.positions, attend)[sources[:, -1]]


class KvCache:
    """Holds keys and values as [rows, heads, places, head size], allocated once."""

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
        def store(layer: nn.Module, k: Tensor, v: Tensor, sources: Tensor) -> None:
            self.layers[layer] = []
            for part in (k, v):
                held = part.new_zeros(len(self.prompts), part.shape[1], self.places, part.shape[2])
                held[:, :, : self.used] = part[sources].transpose(1, 2)
                self.layers[layer].append(held)

        return prefill(self.backbone, self.prompts, store)

    def advance(self, tokens: Tensor) -> Tensor:
        """Returns the hidden state after one more token in each row."""
        self.used = min(self.used + 1, self.places)
        rows = torch.arange(len(tokens), device=self.device)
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
            # The query heads that share a key head stand in for as many tokens, so no key is copied.
            grouped = q.reshape(len(rows), k.shape[1], -1, q.shape[2])
            mask = visible & (ages < window) if window else visible
            return cpu.attention(grouped, keys, values, mask, scale=scale).flatten(1, 2)

        states = networks.hidden_states(self.backbone, tokens, self.ends, attend)
        self.ends = (self.ends + 1).minimum(self.limits)
        return states

    def keep(self, rows: list[int]) -> None:
        self.ends, self.limits = self.ends[rows], self.limits[rows]
        for stores in self.layers.values():
            stores[:] = [store[rows] for store in stores]
