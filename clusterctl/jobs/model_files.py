"""A model's small files, without its weights: from its folder, the hub's cache here, or the hub."""

import json
import os
import re
import threading
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

from clusterctl.config import sources
from clusterctl.engines.memory import Shape

SECONDS = 4
MAX_BYTES = 16 << 20
_ID = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?", re.ASCII)
_IN_A_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)")


class Unknown(Exception):
    """Why a file cannot be had."""


@dataclass(frozen=True)
class ModelFiles:
    source: str
    folder: Path | None  # where it lies on this machine
    online: bool

    def shape(self) -> Shape:
        try:
            return Shape.of(self._document("config.json"))
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise Unknown(f"its config.json is not a language model's: {error}") from None

    def has_chat_template(self) -> bool:
        if "chat_template" in self._document("tokenizer_config.json", "{}"):
            return bool(self._document("tokenizer_config.json")["chat_template"])
        return any(self._read(f"chat_template.{kind}") for kind in ("jinja", "json"))

    def _document(self, name: str, default: str = "") -> dict[str, Any]:
        try:
            document = json.loads(self._read(name) or default)
        except ValueError:
            document = None
        if not isinstance(document, dict):
            raise Unknown(f"its {name} is missing, or is not JSON")
        return document

    def _read(self, name: str) -> bytes | None:
        """None if the model has no such file."""
        repo = hub_id(self.source)
        folder = self.folder or (_snapshot(repo) if repo else None)
        try:
            if folder and (folder / name).is_file():
                return (folder / name).read_bytes()
        except OSError as error:
            raise Unknown(f"its {name} cannot be read: {error.strerror}") from None
        if self.folder or (folder and any(folder.glob("*.safetensors"))):
            return None
        if repo is None and not self.source.startswith(sources.MODELSCOPE):
            raise Unknown("it is not on this machine")
        if not self.online or os.environ.get("HF_HUB_OFFLINE", "0").lower() not in ("", "0", "false"):
            raise Unknown("it is not in this machine's hub cache")
        if repo:
            endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
            return _download(f"{endpoint}/{repo}/resolve/main/{name}", _token())
        repo = self.source.removeprefix(sources.MODELSCOPE)
        return _download(f"https://modelscope.cn/models/{repo}/resolve/master/{name}", "")


def hub_id(source: str) -> str | None:
    """The id on Hugging Face that `source` is, or that a path into a hub cache spells."""
    if found := _IN_A_CACHE.search(source):
        return f"{found[1]}/{found[2]}"
    return source if _ID.fullmatch(source) else None


def _home() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return Path(os.environ.get("HF_HOME", default)).expanduser()


def _snapshot(repo: str) -> Path | None:
    cache = Path(os.environ.get("HF_HUB_CACHE", _home() / "hub")).expanduser()
    folder = cache / f"models--{repo.replace('/', '--')}"
    try:
        return folder / "snapshots" / (folder / "refs/main").read_text().strip()
    except OSError:
        return None


def _token() -> str:
    try:
        return (os.environ.get("HF_TOKEN") or (_home() / "token").read_text()).strip()
    except OSError:
        return ""


def _download(url: str, token: str) -> bytes | None:
    """In a thread, since a look-up of the name obeys no timeout."""
    import urllib.error
    import urllib.request

    result: list[bytes | Unknown | None] = []

    def get() -> None:
        request = urllib.request.Request(url)
        if token:  # a redirect may lead to another host
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        try:
            with urllib.request.urlopen(request, timeout=SECONDS) as reply:
                result.append(reply.read(MAX_BYTES))
        except urllib.error.HTTPError as error:
            result.append(None if error.code == 404 else Unknown(f"the hub answers {error.code}"))
        except (OSError, ValueError, HTTPException):
            result.append(Unknown("the hub cannot be reached"))

    thread = threading.Thread(target=get, daemon=True)
    thread.start()
    thread.join(SECONDS)
    found = result[0] if result else Unknown(f"the hub did not answer in {SECONDS} s")
    if isinstance(found, Unknown):
        raise found
    return found
