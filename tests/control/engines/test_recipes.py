"""The keys of today's recipes mean the same in verl and OpenRLHF, or are refused, and `import` finds them."""

import json
import subprocess
import sys
import tomllib

import pytest

from clusterctl.common.config.load import read_toml
from clusterctl.control.engines import dialects
from clusterctl.control.engines.verl.rules import ACTOR
from clusterctl.errors import BadInput
from tests.control.convert.test_imported_options import SERVICE, VERL
from tests.control.convert.test_launch_scripts import imported
from tests.control.engines.kit import JOB, inventory, planned
from tests.lab.lab import REPO, merged

GRPO = merged(JOB, {"algorithm": {"advantage": "grpo"}})
OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg"
DEFAULTS = {
    "algorithm": {"loss": "ppo", "overlong_tokens": 0, "overlong_penalty": 1.0},
    "rollout": {"lag": 0, "refill": False, "refill_rounds": 10},
}
DAPO_EXTRA = {
    f"{ACTOR}.clip_ratio_high": 0.28,
    "algorithm.filter_groups.enable": True,
    "algorithm.filter_groups.metric": "acc",
    "reward.reward_manager.name": "dapo",
    f"+{OVERLONG}.enable": True,
    f"+{OVERLONG}.len": 128,
    f"+{OVERLONG}.penalty_factor": 0.5,
    f"+{OVERLONG}.log": False,
    "+reward.reward_kwargs.max_resp_len": 512,
}
DAPO_KEYS = {
    "algorithm": {"clip_high": 0.28, "overlong_tokens": 128, "overlong_penalty": 0.5},
    "rollout": {"refill": True},
}
DAPO_SCRIPT = VERL + " ".join(f"{name}={value}" for name, value in DAPO_EXTRA.items())
GSPO_FLAGS = (
    "--algo.advantage.estimator group_norm --rollout.n_samples_per_prompt 4 --algo.kl.init_coef 0 "
    "--actor.policy_loss_type gspo --actor.eps_clip_low_high 3e-4 4e-4 --rollout.max_new_tokens 512 "
    "--reward.overlong_buffer_len 128 --reward.overlong_penalty_factor 0.5 "
)
COMPOSE = """import json, sys
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
with initialize_config_dir(sys.path[0] + "/verl/trainer/config", version_base=None):
    print(json.dumps(OmegaConf.to_container(compose("ppo_trainer", sys.argv[1:]), resolve=True)))
"""


def options(job=GRPO, **changes):
    plan = planned(inventory(8), job, **changes)
    assert plan.problems == []
    parse = dialects.overrides if plan.launch.job.engine == "verl" else dialects.flags
    return parse(plan.demand.command)[0]


def job_of(folder, text, engine=None):
    return tomllib.loads(imported(folder, text, engine).toml())


def test_verls_own_config_takes_the_recipe():
    if not (sources := REPO / ".build/trainer-sources").exists():
        pytest.skip("run `make test-setup` first")
    job = merged(merged(JOB, DAPO_KEYS), {"engine": "verl", "algorithm": {"loss": "gspo", "clip": 0.2}})
    command = [sys.executable, "-c", f"import sys; sys.path[0] = {str(sources)!r}\n{COMPOSE}"]
    words = planned(inventory(8), job).demand.command[3:]
    config = json.loads(subprocess.run([*command, *words], capture_output=True, check=True).stdout)
    actor, reward = config["actor_rollout_ref"]["actor"], config["reward"]
    assert (actor["clip_ratio_low"], actor["clip_ratio_high"]) == (0.2, 0.28)
    assert (actor["policy_loss"]["loss_mode"], actor["loss_agg_mode"]) == ("gspo", "seq-mean-token-mean")
    assert config["critic"]["loss_agg_mode"] == "token-mean"
    assert config["trainer"]["use_v1"] and config["algorithm"]["filter_groups"]["enable"]
    assert reward["reward_manager"]["name"] == "dapo"
    assert reward["reward_kwargs"] == {
        "overlong_buffer_cfg": {"enable": True, "len": 128, "penalty_factor": 0.5, "log": False},
        "max_resp_len": 512,
    }


