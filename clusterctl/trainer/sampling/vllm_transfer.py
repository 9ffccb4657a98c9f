"""Sends whole weight tensors from the learners to vLLM engines.

It uses CUDA IPC when they share GPUs, NCCL when they have separate GPUs, and otherwise Ray's object store.
"""

import os
import queue
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import ray
import torch
import torch.distributed as dist

from clusterctl.common.config.train_job import SamplingJob
from clusterctl.common.runfolder.records import note, warn
from clusterctl.trainer import private
from clusterctl.trainer.model import allocator
from clusterctl.trainer.sampling import EngineSpec, Method, P, R, SendableWeights, ray_transfer
from clusterctl.trainer.sampling.vllm_rpc import PROBE, WorkerExtension, call_workers, gpu_uuid

BUCKET_BYTES = 256 << 20  # NCCL keeps two in flight on each GPU, IPC one
reduce_tensor = private.require("torch", "multiprocessing.reductions.reduce_tensor")


def route(job: SamplingJob) -> str:
    """Returns the preferred way to send whole weights to vLLM: "ipc", "nccl" or "plain" (through Ray)."""
    placement = job.placement
    if placement.device != "cuda" or job.rollout.weight_transfer == "plain":
        return "plain"
    if placement.mode == "split":
        return "nccl"

    # torch frees shared memory only once it has been read, so a learner without an engine would leak.
    engine_gpus = (placement.engines or 0) * placement.tensor_parallel
    return "ipc" if engine_gpus == placement.learners else "plain"


def sender(
    job: SamplingJob,
    engines: list[Any],
    weights: SendableWeights,
    rank: int,
    sender_ranks: Sequence[int] = (),
) -> Callable[[], None]:
    """Sets up the weight transfer to vLLM, and returns the function that this rank calls in each sync."""
    client = TransferClient(engines, job.placement.timeout)
    chosen_route = _working_route(job, client, weights, rank)
    if rank == 0:
        note(f"weight transfer: {chosen_route}")
    if chosen_route == "plain":
        return ray_transfer.sender(job, engines, weights, rank, sender_ranks)

    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    from vllm.distributed.weight_transfer import WeightTransferTrainerFactory

    if chosen_route == "ipc":
        info = _ipc_info(rank)
    else:
        info = _nccl_info(rank, len(engines) * job.placement.tensor_parallel)
    transfer = WeightTransferTrainerFactory.trainer_init(info, client=client, source=_source(weights))

    def send() -> None:
        with allocator.shareable() if chosen_route == "ipc" else nullcontext():
            client.until_an_engine_fails(transfer.send_weights)

    return send


def _working_route(job: SamplingJob, client: "TransferClient", weights: SendableWeights, rank: int) -> str:
    """Returns the job's preferred route for weights, or "plain" (through Ray) if that route cannot be used.

    All learner ranks must call this together, since the test of CUDA IPC is a collective.
    """
    preferred = route(job)
    is_adapter = all(".lora_" in name for name, _, _ in weights.metadata())
    if is_adapter:  # vLLM loads an adapter from a file
        return "plain"

    if preferred == "ipc":
        problem = _ipc_problem(client, rank)
        if problem:
            if rank == 0:
                warn(f"CUDA IPC does not work here ({problem}), so weight syncs are slower")
            return "plain"
    return preferred


class TransferReceiver:
    """The methods of `VllmEngine` that a learner calls remotely to send weights by CUDA IPC or NCCL."""

    llm: Any
    spec: EngineSpec

    def ipc_problems(self, handles: dict[str, tuple]) -> list[str | None]:
        """Returns, for each vLLM worker, why it cannot read a learner's memory by CUDA IPC, or None."""
        return call_workers(self.llm, WorkerExtension.ipc_problem, handles)

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        """Sets up vLLM's receiving end of the weight transfer, with this engine's ranks in the NCCL group."""
        if "rank_offset" in init_info:  # all engines join one NCCL group, and each counts its workers from 0
            before = self.spec.index * self.spec.job.placement.tensor_parallel
            init_info = {**init_info, "rank_offset": init_info["rank_offset"] + before}
        self.llm.init_weight_transfer_engine({"init_info": init_info})

    def start_weight_update(self) -> None:
        self.llm.start_weight_update()

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.llm.update_weights({"update_info": update_info})

    def finish_weight_update(self, weight_version: str | None) -> None:
        self.llm.finish_weight_update(weight_version)


