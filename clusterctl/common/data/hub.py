"""Finds a model's folder on this node, and downloads it from Hugging Face or ModelScope if need be.

The hubs' own clients find their caches, endpoints and tokens. This file is also sent to a node by itself, so
it imports nothing of ours but `errors` and `sources`.

A job names a hub's model as ID@COMMIT, and no other commit is loaded in its place. A whole copy in the cache
is used without asking the hub, so a node needs no network once it has the model.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from clusterctl.common.config.sources import MODELSCOPE, ON_NODE, local_path, split_revision
from clusterctl.errors import BadInput, Error

LISTING_SECONDS = 20
SNAPSHOT = ".run-models/*/*"  # the path of a snapshot of a run's model; see node/runs/run_models.py
WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in order of preference; may be sharded
VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
SETTINGS = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")  # other engines may run a model's code


class NotDownloaded(Error):
    """A model or a data set is not cached, and its hub cannot be reached.

    The message is worded for a node. `laptop_message` is the same message, worded for the user's own machine.
    """

    def __init__(self, message: str, laptop_message: str = "") -> None:
        super().__init__(message)
        self.laptop_message = laptop_message or message


def model_folder(source: str) -> Path:
    """Returns the folder on this node with a model's config, tokenizer and weights.

    A hub's model is downloaded, and a run's model is copied from the head, if this node lacks the model.
    """
    folder = local_path(source)
    if folder is None:
        folder = _from_modelscope(source) if source.startswith(MODELSCOPE) else _from_hugging_face(source)
    elif folder.match(SNAPSHOT) and not os.access(folder, os.F_OK):
        _from_head(source.removeprefix(ON_NODE))
    missing = _missing_part(folder)
    if missing:
        raise BadInput(
            f"the model {source} {missing} (looked in {folder}); "
            "name a model as save_pretrained writes it, with its tokenizer"
        )
    return folder


def add_own_code(source: str, folder: Path) -> None:
    """Downloads the custom Python files that a cached Hugging Face model needs, if they are missing.

    A failed download is ignored.
    """
    if local_path(source) or source.startswith(MODELSCOPE) or any(folder.glob("*.py")):
        return
    if b'"auto_map"' in (folder / "config.json").read_bytes():
        import huggingface_hub as hub

        with contextlib.suppress(Exception):  # transformers may well have the architecture itself
            hub.snapshot_download(split_revision(source)[0], revision=folder.name, allow_patterns=["*.py"])


def modelscope_data_folder(source: str) -> Path:
    """Downloads a ModelScope data set and returns its folder. Uses the cache if the hub is unreachable."""
    from modelscope_hub.errors import HubError

    try:
        return _modelscope_download(source, "dataset")
    except (HubError, OSError) as error:
        try:
            return _modelscope_download(source, "dataset", local_files_only=True)
        except HubError:
            raise hub_failure(f"the data set {source}", error) from None


def hub_failure(subject: str, error: Exception) -> Error:
    """Converts a hub client's exception into one of our errors, with a message for the user.

    A refusal by the hub becomes BadInput, because a retry cannot help. Any other failure becomes
    NotDownloaded.
    """
    response = getattr(error, "response", None)
    own_status = getattr(error, "status_code", None)
    status = getattr(response, "status_code", own_status)
    if status in (401, 403, 404) or isinstance(error, ValueError | FileNotFoundError):
        return BadInput(
            f"{subject} is not on the hub, or is private ({status or type(error).__name__}); check the "
            "spelling, log in on the nodes, or write node:/path for a copy on the nodes"
        )

    first_line = str(error).strip().partition("\n")[0]
    cause = first_line.partition("?")[0]  # a signed link's query is a secret

    def message(machine: str) -> str:
        return (
            f"{subject} is not in this {machine}'s cache and cannot be downloaded "
            f"({type(error).__name__}: {cause}); "
            "give the node a way to the hub or a mirror, or copy it there and write node:/path"
        )

    return NotDownloaded(message("node"), laptop_message=message("machine"))


def _missing_part(folder: Path) -> str | None:
    """Returns what a model's folder lacks, such as "has no tokenizer", or None if it is complete."""
    if not folder.is_dir():
        return "is not a folder on this node"
    if not (folder / "config.json").exists():
        return "has no config.json"
    if not any(any(folder.glob(pattern)) for pattern in VOCABULARIES):
        return "has no tokenizer"
    for name in WEIGHTS:
        if (folder / name).exists():
            return None
        index = folder / f"{name}.index.json"
        if index.exists():
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return next((f"has no {shard}" for shard in shards if not (folder / shard).exists()), None)
    return f"has no {WEIGHTS[0]}"


