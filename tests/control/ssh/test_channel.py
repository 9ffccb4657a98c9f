import threading

import pytest

from clusterctl.control.ssh.channel import ProcessChannel


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    "wait", [lambda channel: channel.sendall(bytes(1 << 20)), lambda channel: channel.recv(1)]
)
def test_closing_wakes_a_thread_that_waits_on_the_channel(wait):
    """A shared SSH login holds the pipes, so they stay open when our own ssh ends."""
    channel = ProcessChannel(["sh", "-c"])
    channel.exec_command("exec 3<&0; sleep 40 <&3 & wait")
    threading.Timer(0.3, channel.close).start()
    with pytest.raises(BrokenPipeError):
        wait(channel)
