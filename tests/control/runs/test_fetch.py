"""`fetch` of run folders that hold more than plain files. Ray is down."""

import hashlib
import json
import stat
from pathlib import Path

import pytest

from clusterctl.control.runs import fetch
from clusterctl.control.runs.store import RayStore
from clusterctl.control.ssh.host import wire_name
from clusterctl.node.files import copy_source, copy_target, file_io, listing
from tests.cli.folders import place


@pytest.fixture(scope="module")
def lab(make_module_lab):
    return make_module_lab(1)


def run_with(lab, name, script):
    """A run that has ended, in whose folder `script` ran."""
    place(lab, name)
    change(lab, name, script)
    return name


def change(lab, run, script):
    lab["n1"].sh(f"set -e; cd .clusterctl/lab/runs/{run}\n{script}")


def contents(folder):
    """Of each entry: a link's text, a folder's mode, or a file's mode, time and bytes."""

    def describe(path):
        facts = path.lstat()
        if stat.S_ISREG(facts.st_mode):
            return facts.st_mode, facts.st_mtime_ns, path.read_bytes()
        return str(path.readlink()) if path.is_symlink() else facts.st_mode

    return {str(path.relative_to(folder)): describe(path) for path in folder.rglob("*")}


def test_the_copy_is_faithful_and_follows_changes(lab):
    run = run_with(
        lab,
        "whole-1",
        r"""mkdir -p .hydra empty steps/2; mkdir -m 700 private
        echo a > .hydra/config.yaml; echo b > .env; chmod 600 .env; echo c > steps/2/weights; : > nothing
        echo 'echo ran' > run.sh; chmod 755 run.sh
        ln -s steps/2 latest; ln -s ../../.env steps/2/env
        ln -s later dangling; ln -s loop loop; ln -s . here
        echo d > $'two\nlines \xff $(x)*'; echo e > $(printf 'n%.0s' $(seq 255))""",
    )
    assert lab.run("fetch", run, "whole").stderr == ""
    assert contents(lab.home / "whole") == contents(lab.run_dir(run))
    assert lab.laptop.sh("whole/run.sh; cat whole/latest/env").stdout == "ran\nb\n"

    change(
        lab, run, "chmod 644 run.sh; ln -sfn steps latest; rm here dangling; mkdir here; echo f > dangling"
    )
    lab.run("fetch", run, "whole")
    assert contents(lab.home / "whole") == contents(lab.run_dir(run))


def test_each_thing_that_is_left_out_gets_a_line(lab):
    run = run_with(
        lab,
        "odd-1",
        """mkfifo pipe; ln -s /dev/zero zero; ln -s /nowhere broken
        echo a > closed; mkdir shut; chmod 0 closed shut
        python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("socket")'
        mkdir ~/big; echo weights > ~/big/file; ln -s ~/big model; ln -s ~/big/file base""",
    )
    done = lab.run("fetch", run, "odd", timeout=100)
    assert done.stderr.splitlines() == [
        "warning: left out broken: it is a link to /nowhere, which does not exist",
        "warning: left out closed: it cannot be read (Permission denied)",
        "warning: left out model: it is a link to the folder /home/ada/big, outside what is copied; "
        "name it with --only to copy that folder",
        "warning: left out pipe: it is a FIFO",
        "warning: left out shut: it cannot be read (Permission denied)",
        "warning: left out socket: it is a socket",
        "warning: left out zero: it is a link to a device",
    ]
    left_out = {line.split()[3].rstrip(":") for line in done.stderr.splitlines()}
    assert contents(lab.home / "odd").keys() == contents(lab.run_dir(run)).keys() - left_out
    assert "base is a link to /home/ada/big/file; that file is copied in its place" in done.stdout
    lab.run("fetch", run, "odd", "--only", "model")
    assert lab.laptop.sh("cat odd/base odd/model/file").stdout == "weights\n" * 2


def test_no_link_in_the_copy_leads_out_of_it(lab):
    script = """echo a > file; ln -s . here; ln -s .. up
        ln -s $PWD/file absolute; ln -s ../links-1/file around; ln -s here/../links-1/file through"""
    lab.run("fetch", run_with(lab, "links-1", script), "links")
    links = {name: text for name, text in contents(lab.home / "links").items() if isinstance(text, str)}
    assert links == {"here": ".", "absolute": "file", "around": "file", "through": "file"}


@pytest.mark.parametrize("link", ["sub", "sub/file"])
def test_nothing_is_written_through_a_link_that_the_target_holds(lab, link):
    run = run_with(
        lab, "plain-1", "mkdir -p sub; echo new > sub/file; touch -d @1 sub/file; ln -sfn file sub/l"
    )
    lab.laptop.sh(
        f"""set -e; rm -rf mine target; mkdir -p mine target/sub; echo x > mine/file; rm -rf target/{link}
        ln -s ~/mine{"" if link == "sub" else "/file"} target/{link}"""
    )
    before = contents(lab.home / "mine")
    done = lab.run("fetch", run, "target", code=None)
    assert done.returncode in (1, 2)
    assert link in done.stderr
    assert contents(lab.home / "mine") == before


