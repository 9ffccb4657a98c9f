"""Has the node's supervisor start Ray at boot, without root: by a systemd user unit, or else by cron."""

from __future__ import annotations

import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

from .. import Refusal, paths
from ..files import file_io
from ..loader import PACKAGE
from . import shell

_UNIT = """\
[Unit]
Description=clusterctl {cluster}
ConditionHost={host}

[Service]
Type=oneshot
RemainAfterExit=yes
KillMode=process
WorkingDirectory={folder}
ExecStart="{python}" -E -S -m {package}.service

[Install]
WantedBy=default.target
"""


def _name(cluster: str) -> str:
    """Returns the name of the systemd unit or cron entry. It includes the host, as nodes may share a home."""
    return f"clusterctl-{cluster}-{socket.gethostname()}"


def _marker(cluster: str) -> Path:
    """Returns the file that records that this host starts the cluster at boot, and by which mechanism."""
    return paths.cluster_dir(cluster) / f"at-boot-{socket.gethostname()}"


def _unit(cluster: str) -> Path:
    return Path.home() / ".config/systemd/user" / f"{_name(cluster)}.service"


def installed(cluster: str) -> bool:
    """True if the cluster is set up to start when this node boots."""
    return _marker(cluster).exists()


def install(cluster: str) -> str:
    """Sets the cluster up to start when this node boots. Returns the mechanism used: "systemd" or "cron"."""
    node = file_io.read_json(paths.live_dir(cluster) / "spec.json")["node"]
    folder = paths.node_dir(cluster, node)

    if _by_systemd(cluster, folder):
        mechanism = "systemd"
    elif _by_cron(cluster, folder):
        mechanism = "cron"
    else:
        raise Refusal(
            "Ray cannot start at boot: this user may use neither lingering systemd units nor cron. "
            "Have an admin run `loginctl enable-linger USER`, or remove cluster.start_at_boot"
        )
    _marker(cluster).write_text(mechanism)
    return mechanism


def _by_systemd(cluster: str, folder: Path) -> bool:
    """Installs and enables a systemd user unit that starts the cluster at boot. Returns True on success."""
    if shell.output("loginctl", "--no-ask-password", "enable-linger") is None:
        return False  # without lingering, user units wait for a login

    places = {"folder": str(folder).replace("%", "%%"), "python": sys.executable.replace("%", "%%")}
    text = _UNIT.format(cluster=cluster, host=socket.gethostname(), package=PACKAGE, **places)
    file_io.write(_unit(cluster), text.encode(), parents=True)
    if shell.output("systemctl", "--user", "enable", _unit(cluster).name) is None:
        _unit(cluster).unlink()
    return _unit(cluster).exists()


def _by_cron(cluster: str, folder: Path) -> bool:
    """Adds an @reboot line that starts the cluster to this user's crontab. Returns True on success."""
    start = f"cd {shlex.quote(str(folder))} && {shlex.quote(sys.executable)} -E -S -m {PACKAGE}.service"
    # A home folder on the network may be mounted after cron has started.
    retrying = f"for i in 1 2 3 4 5 6 7 8 9 10; do {start} && break; sleep 30; done >/dev/null 2>&1"
    escaped = retrying.replace("%", "\\%")
    return _set_crontab(cluster, [f"@reboot {escaped} # {_name(cluster)}"])


def _set_crontab(cluster: str, ours: list[str]) -> bool:
    """Replaces this cluster's lines in the user's crontab with `ours`. Returns True on success."""
    english = {**os.environ, "LC_ALL": "C"}
    try:
        listing = subprocess.run(["crontab", "-l"], capture_output=True, text=True, timeout=20, env=english)
    except (OSError, subprocess.SubprocessError):
        return False
    if listing.returncode and "no crontab" not in listing.stderr:
        return False  # never replace a table that we could not read

    theirs = [line for line in listing.stdout.splitlines() if not line.endswith(f" # {_name(cluster)}")]
    table = "".join(f"{line}\n" for line in theirs + ours)
    return shell.output("crontab", "-", stdin=table) is not None


def remove(cluster: str) -> None:
    """Removes the systemd unit or cron entry that starts the cluster at boot, if there is one."""
    if not installed(cluster):
        return
    if _marker(cluster).read_text() == "systemd":
        shell.output("systemctl", "--user", "disable", _unit(cluster).name)
        file_io.delete(_unit(cluster))
    elif not _set_crontab(cluster, []):
        name = _name(cluster)
        raise Refusal(f"cannot edit the crontab; remove its line that ends in {name} with `crontab -e`")
    _marker(cluster).unlink()
