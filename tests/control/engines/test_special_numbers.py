"""A 0, -1 or null means to a plan and to an import what it means to the trainer."""

import pytest

from clusterctl.common.config.tasks import REFERENCE
from clusterctl.control.engines.memory.estimate import MANY_CHECKPOINTS
from clusterctl.control.engines.verl.rules import ACTOR, KEEP, MODEL, ROLLOUT
from clusterctl.errors import BadInput
from tests.control.convert.test_launch_scripts import imported
from tests.control.engines.kit import inventory, planned, script_plan

VERL = f"""python3 -m verl.trainer.main_ppo data.train_files=/data/t.parquet {MODEL}.path=org/small \\
  {ROLLOUT}.name=vllm {ACTOR}.use_dynamic_bsz=True {ACTOR}.use_kl_loss=True trainer.save_freq=10"""
PPO = """python -m openrlhf.cli.train_ppo_ray --actor.model_name_or_path org/small --ckpt.save_steps 10 \\
  --data.prompt_dataset org/prompts --reward.remote_url http://judge/score --train.colocate_all \\
  --vllm.num_engines 8"""
FLAT_PPO = """python -m openrlhf.cli.train_ppo_ray --pretrain org/small --prompt_data org/prompts \\
  --remote_rm_url http://judge/score --colocate_all_models --vllm_num_engines 8"""
SFT = """deepspeed --num_gpus 8 --module openrlhf.cli.train_sft --model.model_name_or_path org/small \\
  --data.dataset org/pairs --data.output_key answer --ckpt.save_steps 10"""
TRAINERS = pytest.mark.parametrize("launch", [PPO, SFT], ids=["ppo", "sft"])


@pytest.fixture
def demands(tmp_path):
    """Gives what a script asks for, and what the job does that it becomes. Both must fit."""

    def of(text):
        plans = script_plan(inventory(8), tmp_path, text), planned(inventory(8), imported(tmp_path, text).job)
        assert [(plan.problems, plan.fits) for plan in plans] == [([], True)] * 2
        return [plan.demand for plan in plans]

    return of


@pytest.mark.parametrize("limit", ["0", "-1", "null", "NULL", "None"])
def test_verl_keeps_every_checkpoint_without_a_positive_limit(demands, limit):
    script, job = demands(f"{VERL} {KEEP}={limit}")
    assert script.workload.checkpoints == job.workload.checkpoints > MANY_CHECKPOINTS
    assert job.options[KEEP] == job.options["trainer.max_critic_ckpt_to_keep"] == 0


def test_verl_keeps_as_many_checkpoints_as_a_positive_limit_says(demands):
    assert [demand.workload.checkpoints for demand in demands(f"{VERL} {KEEP}=3")] == [3, 3]


@pytest.mark.parametrize("off", [0, -1])
@pytest.mark.parametrize(
    "name", [f"{MODEL}.lora_rank", f"{ROLLOUT}.expert_parallel_size", "trainer.critic_warmup"]
)
def test_what_verl_takes_as_off_changes_nothing(demands, name, off):
    for usual, found in zip(demands(VERL), demands(f"{VERL} {name}={off}"), strict=True):
        assert (found.claims, found.workload) == (usual.claims, usual.workload)
        assert REFERENCE in found.workload.ranks


def test_verls_clips_of_null_are_its_clip_ratio(demands):
    clips = f"{ACTOR}.clip_ratio=0.3 {ACTOR}.clip_ratio_low=null {ACTOR}.clip_ratio_high=null"
    _, job = demands(f"{VERL} {clips}")
    found = [job.options[f"{ACTOR}.clip_ratio{side}"] for side in ("", "_low", "_high")]
    assert found == [0.3, 0.3, "null"]


@pytest.mark.parametrize(
    "option", [f"{KEEP}=many", f"{ROLLOUT}.n=0", f"{ROLLOUT}.n=null", "trainer.nnodes=0"]
)
def test_what_means_nothing_to_verl_is_refused(demands, option):
    with pytest.raises(BadInput, match="must be a whole number"):
        demands(f"{VERL} {option}")


@TRAINERS
@pytest.mark.parametrize("limit", [0, -1])
def test_openrlhf_keeps_one_checkpoint_without_a_positive_limit(demands, launch, limit):
    assert [demand.workload.checkpoints for demand in demands(f"{launch} --ckpt.max_num {limit}")] == [1, 1]


@pytest.mark.parametrize(
    ("launch", "flag"),
    [
        (PPO, "--ds.lora.rank -1"),
        (SFT, "--ds.lora.rank -1"),
        (PPO, "--data.max_images_per_prompt -1"),
        (PPO, "--rollout.vllm_generate_batch_size 0"),
    ],
)
def test_what_openrlhf_takes_as_off_changes_nothing(demands, launch, flag):
    for usual, found in zip(demands(launch), demands(f"{launch} {flag}"), strict=True):
        assert (found.claims, found.workload) == (usual.claims, usual.workload)


@pytest.mark.parametrize(
    ("text", "norms"),
    [
        (f"{PPO} --actor.max_norm 0", {"actor.max_norm": 0, "critic.max_norm": 1}),
        (f"{PPO} --critic.max_norm 0", {"actor.max_norm": 1, "critic.max_norm": 0}),
        (f"{FLAT_PPO} --max_norm 0", {"actor.max_norm": 0, "critic.max_norm": 0}),
        (f"{SFT} --max_norm -1", {"max_norm": -1}),
    ],
)
def test_openrlhfs_gradients_stay_unclipped(demands, text, norms):
    _, job = demands(text)
    assert job.options.items() >= norms.items()


@TRAINERS
@pytest.mark.parametrize("name", ["ckpt.save_steps", "eval.steps"])
def test_an_interval_that_openrlhf_would_divide_by_is_refused(tmp_path, launch, name):
    [problem] = script_plan(inventory(8), tmp_path, f"{launch} --{name} 0").problems
    assert problem.startswith(f"{name} is 0")


def test_a_verl_script_that_names_no_sampler_gets_vllm(demands):
    script, job = demands(VERL.replace(f"{ROLLOUT}.name=vllm", ""))
    assert job.options[f"{ROLLOUT}.name"] == "vllm" and "`import` makes it vllm" in script.warnings[-1]
