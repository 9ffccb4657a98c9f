"""DeepSpeed: the process group, a model with its optimizer, and their state in a form for any layout."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from clusterctl.config.ppo import Train
from clusterctl.trainer.stream import Metadata

PARTS = ("weight", "exp_avg", "exp_avg_sq")  # of each parameter's state, all in fp32
STEP = "step"  # Adam's count of updates
BUCKET = 25_000_000  # numbers in one collective


def join(store: dist.Store, rank: int, ranks: int, device: torch.device, timeout: float) -> None:
    os.environ.update(
        DS_ACCELERATOR=device.type,
        RANK=str(rank),
        WORLD_SIZE=str(ranks),
        LOCAL_RANK="0",  # each process sees one GPU
        LOCAL_SIZE="1",
    )
    import deepspeed  # reads DS_ACCELERATOR

    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it needs a compiler, and one host
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=timeout)
    )
    deepspeed.init_distributed(backend, timeout=timedelta(seconds=timeout))


def gathered(parameters: list[Tensor], change: bool = False) -> AbstractContextManager:
    """Inside, parameters that ZeRO-3 has split are whole. A collective."""
    split = [parameter for parameter in parameters if hasattr(parameter, "ds_id")]
    if not split:
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(split, modifier_rank=0 if change else None)


def full_shape(parameter: Tensor) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def frozen(module: nn.Module, train: Train) -> nn.Module:
    """A model that only runs forward. ZeRO-3 splits it too."""
    module.requires_grad_(False).eval()
    if train.zero_stage < 3:
        return module
    import deepspeed

    return deepspeed.initialize(model=module, config=_config(module, 3))[0]


def _config(module: nn.Module, stage: int) -> dict[str, Any]:
    return {
        # The losses come scaled, and the caller says which micro-batch is the last.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "bf16": {"enabled": next(module.parameters()).dtype == torch.bfloat16},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": BUCKET},
        "zero_force_ds_cpu_optimizer": False,  # torch's fused Adam needs no compiler
    }


class Trained:
    """A model under DeepSpeed, with AdamW. Every method is a collective."""

    def __init__(self, module: nn.Module, train: Train) -> None:
        import deepspeed

        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.max_norm = train.max_grad_norm
        self.ranks = dist.get_world_size()
        fp32 = next(module.parameters()).dtype == torch.float32
        # Alone and in fp32, stages 1 and 2 have nothing to split, and would only copy.
        idle = self.ranks == 1 and fp32 and train.zero_stage < 3 and not train.offload
        self.stage = 0 if idle else train.zero_stage
        self.bare = self.stage == 0 and fp32  # Adam works on the model's own parameters

        config = _config(module, self.stage)
        config["gradient_clipping"] = 0.0 if self.bare else self.max_norm
        if train.offload:
            config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
        self.adam = torch.optim.AdamW(self.parameters.values(), weight_decay=train.weight_decay, fused=True)
        self.engine = deepspeed.initialize(model=module, optimizer=self.adam, config=config)[0]
        self.engine.enable_backward_allreduce = not (self.stage == 0 and self.ranks == 1)
        if self.stage == 0:
            self.masters = dict(zip(self.parameters, self.adam.param_groups[0]["params"], strict=True))

    def backward(self, loss: Tensor, last: bool) -> None:
        """The step will follow the sum of these losses over all micro-batches of all ranks."""
        self.engine.set_gradient_accumulation_boundary(last)
        self.engine.backward(loss * self.ranks)  # DeepSpeed takes the mean over the ranks
        if not last:
            self.engine.step()  # only counts the micro-batch

    def step(self, rate: float) -> float:
        """Returns the norm of the gradient before clipping."""
        for group in self.adam.param_groups:
            group["lr"] = rate
        if not self.bare:
            self.engine.step()
            return float(self.engine.get_global_grad_norm())
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters.values() if p.grad is not None])
        self.adam.grad_scale = (norm / self.max_norm).clamp(min=1)  # fused Adam divides as it goes
        self.engine.step()
        return float(norm)

    def prime(self, output: Tensor) -> None:
        """Make Adam's state exist, by a step that changes nothing."""
        self.backward(output.sum() * 0, last=True)
        self.step(0.0)
        self.restore(STEP, torch.zeros(()))

    def release(self) -> None:
        """Give up whatever ZeRO-3 has gathered ahead of need."""
        if self.stage == 3:
            self.engine.empty_partition_cache()

    def metadata(self) -> Metadata:
        return [(STEP, torch.float32, ())] + [
            (f"{name}/{part}", torch.float32, full_shape(parameter))
            for name, parameter in self.parameters.items()
            for part in PARTS
        ]

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors, one at a time, as `metadata` lists them."""
        from deepspeed import utils

        yield STEP, next(iter(self.adam.state.values()))[STEP]
        for name, parameter in self.parameters.items():
            for part in PARTS:
                if self.stage == 0:
                    tensor = self._unsplit(name, part)
                elif part == "weight":
                    tensor = utils.safe_get_full_fp32_param(parameter)
                else:
                    tensor = utils.safe_get_full_optimizer_state(parameter, part)
                yield f"{name}/{part}", tensor

    @torch.no_grad()
    def restore(self, key: str, tensor: Tensor) -> None:
        """Take back one tensor of `state`, whichever layout gave it."""
        from deepspeed import utils

        if key == STEP:
            for state in self.adam.state.values():
                state[STEP].fill_(tensor.item())
            return
        name, _, part = key.rpartition("/")
        parameter = self.parameters[name]
        if self.stage == 0:
            self._unsplit(name, part).copy_(tensor)
        elif self.stage == 3:  # DeepSpeed's setter of whole tensors fails where the ranks do not divide them
            padded = nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % self.ranks))
            own = padded.chunk(self.ranks)[dist.get_rank()]
            if part == "weight":
                utils.safe_set_local_fp32_param(parameter, own)
            else:
                utils.safe_set_local_optimizer_state(parameter, own, part)
        elif part == "weight":
            utils.safe_set_full_fp32_param(parameter, tensor)
        else:
            utils.safe_set_full_optimizer_state(parameter, tensor, part)
        if part == "weight":
            with gathered([parameter], change=True):
                parameter.data.copy_(tensor)

    def _unsplit(self, name: str, part: str) -> Tensor:
        master = self.masters[name]
        return master if part == "weight" else self.adam.state[master][part]
