"""Resolves requirements into the package files that a node needs, by running uv on the laptop.

It follows the laptop's pip and uv environment variables for package indexes.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from packaging import tags
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename
from packaging.version import Version
from uv import find_uv_bin

from clusterctl.common.config.sources import user_path
from clusterctl.control.runtimes import cuda
from clusterctl.control.runtimes.gpu_choice import Problem
from clusterctl.errors import BadInput, Error
from clusterctl.node.records import File, NodePlatform

RESOLVE_SECONDS = 900
_GLIBCS = [17, 28, *range(31, 41)]  # those that uv has a platform for
_FROM_PIP = {"PIP_INDEX_URL": "UV_DEFAULT_INDEX", "PIP_EXTRA_INDEX_URL": "UV_INDEX"}
_CAPPED = "{} is clusterctl's cap on untested releases; name that package in runtime.packages to lift it"
# flash-attn's setup.py cannot even list its requirements without torch and nvcc.
_SETTINGS = '[[dependency-metadata]]\nname = "flash-attn"\nrequires-dist = ["torch", "einops"]\n'
# vLLM asks for llguidance 1.7, whose wheels need glibc 2.31 and whose source needs Rust. It serves only
# structured outputs, so older nodes, such as RHEL 8's, get the last release that has a wheel for them.
_LLGUIDANCE = "llguidance>=1.6.1,<1.8"
_LLGUIDANCE_GLIBC = 31


@dataclass(frozen=True)
class Platform:
    """The properties of a node that decide which wheels it can install."""

    arch: str
    glibc: str
    python: str
    driver: int  # the major version of the NVIDIA driver, or 0
    # The GPUs' compute capabilities. The repr is the cache key of built wheels, which run on any GPU, so this
    # field is left out of it.
    capabilities: tuple[float, ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, node: NodePlatform, python: str) -> Self:
        return cls(node["arch"], node["glibc"], python, node["driver"], node["capabilities"])

    @property
    def glibc_minor(self) -> int:
        """The minor version of the newest glibc that uv can target and that is no newer than the node's."""
        installed = max(17, int(self.glibc.split(".")[1]))
        return max(minor for minor in _GLIBCS if minor <= installed)

    def rank(self, wheel: str) -> int | None:
        """Ranks a wheel's file name for this platform: lower is a closer fit, and None is incompatible."""
        names = [f"manylinux_2_{minor}" for minor in range(self.glibc_minor, 4, -1)]
        names += ["manylinux2014", "manylinux2010", "manylinux1", "linux"]
        platforms = [f"{name}_{self.arch}" for name in names]
        version = Version(self.python).release[:2]
        abi = "cp{}{}".format(*version)
        known = [*tags.cpython_tags(version, [abi], platforms)]
        known += tags.compatible_tags(version, abi, platforms)
        offered = parse_wheel_filename(wheel)[3]
        return next((rank for rank, tag in enumerate(known) if tag in offered), None)


class UvFailure(Error):
    """Raised when uv fails. Code may search `uv_output` for package names, but never the message."""

    def __init__(self, message: str, uv_output: str = "") -> None:
        super().__init__(message)
        self.uv_output = uv_output


class Unreached(UvFailure):
    """Raised when a package index cannot be reached, or uv times out."""


class Unsolvable(UvFailure, BadInput):
    """Raised when no set of package versions meets the requirements."""


class UnfitTorch(BadInput):
    """Raised when the torch that uv chose cannot run on a node's GPUs or driver."""


