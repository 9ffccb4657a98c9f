"""Uploads a run's package to Ray, and deletes what a run leaves on a node outside its folder on the head.

Ray unpacks a package once on each node, and every job that names it runs in that folder. So each submission
gets a unique package name, and with it a working folder of its own.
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

CACHED = 4  # packages that the head keeps


def name_for(run_id: str) -> str:
    return f"{_prefix(run_id)}{os.urandom(4).hex()}.zip"


def _prefix(run_id: str) -> str:
    return f"_ray_pkg_{hashlib.sha256(run_id.encode()).hexdigest()[:16]}"


def with_texts(package: bytes, texts: dict[str, str]) -> bytes:
    """Returns the zip with these files added."""
    buffer = io.BytesIO(package)
    with zipfile.ZipFile(buffer, "a") as archive:
        for name, text in texts.items():
            archive.writestr(zipfile.ZipInfo(name), text.encode(errors="surrogateescape"))
    return buffer.getvalue()


def upload(dashboard: str, token: str | None, name: str, package: bytes) -> None:
    url = f"{dashboard}/api/packages/gcs/{name}"
    ask_ray("GET", url, token, expected=b"404")  # asking pins the package in Ray's store
    ask_ray("PUT", url, token, package)


def ask_ray(method: str, url: str, token: str | None, data: bytes = b"", expected: bytes = b"200") -> bytes:
    status, *body = web.request(method, url, {"Authorization": f"Bearer {token}"} if token else {}, 120, data)
    if status != expected:
        raise Refusal(f"Ray answered {status.decode()}: {b''.join(body)[-300:].decode(errors='replace')}")
    return b"".join(body)


def publish(
    cluster: str, dashboard: str, digest: str, name: str, texts: dict[str, str], data: bytes = b""
) -> bool:
    """Give Ray the package and `texts` as `name`. Returns False if it is in neither `data` nor the cache."""
    live = paths.live_dir(cluster)
    kept = live / "packages" / digest
    if data:
        file_io.write(kept, data, parents=True)
        for old in sorted(kept.parent.glob("[!.]*"), key=os.path.getmtime)[:-CACHED]:
            file_io.delete(old)
    data = data or file_io.contents(kept)
    if data:
        upload(dashboard, (live / "token").read_text(), name, with_texts(data, texts))
    return bool(data)


def delete_run(cluster: str, run_id: str, copy: str | None, snapshots: str | None = None) -> None:
    """Delete a run's secrets, its working folders, and this node's `copy` of its folder and `snapshots`.

    A former head has a run folder in the place of a copy, which stays.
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
