"""What a tracker outside the lab is told of a job: no variable, password or folder of a host."""

import re
from typing import Any

from clusterctl.common.runfolder import redact
from clusterctl.common.runfolder.redact import HIDDEN

_FOLDERS = re.compile(r"^node:.*/|(?<![^\s=,'\"(\[])(?:node:|file://)?(?:~[\w-]*/|/[^\s/]+/)(?:[^\s/]+/)*")
_URL = re.compile(r"(\w+://[^/\s]*)(\S*)")
_LONG_SEGMENT = re.compile(r"[^/]{16,}")  # of a URL's path, where a webhook has its key
_OPTION = re.compile(r"--[A-Za-z][\w.-]*|-[A-Za-z]")
_NAME = re.compile(r"[A-Za-z_+][\w.+]*")  # of a variable, or of a key as Hydra takes it
_NUMBER = re.compile(r"-?\d{1,6}(\.\d{1,6})?(e-?\d{1,2})?")
_SCRIPT = re.compile(r"[\w.-]+\.(py|sh)")


def of(job: dict[str, Any]) -> dict[str, Any]:
    config = redact.blank({key: value for key, value in job.items() if key != "env"}, job.get("secrets", ()))
    config = redact.in_texts(redact.without_passwords(config), _without_places)
    if isinstance(extra := config.get("extra"), dict):
        config["extra"] = {key: HIDDEN if _is_private(key) else value for key, value in extra.items()}
    if isinstance(command := config.get("command"), str):
        config["command"] = _outline(command)
    return config


def _is_private(option: str) -> bool:
    return redact.is_secret_name(option) or option.lower().endswith("key") or ".env_vars." in option


def _without_places(text: str) -> str:
    text = _URL.sub(lambda url: url[1] + _LONG_SEGMENT.sub(HIDDEN, url[2]), text)
    return _FOLDERS.sub(f"{HIDDEN}/", text)


def _outline(command: str) -> str:
    """Any word may be a password, so only these stay: the program, scripts, names, numbers and URLs."""
    words = command.split()
    shown = []
    for before, word in zip([None, *words], words, strict=False):
        name, equals, value = word.partition("=")
        if value.strip("=") and (_OPTION.fullmatch(name) or _NAME.fullmatch(name)):
            shown.append(f"{name}={_value(name, value)}")
        elif _OPTION.fullmatch(word) or (before is None and not equals):
            shown.append(word)
        else:
            shown.append(_value(before or "", word))
    return " ".join(shown)


def _value(name: str, word: str) -> str:
    file = word.rpartition("/")[2]
    if _is_private(name):
        return HIDDEN
    if _NUMBER.fullmatch(word) or _URL.fullmatch(word):
        return word
    return file if _SCRIPT.fullmatch(file) else HIDDEN
