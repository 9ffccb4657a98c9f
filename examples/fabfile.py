"""`fab up`, `fab status` and `fab down`, beside a task of your own: `fab -H gpu1 disk`."""

from fabric import task

from clusterctl.cluster.tasks import down, status, up

__all__ = ["disk", "down", "status", "up"]


@task
def disk(c):
    c.run("df -h ~")
