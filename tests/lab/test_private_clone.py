import sys
import tempfile
from pathlib import Path

import pytest

from tests.lab.lab import COPIED, REPO
from tests.lab.machine import PATH, run

PROGRAM = """
from tests.lab import REPO, Lab
with Lab(1, runtime=REPO / ".venv") as lab:
    for _ in ("as it boots", "after a mount over the folder that holds the clone"):
        print(lab["n1"].sh(f"{lab.runtime}/bin/python -c 'print(6 * 7)'").stdout, end="")
        script = f"cd {REPO} && .venv/bin/python -c 'import clusterctl; print(49)'"
        print(lab.laptop.sh(script).stdout, end="")
        for machine in (lab["n1"], lab.laptop):
            machine.sh(f"mount -t tmpfs small {REPO.parent}", user="root")
"""


@pytest.mark.usefixtures("make_lab")  # which skips where there can be no lab
@pytest.mark.parametrize("place", ["/tmp", "/dev/shm"])  # a machine has its own of each
def test_the_lab_works_in_a_clone_that_was_made_under_umask_077(place):
    with tempfile.TemporaryDirectory(dir=place) as folder:
        clone = Path(folder)
        run(["cp", "-r", *(REPO / name for name in COPIED), clone])
        run([sys.executable, "-m", "venv", "--without-pip", clone / ".venv"])
        run(["chmod", "-R", "go-rwx", clone])
        variables = {"PATH": PATH, "CLUSTERCTL_TEST_INSTALL": str(clone / ".venv")}
        done = run([sys.executable, "-c", PROGRAM], cwd=clone, umask=0o077, env=variables)
        assert done.stdout == "42\n49\n" * 2
        assert clone.stat().st_mode & 0o077 == 0
