"""Runs the runtime's Python inside a Docker or Podman container, as this user and on the host's network."""

from __future__ import annotations

import json
import os
import pwd
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from .. import Refusal, RefusalWithFix, paths
from ..files import file_io
from ..records import ContainerSpec
from . import procs

PLAN = "CLUSTERCTL_CONTAINER"
PULL_SECONDS = 3600
ASCEND_DEVICES = ("/dev/davinci_manager", "/dev/devmm_svm", "/dev/hisi_hdc")
ASCEND_DRIVER = (
    "/usr/local/dcmi",
    "/usr/local/bin/npu-smi",
    "/usr/local/sbin/npu-smi",
    "/usr/local/Ascend/driver/lib64",
    "/usr/local/Ascend/driver/version.info",
    "/etc/ascend_install.info",
    "/etc/hccn.conf",
)

# A script that acts as the image's Python. It passes its environment to the container in one variable, never
# on a command line. Docker or Podman runs in the login's environment. Only Ray's containers are labelled.
_WRAPPER = f"""
import json, os, shlex, sys
plan = json.loads(os.environ.pop("{PLAN}"))
exports = "".join("export %s=%s\\n" % (name, shlex.quote(value)) for name, value in os.environ.items())
options = ["--workdir=" + os.getcwd()] + (plan["label"] if "{procs.MARK}" in os.environ else [])
command = plan["before"] + options + plan["after"] + sys.argv[1:]
os.execve(command[0], command, dict(plan["login"], CLUSTERCTL_SETUP=plan["activate"] + exports))
"""
# The bash script that the container starts with. It restores the environment, and then becomes Python.
_START = """
setup=$CLUSTERCTL_SETUP; unset CLUSTERCTL_SETUP; arguments=("$@"); set --; eval "$setup"
python=$(command -v "$0" || command -v "${0}3") || { echo "the image has no $0" >&2; exit 127; }
PATH=${python%/*}:$PATH exec "$python" "${arguments[@]}"
"""


def stand_in(
    settings: ContainerSpec, python: str | None, activate: str | None, env: dict[str, str]
) -> tuple[str, dict[str, str]]:
    """Writes a wrapper script that acts as the runtime's Python, but runs it inside the container.

    Returns the script's path, and the environment variables that the script must be run with.
    """
    tmp = paths.private(paths.user_tmp())
    live = paths.private(tmp / paths.live_dir(settings["cluster"]).name)
    file_io.write(live / "python", f"#!{sys.executable} -IS{_WRAPPER}".encode())
    (live / "python").chmod(0o700)

    tool, rootless = _tool(settings["tool"])
    plan = {
        "before": [tool, "run", *options(settings, Path(tool).name, rootless)],
        "label": [f"--label={_label(settings)}"],
        "after": [settings.get("id") or settings["image"], "-c", _START, python or "python"],
        "activate": f"{{ {activate}\n}} >&2 || exit\n" if activate else "",
        "login": dict(os.environ),
    }

    # GPU leases are labelled with the account's name, which the image does not know.
    account = pwd.getpwuid(os.getuid()).pw_name
    user = {"HOME": str(Path.home()), "USER": account, "LOGNAME": account, "PYTHONNOUSERSITE": "1"}
    return str(live / "python"), {**user, **env, PLAN: json.dumps(plan)}


def options(settings: ContainerSpec, tool: str, rootless: bool) -> list[str]:
    """Returns the options for `docker run` or `podman run`: namespaces, user, devices and volumes."""
    found = ["--rm", "--interactive", "--pull=never", "--log-driver=none", "--security-opt=label=disable"]
    found += ["--network=host", "--ipc=host", "--pid=host", "--uts=host"]

    if rootless:  # root in the container is this user
        found.append("--user=0:0")
        if tool == "podman":
            found.append("--group-add=keep-groups")
    else:
        groups = [f"--group-add={group}" for group in os.getgroups()]
        found += [f"--user={os.getuid()}:{os.getgid()}", *groups, "--ulimit=memlock=-1"]

    if settings["gpus"] != 0 and not settings["npus"] and shutil.which("nvidia-smi"):
        if tool == "docker":
            found += ["--gpus=all", *_nvidia_devices()]
        else:
            found.append("--device=nvidia.com/gpu=all")
    found += [f"--device={device}" for device in _devices(settings["npus"])]
    found += [f"--volume={volume}" for volume in _volumes(settings)]
    return [*found, "--env=CLUSTERCTL_SETUP", "--entrypoint=bash", *settings["options"]]


def _nvidia_devices() -> list[str]:
    """Returns a --device option for each of NVIDIA's device files.

    --gpus alone is not enough: `systemctl daemon-reload` revokes the devices that only its hook has granted.
    """
    if shutil.which("nvidia-modprobe") and not Path("/dev/nvidia-uvm").exists():
        _run(["nvidia-modprobe", "-u", "-c=0"])  # otherwise the first CUDA program makes it
    return [f"--device={path}" for path in sorted(Path("/dev").glob("nvidia*")) if path.is_char_device()]


