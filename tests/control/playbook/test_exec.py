"""`exec`, and what large files and many hosts cost the laptop."""

import hashlib
import os
import re
import time

import pexpect
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.control.playbook.execute import abbreviate_names
from tests.lab.machine import run, until

# Runs a command, then prints its peak memory in KiB and its CPU seconds.
METER = """
import os, subprocess, sys
usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)[2]
print("\\nmeter", usage.ru_maxrss, usage.ru_utime + usage.ru_stime)
"""


@pytest.fixture(scope="module")
def lab(make_module_lab):
    lab = make_module_lab(3, runtime=None)
    lab.inventory(nodes={"n2": {"labels": {"rack": "b"}, "env": {"WHO": "two"}}})
    return lab


def metered(lab, *arguments):
    program = lab.argv()[-1]
    return lab.laptop.argv("python3", "-c", METER, program, *arguments)


def reading(output):
    kib, seconds = re.search(r"meter (\d+) ([\d.]+)", output).groups()
    return int(kib) / 1024, float(seconds)


def test_identical_outputs_are_folded_and_failures_named(lab):
    assert lab.run("exec", "--", "echo a; echo b >&2").stdout == "n[1-3] | a\nn[1-3] | b\n"
    output = lab.run("exec", "--", 'echo "${WHO:-same}"; test $NODE != n2', code=1).stdout
    assert output == "n1,n3 | same\nn2    | two\nn2    ! exit status 1\n"


def test_several_words_arrive_as_text(lab):
    words = ["a b", "$(id)", "'\"", "*", "[red]"]
    reply = lab.json("exec", "--label", "rack=b", "--", "printf", "%s\n", *words)["nodes"]
    assert reply == [{"name": "n2", "status": 0, "output": "\n".join([*words, ""]), "error": ""}]


def test_bad_choices_and_programs_are_explained(lab):
    assert '"gpu*" matches no node' in lab.run("exec", "--nodes", "n1,gpu*", "--", "true", code=2).output
    assert "n[1-3] ! nope: No such file" in lab.run("exec", "--", "nope", "x", code=1).output


def interrupt(lab, terminal):
    [pid] = [pid for pid, line in lab.laptop.processes().items() if "bin/clusterctl " in line]
    lab.laptop.sh(f"kill -INT {pid}")
    terminal.read()
    assert terminal.wait() == 130


def sleepers(lab):
    return [line for node in lab.hosts.values() for line in node.processes().values() if "sleep 600" in line]


def test_a_deadline_and_ctrl_c_end_the_command_on_the_nodes(lab):
    assert (
        "did not end in 0.5 s" in lab.run("exec", "--timeout", "0.5", "--", "sleep 600 | cat", code=1).output
    )
    assert not sleepers(lab)
    program, *arguments = lab.argv("exec", "--stream", "--", "echo began; sleep 600; true")
    terminal = pexpect.spawn(program, arguments, timeout=60)
    for _ in lab.hosts:
        terminal.expect(r"n\d \| began")
    interrupt(lab, terminal)
    until(lambda: not sleepers(lab))


def test_a_daemon_that_keeps_the_pipe_is_left_running(lab):
    assert lab.run("exec", "--nodes", "n1", "--", "sleep 30 & echo left").stdout == "n1 | left\n"
    assert "sleep 30" in lab["n1"].processes().values()


@given(st.lists(st.from_regex(r"[ab]0?[0-9]?[089]?", fullmatch=True), unique=True, min_size=1).map(sorted))
def test_folded_names_unfold_to_the_same(names):
    def unfolded(part):
        if match := re.fullmatch(r"(\w+)\[(\d+)-(\d+)\]", part):
            return [f"{match[1]}{n:0{len(match[2])}}" for n in range(int(match[2]), int(match[3]) + 1)]
        return [part]

    assert [name for part in abbreviate_names(names).split(",") for name in unfolded(part)] == names


@pytest.mark.parametrize("mebibytes", [96, pytest.param(2048, marks=pytest.mark.slow)])
def test_a_large_file_shows_a_bar_takes_little_memory_and_resumes(lab, mebibytes):
    size, digest, block = mebibytes << 20, hashlib.sha256(), os.urandom(1 << 20)
    with lab.write("large", "").open("wb") as file:
        for number in range(mebibytes):
            file.write(piece := number.to_bytes(4) + block[4:])
            digest.update(piece)
    lab.write("book.toml", {"steps": [{"copy": "large", "to": f"~/{size}/large"}]})
    folders = [node.home / str(size) for node in lab.hosts.values()]

    def received():
        return sum(path.stat().st_size for folder in folders for path in folder.glob(".clusterctl-*"))

    program, *arguments = lab.argv("play", "book.toml")
    terminal = pexpect.spawn(program, arguments, timeout=300)
    until(lambda: terminal.expect([pexpect.TIMEOUT, ".+"], timeout=0) >= 0 and received() > size // 4, 300)
    interrupt(lab, terminal)
    assert not any((folder / "large").exists() for folder in folders)

    had, before = received(), lab.laptop.sent("eth0")
    program, *arguments = metered(lab, "play", "book.toml")
    output = pexpect.spawn(program, arguments, encoding="utf-8", timeout=600).read()
    sent, (memory, _) = lab.laptop.sent("eth0") - before, reading(output)
    print(f"{had >> 20} MiB were there, {sent >> 20} MiB more were sent, in {memory:.0f} MiB of memory")
    assert "Sending large" in output and "━" in output
    assert sent < (size - had) * 1.03 and memory * 2**20 < 200e6
    for folder in folders:
        assert list(folder.iterdir()) == [folder / "large"]
        with (folder / "large").open("rb") as file:
            assert hashlib.file_digest(file, "sha256").digest() == digest.digest()


@pytest.mark.slow
def test_exec_on_64_hosts_costs_no_more_for_each_than_on_16(make_lab):
    """`-s` shows the times too."""
    lab, memory = make_lab(64, runtime=None), {}
    for count in (1, 16, 32, 64):
        lab.inventory(list(lab.hosts)[:count])
        for login in ("new", "open"):
            began = time.monotonic()
            output = run(metered(lab, "exec", "--", "echo same")).stdout
            memory[count], cpu = reading(output)
            took = time.monotonic() - began
            print(f"{count} hosts, {login} logins: {took:.1f} s, {cpu:.1f} s of CPU, {memory[count]:.0f} MiB")
            assert output.startswith(f"n[1-{count}] | same\n" if count > 1 else "n1 | same\n")
        lab.run("down")  # logs out
    assert (memory[64] - memory[1]) / 63 < 1.5 * (memory[16] - memory[1]) / 15
