"""Finds a model in a hub's cache on this node, and checks whether the node could download it."""

from __future__ import annotations

import contextlib
import http.client
import os
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any
from urllib.parse import quote

from . import Refusal, downloads, files, runtime
from .records import RuntimeSpec

WEIGHTS = ("model.safetensors", "pytorch_model.bin")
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


def look(
    repo: str,
    modelscope: bool,
    env: dict[str, str],
    probe: bool,
    inside: RuntimeSpec | None = None,
    token_comes: bool = False,
) -> dict[str, Any]:
    """Returns the model's cache `folder`, whether it is `whole`, and with `probe` if the hub is `online`.

    A hub that denies this node the model is not online, unless a `token_comes` with the job.
    """
    env, answer = {**os.environ, **env}, None
    if inside and "container" not in inside:  # a path in a container may not exist on the node
        with contextlib.suppress(Refusal):
            python, env = runtime.resolve(**inside)
            answer = runtime.probe(python, env, _ASK_MODELSCOPE if modelscope else _ASK_HUGGING_FACE)
    cache, endpoint, offline = answer or _defaults(modelscope, env)
    folder = Path(cache, ("models/" if modelscope else "models--") + repo.replace("/", "--")).expanduser()
    revision = "master" if modelscope else files.contents(folder / "refs/main").decode().strip()
    whole = _whole(folder / "snapshots" / revision)
    online = probe and not offline and not whole and _answers(endpoint, env)
    online = online and (modelscope or token_comes or not _denies(endpoint, repo, env))
    return {"folder": str(folder), "whole": whole, "online": online}


def _defaults(modelscope: bool, env: dict[str, str]) -> tuple[str, str, bool]:
    """Returns the same three from the client's documented variables, where no client is installed."""
    if modelscope:
        cache = env.get("MODELSCOPE_CACHE") or "~/.cache/modelscope"
        return cache, env.get("MODELSCOPE_ENDPOINT", "https://modelscope.cn"), False
    cache = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or _home(env) + "/hub"
    offline = env.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    return os.path.expandvars(cache), env.get("HF_ENDPOINT", "https://huggingface.co"), offline


def _home(env: dict[str, str]) -> str:
    return env.get("HF_HOME") or env.get("XDG_CACHE_HOME", "~/.cache") + "/huggingface"


def _denies(endpoint: str, repo: str, env: dict[str, str]) -> bool:
    """Whether the model is gated or private, and this node has no token that opens it."""
    file = Path(os.path.expandvars(env.get("HF_TOKEN_PATH") or _home(env) + "/token")).expanduser()
    url = f"{endpoint.rstrip('/')}/{quote(repo)}/resolve/main/config.json"
    request = urllib.request.Request(url, method="HEAD")
    try:
        if token := (next(filter(None, map(env.get, TOKENS)), "") or files.contents(file).decode()).strip():
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        downloads.opener(env).open(request, timeout=5).close()
    except (OSError, ValueError, http.client.HTTPException) as error:
        return isinstance(error, urllib.error.HTTPError) and error.code in (401, 403) and error.url == url
    return False


def _whole(snapshot: Path) -> bool:
    """Whether a snapshot is complete. The weights arrive last, from the hub and from the laptop alike."""
    for name in WEIGHTS:
        shards = files.read_json(snapshot / f"{name}.index.json").get("weight_map", {"": name}).values()
        if all((snapshot / file).exists() for file in {"config.json", *shards}):
            return True
    return False


def _answers(url: str, env: dict[str, str]) -> bool:
    try:
        downloads.opener(env).open(urllib.request.Request(url, method="HEAD"), timeout=5).close()
    except urllib.error.HTTPError as error:
        return error.code not in (403, 407) and error.code < 502  # those come from a proxy
    except (OSError, ValueError, http.client.HTTPException):
        return False
    return True