def test_a_link_in_the_place_of_a_partial_file_is_not_followed(lab):
    run = run_with(lab, "part-1", "echo new > file")
    part = copy_target.part_of(Path("part/file"), hashlib.sha256(b"new\n").hexdigest())
    lab.laptop.sh(f"mkdir part; echo x > own; ln -s ~/own {part}")
    lab.run("fetch", run, "part")
    assert lab.laptop.sh("cat own part/file").stdout == "x\nnew\n"


def test_no_file_of_the_users_own_is_replaced(lab):
    run = run_with(lab, "beside-1", "mkdir model notes; echo trained > model/weights; echo a > notes/a")
    lab.write("project/model/weights", "base")
    assert "did not come from this run" in lab.run("fetch", run, "project", code=2).stderr
    assert [path.name for path in (lab.home / "project").iterdir()] == ["model"]
    for text in ("a", "bb"):
        change(lab, run, f"echo {text} > notes/a")
        lab.run("fetch", run, "project", "--only", "notes")
        assert (lab.home / "project/notes/a").read_text() == f"{text}\n"
    assert "project/model/weights" in lab.run("fetch", run, "project", "--only", "model", code=2).stderr
    assert (lab.home / "project/model/weights").read_text() == "base"


def test_a_second_fetch_moves_only_the_line_that_was_appended(lab):
    run = run_with(lab, "grown-1", "head -c 50000000 /dev/urandom > log")
    lab.run("fetch", run, "grown")
    change(lab, run, "echo line >> log")
    before = lab["n1"].sent("eth0")
    lab.run("fetch", run, "grown")
    assert lab["n1"].sent("eth0") - before < 100_000
    assert contents(lab.home / "grown") == contents(lab.run_dir(run))


def test_without_ssh_a_name_that_is_not_utf8_is_left_out(tmp_path, capsys):
    class LocalRayStore(RayStore):
        def call(self, function, path, wait=0, **args):
            known = {wire_name(known): known for known in (listing.entries, copy_source.digests)}
            return known[function](f"{self.root}/{path}", **args)

        def read(self, path, offset=0):
            return file_io.read(f"{self.root}/{path.encode().decode()}", offset)  # as a URL would need

    (tmp_path / "run").mkdir()
    (tmp_path / "run/job.json").write_text('{"id": "run"}')
    for name in ("good", "\udcff"):
        (tmp_path / "run" / name).write_text("a")
    (tmp_path / "run/good").write_bytes(data := bytes(range(251)) * 40_000)  # of several batches
    fetch.fetch(LocalRayStore(None, str(tmp_path)), "run", tmp_path / "copy")
    assert contents(tmp_path / "copy").keys() == {"good", "job.json"}
    assert (tmp_path / "copy/good").read_bytes() == data
    assert "its name is not UTF-8" in capsys.readouterr().err


def resumed(lab, name, status, job=None):
    """A run whose model is older than its second attempt."""
    place(lab, name, job)
    state = json.loads((lab.run_dir(name) / "state.json").read_text()) | {"status": status, "attempt": 2}
    (lab.run_dir(name) / "state.json").write_text(json.dumps(state))
    change(lab, name, "mkdir model adapter; echo old > model/weights; echo old > adapter/weights")
    change(lab, name, "touch -d '1 hour ago' model/weights adapter/weights")
    return name


@pytest.mark.parametrize("status", ["STOPPED", "FAILED"])
def test_the_model_from_before_a_resume_is_not_given_as_the_runs_model(lab, status):
    run = resumed(lab, status.lower(), status)
    refused = lab.run("fetch", run, f"{run}-part", "--only", "model", code=2)
    assert "--only earlier-model" in " ".join(refused.stderr.split())
    assert not (lab.home / f"{run}-part").exists()

    lab.run("fetch", run, f"{run}-part", "--only", "earlier-model")
    assert sorted(path.name for path in (lab.home / f"{run}-part").iterdir()) == ["earlier-model", "job.json"]
    assert (lab.home / f"{run}-part/earlier-model/weights").read_text() == "old\n"

    lab.run("fetch", run, f"{run}-whole")
    weights = {path.parent.name for path in (lab.home / f"{run}-whole").glob("*/weights")}
    assert weights == {"earlier-model", "earlier-adapter"}


def test_a_model_that_is_the_runs_own_result_keeps_its_name(lab):
    rewritten = resumed(lab, "rewritten", "FAILED")
    change(lab, rewritten, "touch model/weights")
    finished = resumed(lab, "finished", "SUCCEEDED")
    command = resumed(lab, "command", "STOPPED", {"engine": "command"})
    for run in (rewritten, finished, command):
        lab.run("fetch", run, f"own-{run}", "--only", "model")
        assert (lab.home / f"own-{run}/model/weights").read_text() == "old\n"
