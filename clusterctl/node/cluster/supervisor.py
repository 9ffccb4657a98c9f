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

START_SECONDS = 180  # for Ray's first answer, counted from when the head can be reached
SILENT_SECONDS = 60  # for no answer, since a loaded node may be slow
DENIED_SECONDS = 3  # for an unhealthy answer or a refused connection
# Wrong settings fail sooner. A start that fails later met one of Ray's fixed time-outs, as when many
# nodes import from one cold disk, and is tried twice more.
SLOW_START_SECONDS = 20
SESSIONS_KEPT = 5
LOG_BYTES = 1 << 20
RECOVER_SECONDS = 2
FRESH_SECONDS = 6 * 3600
STORE_SHARE, STORE_BYTES = 0.3, 200 * 10**9  # Ray's default object store: that share of memory, up to this


class Supervisor:
    def __init__(self, cluster: str) -> None:
        self.cluster = cluster
        self.live = paths.live_dir(cluster)
        self.spec = cast(NodeSpec, file_io.read_json(self.live / "spec.json"))
        self.state = cast(ServiceState, file_io.read_json(self.live / "state.json"))
        self.proven = self.state["proven"]  # settings that never worked are reported, not retried
        self._crashes: CrashWatch | None = None

    def run(self) -> None:
        pause = 0.5
        slow_starts = 2
        while True:
            began = time.monotonic()
            crash = None
            try:
                if not procs.living(self.state.get("ray")):
                    self.launch()
                cause = self.watch()
            except (Refusal, OSError) as error:
                cause, crash = str(error), error if isinstance(error, Crash) else None
            log(cause)
            slow = crash.timed_out if crash else time.monotonic() - began > SLOW_START_SECONDS
            with contextlib.suppress(Refusal):
                procs.end(self.cluster, [self.state["supervisor"], self.state.get("ray")], grace=1)
            if not self.proven and slow_starts and slow:
                slow_starts -= 1
                time.sleep(random.uniform(0, SLOW_START_SECONDS))  # so that nodes do not all retry at once
                continue
            failure = {"cause": cause, "log_path": str(crash.log) if crash and crash.log else None}
            if not self.proven:
                self.record(phase="failed", **failure)
                return
            self.record(phase="restarting", restarts=self.state.get("restarts", 0) + 1, **failure)
            pause = 0.5 if time.monotonic() - began > 60 else min(2 * pause, 30)
            time.sleep(pause)

    def record(self, **changes: Any) -> None:
        self.state.update(cast(ServiceState, changes))
        try:
            file_io.write_json(self.live / "state.json", self.state)
        except OSError as error:  # a full disk is no reason to stop Ray
            log(f"cannot record the state: {error}")

    def launch(self) -> None:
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
        """While `ray` lives, ends runs whose runner died, and resubmits those that a head restart cut off."""
        url = f"http://127.0.0.1:{self.spec['dashboard_port']}"
        held = False
        while procs.living(ray):
            began = time.thread_time()
            try:
                token = (self.live / "token").read_text()
                found = unfinished.orphans(str(self.spec["runs"]), self.cluster)
                was_held, held = held, bool(found) and head_record.may_be_replaced(self.spec, url, token)
                if held and not was_held:
                    log("the runs wait for more nodes to join, or for `up`: another may be the head by now")
                if found and not held:
                    python, env = self._python()
                    for folder, state in found:
                        if procs.living(ray):
                            unfinished.revive([(folder, state)], python, env, url)
            except (Refusal, OSError) as error:
                log(f"cannot check the runs: {error}")
            time.sleep(RECOVER_SECONDS + 100 * (time.thread_time() - began))  # at most 1% of a CPU

    def _python(self) -> tuple[str, dict[str, str]]:
        python, env = runtime.resolve(**self.spec["runtime"])
        return python, {**env, **self.variables(env)}

    def variables(self, env: dict[str, str]) -> dict[str, str]:
        token = self.live / "token"
        ours = {procs.MARK: self.cluster, "SPT_NOENV": "1", "DASHBOARD_METRIC_PORT": str(net.free_port())}
        ours["RAY_AUTH_MODE"] = "disabled"
        if token.read_text():
            ours.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(token))
        ours["CUDA_DEVICE_ORDER"] = env.get("CUDA_DEVICE_ORDER") or "PCI_BUS_ID"  # as nvidia-smi numbers them
        for name in {"TMPDIR", "TEMP", "TMP"} & env.keys():
            ours[name] = paths.short_tmpdir(self.cluster, env[name])
        direct = ["localhost", "127.0.0.1", self.spec["ip"], self.spec["head_ip"]]
        for name in ("no_proxy", "NO_PROXY"):
            before = env.get(name) or env.get(name.swapcase())
            ours[name] = before if before == "*" else ",".join(filter(None, [before, *direct]))
        return ours

    def watch(self) -> str:
        """Waits until Ray has to be started again, and returns the cause."""
        healthy = False
        since = denied_since = checked = time.monotonic()
        while True:
            _reap()
            ray = procs.living(self.state["ray"])
            if self._crashes and not healthy and (not ray or time.monotonic() - checked > 1):
                self._crashes.check(ray)
                checked = time.monotonic()
            if not ray:
                return "Ray exited"
            answer = self.ask()
            if answer and not healthy:
                healthy = self.proven = True
                log("Ray is healthy")
                self.record(phase="healthy")
                if self.spec["head"]:
                    threading.Thread(target=self.recover_runs, args=(self.state["ray"],), daemon=True).start()
                    broker = self.spec, self.state["ray"], self._python, log
                    threading.Thread(target=gpu_broker.supervise, args=broker, daemon=True).start()
            if answer or (not healthy and self.proven and not self.head_listens()):
                since = time.monotonic()
            if answer is not False:
                denied_since = time.monotonic()
            limit = START_SECONDS if not healthy else SILENT_SECONDS if answer is None else DENIED_SECONDS
            if time.monotonic() - (denied_since if limit == DENIED_SECONDS else since) > limit:
                return f"Ray gave no healthy answer for {limit} s"
            time.sleep(1 if healthy else 0.1)

    def ask(self) -> bool | None:
        """Returns whether Ray calls this node healthy, or None if Ray or its GCS does not answer in time."""
        urls = [f"http://{self.spec['ip']}:{self.state['agent_port']}/api/local_raylet_healthz"]
        if self.spec["head"]:
            urls.append(f"http://127.0.0.1:{self.spec['dashboard_port']}/api/gcs_healthz")
        began = time.monotonic()
        try:
            for url in urls:
                status, *body = web.request("GET", url, {}, 10)
                if status != b"200":  # Ray waits only 0.1 s for its GCS
                    return None if re.search(rb"(?i)timed? ?out|deadline", b"".join(body)) else False
            return True
        except Refusal:
            return None if time.monotonic() - began > 5 else False

    def head_listens(self) -> bool:
        head = {"ip": self.spec["head_ip"], "port": self.spec["port"], "greeting": None}
        return self.spec["head"] or "error" not in net.dial([head], 2)[0]

    def prune(self) -> None:
        for session in sorted(self.live.glob("session_2*"))[:-SESSIONS_KEPT]:
            shutil.rmtree(session, ignore_errors=True)
        if os.fstat(1).st_size > LOG_BYTES:
            os.ftruncate(1, 0)


