"""Checkpoints on the head's disk. A folder is renamed only once complete.

docs/reference/trainer.md has the format.
"""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

import safetensors

from clusterctl.common.runfolder import record
from clusterctl.errors import Error
from clusterctl.trainer.tensor_stream import CHUNK_BYTES, FileLayout

FORMAT = 1
FORMAT_WITH_UNTRAINED = 2  # it lists prompts that were in flight, which a reader of format 1 would skip
MANIFEST = "checkpoint.json"
SCORE = "score.json"
BEST = "best"
PARTIAL = ".partial"  # ends the name of a folder that is being written or removed


class DataRecord(TypedDict):
    """Digests of the data that a checkpoint's position refers to, and of what its scores depend on."""

    digest: str  # of the training rows
    since: int  # the step after which the run began to read them
    held_out: str  # the digest of the held-out rows
    ranking: str  # the digest of all that decides the score of a best policy
    base: NotRequired[str]  # the digest of a base in NF4


@dataclass(frozen=True)
class SavedCheckpoint:
    """A complete checkpoint on the disk."""

    folder: Path
    step: int
    prompts: int  # how many have been drawn from the data
    checksums: dict[str, int]  # of each role's file
    untrained: tuple[int, ...] = ()  # the positions, below `prompts`, of those that no step has trained on
    data: DataRecord | None = None  # an older checkpoint has none
    is_of_other_data: bool = False  # the submit found that the data has changed; only used with no `data`
    is_final: bool = False  # the run had finished with this checkpoint, and has exported its model

    def file(self, role: str) -> Path:
        return self.folder / f"{role}.safetensors"

    def layout(self, role: str) -> FileLayout:
        """Returns where the role's file has each tensor. Raises an error if it is missing or damaged."""
        if role not in self.checksums:
            raise Error(f"{self.folder} holds no {role}; resume with the same algorithm.advantage")
        if not self.tensor_names(role):
            raise self._damaged(role)
        return FileLayout.read(self.file(role))

    def verify(self, role: str) -> None:
        """Reads the role's whole file, and raises an error if its checksum is wrong."""
        if _checksum(self.file(role)) != self.checksums[role]:
            raise self._damaged(role)

    def _damaged(self, role: str) -> Error:
        return Error(f"{self.file(role)} is missing or damaged; put back a good copy, or start a new run")

    def tensor_names(self, role: str) -> list[str]:
        """Returns the names of the tensors in the role's file, or none if the file is damaged."""
        try:
            with safetensors.safe_open(self.file(role), "np") as file:
                return file.keys()
        except (OSError, safetensors.SafetensorError):
            return []


