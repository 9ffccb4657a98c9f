"""The learners' side of a weight sync with vLLM: CUDA IPC on shared GPUs, NCCL on split ones, else plain."""

import os
import socket
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import ray
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import reduce_tensor

from clusterctl.config.ppo import PpoJob
from clusterctl.runner.protocol import NOTE, WARNING
from clusterctl.trainer.sampling import Weights, plain

BUCKET_BYTES = 256 << 20  # NCCL keeps two in flight on each GPU, IPC one
PROBE = [3, 1, 4, 1, 5]


def route(job: PpoJob) -> str:
    """The way that the weights take, if it works."""
    placement = job.placement
    if placement.device != "cuda" or job.rollout.weight_transfer == "plain":
        return "plain"
    if placement.mode == "split":
        return "nccl"
    # torch frees shared memory only once it has been read, so a learner without an engine would leak.
    return "ipc" if (placement.engines or 0) * placement.tensor_parallel == placement.learners else "plain"


def sender(job: PpoJob, engines: list[Any], weights: Weights, rank: int) -> Callable[[], None]:
    client, way = Client(engines, job.placement.timeout), route(job)
    if way == "ipc" and (problem := _ipc_problem(client, rank)):
        way = "plain"
        if rank == 0:
            print(f"{WARNING}CUDA IPC does not work here ({problem}), so weight syncs are slower", flush=True)
    if rank == 0:
        print(f"{NOTE}weight transfer: {way}", flush=True)
    if way == "plain":
        return plain.sender(job, engines, weights, rank)

    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    from vllm.distributed.weight_transfer import WeightTransferTrainerFactory

    info = _ipc_info(rank) if way == "ipc" else _nccl_info(rank, len(engines) * job.placement.tensor_parallel)
    transfer = WeightTransferTrainerFactory.trainer_init(info, client=client, source=_source(weights))

    def send() -> None:
        transfer.send_weights()
        torch.cuda.empty_cache()  # the engines' cache is about to take the buffers' place

    return send


class Client:
    """What vLLM's sender calls to reach the engines. Unlike vLLM's own client, it waits with a deadline."""

    def __init__(self, engines: list[Any], timeout: float) -> None:
        self.engines, self.timeout = engines, timeout

    def call(self, method: str, *args: Any) -> list[Any]:
        return ray.get(
            [getattr(engine, method).remote(*args) for engine in self.engines], timeout=self.timeout
        )

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self.call("init_weight_transfer_engine", init_info)

    def start_weight_update(self) -> None:
        self.call("start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.call("update_weights", update_info)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self.call("finish_weight_update", weight_version)


def gpu_uuid() -> str:
    return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)


def _ipc_problem(client: Client, rank: int) -> str | None:
    """Have the engines read a few bytes of each learner. All ranks get the same answer.

    A sync that failed half-way would leave the ranks in different collectives, so this is found out first.
    """
    offer: dict[str, tuple] | str
    try:
        probe = torch.tensor(PROBE).cuda()
        torch.cuda.synchronize()
        offer = {gpu_uuid(): reduce_tensor(probe)[1]}
    except Exception as error:
        offer = str(error).partition("\n")[0] or repr(error)
    offers: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(offers, offer)

    problems: list[str | None] = [offer for offer in offers if isinstance(offer, str)]
    if rank == 0 and not problems:
        handles = {uuid: handle for offer in offers for uuid, handle in offer.items()}
        problems = [problem for found in client.call("ipc_problems", handles) for problem in found]
    verdict = [next(filter(None, problems), None)]
    dist.broadcast_object_list(verdict, src=0)
    return verdict[0]


def _ipc_info(rank: int) -> Any:
    from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo

    # Unpacked, it would hold the whole gathered model on every GPU.
    return IPCTrainerInitInfo(rank=rank, packed=True, packed_buffer_size_bytes=BUCKET_BYTES)


def _nccl_info(rank: int, workers: int) -> Any:
    """A group of rank 0 and the engines' workers. The other ranks only gather, and use no address."""
    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

    address = ray.util.get_node_ip_address()
    with socket.create_server((address, 0)) as listener:
        port = listener.getsockname()[1]
    return NCCLTrainerInitInfo(
        rank=rank,
        master_address=address,
        master_port=port,
        world_size=1 + workers,
        packed_buffer_size_bytes=BUCKET_BYTES,
    )


def _source(weights: Weights) -> Any:
    """vLLM's own source knows neither ZeRO-3 nor LoRA."""
    from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource

    class Source(WeightSource):
        @cached_property
        def metadata(self) -> list[ParamMeta]:
            return [ParamMeta(*described) for described in weights.metadata()]

        def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
            return iter(weights)

    return Source()
