"""Makes OpenRLHF and verl save when `stop` asks. They have only an interval, so that is set to 1.

It runs in the trainer's own processes. After the save it says so and waits for the bridge to end it,
so that no later checkpoint is half written.
"""

import os
import runpy
import sys
import threading
import time
from importlib import import_module
from pathlib import Path
from typing import Any

from clusterctl.runner import protocol

SAVED = "clusterctl: saved on request"
HOLD_SECONDS = 600
OPENRLHF_TRAINERS = {  # of each entry point: the classes that decide when to save
    "openrlhf.cli.train_ppo_ray": ("ppo_trainer.PPOTrainer", "ppo_trainer_async.TrainingActor"),
    "openrlhf.cli.train_sft": ("sft_trainer.SFTTrainer",),
}


def wrapped(command: list[str]) -> list[str]:
    """OpenRLHF has no hook, so `python -m` and `deepspeed --module` run its entry point through this one."""
    at = next((index for index, word in enumerate(command) if word in OPENRLHF_TRAINERS), None)
    return command if at is None else [*command[:at], __name__, *command[at:]]


def hold(speaks: bool = True) -> None:
    if speaks:
        print(f"\n{SAVED}", flush=True)
    time.sleep(HOLD_SECONDS)


class VerlCallback:
    """verl's `trainer.checkpoint_callback_class`. It gets the very config that the loop reads."""

    def __init__(self, config: Any) -> None:
        self._settings, self._asked = config.trainer, False
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while not Path(self._settings.stop_file).exists():
            time.sleep(0.2)
        self._asked, self._settings.save_freq = True, 1

    def on_save(self, trainer: Any, async_save: bool = False, **_: Any) -> None:
        if self._asked and not async_save:
            trainer.on_step_begin = hold  # it has yet to log this step


def _save_on_request(trainer: Any, stop: Path) -> None:
    usual = trainer.save_logs_and_checkpoints

    def after_step(self: Any, *args: Any, **options: Any) -> None:
        from torch import distributed

        ranked, asked = distributed.is_initialized(), stop.exists()
        if ranked:  # a save is collective, and the ranks may see the file at different times
            asked = self.strategy.all_reduce(float(asked), op="sum") > 0
        if asked:
            self.strategy.args.ckpt.save_steps = 1
        usual(self, *args, **options)
        if asked:
            hold(speaks=not ranked or distributed.get_rank() == 0)

    trainer.save_logs_and_checkpoints = after_step


def _adapt(module_name: str, name: str) -> None:
    import ray

    module = import_module(f"openrlhf.trainer.{module_name}")
    found = getattr(module, name)
    trainer = getattr(found, "__ray_actor_class__", found)
    _save_on_request(trainer, Path(os.environ[protocol.RUN_DIR], protocol.STOP))
    if trainer is not found:  # an actor class has copies of the methods, which Ray sends to the actor
        setattr(module, name, ray.remote(trainer))


def main() -> None:
    entry = next(word for word in sys.argv if word in OPENRLHF_TRAINERS)  # DeepSpeed puts --local_rank first
    sys.argv.remove(entry)
    for place in OPENRLHF_TRAINERS[entry]:
        try:
            _adapt(*place.split("."))
        except (ImportError, AttributeError) as error:
            print(f"{protocol.WARNING}this OpenRLHF may not save on `stop`: {error}", flush=True)
    runpy.run_module(entry, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
