"""Loads a run's own copy of its job and files: for a resume with no job file, and for `submit --like`."""

import atexit
import copy
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clusterctl.common.config import job_classes, keys, sources
from clusterctl.common.runfolder import protocol, record
from clusterctl.common.runfolder.record import Record
from clusterctl.control.jobs import inputs, load, run_sources
from clusterctl.control.jobs.load import LoadedJob
from clusterctl.control.jobs.resume import kept_settings
from clusterctl.control.runs import comparison, fetch
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.target import Target
from clusterctl.errors import BadInput
from clusterctl.node.files import contents


class StoredJob:
    """The job of a run's last attempt, with its shipped files downloaded to a temporary folder."""

    def __init__(self, target: Target, run: Run, verb: str = "resume") -> None:
        self._target = target
        self._run = run
        stored = comparison.stored_job(target.store, run.id)
        self._stored = stored
        if "asked" not in stored and run.has_folder:
            fix = "name the job file as well" if verb == "resume" else "submit its job file"
            raise BadInput(f"{run.id}'s {protocol.JOB} is missing or damaged; {fix}")
        if not stored:
            raise BadInput(f"{run.id} never started, so there is nothing to {verb}; submit its job again")
        if run.is_shell or stored["job"].get("engine") == "serve":
            what = "was a shell" if run.is_shell else "served a model"
            command = "shell" if run.is_shell else "serve"
            raise BadInput(
                f"{run.id} {what}, so there is nothing to {verb}; run `clusterctl {command}` again"
            )

        self._folder = Path(tempfile.mkdtemp())
        atexit.register(shutil.rmtree, self._folder, ignore_errors=True)  # the plan reads from it too
        listing = comparison.shipped_tree(target.store, run.id)
        fetch.copy(target.store, f"{run.id}/{protocol.CODE}", self._folder, listing)

    def load(self, settings: Sequence[str]) -> LoadedJob:
        """Loads the stored job as the user wrote it, with the --set options `settings` applied."""
        target = self._target
        run = self._run
        document = copy.deepcopy(self._stored["asked"])
        inputs_dir = target.uploader.inputs_dir if target.uploader else None
        if inputs_dir:
            record.respell(document, self._from_laptop())
        file = next(self._folder.glob(f"{record.JOB_FILE}*"), None)
        input_keys = keys.marked(job_classes.stored_class(self._stored["job"]), keys.NamesInput)
        located = [_from_here(setting, input_keys) for setting in settings]
        loaded = load.make(document, located, self._folder, run.id, inputs_dir, file=file)
        kept = kept_settings(target, run, settings)
        return replace(loaded, settings=kept + loaded.settings, recalled=self._folder)

    def repeated(self, settings: Sequence[str]) -> LoadedJob:
        """Loads the stored job for a new run (`submit --like`). An unchanged `run:` model keeps
        its weights.
        """
        loaded = replace(self.load(settings), like=self._run.id)
        had = self._stored.get("sources", {}).get(record.MODEL_KEY, {})
        is_same = run_sources.named(loaded.job).get(record.MODEL_KEY) == had.get("source")
        return run_sources.resolve(self._target, loaded, self._run if is_same else None)

    def _from_laptop(self) -> dict[str, str]:
        """Returns, by key, the local paths of large inputs that are gone from the head but unchanged here."""
        made_from = record.of_stored(self._stored)
        recorded = made_from.get("inputs", {}) if made_from else {}
        places = {
            key: [entry["local"], record.kind_of(key)]
            for key, entry in recorded.items()
            if "local" in entry and not _is_on_the_head(self._target, entry["source"])
        }
        found = contents.measure("", places)
        return {key: places[key][0] for key in found if found[key]["digest"] == recorded[key].get("digest")}


def _is_on_the_head(target: Target, source: str) -> bool:
    return target.store.remote(contents.exists)("", source.removeprefix(sources.ON_NODE))


def _from_here(setting: str, input_keys: dict[str, keys.NamesInput]) -> str:
    """Makes a local path in a --set option absolute. With no job file, it starts at the current folder."""
    key, _, value = setting.partition("=")
    if key in ("working_dir", "pip") or key in input_keys:
        text = value.strip("\"'")
        path = input_keys[key].path_in(text) if key in input_keys else text
        if inputs.local(path, Path()):
            return f"{key}={sources.user_path(text).absolute()}"
    return setting


def check_repeat(target: Target, loaded: LoadedJob, earlier: Record, now: Record, force: bool) -> None:
    """Refuses `submit --like` if an input of the earlier run is gone from the nodes, or has changed there."""
    for key, entry in now["inputs"].items():
        before = earlier["inputs"].get(key)
        if not before or before["source"] != entry["source"] or key in loaded.origins:
            continue
        if "digest" not in entry and record.is_uploaded(entry["source"]):
            raise BadInput(_pruned(loaded, key, before.get("local") or entry["source"]))
        if force or "digest" not in before or not entry["source"].startswith(sources.ON_NODE):
            continue
        if entry.get("digest") != before["digest"]:
            state = "has changed since" if "digest" in entry else "is gone"
            raise BadInput(
                f"{loaded.like} cannot be repeated: its {key}, {entry['source']}, {state}; put it back, "
                "name another with --set, or add --force to go on with what is there"
            )
    for path in record.uploaded_packages(loaded.job.pip):
        if path not in loaded.job_files.bulk and not _is_on_the_head(target, path):
            raise BadInput(_pruned(loaded, "pip", Path(path).name))


def _pruned(loaded: LoadedJob, key: str, name: str) -> str:
    """Returns the error text for an input that was pruned from the nodes and has no unchanged local copy."""
    return (
        f"{loaded.like} cannot be repeated: its {key}, {name}, has been pruned from the nodes, and is not on "
        "this machine as it was; name a copy of it with --set"
    )
