"""`fab up`, `fab submit ppo.toml`, `fab down` and more, beside tasks of your own."""

from fabric import task

from clusterctl.tasks import doctor, down, group, play, status, submit, up

__all__ = ["disk", "doctor", "down", "play", "status", "submit", "up", "uptime"]


@task
def disk(c):
    """On one host: fab -H gpu1 disk"""
    c.run("df -h ~")


@task
def uptime(c):
    """On every node of the inventory."""
    with group(c) as nodes:
        for connection, result in nodes.run("uptime", hide=True).items():
            print(connection.host, result.stdout.strip())
