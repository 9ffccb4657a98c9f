"""A run's state, results and processes under stress, through the installed command on one cluster."""

import json
import re
import time

import pytest

from tests.control.runs import kit
from tests.control.runs.kit import await_log, gate, listed, open_gate, pids, submit
from tests.lab.machine import until

BOTH_NODES = {"needs": {"workers": 2, "cpus": 2}}
RANKS = BOTH_NODES | {"per_worker": True}


@pytest.fixture(scope="module")
def lab(make_module_lab):
    lab = make_module_lab(2)
    kit.small_home(lab, "128m")
    lab.run("up")
    return lab


def sleepers(lab):
    found = (command for node in lab.hosts.values() for command in node.processes().values())
    return sorted(command for command in found if re.fullmatch(r"sleep 70\d\d", command))


def test_each_run_has_a_working_folder_of_its_own_on_every_node(lab):
    lab.write(
        "own/main.py",
        """import os, pathlib, ray, time
def work():
    model, seed = pathlib.Path("outputs/model.txt"), os.environ["SEED"]
    model.parent.mkdir()  # fails in a folder that another run has used
    model.write_text(seed)
    pathlib.Path("/mnt/shared", f"wrote-{os.uname().nodename}-{seed}").touch()
    while len(list(pathlib.Path("/mnt/shared").glob("wrote-*"))) < 4:
        time.sleep(0.1)
    return model.read_text()
far = ray.remote(resources={"node:198.18.1.12": 0.01})(work).remote()
pathlib.Path(os.environ["CLUSTERCTL_RUN_DIR"], "model.txt").write_text(work() + ray.get(far))
""",
    )
    runs = submit(lab, "python main.py", "--sweep", "env.SEED=1,2", working_dir="own")["jobs"]
    assert [(lab.run_dir(run["id"]) / "model.txt").read_text() for run in runs] == ["11", "22"]


def test_no_ranks_result_is_lost_and_rm_leaves_nothing_on_any_node(lab):
    command = 'echo $RANK > kept-here; cd "$CLUSTERCTL_RUN_DIR"; echo $RANK | tee result.txt only-$RANK'
    command += '; echo "{\\"step\\": 1, \\"rank\\": $RANK}" > metrics.jsonl'
    run = submit(lab, command, secrets=["KEY"], env={"KEY": "a-secret-value"}, **RANKS)["id"]
    folder = lab.run_dir(run)
    found = {name: (folder / name).read_text() for name in ("result.txt", "ranks/1/result.txt", "only-1")}
    assert found == {"result.txt": "0\n", "ranks/1/result.txt": "1\n", "only-1": "1\n"}
    assert json.loads((folder / "metrics.jsonl").read_text())["rank"] == 0
    assert "rank 1's own metrics.jsonl, result.txt: in ranks/1" in (folder / "log.txt").read_text()

    traces = "grep -rl a-secret-value .clusterctl; find /tmp -name kept-here"
    assert [len(node.sh(traces).stdout.split()) for node in lab.hosts.values()] == [2, 2]
    lab.run("rm", run)
    assert [node.sh(traces).stdout for node in lab.hosts.values()] == ["", ""]
    assert run not in listed(lab)


@pytest.mark.parametrize("seconds", [7, pytest.param(50, marks=pytest.mark.slow)])
def test_a_stall_changes_nothing_and_every_verb_tells_the_same_state(lab, seconds):
    running = submit(lab, f"echo began; {gate(f'stall-{seconds}')}", "--no-wait", **BOTH_NODES)["id"]
    queued = submit(lab, "true", "--no-wait", **BOTH_NODES)["id"]
    await_log(lab, running, "began")
    rays = [pids(node, "raylet/raylet ") for node in lab.hosts.values()]
    gcs = pids(lab["n1"], "gcs_server --")
    kit.send(lab["n1"], "STOP", gcs)
    time.sleep(seconds)
    kit.send(lab["n1"], "CONT", gcs)
    for verb in ("jobs", "status", "watch"):
        told = {run["id"]: run["status"] for run in lab.json(verb)["jobs"]}
        assert (told[running], told[queued]) == ("RUNNING", "QUEUED"), verb
    open_gate(lab, f"stall-{seconds}")
    lab.run("logs", queued, "-f")
    assert [listed(lab)[run]["status"] for run in (running, queued)] == ["SUCCEEDED"] * 2
    assert [pids(node, "raylet/raylet ") for node in lab.hosts.values()] == rays
    assert (lab.run_dir(running) / "log.txt").read_text() == "began\n"


