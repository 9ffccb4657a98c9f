"""Converts the settings that a caller of the Python API gives into the KEY=VALUE texts that `--set` takes."""

import itertools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from clusterctl.common.config import load
from clusterctl.errors import BadInput

Overrides = Mapping[str, Any] | Sequence[str]  # values by dotted key, or "KEY=VALUE" as for --set


def as_settings(overrides: Overrides) -> Sequence[str]:
    """Returns overrides of a job's keys as KEY=VALUE texts, whether they came as a dict or as such texts."""
    if isinstance(overrides, Mapping):
        return [_setting(key, value) for key, value in overrides.items()]
    return overrides


def combinations(sweep: Overrides) -> Iterable[Sequence[str]]:
    """Returns the KEY=VALUE settings of each run of a sweep: every combination of the swept values.

    An empty sweep gives one run with no settings.
    """
    if not isinstance(sweep, Mapping):
        return load.sweep(sweep)

    axes = []
    for key, values in sweep.items():
        axes.append([_setting(key, value) for value in values])
    return itertools.product(*axes)


def _setting(key: str, value: Any) -> str:
    """Returns KEY=VALUE with the Python value written as TOML on one line, as `--set` takes it."""
    import tomlkit

    array = tomlkit.array()  # inside an array, tomlkit writes even a dict on one line
    try:
        plain_value = json.loads(json.dumps(value, default=os.fspath))
        array.append(plain_value)
    except (TypeError, ValueError):
        raise BadInput(
            f"{key} = {value!r}: a setting is text, a number, a bool, or a list or dict of those"
        ) from None

    without_brackets = array.as_string()[1:-1]
    return f"{key}={without_brackets}"
