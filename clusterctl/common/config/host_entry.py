"""`HostEntry`, and what the readers of all formats of host list share."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from clusterctl.common.config.load import read_text
from clusterctl.errors import BadInput

MAX_HOSTS = 1024


@dataclass(frozen=True)
class HostEntry:
    """One machine of a host list, with the SSH settings that the list gives for it."""

    host: str
    name: str | None = None  # what an Ansible inventory or a `ray up` file calls it
    user: str | None = None
    port: int | None = None
    key: str | None = None
    jump: str | None = None
    slots: int | None = None
    warning: str | None = None  # about a setting that could not be carried over

    @property
    def address(self) -> str:
        """The machine as user@host:port, without the parts that are not known."""
        user = f"{self.user}@" if self.user else ""
        port = f":{self.port}" if self.port else ""
        return f"{user}{self.host}{port}"


def split_address(address: str) -> tuple[str | None, str, int | None]:
    """Returns the user, the host and the port of user@host:port. A part that is left out is None."""
    user, _, rest = address.rpartition("@")
    found = re.fullmatch(r"(.*):(\d{1,9})", rest)
    if not found:
        return user or None, rest, None
    return user or None, found[1], int(found[2])


def too_many(place: object) -> BadInput:
    """Returns the error for a host list that is over the limit."""
    return BadInput(f"{place}: more than {MAX_HOSTS} hosts, which is the limit; check the range")


def key_file(key: object, source: Path) -> str | None:
    """Returns the path of an SSH key that the host list `source` names, as an inventory should hold it.

    Ansible and Ray look for a relative path in the current folder. That is usually the folder of their
    file, so the key is looked for there too.
    """
    if not key:
        return None
    text = str(key)
    if text.startswith("~"):
        return text

    path = Path(text)
    beside_source = source.parent / text
    if beside_source.exists() and not path.exists():
        path = beside_source
    return str(path.absolute())


def proxy_jump(command: str) -> str | None:
    """Returns the jump host of a ProxyCommand that does no more than `ssh -W %h:%p HOST`, or else None."""
    command = re.sub(r"-W ?\[?%h\]?:%p", "-W", command)
    words = [word for word in command.split() if word != "-q"]
    if len(words) != 3 or words[0] != "ssh":
        return None

    hosts = [word for word in words[1:] if word != "-W"]
    return hosts[0] if len(hosts) == 1 else None


class _Loader(yaml.SafeLoader):
    """A YAML loader that takes Ansible's `!vault` and `!unsafe` values as plain text."""


_Loader.add_multi_constructor("!", lambda _, __, node: str(node.value))


def read_yaml(path: Path, text: str | None = None) -> Any:
    """Parses a YAML file. `text` is its content, if the caller has read it already."""
    if text is None:
        text = read_text(path)
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # no line is shown: it may hold a password
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None)
        detail = f": {problem}" if problem else ""
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise BadInput(f"{place}: not valid YAML{detail}; correct it") from None
