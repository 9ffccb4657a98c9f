"""The name under which a person owns runs and nodes, where several people share one account."""

import getpass
import os

from clusterctl.errors import BadInput

VARIABLE = "CLUSTERCTL_USER"
LONGEST = 64


def current_owner() -> str:
    """Returns $CLUSTERCTL_USER, or else the login name, or else the user's numeric ID."""
    try:
        name = os.environ.get(VARIABLE) or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        name = str(os.getuid())

    if not name.isprintable() or name != name.strip() or len(name) > LONGEST:
        rule = f"a name has at most {LONGEST} printable characters, and no space at its ends"
        raise BadInput(f"{VARIABLE} is {name!r}, but {rule}; set it to one like 'ada'")
    return name
