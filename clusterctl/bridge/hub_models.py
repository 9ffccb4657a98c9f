"""Gives OpenRLHF and verl a folder in place of a hub's id, by which each node would take its own revision."""

import contextlib
import re
from pathlib import Path

import ray

from clusterctl.common.config import keys, sources
from clusterctl.common.config.external import ExternalJob
from clusterctl.common.data import hub
from clusterctl.runner.nodes import pinned

DOWNLOAD_SECONDS = 4 * 3600
_PATH_OPTION = r"[\w.+-]*path"  # such as --actor.model_name_or_path and critic.model.path


def with_folders(command: list[str], job: ExternalJob, nodes: list[str]) -> list[str]:
    """Returns the command with the folders of the job's models on Hugging Face, which `nodes` then have."""
    for key, marker, source in keys.input_sources(job):
        if (
            marker.kind == "model"
            and sources.is_on_a_hub(source)
            and not source.startswith(sources.MODELSCOPE)
        ):
            folder = _on_all(source, f"inputs/{key}/snapshot", nodes)
            command = replaced(command, sources.split_revision(source)[0], folder)
    return command


def replaced(command: list[str], name: str, folder: str) -> list[str]:
    """Replace `name` where it is the value of an option for a path: OpenRLHF's flag, or verl's override."""
    value = re.escape(name) + '(?:@[^"]*)?'  # with the revision that the job asked for
    override = re.compile(rf'({_PATH_OPTION})=("?){value}\2')
    words = []
    for before, word in zip(["", *command], command, strict=False):
        if re.fullmatch(value, word) and re.fullmatch(f"--{_PATH_OPTION}", before):
            words.append(folder)
        elif found := override.fullmatch(word):
            words.append(f'{found[1]}="{folder}"')
        else:
            words.append(word)
    return words


def _on_all(source: str, link: str, nodes: list[str]) -> str:
    """Returns the model's path. If the nodes' caches lie at different ones, that is a link on each node."""
    fetch = ray.remote(_fetch)
    calls = [fetch.options(**pinned(node)).remote(source, link) for node in nodes]
    folders = set(ray.get(calls, timeout=DOWNLOAD_SECONDS))
    return folders.pop() if len(folders) == 1 else f"{sources.SHIPPED}{link}"


def _fetch(source: str, link: str) -> str:
    """`link` counts from the job's working folder, which each node has for itself."""
    folder = hub.model_folder(source)
    hub.add_own_code(source, folder)
    Path(link).parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):  # from an earlier try
        Path(link).symlink_to(folder)
    return str(folder)
