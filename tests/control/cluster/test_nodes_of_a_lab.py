"""Nodes with an old Python, a strict jump host, tight limits, or a Ray that dies as it starts."""

import json
import re

import pytest

from clusterctl.common.runfolder.protocol import BOOT
from tests.control.cluster.test_logins import WORDS, at_terminal, works
from tests.control.cluster.test_up_and_down import pid_of
from tests.lab import REPO
from tests.lab.machine import run, until

SCRATCH = "/home/ada/scratch/people/somebody/slurm_jobdir/1234567/tmp.node0016/and/longer/still"


def program(name):
    if not (folder := REPO / ".build/programs" / name).exists():
        pytest.skip(f"run `make {folder.relative_to(REPO)}`")
    return folder


def hide_pythons(node):
    node.sh("mount --bind /dev/null $(readlink -f /usr/bin/python3)", user="root")


def output_of(lab, command):
    lab.write("job.toml", {"engine": "command", "command": command})
    lab.run("submit", "job.toml")
    return lab.run("logs", "last").stdout


@pytest.mark.slow
def test_a_host_whose_python3_is_3_6_with_3_9_beside_it(make_lab):
    old, newer = program("python-3.6"), program("python-3.9")
    lab = make_lab(1, programs=[old, newer])
    node = lab["n1"]
    hide_pythons(node)
    node.sh(f"ln -s {old}/bin/python3 /usr/local/bin", user="root")
    (lab.home / "inventory.toml").unlink()
    error = lab.run("init", "n1", code=1).stderr
    assert "name it as [ssh] python [Python 3.6." in error

    node.sh(f"ln -s {newer}/bin/python3.9 /usr/local/bin", user="root")
    lab.run("init", "n1")
    text = (lab.home / "inventory.toml").read_text()
    text = text.replace('preset = "builtin"', f'python = "{lab.runtime}/bin/python"')
    lab.write("inventory.toml", text + 'object_store_memory = "200MiB"\n')
    lab.run("up")
    assert "python3.9 " in node.processes()[pid_of(node, ".supervisor")]
    assert "done" in output_of(lab, "echo done")

    # As on a cluster that was started by hand, where the first python3 is the system's, or there is none.
    node.write("clusterctl/node/jobs/boot.py", (REPO / "clusterctl/node/jobs/boot.py").read_text())
    node.sh("mkdir bare; ln -s /usr/bin/readlink bare")
    for name, path in {"old": "/usr/local/bin", "none": "/home/ada/bare"}.items():
        code = f"import ray; open('{name}.txt', 'w').write(ray.__version__)"
        request = {"entrypoint": f'cd /home/ada; PATH={path}; {BOOT} -c "{code}"'}
        header = '-H "Authorization: Bearer $(cat .clusterctl/lab/token)"'
        node.sh(f"curl -sf {header} -d @- 127.0.0.1:8265/api/jobs/", input=json.dumps(request))
        until((node.home / f"{name}.txt").exists, 120, name)
    assert lab.json("down", "--force")["stopped"] == ["n1"]
    assert node.leftovers() == {}


@pytest.mark.parametrize("shell", ["bash", "tcsh", "fish"])
def test_the_newest_python_that_runs_is_found_or_the_inventory_names_one(make_lab, shell):
    lab = make_lab(1)
    node = lab["n1"]
    node.set_login(f"/usr/bin/{shell}")
    node.sh("cp /usr/bin/python3 'my python'")
    hide_pythons(node)
    for minor in (8, 12):
        node.install(f"python3.{minor}", f'#!/bin/sh\necho {minor} > used; exec "./my python" "$@"\n')
    node.install("python3.13", "#!/bin/sh\nexit 127\n")  # as a shim of pyenv's
    assert works(lab)
    assert (node.home / "used").read_text() == "12\n"

    lab.inventory(ssh={"python": "/opt/none"})
    assert "n1: /opt/none is not a Python 3.8 or later there" in lab.run("down", code=1).stderr
    lab.inventory(ssh={"python": "/opt/none"}, nodes={"n1": {"ssh_python": "~/my python"}})
    assert works(lab)


@pytest.mark.slow
def test_a_jump_host_that_wants_a_password_and_bans_failures_lets_8_nodes_through(make_lab):
    openssh = program("openssh-10")
    lab = make_lab(9, programs=[openssh])
    jump, *nodes = lab.hosts.values()
    jump.set_login(password_hash=run(["openssl", "passwd", "-6", "-stdin"], input=WORDS).stdout.strip())
    jump.sh("mount -t tmpfs -o mode=755 none /var && mkdir /var/empty", user="root")
    jump.sshd_program = f"{openssh}/bin/sshd"
    jump.sshd("PasswordAuthentication yes", "AuthorizedKeysFile none", "LogLevel VERBOSE")
    log = jump.disk / "etc/sshd.log"
    lab.laptop.sh(f"ln -s {openssh}/bin/ssh /usr/local/bin; mount -t tmpfs none /etc/ssh", user="root")
    hosts = {node.name: {"host": node.ssh_ip} for node in nodes}
    lab.inventory(list(hosts), ssh={"jump": "n1"}, nodes=hosts)

    error = lab.run("down", code=1).stderr
    assert f"{', '.join(hosts)}: at its jump host, it refused the login" in error
    status, said = at_terminal(lab, "exec", "--", "hostname", answers=[("n1's password", WORDS)])
    assert status == 0, said
    assert all(f"from {jump.ssh_ip}" in (node.disk / "etc/sshd.log").read_text() for node in nodes)
    assert works(lab)
    assert log.read_text().count("Accepted password") == 1
    assert "drop connection" not in log.read_text()

    # The same server does ban a machine that tries once for each node.
    lab.laptop.sh("for n in $(seq 8); do ssh -o BatchMode=yes n1 true; done", check=False)
    assert "drop connection" in log.read_text()


