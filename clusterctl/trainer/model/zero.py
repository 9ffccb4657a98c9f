"""Runs a model and its AdamW optimizer under DeepSpeed, at any ZeRO stage."""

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
    """Joins this process to the learners' torch.distributed group, and initializes DeepSpeed."""
    os.environ.update(
        DS_ACCELERATOR=device.type,
        RANK=str(rank),
        WORLD_SIZE=str(ranks),
        LOCAL_RANK="0",  # each process sees one GPU
        LOCAL_SIZE="1",
    )
    import deepspeed  # reads DS_ACCELERATOR

    deepspeed.utils.logger.setLevel(logging.ERROR)
    # Turn off DeepSpeed's shared-memory collectives. They need a compiler, and all ranks on one host, and
    # probing for them takes a second.
    private.require("deepspeed", "comm.torch.build_shm_op")
    private.require("deepspeed", "comm.torch").build_shm_op = lambda: None

    backend = "nccl" if device.type == "cuda" else "gloo"
    limit = timedelta(seconds=timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=limit)
    deepspeed.init_distributed(backend, timeout=limit)


def gathered(parameters: list[Tensor], change: bool = False) -> AbstractContextManager:
    """Returns a context manager in which parameters sharded by ZeRO-3 are whole. This is a collective.

    With `change`, what rank 0 writes to the parameters inside the block is kept.
    """
    split = [parameter for parameter in parameters if hasattr(parameter, "ds_id")]
    if not split:
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(split, modifier_rank=0 if change else None)


def full_shape(parameter: Tensor) -> tuple[int, ...]:
    """Returns the shape of a whole parameter, even if ZeRO-3 has sharded it."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


@contextmanager
def sharded_loading(train: Train, dtype: torch.dtype) -> Iterator[None]:
    """Under ZeRO-3, makes transformers shard each tensor over the ranks as it loads in the `with` block.

    Only rank 0 then reads the model's files.
    """
    from transformers.integrations import deepspeed as integration

    split = train.zero_stage == 3 and not train._lora_on_experts  # peft needs the experts' whole shapes
    held = integration.HfDeepSpeedConfig(_config(dtype, 3)) if split else None
    try:
        yield
    finally:
        del held  # transformers has a weak reference to it
        private.require("transformers", "unset_hf_deepspeed_config", integration)()


def frozen(module: nn.Module, train: Train) -> nn.Module:
    """Freezes a model that is used only for forward passes. Under ZeRO-3, it also shards the model."""
    module.requires_grad_(False).eval()
    if train.zero_stage != 3:
        return module
    import deepspeed

    engine, *_ = deepspeed.initialize(model=module, config=_config(_dtype(module), 3))
    return engine


def _dtype(module: nn.Module) -> torch.dtype:
    """Returns bf16 if any of a module's parameters is bf16, and otherwise fp32.

    A model in bf16 may keep a few parameters in fp32.
    """
    return torch.bfloat16 if any(p.dtype == torch.bfloat16 for p in module.parameters()) else torch.float32


def _config(dtype: torch.dtype, stage: int) -> dict[str, Any]:
    """Returns DeepSpeed's configuration for a model of this dtype at this ZeRO stage."""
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
    """A trainable model and its AdamW optimizer under DeepSpeed. All ranks must call each method together."""

    def __init__(self, module: nn.Module, train: Train) -> None:
        import deepspeed

        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.max_norm = train.max_grad_norm
        self.ranks = dist.get_world_size()
        fp32 = _dtype(module) == torch.float32
        stage = train.zero_stage
        if stage is None:
            stage = train.zero_stages(self.ranks, fp32)[0]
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
        """Raises an error if DeepSpeed or torch lacks one of the private attributes that we rely on.

        Without them, gradients would silently be summed twice or go unclipped, or weights be exported as
        shards.
        """
        private.require("deepspeed", "enable_backward_allreduce", self.engine)
        if self.bare:
            private.require("torch", "_step_supports_amp_scaling", self.adam)  # then it reads `grad_scale`
        if self.stage == 3:
            for name in ("ds_id", "ds_shape"):
                private.require("deepspeed", name, next(iter(self.parameters.values())))

    def backward(self, loss: Tensor, last: bool) -> None:
        """Runs one micro-batch's backward pass, and adds its gradient to the sum that `step` will apply.

        That sum is over all micro-batches of all ranks. `last` must be True for the final micro-batch of a
        step.
        """
        self.engine.set_gradient_accumulation_boundary(last)
        self.engine.backward(loss * self.ranks)  # DeepSpeed takes the mean over the ranks
        if self.stage == 0:
            self._sum_gradients(last)
        if not last:
            self.engine.step()  # only counts the micro-batch

    def _sum_gradients(self, last: bool) -> None:
        """At ZeRO stage 0, accumulates gradients in fp32, and all-reduces them after the `last` micro-batch.

        DeepSpeed does this itself at the other stages. A parameter that was not used gets a gradient of
        zeros.
        """
        reducing = []
        for name, parameter in self.parameters.items():
            if parameter.grad is not None and not self.bare:
                total = self.sums.get(name)
                self.sums[name] = parameter.grad.float() if total is None else total.add_(parameter.grad)
                parameter.grad = None
            if last:
                total = self.sums.pop(name, parameter.grad)
                if total is None:
                    total = torch.zeros_like(parameter, dtype=torch.float32)
                work = None
                if self.ranks > 1:
                    work = dist.all_reduce(total.div_(self.ranks), async_op=True)
                reducing.append((parameter, total, work))

        # All reductions are under way by now, so small tensors do not each wait for a round trip.
        while reducing:
            parameter, total, work = reducing.pop()
            if work:
                wait_for_collective(work)
            parameter.grad = total.to(parameter.dtype)

    def step(self, rate: float) -> float:
        """Takes an optimizer step at learning rate `rate`, and returns the unclipped gradient's norm."""
        for group in self.adam.param_groups:
            group["lr"] = rate
        if not self.bare:
            self.engine.step()
            return float(self.engine.get_global_grad_norm())

        norm = nn.utils.get_total_norm([p.grad for p in self.parameters.values() if p.grad is not None])
        self.adam.grad_scale = (norm / self.max_norm).clamp(min=1)  # fused Adam divides as it goes
        self.engine.step()
        return float(norm)

    def allocate_optimizer_state(self, output: Tensor) -> None:
        """Makes Adam allocate its state, by a step with a zero gradient that changes no weight.

        `output` is the result of any forward pass. The step count is reset to 0 afterwards.
        """
        self.backward(output.sum() * 0, last=True)
        self.step(0.0)
        for state in self.adam.state.values():
            state[STEP].zero_()

    def release(self) -> None:
        """Frees the whole parameters that ZeRO-3 has prefetched or kept gathered. Other stages have none."""
        if self.stage == 3:
            self.engine.optimizer.empty_partition_cache()  # the engine's own would empty torch's cache too


def wait_for_collective(work: Any) -> None:
    """Waits for an asynchronous torch.distributed operation to finish.

    This is a function of its own because `work.wait` has no Python frame. runner/stalls/stack_report.py looks
    for this function's name in a stack trace to recognize a rank that is waiting for the others.
    """
    work.wait()