class Checkpoints:
    """A run's folder of checkpoints: the latest one to resume from, and the best policies."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def latest(self) -> SavedCheckpoint | None:
        """Returns the newest complete checkpoint, if there is one."""
        folders = _steps(self.folder)
        if not folders:
            return None
        folder = folders[max(folders)]
        try:
            return self._read(folder)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Error(
                f"{folder / MANIFEST} is missing or damaged ({error!r}); "
                "put back a good copy, or start a new run"
            ) from None

    def _read(self, folder: Path) -> SavedCheckpoint:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] not in (FORMAT, FORMAT_WITH_UNTRAINED):
            raise Error(
                f"{folder} has format {manifest['format']}, but this clusterctl reads up to "
                f"format {FORMAT_WITH_UNTRAINED}; resume with the version that wrote it"
            )
        untrained = tuple(manifest["untrained"]) if manifest["format"] != FORMAT else ()
        resumed = record.resumed_from(self.folder.parent, manifest["step"])
        return SavedCheckpoint(
            folder=folder,
            step=manifest["step"],
            prompts=manifest["prompts"],
            checksums=manifest["crc32"],
            untrained=untrained,
            data=manifest.get("data"),
            is_of_other_data=bool(resumed and resumed["other_data"] and "data" not in manifest),
            is_final=bool(resumed and resumed["finished"]),
        )

    def save(
        self,
        step: int,
        prompts: int,
        states: Mapping[str, Callable[[Path], int]],
        untrained: Sequence[int] = (),
        data: DataRecord | None = None,
    ) -> None:
        """Writes a checkpoint, and removes the previous one only when this one is complete.

        `states` has a function for each role, which writes its file and returns the checksum.
        """
        with atomically(self.folder / _name(step)) as folder:
            checksums = {}
            for role, write in states.items():
                checksums[role] = write(folder / f"{role}.safetensors")

            manifest = {"format": FORMAT, "step": step, "prompts": prompts, "crc32": checksums}
            if data:
                manifest["data"] = data
            if untrained:
                manifest["format"] = FORMAT_WITH_UNTRAINED
                manifest["untrained"] = untrained
            (folder / MANIFEST).write_text(json.dumps(manifest))
        self.cut_back(step)

    def cut_back(self, step: int) -> None:
        """Removes checkpoints before `step`, best policies after it, and what an interrupted save left.

        `step` is that of the latest complete checkpoint.
        """
        for partial in [*self.folder.glob(f"*{PARTIAL}"), *self.folder.glob(f"{BEST}/*{PARTIAL}")]:
            shutil.rmtree(partial)

        older = [folder for number, folder in _steps(self.folder).items() if number < step]
        ahead = [folder for number, folder in _steps(self.folder / BEST).items() if number > step]
        for folder in older + ahead:
            _remove(folder)

    def set_best_aside(self, step: int) -> Path | None:
        """Starts the ranking anew. Returns the folder that now holds the best policies, if there were any."""
        if not _steps(self.folder / BEST):
            return None
        return (self.folder / BEST).rename(self.folder / f"{BEST}-until-{_name(step)}")

    def save_if_among_best(
        self, step: int, score: float, keep: int, order: str, export: Callable[[Path], None]
    ) -> None:
        """Saves the policy if it is among the `keep` best. `prune` removes the one that it displaces."""
        if is_among_best(step, self.scores() | {step: score}, keep, order):
            with atomically(self.folder / BEST / _name(step)) as folder:
                export(folder)
                (folder / SCORE).write_text(json.dumps({"step": step, "score": score}))

    def prune(self, keep: int, order: str) -> None:
        """Removes all but the `keep` best policies."""
        for step in _ranking(self.scores(), order)[keep:]:
            _remove(self.folder / BEST / _name(step))

    def scores(self) -> dict[int, float]:
        """Returns the score of each best policy, by its step."""
        scores = {}
        for step, folder in _steps(self.folder / BEST).items():
            scores[step] = json.loads((folder / SCORE).read_bytes())["score"]
        return scores


def is_among_best(step: int, scores: dict[int, float], keep: int, order: str) -> bool:
    return step in _ranking(scores, order)[:keep]


def _ranking(scores: dict[int, float], order: str) -> list[int]:
    """Returns the steps, the best first. A tie goes to the later step."""
    sign = 1 if order == "max" else -1
    return sorted(scores, key=lambda step: (sign * scores[step], step), reverse=True)


@contextmanager
def atomically(target: Path) -> Iterator[Path]:
    """Yields a folder to fill, which takes the name `target` once all of it is on the disk."""
    partial = target.with_name(target.name + PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        for path in [*partial.rglob("*"), partial]:
            _sync(path)
        if target.exists():
            _remove(target)
        partial.rename(target)
        _sync(target.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as source:
        while chunk := source.read(CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _name(step: int) -> str:
    return f"step-{step:06d}"


def _steps(folder: Path) -> dict[int, Path]:
    """Returns the complete step folders within `folder`, by their steps."""
    steps = {}
    for path in folder.glob("step-*"):
        number = path.name.removeprefix("step-")
        if number.isdecimal():
            steps[int(number)] = path
    return steps


def _remove(folder: Path) -> None:
    """Removes a folder. It is renamed first, so that a crash cannot leave half of it under its own name."""
    renamed = folder.with_name(f"{folder.name}.old{PARTIAL}")
    shutil.rmtree(renamed, ignore_errors=True)
    folder.rename(renamed)
    shutil.rmtree(renamed)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
