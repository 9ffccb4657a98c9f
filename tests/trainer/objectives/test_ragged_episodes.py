"""Episodes of several sequences, in shuffled groups of any size, against plain computations."""

import dataclasses
import random
from collections import Counter
from statistics import fmean, stdev
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

from clusterctl.rewards.base import Grade
from clusterctl.trainer.model import networks
from clusterctl.trainer.model.forward_pass import ForwardPass
from clusterctl.trainer.objectives import advantages, losses
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.objectives.sft import Sft
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.rollout.episode import Episode
from clusterctl.trainer.rollout.scores import score_set
from clusterctl.trainer.rollout.summary import summarize
from tests.trainer import tiny
from tests.trainer.inprocess import resolve
from tests.trainer.objectives.steps import advantages_of, episode, sequence, workers_of

GROUPS = {70: [0.0, 1.0, 0.25, None], 3: [0.5], 12: [2.0, -1.0], 5: [0.1, 0.1, 0.1], 9: [1.0, 0.0, 4.0]}
CLIP = 0.1


def ragged_episodes(most_sequences=3):
    """The episodes of GROUPS, shuffled. Each of an episode's sequences has a history of its own."""
    rng = random.Random(0)

    def words(fewest, most):
        return rng.choices(range(len(tiny.WORDS)), k=rng.randint(fewest, most))

    episodes = []
    for group, scores in GROUPS.items():
        prompt = words(2, 6)
        for score in scores:
            sequences = []
            for _ in range(rng.randint(1, most_sequences)):
                context = prompt + words(0, 2)
                tokens = context + words(2, 6)
                places = list(range(len(context), len(tokens)))
                sequences.append(sequence(tokens, places, [rng.gauss(-3.2, 0.3) for _ in places]))
            grade = Grade(score, {"group": group})
            episodes.append(Episode({"group": group}, group, sequences, lambda grade=grade: grade))
    rng.shuffle(episodes)
    return episodes


def split(whole):
    """The episode as two sequences. The second has the first one's sampled tokens only as context."""
    [only] = whole.sequences
    half = len(only.places) // 2
    first = sequence(only.tokens[: only.places[half]], only.places[:half], only.logprobs[:half])
    second = sequence(only.tokens, only.places[half:], only.logprobs[half:])
    return dataclasses.replace(whole, sequences=[first, second])


def plain_advantage(name, one):
    score = one.reward().total
    group = [score for score in GROUPS[one.group] if score is not None]
    if score is None or len(set(group)) < 2:
        return 0.0
    if name == "rloo":
        return score - (sum(group) - score) / (len(group) - 1)
    if name == "grpo":
        return (score - fmean(group)) / (stdev(group) + 1e-6)
    return score - fmean(group)


def advantages_from_scores(episodes, name):
    rewards = RolloutBatch(episodes).zeros()
    rewards[:, 0] = torch.tensor([one.reward().total or 0.0 for one in episodes])
    return advantages_of(episodes, rewards, 0 * rewards, advantage=name)[0]


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo"])
def test_each_token_has_its_episodes_advantage_within_the_group_of_its_id(name):
    episodes = ragged_episodes()
    expected = torch.tensor([plain_advantage(name, one) for one in episodes])
    assert_close(advantages_from_scores(episodes, name), expected[:, None] * RolloutBatch(episodes).mask)


def test_an_estimator_gets_what_it_names_of_the_scored_episodes_alone(monkeypatch):
    def by_length(rows, lengths, parts, groups):
        assert rows == parts == [{"group": group} for group in groups.tolist()]
        return lengths

    monkeypatch.setitem(advantages.EPISODE_ESTIMATORS, "rloo", by_length)
    episodes = ragged_episodes()
    expected = [0 if one.reward().total is None else one.length for one in episodes]
    assert advantages_from_scores(episodes, "rloo")[:, 0].tolist() == expected


