"""OpenRLHF and verl get a commit's folder wherever their options name the job's model."""

from clusterctl.bridge.hub_models import replaced
from clusterctl.control.engines.openrlhf import rules as openrlhf
from clusterctl.control.engines.verl import rules as verl

FOLDER = "/a cache/snapshots/1234"


def test_verls_paths_are_replaced_and_its_other_options_stay():
    options = {"actor_rollout_ref.model.path": "gpt2", "+critic.model.path": "gpt2@v1"}
    others = {"trainer.experiment_name": "gpt2", "reward.reward_model.model_path": "gpt2-large"}
    words = replaced(verl.words(options | others), "gpt2", FOLDER)
    assert words == verl.words(dict.fromkeys(options, FOLDER) | others)


def test_openrlhfs_paths_are_replaced_and_its_other_options_stay():
    flags, others = {"actor.model_name_or_path": "org/a-0.5B"}, {"logger.wandb.run_name": "org/a-0.5B"}
    words = replaced(openrlhf.words(flags | others), "org/a-0.5B", FOLDER)
    assert words == openrlhf.words(dict.fromkeys(flags, FOLDER) | others)