class Resolver:
    """Resolves requirements into package files for one platform, with a torch build that suits its GPUs."""

    def __init__(self, platform: Platform, caps: Iterable[str] = ()) -> None:
        self.platform = platform
        self._caps = list(caps)
        self._offline = os.environ.get("PIP_NO_INDEX", "").lower() in ("1", "true", "yes", "on")

    def files(self, requirements: list[str], without: Iterable[str] = ()) -> list[File]:
        """Returns a wheel, or else a source archive, for each requirement and all its dependencies.

        The packages in `without` are left out. If no package index can be reached, the folders of wheels in
        UV_FIND_LINKS and PIP_FIND_LINKS are tried alone.
        """
        try:
            return self._with_best_torch(requirements, list(without))
        except Unreached:
            if self._offline or not _find_links():
                raise
            self._offline = True
            return self._with_best_torch(requirements, list(without))

    def _with_best_torch(self, requirements: list[str], without: list[str]) -> list[File]:
        """Resolves the requirements with each source of torch in turn, and returns the first success."""
        *preferred, last_choice = self._torch_choices()
        for choice in preferred:
            try:
                return self._fitting(requirements, without, *choice)
            except Error as error:
                # If only PyTorch's own index is unreachable, the next source may still work.
                if isinstance(error, Unreached) and "pytorch" not in error.uv_output:
                    raise

        try:
            return self._fitting(requirements, without, *last_choice)
        except (Unsolvable, UnfitTorch) as error:
            is_about_torch = isinstance(error, UnfitTorch) or "torch" in error.uv_output
            _, index = cuda.sources(self.platform.driver, self.platform.capabilities)[0]
            if not index.startswith("cu") or not is_about_torch:
                raise
            raise BadInput(
                f"the nodes' GPUs and driver need a torch from PyTorch's own index {index}, and none that "
                "suits the other packages was found; let this machine reach that index, or put such a "
                f"wheel in a folder that UV_FIND_LINKS names. Without that index, {error}"
            ) from None

    def _torch_choices(self) -> Iterator[tuple[str, str]]:
        """Yields the ways to get torch, best first, each as uv constraints and the name of a PyTorch index.

        The index is "" for PyPI, and for a wheel in a local folder.
        """
        platform = self.platform
        local_wheels = self._local_torch_wheels()
        unusable = [version for version, name in local_wheels.items() if self._problem([name])]
        sources = cuda.sources(platform.driver, platform.capabilities)

        if len(sources) > 1:  # PyPI's build is not the best for this platform
            for version in sorted(local_wheels, reverse=True):
                if version not in unusable and (platform.driver or version.local == "cpu"):
                    yield f"torch=={version}", ""

        exclusions = [f"torch!={version}" for version in unusable]
        for constraint, index in sources:
            if index and self._offline:
                continue
            constraints = [constraint, *exclusions] if constraint else exclusions
            yield "\n".join(constraints), index

    def _local_torch_wheels(self) -> dict[Version, str]:
        """Returns the names of the compatible +cpu and +cuNNN torch wheels in local folders, by version."""
        wheels = {}
        for folder in _find_links():
            for wheel in Path(folder).glob("torch-*+c*-*.whl"):
                if self.platform.rank(wheel.name) is not None:
                    version = parse_wheel_filename(wheel.name)[1]
                    wheels[version] = wheel.name
        return wheels

    def _problem(self, names: list[str]) -> Problem | None:
        """Returns why the torch among these wheel names cannot run on the platform's GPUs, or None."""
        torch = cuda.Torch.among(names)
        platform = self.platform
        return torch.problem(platform.driver, platform.capabilities) if platform.driver and torch else None

    def _fitting(self, wanted: list[str], without: list[str], constraint: str, index: str) -> list[File]:
        """Resolves requirements with one source of torch, and refuses a torch that the GPUs cannot run."""
        files = [self._file(package) for package in self._compile(wanted, without, constraint, index)]
        problem = self._problem([file["name"] for file in files])
        if problem:
            raise UnfitTorch(f"the packages cannot run on a node: {problem}")
        return files

    def _compile(self, wanted: list[str], without: list[str], constraint: str, backend: str) -> list[Any]:
        """Runs `uv pip compile` for the platform, and returns the package entries of its pylock.toml."""
        platform = self.platform
        options = ["--format=pylock.toml", "--python", sys.executable, f"--python-version={platform.python}"]
        options += [f"--python-platform={platform.arch}-manylinux_2_{platform.glibc_minor}"]
        if backend:
            options.append(f"--torch-backend={backend}")
        if self._offline:
            options.append("--no-index")

        files = {
            "wanted.txt": "\n".join(wanted),
            "constraints.txt": "\n".join([constraint, *self._caps]),
            "without.txt": "\n".join(without),
            "uv.toml": _SETTINGS,
        }
        if platform.glibc_minor < _LLGUIDANCE_GLIBC and not any("llguidance" in line for line in wanted):
            files["overrides.txt"] = _LLGUIDANCE
            options += ["--overrides=overrides.txt", "--only-binary=llguidance"]

        arguments = ["wanted.txt", "--constraints=constraints.txt", "--excludes=without.txt", *options]
        try:
            return tomllib.loads(_uv("pip", "compile", *arguments, files=files)).get("packages", [])
        except Unsolvable as error:
            blocking_caps = [cap for cap in self._caps if cap in error.uv_output]
            if blocking_caps:
                advice = _CAPPED.format(", ".join(blocking_caps))
                raise Unsolvable(f"{error}\n{advice}", error.uv_output) from None
            raise

    def _file(self, package: dict[str, Any]) -> File:
        """Returns the wheel of a resolved package that fits the platform best, or else its source archive."""
        ranked = {}
        for entry in package.get("wheels", []):
            wheel = _file(entry)
            rank = self.platform.rank(wheel["name"])
            if rank is not None:
                ranked[rank] = wheel
        if ranked:
            return ranked[min(ranked)]

        source = package.get("sdist") or package.get("archive")
        if source:
            return _file(source)
        raise BadInput(
            f"{package['name']} comes from a repository or a folder, which has no checksum to lock; name "
            "an archive of it (NAME @ https://.../COMMIT.tar.gz), or a wheel that you made with `uv build`"
        )


