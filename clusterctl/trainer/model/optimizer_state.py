"""Gives checkpoints access to this rank's shard of a model's fp32 weights and Adam moments.

Each shard is described as a slice of a whole tensor, whatever the ZeRO stage.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from clusterctl.trainer import private
from clusterctl.trainer.model.zero import STEP, ZeroModel, full_shape
from clusterctl.trainer.tensor_stream import Metadata

WEIGHT = "weight"
KINDS = (WEIGHT, "exp_avg", "exp_avg_sq")  # of each parameter's state


class Part(NamedTuple):
    """The contiguous slice of one flattened optimizer-state tensor that this rank holds."""

    key: str  # of the whole tensor
    start: int  # the index of the part's first number in that tensor, flattened
    tensor: Tensor  # the optimizer's own memory


class OptimizerState:
    """A model's fp32 weights and Adam moments, for saving them to a checkpoint and restoring them."""

    def __init__(self, model: ZeroModel) -> None:
        self.model = model
        self.is_replicated = model.stage == 0

    def metadata(self) -> Metadata:
        """Returns the name, dtype and shape of each whole tensor of the optimizer's state.

        The list is the same for every ZeRO stage and number of ranks.
        """
        metadata: Metadata = [(STEP, torch.float32, ())]
        for name, parameter in self.model.parameters.items():
            for kind in KINDS:
                metadata.append((f"{name}/{kind}", torch.float32, full_shape(parameter)))
        return metadata

    def parts(self) -> Iterator[Part]:
        """Yields this rank's slices of the optimizer's state, without copying or communicating.

        Every rank also yields Adam's step count.
        """
        yield Part(STEP, 0, self._count())
        for name in self.model.parameters:
            for kind in KINDS:
                start, tensor = self._own(name, kind)
                if tensor.numel():
                    yield Part(f"{name}/{kind}", start, tensor.detach())

    @torch.no_grad()
    def update_working_weights(self) -> None:
        """Updates the model's working weights after a checkpoint has been copied into the `parts`.

        It also gives every parameter the restored step count. At ZeRO stages 1 and 2 this is a collective.
        """
        model = self.model
        for state in model.adam.state.values():
            state[STEP].fill_(self._count().item())
        if model.stage in (1, 2):
            private.require("deepspeed", "optimizer.update_lp_params", model.engine)()
            return

        model.release()  # ZeRO-3 keeps small parameters whole
        for name, parameter in model.parameters.items():
            _, master = self._own(name, WEIGHT)
            if model.stage == 0:
                parameter.data.copy_(master)
            else:
                shard = private.require("deepspeed", "ds_tensor", parameter)
                shard.data[: len(master)].copy_(master)

    def _count(self) -> Tensor:
        """Returns the tensor that holds Adam's step count, which is the same for all parameters."""
        return next(iter(self.model.adam.state.values()))[STEP]

    def _own(self, name: str, kind: str) -> tuple[int, Tensor]:
        """Returns this rank's slice of a parameter's fp32 weight or Adam moment, as (start index, tensor).

        `kind` is one of `KINDS`. The start index counts in the flattened whole tensor.
        """
        model = self.model
        moment = None if kind == WEIGHT else kind
        parameter = model.parameters[name]
        if model.stage == 0:
            master = model.masters[name]
            if moment:
                return 0, model.adam.state[master][moment]
            return 0, master

        if model.stage == 3:  # DeepSpeed's public getter would copy offloaded state to the GPU
            get = private.require("deepspeed", "_z3_optimizer._get_fp32_opt_state_partition", parameter)
            padded = get(parameter, False, moment)[0]
            start = dist.get_rank() * len(padded)
            elements = private.require("deepspeed", "ds_numel", parameter)
            return start, padded[: max(0, elements - start)]

        # At stages 1 and 2, a rank holds one fragment of a parameter, or none of it.
        fragment = private.require("deepspeed", "_hp_mapping", parameter)
        if fragment is None:
            return 0, torch.empty(0)
        start = private.require("deepspeed", "lp_fragment_address.start", fragment)
        return start, private.require("deepspeed", "get_hp_fragment", fragment)(moment)
