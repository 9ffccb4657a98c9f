"""A fabfile's tasks and groups, through the installed `fab` and real sshd."""

import subprocess

import pytest

from clusterctl.api import Cluster
from tests.lab.lab import CONTROL, REPO

OWN_TASKS = """
@task
def copy(c):
    with group(c) as nodes:
        nodes.put("big.bin", "sent.bin")
        nodes.run("hostname >> sent.bin", in_stream=False)
        nodes.get("sent.bin")
        for command in ("id -un", "tty"):
            for result in nodes.sudo(command, hide=True, pty=command == "tty", in_stream=False).values():
                print("said", result.stdout.split()[-1])
        print([result.exited for result in nodes.run("exit 3", warn=True).values()])
"""


@pytest.fixture(scope="module")
def lab(make_module_lab):
    lab = make_module_lab(2)
    lab.write("fabfile.py", (REPO / "examples/fabfile.py").read_text() + OWN_TASKS)
    return lab


def fab(lab, words, code=0, **options):
    done = lab.laptop.sh(f"{CONTROL}/bin/fab {words}", check=False, timeout=400, **options)
    assert done.returncode == code and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_a_group_runs_sudoes_and_copies_over_one_login_for_each_node(lab):
    assert "has no SFTP server" in lab.laptop.sh(f"touch big.bin; {CONTROL}/bin/fab copy", check=False).stderr
    lab.run("down")
    hashed = subprocess.check_output(["openssl", "passwd", "-6", "sesame"], text=True).strip()
    for node in lab.hosts.values():
        node.set_login(password_hash=hashed)
        node.write_etc("sudoers", "Defaults !lecture, !syslog, timestamp_timeout=0\nada ALL=(ALL) ALL\n")
        node.sh("mount -t tmpfs none /var/lib/sudo; mount --bind /mnt/etc/sudoers /etc/sudoers", user="root")
        node.sshd("Subsystem sftp internal-sftp")
    logs = [node.disk / "etc/sshd.log" for node in lab.hosts.values()]
    before = [log.read_text().count("Accepted") for log in logs]
    data = bytes(range(256)) * 40_000
    (lab.home / "big.bin").write_bytes(data)
    lab.write("fabric.yaml", "sudo: {password: sesame}")

    said = fab(lab, "uptime copy")
    assert [said.count(text) for text in ("load average", "said root", "said /dev/pts/", "[3, 3]")] == [
        2,
        2,
        2,
        1,
    ]
    fetched = sorted(path.read_bytes() for path in lab.home.glob("*/sent.bin"))
    assert fetched == [data + b"n1\n", data + b"n2\n"]
    assert [log.read_text().count("Accepted") for log in logs] == [count + 1 for count in before]


def test_a_group_works_on_this_machine_too(tmp_path):
    (tmp_path / "inventory.toml").write_text((REPO / "inventory.toml").read_text())
    with Cluster(tmp_path / "inventory.toml") as cluster, cluster.group() as nodes:
        nodes.put(str(tmp_path / "inventory.toml"), str(tmp_path / "copy"))
        [result] = nodes.run(f"cat {tmp_path}/copy", hide=True, in_stream=False).values()
    assert result.stdout == (REPO / "inventory.toml").read_text()


def test_the_tasks_do_what_the_verbs_do_and_fail_when_they_do(lab):
    lab.write("book.toml", {"vars": {"LINE": "true"}, "steps": [{"run": "$LINE"}]})
    lab.write("job.toml", {"engine": "command", "command": "echo hello $WHO"})
    said = fab(lab, "doctor play book.toml --set 'LINE=touch played' up submit job.toml --set env.WHO=you")
    assert "0 failures" in said and "hello you" in said and "SUCCEEDED" in said
    assert (lab["n2"].home / "played").exists()
    assert "a step has failed" in fab(lab, "play book.toml --set LINE=false", code=1)
    assert "FAILED" in fab(lab, "submit job.toml --set 'command=exit 7'", code=1)
    assert "nothing.toml" in fab(lab, "submit nothing.toml", code=2)

    script = """from clusterctl.api import Cluster
with Cluster() as cluster:
    runs = [cluster.wait(run) for run in cluster.sweep("job.toml", {"env.WHO": ["a,b", "c"]})]
    again = cluster.wait(cluster.submit(None, resume=runs[0]))
    for number, run in enumerate(runs):
        cluster.fetch(run, f"out{number}", only=["log.txt"])
    cluster.rm(cluster.stop(runs[1]))
    print(again.attempt, len(cluster.jobs()))
"""
    assert lab.laptop.sh(f"{CONTROL}/bin/python", input=script, timeout=400).stdout.endswith("2 3\n")
    logs = [(lab.home / f"out{number}/log.txt").read_text() for number in range(2)]
    assert logs == ["hello a,b\n" * 2, "hello c\n"]
    fab(lab, "down")
