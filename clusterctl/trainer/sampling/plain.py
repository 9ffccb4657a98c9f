"""Sends weights to the engines in buckets, through Ray's object store. This works on any device."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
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
            held = {}
            size = 0
        held[name] = tensor.to("cpu", copy=True).contiguous()
        size += tensor.nbytes
    if held:
        yield safetensors.torch.save(held)


def stream(
    engines: list[Any], method: Method[Any, [bytes], None], messages: Iterable[bytes], timeout: float
) -> None:
    """Gives every engine each message. Ray's object store fetches one once for each node."""
    taking: list[ray.ObjectRef] = []
    for message in messages:  # made while the engines take the one before
        wait(taking, timeout)
        taking = start(engines, method, ray.put(message))
    wait(taking, timeout)


def take_part(weights: SendableWeights) -> None:
    """A rank that sends nothing must still join each gather."""
    for _ in weights:
        pass


def sender(
    job: PpoJob, engines: list[Any], weights: SendableWeights, rank: int, feeders: Sequence[int] = ()
) -> Callable[[], None]:
    own = [engine for engine, feeder in zip_longest(engines, feeders, fillvalue=0) if feeder == rank]
    if not own:
        return lambda: take_part(weights)
    return lambda: stream(own, Sampler.load_weights, buckets(weights), job.placement.timeout)