def test_the_keys_give_verl_what_extra_gave_it():
    assert options(engine="verl", **DAPO_KEYS) == options(engine="verl", extra=DAPO_EXTRA)
    assert (
        options(engine="verl", algorithm={"clip": 0.1}, extra=DAPO_EXTRA)[f"{ACTOR}.clip_ratio_high"] == 0.28
    )
    assert "for ever" in str(planned(inventory(8), GRPO, engine="verl", **DAPO_KEYS).warnings)


def test_the_keys_give_openrlhf_what_extra_gave_it():
    keys = DAPO_KEYS["algorithm"] | {"loss": "gspo", "clip": 0.2}
    extra = {"actor.policy_loss_type": "gspo", "actor.eps_clip_low_high": [0.2, 0.28]}
    extra |= {"reward.overlong_buffer_len": 128, "reward.overlong_penalty_factor": 0.5}
    assert options(engine="openrlhf", algorithm=keys) == options(engine="openrlhf", extra=extra)
    flags = options(engine="openrlhf", algorithm={"clip_high": 0.3}, extra={"actor.eps_clip": 0.1})
    assert flags["actor.eps_clip_low_high"] == [0.1, 0.3]


def test_gspo_takes_its_own_clips_to_both_trainers():
    assert options(engine="openrlhf", algorithm={"loss": "gspo"})["actor.eps_clip_low_high"] == [3e-4, 4e-4]
    found = options(engine="verl", algorithm={"loss": "gspo"})
    assert [found[f"{ACTOR}.clip_ratio_{side}"] for side in ("low", "high")] == [3e-4, 4e-4]


@pytest.mark.parametrize("engine", ["verl", "openrlhf"])
def test_a_key_at_its_default_only_switches_things_off(engine):
    usual, written = options(engine=engine), options(engine=engine, **DEFAULTS)
    assert usual.items() <= written.items()
    assert {written[name] for name in written.keys() - usual.keys()} <= {False, "ppo", "vanilla", "sync"}


def test_the_dapo_example_moves_to_verl():
    found = options(read_toml(REPO / "examples/dapo.toml"), engine="verl")
    assert (found[f"+{OVERLONG}.len"], found["+reward.reward_kwargs.max_resp_len"]) == (614, 3072)


GSPO, PENALTY, REFILL = {"loss": "gspo"}, {"overlong_tokens": 8}, {"refill": True}
JUDGED = {"rule": None, "model": "org/judge"}


@pytest.mark.parametrize(
    ("engine", "changes", "words"),
    [
        ("verl", {"rollout": {"lag": 1}}, "rollout.lag is 1"),
        ("verl", {"rollout": REFILL | {"refill_rounds": 3}}, "without a limit"),
        ("verl", {"rollout": REFILL, "extra": {"trainer.use_v1": False}}, "V1 trainer"),
        ("verl", {"rollout": REFILL, "reward": JUDGED}, "rollout.refill needs"),
        ("verl", {"algorithm": PENALTY, "reward": JUDGED}, "overlong_tokens needs"),
        ("verl", {"algorithm": PENALTY, "extra": {"reward.reward_manager.name": "naive"}}, "manager dapo"),
        ("verl", {"algorithm": PENALTY, "extra": {f"++{OVERLONG}.len": 9}}, "same thing"),
        ("verl", {"algorithm": PENALTY, "extra": {"+reward.reward_kwargs.max_resp_len": 9}}, "max_resp_len"),
        ("verl", {"algorithm": {"overlong_tokens": 513}}, "overlong_tokens is 513"),
        ("verl", {"algorithm": {"clip_high": 0.3}, "extra": DAPO_EXTRA}, "same thing"),
        ("verl", {"rollout": {"refill": False}, "extra": DAPO_EXTRA}, "same thing"),
        ("openrlhf", {"algorithm": {"loss": "cispo"}}, "does not have"),
        ("openrlhf", {"algorithm": GSPO | {"advantage": "gae"}}, "averages the advantages"),
        ("openrlhf", {"algorithm": GSPO | {"kl_in": "reward"}}, "averages the advantages"),
        ("openrlhf", {"algorithm": GSPO | {"mismatch_cap": 2.0}}, "changes its ratio"),
        ("openrlhf", {"algorithm": GSPO, "extra": {"actor.dual_clip": 3}}, "dual clip"),
        ("openrlhf", {"rollout": REFILL}, "mean reward"),
        ("openrlhf", {"rollout": {"refill_rounds": 3}}, "refill_rounds is 3"),
        ("openrlhf", {"rollout": {"lag": 2}}, "rollout.lag is 2"),
        ("openrlhf", {"rollout": {"lag": 0}, "extra": {"train.async_enable": True}}, "same thing"),
    ],
)
def test_what_would_mean_something_else_is_refused(engine, changes, words):
    job = merged(GRPO, changes)
    job["reward"] = {key: value for key, value in job["reward"].items() if value}
    with pytest.raises(BadInput, match=words):
        planned(inventory(8), job, engine=engine)


