"""Patches OpenRLHF and verl from inside their processes, so that they save a checkpoint on `stop`.

Both trainers save and evaluate only at intervals, so a hook sets the interval to 1 when a save or an
evaluation is due. After saving for `stop`, the trainer prints a marker line and waits for the bridge to end
it, so that no later checkpoint is left half written. OpenRLHF is also made to evaluate after its last step,
and on all of the evaluation data.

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
    """Rewrites a `python -m` or `deepspeed --module` command to start the trainer through this module."""
    for index, word in enumerate(command):
        if word in ENTRY_POINTS:
            return [*command[:index], __name__, str(steps or 0), *command[index:]]
    return command


def _unsupported(package: str, part: str) -> RuntimeError:
    """Reports to the bridge that a package lacks a part that the hooks need, and returns an error."""
    message = f"this {package} lacks {part}, which clusterctl needs; install the tested {package} "
    message += TESTED[package]
    print(f"\n{UNSUPPORTED}{json.dumps(message)}", flush=True)
    return RuntimeError(message)


def _require(package: str, owner: Any, *names: str) -> None:
    """Ends the run unless `owner` has all the named private attributes of the trainer.

    Without this check, setting an attribute that the package no longer reads would silently do nothing.
    """
    for name in names:
        try:
            attrgetter(name)(owner)
        except AttributeError:
            raise _unsupported(package, name) from None


def hold(announce: bool = True) -> None:
    """Blocks the trainer until the bridge ends it. With `announce`, first prints that it has saved."""
    if announce:
        print(f"\n{SAVED}", flush=True)
    time.sleep(HOLD_SECONDS)


class VerlCallback:
    """Makes verl save a checkpoint when the run's stop file appears, and then pause.

    verl loads it as `trainer.checkpoint_callback_class`, and gives it the same config object as the training
    loop has.
    """

    def __init__(self, config: Any) -> None:
        _require("verl", config, "trainer.save_freq")
        self._settings = config.trainer
        self._asked = False
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        """Waits for the run's stop file, and then tells verl to save after every step."""
        while not Path(self._settings.stop_file).exists():
            time.sleep(0.2)
        self._asked = True
        self._settings.save_freq = 1

    def on_save(self, trainer: Any, async_save: bool = False, **_: Any) -> None:
        """Called by verl after each checkpoint. After a stop request, pauses verl at its next step."""
        if self._asked and not async_save:
            _require("verl", trainer, "on_step_begin")
            trainer.on_step_begin = hold  # not at once, since verl has yet to log this step


def _hook(trainer: Any, stop: Path, last_step: int) -> None:
    """Patches an OpenRLHF trainer class to save when the file `stop` exists, and to evaluate at the end.

    It wraps the method that OpenRLHF calls after each step, in PPO's controller or in each rank of SFT.
    """
    _require("openrlhf", trainer, "save_logs_and_checkpoints")
    original = trainer.save_logs_and_checkpoints
    step_started = time.monotonic()

    def after_step(self: Any, *args: Any, **options: Any) -> None:
        nonlocal step_started
        from torch import distributed

        _require("openrlhf", self, "strategy.args.ckpt.save_steps", "strategy.args.eval.steps")
        step = next((arg for arg in args if isinstance(arg, int)), None)
        if step is None:
            raise _unsupported("openrlhf", "the step as an argument of save_logs_and_checkpoints")
        values = next((arg for arg in args if isinstance(arg, dict)), {})
        settings = self.strategy.args

        stop_requested = stop.exists() and step != last_step
        is_first_rank = True
        if distributed.is_initialized():  # all ranks must save together, and one may see the file first
            _require("openrlhf", self, "strategy.all_reduce")
            if "loss_mean" not in values:
                raise _unsupported("openrlhf", "loss_mean among a step's logs")
            shared = self.strategy.all_reduce({"asked": float(stop_requested), "loss": values["loss_mean"]})
            stop_requested = shared["asked"] > 0
            is_first_rank = distributed.get_rank() == 0
            if is_first_rank:
                row = values | {"loss": shared["loss"], "time/step": time.monotonic() - step_started}
                metrics = [f"{name}={row[name]}" for name in SFT_METRICS if name in row]
                print(f"\n{STEP}{step} {' '.join(metrics)}\n", end="", flush=True)

        if stop_requested:
            settings.ckpt.save_steps = 1
        if step == last_step:
            settings.eval.steps = 1
        original(self, *args, **options)

        step_started = time.monotonic()
        if stop_requested:
            hold(is_first_rank)

    trainer.save_logs_and_checkpoints = after_step


def _trainer_module(name: str) -> ModuleType:
    """Imports openrlhf.trainer.NAME, and ends the run if this OpenRLHF has no such module."""
    try:
        return import_module(f"openrlhf.trainer.{name}")
    except ModuleNotFoundError as error:
        if str(error.name).startswith("openrlhf."):
            raise _unsupported("openrlhf", str(error.name)) from None
        raise


def _hook_datasets() -> None:
    """Patches OpenRLHF so that `data.max_samples` limits only the training data, not the evaluation data."""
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
    """Installs the after-step hook in one of OpenRLHF's trainer classes, which may be a Ray actor class."""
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
    """Waits a limited time for the last step's metrics to appear in metrics.jsonl.

    The metrics come from a Ray actor's output, and an exiting driver gives Ray only 0.5 s to forward that.
    """
    deadline = time.monotonic() + FORWARD_SECONDS
    rows = Tail(partial(file_io.read, str(metrics)))
    while time.monotonic() < deadline:
        if any(row and row["step"] == last_step for row in rows.new()):
            return
        time.sleep(0.2)


def main() -> None:
    """Installs the hooks and runs the trainer. The arguments are LAST_STEP MODULE and the trainer's own."""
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
