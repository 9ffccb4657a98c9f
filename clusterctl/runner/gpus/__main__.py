"""`python -m clusterctl.runner.gpus QUEUE CLUSTER`. A runner starts it, with its lock as stdin."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

from clusterctl.node import files, procs
from clusterctl.runner import tickets

ROUND_SECONDS, QUICK_SECONDS = 0.5, 0.1  # the second while a job has had no answer
IDLE_SECONDS = 3  # with no ticket, before it ends
ENDING_SECONDS = 150  # the same while a card is in use: an ended job's processes may still be on it


def main(folder: Path, cluster: str) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # it has the runner's
    with contextlib.suppress(OSError):
        os.write(0, str(procs.identity(os.getpid())).encode())
    import ray

    from clusterctl.runner.gpus.broker import Broker
    from clusterctl.runner.gpus.pool import Pool

    os.chdir(folder)  # Ray deletes the job's folder when the job ends
    pool, needed = Pool(cluster), time.monotonic()
    said = files.read_json(folder / tickets.VERDICTS)
    broker = Broker(pool, said.get("verdicts", {}), time.monotonic())
    while time.monotonic() - needed < (IDLE_SECONDS if broker.idle else ENDING_SECONDS):
        os.utime(0)
        live = [ticket for _, ticket in tickets.live(folder)]
        try:
            broker.step(live, time.monotonic())
        except ray.exceptions.RayError as error:  # a busy head. The leases would end with this process
            print(error, flush=True)
        if keys := {ticket["key"] for ticket in live if "key" in ticket}:
            needed = time.monotonic()
        news = {"verdicts": dict(broker.verdicts), "total": [node.total for node in pool.nodes]}
        with contextlib.suppress(OSError):  # a full disk: the jobs wait
            if news != said:
                files.write_json(folder / tickets.VERDICTS, news)
                said = news
        time.sleep(QUICK_SECONDS if keys - broker.verdicts.keys() else ROUND_SECONDS)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
