"""Asks uv on this machine which files a node needs. It follows this machine's settings for indexes."""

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
    arch: str
    glibc: str
    python: str
    driver: int  # NVIDIA's, or 0
    # The GPUs' compute capabilities. Not in the repr, which keys the cache of built wheels: those suit any.
    capabilities: tuple[float, ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, node: NodePlatform, python: str) -> Self:
        return cls(node["arch"], node["glibc"], python, node["driver"], node["capabilities"])

    @property
    def glibc_minor(self) -> int:
        return max(minor for minor in _GLIBCS if minor <= max(17, int(self.glibc.split(".")[1])))

    def rank(self, wheel: str) -> int | None:
        """Returns a lower number for a wheel that fits more closely, and None for one that does not fit."""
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
    """uv failed. Code looks for names in `uv_output`, and never in the message around it."""

    def __init__(self, message: str, uv_output: str = "") -> None:
        super().__init__(message)
        self.uv_output = uv_output


class Unreached(UvFailure):
    """An index did not answer."""


class Unsolvable(UvFailure, BadInput):
    """No set of versions meets the requirements."""


class UnfitTorch(BadInput):
    """The torch that uv chose cannot run on a node's GPUs or driver."""


class Resolver:
    def __init__(self, platform: Platform, caps: Iterable[str] = ()) -> None:
        self.platform = platform
        self._caps = list(caps)
        self._offline = os.environ.get("PIP_NO_INDEX", "").lower() in ("1", "true", "yes", "on")

    def files(self, requirements: list[str], without: Iterable[str] = ()) -> list[File]:
        """Returns a wheel, or else a source archive, of each package that `requirements` need."""
        try:
            return self._with_best_torch(requirements, list(without))
        except Unreached:
            if self._offline or not _find_links():
                raise
            self._offline = True
            return self._with_best_torch(requirements, list(without))

    def _with_best_torch(self, requirements: list[str], without: list[str]) -> list[File]:
        *preferred, last = self._torch_choices()
        for choice in preferred:
            try:
                return self._fitting(requirements, without, *choice)
            except Error as error:
                if isinstance(error, Unreached) and "pytorch" not in error.uv_output:
                    raise
        try:
            return self._fitting(requirements, without, *last)
        except (Unsolvable, UnfitTorch) as error:
            is_about_torch = isinstance(error, UnfitTorch) or "torch" in error.uv_output
            index = cuda.sources(self.platform.driver, self.platform.capabilities)[0][1]
            if not index.startswith("cu") or not is_about_torch:
                raise
            raise BadInput(
                f"these GPUs and their driver need a torch from PyTorch's own index {index}, and none that "
                "suits the other packages could be had; let this machine reach that index, or put such a "
                f"wheel in a folder that UV_FIND_LINKS names. Without that index, {error}"
            ) from None

    def _torch_choices(self) -> Iterator[tuple[str, str]]:
        """Yields a constraint and one of torch's indexes, best first. Wheels in a folder need no index."""
        platform = self.platform
        names = [wheel.name for folder in _find_links() for wheel in Path(folder).glob("torch-*+c*-*.whl")]
        local = {parse_wheel_filename(name)[1]: name for name in names if platform.rank(name) is not None}
        unfit = [version for version, name in local.items() if self._problem([name])]
        sources = cuda.sources(platform.driver, platform.capabilities)
        for version in sorted(local, reverse=True) if len(sources) > 1 else []:
            if version not in unfit and (platform.driver or version.local == "cpu"):
                yield f"torch=={version}", ""
        for constraint, index in sources:
            if not (index and self._offline):
                yield "\n".join(filter(None, [constraint, *(f"torch!={bad}" for bad in unfit)])), index

    def _problem(self, names: list[str]) -> Problem | None:
        torch = cuda.Torch.among(names)
        platform = self.platform
        return torch.problem(platform.driver, platform.capabilities) if platform.driver and torch else None

    def _fitting(self, wanted: list[str], without: list[str], constraint: str, index: str) -> list[File]:
        files = [self._file(package) for package in self._compile(wanted, without, constraint, index)]
        problem = self._problem([file["name"] for file in files])
        if problem:
            raise UnfitTorch(f"the packages cannot run on a node: {problem}")
        return files

    def _compile(self, wanted: list[str], without: list[str], constraint: str, backend: str) -> list[Any]:
        platform = self.platform
        options = ["--format=pylock.toml", "--python", sys.executable, f"--python-version={platform.python}"]
        options += [f"--python-platform={platform.arch}-manylinux_2_{platform.glibc_minor}"]
        options += [f"--torch-backend={backend}"] if backend else []
        options += ["--no-index"] if self._offline else []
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
            hit = [cap for cap in self._caps if cap in error.uv_output]
            if hit:
                raise Unsolvable(f"{error}\n{_CAPPED.format(', '.join(hit))}", error.uv_output) from None
            raise

    def _file(self, package: dict[str, Any]) -> File:
        wheels = [_file(wheel) for wheel in package.get("wheels", [])]
        ranked = {rank: wheel for wheel in wheels if (rank := self.platform.rank(wheel["name"])) is not None}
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
    parts = urlsplit(entry.get("url") or Path(entry["path"]).as_uri())
    url = parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="").geturl()
    name = Path(entry.get("name") or unquote(parts.path)).name
    return File(name=name, url=url, sha256=entry.get("hashes", {}).get("sha256"), size=entry.get("size", 0))


def interpreter(arch: str, pythons: str) -> tuple[str, File]:
    """Returns the version and the archive of the CPython that uv would install on such a node."""
    options = ["--only-downloads", "--all-platforms", "--all-arches", "--output-format=json"]
    fitting = SpecifierSet(pythons) & "<3.13"  # the newest for which every trainer has wheels
    offers = {
        Version(offer["version"]): offer["url"]
        for offer in json.loads(_uv("python", "list", *options, files={}))
        if offer["key"] == f"cpython-{offer['version']}-linux-{arch}-gnu" and offer["version"] in fitting
    }
    if not offers:
        raise Error(f"uv knows no CPython {pythons} for {arch}; install one at the same path on every node")
    return str(max(offers)), _file({"url": offers[max(offers)]})


def _find_links() -> list[str]:
    links = [*os.environ.get("UV_FIND_LINKS", "").split(","), *os.environ.get("PIP_FIND_LINKS", "").split()]
    places = [unquote(link[7:]) if link.startswith("file://") else link for link in links if link]
    return [place if "://" in place else str(user_path(place).absolute()) for place in places]


def _uv(*arguments: str, files: dict[str, str]) -> str:
    env = {ours: os.environ[pips] for pips, ours in _FROM_PIP.items() if os.environ.get(pips)}
    if "UV_INDEX" in env and "UV_INDEX" not in os.environ:
        # pip takes the best version of all indexes, while uv stops at the first index that has the name.
        env["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    env |= os.environ | ({"UV_FIND_LINKS": ",".join(_find_links())} if _find_links() else {})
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
    said = re.sub(r"(?m)^warning: .*\n|(?<=://)[^/\s]*@", "", done.stderr).strip()[-3000:]
    if re.search(r"Failed to fetch|Request failed|Network connectivity", said):
        raise Unreached(
            "this machine cannot reach a package index. Name a mirror in UV_DEFAULT_INDEX, "
            f"or a folder of wheels in UV_FIND_LINKS. uv said:\n{said}",
            said,
        )
    raise Unsolvable(f"the packages cannot be installed together; mend the list. uv said:\n{said}", said)
