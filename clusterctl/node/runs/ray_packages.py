"""Uploads a run's package of code to Ray, and deletes the files that a run leaves outside its run folder.

Ray unpacks a package once on each node, and every job that names the package runs in that one folder. So each
submission gets a unique package name, and with it a working folder of its own.
"""

from __future__ import annotations

import glob
import hashlib
import io
import os
import shutil
import zipfile
from pathlib import Path

from .. import Refusal, paths
from ..files import file_io
from ..host import web
from . import history_order

CACHED = 4  # the number of packages that the head caches


def name_for(run_id: str) -> str:
    """Returns a new, unique name for a run's package in Ray."""
    return f"{_prefix(run_id)}{os.urandom(4).hex()}.zip"


def _prefix(run_id: str) -> str:
    """Returns the prefix that the names of all of a run's packages share."""
    return f"_ray_pkg_{hashlib.sha256(run_id.encode()).hexdigest()[:16]}"


def with_texts(package: bytes, texts: dict[str, str]) -> bytes:
    """Returns the zip archive `package` with text files added. `texts` maps their names to their contents."""
    buffer = io.BytesIO(package)
    with zipfile.ZipFile(buffer, "a") as archive:
        for name, text in texts.items():
            archive.writestr(zipfile.ZipInfo(name), text.encode(errors="surrogateescape"))
    return buffer.getvalue()


def upload(dashboard: str, token: str | None, name: str, package: bytes) -> None:
    """Uploads a zip archive to Ray's package store under `name`, through the dashboard's REST API."""
    url = f"{dashboard}/api/packages/gcs/{name}"
    ask_ray("GET", url, token, expected=b"404")  # asking pins the package in Ray's store
    ask_ray("PUT", url, token, package)


def ask_ray(method: str, url: str, token: str | None, data: bytes = b"", expected: bytes = b"200") -> bytes:
    """Sends an HTTP request to Ray and returns the body. Raises Refusal if the status is not `expected`."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    status, *chunks = web.request(method, url, headers, 120, data)
    body = b"".join(chunks)
    if status != expected:
        raise Refusal(f"Ray answered {status.decode()}: {body[-300:].decode(errors='replace')}")
    return body


def publish(
    cluster: str, dashboard: str, digest: str, name: str, texts: dict[str, str], data: bytes = b""
) -> bool:
    """Uploads a job's package to Ray as `name`, with the files in `texts` added.

    The package is `data`, which is then cached on the head under its `digest`. If `data` is empty, the cached
    package is used. Returns False if there is none, so that the caller must send it.
    """
    live = paths.live_dir(cluster)
    cached = live / "packages" / digest
    if data:
        file_io.write(cached, data, parents=True)
        oldest_first = sorted(cached.parent.glob("[!.]*"), key=os.path.getmtime)
        for old in oldest_first[:-CACHED]:
            file_io.delete(old)
    else:
        data = file_io.contents(cached)
        if not data:
            return False

    token = (live / "token").read_text()
    upload(dashboard, token, name, with_texts(data, texts))
    return True


def delete_run(cluster: str, run_id: str, copy: str | None, snapshots: str | None = None) -> None:
    """Deletes what a run has left on this node: its secrets, its Ray working folders, and the given folders.

    `copy` is this node's working copy of the run folder, and `snapshots` holds the snapshots of the run's
    models. On a former head, the path `copy` may be a real run folder, which is kept.
    """
    if copy and history_order.is_run_folder(Path(copy).expanduser()):
        copy = None

    for ending in (".json", "-????.json"):  # a resume's secrets are named after its submission
        for secrets in paths.cluster_dir(cluster).glob(f"secrets/{glob.escape(run_id)}{ending}"):
            file_io.delete(secrets)

    working = f"session_2*/runtime_resources/working_dir_files/{_prefix(run_id)}*"
    named = [Path(folder).expanduser() for folder in (copy, snapshots) if folder]
    for folder in [*paths.live_dir(cluster).glob(working), *named]:
        shutil.rmtree(folder, ignore_errors=True)
