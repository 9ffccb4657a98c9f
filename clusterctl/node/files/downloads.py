"""Downloads files, verifies their checksums, and resumes interrupted downloads. The laptop uses it too."""

from __future__ import annotations

import http.client
import os
import queue
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from urllib.parse import urlsplit

from .. import Refusal, describe
from ..records import File
from . import copy_target, inbox
from .file_io import PIECE

SILENT_SECONDS = 15
STREAMS = 4
TRIES = 3


def fetch(folder: str, files: list[File], env: dict[str, str]) -> Iterator[bytes]:
    """Downloads `files` into `folder`, and regularly yields the number of newly received bytes, as digits.

    Afterwards each file is either complete and correct, or absent.
    """
    target = Path(folder).expanduser()
    target.mkdir(parents=True, exist_ok=True)
    session = _Session(env)

    with ThreadPoolExecutor(STREAMS) as pool:
        jobs = [pool.submit(session.get, file, target / file["name"]) for file in files]
        try:
            pending = True
            while pending:
                pending = bool(wait(jobs, 0.3).not_done)
                counts = [session.arrived.get() for _ in range(session.arrived.qsize())]
                yield str(sum(counts)).encode()
        finally:
            session.stopped.set()

    for job in jobs:
        job.result()


def absent(folder: str, names: list[str]) -> list[str]:
    """Returns those of `names` that do not exist in `folder`."""
    return [name for name in names if not Path(folder, name).expanduser().exists()]


def opener(env: dict[str, str]) -> urllib.request.OpenerDirector:
    """Returns a urllib opener that uses the proxies set in `env`, and otherwise those of this process."""
    proxies = dict(urllib.request.getproxies())
    for name, value in env.items():
        if name.lower().endswith("_proxy"):
            scheme = name.lower()[: -len("_proxy")]
            proxies[scheme] = value
    return urllib.request.build_opener(urllib.request.ProxyHandler(proxies))


class _Session:
    """The state that the download threads of one `fetch` share: progress, a stop flag and dead servers."""

    def __init__(self, env: dict[str, str]) -> None:
        self._opener = opener(env)
        self._dead: dict[str, str] = {}  # servers that are not tried again, and why
        self.arrived: queue.SimpleQueue[int] = queue.SimpleQueue()
        self.stopped = threading.Event()

    def get(self, file: File, path: Path) -> None:
        """Downloads one file to `path`, with retries, unless it is there with the right checksum."""
        if self.stopped.is_set() or (path.exists() and inbox.sha256(path) == file["sha256"]):
            return
        path.unlink(missing_ok=True)
        server = urlsplit(file["url"]).netloc
        if not file["url"].startswith("http"):
            return

        part = copy_target.part_of(path, file["sha256"] or "")
        if not file["sha256"]:  # a partial download could not be verified
            part.unlink(missing_ok=True)

        for _ in range(TRIES):
            cause = self._dead.get(server) or self._attempt(part, file, server)
            if self.stopped.is_set():
                return
            if not cause:
                copy_target.sync([part])  # before the rename, since `absent` trusts any file with that name
                part.replace(path)
                return
        raise Refusal(f"cannot download {file['name']} from {server}: {cause}")

    def _attempt(self, part: Path, file: File, server: str) -> str:
        """Downloads the rest of a file. Returns why it is still incomplete, or "" if it is complete."""
        try:
            self._extend(part, file)
        except urllib.error.HTTPError as error:
            return str(error)
        except (OSError, http.client.HTTPException) as error:
            if not part.exists():
                self._dead[server] = describe(error)
            return describe(error) or "no answer"

        if self.stopped.is_set() or file["sha256"] in (None, inbox.sha256(part)):
            return ""
        part.unlink()
        return "its checksum is not the one that the index gave"

    def _extend(self, part: Path, file: File) -> None:
        """Downloads the missing end of a file into its partial file, by an HTTP range request if possible."""
        had = part.stat().st_size if part.exists() else 0
        request = urllib.request.Request(file["url"], headers={"User-Agent": "clusterctl"})
        if had:
            had -= 1  # a range that begins at the end would be refused
            request.add_header("Range", f"bytes={had}-")
        login = file.get("login")
        if login:
            request.add_unredirected_header("Authorization", login)

        with self._opener.open(request, timeout=SILENT_SECONDS) as response:
            with os.fdopen(os.open(part, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as out:
                out.seek(had if response.status == 206 else 0)
                for piece in iter(lambda: response.read(PIECE), b""):
                    out.write(piece)
                    self.arrived.put(len(piece))
                    if self.stopped.is_set():
                        return
            if response.length:
                raise ConnectionError("the connection ended early")
