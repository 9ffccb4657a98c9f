"""The GPU routes, as far as a CPU takes them.

Our code and vLLM's own senders and receivers run for real, around a real engine. Only CUDA's calls, the
NCCL wire and Ray's actor handles are stand-ins.
"""

import dataclasses
import inspect
import queue
import threading
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.vllm
CLOSE = 1e-3


class Handle:
    def __init__(self, engine):
        self.engine = engine

    def __getattr__(self, method):
        return SimpleNamespace(remote=getattr(self.engine, method))


@pytest.fixture
def transfer(monkeypatch):
    import ray

    from clusterctl.trainer.sampling import vllm_transfer

    monkeypatch.setattr(ray, "get", lambda values, timeout: values)
    monkeypatch.setattr(ray, "put", lambda value: value)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(vllm_transfer, "BUCKET_BYTES", 50_000)  # smaller than the larger tensors
    return vllm_transfer


def check_syncs(policy, engine, send):
    for _ in range(2):
        policy.change()
        engine.sleep()
        engine.begin_update()
        send()
        engine.end_update()
        assert policy.gap(engine) < CLOSE


def test_nccl_carries_the_weights_in_buckets(policy, make_engine, transfer, monkeypatch, capsys):
    import torch

    engine = make_engine(policy.spec())
    from vllm.distributed.weight_transfer import nccl_common

    wire, joined, sizes = queue.Queue(), {}, []

    def join(address, port, rank, world_size, device):
        def broadcast(tensor, src):
            if rank == src:
                sizes.append(tensor.nbytes)
                wire.put(tensor.clone())
            else:
                tensor.copy_(wire.get(timeout=60))

        joined[rank] = (address, port, world_size)
        return SimpleNamespace(
            rank=rank, device=torch.device("cpu"), broadcast=broadcast, destroy=lambda: None
        )

    monkeypatch.setattr(nccl_common, "stateless_init_process_group", join)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    job = policy.job(device="cuda", mode="split", learners=2)
    check_syncs(policy, engine, transfer.sender(job, [Handle(engine)], policy, 0))
    assert joined.keys() == {0, 1} and joined[0] == joined[1] and joined[0][2] == 2
    assert len(sizes) > 10 and max(sizes) <= transfer.BUCKET_BYTES
    assert "note: weight transfer: nccl" in capsys.readouterr().out

    # Another rank takes part in every gather, and reaches no engine.
    gathered, known = [], policy.metadata()
    monkeypatch.setattr(type(policy), "metadata", lambda self: known)
    monkeypatch.setattr(type(policy), "__iter__", lambda self: map(gathered.append, known))
    transfer.sender(job, [None], policy, 1)()
    assert gathered == known

    # The third engine of two workers each begins after the learner and four workers.
    engine.spec = policy.spec(index=2, tensor_parallel=2)
    engine.init_weight_transfer_engine(
        {"master_address": "a", "master_port": 1, "rank_offset": 1, "world_size": 7}
    )
    assert joined[5] == ("a", 1, 7)


@pytest.mark.timeout(120)
def test_an_engines_error_ends_an_nccl_sync_that_would_wait_for_it(
    policy, make_engine, transfer, monkeypatch
):
    import torch

    engine = make_engine(policy.spec())
    from vllm.distributed.weight_transfer import nccl_common

    over = threading.Event()
    stuck = SimpleNamespace(
        rank=0, device=torch.device("cpu"), broadcast=lambda *_, **__: over.wait(), destroy=lambda: None
    )
    monkeypatch.setattr(nccl_common, "stateless_init_process_group", lambda *_, **__: stuck)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(engine, "update_weights", lambda _: 1 / 0)
    send = transfer.sender(policy.job(device="cuda", mode="split"), [Handle(engine)], policy, 0)
    with pytest.raises(ZeroDivisionError):
        send()
    over.set()


@pytest.fixture
def ipc_engine(policy, make_engine, monkeypatch):
    monkeypatch.setattr("clusterctl.trainer.sampling.vllm.route", lambda job: "ipc")
    return make_engine(policy.spec())