class SimulatedRanks:
    """Any number of ranks, which add their gradients up in one model and take no optimizer step."""

    exact = False
    backend = None
    samplers = 1

    def __init__(self, job, objective, ranks, packed):
        self.job = job
        self.objective = objective
        self.ranks = ranks
        self.model = networks.load(job.model.path, torch.float32, torch.device("cpu")).eval()
        self.policy = networks.Policy(self.model)
        self.forward_pass = ForwardPass(why_not_packed=None if packed else "a test")

    def holder(self, role):
        return range(self.ranks)

    def start_update(self, role, packs, divisor, rate):
        assert len(packs) == self.ranks and len({len(share) for share in packs}) == 1
        results = []
        for share in packs:
            sums = Counter()
            outputs = []
            for pack in share:
                loss, output, metrics = self.objective.loss(role, self.policy, pack)
                (loss.sum() / divisor).backward()
                sums.update({name: metric.sum().item() for name, metric in metrics.items()})
                outputs.append(output.detach())
            results.append(SimpleNamespace(sums=sums, grad_norm=0.0, outputs=outputs))
        return lambda: results

    def take_step(self, episodes):
        """Returns the step's metrics and its gradient."""
        prepared = self.objective.prepare(self, RolloutBatch(episodes), 1, 1, np.random.default_rng(0))
        metrics = self.objective.update(self, prepared)
        return metrics, [parameter.grad for parameter in self.model.parameters()]


def plain_model(job):
    return transformers.AutoModelForCausalLM.from_pretrained(job.model.path.removeprefix("node:"))


def plain_log_prob(model, one):
    """Of each sampled token of an episode, by transformers' own pass over each of its sequences."""
    parts = []
    for own in one.sequences:
        first = own.places[0]
        parts.append(tiny.plain_logprobs(model, own.tokens[:first], own.tokens[first:]))
    return torch.cat(parts)


def plain_loss(job, model, episodes):
    """The loss as the papers give it, one episode at a time."""
    algorithm = job.algorithm
    by_episode = []
    for one in episodes:
        log_prob = plain_log_prob(model, one)
        log_ratio = log_prob - torch.tensor(one.logprobs)
        ratio = log_ratio.mean().exp() if algorithm.loss == "gspo" else log_ratio.exp()
        clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
        advantage = plain_advantage(algorithm.advantage, one)
        if algorithm.loss == "cispo":
            by_episode.append(-clipped.detach() * advantage * log_prob)
        else:
            by_episode.append(-torch.minimum(ratio * advantage, clipped * advantage))

    if algorithm.loss == "gspo":
        return torch.stack(by_episode).mean()
    if algorithm.advantage == "dr_grpo":
        return torch.cat(by_episode).sum() / (len(episodes) * job.most_sampled)
    return torch.cat(by_episode).mean()


def job_of(settings, train=None, **algorithm):
    usual = {"kl_coef": 0.0, "old_logprobs": "sampler", "clip": CLIP, "dual_clip": 1e9, "max_mismatch": 9.0}
    return resolve(settings, algorithm=usual | algorithm, train={"batch": 16} | (train or {}))


LAYOUTS = [
    (1, {}, True),
    (3, {"micro_tokens": 20}, True),
    (4, {"micro_batch": 4}, True),
    (5, {"micro_tokens": 30}, False),
]


@pytest.mark.parametrize(("ranks", "train", "packed"), LAYOUTS)
@pytest.mark.parametrize(
    ("advantage", "loss"), [("grpo", "ppo"), ("dr_grpo", "ppo"), ("grpo", "gspo"), ("rloo", "cispo")]
)
@pytest.mark.long
def test_every_way_of_averaging_gives_the_plain_gradient(settings, advantage, loss, ranks, train, packed):
    job = job_of(settings, train, advantage=advantage, loss=loss)
    episodes = ragged_episodes()
    metrics, gradient = SimulatedRanks(job, Ppo(job), ranks, packed).take_step(episodes)

    model = plain_model(job)
    expected = plain_loss(job, model, episodes)
    assert_close(gradient, torch.autograd.grad(expected, list(model.parameters())), rtol=1e-3, atol=1e-5)
    if advantage != "dr_grpo":  # the metric is always a mean over tokens
        assert metrics["policy/loss"] == pytest.approx(expected.item(), abs=1e-5)

    ratios = torch.cat([(plain_log_prob(model, one) - torch.tensor(one.logprobs)).exp() for one in episodes])
    assert metrics["policy/skipped"] == 0  # so few tokens are all needed for the gap
    assert metrics["policy/ratio"] == pytest.approx(ratios.mean().item(), abs=1e-5)
    assert metrics["rollout/gap"] == pytest.approx(ratios.log().abs().mean().item(), abs=1e-5)
    assert metrics["policy/clipped"] > 0


