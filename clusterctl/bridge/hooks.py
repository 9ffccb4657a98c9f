"""Runs inside OpenRLHF and verl, so that they save on `stop` and OpenRLHF evaluates in full.

Both save and evaluate only at intervals, so a hook sets the interval to 1 when the time has come. After a
save for `stop`, the trainer reports it and waits for the bridge to end it, so that no later checkpoint is
half written. OpenRLHF is also made to evaluate after its last step, and on all of the evaluation data.
The hooks use private parts of the trainers, and end the run if one of those is missing.
"""

import copy
import json
import os
import runpy
import sys
import threading
import time
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.tail import Tail
from clusterctl.node.files import file_io

# Protocol, not to be reworded: the bridge looks for these three markers in the trainer's output.
SAVED = "clusterctl: saved on request"
STEP = "clusterctl: step "
UNSUPPORTED = "clusterctl: cannot hook into the trainer: "  # the bridge ends the run at this line
TESTED = {"openrlhf": "0.11.2", "verl": "0.9.1", "ray": "2.61"}
SFT_METRICS = ("loss", "aux_loss", "lr", "grad_norm", "time/step")
HOLD_SECONDS = 600
FORWARD_SECONDS = 15
OPENRLHF_PPO = "openrlhf.cli.train_ppo_ray"
ENTRY_POINTS: dict[str, dict[str, str]] = {  # with OpenRLHF's classes that decide when to save
    OPENRLHF_PPO: {"ppo_trainer": "PPOTrainer", "ppo_trainer_async": "TrainingActor"},
    "openrlhf.cli.train_sft": {"sft_trainer": "SFTTrainer"},
    "verl.trainer.main_ppo": {},
}


def wrapped(command: list[str], steps: int | None) -> list[str]:
    """Rewrite a `python -m` or `deepspeed --module` command to start the trainer through this module."""
    at = next((index for index, word in enumerate(command) if word in ENTRY_POINTS), None)
    return command if at is None else [*command[:at], __name__, str(steps or 0), *command[at:]]


def _unsupported(package: str, part: str) -> RuntimeError:
    message = f"this {package} lacks {part}, which clusterctl needs; install the tested {package} "
    message += TESTED[package]
    print(f"\n{UNSUPPORTED}{json.dumps(message)}", flush=True)
    return RuntimeError(message)


def _require(package: str, owner: Any, *names: str) -> None:
    """Check for private attributes. Setting one that a package no longer reads would fail in silence."""
    for name in names:
        try:
            attrgetter(name)(owner)
        except AttributeError:
            raise _unsupported(package, name) from None


def hold(speaks: bool = True) -> None:
    """Wait to be ended, after reporting the save if `speaks`."""
    if speaks:
        print(f"\n{SAVED}", flush=True)
    time.sleep(HOLD_SECONDS)


class VerlCallback:
    """verl's `trainer.checkpoint_callback_class`. It shares its config object with verl's training loop."""

    def __init__(self, config: Any) -> None:
        _require("verl", config, "trainer.save_freq")
        self._settings = config.trainer
        self._asked = False
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while not Path(self._settings.stop_file).exists():
            time.sleep(0.2)
        self._asked = True
        self._settings.save_freq = 1

    def on_save(self, trainer: Any, async_save: bool = False, **_: Any) -> None:
        if self._asked and not async_save:
            _require("verl", trainer, "on_step_begin")
            trainer.on_step_begin = hold  # not at once, since verl has yet to log this step


