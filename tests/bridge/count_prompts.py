"""Builds OpenRLHF's own actors from its source, without Ray or a GPU, and counts the prompts that they load.

`count_prompts.py FOLDER FLAG...` starts the hooks as the bridge does, and pickles the two actors that load
data as Ray does. It then forgets OpenRLHF's modules, as an actor's new process has none that is hooked.
"""

import json
import runpy
import sys
from argparse import Namespace
from importlib import import_module
from unittest.mock import MagicMock

from ray import cloudpickle
from torch.utils.data import DataLoader

from clusterctl.bridge import hooks

NEED_GPUS = (
    *("trainer.ppo_utils", "trainer.ppo_utils.experience", "trainer.ppo_utils.experience_maker"),
    *("trainer.ppo_utils.kl_controller", "trainer.ppo_utils.samples_generator"),
    *("trainer.ray", "trainer.ray.launcher", "trainer.ray.vllm_engine"),
    *("utils", "utils.deepspeed", "utils.logging_utils", "utils.utils"),
)
ACTORS = {"ppo_trainer": "PPOTrainer", "ppo_trainer_async": "GenerateSamplesActor"}


class Absent:
    """Stands in for a module that needs GPUs, and for all that it holds."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *_, **__):
        return self


def forget_openrlhf():
    for name in [name for name in sys.modules if name.split(".")[0] == "openrlhf"]:
        del sys.modules[name]
    sys.modules.update({f"openrlhf.{name}": Absent() for name in NEED_GPUS})


def strategy(folder, limit):
    found = MagicMock()
    found.setup_dataloader = lambda prompts, *_, **__: DataLoader(prompts)
    found.args.eval = Namespace(dataset=f"{folder}/eval.jsonl", split="train", steps=1)
    found.args.data = Namespace(
        prompt_dataset=f"{folder}/train.jsonl",
        prompt_split="train",
        prompt_probs=None,
        max_samples=limit,
        input_key="input",
        input_template=None,
        dataloader_num_workers=0,
        disable_fast_tokenizer=False,
    )
    return found


def count(sent, settings):
    actor = object.__new__(cloudpickle.loads(sent))
    groups = [MagicMock()] * (5 if type(actor).__name__ == "PPOTrainer" else 1)
    locks = dict.fromkeys(("vllm_lock", "rollout_queue", "rollout_slots"))
    actor.__init__("model", settings, *groups, **locks)
    return [len(actor.prompts_dataloader), len(actor.eval_dataloader), settings.args.data.max_samples]


def main():
    folder, *flags = sys.argv[1:]
    forget_openrlhf()
    runpy.run_module = lambda *_, **__: None
    sys.argv = [hooks.__file__, "1", hooks.OPENRLHF_PPO, *flags]
    hooks.main()
    sent = []
    for module, name in ACTORS.items():
        actor = getattr(import_module(f"openrlhf.trainer.{module}"), name)
        sent.append(cloudpickle.dumps(actor.__ray_metadata__.modified_class))
    forget_openrlhf()
    limit = int(flags[flags.index("--data.max_samples") + 1])
    print(json.dumps([count(actor, strategy(folder, limit)) for actor in sent]))


if __name__ == "__main__":
    main()
