"""Checks a run's inputs: no engine starts on a model, data or code that has changed since the submit.

The run's record lists the digest or the commit of each input. What the submit could not know is added here,
as the head sees it. Run as a program, this module computes the inputs' digests on the other nodes.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

from clusterctl.common.runfolder import protocol, record
from clusterctl.common.runfolder.record import HEAD, MEASURE_SECONDS, Input, Measured, Places, Record
from clusterctl.common.runfolder.spec import RunSpec
from clusterctl.node.envs import hubs
from clusterctl.node.files import contents, file_io
from clusterctl.node.runs.run_storage import write_shared
from clusterctl.runner.record.folder import RunFolder


def fix(spec: RunSpec) -> None:
    """Pins each Hugging Face input to a commit, if the submit could not do so."""
    if "record" in spec and "revivals" not in spec:
        _fix_commits(spec["job"], spec["record"], contents.MODEL, contents.DATA)
        record.show_commit(spec["job"], spec["record"])


def obstacle(spec: RunSpec, folder: RunFolder) -> str | None:
    """Returns why the engine must not start, or None if all inputs match the run's record.

    It also adds the digests and commits that the record in job.json still lacks.
    """
    stored = file_io.read_json(folder.path / protocol.JOB)
    if not spec.get("record", {}).get("inputs") or "record" not in stored:
        return None

    before = json.dumps(stored)
    made_from = stored["record"]  # for a revived run, this is more complete than the record in the spec
    _fix_commits(spec["job"], made_from, contents.MODEL)  # the hub may be in reach by now
    for key, entry in made_from["inputs"].items():
        is_unfixed = record.takes_a_commit(spec["job"], key, entry) and "commit" not in entry
        if is_unfixed and record.kind_of(key) == contents.MODEL:
            return (
                f"{key} is {record.versioned(entry)}, which is not in the head's cache, and the hub gives no "
                "commit for it; check the spelling, the login and the way to the hub, or copy it to the "
                "nodes and write node:/path"
            )

    changed = _changed(made_from, _measure(spec, made_from, folder.stop_asked))
    if changed:
        return changed

    _warn_of_other_versions(spec.pop("earlier_versions", {}), stored.get("versions", {}), folder)
    record.show_commit(stored["job"], made_from)
    if json.dumps(stored) != before:
        write_shared(folder.path, folder.path / protocol.JOB, stored)
    return None


def _warn_of_other_versions(earlier: Mapping[str, str], now: Mapping[str, str], folder: RunFolder) -> None:
    """Logs the packages whose versions differ from those of the attempt that is resumed or repeated."""
    both = [name for name in now if name in earlier]
    changes = [f"{name} {earlier[name]} -> {now[name]}" for name in both if earlier[name] != now[name]]
    if changes:
        folder.log(
            f"{protocol.WARNING}the runtime has changed since the earlier attempt: {', '.join(changes)}"
        )


def _fix_commits(job: Mapping[str, Any], made_from: Record, *kinds: str) -> None:
    """Adds a commit to the record for each Hugging Face input of these kinds that has none."""
    commits: dict[tuple[str, str], str | None] = {}  # the training and the held-out rows share a commit
    for key, entry in made_from["inputs"].items():
        kind = record.kind_of(key)
        if kind not in kinds or not record.takes_a_commit(job, key, entry) or "commit" in entry:
            continue

        wanted = (kind, record.versioned(entry))
        if wanted not in commits:
            commits[wanted] = hubs.commit_here(entry["source"], entry.get("revision"), kind, {})
        commit = commits[wanted]
        if commit:
            entry["commit"] = commit


def _measure(spec: RunSpec, made_from: Record, cancelled: Callable[[], object]) -> Measured:
    """Computes the digests of the inputs that are files on the nodes, on each node that will read them.

    Another run's model is measured on the head only, since a node checks its copy when it fetches it.
    """
    paths = {key: _path_of(key, entry) for key, entry in made_from["inputs"].items()}
    places = {key: [path, record.kind_of(key)] for key, path in paths.items() if path}
    everywhere = {
        key: place
        for key, place in places.items()
        if record.is_read_on_every_node(spec["job"], key) and key not in spec.get("sources", {})
    }
    others = _on_other_nodes(everywhere, cancelled) if everywhere else {}
    return {HEAD: contents.measure(".", places)} | others


def _path_of(key: str, entry: Input) -> str | None:
    """Returns an input's path on the nodes, or None if it cannot change, as a shipped file or a commit
    cannot.
    """
    source = entry["source"]
    if source.startswith(record.MODELSCOPE):
        repo = source.removeprefix(record.MODELSCOPE)
        return hubs.modelscope_snapshot(repo, entry.get("revision"), record.kind_of(key), dict(os.environ))
    return source.removeprefix(record.ON_NODE) if source.startswith(record.ON_NODE) else None


def _changed(made_from: Record, measured: Measured) -> str | None:
    """Returns an error message if a node's copy of an input differs from the record, and otherwise None.

    An input that had no digest at the submit gets the digest from the first node that has it.
    """
    for key, entry in made_from["inputs"].items():
        found = {node: held[key] for node, held in measured.items() if key in held}
        if found and "digest" not in entry:
            record.add(entry, next(iter(found.values())))
        others = [node for node, content in found.items() if content["digest"] != entry["digest"]]
        if others:
            return (
                f"{key} is {entry['source']}, which on {' and '.join(others)} does not have the content that "
                f"the run was submitted with ({record.version(entry)}); restore it, or submit again"
            )
    return None


def _on_other_nodes(places: Places, cancelled: Callable[[], object]) -> Measured:
    """Computes the digests of inputs on the nodes other than the head, and returns them by node.

    It runs this module as a separate process, whose Ray tasks need none of the job's packages.
    """
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as reply:
        request.write(json.dumps(places).encode())
        request.seek(0)
        command = [sys.executable, "-m", __name__]
        with subprocess.Popen(command, stdin=request, stdout=reply, stderr=subprocess.STDOUT) as process:
            deadline = time.monotonic() + MEASURE_SECONDS
            while process.poll() is None and time.monotonic() < deadline and not cancelled():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
            process.kill()

        reply.seek(0)
        lines = reply.read().decode(errors="replace").splitlines()

    answers = [line for line in lines if line.startswith('{"measured"')]
    if answers:
        return json.loads(answers[0])["measured"]
    if cancelled():
        return {}
    cause = lines[-1] if lines else f"no answer came in {MEASURE_SECONDS} s"
    raise subprocess.SubprocessError(f"the job's inputs could not be checked on the other nodes: {cause}")


def main() -> None:
    """Reads paths as JSON from standard input, and prints their digests on each of the other nodes.

    A node that cannot run the task is left out, since it could not load a model either.
    """
    import ray

    from clusterctl.runner import nodes

    places = json.load(sys.stdin)
    nodes.connect()
    asked = {name: nodes.start(node, contents.measure, ".", places) for node, name in nodes.others().items()}

    measured = {}
    for name, answer in asked.items():
        with contextlib.suppress(ray.exceptions.RayError):
            measured[name] = ray.get(answer)
    print(json.dumps({"measured": measured}), flush=True)


if __name__ == "__main__":
    main()
