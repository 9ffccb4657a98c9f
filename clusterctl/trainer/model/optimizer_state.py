"""A model's fp32 weights and Adam's moments, as the parts of whole tensors that this rank holds."""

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
    key: str  # of the whole tensor
    start: int  # the index of the part's first number in that tensor, flattened
    tensor: Tensor  # the optimizer's own memory


class OptimizerState:
    def __init__(self, model: ZeroModel) -> None:
        self.model = model
        self.is_replicated = model.stage == 0

    def metadata(self) -> Metadata:
        """Lists the whole tensors, which are the same for every stage and number of ranks."""
        return [(STEP, torch.float32, ())] + [
            (f"{name}/{kind}", torch.float32, full_shape(parameter))
            for name, parameter in self.model.parameters.items()
            for kind in KINDS
        ]

    def parts(self) -> Iterator[Part]:
        """Yields this rank's parts, with no copy and no collective. Every rank has Adam's count of steps."""
        yield Part(STEP, 0, self._count())
        for name in self.model.parameters:
            for kind in KINDS:
                start, tensor = self._own(name, kind)
                if tensor.numel():
                    yield Part(f"{name}/{kind}", start, tensor.detach())

    @torch.no_grad()
    def adopt(self) -> None:
        """Makes the model follow parts that were overwritten. At stages 1 and 2 this is a collective."""
        model = self.model
        for state in model.adam.state.values():
            state[STEP].fill_(self._count().item())
        if model.stage in (1, 2):
            private.require("deepspeed", "optimizer.update_lp_params", model.engine)()
            return
        model.release()  # ZeRO-3 keeps small parameters whole
        for name, parameter in model.parameters.items():
            master = self._own(name, WEIGHT)[1]
            if model.stage == 0:
                parameter.data.copy_(master)
            else:
                private.require("deepspeed", "ds_tensor", parameter).data[: len(master)].copy_(master)

    def _count(self) -> Tensor:
        return next(iter(self.model.adam.state.values()))[STEP]

    def _own(self, name: str, kind: str) -> tuple[int, Tensor]:
        model = self.model
        moment = None if kind == WEIGHT else kind
        parameter = model.parameters[name]
        if model.stage == 0:
            master = model.masters[name]
            return 0, model.adam.state[master][moment] if moment else master
        if model.stage == 3:  # DeepSpeed's public getter would copy offloaded state to the GPU
            get = private.require("deepspeed", "_z3_optimizer._get_fp32_opt_state_partition", parameter)
            padded = get(parameter, False, moment)[0]
            start = dist.get_rank() * len(padded)
            return start, padded[: max(0, private.require("deepspeed", "ds_numel", parameter) - start)]
        fragment = private.require("deepspeed", "_hp_mapping", parameter)
        if fragment is None:
            return 0, torch.empty(0)
        start = private.require("deepspeed", "lp_fragment_address.start", fragment)
        return start, private.require("deepspeed", "get_hp_fragment", fragment)(moment)
