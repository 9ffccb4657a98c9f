"""Workers in this process, and trajectories of chosen tokens, for tests of one PPO step."""

import dataclasses

from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.rollout.trajectory import Trajectory
from clusterctl.trainer.sampling import transformers
from clusterctl.trainer.workers.roles import Workers
from tests.trainer import tiny
from tests.trainer.inprocess import LocalSlots


def workers_of(job):
    return Workers(job, LocalSlots(job), transformers, [tiny.END], Ppo(job).roles, Ppo(job).loss)


def trajectory(tokens, places, group=0, grade=None):
    return Trajectory(tokens, places, [0.0] * len(places), [0] * len(places), group, True, lambda: grade)


def sampled(workers, pairs, grades):
    """Each (prompt, response) pair as if the policy had sampled it."""
    [learner], samples = workers.learners.members, workers.job.rollout.samples
    found = learner.forward([Pack.of([pair]) for pair in pairs], "policy")
    return [
        dataclasses.replace(
            trajectory(p + r, list(range(len(p), len(p + r))), row // samples, grades[row]),
            logprobs=found[row].tolist(),
        )
        for row, (p, r) in enumerate(pairs)
    ]
