"""Weights reach the engines in buckets, through Ray's object store. It works on any device."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ray
import safetensors.torch
import torch

from clusterctl.config.ppo import PpoJob
from clusterctl.trainer.sampling import Weights

BUCKET_BYTES = 32 << 20


def buckets(tensors: Iterable[tuple[str, torch.Tensor]], limit: int = BUCKET_BYTES) -> Iterator[bytes]:
    """Pack whole tensors. A bucket exceeds `limit` only if it holds a single tensor."""
    held: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if held and size + tensor.nbytes > limit:
            yield safetensors.torch.save(held)
            held, size = {}, 0
        held[name] = tensor.to("cpu", copy=True).contiguous()
        size += tensor.nbytes
    if held:
        yield safetensors.torch.save(held)


def sender(job: PpoJob, engines: list[Any], weights: Weights, rank: int) -> Callable[[], None]:
    def send() -> None:
        loading: list[ray.ObjectRef] = []
        for bucket in buckets(weights):  # packed while the engines load the one before
            ray.get(loading, timeout=job.placement.timeout)
            stored = ray.put(bucket)
            loading = [engine.load_weights.remote(stored) for engine in engines]
        ray.get(loading, timeout=job.placement.timeout)

    def take_part() -> None:
        for _ in weights:
            pass

    return send if rank == 0 else take_part
