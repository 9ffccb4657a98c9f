"""`[runtime] image` and `npus`: Podman for real, and stand-ins for Docker and for Ascend's devices."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.lab.lab import base_of
from tests.lab.vendors import nvidia as nvidia_smi

NASTY = "a 'b' \"c\" $(touch ~/pwned)\nd"
# With no registry at hand, the image is little but a marker. Its programs are mounted from the host.
IMAGE = """
mkdir -p image/{usr,etc,tmp}; echo inside > image/etc/marker; cp -a /bin /lib /lib64 /sbin image 2>/dev/null
tar -C image -c --owner=0 --group=0 . |
  podman import --change ENV=FROM_IMAGE=kept --change ENV=PATH=/usr/bin - localhost/tiny
"""
DOCKER = """#!/usr/bin/python3
import json, os, sys
print(json.dumps(sys.argv[1:]), file=open("/tmp/docker.log", "a"), flush=True)
if sys.argv[1] == "image" and os.path.exists("/tmp/pulled"):
    print("sha256:1")
if sys.argv[1] == "info" and os.path.exists("/tmp/info"):
    print(open("/tmp/info").read())
if sys.argv[1] == "pull":
    open("/tmp/pulled", "w")
if sys.argv[1] == "run":
    os.execvp("bash", ["bash", *sys.argv[sys.argv.index("-c"):]])
