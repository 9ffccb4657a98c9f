"""Real SSH hosts on one machine, in namespaces with no route out. `make lab` opens a shell in one."""

from tests.lab.lab import REPO, Lab, why_not
from tests.lab.modes import copy_for_all

__all__ = ["REPO", "Lab", "copy_for_all", "why_not"]
