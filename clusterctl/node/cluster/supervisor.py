"""The supervisor owns one cluster's Ray processes on this node, and restarts them if Ray stops answering."""

from __future__ import annotations

import contextlib
import fcntl
import os
import random
import re
import resource
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, cast

from .. import Refusal, paths
from ..files import file_io
from ..gpus import gpu_broker, gpu_health
from ..host import container, limits, net, procs, runtime, web
from ..records import NodeSpec, ServiceState
from ..runs import unfinished
from . import head_record
from .ray_crash import Crash, CrashWatch

# How long the supervisor waits before it restarts Ray:
START_SECONDS = 180  # for the first healthy answer, counted from when the head can be reached
SILENT_SECONDS = 60  # while health checks time out, since a loaded node may be slow
DENIED_SECONDS = 3  # while health checks get an unhealthy answer or a refused connection
# A first start that fails after this long is retried twice. Wrong settings fail sooner, so a later failure
# met one of Ray's fixed time-outs, as when many nodes import from one cold disk.
SLOW_START_SECONDS = 20
SESSIONS_KEPT = 5
LOG_BYTES = 1 << 20
RECOVER_SECONDS = 2  # between two searches for runs that have lost their runner
FRESH_SECONDS = 6 * 3600  # between two updates of the live folder's timestamps
# By default, Ray's object store takes this share of the memory, up to this many bytes.
STORE_SHARE = 0.3
STORE_BYTES = 200 * 10**9