"""
OWN_DEV = """
set -e; mkdir -p /run/dev/{shm,mqueue,pts}; cp -a /dev/{null,zero,full,tty,random,urandom,fd,std*} /run/dev
mount --bind /dev/shm /run/dev/shm; mount -t mqueue none /run/dev/mqueue; mount --rbind /run/dev /dev
"""
NPUS = OWN_DEV + "touch /dev/{davinci{0,1,2,3},davinci_manager,devmm_svm,hisi_hdc}"


def test_ray_runs_in_rootless_podman_and_down_removes_only_our_container(make_lab):
    if not shutil.which("podman"):
        pytest.skip("needs podman; run `make system-packages`")
    lab = make_lab(1)
    node = lab["n1"]
    node.sh(OWN_DEV + "mount -t tmpfs -o mode=755 none /sys/fs/cgroup", user="root")
    node.sh(IMAGE)
    mounts = [f"{path}:ro" for path in {"/usr", sys.prefix, str(base_of(Path(sys.prefix)))}]
    node.sh("podman run -d --name other --network=host --pid=host -v /usr:/usr:ro tiny sleep 600")
    lab.inventory(runtime={"image": "localhost/tiny", "mounts": mounts}, env={"TEXT": NASTY})
    lab.run("up")
    assert "Starting" not in lab.run("up").output
    lab.write("job.toml", {"engine": "command", "command": 'cat /etc/marker; echo "$FROM_IMAGE $HOME $TEXT"'})
    log = lab.run_dir(lab.json("submit", "job.toml")["id"]) / "log.txt"
    assert log.read_text() == f"inside\nkept /home/ada {NASTY}\n"
    assert log.stat().st_uid == node.home.stat().st_uid
    assert not any("pwned" in line for line in node.processes().values())
    assert lab.run("exec", "--runtime", "--", "cat", "/etc/marker").stdout == "n1 | inside\n"
    assert len(node.sh("podman ps -q").stdout.split()) == 2
    lab.run("down")
    assert node.sh("podman ps -a --format '{{.Names}} {{.State}}'").stdout.lower().startswith("other up")
    assert len(node.sh("podman ps -aq").stdout.split()) == 1
    assert not any("ray" in line for line in node.processes().values())
    assert lab.packets_to_outside() == 0


def docker_calls(node, verb):
    calls = map(json.loads, (node.disk / "tmp/docker.log").read_text().splitlines())
    return [call for call in calls if call[0] == verb]


def test_docker_is_asked_for_the_devices_and_given_no_secret(make_lab):
    lab = make_lab(2)
    for node in lab.hosts.values():
        node.install("docker", DOCKER)
    nvidia_smi(lab["n1"], 1)
    lab["n1"].sh(
        OWN_DEV + "for n in 0 ctl -uvm; do cp -a /dev/null /dev/nvidia$n; done; mkdir /dev/nvidia-caps",
        user="root",
    )
    lab["n2"].install("npu-smi", "#!/bin/sh\n")
    lab["n2"].sh(NPUS, user="root")
    runtime = {"image": "org/image:1", "mounts": ["/mnt/hub:/hub:ro", "/opt"], "options": ["--cpus=4"]}
    lab.inventory(runtime=runtime, env={"KEY": "s3cret"}, nodes={"n2": {"npus": [1, 3]}})
    assert [lab.json("play", "runtime", *check)["changed"] for check in (["--check"], [], [])] == [2, 2, 0]
    assert lab.run("exec", "--runtime", "--", "echo $KEY").stdout == "n1,n2 | s3cret\n"

    def expected(devices, driver):
        return [
            *[
                "run",
                "--rm",
                "--interactive",
                "--pull=never",
                "--log-driver=none",
                "--security-opt=label=disable",
            ],
            *["--network=host", "--ipc=host", "--pid=host", "--uts=host", "--user=41000:41000"],
            *["--group-add=41000", "--ulimit=memlock=-1", *devices, "--volume=/home/ada:/home/ada"],
            *["--volume=/tmp/clusterctl-41000:/tmp/clusterctl-41000", *driver, "--volume=/mnt/hub:/hub:ro"],
            *["--volume=/opt:/opt", "--env=CLUSTERCTL_SETUP", "--entrypoint=bash", "--cpus=4"],
            *["--workdir=/home/ada", "org/image:1"],
        ]

    ascend = [
        f"--device=/dev/{name}"
        for name in ["davinci1", "davinci3", "davinci_manager", "devmm_svm", "hisi_hdc"]
    ]
    tool = ["--volume=/usr/local/bin/npu-smi:/usr/local/bin/npu-smi:ro"]
    nvidia = ["--gpus=all", *(f"--device=/dev/nvidia{name}" for name in ("-uvm", "0", "ctl"))]
    for name, wanted in {"n1": expected(nvidia, []), "n2": expected(ascend, tool)}.items():
        [call] = docker_calls(lab[name], "run")
        assert [word for word in call[: call.index("-c")] if "infiniband" not in word] == wanted
        assert "s3cret" not in str(call)
    lab.inventory(["n2"], runtime=runtime, nodes={"n2": {"npus": 5}})
    assert "npus is 5, but /dev/davinci* has [0, 1, 2, 3]" in lab.run("up", code=1).output
    lab.inventory(["n1"], runtime=runtime | {"mounts": ["/absent"]})
    assert "mounts names /absent" in lab.run("up", code=1).output
    lab.inventory(["n1"], runtime=runtime | {"tool": "docker"})
    lab["n1"].sh("echo '28.3.1 [name=seccomp name=rootless]' >/tmp/info")
    assert "Docker 28.3.1 is rootless" in lab.run("up", code=1).output
    lab["n1"].sh("sed -i s/28.3.1/29.5.0/ /tmp/info")
    assert lab.run("exec", "--runtime", "--", "echo $USER $LOGNAME").stdout == "n1 | ada ada\n"


def test_a_node_with_npus_gets_the_resource_cann_and_hccl(make_lab):
    lab = make_lab(1)
    lab["n1"].write("Ascend/ascend-toolkit/set_env.sh", "export ASCEND_HOME_PATH=/cann\n")
    lab.inventory(nodes={"n1": {"npus": [2, 3]}})
    lab.run("up")
    code = "import ray; ray.init(logging_level=50); print(ray.cluster_resources()['NPU'])"
    lab.write("job.toml", {"engine": "command", "command": f'env; python -c "{code}"'})
    lines = (lab.run_dir(lab.json("submit", "job.toml")["id"]) / "log.txt").read_text().splitlines()
    wanted = {"ASCEND_HOME_PATH=/cann", f"HCCL_IF_IP={lab['n1'].ip}", "HCCL_SOCKET_IFNAME==ib0", "2.0"}
    assert wanted | {"ASCEND_RT_VISIBLE_DEVICES=2,3"} <= set(lines)
