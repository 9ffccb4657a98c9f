"""Sends whole weight tensors to the engines through Ray's object store, which works on any device.

This is the route that `rollout.weight_transfer` calls "plain". The tensors travel in buckets: groups of about
`BUCKET_BYTES`, serialized with safetensors.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import ray
import safetensors.torch
import torch

from clusterctl.common.config.train_job import SamplingJob
from clusterctl.trainer.sampling import Method, P, Sampler, SendableWeights

BUCKET_BYTES = 32 << 20


class EngineFailed(RuntimeError):
    """Raised on the sending learner when a sampling engine fails or times out during a weight sync."""


def start(engines: list[Any], method: Method[Any, P, object], *args: P.args, **named: P.kwargs) -> list[Any]:
    """Starts a call of `method` on every engine's Ray actor, and returns the object refs without waiting."""
    return [getattr(engine, method.__name__).remote(*args, **named) for engine in engines]


def wait(calls: list[ray.ObjectRef], timeout: float) -> list[Any]:
    """Waits for calls to engines, and returns their results.

    Raises `EngineFailed` as soon as one call fails, or after `timeout` seconds.
    """
    try:
        return ray.get(calls, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        print(error, flush=True)  # Ray keeps only its text and its cause
        address = re.search(r"\bip=([\d.]+)", str(error))
        where = f" on {address[1]}" if address else ""
        cause = f"{type(error.cause).__name__}: {error.cause}"
        raise EngineFailed(f"a sampler{where} failed in the weight sync with {cause}") from None
    except ray.exceptions.GetTimeoutError:
        late = f"a sampler did not take the weights within placement.timeout = {timeout:g} s"
        raise EngineFailed(late) from None
    except ray.exceptions.RayError as error:
        raise EngineFailed(f"a sampler was lost in the weight sync: {error}") from None


def buckets(tensors: Iterable[tuple[str, torch.Tensor]], limit: int = BUCKET_BYTES) -> Iterator[bytes]:
    """Serializes named tensors with safetensors, in groups (buckets) of at most `limit` bytes.

    No tensor is split, so a tensor that is larger than `limit` gets a bucket of its own.
    """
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
    """Calls `method` on every engine with each message in turn, and waits until all calls have ended.

    The messages go through Ray's object store, which transfers each one only once to each node.
    """
    pending: list[ray.ObjectRef] = []
    for message in messages:  # made while the engines take the one before
        wait(pending, timeout)
        pending = start(engines, method, ray.put(message))
    wait(pending, timeout)


def gather_and_discard(weights: SendableWeights) -> None:
    """Iterates over the weights and discards them, on a learner rank that sends to no engine.

    Gathering sharded weights is a collective, so every rank must join in.
    """
    for _ in weights:
        pass


def sender(
    job: SamplingJob,
    engines: list[Any],
    weights: SendableWeights,
    rank: int,
    sender_ranks: Sequence[int] = (),
) -> Callable[[], None]:
    """Returns the function with which this learner rank sends the weights through Ray's object store.

    `sender_ranks[i]` is the rank that sends to engine `i`. Rank 0 sends to any engine that has no entry.
    """
    own = [
        engine
        for engine, sender_rank in zip_longest(engines, sender_ranks, fillvalue=0)
        if sender_rank == rank
    ]
    if not own:
        return lambda: gather_and_discard(weights)
    return lambda: stream(own, Sampler.load_weights, buckets(weights), job.placement.timeout)
