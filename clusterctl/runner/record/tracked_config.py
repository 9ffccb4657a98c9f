"""Makes the copy of a job's settings that is sent to an outside tracker, such as Weights & Biases.

The copy holds no environment variable, no password and no folder of a host.
"""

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
    """Returns the job's settings without `env`, and with secrets and folders hidden."""
    settings = {key: value for key, value in job.items() if key != "env"}
    config = redact.blank(settings, job.get("secrets", ()))
    config = redact.without_passwords(config)
    config = redact.in_texts(config, _without_places)

    extra = config.get("extra")
    if isinstance(extra, dict):
        config["extra"] = {key: HIDDEN if _is_private(key) else value for key, value in extra.items()}

    command = config.get("command")
    if isinstance(command, str):
        config["command"] = _outline(command)
    return config


def _is_private(option: str) -> bool:
    """Returns whether an option's name suggests that its value is a secret or an environment variable."""
    return redact.is_secret_name(option) or option.lower().endswith("key") or ".env_vars." in option


def _without_places(text: str) -> str:
    """Hides the folders in a text's paths, and the long parts of its URLs, which may be keys."""
    text = _URL.sub(lambda url: url[1] + _LONG_SEGMENT.sub(HIDDEN, url[2]), text)
    return _FOLDERS.sub(f"{HIDDEN}/", text)


def _outline(command: str) -> str:
    """Returns a command line with every word hidden that could be a password.

    Only the program, script names, the names of options and variables, numbers and URLs stay.
    """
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
    """Returns what may be shown of the value `word` of the option `name`."""
    file = word.rpartition("/")[2]
    if _is_private(name):
        return HIDDEN
    if _NUMBER.fullmatch(word) or _URL.fullmatch(word):
        return word
    return file if _SCRIPT.fullmatch(file) else HIDDEN
