import shutil
import subprocess
from pathlib import Path

import pytest

from tests.lab import REPO


def test_every_module_imports_on_python_3_8():
    python = next(Path.home().glob(".pyenv/versions/3.8.*/bin/python"), None) or shutil.which("python3.8")
    if not python:
        pytest.skip("there is no Python 3.8 here")
    imports = "\n".join(f"import node.{file.stem}" for file in (REPO / "clusterctl/node").glob("[!_]*.py"))
    subprocess.run([python, "-B", "-E", "-S", "-c", imports], cwd=REPO / "clusterctl", check=True)
