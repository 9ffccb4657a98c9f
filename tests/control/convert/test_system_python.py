"""The script reader on the system's own Python. Debian 12's is 3.11.2, whose `re` has faults of its own."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.lab import REPO

SYSTEM = Path("/usr/bin/python3")
ENVIRONMENT = REPO / ".build/system-python"
FILES = ("test_shell.py", "test_launch_scripts.py", "test_imported_options.py")
TOO_LONG = "test_any_text_gives_a_plan_or_a_message"
POSSESSIVE_GROUP = re.compile(r"(?<!\\)\)(?:[*+?]|\{[\d,]+\})\+")


@pytest.mark.long
def test_the_script_readers_tests_pass_on_the_systems_python(tmp_path):
    too_old = "import sys; sys.exit(sys.version_info < (3, 11))"
    if not SYSTEM.exists() or subprocess.run([SYSTEM, "-c", too_old]).returncode:
        pytest.skip(f"{SYSTEM} is missing or older than 3.11, which clusterctl needs")
    if not (ENVIRONMENT / ".ready").exists():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("run `make test-setup` first")
    files = [Path(__file__).with_name(name) for name in FILES]
    options = ["-q", "-p", "no:cacheprovider", "--basetemp", tmp_path, "-k", f"not {TOO_LONG}"]
    variables = os.environ | {"CLUSTERCTL_TEST_INSTALL": str(ENVIRONMENT), "PYTEST_ADDOPTS": ""}
    command = [ENVIRONMENT / "bin/python", "-m", "pytest", *options, *files]
    done = subprocess.run(command, cwd=REPO, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-9000:] + done.stderr


def test_no_pattern_repeats_a_group_possessively():
    """Python 3.11.2 mismatches such a group. An atomic group around a plain repeat means the same."""
    found = [
        f"{file.relative_to(REPO)}:{number}"
        for file in REPO.glob("clusterctl/**/*.py")
        for number, line in enumerate(file.read_text().splitlines(), 1)
        if POSSESSIVE_GROUP.search(line)
    ]
    assert found == [], "write (?>(?:...)*) instead"
