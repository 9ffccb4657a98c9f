"""Calls a function of clusterctl.node on the head and prints the result, for a client without SSH."""

import base64
import contextlib
import hashlib
import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from clusterctl.node import Refusal, describe
from clusterctl.node.jobs import boot
from clusterctl.node.runs import accounts

# Protocol, not to be reworded: begins the line of output that holds the reply, as JSON.
REPLY = "clusterctl reply: "


def main() -> None:
    """Runs the request that the first argument holds, as JSON in base64, and prints the reply."""
    request = json.loads(base64.b64decode(sys.argv[1]))
    common = request["common"]
    path = request["path"]
    places = accounts.places(common, request["shared"])
    whole_path = Path(accounts.folder_for(places, path), path) if path else Path(common)

    module, _, name = request["function"].rpartition(".")
    function = getattr(import_module(f"clusterctl.node.{module}"), name)

    reply: dict[str, Any]
    try:
        reply = {"result": function(str(whole_path.expanduser()), **request["args"])}
    except (Refusal, OSError) as error:
        reply = {"error": describe(error)}
    places = accounts.places(common, request["shared"])  # also of the runs that the call has just found
    links = {folder: _link(folder) for folder in {places["own"], *places["elsewhere"].values()}}
    print(REPLY + json.dumps(reply | {"places": places, "links": links}))


def _link(folder: str) -> str:
    """Links a folder into Ray's log folder, and returns the link's name.

    Ray's log API serves the files in its log folder and by design follows links there, so a client without
    SSH can then read the folder.
    """
    target = Path(folder).expanduser()
    digest = hashlib.sha256(bytes(target)).hexdigest()[:8]
    link = Path(boot.raylet_flag("log_dir"), f"clusterctl-{digest}")
    with contextlib.suppress(FileExistsError):
        link.symlink_to(target)
    return link.name


if __name__ == "__main__":
    main()