class TransferClient:
    """The object through which vLLM's weight sender, on a learner, calls the engines' Ray actors.

    Unlike vLLM's own client, it waits for each call with a timeout.
    """

    def __init__(self, engines: list[Any], timeout: float) -> None:
        self.engines = engines
        self.timeout = timeout
        self.outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def run(self, method: Method[TransferReceiver, P, R], *args: P.args, **named: P.kwargs) -> list[R]:
        """Calls a method of `TransferReceiver` on every engine, and returns the results."""
        return self.call(method.__name__, *args, **named)

    def call(self, method: str, *args: Any, **named: Any) -> list[Any]:
        """Calls the method of this name on every engine, and returns the results.

        A failure is raised, and is also passed on to the thread that waits in `until_an_engine_fails`.
        """
        try:
            calls = [getattr(engine, method).remote(*args, **named) for engine in self.engines]
            return ray_transfer.wait(calls, self.timeout)
        except Exception as error:
            self.outcomes.put(error)
            raise

    def until_an_engine_fails(self, send: Callable[[], None]) -> None:
        """Runs `send` in a thread, and waits until it ends or a call to an engine fails. Raises any failure.

        If an engine fails, the thread is abandoned, since it may wait forever in a broadcast to that engine.
        """

        def run() -> None:
            try:
                send()
                self.outcomes.put(None)
            except Exception as error:
                self.outcomes.put(error)

        threading.Thread(target=run, daemon=True).start()
        error = self.outcomes.get()
        if error:  # each call to the engines has a deadline, and so has the driver
            raise error

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self.run(TransferReceiver.init_weight_transfer_engine, init_info)

    def start_weight_update(self) -> None:
        self.run(TransferReceiver.start_weight_update)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.run(TransferReceiver.update_weights, update_info)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self.run(TransferReceiver.finish_weight_update, weight_version)


def _ipc_problem(client: TransferClient, rank: int) -> str | None:
    """Tests CUDA IPC from the learners to the engines, and returns the first error on all ranks, or None.

    The engines read a few bytes of each learner's GPU memory. This is tested beforehand, because a sync that
    failed half-way would leave the ranks in different collectives.
    """
    offer: dict[str, tuple] | str
    try:
        with allocator.shareable():
            probe = torch.tensor(PROBE).cuda()
        torch.cuda.synchronize()
        offer = {gpu_uuid(): reduce_tensor(probe)[1]}
    except Exception as error:
        offer = str(error).partition("\n")[0] or repr(error)
    offers: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(offers, offer)

    problems: list[str | None] = [offer for offer in offers if isinstance(offer, str)]
    if rank == 0 and not problems:
        handles: dict[str, tuple] = {}
        for handle_by_gpu in offers:
            handles.update(handle_by_gpu)
        for worker_problems in client.run(TransferReceiver.ipc_problems, handles):
            problems.extend(worker_problems)

    first = [next(filter(None, problems), None)]
    dist.broadcast_object_list(first, src=0)
    return first[0]


def _ipc_info(rank: int) -> Any:
    """Returns vLLM's settings for sending weights from this learner rank by CUDA IPC."""
    from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo

    # Unpacked, it would hold the whole gathered model on every GPU.
    return IPCTrainerInitInfo(rank=rank, packed=True, packed_buffer_size_bytes=BUCKET_BYTES)


def _nccl_info(rank: int, workers: int) -> Any:
    """Returns vLLM's settings for an NCCL group of learner rank 0 and all the engines' workers.

    The other learner ranks only help to gather the weights, and do not use the address.
    """
    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

    address = os.environ.get("VLLM_HOST_IP") or ray.util.get_node_ip_address()  # loopback, on one node
    with socket.create_server((address, 0)) as listener:
        port = listener.getsockname()[1]
    return NCCLTrainerInitInfo(
        rank=rank,
        master_address=address,
        master_port=port,
        world_size=1 + workers,
        packed_buffer_size_bytes=BUCKET_BYTES,
    )


def _source(weights: SendableWeights) -> Any:
    """Returns the learner's weights wrapped as a vLLM `WeightSource`.

    vLLM's own implementation handles neither ZeRO-3 nor LoRA.
    """
    from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource

    class Source(WeightSource):
        @cached_property
        def metadata(self) -> list[ParamMeta]:
            return [ParamMeta(*described) for described in weights.metadata()]

        def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
            return iter(weights)

    return Source()
