"""Removes secrets from a job's settings and output, before others see them."""

import os
import re
from typing import Any

_PRIVATE = re.compile(r"(?<=://)[^/\s]*@|(?<=\?)[\w-]+=\S*")  # a URL's login, and its query


def without_passwords(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_passwords(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_passwords(item) for item in value]
    return _PRIVATE.sub("…", value) if isinstance(value, str) else value


def hide(text: bytes, names: list[str]) -> bytes:
    """Blank the values of the job's secrets, which are variables of these names."""
    for name in names:
        for line in os.environ.get(name, "").splitlines():
            if len(line) >= 4:  # to blank anything shorter would garble the log, and hide nothing
                text = text.replace(os.fsencode(line), f"[{name}]".encode())
    return text