def test_of_two_resumes_at_once_one_is_refused(lab):
    run = submit(lab, "[ $CLUSTERCTL_START = fresh ] || { echo again; sleep 7000; }")["id"]
    both = [lab.start("submit", "--resume", run, "--no-wait") for _ in "12"]
    said = [process.communicate(timeout=300)[0] for process in both]
    assert sorted(process.returncode for process in both) == [0, 2], said
    await_log(lab, run, "again")
    assert [(found["status"], found["attempt"]) for name, found in listed(lab).items() if run in name] == [
        ("RUNNING", 2)
    ]
    assert "stop it first" in lab.run("rm", run, code=2).stderr
    assert f"clusterctl submit --resume {run}" in lab.run("stop", run).stdout
    assert (lab.run_dir(run) / "log.txt").read_text() == "again\n" and not sleepers(lab)


def test_a_run_that_has_ended_holds_no_process(lab):
    daemon = "setsid -f env -i sleep 7052"
    assert submit(lab, f"{daemon}; sleep 7051 & exit 1", code=1)["status"] == "FAILED"
    assert not sleepers(lab)

    run = submit(lab, f"{daemon}; timeout 9000 sleep 7050", "--no-wait", **RANKS)["id"]
    until(lambda: sleepers(lab) == ["sleep 7050"] * 2 + ["sleep 7052"] * 2, 180)
    assert lab.json("stop", run)["status"] == "STOPPED"
    assert not sleepers(lab)


def test_nor_do_its_detached_actors_and_what_its_tasks_started(lab):
    lab.write(
        "far/main.py",
        """import os, ray, time
class Holder:
    def start(self):
        os.system("setsid -f sleep 7053")
options = {"resources": {"node:198.18.1.12": 0.01}, "name": "a", "lifetime": "detached", "max_restarts": -1}
ray.init()
ray.util.placement_group([{"CPU": 2}] * 2, lifetime="detached").wait(120)
ray.get(ray.remote(num_cpus=0, **options)(Holder).remote().start.remote())
print("started")
time.sleep(9000)
""",
    )
    run = submit(lab, "trap '' TERM; python main.py; sleep 7054", "--no-wait", working_dir="far")["id"]
    await_log(lab, run, "started")
    assert sleepers(lab) == ["sleep 7053"]
    stopped = lab.json("stop", run, "--timeout", "0")
    assert (stopped["status"], stopped["message"]) == ("STOPPED", "it was ended without saving")
    assert not sleepers(lab) and not pids(lab["n2"], "Holder")
    lab.write("job.toml", {"engine": "command", "command": "true"} | BOTH_NODES)
    assert lab.json("plan", "job.toml")["busy"] is False


def test_a_jobs_own_state_file_and_bad_folders_hurt_nothing(lab):
    run = submit(
        lab,
        'cd "$CLUSTERCTL_RUN_DIR"; find . -delete; echo \'{"epoch": 3}\' > state.json; echo [] > job.json',
    )
    assert run["status"] == "SUCCEEDED"
    assert json.loads((lab.run_dir(run["id"]) / "state.json").read_text()) == {"epoch": 3}
    bad = {"list": "[1]", "keys": '{"status": "RUNNING"}', "cut": '{"sta', "newer": '{"format": 2}'}
    for name, text in bad.items():
        folder = f".clusterctl/lab/runs/bad-{name}"
        lab["n1"].sh(f"mkdir {folder}; cat > {folder}/state.json", input=text)
    found = listed(lab)
    assert found[run["id"]]["status"] == "SUCCEEDED"
    assert {found[f"bad-{name}"]["status"] for name in bad} == {"UNKNOWN"}
    lab.run("report", run["id"], "bad-keys")
    lab.run("watch", "--once")
    assert "damaged" in lab.run("submit", "--resume", run["id"], code=2).stderr
    assert "upgrade this one" in lab.run("rm", "bad-newer", code=1).stderr
    lab.run("rm", "bad-list")