class Supervisor:
    """Starts Ray on this node for one cluster, checks Ray's health, and restarts Ray when it fails."""

    def __init__(self, cluster: str) -> None:
        self.cluster = cluster
        self.live = paths.live_dir(cluster)
        self.spec = cast(NodeSpec, file_io.read_json(self.live / "spec.json"))
        self.state = cast(ServiceState, file_io.read_json(self.live / "state.json"))
        # Whether Ray has ever been healthy with these settings. If not, a failure is reported, not retried.
        self.proven = self.state["proven"]
        self._crashes: CrashWatch | None = None

    def run(self) -> None:
        """Keeps Ray running, with a growing pause between restarts. Returns only if Ray never got healthy."""
        pause = 0.5
        slow_retries_left = 2
        while True:
            began = time.monotonic()
            cause, crash = self._run_until_failure()
            log(cause)
            was_slow = crash.timed_out if crash else time.monotonic() - began > SLOW_START_SECONDS
            with contextlib.suppress(Refusal):
                procs.end(self.cluster, [self.state["supervisor"], self.state.get("ray")], grace=1)

            if not self.proven and slow_retries_left and was_slow:
                slow_retries_left -= 1
                time.sleep(random.uniform(0, SLOW_START_SECONDS))  # so that nodes do not all retry at once
                continue

            log_path = str(crash.log) if crash and crash.log else None
            if not self.proven:
                self.record(phase="failed", cause=cause, log_path=log_path)
                return

            restarts = self.state.get("restarts", 0) + 1
            self.record(phase="restarting", restarts=restarts, cause=cause, log_path=log_path)
            pause = 0.5 if time.monotonic() - began > 60 else min(2 * pause, 30)
            time.sleep(pause)

    def _run_until_failure(self) -> tuple[str, Crash | None]:
        """Starts Ray if it is not running, and waits until it fails.

        Returns the cause, and any daemon crash.
        """
        try:
            if not procs.living(self.state.get("ray")):
                self.launch()
            return self.watch(), None
        except Crash as crash:
            return str(crash), crash
        except (Refusal, OSError) as error:
            return str(error), None

    def record(self, **changes: Any) -> None:
        """Updates the node's state.json, from which `up` and `status` learn how Ray is doing."""
        self.state.update(cast(ServiceState, changes))
        try:
            file_io.write_json(self.live / "state.json", self.state)
        except OSError as error:  # a full disk is no reason to stop Ray
            log(f"cannot record the state: {error}")

    def launch(self) -> None:
        """Starts `ray start` as a child process, and records its process identity."""
        self.prune()
        spec = self.spec
        agent_port = net.free_port()
        container.remove(spec["runtime"].get("container"))
        python, env = self._python()

        arguments = [f"--temp-dir={self.live}", f"--dashboard-agent-listen-port={agent_port}"]
        arguments += spec["arguments"] + _within_limits(spec["arguments"], env)
        if spec["head"]:
            arguments += [f"--port={spec['port']}", f"--dashboard-port={spec['dashboard_port']}"]
        else:
            arguments += [f"--address={spec['head_ip']}:{spec['port']}"]
        log("ray start " + " ".join(arguments))

        entry = Path(__file__).absolute().with_name("ray_entry.py")
        # Run as text: as a script, it would put this package's modules ahead of Ray's on the import path.
        script = f"exec(compile(open({str(entry)!r}).read(), {entry.name!r}, 'exec'))"
        self._crashes = CrashWatch(self.live)
        child = subprocess.Popen(
            [python, "-c", script, *arguments], env=env, cwd=self.live, stdin=subprocess.DEVNULL
        )
        self.record(ray=procs.identity(child.pid), agent_port=agent_port)

    def recover_runs(self, ray: str) -> None:
        """Ends the runs whose runner died, and resubmits the runs that a restart of the head interrupted.

        This repeats while the Ray process with the identity `ray` lives. Nothing is resubmitted while another
        node may have become the head.
        """
        url = f"http://127.0.0.1:{self.spec['dashboard_port']}"
        is_held = False
        while procs.living(ray):
            began = time.thread_time()
            try:
                token = (self.live / "token").read_text()
                orphans = unfinished.orphans(str(self.spec["runs"]), self.cluster)
                was_held = is_held
                is_held = bool(orphans) and head_record.may_be_replaced(self.spec, url, token)
                if is_held and not was_held:
                    log("the runs wait for more nodes to join, or for `up`: another node may be the head now")

                if orphans and not is_held:
                    python, env = self._python()
                    for orphan in orphans:
                        if procs.living(ray):
                            unfinished.revive([orphan], python, env, url)
            except (Refusal, OSError) as error:
                log(f"cannot check the runs: {error}")

            cpu_seconds = time.thread_time() - began
            time.sleep(RECOVER_SECONDS + 100 * cpu_seconds)  # use at most 1% of a CPU

    def _python(self) -> tuple[str, dict[str, str]]:
        """Returns the runtime's Python interpreter, and the full environment in which Ray is started."""
        python, env = runtime.resolve(**self.spec["runtime"])
        return python, {**env, **self.variables(env)}

    def variables(self, env: dict[str, str]) -> dict[str, str]:
        """Returns the environment variables that Ray and its jobs get on top of the runtime's `env`."""
        added = {procs.MARK: self.cluster, "SPT_NOENV": "1", "DASHBOARD_METRIC_PORT": str(net.free_port())}

        token = self.live / "token"
        if token.read_text():
            added["RAY_AUTH_MODE"] = "token"
            added["RAY_AUTH_TOKEN_PATH"] = str(token)
        else:
            added["RAY_AUTH_MODE"] = "disabled"

        added["CUDA_DEVICE_ORDER"] = env.get("CUDA_DEVICE_ORDER") or "PCI_BUS_ID"  # nvidia-smi's numbering
        for name in {"TMPDIR", "TEMP", "TMP"} & env.keys():
            added[name] = paths.short_tmpdir(self.cluster, env[name])

        unproxied = ["localhost", "127.0.0.1", self.spec["ip"], self.spec["head_ip"]]
        for name in ("no_proxy", "NO_PROXY"):
            before = env.get(name) or env.get(name.swapcase())
            if before == "*":
                added[name] = before
            else:
                added[name] = ",".join(filter(None, [before, *unproxied]))
        return added

    def watch(self) -> str:
        """Checks Ray's health until Ray has to be restarted, and returns the cause."""
        has_started = False  # Ray has given its first healthy answer
        healthy_at = time.monotonic()
        undenied_at = healthy_at  # when a check last got anything but an unhealthy answer
        crashes_checked_at = healthy_at
        while True:
            _reap()
            ray = procs.living(self.state["ray"])
            if self._crashes and not has_started and (not ray or time.monotonic() - crashes_checked_at > 1):
                self._crashes.check(ray)
                crashes_checked_at = time.monotonic()
            if not ray:
                return "Ray exited"

            answer = self.ask()
            if answer and not has_started:
                has_started = True
                self._on_first_healthy_answer()

            # The time that a restarting worker spends waiting for its head does not count.
            if answer or (not has_started and self.proven and not self.head_listens()):
                healthy_at = time.monotonic()
            if answer is not False:
                undenied_at = time.monotonic()

            if not has_started:
                limit = START_SECONDS
            elif answer is None:
                limit = SILENT_SECONDS
            else:
                limit = DENIED_SECONDS
            since = undenied_at if limit == DENIED_SECONDS else healthy_at
            if time.monotonic() - since > limit:
                return f"Ray gave no healthy answer for {limit} s"
            time.sleep(1 if has_started else 0.1)

    def _on_first_healthy_answer(self) -> None:
        """Records that Ray is healthy.

        On the head, starts the threads that recover runs and watch the broker.
        """
        self.proven = True
        log("Ray is healthy")
        self.record(phase="healthy")
        if self.spec["head"]:
            ray = self.state["ray"]
            threading.Thread(target=self.recover_runs, args=(ray,), daemon=True).start()
            broker_arguments = (self.spec, ray, self._python, log)
            threading.Thread(target=gpu_broker.supervise, args=broker_arguments, daemon=True).start()

    def ask(self) -> bool | None:
        """Returns whether Ray calls this node healthy, or None if Ray or its GCS does not answer in time."""
        urls = [f"http://{self.spec['ip']}:{self.state['agent_port']}/api/local_raylet_healthz"]
        if self.spec["head"]:
            urls.append(f"http://127.0.0.1:{self.spec['dashboard_port']}/api/gcs_healthz")

        began = time.monotonic()
        try:
            for url in urls:
                status, *body = web.request("GET", url, {}, 10)
                if status != b"200":
                    # Ray waits only 0.1 s for its GCS, so a time-out there may just mean a busy node.
                    timed_out = re.search(rb"(?i)timed? ?out|deadline", b"".join(body))
                    return None if timed_out else False
            return True
        except Refusal:
            return None if time.monotonic() - began > 5 else False

    def head_listens(self) -> bool:
        """True if this node is the head, or can connect to Ray's port on the head."""
        if self.spec["head"]:
            return True
        head = {"ip": self.spec["head_ip"], "port": self.spec["port"], "greeting": None}
        return "error" not in net.dial([head], 2)[0]

    def prune(self) -> None:
        """Deletes the folders of old Ray sessions, and empties the supervisor's log if it is too large."""
        for session in sorted(self.live.glob("session_2*"))[:-SESSIONS_KEPT]:
            shutil.rmtree(session, ignore_errors=True)
        if os.fstat(1).st_size > LOG_BYTES:
            os.ftruncate(1, 0)