@pytest.mark.parametrize(("ranks", "train", "packed"), LAYOUTS)
def test_sft_counts_each_token_once(settings, ranks, train, packed):
    job = job_of(settings, train)
    episodes = ragged_episodes()
    metrics, gradient = SimulatedRanks(job, Sft(job), ranks, packed).take_step(episodes)

    model = plain_model(job)
    expected = -torch.cat([plain_log_prob(model, one) for one in episodes]).mean()
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert_close(gradient, torch.autograd.grad(expected, list(model.parameters())), rtol=1e-3, atol=1e-5)


def test_a_loss_gets_padded_tables_and_what_it_returns_for_the_padding_does_not_count(settings, monkeypatch):
    def unmasked(log_prob, response_mask, entropy):
        assert log_prob.shape == response_mask.shape == entropy.shape and log_prob.dim() == 2
        assert torch.equal(entropy > 0, response_mask)
        return log_prob * 0 + 1

    monkeypatch.setitem(losses.POLICY_LOSSES, "ppo", losses.PolicyLoss(unmasked))
    job = job_of(settings, advantage="grpo")
    metrics, _ = SimulatedRanks(job, Ppo(job), 3, packed=True).take_step(ragged_episodes())
    assert metrics["policy/loss"] == pytest.approx(1)


@pytest.mark.parametrize(
    "algorithm",
    [
        {"advantage": "gae", "gamma": 0.9, "lam": 0.8, "overlong_tokens": 3},
        {"advantage": "reinforce++", "gamma": 0.9, "entropy_coef": 0.1},
        {"advantage": "dr_grpo", "kl_coef": 0.0},
        {"advantage": "grpo", "loss": "gspo", "clip": 0.01},
    ],
    ids=lambda algorithm: algorithm["advantage"],
)
def test_splitting_episodes_changes_no_metric_of_a_whole_step(settings, algorithm):
    train = {"batch": 8, "ppo_epochs": 2, "micro_batch": 2, "lr": 1e-3}
    job = resolve(settings, algorithm=algorithm | {"max_mismatch": 9.0}, train=train)

    def take_step(episodes):
        workers = workers_of(job)
        workers.exact = False
        ppo = Ppo(job)
        prepared = ppo.prepare(workers, RolloutBatch(episodes), 1, 1, np.random.default_rng(0))
        return ppo.update(workers, prepared) | summarize(episodes)

    whole = ragged_episodes(most_sequences=1)
    some_split = [split(one) if index % 3 else one for index, one in enumerate(whole)]
    assert take_step(some_split) == pytest.approx(take_step(whole), rel=1e-3, abs=1e-5)


def test_minibatches_hold_each_episode_once_and_are_about_equal():
    episodes = ragged_episodes()
    minibatches = RolloutBatch(episodes).minibatches(4, np.random.default_rng(0))
    assert [len(indices) for indices in minibatches] == [4, 3, 3, 3]

    shuffled = [index for indices in minibatches for index in indices]
    assert sorted(shuffled) == list(range(len(episodes)))
    groups = [episodes[index].group for index in shuffled]
    assert groups == sorted(groups, key=groups.index)  # each group's episodes are neighbours


def test_metrics_and_held_out_scores_go_by_group_id():
    episodes = ragged_episodes()
    scores = [[score for score in group if score is not None] for group in GROUPS.values()]
    metrics = summarize(episodes)
    assert metrics["reward/mean"] == pytest.approx(sum(map(sum, scores)) / sum(map(len, scores)))
    assert metrics["reward/no_signal"] == 2 / 5
    assert metrics["response/tokens"] == sum(len(own.places) for one in episodes for own in one.sequences)

    found = score_set(episodes, 4)
    assert found["prompts"] == len(GROUPS)
    assert found["reward"] == pytest.approx(fmean(map(fmean, scores)))


def test_a_step_with_no_score_has_no_advantage():
    episodes = [episode([1, 2], [1], 0, Grade(None)), episode([1, 3], [1], 0, Grade(None))]
    assert not advantages_from_scores(episodes, "grpo").any()
