"""Submits a run again after its head was restarted. The supervisor calls this in the run's `code` folder."""

import io
import json
import os
import sys
import time
import zipfile
from pathlib import Path

from clusterctl.node import Refusal, files, web
from clusterctl.runner import protocol

MAX_REVIVALS = 5  # a job may itself be what brings the head down


def revive(run: Path, dashboard: str) -> None:
    if files.read_json(run / protocol.STATE)["status"] not in protocol.LIVE:
        return  # it was stopped while the head was starting
    order = files.read_json(run / protocol.ORDER_FILE)
    order |= {"revivals": order.get("revivals", 0) + 1, "submission": f"{order['id']}-{os.urandom(2).hex()}"}
    if order["revivals"] > MAX_REVIVALS:
        raise Refusal(f"the head was restarted {order['revivals']} times under it")
    package = io.BytesIO()
    with zipfile.ZipFile(package, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name in files.tree(str(run / protocol.CODE)):
            archive.write(run / protocol.CODE / name, name)
    name = f"_ray_pkg_{os.urandom(12).hex()}.zip"
    _request("GET", f"{dashboard}/api/packages/gcs/{name}", expected=b"404")  # keeps it from being dropped
    _request("PUT", f"{dashboard}/api/packages/gcs/{name}", package.getvalue())
    _request(
        "POST", f"{dashboard}/api/jobs/", json.dumps(protocol.job_request(order, f"gcs://{name}")).encode()
    )
    deadline = time.monotonic() + 120  # the next run must not overtake this one
    while files.read_json(run / protocol.STATE)["submission"] != order["submission"]:
        if time.monotonic() > deadline:
            raise Refusal("its runner did not start in 120 s")
        time.sleep(0.1)


def _request(method: str, url: str, data: bytes = b"", expected: bytes = b"200") -> None:
    token = Path(os.environ["RAY_AUTH_TOKEN_PATH"]).read_text()
    status, *body = web.request(method, url, {"Authorization": f"Bearer {token}"}, 60, data)
    if status != expected:
        raise Refusal(f"Ray answered {status.decode()}: {b''.join(body)[-300:].decode(errors='replace')}")


if __name__ == "__main__":
    folder = Path.cwd().parent
    try:
        revive(folder, sys.argv[1])
    except Refusal as error:
        ending = {
            "status": protocol.FAILED,
            "message": f"it was not started again after a restart of the head: {error}",
        }
        files.write_json(folder / protocol.STATE, files.read_json(folder / protocol.STATE) | ending)
