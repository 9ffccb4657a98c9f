"""A run folder on the head and workers with disks of their own, all as folders of one test."""

import pickle

from clusterctl.node.files import endpoints, file_io
from clusterctl.node.runs import working_copy
from clusterctl.runner.copies.mirror import Mirror
from clusterctl.runner.copies.recall import Away, Recall


class Killed(BaseException):
    pass


class Disks:
    """The head's process is killed once it has made `calls_left` calls to workers."""

    def __init__(self, root):
        self.root, self.folder = root, root / "head/run"
        self.away, self.calls_left = set(), float("inf")
        file_io.write(self.folder / ".lock", parents=True)
        state = {"status": "RUNNING", "name": "", "message": "", "submission": "run", "started": 0}
        file_io.write_json(self.folder / "state.json", state)

    def on(self, node):
        return self.root / node / "run"

    def mirror(self):
        return Mirror(self.folder, self.reach)

    def recall(self):
        return Recall(self.folder, self.reach)

    def reach(self, name, size=0):
        if name in self.away:
            raise Away(f"{name} is offline")

        def bind(function):
            def call(path, *args):
                path = str(self.on(name)) if function is working_copy.find_location else path
                result = endpoints.collected(function, path, *pickle.loads(pickle.dumps(args)))
                self.calls_left -= 1
                if self.calls_left < 0:
                    raise Killed
                return result

            return call

        return bind


def write(folder, contents):
    for name, text in contents.items():
        file_io.write(folder / name, text.encode(), parents=True)


def read(folder):
    """Returns the job's files."""
    names = [name for name in file_io.tree(folder) if not name.startswith((".", "state.json"))]
    return {name: (folder / name).read_text() for name in names}
