"""Which Python each node runs Ray with, as the arguments of node/runtime.py's `resolve`."""

from clusterctl.cluster.site import Site
from clusterctl.playbook import environment
from clusterctl.playbook.environment import Found, Runtime


def locate(site: Site) -> dict[str, Runtime]:
    """Changes nothing. A node whose runtime `up` has yet to build is left out."""
    return _taken(site, environment.locate(site.inventory, list(site.hosts.values())))


def provide(site: Site) -> dict[str, Runtime]:
    """Each node's runtime, ready for use."""
    return _taken(site, environment.provide(site.inventory, list(site.hosts.values())))


def _taken(site: Site, found: Found) -> dict[str, Runtime]:
    for name, error in found.failures.items():
        site.drop(name, error)
    return found.runtimes
