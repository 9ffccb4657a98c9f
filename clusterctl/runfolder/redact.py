"""Removes credentials from the URLs in a job's settings, before others see them."""

import re
from typing import Any

_PRIVATE = re.compile(r"(?<=://)[^/\s]*@|(?<=\?)[\w-]+=\S*")  # a URL's login, and its query


def without_passwords(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_passwords(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_passwords(item) for item in value]
    return _PRIVATE.sub("…", value) if isinstance(value, str) else value