def _within_limits(given: list[str], env: dict[str, str]) -> list[str]:
    """Returns arguments, and sets a variable in `env`, that keep Ray within this login's share of the node.

    Ray itself sees only the limits of a whole container. What the inventory sets is left as it is.
    """
    options = dict(argument.partition("=")[::2] for argument in given)
    cpus = limits.cpus()
    memory = limits.memory()
    found = [f"--num-cpus={cpus}"] if "--num-cpus" not in options and cpus != os.cpu_count() else []
    if memory < limits.physical_memory():
        store = int(options.get("--object-store-memory") or min(STORE_SHARE * memory, STORE_BYTES))
        env.setdefault("RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", str(store))
        if store >= memory:
            raise Refusal(f"this login may use {memory >> 20} MiB of memory; lower object_store_memory")
        found.append(f"--memory={memory - store}")
    return found


def _keep_live_folder(live: Path) -> None:
    """systemd-tmpfiles leaves a locked folder alone, but only from version 242 on; RHEL 8 has 239."""
    fcntl.flock(os.open(live, os.O_RDONLY), fcntl.LOCK_SH)
    while True:
        paths.keep_fresh(live)
        time.sleep(FRESH_SECONDS)


def log(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(1, f"{time.strftime('%F %T')} supervisor: {text}\n".encode())


def _reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main(cluster: str) -> None:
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
