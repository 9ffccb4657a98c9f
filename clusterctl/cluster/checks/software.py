"""Does each node have a runtime that Ray will accept, and that agrees with the others?"""

import time
from collections.abc import Iterator

from clusterctl.cluster.checks import Finding
from clusterctl.cluster.site import Site
from clusterctl.remote.host import Host

OLDEST_RAY = (2, 55)
OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}  # by CUDA's major version
TRAINING = ("torch", "deepspeed", "transformers", "vllm")
CLOCK_SECONDS = 2


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdigit())


def ray(site: Site) -> Iterator[Finding]:
    """Ray refuses a node whose Ray, or Python down to the patch number, differs from the head's."""
    head = site.inventory.head
    wanted = site.facts.get(head, {}).get("versions", {})
    for name in site.hosts:
        found = site.facts[name]["versions"]
        differing = [key for key in ("python", "ray") if key in wanted and found.get(key) != wanted[key]]
        if name not in site.runtimes:
            yield Finding(
                "runtime", name, "warn", "its environment is not built yet", "`clusterctl up` builds it"
            )
        elif error := site.facts[name].get("runtime_error"):
            cause, _, fix = error.rpartition("; ") if "; " in error else (error, "", "mend [runtime]")
            yield Finding("runtime", name, "fail", cause, fix)
        elif "ray" not in found or "aiohttp" not in found:
            lacks = "Ray's dashboard packages" if "ray" in found else "Ray"
            yield Finding("runtime", name, "fail", f"the runtime lacks {lacks}", "install ray[default] in it")
        elif numbers(found["ray"]) < OLDEST_RAY:
            fix = "upgrade it to {}.{} or later".format(*OLDEST_RAY)
            yield Finding("runtime", name, "fail", f"its Ray {found['ray']} is too old", fix)
        elif differing:
            detail = ", ".join(
                f"its {key} is {found[key]} and {head}'s is {wanted[key]}" for key in differing
            )
            yield Finding("runtime", name, "fail", detail, "Ray needs the same on every node")
        else:
            yield Finding("runtime", name, "ok", f"Python {found['python']}, Ray {found['ray']}")


def packages(site: Site) -> Iterator[Finding]:
    known = {name: found for name in site.hosts if (found := site.facts[name]["versions"])}
    first = site.inventory.head if site.inventory.head in known else next(iter(known), "")
    for name, found in known.items():
        differing = [
            f"its {key} is {found.get(key, 'missing')} and {first}'s is {known[first].get(key, 'missing')}"
            for key in TRAINING
            if found.get(key) != known[first].get(key)
        ]
        if differing:
            yield Finding(
                "packages", name, "fail", ", ".join(differing), "install the same versions on every node"
            )
        else:
            held = ", ".join(f"{key} {found[key]}" for key in TRAINING if key in found)
            yield Finding("packages", name, "ok", held or "no trainer is installed")


def driver(site: Site) -> Iterator[Finding]:
    for name in site.hosts:
        known = site.facts[name]
        cuda, version = known["versions"].get("cuda"), known["driver"]
        if not version or "torch" not in known["versions"] or site.inventory.nodes[name].gpus == 0:
            continue
        least = OLDEST_DRIVERS.get(numbers(cuda)[0], max(OLDEST_DRIVERS.values())) if cuda else 0
        if not cuda:
            yield Finding(
                "driver", name, "fail", "it has GPUs, but its torch is a CPU build", "install a CUDA build"
            )
        elif numbers(version) < (least,):
            detail = (
                f"torch is built for CUDA {cuda}, which needs driver {least} or later, and it has {version}"
            )
            yield Finding(
                "driver", name, "fail", detail, "upgrade the driver, or install torch for an older CUDA"
            )
        else:
            yield Finding("driver", name, "ok", f"driver {version} suits CUDA {cuda}")


def compiler(site: Site) -> Iterator[Finding]:
    for name in site.hosts:
        if found := site.facts[name]["compiler"]:
            yield Finding("compiler", name, "ok", found)
        elif "deepspeed" in site.facts[name]["versions"]:
            detail = (
                "it has no C++ compiler, and DeepSpeed compiles its kernels on first use, "
                "as for train.offload"
            )
            yield Finding("compiler", name, "warn", detail, "install g++, or name one as CXX under [env]")


def clocks(site: Site) -> Iterator[Finding]:
    def offset(host: Host) -> tuple[float, float]:
        """From this machine's clock, and how far off that may be."""
        before, theirs, after = time.time(), host.call("health.now"), time.time()
        return theirs - (before + after) / 2, (after - before) / 2

    offsets = site.each(offset)
    first = site.inventory.head if site.inventory.head in offsets else next(iter(offsets), "")
    for name, (seconds, doubt) in offsets.items():
        gap = seconds - offsets[first][0]
        if abs(gap) > CLOCK_SECONDS + doubt + offsets[first][1]:
            detail = f"its clock is {abs(gap):.0f} s {'ahead of' if gap > 0 else 'behind'} {first}'s"
            yield Finding("clock", name, "warn", detail, "turn on time sync: `timedatectl set-ntp true`")
        else:
            yield Finding("clock", name, "ok", f"within {CLOCK_SECONDS} s of {first}'s")
