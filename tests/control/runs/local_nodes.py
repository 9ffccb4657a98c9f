"""Nodes for model-based tests: each is a home folder, for which the real agent answers in this process."""

import io
import json
import os
import threading

from clusterctl.control.ssh.diagnose import Unreachable
from clusterctl.control.ssh.fleet import Fleet
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node.agent import server

BOOT = "TEST_BOOT"  # a variable that names the boot of the node that is answering
_TURN = threading.Lock()  # a call has the process's variables to itself


class CtrlC(BaseException):
    pass


class LocalNode(Host):
    def __init__(self, name, home):
        super().__init__(name, None)
        self.home = home
        self.is_on = True
        self.boots = 0
        self.runs = home / ".clusterctl/lab/runs"
        self.calls_left = None  # until Ctrl-C is pressed
        home.mkdir()

    def open(self):
        if not self.is_on:
            raise Unreachable("it cannot be reached")

    def stream(self, function, data=None, wait=None, **args):
        self.open()
        if self.calls_left is not None:
            self.calls_left -= 1
            if self.calls_left < 0:
                raise CtrlC
        call = json.loads(json.dumps({"function": function, "args": args, "has_data": data is not None}))
        replies = io.BytesIO()
        with _TURN:
            os.environ.update({"HOME": str(self.home), BOOT: str(self.boots)})
            answer = json.loads(json.dumps(server._answer(call, data, replies)))
        replies.seek(0)
        while line := replies.readline():
            yield replies.read(json.loads(line)["size"])
        if "error" in answer:
            assert "a fault in clusterctl itself" not in answer["error"], answer["error"]
            raise Error(answer["error"])
        return answer["result"]


class LocalFleet(Fleet):
    def __init__(self, nodes):
        super().__init__()
        self._hosts = {node.name: node for node in nodes}

    def open(self, logins):
        hosts = {name: self._hosts[name] for name in logins}
        off = {name: Unreachable("it cannot be reached") for name, host in hosts.items() if not host.is_on}
        return {name: host for name, host in hosts.items() if name not in off}, off