@pytest.fixture
def cuda(ipc_engine, transfer, monkeypatch):
    """A "GPU" whose IPC handles are places in a list."""
    import torch
    from torch.multiprocessing.reductions import rebuild_cuda_tensor
    from vllm.distributed.weight_transfer import packed_tensor

    from clusterctl.trainer.sampling import vllm_rpc

    shared, signature = [], inspect.signature(rebuild_cuda_tensor)

    def rebuild(*arguments):
        return shared[signature.bind(*arguments).args[0]]

    def reduce(tensor):
        shared.append(tensor)
        return rebuild, (len(shared) - 1, *[None] * (len(signature.parameters) - 1))

    grow = packed_tensor.grow_buffer
    for owner, name, stand_in in [
        (transfer, "reduce_tensor", reduce),
        (packed_tensor, "reduce_tensor", reduce),
        (vllm_rpc, "rebuild_cuda_tensor", rebuild),
        (packed_tensor, "rebuild_cuda_tensor", rebuild),
        (packed_tensor, "grow_buffer", lambda old, size, most, _, keep: grow(old, size, most, "cpu", keep)),
        (torch.Tensor, "cuda", lambda tensor: tensor),
        (torch.accelerator, "current_device_index", lambda: 0),
        (torch.cuda, "current_device", lambda: 0),
        (torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid="GPU-0")),
        (torch.cuda, "synchronize", lambda: None),
        (torch.cuda, "ipc_collect", lambda: None),
    ]:
        monkeypatch.setattr(owner, name, stand_in)
    return vllm_rpc


def test_ipc_carries_the_weights(policy, ipc_engine, transfer, cuda, monkeypatch, capsys):
    monkeypatch.setattr(ipc_engine, "load_weights", None)  # the plain way
    check_syncs(
        policy, ipc_engine, transfer.sender(policy.job(device="cuda"), [Handle(ipc_engine)], policy, 0)
    )
    assert "note: weight transfer: ipc" in capsys.readouterr().out


def test_ipc_that_an_engine_cannot_open_gives_way_to_plain(
    policy, ipc_engine, transfer, cuda, monkeypatch, capsys
):
    def refuse(*_):
        raise RuntimeError("pidfd_getfd: Operation not permitted")

    monkeypatch.setattr(cuda, "rebuild_cuda_tensor", refuse)
    check_syncs(
        policy, ipc_engine, transfer.sender(policy.job(device="cuda"), [Handle(ipc_engine)], policy, 0)
    )
    assert "warning: CUDA IPC does not work here (pidfd_getfd: Operation not" in capsys.readouterr().out


def test_ipc_that_a_learner_cannot_offer_gives_way_to_plain(
    policy, ipc_engine, transfer, monkeypatch, capsys
):
    monkeypatch.delattr(transfer, "reduce_tensor")
    check_syncs(
        policy, ipc_engine, transfer.sender(policy.job(device="cuda"), [Handle(ipc_engine)], policy, 0)
    )
    assert "note: weight transfer: plain" in capsys.readouterr().out


@pytest.mark.parametrize(("mode", "backend"), [("shared", "ipc"), ("split", "nccl")])
def test_vllm_takes_the_arguments_for_gpus(policy, make_engine, mode, backend):
    make_engine(policy.spec())  # so that vLLM is imported with its variables set
    from vllm import EngineArgs

    from clusterctl.trainer.sampling.vllm import engine_arguments

    spec = policy.spec(sleeps=mode == "shared", device="cuda", mode=mode, learners=2, tensor_parallel=2)
    taken = EngineArgs(**engine_arguments(spec))
    assert (taken.weight_transfer_config.backend, taken.enable_sleep_mode) == (backend, mode == "shared")
    config = dataclasses.replace(taken, enable_sleep_mode=False).create_engine_config()  # a CPU cannot sleep
    assert (config.parallel_config.world_size, config.cache_config.gpu_memory_utilization) == (2, 0.4)


def test_our_client_has_the_signatures_of_vllms(policy, make_engine, transfer):
    make_engine(policy.spec())
    from vllm.distributed.weight_transfer.base import VLLMWeightSyncClient

    methods = [name for name in vars(VLLMWeightSyncClient) if not name.startswith("_")]
    assert len(methods) == 4
    for name in methods:
        ours, theirs = (
            inspect.signature(getattr(kind, name)) for kind in (transfer.TransferClient, VLLMWeightSyncClient)
        )
        assert list(ours.parameters) == list(theirs.parameters)
