"""Workers in this process, and episodes of chosen tokens, for tests of one PPO step."""

import dataclasses

import torch

from clusterctl.common.config.ppo import PpoJob
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.objectives.algorithms import PpoAlgorithm
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.rollout.episode import Episode, TokenSequence
from clusterctl.trainer.sampling import transformers
from clusterctl.trainer.workers.worker_groups import Workers
from tests.trainer import tiny
from tests.trainer.inprocess import LocalSlots


def workers_of(job):
    return Workers(job, LocalSlots(job), transformers, [tiny.END], Ppo(job).roles, Ppo(job).loss)


def sequence(tokens, places, logprobs=None):
    return TokenSequence(tokens, places, logprobs or [0.0] * len(places), [0] * len(places))


def episode(tokens, places, group=0, grade=None, logprobs=None):
    """An episode of one sequence."""
    return Episode({}, group, [sequence(tokens, places, logprobs)], lambda: grade)


def with_sequence(episode, **changes):
    """The episode, with these fields of its only sequence changed."""
    [only] = episode.sequences
    return dataclasses.replace(episode, sequences=[dataclasses.replace(only, **changes)])


def sampled(workers, pairs, grades):
    """Each (prompt, response) pair as if the policy had sampled it."""
    [learner] = workers.learners.members
    found = learner.forward([Pack.of([pair]) for pair in pairs], "policy")
    episodes = []
    for index, (prompt, response) in enumerate(pairs):
        tokens = prompt + response
        places = list(range(len(prompt), len(tokens)))
        group = index // workers.job.rollout.samples
        episodes.append(episode(tokens, places, group, grades[index], found[index].tolist()))
    return episodes


def algorithm_of(**keys):
    """The algorithm of a job with these keys in [algorithm]."""
    job = {"model": {"path": "a/b"}, "data": {"train": "unread.jsonl"}, "reward": {"rule": "math"}}
    return PpoAlgorithm(PpoJob.model_validate(job | {"algorithm": keys, "rollout": {"samples": 2}}))


def advantages_of(episodes, token_rewards, values, **keys):
    """The tables of advantages and of returns, for these rewards of each token."""
    scored = torch.tensor([episode.reward().total is not None for episode in episodes])
    return algorithm_of(**keys).advantages(RolloutBatch(episodes), token_rewards.double(), values, scored)
