"""Every resource pool of verl is counted by the plan, or refused."""

import pytest

from tests.control.convert.test_launch_scripts import imported
from tests.control.engines.kit import inventory, planned, script_plan

ROLLOUT = "actor_rollout_ref.rollout"
JUDGE = "reward.reward_model"
TEACHERS = "distillation.teacher_models"
LEARNERS = f"""python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \\
  data.train_files=/data/t.parquet actor_rollout_ref.model.path=org/small {ROLLOUT}.n=4 {ROLLOUT}.name=vllm \\
  actor_rollout_ref.actor.use_dynamic_bsz=True trainer.n_gpus_per_node=4"""
DISTIL = f"distillation.enabled=True {TEACHERS}.teacher_model.model_path=org/large"
JUDGED = f"{JUDGE}.enable=True {JUDGE}.model_path=org/judge {JUDGE}.rollout.name=vllm"
JUDGE_POOL = f"{JUDGE}.enable_resource_pool=True {JUDGE}.nnodes=1 {JUDGE}.n_gpus_per_node=2"
APART = f"trainer.v1.trainer_mode=separate_async {ROLLOUT}.nnodes=1 {ROLLOUT}.checkpoint_engine.backend=nccl"
TWO_TEACHERS = f"""distillation.enabled=True distillation.nnodes=1 +{TEACHERS}.a.num_replicas=2 \\
  +{TEACHERS}.b.num_replicas=1 +{TEACHERS}.b.inference.tensor_model_parallel_size=4"""


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        (f"{DISTIL} distillation.nnodes=1", 12),
        (f"{DISTIL} distillation.nnodes=2 distillation.n_gpus_per_node=2 trainer.use_v1=False", 8),
        ("++distillation.enabled=true ++distillation.nnodes=1", 12),
        ("distillation.nnodes=1", 4),
        (TWO_TEACHERS, 12),
        (JUDGED, 4),
        (f"{JUDGED} {JUDGE_POOL}", 6),
        (JUDGE_POOL, 6),
        (APART, 8),
        (f"{APART} trainer.use_v1=False", 4),
        (f"{DISTIL} distillation.nnodes=1 {JUDGED} {JUDGE_POOL} {APART}", 18),
    ],
)
def test_a_pool_is_counted_in_a_script_and_in_the_job_that_it_becomes(tmp_path, options, gpus):
    text = f"{LEARNERS} {options}"
    job = imported(tmp_path, text).job
    roomy = inventory(8, 8, 8, 8, 8)
    for plan in (script_plan(roomy, tmp_path, text), planned(roomy, job)):
        assert (plan.problems, plan.fits, plan.devices) == ([], True, gpus)
    assert script_plan(inventory(4), tmp_path, text).fits == (gpus == 4)
    assert planned(inventory(4), job).fits == (gpus == 4)


def test_the_learners_of_a_job_leave_room_for_its_teachers():
    extra = {"distillation.enabled": True, "distillation.nnodes": 1}
    plan = planned(inventory(8, 8), engine="verl", extra=extra)
    assert (plan.fits, plan.devices, plan.launch.job.placement.learners) == (True, 16, 8)
    assert not planned(inventory(8), engine="verl", extra=extra).fits


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (DISTIL, "needs distillation.nnodes above 0"),
        (f"{JUDGED} {JUDGE}.enable_resource_pool=True", f"needs {JUDGE}.nnodes above 0"),
        (f"{DISTIL} distillation.nnodes=1 distillation.n_gpus_per_node=3", "into teachers of 2"),
        (f"{TWO_TEACHERS} distillation.n_gpus_per_node=4", "take 8 GPUs, but their pool has 4"),
        (f"{JUDGED} {JUDGE}.rollout.tensor_model_parallel_size=8", "into reward models of 8"),
        (f"{JUDGED} {APART}", f"separate_async needs {JUDGE}.enable_resource_pool"),
        (f"{APART} {ROLLOUT}.n_gpus_per_node=1", "too few for one sampler"),
        ("'distillation={enabled:true,nnodes:1}'", "distillation is set as a whole"),
        (f"'{JUDGE}={{enable_resource_pool:true,nnodes:1}}'", f"{JUDGE} is set as a whole"),
    ],
)
def test_a_pool_that_verl_would_refuse_or_that_cannot_be_read_is_refused(tmp_path, options, words):
    [problem] = script_plan(inventory(8, 8, 8), tmp_path, f"{LEARNERS} {options}").problems
    assert words in problem


@pytest.mark.parametrize("wider", ["data_parallel_size=2", "disaggregation.enabled=True"])
def test_a_separate_sampler_needs_all_of_its_gpus_on_one_node(tmp_path, wider):
    text = f"{LEARNERS} {APART}"
    assert script_plan(inventory(4, 2, 2), tmp_path, text).outcome.verdict != "never"
    assert script_plan(inventory(4, 2, 2), tmp_path, f"{text} {ROLLOUT}.{wider}").outcome.verdict == "never"


def test_the_processes_of_the_remote_reward_manager_take_cpus(tmp_path):
    text = f"{LEARNERS} reward.reward_manager.name=remote"
    assert not script_plan(inventory(4), tmp_path, text).fits
    assert script_plan(inventory(4), tmp_path, f"{text} reward.num_workers=4").fits
