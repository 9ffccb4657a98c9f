"""clusterctl from Python. docs/python-api.md describes it; the package's other modules may change freely."""

import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import tomlkit

from clusterctl.cluster import access, down, status, up
from clusterctl.cluster.status import Status
from clusterctl.config.inventory import load_inventory
from clusterctl.config.sources import user_path
from clusterctl.errors import BadInput, Error
from clusterctl.jobs import follow, records, runs, submit
from clusterctl.jobs.runs import Run
from clusterctl.remote.fleet import Fleet

__all__ = ["BadInput", "Cluster", "Error", "Run", "Status"]


class Cluster:
    """The cluster of one inventory. Leaving a `with` block ends its SSH sessions, and leaves it running."""

    def __init__(self, inventory: str | Path | None = None) -> None:
        self._inventory = load_inventory(
            inventory or os.environ.get("CLUSTERCTL_INVENTORY") or "inventory.toml"
        )
        self._fleet = Fleet()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._fleet.__exit__()

    def up(self, timeout: float = up.TIMEOUT_SECONDS) -> Status:
        """Make the cluster match the inventory. Returns when every node is alive."""
        return up.up(self._inventory, self._fleet, timeout)

    def status(self) -> Status:
        return status.status(self._inventory, self._fleet)

    def submit(self, job: str | Path, settings: Mapping[str, Any] | None = None) -> Run:
        """Returns once the job runs or is queued. `settings` override its keys, like {"train.lr": 1e-6}."""
        target = self._target()
        overrides = [_setting(key, value) for key, value in (settings or {}).items()]
        inputs_dir = target.courier.inputs_dir if target.courier else None
        draft = submit.read(user_path(job), overrides, inputs_dir)
        return runs.wait(target, submit.submit(target, draft), 120, during=("PENDING",))

    def wait(self, run: Run | str, timeout: float | None = None) -> Run:
        """The run once it has ended, well or not. TimeoutError after `timeout` seconds leaves it running."""
        began, target = time.monotonic(), self._target()

        def check(now: Run) -> None:
            if now.live and timeout is not None and time.monotonic() - began >= timeout:
                raise TimeoutError(f"{now.id} is still {now.status} after {timeout:g} s")

        return follow.follow(target, _find(target, run), check)

    def metrics(self, run: Run | str) -> dict[str, dict[int, float]]:
        """Each metric's values by step, as far as the run has come. Works after `down`."""
        target = self._target()
        return records.Metrics(target.store, _find(target, run).id).update().curves

    def down(self, force: bool = False) -> None:
        """Stop the cluster and keep its run folders. Refuses while jobs run or wait, unless forced."""
        down.down(self._inventory, self._fleet, force)
        self._fleet.log_out()

    def _target(self) -> runs.Target:
        return access.reach(self._inventory, self._fleet)


def _find(target: runs.Target, run: Run | str) -> Run:
    return runs.find(target, run if isinstance(run, str) else run.id)


def _setting(key: str, value: Any) -> str:
    """As `--set` takes it."""
    holder = tomlkit.array()  # in which a dict, too, stays on one line
    try:
        holder.append(json.loads(json.dumps(value, default=os.fspath)))
    except (TypeError, ValueError):
        raise BadInput(
            f"{key} = {value!r}: a setting is text, a number, a bool, or a list or dict of those"
        ) from None
    return f"{key}={holder.as_string()[1:-1]}"
