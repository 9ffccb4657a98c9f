"""The ranks of test_state_parts.py: `python -m tests.trainer.workers.part_ranks FOLDER`.

It imports once, and then forks one learner, two and three in turn.
"""

import multiprocessing
import os
import sys
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist

from clusterctl.trainer import byte_ranges
from clusterctl.trainer.model import zero
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.tensor_stream import FileLayout
from clusterctl.trainer.workers.learner import Learner
from tests.trainer.workers import zero_rank

COUNTS = (1, 2, 3)


def gathered(model):
    """The whole state, by DeepSpeed's own gathers."""
    from deepspeed import utils

    state = {"step": next(iter(model.adam.state.values()))["step"]}
    for name, parameter in model.parameters.items():
        if model.stage == 0:
            master = model.masters[name]
            found = {"weight": master, **model.adam.state[master]}
        else:
            found = {
                key: utils.safe_get_full_optimizer_state(parameter, key) for key in ("exp_avg", "exp_avg_sq")
            }
            found["weight"] = utils.safe_get_full_fp32_param(parameter)
        state |= {f"{name}/{key}": found[key] for key in ("weight", "exp_avg", "exp_avg_sq")}
    return safetensors.torch.save({name: tensor.detach().clone() for name, tensor in state.items()})


def save(learner, role, file):
    """Each rank writes its own ranges. Returns the receipts."""
    file.touch()
    chunks = zero_rank.own_chunks(learner, role, list(range(learner.ranks)))
    receipts = [receipt for chunk in chunks for receipt in byte_ranges.write(file, chunk)]
    dist.barrier()
    return receipts


def load(learner, role, file):
    rounds = learner.begin_restore(role, FileLayout.read(file))
    receipts = [receipt for _ in rounds for receipt in learner.restore_chunk(file)]
    learner.end_restore(role)
    return receipts


def work(learner, packs, stem, other):
    """Saves after a step and takes a second. Then goes back for the second again, and to another's state."""

    def step():
        zero_rank.update(learner, packs, {"tokens": 30, "rate": 1e-2})
        return {role: gathered(model) for role, model in learner.trained.items()}

    def outputs():
        return torch.cat([*learner.forward(packs, "policy"), *learner.forward(packs, "critic")]).float()

    found = {"gathered": step(), "outputs": outputs()}
    found["written"] = {role: save(learner, role, Path(f"{stem} {role}")) for role in learner.trained}
    found["second"] = step()
    outputs()  # ZeRO-3 now holds whole parameters, which a restore must replace
    found["read"] = {role: load(learner, role, Path(f"{stem} {role}")) for role in learner.trained}
    found["outputs again"], found["second again"] = outputs(), step()
    for role in learner.trained:
        load(learner, role, Path(f"{other} {role}"))
    return found | {"other": {role: gathered(model) for role, model in learner.trained.items()}}


def run_rank(folder, rank, ranks):
    zero.join(dist.FileStore(str(folder / f"store{ranks}"), ranks), rank, ranks, torch.device("cpu"), 120)
    results = {}
    for name, case in torch.load(folder / "cases.pt", weights_only=False).items():
        ppo = Ppo(case["job"])
        learner = Learner(ppo.job, rank, ranks, ppo.loss)
        learner.chunk_bytes = 4099  # so that chunks end within tensors
        learner.build(zero_rank.ROLES)
        stem, other = folder / f"{name} {ranks}", folder / f"{case['other']} 1"
        results[name] = work(learner, case["packs"][rank], stem, other)
    torch.save(results, folder / f"results {ranks} {rank}.pt")


def main(folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
    import deepspeed  # noqa: F401
    import transformers.modeling_utils  # noqa: F401

    for ranks in COUNTS:
        process = multiprocessing.get_context("fork").Process
        group = [process(target=run_rank, args=(folder, rank, ranks)) for rank in range(ranks)]
        for member in group:
            member.start()
        for member in group:
            member.join()
        assert [member.exitcode for member in group] == [0] * ranks


if __name__ == "__main__":
    main(Path(sys.argv[1]))
