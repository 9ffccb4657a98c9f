"""submit, jobs, logs, stop, fetch and rm, on one cluster."""

import hashlib
import json
import random
from pathlib import Path

import pytest

from clusterctl.node.files import copy_target
from tests.lab.machine import until

AWKWARD = "a b 'c' \"d\" $(touch /tmp/ran) `id` $HOME ${X} [bold]é\\"
WAIT_FOR = "until [ -e /tmp/{} ]; do sleep 0.1; done"


def job(lab, command, **keys):
    lab.write("job.toml", {"engine": "command", "command": command, **keys})
    return "job.toml"


def status(lab, run_id):
    return next(run for run in lab.json("jobs")["jobs"] if run["id"] == run_id)


def test_a_job_sees_the_real_home_and_its_text_as_it_was_written(cluster):
    cluster.write(
        "src/main.py",
        "import os, ray\nray.init(log_to_driver=False)\n"
        "look = ray.remote(lambda: [os.environ[k] for k in ('HOME', 'TEXT', 'GLOO_SOCKET_IFNAME', "
        "'VLLM_HOST_IP')])\n"
        "for ip in ('198.18.1.11', '198.18.1.12'):\n"
        "    print(*ray.get(look.options(resources={'node:' + ip: 0.01}).remote()), sep='|')\n",
    )
    done = cluster.run(
        "submit",
        job(cluster, 'python main.py; printf "%s\\n" "$TEXT"', working_dir="src", env={"TEXT": AWKWARD}),
    )
    for node in cluster.hosts.values():
        assert f"/home/ada|{AWKWARD}|ib0|{node.ip}\n" in done.stdout
        assert not (node.disk / "tmp/ran").exists()
    assert f"\n{AWKWARD}\n" in done.stdout


def test_a_failed_job_shows_its_end_after_the_allowed_retries(cluster):
    command = 'echo "start: $CLUSTERCTL_START"; exit 3'
    done = cluster.run("submit", job(cluster, command, recovery={"max_failures": 1}), "--json", code=1)
    run = json.loads(done.stdout)
    assert run["status"] == "FAILED"
    assert "status 3" in done.stderr
    lines = cluster.run("logs", run["id"]).stdout.splitlines()
    assert [line for line in lines if line.startswith("start")] == ["start: fresh", "start: retry"]
    assert "no run" in cluster.run("stop", "", code=2).stderr  # as from a variable that is not set
    assert cluster.run("logs", "last", "--tail", "1").stdout == "start: retry\n"


def test_ctrl_c_detaches_and_logs_follow_through_a_cut_connection_and_stop_ends_it(cluster):
    command = "trap 'echo saved; exit' TERM; for i in $(seq 9999); do echo line $i; sleep 0.05; done"
    submit = cluster.start("submit", job(cluster, command, name="counter"))
    until(lambda: submit.stdout.readline().startswith("line"))
    assert "Detached" in cluster.interrupt(submit)
    assert submit.returncode == 130
    assert "counter-" in cluster.run("down", code=1).stderr

    follow = cluster.start("logs", "counter", "-f")
    seen = [follow.stdout.readline()]
    cluster["n1"].sh("pkill -u ada -x sshd", user="root")
    until(lambda: seen.append(follow.stdout.readline()) or "lost touch" in seen[-1])
    assert cluster.json("stop", "counter")["status"] == "STOPPED"
    lines = ("".join(seen) + follow.stdout.read()).splitlines()
    counted = [int(line.split()[1]) for line in lines if line.startswith("line")]
    assert counted == list(range(1, len(counted) + 1))
    assert (lines[-1], follow.wait(30)) == ("saved", 0)


def test_jobs_that_fit_overlap_and_the_rest_wait_in_order_with_no_laptop(cluster):
    def submit(name, workers):
        script = f"echo start {name} >> /tmp/order; {WAIT_FOR.format('go')}; echo end {name} >> /tmp/order"
        return cluster.json(
            "submit", job(cluster, script, name=name, needs={"workers": workers, "cpus": 2}), "--no-wait"
        )

    runs = [
        submit(name, workers)
        for name, workers in [("a", 1), ("b", 1), ("c", 2), ("never", 2), ("d", 2), ("e", 2)]
    ]
    assert [run["status"] for run in runs] == ["RUNNING"] * 2 + ["QUEUED"] * 4
    assert runs[2]["message"] == f"waits for 4 CPU: in use by {runs[0]['id']}, {runs[1]['id']}"
    assert runs[3]["message"] == f"waits behind {runs[2]['id']}"
    assert cluster.json("stop", "never")["status"] == "STOPPED"

    cluster["n1"].sh("pkill -u ada -x sshd; touch /tmp/go", user="root")
    order = cluster["n1"].disk / "tmp/order"
    until(lambda: "end e" in order.read_text(), 120)
    lines = order.read_text().splitlines()
    assert lines[:2] == ["start a", "start b"]
    assert lines[4:] == [f"{what} {name}" for name in "cde" for what in ("start", "end")]


