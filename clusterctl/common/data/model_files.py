"""Reads a model's config and chat template from a folder, from a hub's cache on this machine, or from a hub.

The hubs' client libraries supply the cache, the endpoint and the token. We download the file ourselves,
because those libraries retry for minutes, and a plan can be made without the file.
"""

import contextlib
import json
import re
import threading
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clusterctl.common.config import sources

SECONDS = 4
MAX_BYTES = 64 << 20
_ID = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?", re.ASCII)
_IN_A_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)")


class Unknown(Exception):
    """A model's file cannot be read. The message says why."""


@dataclass(frozen=True)
class ModelReader:
    """Reads single small files of a model, such as config.json, without downloading the weights."""

    source: str
    folder: Path | None  # the model's folder on this machine, if it has one
    online: bool  # whether a file may be downloaded from the hub

    def config(self) -> dict[str, Any]:
        return self.document("config.json")

    def has_chat_template(self) -> bool:
        tokenizer = self.document("tokenizer_config.json", "{}")
        if "chat_template" in tokenizer:
            return bool(tokenizer["chat_template"])
        return any(self.read(f"chat_template.{kind}") for kind in ("jinja", "json"))

    def document(self, name: str, default: str = "") -> dict[str, Any]:
        """Parses one of the model's JSON files. `default` is the JSON text to use if the file is missing."""
        try:
            document = json.loads(self.read(name) or default)
        except (ValueError, RecursionError):
            document = None
        if not isinstance(document, dict):
            raise Unknown(f"its {name} is missing, or is not JSON")
        return document

    def read(self, name: str) -> bytes | None:
        """Returns the bytes of one of the model's files, or None if the model has no such file.

        Raises Unknown if the file can be neither read on this machine nor downloaded.
        """
        on_modelscope = self.source.startswith(sources.MODELSCOPE)
        source, revision = sources.split_revision(self.source)
        repo = source.removeprefix(sources.MODELSCOPE) if on_modelscope else hub_id(source)
        folder = self.folder
        if not folder and repo:
            folder = _cached(repo, revision, on_modelscope)

        try:
            if folder and (folder / name).is_file():
                return (folder / name).read_bytes()
        except OSError as error:
            raise Unknown(f"its {name} cannot be read: {error.strerror}") from None
        if self.folder or (folder and any(folder.glob("*.safetensors"))):
            return None
        if repo is None:
            raise Unknown("it is not on this machine")
        from huggingface_hub import constants

        if not self.online or constants.HF_HUB_OFFLINE:
            raise Unknown("it is not in this machine's hub cache")
        return _download(repo, revision, name, on_modelscope)


def hub_id(source: str) -> str | None:
    """Returns the Hugging Face id in `source`, which is an id or a path into a hub cache."""
    found = _IN_A_CACHE.search(source)
    if found:
        return f"{found[1]}/{found[2]}"
    return source if _ID.fullmatch(source) else None


def _cached(repo: str, revision: str | None, on_modelscope: bool) -> Path | None:
    """Returns a model's folder in its hub's cache on this machine, or None if the model is not cached."""
    with contextlib.suppress(Exception):  # not cached, or no valid id: the clients' errors share no base
        if on_modelscope:
            from modelscope_hub import HubApi

            return HubApi().download_repo(repo, "model", revision=revision, local_files_only=True)
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(repo, "config.json", revision=revision)
        if isinstance(config, str):
            return Path(config).parent
    return None


def _request(repo: str, revision: str | None, name: str, on_modelscope: bool) -> urllib.request.Request:
    """Builds the HTTP request for one file of a hub's model, with the user's token if there is one."""
    if on_modelscope:
        from modelscope_hub import HubConfig

        config = HubConfig()
        url = f"{config.endpoint}/models/{repo}/resolve/{revision or 'master'}/{name}"
        token = config.token
    else:
        from huggingface_hub import get_token, hf_hub_url

        url = hf_hub_url(repo, name, revision=revision)
        token = get_token()
    request = urllib.request.Request(url)
    if token:  # a redirect may lead to another host
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    return request


def _download(repo: str, revision: str | None, name: str, on_modelscope: bool) -> bytes | None:
    """Downloads one file of a hub's model. Returns None on a 404; raises Unknown on other failures.

    The request runs in a thread, because a DNS look-up ignores the timeout.
    """
    result: list[bytes | Unknown | None] = []

    def get() -> None:
        try:
            request = _request(repo, revision, name, on_modelscope)
            with urllib.request.urlopen(request, timeout=SECONDS) as reply:
                result.append(reply.read(MAX_BYTES))
        except urllib.error.HTTPError as error:
            result.append(None if error.code == 404 else Unknown(f"the hub answers {error.code}"))
        except Exception:  # the system's errors, http.client's and the hub client's share no base
            result.append(Unknown("the hub cannot be reached"))

    thread = threading.Thread(target=get, daemon=True)
    thread.start()
    thread.join(SECONDS)
    found = result[0] if result else Unknown(f"the hub did not answer in {SECONDS} s")
    if isinstance(found, Unknown):
        raise found
    return found
