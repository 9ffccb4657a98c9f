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
from clusterctl.trainer.workers.worker_groups import Workers


class Saver:
    """Saves the learners' state in a background thread, one checkpoint at a time."""

    def __init__(self, store: checkpoints.Checkpoints, prompts: PromptSet, workers: Workers) -> None:
        self.store = store
        self.prompts = prompts
        self.workers = workers
        self.job = prompts.job
        self.thread = ThreadPoolExecutor(1, "saving")
        self.writing: Future[None] | None = None
        self.writers: dict[str, FileWriters] = {}  # by the name of their group
        self.scores: dict[int, float] = {}  # of the best policies, with one that is being written
        self.adapter_config: Any = None  # peft's, with LoRA
        if self.job.train.lora_rank:
            self.adapter_config = workers.learners.run(Learner.adapter_config)[0]

    def resume_ranking(self, checkpoint: checkpoints.SavedCheckpoint) -> None:
        """Sets the best policies aside if their scores can no longer be compared with new ones."""
        has_changed = checkpoint.data and checkpoint.data["ranking"] != self.prompts.record["ranking"]
        if not has_changed or not self.job.checkpoint.keep:
            return
        folder = self.store.set_best_aside(checkpoint.step)
        if folder:
            warn(
                "checkpoint.score, its rows or the reward have changed, so the ranking starts anew; "
                f"the best policies so far are in {protocol.CHECKPOINTS}/{folder.name}"
            )

    def is_writing(self) -> bool:
        return bool(self.writing and not self.writing.done())

    def would_keep(self, step: int, score: float | None) -> bool:
        """True if this score is among the best. It does not wait for a save in progress."""
        wanted = self.job.checkpoint
        if wanted.keep and not self.is_writing():
            self.scores = self.store.scores()
        if score is None:
            return False
        return checkpoints.is_among_best(step, self.scores | {step: score}, wanted.keep, wanted.order)

    def start(self, step: int, position: DataPosition, roles: list[str], score: float | None) -> None:
        """Starts a checkpoint, and returns once training may go on.

        With a `score`, the policy is also kept if it is among the best. With no `roles`, only that is done,
        which is for a step that already has its checkpoint.
        """
        self.wait()
        wanted = self.job.checkpoint
        start = time.monotonic()
        is_best = self.would_keep(step, score)
        if score is not None:
            self.scores[step] = score
        exports = self._exported_files() if is_best else []
        snapshot = self._snapshot(exports + roles, self.store.folder)

        def export(folder: Path) -> None:
            self.export(folder, snapshot)
            if self.adapter_config:
                self.export_adapter(folder / protocol.ADAPTER, snapshot)

        def write() -> None:
            if score is not None:
                self.store.save_if_among_best(step, score, wanted.keep, wanted.order, export)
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

    def _exported_files(self) -> list[str]:
        """Returns the learners' files that make up an exported policy, in the order of their writing."""
        files = [WEIGHTS]
        if self.job.model.quantization:
            files.append(NF4_BASE)
        if self.adapter_config:
            files.append(ADAPTER)
        return files

    def _snapshot(self, files: list[str], folder: Path) -> Snapshot:
        """Returns a snapshot of these files.

        On a group's first save, its `FileWriters` find out which of its ranks can write to `folder`.
        """
        groups = {what: self.workers.holder(what) for what in files}
        for group in groups.values():
            if group.name not in self.writers:
                self.writers[group.name] = FileWriters(group, self.workers.slots, folder)
        writers = {what: self.writers[group.name] for what, group in groups.items()}
        return Snapshot(self.workers, writers)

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
        """Waits for a save in progress, whatever has ended the run."""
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
        config = self.adapter_config
        if not config.base_model_name_or_path:  # an adapter that continues another keeps that one's base
            source, config.revision = sources.split_revision(self.job.model.path)
            base = sources.local_path(source) or source.removeprefix(sources.MODELSCOPE)
            config.base_model_name_or_path = str(base)
        config.inference_mode = True
        config.save_pretrained(folder)
        self._write(ADAPTER, folder / lora.WEIGHTS_FILE, snapshot)

    def _write(self, what: str, file: Path, snapshot: Snapshot | None) -> None:
        """Writes one file from the snapshot, or, with no snapshot, from what the learners hold now."""
        if snapshot is None:
            snapshot = self._snapshot([what], file.parent)
        snapshot.write(what, file)