@pytest.mark.parametrize("engine", [None, "builtin"])
def test_a_dapo_script_becomes_keys(tmp_path, engine):
    job = job_of(tmp_path, DAPO_SCRIPT + " algorithm.filter_groups.max_num_gen_batches=4", engine)
    assert merged(job, DAPO_KEYS) == job and planned(inventory(8), job).problems == []
    assert job["rollout"].get("refill_rounds") == (engine and 4)
    assert [*job.get("extra", {})] == ([] if engine else ["algorithm.filter_groups.max_num_gen_batches"])


@pytest.mark.parametrize(
    "more",
    [
        "",
        "+reward.reward_kwargs.max_resp_len=400",
        f"+{OVERLONG}.enable=False",
        f"+{OVERLONG}.log=True",
        "reward.reward_manager.name=naive",
        "algorithm.filter_groups.metric=reward",
        "trainer.use_v1=False",
        f"{ACTOR}.policy_loss.loss_mode=cispo {ACTOR}.clip_ratio_low=10",
        f"{ACTOR}.policy_loss.loss_mode=gspo {ACTOR}.loss_agg_mode=seq-mean-token-mean",
        f"{ACTOR}.policy_loss.loss_mode=sapo {ACTOR}.loss_agg_mode=seq-mean-token-mean",
    ],
)
def test_verl_gets_from_an_imported_job_what_its_script_gave(tmp_path, more):
    written = DAPO_EXTRA | dialects.overrides(more.split())[0]
    found = {"reward.reward_manager.name": "naive"} | options(job_of(tmp_path, f"{DAPO_SCRIPT} {more}"))
    assert {name: found.get(name) for name in written} == written


def test_an_imported_gspo_keeps_what_its_script_left_to_the_trainer(tmp_path):
    text = VERL + f"{ACTOR}.policy_loss.loss_mode=gspo"
    found = options(job_of(tmp_path, text))
    names = ("loss_agg_mode", "clip_ratio_low", "clip_ratio_high")
    assert [found[f"{ACTOR}.{name}"] for name in names] == ["token-mean", 0.2, 0.2]
    flags = options(job_of(tmp_path, SERVICE + GSPO_FLAGS.replace("--actor.eps_clip_low_high 3e-4 4e-4", "")))
    assert flags["actor.eps_clip"] == 0.2 and "actor.eps_clip_low_high" not in flags
    assert "loss_agg_mode = token-mean" in str(imported(tmp_path, text, "builtin").dropped)


@pytest.mark.parametrize("engine", [None, "builtin", "verl"])
def test_openrlhfs_flags_become_keys(tmp_path, engine):
    job = job_of(tmp_path, SERVICE + GSPO_FLAGS, engine)
    keys = {"loss": "gspo", "clip": 3e-4, "clip_high": 4e-4, "overlong_tokens": 128, "overlong_penalty": 0.5}
    assert keys.items() <= job["algorithm"].items() and planned(inventory(8), job).problems == []


def test_openrlhfs_own_gspo_and_filter_stay_flags(tmp_path):
    text = SERVICE + GSPO_FLAGS + "--algo.kl.init_coef 0.1 --algo.dynamic_filtering_enable"
    job = job_of(tmp_path, text)
    assert "loss" not in job["algorithm"] and "refill" not in job["rollout"]
    assert (options(job)["actor.policy_loss_type"], options(job)["algo.dynamic_filtering_enable"]) == (
        "gspo",
        True,
    )
    moved = imported(tmp_path, text, "builtin")
    assert "policy_loss_type = gspo" in str(moved.dropped) and "rollout.refill" in str(moved.notes)
