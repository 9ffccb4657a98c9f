"""Prints the version of a package in the runtime, for the laptop, without importing the package."""

import json
import sys
from importlib import metadata, util
from pathlib import Path

# Protocol, not to be reworded: begins the line of output that holds the reply, as JSON.
REPLY = "clusterctl version: "


def of(package: str) -> str | None:
    """Returns a package's version: None if the package is missing, and "" if it states no version.

    For a source tree that is not installed, the version is read from its version.txt.
    """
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
