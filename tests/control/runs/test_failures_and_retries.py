"""Explaining a failure, and submitting over a connection that loses a reply."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.control.jobs import pack
from clusterctl.control.ray import job_package
from clusterctl.control.runs.failures import first_cause
from clusterctl.errors import BadInput
from clusterctl.runner.queue.admission import fits

ECHO = "(Learner pid=9, ip=198.18.1.13) RuntimeError: Connection closed by peer"
# Stands between the laptop and Ray, and drops the reply to the first job that it passes on.
LOSSY = """
import select, socket, socketserver
class Relay(socketserver.BaseRequestHandler):
    lost = False
    def handle(self):
        with socket.create_connection(("127.0.0.1", 8265)) as ray:
            drop = False
            while True:
                source = select.select([ray, self.request], [], [])[0][0]
                data = source.recv(1 << 16)
                if not data or (drop and source is ray):
                    return
                if data.startswith(b"POST /api/jobs/ ") and not Relay.lost:
                    drop = Relay.lost = True
                    open("lost", "w")
                (self.request if source is ray else ray).sendall(data)
socketserver.ThreadingTCPServer(("", 9000), Relay).serve_forever()
"""


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "a GPU ran out"),
        ("Task was killed due to the node running low on memory.", "a node ran out"),
        ("OSError: [Errno 28] No space left on device", "a disk is full"),
        ("[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5)", "--collective"),
        ("The actor died because its node has died.", "a node was lost"),
    ],
)
def test_a_known_kind_goes_before_its_echoes(line, words):
    cause = first_cause(["starting", ECHO, f"\x1b[36m(Learner pid=7, ip=198.18.1.12)\x1b[0m {line}", ECHO])
    assert cause.ip == "198.18.1.12"
    assert words in cause.advice


def test_only_the_last_attempt_counts():
    lines = [
        "MemoryError",
        "warning: the job ended with status 1; starting it again (1 of 1)",
        "KeyError: 'a'",
        ECHO,
    ]
    assert (first_cause(lines).line, first_cause(lines).ip) == ("KeyError: 'a'", None)
    assert first_cause(["all is well"]) is None


def test_vllms_own_error_goes_before_its_echo_and_its_warnings_are_none():
    lines = [
        "(Sampler pid=8) WARNING 01-02 20:26:44 [import_utils.py:9] ImportError: no optional kernels",
        "(Sampler pid=8) ERROR 01-02 20:26:45 [multiproc_executor.py:944] ValueError: 14 heads, 4 ranks",
        "(Sampler pid=8) (EngineCore pid=9) Exception: WorkerProc initialization failed",
    ]
    assert first_cause(lines).line == "(Sampler pid=8) ValueError: 14 heads, 4 ranks"


def test_submit_names_the_first_error_and_its_node(cluster):
    code = (
        "import ray; ray.get(ray.remote(resources={'node:198.18.1.12': 0.1})(lambda: open('/dev/full', "
        "'wb', 0).write(b'x')).remote())"
    )
    cluster.write("job.toml", {"engine": "command", "command": f'python -c "{code}"'})
    said = cluster.run("submit", "job.toml", code=1).stdout
    assert "The first error, on n2: OSError: [Errno 28]" in said
    assert "What to change: a disk is full" in said


def test_a_lost_reply_never_makes_two_jobs(cluster):
    n1 = cluster["n1"]
    n1.write("lossy.py", LOSSY)
    n1.sh("setsid -f python3 lossy.py >/dev/null 2>&1")
    cluster.write("token", (n1.home / ".clusterctl/lab/token").read_text())
    cluster.write("lossy.toml", {"cluster": {"address": f"http://{n1.ssh_ip}:9000", "token_file": "token"}})
    cluster.write("job.toml", {"engine": "command", "command": "echo ran >> ~/ran"})
    cluster.run("submit", "job.toml", "-i", "lossy.toml")
    assert (n1.home / "lost").exists()
    assert (n1.home / "ran").read_text() == "ran\n"


def test_data_above_rays_limit_goes_over_ssh(cluster):
    cluster.write("reward.py", "def score(prompt, response, answer):\n    return 0\n")
    cluster.write("model/weights", bytes(pack.BULK_BYTES + 1))
    cluster.write("data.jsonl", '{"prompt": "a"}\n')
    job = {
        "model": {"path": "model"},
        "data": {"train": "data.jsonl"},
        "reward": {"function": "reward.py:score"},
    }
    cluster.write("big.toml", job)
    run = cluster.json("submit", "big.toml", "--no-wait")["id"]
    cluster.run("stop", run, "--timeout", "0")
    path = json.loads((cluster.run_dir(run) / "job.json").read_text())["job"]["model"]["path"]
    for node in cluster.hosts.values():
        assert (node.home / path.removeprefix("node:~/") / "weights").stat().st_size == pack.BULK_BYTES + 1


def test_where_there_is_no_other_way_the_largest_files_are_named(tmp_path):
    with (tmp_path / "huge.bin").open("wb") as file:
        file.truncate(6 * job_package.MAX_BYTES)
    with pytest.raises(BadInput, match=r"600.0 MiB .*huge.bin"):
        job_package.archive(job_package.our_code() | {"huge.bin": tmp_path / "huge.bin"})


@given(st.lists(st.integers(0, 8), max_size=4), st.integers(1, 4), st.integers(0, 12))
def test_the_queue_admits_equal_bundles_exactly_when_they_fit(gpus, width, count):
    nodes = [{"GPU": amount, "CPU": 64} for amount in gpus]
    assert fits([{"GPU": width, "CPU": 1}] * count, nodes) == (
        sum(amount // width for amount in gpus) >= count
    )
