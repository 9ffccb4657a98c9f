"""Records what a run is made from: digests and hub commits of its model, data and code at the submit."""

import contextlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from clusterctl.common.config import sources
from clusterctl.common.config.job import Job
from clusterctl.common.runfolder import record
from clusterctl.common.runfolder.record import HEAD, MEASURE_SECONDS, Input, Measured, Places, Record
from clusterctl.control.jobs.load import LoadedJob, about
from clusterctl.control.runs import comparison
from clusterctl.control.runs.comparison import Provenance
from clusterctl.control.runs.store import RayStore, Store
from clusterctl.control.runs.target import Target
from clusterctl.control.runtimes import hubs
from clusterctl.control.ssh.fleet import each, failed
from clusterctl.control.ssh.host import Host
from clusterctl.errors import BadInput
from clusterctl.node.files import contents, digests
from clusterctl.node.files.contents import Content


def of_laptop(loaded: LoadedJob) -> Provenance:
    """Starts the record of what a job is made from, with the digests of the files sent from this machine."""
    job_files = loaded.job_files
    job = job_files.job.model_dump(mode="json")
    with about(loaded.place):
        shipped = {name: digests.sha256(file) for name, file in job_files.files.items()}
        made_from = record.of_shipped(job, shipped)
        for key, entry in made_from["inputs"].items():
            sent = job_files.bulk.get(entry["source"].removeprefix(sources.ON_NODE))
            if sent:
                files = {"": sent} if isinstance(sent, Path) else sent
                record.add(entry, contents.of_files(files, record.kind_of(key)))
                entry["local"] = str(_root_of(files))
    if loaded.like:
        made_from["like"] = loaded.like
    return Provenance(job, shipped, made_from)


def _root_of(files: Mapping[str, Path]) -> Path:
    """Returns the local file or folder that a large input was read from, given its files by relative name."""
    name, file = next(iter(files.items()))
    depth = len(Path(name).parts)
    path = file.absolute()
    return path.parents[depth - 1] if depth else path


def with_commits(job: Job, made_from: Record) -> Job:
    """Returns a copy of the job in which each model from a hub is pinned as ID@COMMIT."""
    pinned = job.model_copy(deep=True)
    for key, entry in made_from["inputs"].items():
        if record.kind_of(key) == contents.MODEL:
            table, name = key.split(".")
            setattr(getattr(pinned, table), name, record.versioned(entry))
    return pinned


class Recorder:
    """Completes the record of a job's inputs with digests from the nodes and commits from the hubs.

    The runs of a sweep share one Recorder, so that they all get the same commit of a model.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._commits: dict[tuple[str, str], str | None] = {}

    def of_run(self, run_id: str) -> Provenance:
        """Returns what an earlier run was made from.

        If the run recorded no digest for an input on the nodes, that input is measured as it is now.
        """
        provenance = comparison.read_provenance(self._target.store, run_id)
        with contextlib.suppress(BadInput):
            self._measure(provenance.job, provenance.record)
        return provenance

    def of_job(self, loaded: LoadedJob, earlier: Provenance | None = None) -> Provenance:
        """Returns what a new job is made from. A hub input that the `earlier` run also had
        keeps its commit.
        """
        provenance = of_laptop(loaded)
        had = earlier.record["inputs"].values() if earlier else ()
        local = {entry["source"]: entry["local"] for entry in had if "local" in entry}
        for key, entry in provenance.record["inputs"].items():
            if entry["source"] in local:
                entry.setdefault("local", local[entry["source"]])
            if record.takes_a_commit(provenance.job, key, entry):
                kept = _kept_commit(key, entry, earlier.record) if earlier else None
                commit = kept or self._commit(loaded.job, key, entry)
                if commit:
                    entry["commit"] = commit
        with about(loaded.place):
            self._measure(provenance.job, provenance.record)
        return provenance

    def _measure(self, job: Mapping[str, Any], made_from: Record) -> None:
        """Adds the digests of the inputs that are stored on the nodes, and refuses an input that differs
        between nodes.
        """
        unknown = {key: entry for key, entry in made_from["inputs"].items() if "digest" not in entry}
        places = {
            key: [entry["source"].removeprefix(sources.ON_NODE), record.kind_of(key)]
            for key, entry in unknown.items()
            if entry["source"].startswith((f"{sources.ON_NODE}/", f"{sources.ON_NODE}~"))
        }
        measured = self._on_nodes(job, places) if places else {}
        for key in places:
            found = {node: held[key] for node, held in measured.items() if key in held}
            if len({content["digest"] for content in found.values()}) > 1:
                listing = ", ".join(f"{content['digest'][:12]} on {node}" for node, content in found.items())
                raise BadInput(
                    f"{key} is {unknown[key]['source']}, which is not the same on all nodes ({listing}); "
                    "put one copy on all of them, or name a folder on this machine"
                )
            record.add(unknown[key], next(iter(found.values()), Content()))

    @cached_property
    def _hosts(self) -> list[Host]:
        """The nodes that answer over SSH, the head first. Empty unless clusterctl has a login
        for every node.
        """
        uploader = self._target.uploader
        inventory = self._target.inventory
        if not uploader or not uploader.reachable or not inventory:
            return []
        return sorted(uploader.reachable()[0].values(), key=lambda host: host.name != inventory.head)

    def _commit(self, job: Job, key: str, entry: Input) -> str | None:
        """Returns the hub commit that an input's revision means now.

        Without SSH to the nodes this is None for a branch, and the runner on the head resolves it later.
        """
        commit = hubs.commit_in(record.versioned(entry))
        if commit:
            return commit
        wanted = (record.kind_of(key), record.versioned(entry))
        inventory = self._target.inventory
        if wanted not in self._commits and inventory and self._hosts:
            self._commits[wanted] = hubs.commit_of(inventory, self._hosts, job, *wanted)
        return self._commits.get(wanted)

    def _on_nodes(self, job: Mapping[str, Any], places: Places) -> Measured:
        """Computes the digests of inputs on the nodes that will read them, and returns them by node."""
        inventory = self._target.inventory
        store: Store = self._target.store
        if inventory and inventory.runtime.image:  # a path means what it does in the container
            store = RayStore(self._target.live_api, inventory.runs_dir, bool(inventory.cluster.storage))
        if isinstance(store, RayStore) or not inventory or not self._hosts:
            return {HEAD: store.remote(contents.measure, MEASURE_SECONDS)("", places)}
        everywhere = {key: place for key, place in places.items() if record.is_read_on_every_node(job, key)}

        def measure(host: Host) -> dict[str, Content]:
            asked = places if host.name == inventory.head else everywhere
            return host.remote(contents.measure, MEASURE_SECONDS)("", asked) if asked else {}

        measured, failures = each(self._hosts, measure)
        if inventory.head in failures:  # the runner checks the other nodes again
            raise failed(failures, "the job's inputs cannot be read:")
        return {host.name: measured[host.name] for host in self._hosts if host.name in measured}


def _kept_commit(key: str, entry: Input, earlier: Record) -> str | None:
    """Returns the hub commit that an earlier run recorded for the same input, unless another revision is
    asked for.
    """
    for other, before in earlier["inputs"].items():
        is_same = record.kind_of(other) == record.kind_of(key) and before["source"] == entry["source"]
        is_asked = entry.get("revision") in (None, before.get("revision"), before.get("commit"))
        if is_same and is_asked and (other == key or record.kind_of(key) == contents.DATA):
            return before.get("commit")
    return None
