import shutil
import subprocess
from pathlib import Path

import pytest

from tests.lab import REPO


def test_every_module_imports_on_python_3_8():
    python = next(Path.home().glob(".pyenv/versions/3.8.*/bin/python"), None) or shutil.which("python3.8")
    if not python:
        pytest.skip("there is no Python 3.8 here")
    files = [file.relative_to(REPO / "clusterctl") for file in (REPO / "clusterctl/node").rglob("[!_]*.py")]
    imports = "\n".join("import " + ".".join(file.with_suffix("").parts) for file in files)
    subprocess.run([python, "-B", "-E", "-S", "-c", imports], cwd=REPO / "clusterctl", check=True)