def _download(files: list[str], fetch: Callable[[list[str]], Path]) -> Path:
    """Downloads a model's settings files and then its weights in one format, and returns the folder.

    The weights come last, so that a folder with weights is always complete.
    """
    files = [file for file in files if "/" not in file]
    formats = (name for name in WEIGHTS if name in files or f"{name}.index.json" in files)
    stem, suffix = next(formats, WEIGHTS[0]).split(".")
    weights = [file for file in files if file.startswith(stem) and f".{suffix}" in file]
    settings = [file for file in files if file.endswith(SETTINGS) and not file.endswith(".index.json")]
    folder = fetch(settings or ["config.json"])
    return fetch(weights) if weights else folder


def _from_head(snapshot: str) -> None:
    """Copies a snapshot of a run's model from the head to this node.

    The copy runs in a subprocess, because it needs Ray and the caller may not be connected to Ray.
    """
    command = [sys.executable, "-m", "clusterctl.runner.copies.run_models", snapshot]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    if done.returncode:
        cause = done.stdout.strip() or f"cannot copy {snapshot} from the head: {done.stderr[-500:]}"
        if done.returncode == BadInput.exit_code:
            raise BadInput(cause)
        raise Error(cause)


def _from_hugging_face(source: str) -> Path:
    """Returns a Hugging Face model's folder in the cache, after downloading what the cache lacks."""
    import huggingface_hub as hub

    repo, revision = split_revision(source)

    def fetch(names: list[str]) -> Path:
        return Path(hub.snapshot_download(repo, revision=revision, allow_patterns=names))

    try:
        config = hub.try_to_load_from_cache(repo, "config.json", revision=revision)
        if isinstance(config, str) and not _missing_part(Path(config).parent):
            return Path(config).parent
        listing = hub.model_info(repo, revision=revision, timeout=LISTING_SECONDS).siblings or []
        return _download([file.rfilename for file in listing], fetch)
    except Exception as error:  # the client's, its HTTP library's and the system's share no base class
        raise hub_failure(f"the model {source}", error) from None


def _from_modelscope(source: str) -> Path:
    """Returns a ModelScope model's folder in the cache, after downloading what the cache lacks."""
    from modelscope_hub import HubApi
    from modelscope_hub.errors import CacheNotFound, HubError

    with contextlib.suppress(CacheNotFound):
        folder = _modelscope_download(source, "model", local_files_only=True)
        if not _missing_part(folder):
            return folder
    try:
        repo, revision = split_revision(source.removeprefix(MODELSCOPE))
        listing = HubApi().list_repo_files(repo, "model", revision=revision, recursive=False)
        return _download([file.path for file in listing], partial(_modelscope_download, source, "model"))
    except (HubError, OSError) as error:
        raise hub_failure(f"the model {source}", error) from None


def _modelscope_download(
    source: str, kind: str, files: list[str] | None = None, local_files_only: bool = False
) -> Path:
    from modelscope_hub import HubApi

    os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")  # else it probes for its own cloud
    repo, revision = split_revision(source.removeprefix(MODELSCOPE))
    return HubApi().download_repo(
        repo, kind, revision=revision, allow_patterns=files, local_files_only=local_files_only
    )
