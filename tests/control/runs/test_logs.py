"""Logs with progress bars, and `--tail`."""

import base64
import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.control.runs import logs
from clusterctl.control.runs.store import Store
from tests.cli.folders import place
from tests.lab.machine import until


@pytest.fixture(scope="module")
def lab(make_module_lab):
    return make_module_lab(1)


def run_with(lab, name, log):
    place(lab, name)
    lab["n1"].write(f".clusterctl/lab/runs/{name}/log.txt", log)
    return name


def test_each_update_is_a_line_and_a_terminal_redraws_it(lab):
    run = run_with(lab, "bar-1", "start\r\n\r 10%\r 50%\r100%\r\n\x1b[2Jend\n1/2\r2/2\r")
    lines = ["start", " 10%", " 50%", "100%", "end", "1/2", "2/2"]
    assert lab.run("logs", run).stdout.splitlines() == lines
    assert lab.json("logs", run, "--tail", "2")["lines"] == lines[-2:]

    command = shlex.quote(f"{lab.control}/bin/clusterctl logs {run}")
    lab.laptop.sh(f"script -qec {command} /dev/null > screen", env={"TERM": "xterm"})
    rows = (lab.home / "screen").read_bytes().decode().split("\r\n")
    assert [row.rpartition("\r\x1b[K")[2] for row in rows] == ["start", "100%", "end", "2/2", ""]


def test_tail_reads_little_more_than_it_prints(lab):
    updates = [f"{number:>99}" for number in range(300_000)]
    run = run_with(lab, "long-1", "\r".join(updates))
    for count in (0, 3, 50_000):
        before = lab["n1"].sent("eth0")
        assert lab.run("logs", run, "--tail", count).stdout.splitlines() == updates[len(updates) - count :]
        assert lab["n1"].sent("eth0") - before < 500_000 + count * 1000


def test_a_bar_shows_while_the_job_runs(lab):
    lab.run("up")
    wait = "until [ -e /tmp/go ]; do sleep 0.1; done"
    lab.write("job.toml", {"engine": "command", "command": rf"printf '10%%\r20%%\r'; {wait}; echo done"})
    submit = lab.start("submit", "job.toml")
    until(lambda: submit.stdout.readline() == "20%\n")
    follow = lab.start("logs", "last", "-f", "--tail", "1")
    assert follow.stdout.readline() == "20%\n"
    lab["n1"].sh("touch /tmp/go")
    assert follow.stdout.read() == submit.stdout.readline() == "done\n"
    assert (follow.wait(60), submit.wait(60)) == (0, 0)


class GrowingFile(Store):
    def __init__(self, data=b""):
        self.data = data

    def read(self, _path, offset):
        return (self.data[at : at + 3] for at in range(offset, len(self.data), 3))

    def call(self, function, path, wait, count):
        return len(self.data), base64.b64encode(self.data[-count:])


def texts(lines):
    return [line.text for line in lines if not line.repeated]


output = st.text("aé\r\n", max_size=60).map(str.encode)


@given(output, st.integers(0, 12))
def test_the_last_lines_are_those_of_the_whole_log(data, count):
    whole = texts(logs.LogReader(GrowingFile(data), "run").new(to_end=True))
    assert [*filter(None, whole)] == re.findall("[^\r\n]+", data.decode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "FIRST_WINDOW", 1)
        patch.setattr(logs, "LARGEST_REPLY", 8)
        last = texts(logs.LogReader(GrowingFile(data), "run").last(count, to_end=True))
    assert last == whole[max(0, len(whole) - count) :]


@given(st.lists(output, max_size=5))
def test_the_lines_that_stay_on_a_screen_do_not_depend_on_when_the_log_is_read(writes):
    file = GrowingFile()
    log, seen = logs.LogReader(file, "run"), []
    for data in writes:
        file.data += data
        seen += log.new()
    seen += log.new(to_end=True)
    at_once = logs.LogReader(file, "run").new(to_end=True)
    assert [line.text for line in seen if not line.progress] == [
        line.text for line in at_once if not line.progress
    ]
