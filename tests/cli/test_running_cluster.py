"""One cluster, which the Python API starts and stops, seen through `watch`, `dashboard` and the boards."""

import functools
import json
import signal
import struct
from pathlib import Path

import pexpect
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.lab.lab import CONTROL
from tests.lab.machine import run, until

# Writes three steps, then waits for the file `go`.
TRAIN = """
cd "$CLUSTERCTL_RUN_DIR"
for step in 1 2 3; do
  echo "{\\"step\\": $step, \\"steps\\": 4, \\"reward/mean\\": $step.5}"
done > metrics.jsonl
printf '{"step": 3, "prompt": "Say hello", "response": "%s", "reward": 1}\\n' "$WORD" > samples.jsonl
until [ -e go ]; do sleep 0.1; done
echo '{"step": 4, "steps": 4, "reward/mean": 9}' >> metrics.jsonl
"""
FETCH = """
import sys, urllib.error, urllib.request
request = urllib.request.Request(sys.argv[1], method=sys.argv[2], headers={"User-Agent": "Mozilla/5.0"})
try:
    reply = urllib.request.urlopen(request)
except urllib.error.HTTPError as error:
    reply = error
print(reply.status, reply.headers, reply.read().decode())
"""


def python(lab, code, **options):
    """What `code` leaves in `result`, run on the laptop with `cluster` open."""
    script = "import json\nfrom clusterctl.api import *\nwith Cluster() as cluster:\n"
    script += "".join(f"    {line}\n" for line in code.splitlines()) + "print(json.dumps(result))"
    done = run(lab.laptop.argv(CONTROL / "bin/python", "-c", script, **options))
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def up(make_module_lab):
    """One node whose sshd forwards no port, with two of its four GPUs in the inventory."""
    lab = make_module_lab(1)
    lab["n1"].sshd("DisableForwarding yes")
    run(
        [
            "cc",
            "-shared",
            "-fPIC",
            "-o",
            lab["n1"].home / "libnvidia-ml.so.1",
            Path(__file__).with_name("nvml.c"),
        ]
    )
    lab.inventory(nodes={"n1": {"gpus": [1, 3]}}, env={"LD_LIBRARY_PATH": "/home/ada"})
    lab.write("train.toml", {"name": "train", "engine": "command", "command": TRAIN, "needs": {"gpus": 2}})
    assert python(lab, "result = [node.state for node in cluster.up().nodes]") == ["alive"]
    yield lab
    assert python(lab, "cluster.down(force=True)\nresult = cluster.status().whole") is False
    assert lab["n1"].leftovers() == {}


def terminal(lab, *arguments, **env):
    program, *rest = lab.argv(*arguments, env={"TERM": "xterm-256color"} | env)
    # Ctrl-C must not end the lab's wrapper, which would take the terminal with it.
    deaf = functools.partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
    return pexpect.spawn(program, rest, dimensions=(24, 80), encoding="utf-8", timeout=60, preexec_fn=deaf)


def test_a_run_from_the_queue_to_tensorboard(up):
    first, second = python(
        up,
        """first = cluster.submit("train.toml", {"env.WORD": "hello, [red]you"})
second = cluster.submit("train.toml", {"name": "123", "needs": {"gpus": 1}})
try:
    cluster.wait(first, timeout=0)
except TimeoutError:
    result = first.id, second.id""",
    )
    until(lambda: up.json("watch")["nodes"][0]["usage"], what="Ray's first measurement")
    frame = up.run("watch").stdout
    assert max(map(len, frame.splitlines())) <= 80
    for expected in (
        "▃▇  60%",
        "40/160 GiB",
        f"QUEUED  {second}  waits for 1 GPU",
        "step 3/4",
        "hello, [red]you",
    ):
        assert expected in frame
    up.run("stop", second)

    live = terminal(up, "watch", first, NO_COLOR="1")
    live.expect_exact("step 3/4")
    shown = live.before
    (session,) = (pid for pid, line in up.laptop.processes().items() if line.endswith("[mux]"))
    up.laptop.sh(f"kill -9 {session}")
    (up.run_dir(first) / "go").touch()
    shown += live.read()
    assert live.wait() == 0
    assert "step 4/4" in shown and "SUCCEEDED" in shown
    assert "\x1b[3" not in shown

    code = f"result = cluster.wait({first!r}).status, cluster.metrics('train')"
    assert python(up, code) == ["SUCCEEDED", {"reward/mean": {"1": 1.5, "2": 2.5, "3": 3.5, "4": 9}}]
    events = EventAccumulator(str(up.run_dir(first) / "tensorboard")).Reload().Scalars("reward/mean")
    assert [(event.step, event.value) for event in events] == [(1, 1.5), (2, 2.5), (3, 3.5), (4, 9)]