def _file(entry: dict[str, Any]) -> File:
    """Converts a file entry of pylock.toml to a `File`, removing any credentials from its URL."""
    parts = urlsplit(entry.get("url") or Path(entry["path"]).as_uri())
    address = parts.netloc.rpartition("@")[2]
    url = parts._replace(netloc=address, fragment="").geturl()
    name = Path(entry.get("name") or unquote(parts.path)).name
    return File(name=name, url=url, sha256=entry.get("hashes", {}).get("sha256"), size=entry.get("size", 0))


def interpreter(arch: str, pythons: str) -> tuple[str, File]:
    """Returns the version and archive of a standalone CPython for `arch`, within the specifier `pythons`."""
    options = ["--only-downloads", "--all-platforms", "--all-arches", "--output-format=json"]
    allowed = SpecifierSet(pythons) & "<3.13"  # 3.12 is the newest for which every trainer has wheels

    urls = {}
    for offer in json.loads(_uv("python", "list", *options, files={})):
        version = offer["version"]
        if offer["key"] == f"cpython-{version}-linux-{arch}-gnu" and version in allowed:
            urls[Version(version)] = offer["url"]
    if not urls:
        raise Error(f"uv knows no CPython {pythons} for {arch}; install one at the same path on every node")

    newest = max(urls)
    return str(newest), _file({"url": urls[newest]})


def _find_links() -> list[str]:
    """Returns the folders and URLs of wheels that UV_FIND_LINKS and PIP_FIND_LINKS name."""
    links = [*os.environ.get("UV_FIND_LINKS", "").split(","), *os.environ.get("PIP_FIND_LINKS", "").split()]
    places = []
    for link in filter(None, links):
        place = unquote(link.removeprefix("file://")) if link.startswith("file://") else link
        if "://" not in place:
            place = str(user_path(place).absolute())
        places.append(place)
    return places


def _uv_environment() -> dict[str, str]:
    """Returns this process's environment variables, with pip's index settings translated for uv."""
    env = {uv_name: os.environ[name] for name, uv_name in _FROM_PIP.items() if os.environ.get(name)}
    if "UV_INDEX" in env and "UV_INDEX" not in os.environ:
        # pip takes the best version of all indexes, while uv stops at the first index that has the name.
        env["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    env |= os.environ

    links = _find_links()
    if links:
        env["UV_FIND_LINKS"] = ",".join(links)
    return env


def _uv(*arguments: str, files: dict[str, str]) -> str:
    """Runs uv in a temporary folder that holds `files` (texts by file name), and returns its output."""
    env = _uv_environment()
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, "utf-8")
        command = [find_uv_bin(), "--color=never", *arguments]
        seconds = RESOLVE_SECONDS
        try:
            done = subprocess.run(
                command, cwd=folder, env=env, input="", capture_output=True, text=True, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            raise Unreached(f"uv did not end in {RESOLVE_SECONDS} s; check this machine's network") from None
    if not done.returncode:
        return done.stdout

    # Remove uv's warnings, and any credentials in URLs.
    said = re.sub(r"(?m)^warning: .*\n|(?<=://)[^/\s]*@", "", done.stderr).strip()[-3000:]
    if re.search(r"Failed to fetch|Request failed|Network connectivity", said):
        raise Unreached(
            "this machine cannot reach a package index. Name a mirror in UV_DEFAULT_INDEX, "
            f"or a folder of wheels in UV_FIND_LINKS. uv said:\n{said}",
            said,
        )
    raise Unsolvable(f"the packages cannot be installed together; fix the list. uv said:\n{said}", said)
