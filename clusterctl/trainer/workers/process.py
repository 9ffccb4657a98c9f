"""The Ray actor in which a plain class runs. It can start, and import, before the driver knows the class.

Ray turns a constructor's error into plain text, so the class is built by a call too.
"""

import gc
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray

from clusterctl.errors import Error
from clusterctl.node.host import net
from clusterctl.node.jobs import stacks
from clusterctl.trainer.workers.slot import Slot, locate


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses the garbage collector during imports, and exempts all that they create from later scans.

    Large libraries make millions of objects that are never freed.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def check_cancelled() -> None:
    """Raises if the driver has cancelled the call that this actor is running."""
    if ray.is_initialized():
        context = ray.get_runtime_context()
        if context.get_actor_id() and context.is_canceled():
            raise Error("the call was cancelled")


class WorkerProcess:
    """The Ray actor. It holds one object, whose class arrives with the first `call`."""

    def __init__(self, variables: dict[str, str], name: str) -> None:
        os.environ.update(variables)
        stacks.set_name(name)
        self.held: Any = None

    def locate(self, bundle: int) -> Slot:
        return locate(bundle)

    def set_variables(self, variables: dict[str, str]) -> None:
        os.environ.update(variables)

    def import_modules(self, names: list[str]) -> None:
        with gc_paused():
            for name in names:
                importlib.import_module(name)

    def call(self, kind: type[Any], method: str, *args: Any, **named: Any) -> Any:
        """Calls a method of the held object. The method "construct" stands for its constructor."""
        if self.held is None:
            _use_the_nodes_address()
            self.held = object.__new__(kind)
        if method == "construct":
            return self.held.__init__(*args[0])
        return getattr(self.held, method)(*args, **named)


@dataclass
class Member:
    """A handle of a `WorkerProcess`, on which the methods of `kind` are called as those of an actor."""

    actor: Any
    kind: type

    def __getattr__(self, method: str) -> "_RemoteMethod":
        if method.startswith("_"):
            raise AttributeError(method)
        return _RemoteMethod(self.actor.call, (self.kind, method))


@dataclass
class _RemoteMethod:
    """One method of a `Member`, with the `options` and `remote` of a Ray actor's method."""

    call: Any  # Ray's handle on `WorkerProcess.call`
    kind_and_name: tuple[type, str]

    def options(self, **options: Any) -> "_RemoteMethod":
        return _RemoteMethod(self.call.options(**options), self.kind_and_name)

    def remote(self, *args: Any, **named: Any) -> Any:
        return self.call.remote(*self.kind_and_name, *args, **named)


def _use_the_nodes_address() -> None:
    """Makes Gloo, NCCL and vLLM use the address that Ray has for this node.

    On a cluster that we did not start, they would otherwise go by the hostname.
    """
    ip = ray.util.get_node_ip_address()
    os.environ.setdefault("VLLM_HOST_IP", ip)
    for interface in net.interfaces():
        if interface["ip"] == ip:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface["name"])
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface['name']}")
