"""The KV cache on a CPU in fp32, where a round takes as long as reading its keys and its weights does.

A prompt's keys are held and read once for all its samples.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from clusterctl.trainer.model import loading, networks
from clusterctl.trainer.sampling.kv_cache import prefill

GROWTH = 32  # places that are added at once, so that oneDNN seldom meets a new shape


class SharedPromptCache:
    """Has the methods of `KvCache`. A line is a prompt, with slots for some of the rows that continue it.

    Each layer has the keys and values of the prompts as [heads, lines, places, head size], and those of the
    new tokens as [heads, rows, places, head size].
    """

    def __init__(self, model: Any, prompts: list[list[int]], new_tokens: list[int]) -> None:
        self.backbone = loading.backbone(model)
        self.prompts = prompts
        self.starts = torch.tensor([len(prompt) for prompt in prompts])
        # A row that has ended may stay in the batch, but must not pass the model's last position.
        self.limits = self.starts + torch.tensor(new_tokens) - 1
        self.longest = int(self.starts.max())
        self.step = 0
        self.places = 0
        self.shared: dict[nn.Module, list[Tensor]] = {}
        self.own: dict[nn.Module, list[Tensor]] = {}
        alike = defaultdict(list)
        for row, prompt in enumerate(prompts):
            alike[tuple(prompt)].append(row)
        width = math.ceil(len(prompts) / len(alike))
        self._arrange([rows[at : at + width] for rows in alike.values() for at in range(0, len(rows), width)])

    def _arrange(self, lines: list[list[int]]) -> None:
        """A spare slot repeats a row. Where each row lies in the slot of its number, nothing is gathered."""
        self.lines, width = lines, max(map(len, lines))
        rows = [row for line in lines for row in line + line[:1] * (width - len(line))]
        self.rows, self.slots = torch.tensor(rows), torch.tensor([*map(rows.index, range(len(self.starts)))])
        self.in_order = rows == list(range(len(self.starts)))

    def prefill(self) -> Tensor:
        firsts = [line[0] for line in self.lines]

        def store(layer: nn.Module, k: Tensor, v: Tensor, sources: Tensor) -> None:
            self.shared[layer] = [part.transpose(0, 1)[:, sources[firsts]].contiguous() for part in (k, v)]
            self.own[layer] = [x.new_zeros(x.shape[1], len(self.prompts), 0, x.shape[2]) for x in (k, v)]

        return prefill(self.backbone, self.prompts, store)

    def advance(self, tokens: Tensor) -> Tensor:
        if self.step == self.places:
            self.places += GROWTH
            for stores in self.own.values():
                stores[:] = [pad(store, (0, 0, 0, GROWTH)) for store in stores]
        masks: dict[int | None, Tensor] = {}

        def attend(
            layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            if window not in masks:
                masks[window] = self._mask(window)
            shared_keys, shared_values = self.shared[layer]
            keys, values = self.own[layer]
            keys[:, :, self.step], values[:, :, self.step] = k.transpose(0, 1), v.transpose(0, 1)
            q = q.reshape(len(q), len(keys), -1, q.shape[2]).transpose(0, 1).contiguous()
            scores = torch.cat([self._by_line(q, shared_keys.mT), q @ keys.mT], 3)
            scores = torch.add(masks[window], scores, alpha=q.shape[3] ** -0.5 if scale is None else scale)
            on_prompt, on_own = scores.softmax(3).split_with_sizes([self.longest, self.places], 3)
            output = (on_own @ values).add_(self._by_line(on_prompt, shared_values))
            return output.transpose(0, 1).flatten(1, 2)

        positions = (self.starts + self.step).minimum(self.limits)
        states = networks.hidden_states(self.backbone, tokens, positions, attend)
        self.step += 1
        return states

    def _by_line(self, rows: Tensor, lines: Tensor) -> Tensor:
        """Multiplies each of [heads, rows] matrices by that of its line."""
        slots = rows if self.in_order else rows.index_select(1, self.rows)
        product = slots.reshape(*lines.shape[:2], -1, lines.shape[2]) @ lines
        product = product.view(*slots.shape[:3], -1)
        return product if self.in_order else product.index_select(1, self.slots)

    def _mask(self, window: int | None) -> Tensor:
        """Returns what is added to the scores, as [rows, 1, places of the prompt and of the new tokens]."""
        starts = self.starts[:, None]
        prompt = torch.arange(self.longest)
        of_prompt = (starts + self.step - prompt).where(prompt < starts, -1)
        ages = torch.cat([of_prompt, (self.step - torch.arange(self.places)).expand(len(starts), -1)], 1)
        return torch.where((ages >= 0) & (ages < (window or math.inf)), 0.0, -math.inf)[:, None]

    def keep(self, rows: list[int]) -> None:
        numbers = {row: number for number, row in enumerate(rows)}
        lines = [[numbers[row] for row in line if row in numbers] for line in self.lines]
        used = [index for index, line in enumerate(lines) if line]
        self.starts, self.limits = self.starts[rows], self.limits[rows]
        self._arrange([lines[index] for index in used])
        for layers, kept in ((self.own, rows), (self.shared, used)):
            for stores in layers.values():
                if len(kept) < stores[0].shape[1]:
                    stores[:] = [store.index_select(1, torch.tensor(kept)) for store in stores]
