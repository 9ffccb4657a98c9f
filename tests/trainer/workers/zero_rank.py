"""One rank of test_zero_stages.py: `zero_rank.py FOLDER RANK IP`, where IP is that of rank 0."""

import sys
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist

from clusterctl.common.config.ppo import PpoJob
from clusterctl.trainer.model import loading, logprobs
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.tensor_stream import FileLayout
from clusterctl.trainer.workers.learner import Learner
from clusterctl.trainer.workers.learner_files import WEIGHTS
from clusterctl.trainer.workers.role_table import CRITIC, POLICY

ROLES = [POLICY, CRITIC]


def own_chunks(learner, what, nearest):
    """All ranks make as many calls as the one with most chunks, as under the driver."""
    rounds = torch.tensor(learner.begin_save(what, nearest))
    dist.all_reduce(rounds, dist.ReduceOp.MAX)
    return [[(at, data.tobytes()) for at, data in learner.copy_chunk()[1]] for _ in range(rounds)]


def read(learner, what):
    """The whole file, from the chunks of all ranks."""
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, own_chunks(learner, what, list(range(len(ranks)))))
    return b"".join(data for _, data in sorted(piece for rank in ranks for chunk in rank for piece in chunk))


def restore(learner, role, content):
    with tempfile.NamedTemporaryFile() as out:
        file = Path(out.name)
        file.write_bytes(content)
        for _ in learner.begin_restore(role, FileLayout.read(file)):
            learner.restore_chunk(file)
    learner.end_restore(role)


def update(learner, packs, case):
    return {role: learner.update(packs, role, case["tokens"], case["rate"]).grad_norm for role in ROLES}


def work(learner, packs, case):
    """Two steps. Then back to the state that one learner alone had after the first, and the second again."""
    found = {"reference": learner.forward(packs, "reference"), "norms": [update(learner, packs, case)]}
    first = {role: read(learner, role) for role in ROLES}
    found["logprobs"] = learner.forward(packs, "policy")
    found["norms"].append(update(learner, packs, case))
    found["state"] = {role: read(learner, role) for role in ROLES}
    found["weights"] = read(learner, WEIGHTS)
    for role in ROLES:
        restore(learner, role, case.get("first", first)[role])
    update(learner, packs, case)
    found["resumed"] = {role: read(learner, role) for role in ROLES}
    return found | {"first": first}


def steps(learner, packs, case):
    """Two steps, and the weights after them."""
    return {"norms": [update(learner, packs, case) for _ in range(2)], "weights": read(learner, WEIGHTS)}


def sums(learner, packs, case):
    """The gradient of many micro-batches, and of one batch with all their rows, from Adam's first moment."""
    found, before = {}, 0
    for key, given in packs.items():
        learner.update(given, POLICY, 100 * case["tokens"], 0.0)  # too small to be clipped
        state = safetensors.torch.load(read(learner, POLICY))
        moments = [tensor for name, tensor in sorted(state.items()) if name.endswith("/exp_avg")]
        moment = torch.cat([tensor.flatten() for tensor in moments])
        found[key], before = moment - 0.9 * before, moment
    return found


def tensors(files):
    return {
        f"{role} {name}": t
        for role, file in files.items()
        for name, t in safetensors.torch.load(file).items()
    }


def main(folder, rank, ip):
    results, split, pretrained = {}, [], loading.pretrained

    def watched(*args):
        model = pretrained(*args)
        split.append(all(parameter.numel() == 0 for parameter in model.parameters()))
        return model

    loading.pretrained = watched
    for name, case in torch.load(folder / "cases.pt", weights_only=False).items():
        # Every pass has several chunks of logits, but for those that measure the rounding of long sums.
        logprobs.CHUNK_LOGITS["cpu"] = 1 << 25 if case.get("function") == "sums" else 100
        ppo = Ppo(PpoJob.model_validate(case["job"]))
        learner = Learner(ppo.job, rank, 2, ppo.loss)
        if results:
            learner.build([POLICY] if case.get("function") == "sums" else ppo.roles)
        else:
            if rank == 0:
                (folder / "port.new").write_text(str(learner.listen(ip)))
                (folder / "port.new").rename(folder / "port")
            while not (folder / "port").exists():  # the test has the deadline
                time.sleep(0.1)
            learner.load(ip, int((folder / "port").read_text()), ppo.roles)
        function = {"steps": steps, "sums": sums}.get(case.get("function"), work)
        results[name] = function(learner, case["packs"][rank], case)
        results[name]["split at load"], split[:] = split[:], []
        results[name]["stage"] = learner.trained[POLICY].engine.zero_optimization_stage()
    torch.save(results, folder / f"results{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
