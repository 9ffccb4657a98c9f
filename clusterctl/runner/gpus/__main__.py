"""The main loop of the GPU broker: `python -m clusterctl.runner.gpus QUEUE CLUSTER`.

node/gpus/gpu_broker.py starts this process.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

from clusterctl.node.files import file_io
from clusterctl.node.gpus import gpu_broker
from clusterctl.runner.queue import tickets

ROUND_SECONDS = 0.5  # the pause between two rounds of the loop
QUICK_SECONDS = 0.1  # the pause while a job has had no answer
HUNG_SECONDS = 180  # the time allowed for the broker's start, and for one round


class BrokerHeartbeat:
    """Touches the broker's lock file regularly, to show that the broker works.

    The heartbeat stops if the process is frozen, or if a round of the main loop hangs.
    """

    def __init__(self, lock: int) -> None:
        self.round_began = time.monotonic()
        threading.Thread(target=self._beat, args=(lock,), daemon=True).start()

    def _beat(self, lock: int) -> None:
        while True:
            if time.monotonic() - self.round_began < HUNG_SECONDS:
                os.utime(lock)
            time.sleep(ROUND_SECONDS)


def main(folder: Path, cluster: str) -> None:
    """Runs the broker for the queue in `folder`. Returns at once if another broker is running."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # a runner's signal mask may have been inherited
    lock = gpu_broker.become_broker(folder)
    if lock is None:
        return

    heartbeat = BrokerHeartbeat(lock)
    import ray

    from clusterctl.runner.gpus.broker import Broker
    from clusterctl.runner.gpus.pool import Pool

    last_report = file_io.read_json(folder / gpu_broker.REPORT)
    published: object = last_report
    broker = Broker(Pool(cluster), last_report.get("verdicts", {}), time.monotonic())
    while True:
        heartbeat.round_began = time.monotonic()
        live = [ticket for _, ticket in tickets.live(folder)]
        try:
            broker.step(live, time.monotonic())
        except ray.exceptions.RayError as error:  # a busy head
            print(error, flush=True)

        with contextlib.suppress(OSError):  # on a full disk, the jobs keep waiting
            report = broker.report()
            if report != published:
                file_io.write_json(folder / gpu_broker.REPORT, report)
                published = report

        unanswered = any("key" in ticket and ticket["key"] not in broker.verdicts for ticket in live)
        time.sleep(QUICK_SECONDS if unanswered else ROUND_SECONDS)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
