"""Calls a function of clusterctl.node on the head and prints the result, for a client without SSH."""

import base64
import contextlib
import hashlib
import json
import sys
from importlib import import_module
from pathlib import Path

from clusterctl.node import Refusal, boot

REPLY = "clusterctl reply: "


def main() -> None:
    request = json.loads(base64.b64decode(sys.argv[1]))
    root = Path(request["root"]).expanduser()
    # Ray's log API serves files from its log folder, and by design follows links there.
    link = Path(boot.raylet_flag("log_dir"), f"clusterctl-{hashlib.sha256(bytes(root)).hexdigest()[:8]}")
    with contextlib.suppress(FileExistsError):
        link.symlink_to(root)
    module, _, name = request["function"].partition(".")
    function = getattr(import_module(f"clusterctl.node.{module}"), name)
    try:
        reply = {"result": function(str(root / request["path"]), **request["args"])}
    except Refusal as error:
        reply = {"error": str(error)}
    print(REPLY + json.dumps(reply | {"link": link.name}))


if __name__ == "__main__":
    main()
