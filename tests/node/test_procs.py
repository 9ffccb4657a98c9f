import os
import signal
import subprocess

from clusterctl.node.host import procs


def test_each_process_is_signalled_before_its_children(monkeypatch):
    nested = 'f() { echo $BASHPID; [ "$1" = 0 ] && exec sleep 60; f $(($1 - 1)) & wait; }'
    with subprocess.Popen(["bash", "-c", f"{nested}; f 40"], stdout=subprocess.PIPE) as shell:
        chain = [int(shell.stdout.readline()) for _ in range(41)]
        order = []
        try:
            with monkeypatch.context() as patch:
                patch.setattr(os, "kill", lambda pid, number: order.append(pid))
                procs.send(reversed(chain), signal.SIGTERM)
        finally:
            os.kill(chain[-1], signal.SIGKILL)
    assert order == chain
