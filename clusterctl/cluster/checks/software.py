"""Does each node have a runtime that Ray will accept?"""

from collections.abc import Iterator

from clusterctl.cluster.checks import Finding
from clusterctl.cluster.site import Site

OLDEST_RAY = (2, 55)


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdigit())


def ray(site: Site) -> Iterator[Finding]:
    """Ray refuses a node whose Ray, or Python down to the patch number, differs from the head's."""
    head = site.inventory.head
    wanted = site.facts.get(head, {}).get("versions", {})
    for name in site.hosts:
        found = site.facts[name]["versions"]
        differing = [key for key in ("python", "ray") if key in wanted and found.get(key) != wanted[key]]
        if error := site.facts[name].get("runtime_error"):
            yield Finding("runtime", name, "fail", error)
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
