"""Keeps a Ray worker off a GPU that its cluster has not leased.

A node that has just joined offers all its GPUs to Ray, until the GPU broker has withheld them. Without this
hook, a task that was already waiting for a GPU would get there first.
"""

import os
import sys

WAIT_SECONDS = 10  # for the broker to lease the GPU, which it does if no other cluster has that GPU


class RayImport:
    """An import hook that wraps Ray's assignment of GPUs with a check of the leases, once Ray has loaded.

    It is an entry of `sys.meta_path`, but never finds a module itself.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        utils = sys.modules.get("ray._private.utils")
        assign = getattr(utils, "set_visible_accelerator_ids", None)  # called before each task and actor
        if not assign or assign.__module__ == __name__:
            return

        def assign_if_leased() -> object:
            _await_leases()
            return assign()

        utils.set_visible_accelerator_ids = assign_if_leased  # type: ignore[union-attr]


def _await_leases() -> None:
    """Waits until this worker's GPUs are leased, and exits the process if that does not happen in time."""
    gpus = sys.modules["ray"].get_runtime_context().get_accelerator_ids().get("GPU")
    if not gpus:
        return
    import time

    from clusterctl.node.gpus import lease_keeper
    from clusterctl.node.host import procs
    from clusterctl.node.jobs import boot

    raylet = str(procs.identity(boot.raylet()))
    deadline = time.monotonic() + WAIT_SECONDS
    while True:
        missing = [gpu for gpu in gpus if not lease_keeper.exist(raylet, gpu)]
        if not missing:
            return
        if time.monotonic() > deadline:
            where = f"{os.uname().nodename}'s GPU {missing[0]}"
            print(f"Ray gave this process {where}, which the job has not leased", file=sys.stderr, flush=True)
            os._exit(1)
        time.sleep(0.2)