def test_ctrl_c_leaves_watch_and_gives_the_terminal_back(up):
    live = terminal(up, "watch")
    live.expect("\x1b\\[32malive")
    live.sendintr()
    assert "\x1b[?1049l" in live.read()
    assert live.wait() == 130


def test_the_api_raises_bad_input(up):
    code = """try:
    cluster.submit("train.toml", {"neds.gpus": 1})
except BadInput as error:
    result = str(error)"""
    assert "did you mean needs?" in python(up, code)


def wandb_records(file):
    """A log as LevelDB lays it out, in blocks of 32 KiB, behind a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = struct.unpack_from("<HB", data, at + 4)
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # whole, or a last part
            yield Record.FromString(pending)
            pending = b""


def test_wandb_gets_each_row_once_across_a_resume(up):
    command = 'cd "$CLUSTERCTL_RUN_DIR"; echo "{\\"loss\\": $LOSS}" >> metrics.jsonl'
    command += " # https://ada:hunter2@hub/x python /home/ada/train.py --lr 0.5 -p hunter2 --key=hunter2"
    job = {"engine": "command", "command": command, "env": {"LOSS": "2"}, "secrets": ["WANDB_API_KEY"]}
    up.write("wandb.toml", job | {"wandb": {"project": "ours", "mode": "offline"}})
    key, packets = {"WANDB_API_KEY": "f00d" * 10}, up.packets_to_outside()
    run_id = up.json("submit", "wandb.toml", env=key)["id"]
    up.run("submit", "--resume", run_id, "--set", "env.LOSS=1", env=key)
    assert up.packets_to_outside() == packets
    folder = up.run_dir(run_id)
    records = [
        record for file in sorted(folder.glob("wandb/offline-*/*.wandb")) for record in wandb_records(file)
    ]
    assert {(r.run.project, r.run.run_id) for r in records if r.HasField("run")} == {("ours", run_id)}
    configs = str([json.loads(item.value_json) for r in records for item in r.run.config.update])
    assert "hub/x … train.py --lr 0.5 -p … --key=…" in configs
    sent = b"".join(record.SerializeToString() for record in records)
    assert not [word for word in (b"hunter2", b"/home/ada", b"/tmp/", bytes(up.runtime)) if word in sent]
    assert {record.run.host for record in records if record.HasField("run")} == {"cluster"}
    assert not list(folder.glob("wandb/offline-*/files/*"))
    rows = [
        {i.key or i.nested_key[0]: i.value_json for i in r.history.item} for r in records if r.history.item
    ]
    assert [(row["step"], row["loss"]) for row in rows] == [("1", "2"), ("2", "1")]
    assert not [file for file in folder.rglob("*") if file.is_file() and b"f00df00d" in file.read_bytes()]


def test_the_dashboard_serves_its_owner_alone(up):
    def fetch(url, method="GET", user="ada"):
        return run(up.laptop.argv("python3", "-c", FETCH, url, method, user=user)).stdout

    up.laptop.install("browser", '#!/bin/sh\nls -l "${1#file://}" > seen; cat "${1#file://}" >> seen\n')
    server = terminal(up, "dashboard", "--port", "8300", BROWSER="browser")
    server.expect(r"(http://127.0.0.1:8300/[\w-]+/)")
    url = server.match[1]
    until(lambda: url in up.laptop.sh("cat seen", check=False).stdout)
    assert (up.home / "seen").read_text().startswith("-rw-------")
    token = next(up["n1"].home.glob(".clusterctl/lab/**/*token*")).read_text().strip()
    assert "<title>Ray Dashboard" in fetch(url)
    assert up["n1"].ip in fetch(f"{url}api/v0/nodes")
    login = fetch(f"{url}api/authenticate", "POST")
    assert login.startswith("200") and token not in login
    assert fetch(f"{url}api/jobs/", "POST").startswith(("403", "405"))
    assert fetch("http://127.0.0.1:8300/api/v0/nodes", user="bob").startswith("403")
    assert up.laptop.sh("ss -Hltn").stdout.split()[3::5] == ["127.0.0.1:8300"]
    commands = str([up.laptop.processes(), up["n1"].processes()])
    assert token not in commands + url and url.split("/")[3] not in commands
    assert "give another --port" in up.run("dashboard", "--port", "8300", code=1).stderr
    server.sendintr()
    assert "Traceback" not in server.read()
    assert server.wait() == 130
