"""`python -m clusterctl.runner.gpus QUEUE CLUSTER`. node/gpus/gpu_broker.py starts it."""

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

ROUND_SECONDS, QUICK_SECONDS = 0.5, 0.1  # the second while a job has had no answer
HUNG_SECONDS = 180  # for the start, and for one round


class Pulse:
    """Touches the broker's lock, unless the process is frozen or its round hangs."""

    def __init__(self, lock: int) -> None:
        self.round_began = time.monotonic()
        threading.Thread(target=self._beat, args=(lock,), daemon=True).start()

    def _beat(self, lock: int) -> None:
        while True:
            if time.monotonic() - self.round_began < HUNG_SECONDS:
                os.utime(lock)
            time.sleep(ROUND_SECONDS)


def main(folder: Path, cluster: str) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # it may have a runner's
    lock = gpu_broker.take_post(folder)
    if lock is None:
        return
    pulse = Pulse(lock)
    import ray

    from clusterctl.runner.gpus.broker import Broker
    from clusterctl.runner.gpus.pool import Pool

    said: object = (earlier := file_io.read_json(folder / gpu_broker.REPORT))
    broker = Broker(Pool(cluster), earlier.get("verdicts", {}), time.monotonic())
    while True:
        pulse.round_began = time.monotonic()
        live = [ticket for _, ticket in tickets.live(folder)]
        try:
            broker.step(live, time.monotonic())
        except ray.exceptions.RayError as error:  # a busy head
            print(error, flush=True)
        with contextlib.suppress(OSError):  # a full disk: the jobs wait
            news = broker.report()
            if news != said:
                file_io.write_json(folder / gpu_broker.REPORT, news)
                said = news
        unanswered = any("key" in one and one["key"] not in broker.verdicts for one in live)
        time.sleep(QUICK_SECONDS if unanswered else ROUND_SECONDS)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