def _devices(npus: int | list[int] | None) -> list[str]:
    """Returns the InfiniBand and Ascend NPU device files that the container needs."""
    found = [str(path) for path in Path("/dev").glob("infiniband")]
    if npus:
        present = sorted(int(path.name[len("davinci") :]) for path in Path("/dev").glob("davinci[0-9]*"))
        chosen = npus if isinstance(npus, list) else present[:npus]
        if not set(chosen) <= set(present) or (isinstance(npus, int) and npus > len(present)):
            raise RefusalWithFix(
                f"npus is {npus}, but /dev/davinci* has {present}", "try `clusterctl play ascend`"
            )
        found += [*(f"/dev/davinci{index}" for index in chosen), *ASCEND_DEVICES]
    return found


def _volumes(settings: ContainerSpec) -> list[str]:
    """Returns the container's bind mounts: the home, clusterctl's folders, the NPU driver and [runtime]
    mounts.
    """
    # Images keep software in /root, which root's own home would cover.
    home = ["~"] if Path.home() != Path("/root") else [paths.HOME, "~/.cache"]
    folders = {Path(folder).expanduser() for folder in [*home, *settings["folders"]]} | {paths.user_tmp()}
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    folders |= {folder.resolve() for folder in folders}  # ~/.clusterctl may be a link to a larger disk

    found = [f"{folder}:{folder}" for folder in sorted(folders) if not folders & set(folder.parents)]
    if settings["npus"]:
        found += [f"{path}:{path}:ro" for path in ASCEND_DRIVER if Path(path).exists()]

    for mount in settings["mounts"]:
        source, _, target = mount.partition(":")
        path = Path(source).expanduser()
        if not path.exists():  # Docker would create it, owned by root
            raise RefusalWithFix(
                f"[runtime] mounts names {source}, which is not on this node", "check the path"
            )
        if not target.startswith("/"):  # the mount has only options, or nothing, after its source
            target = f"{path}:{target}"
        found.append(f"{path}:{target}".rstrip(":"))
    return found


def _tool(named: str | None) -> tuple[str, bool]:
    """Returns the path of Docker or Podman, and whether it runs containers without root."""
    docker = shutil.which("docker")
    podman = shutil.which("podman")
    problem = f"this node has no {named or 'docker or podman'}"

    if docker and named != "podman":
        done = _run([docker, "info", "--format", "{{.ServerVersion}} {{.SecurityOptions}}"])
        version = done.stdout.partition(" ")[0]
        rootless = "rootless" in done.stdout
        if done.returncode:
            problem = f"Docker does not serve this user ({done.stderr.strip()[-200:]})"
        elif rootless and tuple(map(int, re.findall(r"\d+", version))) < (29, 5):
            problem = f"Docker {version} is rootless, and before 29.5 that keeps Ray off the host's network"
        else:
            return docker, rootless

    if podman and named != "docker":
        return podman, os.getuid() != 0
    raise RefusalWithFix(problem, "install Podman or join the group docker, or use [runtime] preset")


def _run(command: list[str], seconds: float = 90) -> subprocess.CompletedProcess[str]:
    """Runs a command and captures its output. Raises Refusal if it takes longer than `seconds`."""
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=seconds)
    except subprocess.TimeoutExpired:
        raise Refusal(f"`{shlex.join(command)}` did not end in {seconds:g} s") from None


def _label(settings: ContainerSpec) -> str:
    """Returns the label of this cluster's containers. It includes the user, as users share Docker."""
    return f"clusterctl.cluster={os.getuid()}/{settings['cluster']}"


def image(settings: ContainerSpec) -> str | None:
    """Returns the ID of the runtime's container image, or None if this node does not have the image."""
    tool, _ = _tool(settings["tool"])
    done = _run([tool, "image", "inspect", "--format", "{{.Id}}", settings["image"]])
    return done.stdout.strip() or None


def pull(settings: ContainerSpec) -> str | None:
    """Pulls the runtime's container image from its registry, and returns the image's ID."""
    tool, _ = _tool(settings["tool"])
    done = _run([tool, "pull", "--quiet", settings["image"]], PULL_SECONDS)
    if done.returncode:
        raise RefusalWithFix(
            f"the image {settings['image']} is not here and cannot be pulled ({done.stderr.strip()[-300:]})",
            "check its name, log in to its registry there, or load it from a file",
        )
    return image(settings)


def remove(settings: ContainerSpec | None) -> None:
    """Removes this cluster's containers, and no others."""
    if not settings:
        return
    tool, _ = _tool(settings["tool"])
    listing = [tool, "ps", "--all", "--quiet", f"--filter=label={_label(settings)}"]
    ours = _run(listing).stdout.split()
    if not ours:
        return

    done = _run([tool, "rm", "--force", *ours])
    if done.returncode and "in progress" not in done.stderr and _run(listing).stdout.split():
        raise Refusal(f"cannot remove the containers {' '.join(ours)}: {done.stderr.strip()[-300:]}")
