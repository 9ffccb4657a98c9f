"""One rank of test_zero_stages.py: `zero_rank.py FOLDER RANK IP`, where IP is that of rank 0."""

import sys
import time
from pathlib import Path

import safetensors.torch
import torch

from clusterctl.config.ppo import PpoJob
from clusterctl.trainer.learner import CRITIC, POLICY, WEIGHTS, Learner

ROLES = [POLICY, CRITIC]


def read(learner, what):
    learner.begin_save(what)
    return b"".join(torch.cat(pieces).numpy().tobytes() for pieces in learner.chunks)


def update(learner, packs, order):
    return {role: learner.update(packs, role, order["tokens"], order["rate"]).grad_norm for role in ROLES}


def work(learner, packs, order):
    """Two steps. Then back to the state that one learner alone had after the first, and the second again."""
    found = {"reference": learner.reference_logprobs(packs), "norms": [update(learner, packs, order)]}
    first = {role: read(learner, role) for role in ROLES}
    found["logprobs"] = learner.logprobs(packs)
    found["norms"].append(update(learner, packs, order))
    found["state"] = {role: read(learner, role) for role in ROLES}
    found["weights"] = read(learner, WEIGHTS)
    for role in ROLES:
        learner.begin_restore(role)
        learner.restore_chunk(role, order.get("first", first)[role])
    update(learner, packs, order)
    found["resumed"] = {role: read(learner, role) for role in ROLES}
    return found | {"first": first}


def tensors(files):
    return {
        f"{role} {name}": t
        for role, file in files.items()
        for name, t in safetensors.torch.load(file).items()
    }


def main(folder, rank, ip):
    results = {}
    for name, order in torch.load(folder / "orders.pt", weights_only=False).items():
        learner = Learner(PpoJob.model_validate(order["job"]), rank, 2)
        if results:
            learner.build(ROLES)
        else:
            if rank == 0:
                (folder / "port.new").write_text(str(learner.listen(ip)))
                (folder / "port.new").rename(folder / "port")
            while not (folder / "port").exists():  # the test has the deadline
                time.sleep(0.1)
            learner.load(ip, int((folder / "port").read_text()), ROLES)
        results[name] = work(learner, order["packs"][rank], order)
        results[name]["stage"] = learner.trained[POLICY].engine.zero_optimization_stage()
    torch.save(results, folder / f"results{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
