"""Writes checkpoints while training goes on, and exports the policy."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from clusterctl.common.config import sources
from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.records import note, warn
from clusterctl.node.runs import run_models
from clusterctl.trainer import checkpoints
from clusterctl.trainer.model import lora
from clusterctl.trainer.rollout.position import DataPosition
from clusterctl.trainer.rollout.prompt_set import PromptSet
from clusterctl.trainer.snapshot import Snapshot
from clusterctl.trainer.workers.file_writers import FileWriters
from clusterctl.trainer.workers.learner import Learner
from clusterctl.trainer.workers.learner_files import ADAPTER, NF4_BASE, WEIGHTS
from clusterctl.trainer.workers.roles import Workers


class Saver:
    def __init__(self, store: checkpoints.Checkpoints, prompts: PromptSet, workers: Workers) -> None:
        self.store = store
        self.prompts = prompts
        self.workers = workers
        self.job = prompts.job
        self.thread = ThreadPoolExecutor(1, "saving")
        self.writing: Future[None] | None = None
        self.writers: dict[str, FileWriters] = {}  # by the name of their group
        self.scores: dict[int, float] = {}  # of the best policies, with one that is being written
        self.adapter_config = self.job.train.lora_rank and workers.learners.run(Learner.adapter_config)[0]

    def resume_ranking(self, checkpoint: checkpoints.SavedCheckpoint) -> None:
        has_changed = checkpoint.data and checkpoint.data["ranking"] != self.prompts.record["ranking"]
        if (
            has_changed
            and self.job.checkpoint.keep
            and (folder := self.store.set_best_aside(checkpoint.step))
        ):
            warn(
                "checkpoint.score, its rows or the reward have changed, so the ranking starts anew; "
                f"the best policies so far are in {protocol.CHECKPOINTS}/{folder.name}"
            )

    def is_writing(self) -> bool:
        return bool(self.writing and not self.writing.done())

    def would_keep(self, step: int, score: float | None) -> bool:
        """Tells, with no wait for a save in progress, whether this score is among the best."""
        wanted = self.job.checkpoint
        if wanted.keep and not self.is_writing():
            self.scores = self.store.scores()
        scores = self.scores | {step: score} if score is not None else {}
        return checkpoints.is_among_best(step, scores, wanted.keep, wanted.order)

    def start(self, step: int, position: DataPosition, roles: list[str], score: float | None) -> None:
        """Starts a checkpoint, and returns once training may go on.

        A `score` ranks its policy. With no `roles` that is all, for a step that has its checkpoint.
        """
        self.wait()
        wanted, start = self.job.checkpoint, time.monotonic()
        best = self.would_keep(step, score)
        if score is not None:
            self.scores[step] = score
        rounded = [NF4_BASE] if self.job.model.quantization else []
        exports = [WEIGHTS, *rounded, *[ADAPTER] * bool(self.adapter_config)] if best else []
        snapshot = self._snapshot(exports + roles, self.store.folder)

        def export(folder: Path) -> None:
            self.export(folder, snapshot)
            if self.adapter_config:
                self.export_adapter(folder / protocol.ADAPTER, snapshot)

        def write() -> None:
            if score is not None:
                self.store.offer(step, score, wanted.keep, wanted.order, export)
            states = {role: partial(snapshot.write, role) for role in roles}
            if states:
                self.store.save(step, position.drawn, states, position.untrained, self.prompts.record)
                note(f"saved the checkpoint of step {step} in {time.monotonic() - start:.1f} s")
            if score is not None:
                self.store.prune(wanted.keep, wanted.order)

        self.writing = self.thread.submit(write)
        self.writing.add_done_callback(lambda _: snapshot.taken.set())
        snapshot.taken.wait()  # every call to a learner has a deadline
        self.check()

    def _snapshot(self, files: list[str], folder: Path) -> Snapshot:
        """A group's first file finds out which of its ranks reach `folder`."""
        groups = {what: self.workers.holder(what) for what in files}
        for group in groups.values():
            if group.name not in self.writers:
                self.writers[group.name] = FileWriters(group, self.workers.slots, folder)
        return Snapshot(self.workers, {what: self.writers[group.name] for what, group in groups.items()})

    def take_over_workers(self) -> None:
        """Takes the learners from the step under way, which is abandoned."""
        self.workers = self.workers.take_over()

    def check(self) -> None:
        """Raises the error of a save that has failed."""
        if self.writing and self.writing.done():
            self.wait()

    def wait(self) -> None:
        if self.writing:
            self.writing.result()

    def close(self) -> None:
        """Lets a save in progress end, whatever has ended the run."""
        self.thread.shutdown()

    def export(self, folder: Path, snapshot: Snapshot | None = None) -> None:
        """Writes the policy in the form that transformers loads."""
        self.prompts.save_settings(folder, "float32" if self.adapter_config else self.workers.dtype)
        self._write(WEIGHTS, folder / "model.safetensors", snapshot)
        if self.job.model.quantization:
            (folder / run_models.NF4_BASE).parent.mkdir()
            self._write(NF4_BASE, folder / run_models.NF4_BASE, snapshot)

    def export_adapter(self, folder: Path, snapshot: Snapshot | None = None) -> None:
        """Writes the LoRA adapter in the form that peft and vLLM load."""
        config: Any = self.adapter_config
        if not config.base_model_name_or_path:  # an adapter that went on from another has the base of that
            source, config.revision = sources.split_revision(self.job.model.path)
            base = sources.local_path(source) or source.removeprefix(sources.MODELSCOPE)
            config.base_model_name_or_path = str(base)
        config.inference_mode = True
        config.save_pretrained(folder)
        self._write(ADAPTER, folder / lora.WEIGHTS_FILE, snapshot)

    def _write(self, what: str, file: Path, snapshot: Snapshot | None) -> None:
        """With no snapshot, it is what the learners hold now."""
        (snapshot or self._snapshot([what], file.parent)).write(what, file)