def test_a_job_that_can_never_fit_is_refused_before_anything_starts(cluster):
    before = len(cluster.json("jobs")["jobs"])
    done = cluster.run("submit", job(cluster, "true", needs={"gpus": 1}), code=2)
    assert "GPU" in done.output
    assert len(cluster.json("jobs")["jobs"]) == before


def test_a_sweep_makes_a_run_for_each_value(cluster):
    runs = cluster.json("submit", job(cluster, "echo $X"), "--sweep", 'env.X=1,"b,c"')["jobs"]
    assert [(cluster.run_dir(run["id"]) / "log.txt").read_text() for run in runs] == ["1\n", "b,c\n"]


def test_a_secret_reaches_every_worker_and_is_written_nowhere_else(cluster):
    secret = "hf_s3cr3t_Value"
    cluster.write(
        "sec/main.py",
        "import os, ray\nray.init()\n"
        "far = ray.remote(resources={'node:198.18.1.12': 0.01})(lambda: os.environ['HF_TOKEN'][::-1])\n"
        "print(os.environ['HF_TOKEN'], ray.get(far.remote()))\nos.system('ps axww')\n",
    )
    path = job(cluster, "python main.py", working_dir="sec", secrets=["HF_TOKEN"])
    assert "export it" in cluster.run("submit", path, code=2).stderr
    done = cluster.run("submit", path, env={"HF_TOKEN": secret})
    assert f"[HF_TOKEN] {secret[::-1]}" in done.stdout
    assert done.stdout.count("[HF_TOKEN]") == 1  # so it was on no command line either
    listing = "curl -sH @<(sed 's/^/Authorization: Bearer /' .clusterctl/lab/token) 127.0.0.1:8265/api/jobs/"
    jobs = cluster["n1"].sh(listing).stdout
    assert "clusterctl.runner" in jobs
    assert secret not in jobs + done.output
    for node in cluster.hosts.values():
        holders = node.sh(
            f"grep -rlD skip {secret} /home/ada /tmp | xargs stat -c '%a %h %n'"
        ).stdout.splitlines()
        assert [line.split("/secrets/")[0] for line in holders] == ["600 1 /home/ada/.clusterctl/lab"]


def test_ignored_files_stay_behind_and_an_unchanged_folder_is_sent_once(cluster):
    files = {
        ".gitignore": "*.log\n!keep.log\nbig/\n",
        "a.log": "",
        "keep.log": "",
        "big/x": "",
        ".git/HEAD": "",
    }
    files |= {"sub/.rayignore": "/mine\n", "sub/mine": "", "mine": "", "sub/b.log": "", "sub/c d.txt": ""}
    files |= {".env": "KEY=1", "sub/deploy": "-----BEGIN OPENSSH PRIVATE KEY-----\n"}
    for name, text in files.items():
        cluster.write(f"tree/{name}", text)
    listing = "pwd; find . -type f -not -path '*clusterctl*' | sort"
    path = job(cluster, listing, working_dir="tree")
    cluster.write("tree/keep.log", random.Random(0).randbytes(3000000))
    done = cluster.run("submit", path, "--json")
    assert "may hold passwords or keys: .env, sub/deploy;" in " ".join(done.stderr.split())
    first = cluster.run("logs", json.loads(done.stdout)["id"]).stdout.splitlines()
    assert first[1:] == ["./.gitignore", "./keep.log", "./mine", "./sub/.rayignore", "./sub/c d.txt"]
    before = cluster.laptop.sent("eth0")
    second = cluster.run("logs", cluster.json("submit", path)["id"]).stdout.splitlines()
    assert cluster.laptop.sent("eth0") - before < 1500000
    assert first[1:] == second[1:] and first[0] != second[0]


