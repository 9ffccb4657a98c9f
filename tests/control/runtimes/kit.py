"""Tiny packages to install, and ways to see what a node holds."""

import hashlib
import io
import os
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.lab import REPO, copy_for_all
from tests.lab.machine import until

OFFLINE = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/mnt/shared/wheels"}


def _metadata(name, version, needs):
    lines = ["Metadata-Version: 2.2", f"Name: {name}", f"Version: {version}", "Provides-Extra: default"]
    return "\n".join([*lines, *(f"Requires-Dist: {need}" for need in needs), ""])


def wheel(folder, name, version="1.0", needs=(), tag="py3-none-any", files=None):
    info = f"{name}-{version}.dist-info"
    content = {f"{name}.py": f"VERSION = {version!r}\n", **(files or {})}
    content |= {f"{info}/METADATA": _metadata(name, version, needs), f"{info}/RECORD": ""}
    content[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
    content[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in content)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for file, text in content.items():
            entry = zipfile.ZipInfo(file)
            entry.external_attr = (0o100755 if text.startswith("#!") else 0o100644) << 16
            archive.writestr(entry, text)
    return path


def index(folder, **versions):
    """A package index in a folder, with one release of each of these packages."""
    for name, version in versions.items():
        made = wheel(folder / name, name, version)
        link = f"{made.name}#sha256={hashlib.sha256(made.read_bytes()).hexdigest()}"
        (folder / name / "index.html").write_text(f'<a href="{link}">{made.name}</a>')
    return folder


def published_torches(folder, files=None):
    """PyPI's last torch for CUDA 12 and one for CUDA 13, each with the runtime that it depends on."""
    for version, cuda, need in (("2.10.0", "12.8", "-cu12==12.8.90"), ("2.14.0", "13.0", "==13.0.96")):
        content = {"torch/version.py": f"cuda: Optional[str] = {cuda!r}\n", **(files or {})}
        wheel(folder, "torch", version, [f"nvidia-cuda-runtime{need}"], files=content)
    wheel(folder, "nvidia_cuda_runtime_cu12", "12.8.90")
    parts = {"nvidia/cu13/lib/libcudart.so.13": "cudart\n", "nvidia/cu13/include/cuda_runtime.h": ""}
    wheel(folder, "nvidia_cuda_runtime", "13.0.96", files=parts)


def source(folder, name, build_needs=(), imports=()):
    """A package with no wheel. Each build adds the host's name to /mnt/shared/NAME-builds."""
    made = wheel(folder, name)
    backend = f"""
import shutil, socket
def build_wheel(folder, *_, **__):
    {"; ".join(f"import {module}" for module in imports) or "pass"}
    print(socket.gethostname(), file=open("/mnt/shared/{name}-builds", "a"), flush=True)
    shutil.copy("made", folder + "/{made.name}")
    return "{made.name}"
"""
    system = (
        f'[build-system]\nrequires = {list(build_needs)}\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    content = {"PKG-INFO": _metadata(name, "1.0", ()), "pyproject.toml": system, "backend.py": backend}
    with tarfile.open(folder / f"{name}-1.0.tar.gz", "w:gz") as archive:
        for file, data in [*((k, v.encode()) for k, v in content.items()), ("made", made.read_bytes())]:
            entry = tarfile.TarInfo(f"{name}-1.0/{file}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    made.unlink()


def prepared(lab, name):
    """Put the real wheels that mk/nodes.mk fetched where the laptop finds them."""
    folder = REPO / ".build/wheels" / name
    if not folder.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"run `make .build/wheels/{name}` first")
    copy_for_all(folder, lab.shared).rename(lab.shared / "wheels")


def picture(*folders):
    """Every file with its size, mode and time of change, and every folder."""
    return {
        path: path.is_dir() or (path.lstat().st_size, path.lstat().st_mode, path.lstat().st_mtime_ns)
        for folder in folders
        for path in Path(folder).rglob("*")
    }


def settles(lab, *arguments, **options):
    """`--check` changes nothing and foresees the run, after which a second run changes nothing."""
    homes = [node.home for node in lab.hosts.values()]
    before = picture(*homes)
    foreseen = lab.json("play", *arguments, "--check", **options)
    assert picture(*homes) == before
    first = lab.json("play", *arguments, **options)
    assert first["changed"] == foreseen["changed"] > 0
    assert lab.json("play", *arguments, **options)["changed"] == 0
    return first


def serve(machine, code, port, python="python3"):
    """Start a server there, which ends with the lab."""
    machine.write(f"server{port}.py", code)
    machine.sh(f"setsid {python} server{port}.py >server{port}.log 2>&1 &")
    until(lambda: machine.sh(f"echo >/dev/tcp/127.0.0.1/{port}", check=False).returncode == 0)


def cut_off(node, port):
    """The node can no longer dial this port anywhere."""
    chain = "chain out { type filter hook output priority 0; tcp dport %d reject with tcp reset; }"
    node.sh(f"echo 'table ip cut{port} {{ {chain % port}; }}' | nft -f -", user="root")
