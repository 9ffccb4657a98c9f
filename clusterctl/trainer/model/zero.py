"""Runs a model and its optimizer under DeepSpeed. Their saved state fits any stage and number of ranks."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from clusterctl.common.config.training import Train
from clusterctl.trainer import private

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
    # Its shared-memory collectives need a compiler, and all ranks on one host. Its probe takes a second.
    private.require("deepspeed", "comm.torch.build_shm_op")
    private.require("deepspeed", "comm.torch").build_shm_op = lambda: None
    backend = "nccl" if device.type == "cuda" else "gloo"
    limit = timedelta(seconds=timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=limit)
    deepspeed.init_distributed(backend, timeout=limit)


def gathered(parameters: list[Tensor], change: bool = False) -> AbstractContextManager:
    """Returns a context in which parameters that ZeRO-3 has split are whole. This is a collective."""
    split = [parameter for parameter in parameters if hasattr(parameter, "ds_id")]
    if not split:
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(split, modifier_rank=0 if change else None)


def full_shape(parameter: Tensor) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


@contextmanager
def splitting(train: Train, dtype: torch.dtype) -> Iterator[None]:
    """Under ZeRO-3, makes transformers split each tensor as it loads. Only rank 0 reads the files."""
    from transformers.integrations import deepspeed as integration

    split = train.zero_stage == 3 and not train._lora_on_experts  # peft needs the experts' whole shapes
    held = integration.HfDeepSpeedConfig(_config(dtype, 3)) if split else None
    try:
        yield
    finally:
        del held  # transformers has a weak reference to it
        private.require("transformers", "unset_hf_deepspeed_config", integration)()


def frozen(module: nn.Module, train: Train) -> nn.Module:
    """Prepares a model that only runs forward. ZeRO-3 splits it too."""
    module.requires_grad_(False).eval()
    if train.zero_stage != 3:
        return module
    import deepspeed

    return deepspeed.initialize(model=module, config=_config(_dtype(module), 3))[0]


def _dtype(module: nn.Module) -> torch.dtype:
    """A model in bf16 may keep a few parameters in fp32."""
    return torch.bfloat16 if any(p.dtype == torch.bfloat16 for p in module.parameters()) else torch.float32


def _config(dtype: torch.dtype, stage: int) -> dict[str, Any]:
    return {
        # The losses come scaled, and the caller says which micro-batch is the last.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        # Stage 1 then frees each gradient as soon as it is added to its fp32 sum.
        "bf16": {"enabled": dtype == torch.bfloat16, "immediate_grad_update": stage == 1},
        # Gradients are summed in fp32, over ranks and over micro-batches. Stage 0 refuses the second.
        "communication_data_type": "fp32",
        "data_types": {"grad_accum_dtype": "fp32"} if stage else {},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": BUCKET},
        "zero_force_ds_cpu_optimizer": False,  # torch's fused Adam needs no compiler
        "timers": {"throughput": {"enabled": False}},  # it would wait for the GPU twice in each pass
    }


class ZeroModel:
    """A model under DeepSpeed, with AdamW. Every method is a collective."""

    def __init__(self, module: nn.Module, train: Train) -> None:
        import deepspeed

        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.max_norm = train.max_grad_norm
        self.ranks = dist.get_world_size()
        fp32 = _dtype(module) == torch.float32
        stage = train.zero_stages(self.ranks, fp32)[0] if train.zero_stage is None else train.zero_stage
        self.stage = train.stage_at_work(stage, self.ranks, fp32)
        self.bare = self.stage == 0 and fp32  # Adam works on the model's own parameters

        config = _config(_dtype(module), self.stage)
        # Buckets then reduce during the backward pass. Stage 1 would miss a parameter that the last skips.
        config["zero_optimization"]["overlap_comm"] = self.ranks > 1 and self.stage > 1
        config["gradient_clipping"] = 0.0 if self.bare else self.max_norm
        if train.offload:
            config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
        self.adam = torch.optim.AdamW(self.parameters.values(), weight_decay=train.weight_decay, fused=True)
        with redirect_stdout(None):  # at stage 1 in bf16 it prints its use of memory
            self.engine = deepspeed.initialize(model=module, optimizer=self.adam, config=config)[0]
        self._require_private_parts()
        self.engine.enable_backward_allreduce = self.stage > 0
        self.sums: dict[str, Tensor] = {}  # of the gradients so far, at stage 0 in bf16
        if self.stage == 0:
            self.masters = dict(zip(self.parameters, self.adam.param_groups[0]["params"], strict=True))

    def _require_private_parts(self) -> None:
        """Without these, gradients would be summed twice, go unclipped, or weights be exported in pieces."""
        private.require("deepspeed", "enable_backward_allreduce", self.engine)
        if self.bare:
            private.require("torch", "_step_supports_amp_scaling", self.adam)  # then it reads `grad_scale`
        if self.stage == 3:
            for name in ("ds_id", "ds_shape"):
                private.require("deepspeed", name, next(iter(self.parameters.values())))

    def backward(self, loss: Tensor, last: bool) -> None:
        """Adds this loss's gradient to the sum over all micro-batches of all ranks, which `step` applies."""
        self.engine.set_gradient_accumulation_boundary(last)
        self.engine.backward(loss * self.ranks)  # DeepSpeed takes the mean over the ranks
        if self.stage == 0:
            self._sum_gradients(last)
        if not last:
            self.engine.step()  # only counts the micro-batch

    def _sum_gradients(self, last: bool) -> None:
        """Sums in fp32, as DeepSpeed does at the other stages. A parameter that was not used gets zeros."""
        reducing = []
        for name, parameter in self.parameters.items():
            if parameter.grad is not None and not self.bare:
                total = self.sums.get(name)
                self.sums[name] = parameter.grad.float() if total is None else total.add_(parameter.grad)
                parameter.grad = None
            if last:
                total = self.sums.pop(name, parameter.grad)
                total = torch.zeros_like(parameter, dtype=torch.float32) if total is None else total
                work = dist.all_reduce(total.div_(self.ranks), async_op=True) if self.ranks > 1 else None
                reducing.append((parameter, total, work))
        while reducing:  # all are under way, so small tensors do not each wait for a round trip
            parameter, total, work = reducing.pop()
            if work:
                wait_for_collective(work)
            parameter.grad = total.to(parameter.dtype)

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
        """Creates Adam's state, by a step that changes nothing."""
        self.backward(output.sum() * 0, last=True)
        self.step(0.0)
        for state in self.adam.state.values():
            state[STEP].zero_()

    def release(self) -> None:
        """Frees whatever ZeRO-3 has gathered ahead of need."""
        if self.stage == 3:
            self.engine.optimizer.empty_partition_cache()  # the engine's own would empty torch's cache too


def wait_for_collective(work: Any) -> None:
    """`wait` has no Python frame, so runner/stalls/stack_report.py knows a waiting rank by this
    function's name.
    """
    work.wait()
