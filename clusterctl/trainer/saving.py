"""Writes checkpoints while training goes on, and exports the policy."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from clusterctl.config import sources
from clusterctl.node import run_models
from clusterctl.runfolder import protocol
from clusterctl.runfolder.records import note, warn
from clusterctl.trainer import checkpoints
from clusterctl.trainer.model import lora
from clusterctl.trainer.rollout.position import DataPosition
from clusterctl.trainer.rollout.prompt_set import PromptSet
from clusterctl.trainer.workers.learner import ADAPTER, NF4_BASE, WEIGHTS, Learner
from clusterctl.trainer.workers.roles import Workers


class Snapshot:
    """Reads some of the learners' states, one file after the other, ahead of whoever writes them.

    The chunks wait in the object stores of the learners' nodes. Once the last is there, `taken` is set, and
    the weights may change. Where the stores cannot hold all, that is when the rest has been written.
    """

    def __init__(self, workers: Workers, files: list[str]) -> None:
        self.taken, self.files = threading.Event(), deque(files)
        self.chunks = self._ahead(workers, files)

    def read(self, what: str) -> Iterator[Any]:
        expected = self.files.popleft()
        assert what == expected, expected
        for fetch in iter(self.chunks.__next__, None):
            yield from fetch()

    def _ahead(self, workers: Workers, files: list[str]) -> Iterator[Callable[[], list[Any]] | None]:
        room = workers.room_for_chunks()
        held: deque[Callable[[], list[Any]] | None] = deque()  # None ends a file
        for what in files:
            for fetch in workers.copy_out(what):
                held.append(fetch)
                while len(held) > room:
                    yield held.popleft()
            held.append(None)
        self.taken.set()
        while held:
            yield held.popleft()


class Saver:
    def __init__(self, store: checkpoints.Checkpoints, prompts: PromptSet, workers: Workers) -> None:
        self.store, self.prompts, self.workers, self.job = store, prompts, workers, prompts.job
        self.thread = ThreadPoolExecutor(1, "saving")
        self.writing: Future[None] | None = None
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

    def start(self, step: int, position: DataPosition, roles: list[str], score: float | None) -> None:
        """Starts a checkpoint, and returns once training may go on.

        A `score` ranks its policy. With no `roles` that is all, for a step that has its checkpoint.
        """
        self.wait()
        wanted, start = self.job.checkpoint, time.monotonic()
        best = score is not None and self.store.would_keep(step, score, wanted.keep, wanted.order)
        rounded = [NF4_BASE] if self.job.model.quantization else []
        exports = [WEIGHTS, *rounded, *[ADAPTER] * bool(self.adapter_config)] if best else []
        snapshot = Snapshot(self.workers, exports + roles)

        def export(folder: Path) -> None:
            self.export(folder, snapshot.read)
            if self.adapter_config:
                self.export_adapter(folder / protocol.ADAPTER, snapshot.read)

        def write() -> None:
            if score is not None:
                self.store.offer(step, score, wanted.keep, wanted.order, export)
            if states := {role: snapshot.read(role) for role in roles}:
                self.store.save(step, position.drawn, states, position.untrained, self.prompts.record)
                note(f"saved the checkpoint of step {step} in {time.monotonic() - start:.1f} s")
            if score is not None:
                self.store.prune(wanted.keep, wanted.order)

        self.writing = self.thread.submit(write)
        self.writing.add_done_callback(lambda _: snapshot.taken.set())
        snapshot.taken.wait()  # every call to a learner has a deadline
        self.check()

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

    def export(self, folder: Path, read: Callable[[str], Iterator[Any]]) -> None:
        """Writes the policy in the form that transformers loads."""
        self.prompts.save_settings(folder, "float32" if self.adapter_config else self.workers.dtype)
        checkpoints.write(folder / "model.safetensors", read(WEIGHTS))
        if self.job.model.quantization:
            (folder / run_models.NF4_BASE).parent.mkdir()
            checkpoints.write(folder / run_models.NF4_BASE, read(NF4_BASE))

    def export_adapter(self, folder: Path, read: Callable[[str], Iterator[Any]]) -> None:
        """Writes the LoRA adapter in the form that peft and vLLM load."""
        config: Any = self.adapter_config
        if not config.base_model_name_or_path:  # an adapter that went on from another has the base of that
            source, config.revision = sources.split_revision(self.job.model.path)
            base = sources.local_path(source) or source.removeprefix(sources.MODELSCOPE)
            config.base_model_name_or_path = str(base)
        config.inference_mode = True
        config.save_pretrained(folder)
        checkpoints.write(folder / lora.WEIGHTS_FILE, read(ADAPTER))
