"""Does one thing to the run folders for a control side that has no SSH, and prints the answer."""

import base64
import contextlib
import hashlib
import json
import sys
from pathlib import Path

from clusterctl.node import boot, files

REPLY = "clusterctl reply: "


def main() -> None:
    request = json.loads(base64.b64decode(sys.argv[1]))
    root = Path(request["root"]).expanduser()
    # Ray's log API serves files from its log folder, and by design follows links there.
    link = Path(boot.raylet_flag("log_dir"), f"clusterctl-{hashlib.sha256(bytes(root)).hexdigest()[:8]}")
    with contextlib.suppress(FileExistsError):
        link.symlink_to(root)
    result = getattr(files, request["function"])(str(root / request["path"]), **request["args"])
    print(REPLY + json.dumps({"result": result, "link": link.name}))


if __name__ == "__main__":
    main()
