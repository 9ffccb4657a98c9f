"""Finds models in this node's Hugging Face or ModelScope cache, and resolves revisions to commits."""

from __future__ import annotations

import contextlib
import http.client
import os
import re
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple, TypedDict
from urllib.parse import quote

from .. import Refusal
from ..files import contents, downloads, file_io
from ..host import runtime
from ..records import RuntimeSpec

WEIGHTS = ("model.safetensors", "pytorch_model.bin")
SECONDS = 5  # for the hub to answer
COMMIT = re.compile(r"[0-9a-f]{40}")
MAIN = "main"
MODELSCOPE_MAIN = "master"
TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
# Each asks a hub's client for its cache folder, its endpoint, and whether it is set to stay offline.
_ASK_HUGGING_FACE = """
import json; from huggingface_hub import constants as c
print(json.dumps([c.HF_HUB_CACHE, c.ENDPOINT, c.HF_HUB_OFFLINE]))
"""
_ASK_MODELSCOPE = """
import json; from modelscope_hub import HubConfig; c = HubConfig()
print(json.dumps([str(c.cache_dir), c.endpoint, False]))
"""


class Client(NamedTuple):
    """The settings with which a model hub's client library runs on this node."""

    cache: str
    endpoint: str
    offline: bool
    env: dict[str, str]


class Cached(TypedDict):
    """The completely downloaded snapshots of one model in this node's Hugging Face cache."""

    commit: str | None  # what the revision last resolved to here, if that snapshot is complete
    whole: list[str]  # all commits whose snapshots are complete


def look(
    repo: str,
    modelscope: bool,
    env: dict[str, str],
    probe: bool,
    inside: RuntimeSpec | None = None,
    revision: str | None = None,
) -> dict[str, Any]:
    """Locates a model in this node's cache: its `folder`, its `snapshot`, and whether that is `whole`.

    With `probe`, and a snapshot that is incomplete, `online` says whether this node can download the model.
    It is False if the hub is unreachable or denies access to the model.
    """
    client = _client(modelscope, env, inside)
    if modelscope:
        snapshot = Path(_modelscope_snapshot(client.cache, repo, revision, contents.MODEL)).expanduser()
    else:
        folder = _folder(client, repo, contents.MODEL)
        snapshot = folder / "snapshots" / (_cached_commit(folder, revision) or MAIN)
    whole = _is_complete(snapshot)

    online = False
    if probe and not client.offline and not whole and _is_reachable(client.endpoint, client.env):
        online = modelscope or not _denies(client, repo, revision)
    folder = next(above for above in snapshot.parents if above.name == "snapshots").parent
    return {"folder": str(folder), "snapshot": str(snapshot), "whole": whole, "online": online}


def cached(repo: str, revision: str | None, env: dict[str, str], inside: RuntimeSpec | None = None) -> Cached:
    """Returns which commits of a Hugging Face model are completely downloaded in this node's cache."""
    folder = _folder(_client(False, env, inside), repo, contents.MODEL)
    whole = sorted(snapshot.name for snapshot in folder.glob("snapshots/*") if _is_complete(snapshot))
    commit = _cached_commit(folder, revision)
    return Cached(commit=commit if commit in whole else None, whole=whole)


def commit_here(
    repo: str, revision: str | None, kind: str, env: dict[str, str], inside: RuntimeSpec | None = None
) -> str | None:
    """Resolves a Hugging Face revision to a commit, by asking the hub or else from this machine's cache.

    If no revision is given and the model is complete in the cache, the hub is not asked.
    """
    if revision and COMMIT.fullmatch(revision):
        return revision

    client = _client(False, env, inside)
    folder = _folder(client, repo, kind)
    known = _cached_commit(folder, revision)
    if known and kind == contents.MODEL and not revision and _is_complete(folder / "snapshots" / known):
        return known

    commit = _current_commit(client, repo, revision, kind)
    if commit:
        name_commit(str(folder), revision, commit)
    return commit or known


def _current_commit(client: Client, repo: str, revision: str | None, kind: str) -> str | None:
    """Asks Hugging Face which commit a revision points to. Returns None if offline or on an error."""
    if client.offline:
        return None
    path = f"api/{_plural(kind)}/{quote(repo)}/revision/{quote(revision or MAIN, safe='')}"
    try:
        with downloads.opener(client.env).open(_request(client, path, "GET"), timeout=SECONDS) as reply:
            commit = str(file_io.json_object(reply.read(64 << 20)).get("sha"))
    except (OSError, ValueError, http.client.HTTPException):
        return None
    return commit if COMMIT.fullmatch(commit) else None


def name_commit(folder: str, revision: str | None, commit: str) -> None:
    """Records in a repository's cache folder which commit a revision points to.

    The hub's client does the same, unless it is asked for a commit directly. A reference to a complete model
    is left unchanged, since other programs may load by that name while the new commit is absent.
    """
    file = Path(folder, "refs", revision or MAIN)
    known = _cached_commit(Path(folder), revision)
    if known == commit:
        return
    if known and _is_complete(Path(folder, "snapshots", known)):
        return

    with contextlib.suppress(OSError):  # the cache may be read-only
        file.parent.mkdir(parents=True, exist_ok=True)
        file_io.write(file, commit.encode())
        file.chmod(0o644)


