"""Patches between a sender and engines in this process, and the faults that can befall one on its way."""

import hashlib

import ray
import torch

from clusterctl.trainer.sampling import EngineSpec, patches, ray_transfer
from clusterctl.trainer.sampling.patch_sender import EngineNode, PatchSender
from tests.trainer import inprocess


def without_ray(monkeypatch):
    def start(engines, method, *args):
        return [getattr(engine, method.__name__)(*args) for engine in engines]

    monkeypatch.setattr(ray_transfer, "start", start)
    monkeypatch.setattr(ray, "get", lambda values, timeout: values)
    monkeypatch.setattr(ray, "put", lambda value: value)


def connect(weights, local=(), **remote):
    """`remote` has each node's engines by its name."""
    nodes = [EngineNode(name, engines, False) for name, engines in remote.items()]
    sender = PatchSender(nodes + [EngineNode("n1", list(local), True)] * bool(local), weights, 60)
    assert sender.connect(torch.device("cpu"))
    return sender


def bits(tensors):
    return {
        name: tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        for name, tensor in tensors
    }


def _damage(engine, receive, patch):
    receive(patch[:-1] + bytes([patch[-1] ^ 1]))


def _fail_half_way(engine, receive, patch):
    base, changes = patches.unpack(patch)
    half = len(changes) // 2
    receive(patches.pack(base, [*changes[:half], changes[half]._replace(changed=1, data=b"no zstd")]))


def _flip_a_bit_in_memory(engine, receive, patch):
    receive(patch)
    engine.host_copy.pieces[-1][0] ^= 1


# Each stands in for one call of `receive_patch`, and has the cause that the log must give.
FAULTS = {
    "lost": (lambda engine, receive, patch: None, "a patch was lost"),
    "repeated": (lambda engine, receive, patch: [receive(patch), receive(patch)], "a patch came twice"),
    "damaged": (_damage, "a patch was damaged"),
    "cut": (lambda engine, receive, patch: receive(patch[: len(patch) // 2]), "a patch was damaged"),
    "half": (_fail_half_way, "a patch was only half applied"),
    "memory": (_flip_a_bit_in_memory, "its copy differs after a patch"),
}


def befall(engine, fault):
    """Lets a fault happen to the engine's next patch. Returns the cause."""
    happen, cause = FAULTS[fault]

    def once(patch):
        del engine.receive_patch
        happen(engine, engine.receive_patch, patch)

    engine.receive_patch = once
    return cause


def vllm_spec(folder, dtype="bfloat16"):
    settings = {"model": {"path": f"node:{folder}"}, "data": {"train": "unused"}, "reward": {"rule": "math"}}
    job = inprocess.resolve(
        settings, data={"max_prompt_tokens": 10}, rollout={"backend": "vllm", "max_new_tokens": 4}
    )
    return EngineSpec(job, 0, dtype, [], False)


def held_by_vllm(engine):
    """The SHA-256 of each tensor that the engine computes with, after vLLM has fused and repacked it."""
    [held] = engine.llm.apply_model(lambda model: bits(model.named_parameters()))
    assert all(held.values()), "a kernel keeps its weights elsewhere"
    return {name: hashlib.sha256(data).hexdigest() for name, data in held.items()}
