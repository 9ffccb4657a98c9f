"""One machine of a host list, as every format of list gives it."""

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
        return f"{f'{self.user}@' if self.user else ''}{self.host}{f':{self.port}' if self.port else ''}"


def split_address(address: str) -> tuple[str | None, str, int | None]:
    """Split user@host:port."""
    user, _, rest = address.rpartition("@")
    found = re.fullmatch(r"(.*):(\d{1,9})", rest)
    return user or None, found[1] if found else rest, int(found[2]) if found else None


def too_many(place: object) -> BadInput:
    return BadInput(f"{place}: more than {MAX_HOSTS} hosts, which is the limit; check the range")


def key_file(key: object, source: Path) -> str | None:
    """Ansible and Ray look for a relative path in the current folder, which is usually their file's."""
    if not key or str(key).startswith("~"):
        return str(key) if key else None
    beside = source.parent / str(key)
    return str((beside if beside.exists() and not Path(str(key)).exists() else Path(str(key))).absolute())


def proxy_jump(command: str) -> str | None:
    """Return the jump host of a ProxyCommand that does no more than `ssh -W %h:%p HOST`."""
    words = [word for word in re.sub(r"-W ?\[?%h\]?:%p", "-W", command).split() if word != "-q"]
    rest = [word for word in words[1:] if word != "-W"]
    return rest[0] if words[:1] == ["ssh"] and len(words) == 3 and len(rest) == 1 else None


class _Loader(yaml.SafeLoader):
    """Takes Ansible's `!vault` and `!unsafe` values as the text that they are written as."""


_Loader.add_multi_constructor("!", lambda _, __, node: str(node.value))


def read_yaml(path: Path, text: str | None = None) -> Any:
    try:
        return yaml.load(read_text(path) if text is None else text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # no line is shown: it may hold a password
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise BadInput(f"{place}: not valid YAML{f': {problem}' if problem else ''}; correct it") from None