@pytest.mark.slow
def test_a_jump_host_whose_login_is_not_shared_or_is_given_up_is_not_tried_for_each_node(make_lab):
    lab = make_lab(4)
    jump, *nodes = lab.hosts.values()
    jump.set_login(password_hash=run(["openssl", "passwd", "-6", "-stdin"], input=WORDS).stdout.strip())
    jump.sshd("PasswordAuthentication yes", "AuthorizedKeysFile none")
    lab.laptop.write(".ssh/config", "Host n1\n ControlPath none\n NumberOfPasswordPrompts 1\n")
    hosts = {node.name: {"host": node.ssh_ip} for node in nodes}
    lab.inventory(list(hosts), ssh={"jump": "n1"}, nodes=hosts)
    status, said = at_terminal(lab, "down", answers=[("n1's password", "wrong")])
    assert status == 1 and "n2, n3, n4: the login failed" in said
    status, said = at_terminal(lab, "down", answers=[("n1's password", WORDS)] * 3)
    assert status == 0, said
    assert (jump.disk / "etc/sshd.log").read_text().count("closed by authenticating user") == 3 + 2


def test_no_option_is_used_that_openssh_7_4_lacks(make_lab):
    lab = make_lab(1)
    lab.laptop.write(".ssh/config", "StrictHostKeyChecking no\n")
    script = """#!/bin/sh
[ "$1" = -V ] && { echo OpenSSH_7.4p1 >&2; exit; }
{ echo "$@"; cat "$2"; } | grep -i -e RemoteCommand -e accept-new >&2 && exit 255
exec /usr/bin/ssh "$@"
"""
    lab.laptop.install("ssh", script)
    assert works(lab)


@pytest.mark.slow
def test_a_login_with_a_long_tmpdir_few_processes_and_a_slurm_allocation(make_lab):
    lab = make_lab(1)
    node = lab["n1"]
    node.sh(f"mkdir -p {SCRATCH}")
    slurm = "SLURMD_NODENAME=n1 SLURM_CPUS_ON_NODE=1 SLURM_MEM_PER_NODE=2000"
    node.write(".bashrc", f"export TMPDIR={SCRATCH} {slurm}\nulimit -Su 100\n")
    lab.inventory(nodes={"n1": {"cpus": None, "object_store_memory": None}})
    [found] = lab.json("up")["nodes"]
    assert found["resources"]["CPU"] == 1
    raylet = node.processes()[pid_of(node, "raylet/raylet ")]
    sizes = re.search(r",memory,(\d+),object_store_memory,(\d+)", raylet).groups()
    assert list(map(int, sizes)) == [1400 << 20, 600 << 20]
    said = output_of(
        lab, 'bash -c "realpath $(mktemp); ulimit -Su; ulimit -Hu; echo $CUDA_DEVICE_ORDER"'
    ).split()
    assert said[0].startswith(SCRATCH) and said[1] == said[2] != "100" and said[3] == "PCI_BUS_ID"

    live = next((node.disk / "tmp").glob("clusterctl-*/*/state.json")).parent
    node.sh(f"touch -d '20 days ago' /tmp/clusterctl-*/*/token; kill -KILL {pid_of(node, '.supervisor')}")
    lab.run("up")
    until(lambda: (live / "token").stat().st_atime > (live / "lock").stat().st_mtime - 3600)


def test_doctor_names_a_low_hard_limit_on_processes(make_lab):
    lab = make_lab(1)
    lab["n1"].write(".bashrc", "ulimit -u 4000\n")
    assert "limit is 4000 processes and threads" in " ".join(lab.run("doctor", code=None).stdout.split())


# Each makes one of Ray's processes fail, by code that every Python of the runtime runs first.
DEATHS = {
    "its dashboard died: OSError: no room for it": """
if sys.orig_argv[1].endswith("dashboard/dashboard.py"):
    import multiprocessing.process
    def start(self): raise OSError("no room for it")
    multiprocessing.process.BaseProcess.start = start
""",
    "its dashboard_agent died: OSError: no loop for it": """
if "dashboard/agent.py" in sys.orig_argv[2]:
    import asyncio
    def run(self, future): raise OSError("no loop for it")
    asyncio.BaseEventLoop.run_until_complete = run
""",
    "its gcs_server exited with status 7: no room for it": """
import subprocess
real = subprocess.Popen.__init__
def init(self, command, *more, **options):
    if command[0].endswith("/gcs_server"):
        command = ["/usr/local/bin/gcs_server", *(word for word in command if "stderr_filepath" in word)]
    real(self, command, *more, **options)
subprocess.Popen.__init__ = init
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", DEATHS)
def test_a_process_that_dies_at_the_start_is_named_with_its_error_and_not_tried_again(make_lab, cause):
    lab = make_lab(1)
    node = lab["n1"]
    node.install("gcs_server", '#!/bin/sh\necho no room for it > "${1#*=}"; exit 7\n')
    node.write("broken/sitecustomize.py", "import sys" + DEATHS[cause])
    lab.inventory(env={"PYTHONPATH": "/home/ada/broken"})
    error = lab.run("up", code=1).stderr
    assert f"n1: Ray did not start: {cause}\n" in error
    assert re.search(r"The end of \S+/logs/(dashboard|gcs_server)\S+:\n", error)
    assert (node.home / ".clusterctl/lab/nodes/n1/supervisor.log").read_text().count(cause) == 1
    assert node.leftovers() == {}