def _within_limits(given: list[str], env: dict[str, str]) -> list[str]:
    """Returns the `ray start` arguments that keep Ray within this login's CPU and memory limits.

    It also sets the size of the object store in `env`. Ray itself sees only the limits of a whole container.
    Values that the inventory sets, which are in `given`, are left as they are.
    """
    options = {}
    for argument in given:
        name, _, value = argument.partition("=")
        options[name] = value

    arguments = []
    cpus = limits.cpus()
    if "--num-cpus" not in options and cpus != os.cpu_count():
        arguments.append(f"--num-cpus={cpus}")

    memory = limits.memory()
    if memory < limits.physical_memory():
        default_store = min(STORE_SHARE * memory, STORE_BYTES)
        store = int(options.get("--object-store-memory") or default_store)
        env.setdefault("RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", str(store))
        if store >= memory:
            raise Refusal(f"this login may use {memory >> 20} MiB of memory; lower object_store_memory")
        arguments.append(f"--memory={memory - store}")
    return arguments


def _keep_live_folder(live: Path) -> None:
    """Stops systemd-tmpfiles from deleting the running cluster's temporary folder. It never returns.

    systemd-tmpfiles skips a locked folder, but only from version 242 on, and RHEL 8 has 239. So the folder
    is locked, and its timestamps are also refreshed regularly.
    """
    fcntl.flock(os.open(live, os.O_RDONLY), fcntl.LOCK_SH)
    while True:
        paths.keep_fresh(live)
        time.sleep(FRESH_SECONDS)


def log(text: str) -> None:
    """Writes a timestamped line to the supervisor's log. A failed write, as on a full disk, is ignored."""
    with contextlib.suppress(OSError):
        os.write(1, f"{time.strftime('%F %T')} supervisor: {text}\n".encode())


def _reap() -> None:
    """Collects the exit status of every child process that has ended, so that no zombies remain."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main(cluster: str) -> None:
    """The entry point of the supervisor process.

    It waits until its standard input is closed, then runs Ray.
    """
    sys.stdin.read()
    procs.adopt_orphans()
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK, resource.RLIMIT_NPROC):
        limits.raise_soft(limit)

    supervisor = Supervisor(cluster)
    threading.Thread(target=_keep_live_folder, args=(supervisor.live,), daemon=True).start()
    if "--num-gpus=0" not in supervisor.spec["arguments"]:
        threading.Thread(target=gpu_health.watch, args=(log,), daemon=True).start()
    supervisor.run()


if __name__ == "__main__":
    main(sys.argv[1])
