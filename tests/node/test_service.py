import ast
import os
from pathlib import Path

from clusterctl.node import paths, service
from clusterctl.node.files import file_io
from clusterctl.node.host import procs
from clusterctl.node.loader import PACKAGE


def test_ray_without_a_supervisor_is_adopted_by_this_release_s_code(tmp_path, monkeypatch):
    """An earlier release may have stored its supervisor under another module name."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(paths, "user_tmp", lambda: tmp_path / "tmp")
    monkeypatch.setattr(service, "_sources", lambda: {"cluster/supervisor.py": "# this release"})

    spec = {"cluster": "lab", "node": "n1", "head": True}
    paths.prepare("lab", "n1")
    live = paths.live_dir("lab")
    state = {"phase": "healthy", "supervisor": None, "ray": procs.identity(os.getpid()), "agent_port": 1}
    file_io.write_json(live / "state.json", state)
    file_io.write_json(live / "spec.json", spec)
    code = paths.node_dir("lab", "n1") / PACKAGE
    file_io.write(code / "supervisor.py", b"# an earlier release", parents=True)

    code_at_start = []
    monkeypatch.setattr(service, "_spawn", lambda *_: code_at_start.extend(file_io.tree(code)))
    service.start(spec, None)

    assert code_at_start == ["cluster/supervisor.py"]


def test_the_subpackages_init_files_hold_no_code():
    """They are not stored with the supervisor."""
    files = list(Path(service.__file__).parent.glob("*/__init__.py"))
    assert files
    for file in files:
        module = ast.parse(file.read_text())
        assert ast.get_docstring(module) and len(module.body) == 1, file
