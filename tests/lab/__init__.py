"""Real SSH hosts on one machine, in namespaces with no route out. `make lab` opens a shell in one."""

from tests.lab.lab import REPO, Lab, why_not

__all__ = ["REPO", "Lab", "why_not"]
