"""Where the hubs' clients keep a model on this node, and whether they could download it."""

from __future__ import annotations

import contextlib
import http.client
import os
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from . import downloads, files

WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def look(repo: str, modelscope: bool, env: dict[str, str], probe: bool) -> dict[str, Any]:
    """`folder` holds the model's snapshots. `online` is asked only with `probe`, of a node that lacks it."""
    env = {**os.environ, **env}
    if modelscope:
        cache = env.get("MODELSCOPE_CACHE") or "~/.cache/modelscope"
        folder = Path(cache, "models", repo.replace("/", "--")).expanduser()
        revision, hub = "master", env.get("MODELSCOPE_ENDPOINT", "https://modelscope.cn")
    else:
        home = env.get("HF_HOME") or env.get("XDG_CACHE_HOME", "~/.cache") + "/huggingface"
        cache = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or home + "/hub"
        folder = Path(os.path.expandvars(cache), "models--" + repo.replace("/", "--")).expanduser()
        revision = b"".join(files.read(str(folder / "refs/main"))).decode().strip()
        hub = env.get("HF_ENDPOINT", "https://huggingface.co")
        probe = probe and env.get("HF_HUB_OFFLINE", "").upper() not in ("1", "ON", "YES", "TRUE")
    whole = _whole(folder / "snapshots" / revision)
    return {"folder": str(folder), "whole": whole, "online": probe and not whole and _answers(hub, env)}


def _whole(snapshot: Path) -> bool:
    """The weights arrive last, from the hub and from the laptop alike."""
    for name in WEIGHTS:
        shards = files.read_json(snapshot / f"{name}.index.json").get("weight_map", {"": name}).values()
        if all((snapshot / file).exists() for file in {"config.json", *shards}):
            return True
    return False


def _answers(url: str, env: dict[str, str]) -> bool:
    with contextlib.suppress(OSError, ValueError, http.client.HTTPException):
        try:
            downloads.opener(env).open(urllib.request.Request(url, method="HEAD"), timeout=5).close()
        except urllib.error.HTTPError as error:
            return error.code not in (403, 407) and error.code < 502  # else a proxy speaks
        return True
    return False
