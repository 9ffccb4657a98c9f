"""One account of the soak: its cluster, the jobs that it keeps in flight, and what must hold of them."""

import random
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.lab.machine import USERS

LIVE = ("PENDING", "QUEUED", "RUNNING")
ENDED = ("SUCCEEDED", "FAILED", "STOPPED")
IN_FLIGHT = 3
CARDS = 2  # on each node
# The job's number goes through its working folder, and is in the name of each process that it leaves.
# Those processes inherit the locks on its GPUs. A step is reported once it is in the run folder.
SCRIPT = """echo $N >> /mnt/shared/starts; echo $N > mine-$N
if [ -n "$CUDA_VISIBLE_DEVICES" ]; then
  card=$(hostname)-$(echo $CUDA_VISIBLE_DEVICES | cut -d, -f $((${LOCAL_RANK:-0} + 1)))
  exec 9< /mnt/shared/$card.card
  flock -n 9 || echo "$N on $card" >> /mnt/shared/twice
fi
setsid -f env -i sleep 9000.$N; sleep 9000.$N &
for i in $(seq 12); do
  step=$N-$(date +%s%N) steps=$CLUSTERCTL_RUN_DIR/steps
  until mkdir -p "$steps" && echo $step > "$steps/$step"; do sleep 0.5; done
  echo $step >> /mnt/shared/saved; echo line $i; sleep 0.5
done
until cat mine-* > "$CLUSTERCTL_RUN_DIR/result"; do sleep 0.5; done"""
KINDS = {
    "free": {},
    "queued": {"needs": {"workers": 2, "cpus": 2}},
    "ranks": {"needs": {"workers": 2, "cpus": 2}, "per_worker": True},
    "gpu": {"needs": {"gpus": 1}},
    "gpu-ranks": {"needs": {"workers": 3, "gpus": 1}, "per_worker": True},
}
KIND_SHARES = [2, 2, 1, 3, 1]


class Account:
    """`runs_dirs` are the places where its run folders can lie, the head's first."""

    def __init__(self, lab, user, seed, runs_dirs):
        self.lab, self.head, self.user, self.runs_dirs = lab, lab["n1"], user, runs_dirs
        self.rng = random.Random(f"{seed} {user}")
        self.count = 10000 * list(USERS).index(user)  # no two jobs in the lab have one number
        self.runs, self.numbers = {}, {}
        self.endings = {}  # by run and attempt
        self.starts = {}  # how often a run had started when it was seen ended
        self.stopped, self.removed = set(), set()
        self._pool, self._submitting = ThreadPoolExecutor(1), None
        for kind, keys in KINDS.items():
            job = {"engine": "command", "command": SCRIPT, "recovery": {"max_failures": 1}}
            lab.write(f"{kind}.toml", job | keys, user)

    def run(self, *arguments, **options):
        return self.lab.run(*arguments, user=self.user, **options)

    def json(self, *arguments):
        return self.lab.json(*arguments, user=self.user)

    def pids(self, node, text):
        return [pid for pid, command in node.processes(self.user).items() if text in command]

    def those(self, statuses):
        return [name for name, run in self.runs.items() if run["status"] in statuses and run["has_folder"]]

    def next_job(self, kind):
        self.count += 1
        return f"{kind}.toml", "--set", f"name=n{self.count}", "--set", f"env.N={self.count}"

    def keep_busy(self):
        """Submits go on under the faults, and so some fail."""
        if self._submitting and not self._submitting.done():
            return
        self.await_submit()
        if len(self.those(LIVE)) < IN_FLIGHT:
            job = self.next_job(self.rng.choices(list(KINDS), KIND_SHARES)[0])
            self._submitting = self._pool.submit(self.run, "submit", *job, "--no-wait", code=None)

    def await_submit(self):
        if self._submitting:
            self._submitting.result()

    def is_idle(self):
        self.check()
        return not any(run["status"] in LIVE for run in self.runs.values())

    def check(self):
        self.runs = {run["id"]: run for run in self.json("jobs")["jobs"]}
        assert not self.removed & set(self.those((*ENDED, *LIVE))), "a removed run came back"
        assert self.numbers.keys() - self.removed <= self.runs.keys(), "a run was lost"
        assert not (twice := (self.lab.shared / "twice").read_text()), f"a GPU had two users: {twice}"
        starts = Counter((self.lab.shared / "starts").read_text().split())
        saved = (self.lab.shared / "saved").read_text().split()
        commands = [line for node in self.lab.hosts.values() for line in node.processes(self.user).values()]
        for name, run in self.runs.items():
            assert run["owner"] in (self.user, None), f"{self.user} sees {run}"
            if not run["has_folder"]:
                continue
            number, attempt = self.numbers.setdefault(name, run["name"][1:]), (name, run["attempt"])
            if run["status"] in LIVE:
                assert attempt not in self.endings, f"{name} came back"
                continue
            assert self.endings.setdefault(attempt, run) == run, f"{name} ended twice"
            assert self.starts.setdefault(attempt, starts[number]) == starts[number], f"{name} ran again"
            assert f"sleep 9000.{number}" not in commands, f"a process has outlived {run}"
            assert run["status"] in ENDED and (run["status"] != "STOPPED" or attempt in self.stopped), run
            self._check_results(run, number, {step for step in saved if step.startswith(f"{number}-")})

    def _check_results(self, run, number, steps):
        folders = [runs / run["id"] for runs in self.runs_dirs]
        kept = {file.read_text().strip() for folder in folders for file in folder.glob("steps/*")}
        assert steps <= kept, f"{run} has lost the steps {steps - kept}"
        if run["status"] == "SUCCEEDED":
            assert (folders[0] / "result").read_text() == f"{number}\n", run

    def check_fetch(self, name):
        self.run("fetch", name, name)
        fetched, folder = self.lab.laptop.homes / self.user / name, self.runs_dirs[0] / name
        if (folder / "steps").exists():
            subprocess.run(["diff", "-r", folder / "steps", fetched / "steps"], check=True, timeout=60)
