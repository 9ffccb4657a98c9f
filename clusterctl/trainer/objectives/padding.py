"""Calls a policy loss, which works on padded tables, with the tokens of a pack, which lie end to end."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.objectives.by_name import call_by_name, parameters_of
from clusterctl.trainer.objectives.losses import LossAndMetrics


class Padding:
    """Converts a pack's sampled tokens to a table with a line for each of `pack.ends`, and back."""

    def __init__(self, pack: Pack) -> None:
        assert pack.ends
        lengths = np.diff(pack.ends, prepend=0)
        mask = np.arange(lengths.max()) < lengths[:, None]
        self.shape = mask.shape

        cells = torch.from_numpy(np.flatnonzero(mask))
        if pack.targets.is_cuda:  # only a copy from pinned memory lets the host go on while the GPU is busy
            cells = cells.pin_memory()
        self.cells = cells.to(pack.targets.device, non_blocking=True)  # of the tokens in the flattened table

    def pad(self, tokens: Tensor) -> Tensor:
        lines, width = self.shape
        return tokens.new_zeros(lines * width).index_copy(0, self.cells, tokens).view(lines, width)

    def unpad(self, table: Tensor) -> Tensor:
        return table.flatten().index_select(0, self.cells)

    def call_loss(
        self,
        function: Callable[..., Tensor | LossAndMetrics],
        tokens: dict[str, Tensor],
        options: dict[str, float],
    ) -> LossAndMetrics:
        """Calls a loss on padded tables of `tokens`, and returns its results without the padding."""
        wanted = parameters_of(function)
        tables = {name: self.pad(column) for name, column in tokens.items() if name in wanted}
        if "response_mask" in wanted:
            tables["response_mask"] = self.pad(torch.ones_like(self.cells, dtype=torch.bool))

        result = call_by_name(function, {**tables, **options})
        if isinstance(result, Tensor):
            return self.unpad(result), {}
        loss, metrics = result
        return self.unpad(loss), {name: self.unpad(metric) for name, metric in metrics.items()}