def test_run_folders_are_private_unless_the_inventory_opens_them(lab):
    def bob_reads(**cluster):
        lab.inventory(file="open.toml", cluster={"storage": "/mnt/shared/store"} | cluster)
        run = submit(lab, "echo hello", "-i", "open.toml")["id"]
        names = "log.txt job.json state.json code/clusterctl/errors.py"
        return lab["n1"].sh(
            f"cd /mnt/shared/store/clusterctl-ada/runs/{run} && cat {names}", "bob", check=False
        )

    assert "Permission denied" in bob_reads().stderr
    assert bob_reads(run_readers="everyone").returncode == 0


def test_a_resume_keeps_the_runs_history_and_never_spoils_a_success(lab):
    step = 'echo "{\\"step\\": $STEP}" >> "$CLUSTERCTL_RUN_DIR/metrics.jsonl"'
    lab.write("past/train.sh", step)
    options = ("--set", "recovery.max_failures=0", "--set", "env.STEP=1", "--set", "env.RATE=hidden-rate")
    run = submit(lab, "sh train.sh", *options, working_dir="past", recovery={"max_failures": 2})["id"]
    folder = lab.run_dir(run)

    lab.write("past/train.sh", f"{step} # mended")
    said = lab.run("submit", "job.toml", "--resume", run, "--set", "env.STEP=2").stdout
    assert "Keeping the last attempt's --set recovery.max_failures=0 env.RATE;" in said
    assert "Differs from the last attempt:\n  env.STEP: changed\n  train.sh: changed\n" in said
    assert "hidden-rate" not in said
    assert (folder / "attempts/1/code/train.sh").read_text() == step
    assert json.loads((folder / "attempts/1/job.json").read_text())["job"]["env"]["STEP"] == "1"
    assert json.loads((folder / "attempts/1/attempt.json").read_text())["steps"] == [1, 1]
    stored = (folder / "job.json").read_text()

    said = lab.run("submit", "--resume", run, "--set", "command=no-such-program", code=1).output
    assert 'command: "sh train.sh" -> "no-such-program"' in said and "stays SUCCEEDED" in said
    assert listed(lab)[run]["status"] == "SUCCEEDED" and (folder / "job.json").read_text() == stored
    lab.run("report", run)
    rows = re.findall(r'<td class="number">(\d)<td>(\w+)<td>(.*?)<td', (lab.home / "report.html").read_text())
    assert rows == [("1", "SUCCEEDED", "1\u20131"), ("2", "SUCCEEDED", "2\u20132"), ("3", "FAILED", "none")]


def test_what_has_ended_stays_ended_through_a_full_disk_a_kill_and_a_restart(lab):
    def start(name, script):
        run = submit(lab, f"echo {name} >> /mnt/shared/starts; echo began; {script}", "--no-wait")["id"]
        await_log(lab, run, "began")
        return run

    killed = start("killed", "setsid -f env -i sleep 7055; sleep 7056")
    kit.send(lab["n1"], "KILL", kit.runners(lab))
    copy = lab.run_dir(killed) / "state.json"
    until(lambda: json.loads(copy.read_text())["status"] == "FAILED")  # with nobody looking
    assert not sleepers(lab)

    loud, stopped = start("loud", f"{gate('full')}; seq 20000"), start("stopped", "sleep 7057")
    survivor = start("survivor", gate("restarted"))
    with kit.full_disk(lab):
        open_gate(lab, "full")
        done = lab.run("logs", loud, "-f")
        assert lab.json("stop", stopped)["status"] == "STOPPED"
    lost = int(re.search(r"(\d+) lines of .* were lost", done.stderr)[1])
    assert done.stdout.split()[1:] == [str(number + 1) for number in range(20000 - lost)]

    kit.restart_head(lab)
    until(lambda: (lab.shared / "starts").read_text().count("survivor") == 2, 300)
    found = listed(lab)
    assert [found[run]["status"] for run in (killed, loud, stopped)] == ["FAILED", "SUCCEEDED", "STOPPED"]
    assert "runner on the head was killed" in found[killed]["message"] and found[loud]["lost_lines"] == lost
    with kit.full_disk(lab):
        lab.run("down", "--force")
    assert listed(lab)[survivor]["status"] == "STOPPED"
    assert (lab.shared / "starts").read_text().split() == ["killed", "loud", "stopped", *["survivor"] * 2]
