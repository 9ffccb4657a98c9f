"""A new row in the table of roles is all that a new kind of model needs."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from clusterctl.common.runfolder import protocol
from clusterctl.errors import Error
from clusterctl.trainer import tasks
from clusterctl.trainer.model import parking
from clusterctl.trainer.model.forward_pass import ForwardPass
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.sampling import transformers
from clusterctl.trainer.workers import role_table, zero_stage
from clusterctl.trainer.workers.learner import TokenLoss
from clusterctl.trainer.workers.role_table import POLICY, Head, Role, WeightSource
from clusterctl.trainer.workers.worker_groups import Workers
from tests.trainer import tiny
from tests.trainer.inprocess import LocalSlots, resolve, train
from tests.trainer.workers.test_stage_choice import job_of, learners

PROMPT = [3, 4, 5]
RESPONSE = [6, 7, 8, 9]
PACKS = [Pack.of([(PROMPT, RESPONSE)])]


@pytest.fixture
def other_model(tmp_path, monkeypatch):
    """Adds a frozen "teacher" and a trained "rater", from a model of another family and width."""
    folder = tmp_path / "other"
    tiny.save_model(folder, "qwen2", hidden_size=64)

    def weights(job):
        return WeightSource(f"node:{folder}")

    teacher = Role("teacher", weights, trained=False, head=Head.LOGPROBS)
    rater = Role("rater", weights, trained=True, head=Head.SCALAR, learning_rate_key="rater.lr")
    monkeypatch.setattr(role_table, "ROLES", [*role_table.ROLES, teacher, rater])
    return folder


def rate_everything_one(role, model, pack):
    ratings = model(pack)
    return TokenLoss((ratings - 1) ** 2, ratings, {"loss": (ratings - 1) ** 2})


def start(job, roles, loss=rate_everything_one):
    return Workers(job, LocalSlots(job), transformers, [tiny.END], roles, loss)


def output_of(workers, role):
    [[output]] = workers.start_forward(role, [PACKS])()
    return output


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}, {"zero_stage": 3}], ids=str)
def test_a_frozen_role_gives_its_own_models_logprobs_also_after_parking(settings, other_model, changes):
    workers = start(resolve(settings, train=changes), [POLICY, "teacher"])
    expected = tiny.plain_logprobs(AutoModelForCausalLM.from_pretrained(other_model), PROMPT, RESPONSE)
    found = output_of(workers, "teacher")
    torch.testing.assert_close(found, expected)
    assert not torch.allclose(found, output_of(workers, POLICY), atol=0.01)

    [learner] = workers.learners.members
    assert list(learner.trained) == [POLICY]
    teacher_bytes = sum(tensor.nbytes for tensor in parking.frozen_tensors(learner._networks()[-1]))
    assert learner.start_parking() >= teacher_bytes > 0
    assert torch.equal(output_of(workers, "teacher"), found)


def test_a_trained_role_with_a_scalar_head_learns_and_leaves_the_engines_weights_current(
    settings, other_model
):
    workers = start(resolve(settings), [POLICY, "rater"])
    workers.stale = False
    assert output_of(workers, "rater").tolist() == [0] * len(RESPONSE)
    workers.start_update("rater", [PACKS], len(RESPONSE), 1e-2)()
    assert output_of(workers, "rater").min() > 0
    assert not workers.stale


def test_an_update_that_diverges_names_the_roles_own_key(settings, other_model):
    def infinite(role, model, pack):
        ratings = model(pack)
        return TokenLoss(ratings, ratings, {"loss": ratings + torch.inf})

    workers = start(resolve(settings), [POLICY, "rater"], infinite)
    with pytest.raises(Error, match=r"the rater's loss or gradient is not finite; lower rater\.lr"):
        workers.start_update("rater", [PACKS], 1, 1e-2)()


class PpoWithRater(Ppo):
    """PPO that also holds the teacher, and takes a step of the rater."""

    def __init__(self, job):
        super().__init__(job)
        self.roles = [*self.roles, "teacher", "rater"]

    def update(self, workers, prepared):
        workers.start_update("rater", [PACKS], len(RESPONSE), 1e-3)()
        return super().update(workers, prepared)

    def loss(self, role, model, pack):
        if role == "rater":
            return rate_everything_one(role, model, pack)
        return super().loss(role, model, pack)


@pytest.mark.long
def test_a_checkpoint_has_each_trained_role_and_restores_it(settings, other_model, tmp_path, monkeypatch):
    monkeypatch.setitem(tasks.OBJECTIVES, "ppo", PpoWithRater)

    def ratings_after(steps, folder, how=protocol.FRESH):
        job = resolve(settings, train={"steps": steps}, checkpoint={"every": 1})
        [learner] = train(job, folder, how).groups["learner"].members
        return learner.forward(PACKS, "rater")[0]

    halfway = ratings_after(1, tmp_path / "resumed")
    files = (tmp_path / "resumed" / protocol.CHECKPOINTS).glob("step-*/*.safetensors")
    assert sorted(file.stem for file in files) == ["critic", "policy", "rater"]

    resumed = ratings_after(2, tmp_path / "resumed", protocol.RESUME)
    assert torch.equal(resumed, ratings_after(2, tmp_path / "unbroken"))
    assert not torch.equal(resumed, halfway)


def test_no_role_gets_packed_sequences_if_one_cannot_read_them(settings, other_model):
    workers = start(resolve(settings), [POLICY, "teacher"])
    packed = workers.forward_pass
    assert packed.packed

    padded = ForwardPass(why_not_packed="it has recurrent layers")
    workers.learners.members[0].forward_passes["teacher"] = padded
    assert workers._common_forward_pass(packed) == padded


def test_the_choice_of_a_zero_stage_counts_each_roles_own_size(settings, other_model):
    parameters = AutoModelForCausalLM.from_pretrained(other_model).num_parameters()
    ranks = learners(5 * parameters)  # room for the small policy at stage 1, but not for the teacher too
    assert zero_stage.with_fitting_stage(job_of(settings), ranks, [POLICY]).train.zero_stage == 1
    assert zero_stage.with_fitting_stage(job_of(settings), ranks, [POLICY, "teacher"]).train.zero_stage > 1
