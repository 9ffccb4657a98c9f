import sys

import pytest

from tests.lab.lab import COPIED, REPO
from tests.lab.machine import PATH, run

PROGRAM = """
from tests.lab import REPO, Lab
with Lab(1, runtime=REPO / ".venv") as lab:
    print(lab["n1"].sh(f"{lab.runtime}/bin/python -c 'print(6 * 7)'").stdout, end="")
    print(lab.laptop.sh(f"cd {REPO} && .venv/bin/python -c 'import clusterctl; print(49)'").stdout, end="")
"""


@pytest.mark.usefixtures("make_lab")  # which skips where there can be no lab
def test_the_lab_works_in_a_clone_that_was_made_under_umask_077(tmp_path):
    run(["cp", "-r", *(REPO / name for name in COPIED), tmp_path])
    run([sys.executable, "-m", "venv", "--without-pip", tmp_path / ".venv"])
    run(["chmod", "-R", "go-rwx", tmp_path])
    variables = {"PATH": PATH, "CLUSTERCTL_TEST_INSTALL": str(tmp_path / ".venv")}
    done = run([sys.executable, "-c", PROGRAM], cwd=tmp_path, umask=0o077, env=variables)
    assert done.stdout == "42\n49\n"
    assert tmp_path.stat().st_mode & 0o077 == 0
