"""Lets node/jobs/stacks.py ask this process for its Python stacks. It runs in any Python that a job starts.

The process holds a FIFO for requests and a file for answers. Both are unlinked, and reached through /proc. A
thread answers while it holds the GIL, because reading the frames of running threads without the GIL can crash
a process. If native code keeps the GIL, the frames do not change, so a handler for SIGURG (which is ignored
by default) can dump them safely.
"""

import _signal
import _thread
import faulthandler
import os
import sys


def _listen(forked: bool = False) -> None:
    """Opens the FIFO and the answer file, and starts the thread that answers requests for stacks.

    A forked child gets no thread, since some calls, such as `unshare`, need a single-threaded process.
    """
    try:
        stem = f"/tmp/clusterctl-{os.environ['CLUSTERCTL_PROCESS_OF']}-{os.getpid()}-{os.urandom(4).hex()}"
        os.mkfifo(f"{stem}.requests", 0o600)
        requests = _open_unlinked(f"{stem}.requests", 0)
        answers = _open_unlinked(f"{stem}.answers", os.O_CREAT | os.O_EXCL | os.O_APPEND)
        faulthandler.register(_signal.SIGURG, answers, all_threads=not forked)
        if forked:
            return
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())  # none for the new thread
        try:
            _thread.start_new_thread(_answer, (requests, answers))
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    except Exception:  # the job must run, with or without stacks
        pass


def _open_unlinked(path: str, flags: int) -> int:
    """Opens a file and removes its name, so that nothing is left behind when the process ends."""
    descriptor = os.open(path, os.O_RDWR | flags, 0o600)
    os.unlink(path)  # noqa: PTH108  (pathlib is slow to import)
    return descriptor


def _answer(requests: int, answers: int) -> None:
    """Writes the stacks of all threads, and this process's rank, for each request that arrives."""
    try:
        while os.read(requests, 4096):
            faulthandler.dump_traceback(answers)
            os.write(answers, f"RANK={os.environ.get('RANK', '')}\0".encode())
    except (OSError, ValueError):
        pass


def _import_shadowed_sitecustomize() -> None:
    """Imports the environment's own `sitecustomize`, which this module shadows, if there is one."""
    here = __file__.rpartition("/")[0]
    path = sys.path[:]
    this = sys.modules.pop(__name__)
    if "PYTHONPATH" in os.environ:  # Ray's workers get a relative path, and a child may run elsewhere
        entries = os.environ["PYTHONPATH"].split(":")
        entries = [here if entry == "clusterctl/runner/startup" else entry for entry in entries]
        os.environ["PYTHONPATH"] = ":".join(entries)

    sys.path[:] = [entry for entry in path if not entry.endswith("clusterctl/runner/startup")]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)
        sys.path.insert(path.index(here) if here in path else 0, here)


if __name__ == "sitecustomize":
    if hasattr(os, "register_at_fork") and "CLUSTERCTL_NO_STACKS" not in os.environ:
        _listen()
        os.register_at_fork(after_in_child=lambda: _listen(forked=True))
    sys.meta_path.insert(0, __import__("_clusterctl_loopback").TorchImport())
    if os.environ.get("CLUSTERCTL_LEASES") == "1":
        sys.meta_path.insert(0, __import__("_clusterctl_leases").RayImport())
    _import_shadowed_sitecustomize()
