"""Removes secrets from a job's settings and output, before others see them."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus

from clusterctl.common.runfolder import protocol
from clusterctl.node.files import file_io

HIDDEN = "…"
LEAST_SECRET = 4  # characters; to blank anything shorter would garble the text, and hide nothing
LEAST_UNDECLARED = 8  # the minimum for a variable that is not declared as a secret, but is named like one
NO_SECRETS = ("<", "[", "/")  # an undeclared value that starts so is a tokenizer's token or a path
_PRIVATE = re.compile(r"(?<=://)[^/\s]*@|(?<=\?)[\w-]+=\S*")  # a URL's login, and its query
_ENDING = (  # of a secret's name
    r"(?<![a-z0-9])(?:(?<!eos.)(?<!bos.)(?<!pad.)token|secret|password|passwd"
    r"|(?:api|access|secret|private)[_.-]?key)"
)
_SECRET_NAME = re.compile(rf"{_ENDING}$", re.IGNORECASE)
_ASSIGNED = re.compile(
    rf"""(?P<before>(?<![\w-])--[\w.-]*{_ENDING}\s+(?!-)|{_ENDING}(?:=(?!=)|["']?\s*[=:]\s*(?=["'])))"""
    r"""(?:"[^"]*"|'[^']*'|\S+)""",
    re.IGNORECASE,
)


def is_secret_name(name: str) -> bool:
    """Returns whether the name of a variable, option or key suggests a secret, like HF_TOKEN or --api-key."""
    return bool(_SECRET_NAME.search(name))


def without_passwords(value: Any) -> Any:
    """Hides the secrets that a text spells out: in a URL, or after a name such as --api-key or HF_TOKEN=."""

    def hide_in(text: str) -> str:
        text = _PRIVATE.sub(HIDDEN, text)
        return _ASSIGNED.sub(rf"\g<before>{HIDDEN}", text)

    return in_texts(value, hide_in)


def blank(value: Any, names: Iterable[str] = ()) -> Any:
    """Replaces each secret's value with `[NAME]`, in a text or in the texts within dicts and lists.

    The secrets are the environment variables in `names`, those that this process's run declares, and those
    that are named like a secret. Call this before a text is shortened, which could cut a secret in two.
    """
    stand_ins = _stand_ins(names)

    def replace(text: str) -> str:
        for form, stand_in in stand_ins:
            text = text.replace(form, stand_in)
        return text

    return in_texts(value, replace) if stand_ins else value


def hide(text: bytes, names: list[str]) -> bytes:
    """Replaces each secret's value with `[NAME]` in a program's output. It is `blank` for bytes."""
    return os.fsencode(blank(os.fsdecode(text), names))


def in_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy of `value` with `change` applied to every string, also within dicts and lists."""
    if isinstance(value, dict):
        return {key: in_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [in_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _stand_ins(names: Iterable[str]) -> list[tuple[str, str]]:
    """Returns pairs of a secret's spelling and the text that replaces it.

    The longest spelling comes first, since it may contain a shorter one.
    """
    named = [name for name in os.environ if is_secret_name(name)]
    least = {name: LEAST_UNDECLARED for name in named if not os.environ[name].startswith(NO_SECRETS)}
    least |= dict.fromkeys([*names, *_declared(os.environ.get(protocol.RUN_DIR))], LEAST_SECRET)

    found: dict[str, str] = {}
    for name, min_length in least.items():
        for line in os.environ.get(name, "").splitlines():
            secret = line.strip()
            if len(secret) >= min_length:
                found |= dict.fromkeys(_forms(secret), f"[{name}]")
    return sorted(found.items(), key=lambda pair: -len(pair[0]))


@functools.cache
def _declared(run_folder: str | None) -> list[str]:
    """Returns the names of the secrets that the job in a run folder declares."""
    stored = file_io.read_json(Path(run_folder, protocol.JOB)) if run_folder else {}
    return stored.get("job", {}).get("secrets", [])


@functools.cache
def _forms(secret: str) -> set[str]:
    """Returns the ways in which output may spell a secret: as it is, in a URL, in JSON or as a Python
    literal.
    """
    raw = os.fsencode(secret)
    in_urls = {quote(raw), quote(raw, safe=""), quote_plus(raw)}
    in_json = {json.dumps(secret, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)}
    literals = {repr(secret)[1:-1], repr(secret + "'\"")[1:-4], repr(raw)[2:-1]}
    return {secret} | in_urls | in_json | literals
