"""Tells the control side which version of a package the runtime has, without importing it."""

import json
import sys
from importlib import metadata, util
from pathlib import Path

# Protocol, not to be reworded: begins the line of output that holds the reply, as JSON.
REPLY = "clusterctl version: "


def of(package: str) -> str | None:
    """Returns None if it is missing, and "" if it has no version. A source tree may have a version.txt."""
    spec = util.find_spec(package)
    if spec is None or spec.origin is None:
        return None
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        file = Path(spec.origin).parent.with_name("version.txt")
        return file.read_text().strip() if file.exists() else ""


if __name__ == "__main__":
    print(REPLY + json.dumps(of(sys.argv[1])))