def test_fetch_resumes_and_verifies_and_rm_frees_the_disk(cluster):
    run = cluster.json("submit", job(cluster, 'head -c 3000000 /dev/urandom > "$CLUSTERCTL_RUN_DIR/a b"'))[
        "id"
    ]
    source = cluster.run_dir(run) / "a b"
    part = copy_target.part_of(Path("out/a b"), hashlib.sha256(source.read_bytes()).hexdigest())
    cluster.write(part, b"not what the head has")
    cluster.run("fetch", run, "out")
    assert (cluster.home / "out/a b").read_bytes() == source.read_bytes()

    (cluster.home / "out/a b").unlink()
    cluster.write(part, source.read_bytes()[:2900000])
    before = cluster["n1"].sent("eth0")
    cluster.run("fetch", run[:-1], "out")
    assert cluster["n1"].sent("eth0") - before < 1000000
    assert (cluster.home / "out/a b").read_bytes() == source.read_bytes()
    stored = json.loads((cluster.home / "out/job.json").read_text())
    assert (stored["format"], stored["id"]) == (1, run)
    assert "holds the run" in cluster.run("fetch", "counter", "out", code=2).stderr

    assert cluster.json("rm", run)["bytes"] > 3000000
    assert not cluster.run_dir(run).exists()
    assert "no run" in cluster.run("logs", run, code=2).stderr


@pytest.mark.parametrize(("order", "step"), [("max", 2), ("min", 3)])
def test_fetch_takes_the_best_checkpoint(cluster, order, step):
    run = f"ranked-{order}"
    state = {"name": run, "status": "SUCCEEDED", "message": "", "started": 1, "ended": 2, "submission": run}
    files = {"state.json": state, "job.json": {"job": {"checkpoint": {"order": order}}}}
    for at, score in [(1, 0.5), (2, 0.9), (3, 0.1)]:
        files[f"checkpoints/best/step-{at}/score.json"] = {"step": at, "score": score}
    for name, document in files.items():
        cluster["n1"].write(f".clusterctl/lab/runs/{run}/{name}", json.dumps(document))
    cluster.run("fetch", run, run, "--best")
    assert json.loads((cluster.home / run / "score.json").read_text())["step"] == step
    cluster["n1"].sh(f"rm -r .clusterctl/lab/runs/{run}/checkpoints/best/step-{step}")
    cluster.run("fetch", run, run, "--best")
    assert json.loads((cluster.home / run / "score.json").read_text())["step"] == 1
    cluster["n1"].sh(f"cd .clusterctl/lab/runs; cp -r {run} other-{order}")
    assert f"holds the run {run}" in cluster.run("fetch", f"other-{order}", run, "--best", code=2).stderr


def test_a_nodes_own_logs(cluster):
    assert "raylet.out <==" in cluster.run("logs", "--node", "n2").stdout


def test_after_a_reboot_of_the_head_running_and_queued_jobs_finish_in_order(cluster):
    script = f'echo "$CLUSTERCTL_START" >> ~/starts; {WAIT_FOR.format("on")}'
    needs = {"workers": 2, "cpus": 2}
    runs = [
        cluster.json("submit", job(cluster, f"echo {n} >> ~/starts; {script}", needs=needs), "--no-wait")
        for n in "12"
    ]
    assert [run["status"] for run in runs] == ["RUNNING", "QUEUED"]
    until((cluster["n1"].home / "starts").exists)
    cluster["n1"].power_off()
    cluster["n1"].power_on()
    cluster["n1"].sh("touch /tmp/on")
    assert status(cluster, runs[0]["id"])["message"] == "goes on when the head is back"
    cluster.run("up")
    cluster.run("logs", runs[1]["id"], "-f")
    assert [status(cluster, run["id"])["status"] for run in runs] == ["SUCCEEDED"] * 2
    assert (cluster["n1"].home / "starts").read_text().split() == ["1", "fresh", "1", "retry", "2", "retry"]


def test_forced_down_stops_jobs_and_their_folders_outlive_it(cluster):
    run = cluster.json(
        "submit", job(cluster, "echo hello; setsid -f env -i sleep 9999; sleep 9999"), "--no-wait"
    )["id"]
    until(lambda: "sleep 9999" in cluster["n1"].processes().values())
    cluster.run("down", "--force")
    assert [node.leftovers() for node in cluster.hosts.values()] == [{}, {}]
    assert not list(cluster["n2"].home.glob(".clusterctl/lab/secrets/*"))
    assert status(cluster, run)["status"] == "STOPPED"
    assert cluster.run("logs", run).stdout == "hello\n"
    assert "clusterctl up" in cluster.run("submit", "job.toml", code=1).stderr
    assert cluster.packets_to_outside() == 0
