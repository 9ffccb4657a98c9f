"""mypy checks what crosses a boundary: calls to nodes and actors, and the keys of their records."""

import subprocess
import sys
from pathlib import Path

HEADER = """
from clusterctl.node.files import file_io as files
from clusterctl.node.records import Lock, NodeFacts, NodeSpec
from clusterctl.node.runs.run_state import RunState
from clusterctl.control.ssh.host import Host
from clusterctl.common.runfolder.spec import RunSpec
from clusterctl.control.runs.store import Store
from clusterctl.trainer.workers.actors import ActorGroup
from clusterctl.trainer.workers.learner import Learner

def calls(
    host: Host, store: Store, learners: ActorGroup[Learner],
    spec: RunSpec, state: RunState, node: NodeSpec, facts: NodeFacts, lock: Lock,
) -> None:
"""
RIGHT_AND_WRONG = {
    'host.remote(files.tree)("a")': 'host.remote(files.tre)("a")',
    'host.remote(files.tree)(path="a")': 'host.remote(files.tree)(paht="a")',
    'host.remote(files.free_bytes)("a") + 1': 'host.remote(files.free_bytes)("a") + "1"',
    'store.remote(files.tree)("a")': "store.remote(files.tree)(1)",
    "learners.run(Learner.peak_memory)": "learners.run(Learner.peak_memry)",
    'learners.run(Learner.listen, ip="a")': 'learners.run(Learner.listen, pi="a")',
    'spec["submission"]': 'spec["submision"]',
    'state["status"]': 'state["staus"]',
    'node["runs"]': 'node["rnus"]',
    'facts["cpus"]': 'facts["cups"]',
    'lock["python"]': 'lock["pyhton"]',
}


def test_mypy_fails_on_each_misspelling_and_on_nothing_else(tmp_path):
    body = [*RIGHT_AND_WRONG, *RIGHT_AND_WRONG.values()]
    lines = [*HEADER.splitlines(), *(f"    {line}" for line in body)]
    (tmp_path / "calls.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", str(tmp_path / "calls.py")]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=600)
    numbers = {int(line.split(":")[1]) for line in done.stdout.splitlines() if ": error:" in line}
    assert {lines[number - 1].strip() for number in numbers} == set(RIGHT_AND_WRONG.values()), done.stdout
