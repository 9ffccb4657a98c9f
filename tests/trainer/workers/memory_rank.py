"""One of the ranks that the tests of memory start: `memory_rank.py FOLDER RANK RANKS`."""

import gc
import itertools
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from clusterctl.common.config import memory_choices
from clusterctl.common.config.ppo import PpoJob
from clusterctl.trainer.model import gpu_memory, zero
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.workers.learner import Learner

BUCKET = 5000  # in place of ZeRO's, which would dwarf a tiny model


def pack(length):
    tokens, ones = [3 + place * 7 % 20 for place in range(length)], torch.ones(length)
    return Pack.of(
        [([4], tokens)],
        advantages=ones,
        rollout_log_prob=-100 * ones,
        ref_log_prob=-ones,
        returns=ones,
        values=ones,
    )


def built(job):
    ppo = Ppo(job)
    learner = Learner(job, dist.get_rank(), dist.get_world_size(), ppo.loss)
    learner.build(ppo.roles)
    return learner


@contextmanager
def only_new_objects():
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def storages():
    """Returns the size of each storage that a tensor or its gradient holds, by its address."""
    gc.collect()
    tensors = [one for one in gc.get_objects() if issubclass(type(one), torch.Tensor) and not one.is_meta]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}


def peak_of(function):
    """Returns the most bytes that `function` has had allocated at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(
        itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda one: one.start_ns()))
    )


def at_rest(job):
    """The bytes that a learner holds after a step."""
    with only_new_objects():
        learner = built(job)
        for role in learner.trained:
            learner.update([pack(1), pack(1)], role, 2, 1e-3)
        learner.release()
        return sum(storages().values())


def steps(job):
    """Two steps with the job's savings and parking, on ranks whose passes differ in length."""
    learner, found = built(job), []
    if job.train.park_frozen:
        learner.start_parking()
    free_bytes, gpu_memory.free_bytes = gpu_memory.free_bytes, lambda _: 1 << 30
    learner.pass_memory()
    gpu_memory.free_bytes = free_bytes
    learner.set_savings(memory_choices.given_savings(job.train))
    packs = [pack(length) for length in ([41, 1], [3, 17])[learner.rank]]
    for _ in range(2):
        learner.release()
        found += learner.forward(packs, "reference")
        found += [torch.tensor(learner.update(packs, role, 62, 1e-3).grad_norm) for role in learner.trained]
    learner.release()
    return found + [tensor.clone() for _, tensor in learner.weights]


def on_ranks(folder, ranks, cases):
    """Runs `cases`, each a function of this file with a job. Returns each rank's results, by their names."""
    given = {name: (function.__name__, job.model_dump()) for name, (function, job) in cases.items()}
    torch.save(given, folder / "cases.pt")
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3]), "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, __file__, folder, str(rank), str(ranks)] for rank in range(ranks)]
    processes = [subprocess.Popen(command, env=variables) for command in commands]
    try:
        assert [process.wait(400) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"results{rank}.pt") for rank in range(ranks)]


def main(folder, rank, ranks):
    os.environ["GLOO_SOCKET_IFNAME"], zero.BUCKET = "lo", BUCKET
    zero.join(dist.FileStore(str(folder / "store"), ranks), rank, ranks, torch.device("cpu"), 90)
    cases = torch.load(folder / "cases.pt").items()
    results = {name: globals()[function](PpoJob.model_validate(job)) for name, (function, job) in cases}
    torch.save(results, folder / f"results{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
