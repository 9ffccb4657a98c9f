"""What runs inside OpenRLHF and verl. They save and evaluate only at intervals, so those are set to 1.

After a save for `stop`, the trainer says so and waits for the bridge to end it, so that no later checkpoint
is half written.
"""

import math
import os
import runpy
import sys
import threading
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from clusterctl.node import files
from clusterctl.runner import protocol
from clusterctl.runner.tail import Tail

SAVED = "clusterctl: saved on request"
STEP = "clusterctl: step "
SFT_METRICS = ("loss", "aux_loss", "lr", "grad_norm", "time/step")
HOLD_SECONDS = 600
FORWARD_SECONDS = 15
ENTRY_POINTS: dict[str, dict[str, str]] = {  # with OpenRLHF's classes that decide when to save
    "openrlhf.cli.train_ppo_ray": {"ppo_trainer": "PPOTrainer", "ppo_trainer_async": "TrainingActor"},
    "openrlhf.cli.train_sft": {"sft_trainer": "SFTTrainer"},
    "verl.trainer.main_ppo": {},
}


def wrapped(command: list[str], steps: int | None) -> list[str]:
    """Has `python -m` or `deepspeed --module` run the trainer's entry point through this module."""
    at = next((index for index, word in enumerate(command) if word in ENTRY_POINTS), None)
    return command if at is None else [*command[:at], __name__, str(steps or 0), *command[at:]]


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


def _hook(trainer: Any, stop: Path, last_step: int) -> None:
    """Into the method that OpenRLHF calls after each step: in PPO's controller, or in each rank of SFT."""
    usual, clock = trainer.save_logs_and_checkpoints, [time.monotonic()]

    def after_step(self: Any, *args: Any, **options: Any) -> None:
        from torch import distributed

        step = next((arg for arg in args if isinstance(arg, int)), -1)
        values = next((arg for arg in args if isinstance(arg, dict)), {})
        settings, asked, speaks = self.strategy.args, stop.exists() and step != last_step, True
        if distributed.is_initialized():  # a save is collective, and one rank may see the file first
            mine = {"asked": float(asked), "loss": values.get("loss_mean", math.nan)}
            shared = self.strategy.all_reduce(mine)
            asked, speaks = shared["asked"] > 0, distributed.get_rank() == 0
            row = values | {"loss": shared["loss"], "time/step": time.monotonic() - clock[0]}
            shown = (f"{name}={row[name]}" for name in SFT_METRICS if name in row)
            print(f"\n{STEP}{step} {' '.join(shown)}\n" * speaks, end="", flush=True)
        if asked:
            settings.ckpt.save_steps = 1
        if step == last_step:
            settings.eval.steps = 1
        usual(self, *args, **options)
        clock[0] = time.monotonic()
        if asked:
            hold(speaks)

    trainer.save_logs_and_checkpoints = after_step


def _adapt(module_name: str, name: str, last_step: int) -> None:
    import ray

    module = import_module(f"openrlhf.trainer.{module_name}")
    found = getattr(module, name)
    trainer = getattr(found, "__ray_actor_class__", found)
    _hook(trainer, Path(os.environ[protocol.RUN_DIR], protocol.STOP), last_step)
    if trainer is not found:  # an actor class has copies of the methods, which Ray sends to the actor
        setattr(module, name, ray.remote(trainer))


def await_last_line(metrics: Path, last_step: int) -> None:
    """An actor prints the steps, and a driver that ends gives Ray only 0.5 s to forward what is left."""
    deadline, rows = time.monotonic() + FORWARD_SECONDS, Tail(partial(files.read, str(metrics)))
    while time.monotonic() < deadline and not any(row and row["step"] == last_step for row in rows.new()):
        time.sleep(0.2)


def main() -> None:
    import ray

    at = next(index for index, word in enumerate(sys.argv) if word in ENTRY_POINTS)
    last_step, entry = int(sys.argv[at - 1]), sys.argv[at]
    del sys.argv[at - 1 : at + 1]  # DeepSpeed has put --local_rank before them
    for module, name in ENTRY_POINTS[entry].items():
        try:
            _adapt(module, name, last_step)
        except (ImportError, AttributeError) as error:
            print(f"{protocol.WARNING}this OpenRLHF may not save on `stop`: {error}", flush=True)
    runpy.run_module(entry, run_name="__main__", alter_sys=True)
    if ray.is_initialized():
        await_last_line(Path(os.environ[protocol.RUN_DIR], protocol.METRICS), last_step)


if __name__ == "__main__":
    main()