def modelscope_snapshot(repo: str, revision: str | None, kind: str, env: dict[str, str]) -> str:
    """Returns the folder in which ModelScope's client keeps a revision. It may begin with `~`."""
    return _modelscope_snapshot(_defaults(True, env)[0], repo, revision, kind)


def _modelscope_snapshot(cache: str, repo: str, revision: str | None, kind: str) -> str:
    return f"{cache}/{_plural(kind)}/{repo.replace('/', '--')}/snapshots/{revision or MODELSCOPE_MAIN}"


def _plural(kind: str) -> str:
    """Returns the word that the hubs use in paths for this kind of repository: "models" or "datasets"."""
    return "models" if kind == contents.MODEL else "datasets"


def _client(modelscope: bool, more: dict[str, str], inside: RuntimeSpec | None) -> Client:
    """Returns the hub client's settings: from the client library in the runtime, or else its defaults."""
    env = {**os.environ, **more}
    answer = None
    if inside and "container" not in inside:  # a path in a container may not exist on the node
        with contextlib.suppress(Refusal):
            python, env = runtime.resolve(**inside)
            env.update(more)
            answer = runtime.probe(python, env, _ASK_MODELSCOPE if modelscope else _ASK_HUGGING_FACE)
    cache, endpoint, offline = answer or _defaults(modelscope, env)
    return Client(cache, endpoint, offline, env)


def _folder(client: Client, repo: str, kind: str) -> Path:
    """Returns the folder of a repository in the Hugging Face cache."""
    return Path(client.cache, f"{_plural(kind)}--{repo.replace('/', '--')}").expanduser()


def _cached_commit(folder: Path, revision: str | None) -> str | None:
    """Returns the commit that a revision points to in a repository's cache folder, or None if unknown."""
    if revision and COMMIT.fullmatch(revision):
        return revision
    try:
        commit = file_io.contents(folder / "refs" / (revision or MAIN)).decode(errors="replace").strip()
    except OSError:
        return None
    return commit if COMMIT.fullmatch(commit) else None


def _defaults(modelscope: bool, env: dict[str, str]) -> tuple[str, str, bool]:
    """Returns a hub client's cache folder, endpoint and offline flag, from its documented variables.

    This is the fallback for a node where the client library is not installed.
    """
    if modelscope:
        cache = env.get("MODELSCOPE_CACHE") or "~/.cache/modelscope"
        return cache, env.get("MODELSCOPE_ENDPOINT", "https://modelscope.cn"), False

    cache = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or _home(env) + "/hub"
    offline = env.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    return os.path.expandvars(cache), env.get("HF_ENDPOINT", "https://huggingface.co"), offline


def _home(env: dict[str, str]) -> str:
    """Returns Hugging Face's home folder, which holds its cache and the user's token."""
    return env.get("HF_HOME") or env.get("XDG_CACHE_HOME", "~/.cache") + "/huggingface"


def _request(client: Client, path: str, method: str) -> urllib.request.Request:
    """Returns a request to Hugging Face, with this node's token if it has one."""
    env = client.env
    file = Path(os.path.expandvars(env.get("HF_TOKEN_PATH") or _home(env) + "/token")).expanduser()
    request = urllib.request.Request(f"{client.endpoint.rstrip('/')}/{path}", method=method)

    tokens = [env[name] for name in TOKENS if env.get(name)]
    token = tokens[0] if tokens else file_io.contents(file).decode()
    token = token.strip()
    if token:
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    return request


def _denies(client: Client, repo: str, revision: str | None) -> bool:
    """True if Hugging Face denies access to the model: it is gated or private, and no token here opens it."""
    path = f"{quote(repo)}/resolve/{quote(revision or MAIN, safe='')}/config.json"
    try:
        downloads.opener(client.env).open(_request(client, path, "HEAD"), timeout=SECONDS).close()
    except urllib.error.HTTPError as error:
        return error.code in (401, 403) and error.url == f"{client.endpoint.rstrip('/')}/{path}"
    except (OSError, ValueError, http.client.HTTPException):
        pass
    return False


def _is_complete(snapshot: Path) -> bool:
    """True if a model's snapshot has its config.json and all its weight files.

    That is enough, because the weights arrive last, both from the hub and from the laptop.
    """
    for name in WEIGHTS:
        index = file_io.read_json(snapshot / f"{name}.index.json")
        shards = index.get("weight_map", {"": name}).values()
        if all((snapshot / file).exists() for file in {"config.json", *shards}):
            return True
    return False


def _is_reachable(url: str, env: dict[str, str]) -> bool:
    """True if the server at `url` answers this node. A proxy's error page does not count."""
    try:
        downloads.opener(env).open(urllib.request.Request(url, method="HEAD"), timeout=SECONDS).close()
    except urllib.error.HTTPError as error:
        return error.code not in (403, 407) and error.code < 502  # those come from a proxy
    except (OSError, ValueError, http.client.HTTPException):
        return False
    return True
