"""Sends weights to the engines in buckets, through Ray's object store. This works on any device."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ray
import safetensors.torch
import torch

from clusterctl.config.ppo import PpoJob
from clusterctl.trainer.sampling import Method, P, Sampler, SendableWeights

BUCKET_BYTES = 32 << 20


class EngineFailed(RuntimeError):
    """An engine failed in a weight sync. The learner that was sending raises this."""


def start(engines: list[Any], method: Method[Any, P, object], *args: P.args, **named: P.kwargs) -> list[Any]:
    """Starts a call from a learner to every engine's actor."""
    return [getattr(engine, method.__name__).remote(*args, **named) for engine in engines]


def wait(calls: list[ray.ObjectRef], timeout: float) -> list[Any]:
    """Waits for calls to engines. The first that fails ends the wait."""
    try:
        return ray.get(calls, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        print(error, flush=True)  # Ray keeps only its text and its cause
        where = "".join(f" on {ip}" for ip in re.findall(r"\bip=([\d.]+)", str(error))[:1])
        cause = f"{type(error.cause).__name__}: {error.cause}"
        raise EngineFailed(f"a sampler{where} failed in the weight sync with {cause}") from None
    except ray.exceptions.GetTimeoutError:
        late = f"a sampler did not take the weights within placement.timeout = {timeout:g} s"
        raise EngineFailed(late) from None
    except ray.exceptions.RayError as error:
        raise EngineFailed(f"a sampler was lost in the weight sync: {error}") from None


def buckets(tensors: Iterable[tuple[str, torch.Tensor]], limit: int = BUCKET_BYTES) -> Iterator[bytes]:
    """Packs whole tensors. A bucket exceeds `limit` only if it holds a single tensor."""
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


def sender(job: PpoJob, engines: list[Any], weights: SendableWeights, rank: int) -> Callable[[], None]:
    def send() -> None:
        loading: list[ray.ObjectRef] = []
        for bucket in buckets(weights):  # packed while the engines load the one before
            wait(loading, job.placement.timeout)
            loading = start(engines, Sampler.load_weights, ray.put(bucket))
        wait(loading, job.placement.timeout)

    def take_part() -> None:
        for _ in weights:
            pass

    return send if rank == 0 else take_part
