"""A KV cache for decoding on a CPU in fp32, which stores each prompt once for all of its samples.

On a CPU, the time of a decoding round is the time to read the keys and the weights from memory. So a prompt's
keys are also read only once in a round.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from clusterctl.trainer.model import loading, networks
from clusterctl.trainer.sampling.kv_cache import prefill

GROWTH = 32  # the cache grows by this many positions at once, so that oneDNN seldom meets a new shape


class SharedPromptCache:
    """A KV cache in which the rows of a batch that have the same prompt share that prompt's keys and values.

    It has the same methods as `KvCache`. A *row* is one response that is being decoded. A *line* is one
    stored prompt, with a fixed number of *slots* for rows that continue it. A prompt with more rows than
    slots gets several lines.

    For each layer, `shared` has the prompts' keys and values as [heads, lines, positions, head size], and
    `own` has those of the new tokens as [heads, rows, positions, head size].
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

        rows_by_prompt = defaultdict(list)
        for row, prompt in enumerate(prompts):
            rows_by_prompt[tuple(prompt)].append(row)

        width = math.ceil(len(prompts) / len(rows_by_prompt))
        lines = []
        for rows in rows_by_prompt.values():
            for start in range(0, len(rows), width):
                lines.append(rows[start : start + width])
        self._arrange(lines)

    def _arrange(self, lines: list[list[int]]) -> None:
        """Builds the indexes that map rows to slots and back. `lines` lists the rows of each stored prompt.

        A line with too few rows repeats its first row in the spare slots. If every row lies in the slot of
        the same number, `in_order` is set, and no index is needed.
        """
        self.lines = lines
        width = max(map(len, lines))
        row_of_slot = []
        for line in lines:
            spare_slots = width - len(line)
            row_of_slot += line + [line[0]] * spare_slots

        all_rows = list(range(len(self.starts)))
        self.rows = torch.tensor(row_of_slot)
        self.slots = torch.tensor([row_of_slot.index(row) for row in all_rows])
        self.in_order = row_of_slot == all_rows

    def prefill(self) -> Tensor:
        """Fills the cache from the prompts, and returns each row's last hidden state as [rows, hidden]."""
        first_rows = [line[0] for line in self.lines]

        def store(layer: nn.Module, k: Tensor, v: Tensor, sources: Tensor) -> None:
            places = sources[first_rows]
            self.shared[layer] = [part.transpose(0, 1)[:, places].contiguous() for part in (k, v)]
            self.own[layer] = [x.new_zeros(x.shape[1], len(self.prompts), 0, x.shape[2]) for x in (k, v)]

        return prefill(self.backbone, self.prompts, store)

    def advance(self, tokens: Tensor) -> Tensor:
        """Feeds one new token for each row, as [rows], and returns the hidden states as [rows, hidden]."""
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
            keys[:, :, self.step] = k.transpose(0, 1)
            values[:, :, self.step] = v.transpose(0, 1)

            # q becomes [key heads, rows, query heads for each key head, head size].
            q = q.reshape(len(q), len(keys), -1, q.shape[2]).transpose(0, 1).contiguous()
            if scale is None:
                scale = q.shape[3] ** -0.5
            scores = torch.cat([self._by_line(q, shared_keys.mT), q @ keys.mT], 3)
            scores = torch.add(masks[window], scores, alpha=scale)

            on_prompt, on_own = scores.softmax(3).split_with_sizes([self.longest, self.places], 3)
            output = (on_own @ values).add_(self._by_line(on_prompt, shared_values))
            return output.transpose(0, 1).flatten(1, 2)

        positions = (self.starts + self.step).minimum(self.limits)
        states = networks.hidden_states(self.backbone, tokens, positions, attend)
        self.step += 1
        return states

    def _by_line(self, rows: Tensor, lines: Tensor) -> Tensor:
        """Multiplies each row's matrix by the matrix of the prompt that the row continues.

        `rows` is [heads, rows, m, k], `lines` is [heads, lines, k, n], and the result is [heads, rows, m, n].
        """
        slots = rows if self.in_order else rows.index_select(1, self.rows)
        product = slots.reshape(*lines.shape[:2], -1, lines.shape[2]) @ lines
        product = product.view(*slots.shape[:3], -1)
        return product if self.in_order else product.index_select(1, self.slots)

    def _mask(self, window: int | None) -> Tensor:
        """Returns the attention mask to add to the scores: 0 where a key is visible, and -inf elsewhere.

        Its shape is [rows, 1, prompt positions + new positions]. `window` is a sliding window's length.
        """
        starts = self.starts[:, None]
        positions = torch.arange(self.longest)

        # A key's age is how many tokens before the current one it lies. Unused positions get a negative age.
        prompt_ages = (starts + self.step - positions).where(positions < starts, -1)
        own_ages = (self.step - torch.arange(self.places)).expand(len(starts), -1)
        ages = torch.cat([prompt_ages, own_ages], 1)

        visible = (ages >= 0) & (ages < (window or math.inf))
        return torch.where(visible, 0.0, -math.inf)[:, None]

    def keep(self, rows: list[int]) -> None:
        """Shrinks the batch to the given rows, and frees the prompts that none of them continues."""
        new_number = {row: number for number, row in enumerate(rows)}
        lines = []
        for line in self.lines:
            lines.append([new_number[row] for row in line if row in new_number])
        used = [index for index, line in enumerate(lines) if line]

        self.starts = self.starts[rows]
        self.limits = self.limits[rows]
        self._arrange([lines[index] for index in used])

        for layers, kept in ((self.own, rows), (self.shared, used)):
            for stores in layers.values():
                if len(kept) < stores[0].shape[1]:
                    stores[:] = [store.index_select(1, torch.tensor(kept)) for store in stores]