def _hook(trainer: Any, stop: Path, last_step: int) -> None:
    """Wrap the method that OpenRLHF calls after each step, in PPO's controller or in each rank of SFT."""
    _require("openrlhf", trainer, "save_logs_and_checkpoints")
    original, clock = trainer.save_logs_and_checkpoints, [time.monotonic()]

    def after_step(self: Any, *args: Any, **options: Any) -> None:
        from torch import distributed

        _require("openrlhf", self, "strategy.args.ckpt.save_steps", "strategy.args.eval.steps")
        step = next((arg for arg in args if isinstance(arg, int)), None)
        if step is None:
            raise _unsupported("openrlhf", "the step as an argument of save_logs_and_checkpoints")
        values = next((arg for arg in args if isinstance(arg, dict)), {})
        settings = self.strategy.args
        asked = stop.exists() and step != last_step
        speaks = True
        if distributed.is_initialized():  # a save is collective, and one rank may see the file first
            _require("openrlhf", self, "strategy.all_reduce")
            if "loss_mean" not in values:
                raise _unsupported("openrlhf", "loss_mean among a step's logs")
            shared = self.strategy.all_reduce({"asked": float(asked), "loss": values["loss_mean"]})
            asked = shared["asked"] > 0
            speaks = distributed.get_rank() == 0
            row = values | {"loss": shared["loss"], "time/step": time.monotonic() - clock[0]}
            shown = (f"{name}={row[name]}" for name in SFT_METRICS if name in row)
            print(f"\n{STEP}{step} {' '.join(shown)}\n" * speaks, end="", flush=True)
        if asked:
            settings.ckpt.save_steps = 1
        if step == last_step:
            settings.eval.steps = 1
        original(self, *args, **options)
        clock[0] = time.monotonic()
        if asked:
            hold(speaks)

    trainer.save_logs_and_checkpoints = after_step


def _trainer_module(name: str) -> ModuleType:
    try:
        return import_module(f"openrlhf.trainer.{name}")
    except ModuleNotFoundError as error:
        if str(error.name).startswith("openrlhf."):
            raise _unsupported("openrlhf", str(error.name)) from None
        raise


def _hook_datasets() -> None:
    """Keep OpenRLHF's `data.max_samples` from cutting the evaluation data as it cuts the training data."""
    module: Any = _trainer_module("ppo_trainer")
    _require("openrlhf", module, "prepare_datasets")
    original = module.prepare_datasets

    def prepare_datasets(strategy: Any, tokenizer: Any) -> tuple[Any, Any, int]:
        settings = strategy.args
        _require("openrlhf", settings, "data.max_samples", "eval.dataset", "eval.split")
        prompts, held_out, steps = original(strategy, tokenizer)
        limited = settings.data
        if held_out is None or len(held_out.dataset) < limited.max_samples:
            return prompts, held_out, steps
        settings.data = copy.copy(limited)
        settings.data.max_samples = sys.maxsize
        settings.data.prompt_dataset = settings.eval.dataset  # so as not to template all the training data
        settings.data.prompt_split = settings.eval.split
        settings.data.prompt_probs = None
        _, held_out, _ = original(strategy, tokenizer)
        settings.data = limited
        return prompts, held_out, steps

    module.prepare_datasets = prepare_datasets  # Ray sends it along with the actor classes that call it


def _hook_class(module_name: str, name: str, last_step: int) -> None:
    import ray

    module = _trainer_module(module_name)
    _require("openrlhf", module, name)
    trainer = getattr(module, name)
    is_actor = isinstance(trainer, ray.actor.ActorClass)
    if is_actor:
        _require("ray", trainer, "__ray_actor_class__")
        trainer = trainer.__ray_actor_class__
    _hook(trainer, Path(os.environ[protocol.RUN_DIR], protocol.STOP), last_step)
    if is_actor:  # an actor class has copies of the methods, which Ray sends to the actor
        setattr(module, name, ray.remote(trainer))


def await_last_line(metrics: Path, last_step: int) -> None:
    """Wait for the last step's metrics, since an exiting driver gives Ray only 0.5 s to forward them."""
    deadline = time.monotonic() + FORWARD_SECONDS
    rows = Tail(partial(file_io.read, str(metrics)))
    while time.monotonic() < deadline and not any(row and row["step"] == last_step for row in rows.new()):
        time.sleep(0.2)


def main() -> None:
    import ray

    at = next(index for index, word in enumerate(sys.argv) if word in ENTRY_POINTS)
    last_step = int(sys.argv[at - 1])
    entry = sys.argv[at]
    del sys.argv[at - 1 : at + 1]  # DeepSpeed has put --local_rank before them
    flags = {word.partition("=")[0] for word in sys.argv}
    if entry == OPENRLHF_PPO and {"--data.max_samples", "--eval.dataset"} <= flags:
        _hook_datasets()  # first, since the asynchronous trainer imports the function by name
    for module, name in ENTRY_POINTS[entry].items():
        _hook_class(module, name, last_step)
    runpy.run_module(entry, run_name="__main__", alter_sys=True)
    if ray.is_initialized():
        await_last_line(Path(os.environ[protocol.RUN_DIR], protocol.METRICS), last_step)


if __name__ == "__main__":
    main()
