"""`[runtime] preset` on bare nodes. Most tests stand in for Ray with a tiny wheel."""

import json
import platform
import shutil
import subprocess

import pytest

from tests.control.runtimes.kit import OFFLINE, cut_off, index, prepared, serve, settles, source, wheel
from tests.lab.machine import until

INDEX = """
import base64, http.server, os
class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        login = "Basic " + base64.b64encode(b"ada:s3cret").decode()
        if "private" in self.path and self.headers["Authorization"] != login:
            return self.send_error(401)
        print(self.client_address[0], self.path, flush=True)
        super().do_GET()
    do_HEAD = lambda self: self.send_error(405)
os.chdir("/mnt/shared")
http.server.ThreadingHTTPServer(("", 8000), Handler).serve_forever()
"""


@pytest.fixture(scope="module")
def shared_lab(make_module_lab):
    return make_module_lab(2, runtime=None)


@pytest.fixture
def bare(shared_lab):
    lab = shared_lab
    for folder in [
        lab.shared / "wheels",
        lab.home / ".cache",
        *(n.home / ".clusterctl" for n in lab.hosts.values()),
    ]:
        shutil.rmtree(folder, ignore_errors=True)
    lab.wheels = lab.shared / "wheels"
    wheel(lab.wheels, "ray", "2.61.0")
    lab.want = lambda *packages, **more: lab.inventory(
        runtime={"preset": "ray", "packages": list(packages)}, **more
    )
    return lab


def outputs(lab, code):
    replies = lab.json("exec", "--runtime", "--", "python", "-c", code)["nodes"]
    return [reply["output"].strip() for reply in replies]


def test_bare_nodes_with_one_home_run_a_job_on_real_ray(make_lab):
    lab = make_lab(2, runtime=None, shared_home=True)
    prepared(lab, "ray")
    next(lab.shared.glob("wheels/pip-*")).unlink()
    lab.inventory(runtime={"preset": "ray"})
    lab.run("up", env=OFFLINE)
    assert lab["n1"].sh("ls ~/.clusterctl/lab/envs/ray-*/lib/*/site-packages/ray/__pycache__").stdout
    assert "Resolving" not in lab.run("up").output  # with no wheels to be had
    lab.write("job.toml", {"engine": "command", "command": "python -m pip --version"})
    assert "/envs/ray-" in (lab.run_dir(lab.json("submit", "job.toml")["id"]) / "log.txt").read_text()
    lab.run("down")
    assert lab.packets_to_outside() == 0


def test_an_old_copy_on_pips_extra_index_does_not_hide_the_main_one(bare):
    index(bare.wheels / "main", ray="2.61.0", tool="2.0")
    index(bare.wheels / "extra", tool="1.0", own="1.0")
    bare.want("tool", "own")
    indexes = {"PIP_INDEX_URL": "main", "PIP_EXTRA_INDEX_URL": "extra"}
    bare.run("play", "runtime", env={name: f"file:///mnt/shared/wheels/{at}" for name, at in indexes.items()})
    assert outputs(bare, "import own, tool; print(tool.VERSION, own.VERSION)") == ["2.0 1.0"] * 2


def test_a_source_package_is_built_once_and_a_change_of_packages_is_noticed(bare):
    wheel(bare.wheels, "tool")
    source(bare.wheels, "deep", build_needs=["tool"], imports=["tool"])
    source(bare.wheels, "flash", imports=["ray"])  # as flash-attn imports torch without asking for it
    bare.want("deep")
    settles(bare, "runtime", env=OFFLINE)
    bare.want("deep", "flash")
    assert bare.json("play", "runtime", env=OFFLINE)["changed"] == 2
    assert outputs(bare, "import deep, flash; print(deep.VERSION)") == ["1.0", "1.0"]
    assert [(bare.shared / f"{name}-builds").read_text() for name in ("deep", "flash")] == ["n1\n"] * 2


def test_a_later_node_gets_the_same_versions_from_another_laptop(bare):
    old = wheel(bare.wheels, "extra", "1.0")
    bare.want("extra", names=["n1"])
    bare.run("play", "runtime", env=OFFLINE)
    old.unlink()
    wheel(bare.wheels, "extra", "2.0")
    shutil.rmtree(bare.home / ".cache", ignore_errors=True)
    bare.want("extra")
    assert bare.json("play", "runtime", env=OFFLINE)["changed"] == 1
    assert outputs(bare, "import extra; print(extra.VERSION)") == ["1.0", "1.0"]


def test_an_install_cut_short_is_not_taken_for_a_whole_one(bare):
    pause = "import os; os.system('cd /mnt/shared; test -e hold && touch held && sleep 99')"
    wheel(bare.wheels, "slow", files={"slow.pth": pause})  # holds uv after unpacking, as it byte-compiles
    (bare.shared / "hold").touch()
    bare.want("slow", names=["n1"])
    first = bare.start("play", "runtime", env=OFFLINE)
    until((bare.shared / "held").exists)
    bare["n1"].power_off()
    (bare.shared / "hold").unlink()
    bare.laptop.sh("pkill -u ada -x ssh")  # spares the wait for SSH's keepalives
    assert first.communicate(timeout=60) and first.returncode == 1
    bare["n1"].power_on()
    assert list(bare["n1"].home.glob(".clusterctl/lab/envs/ray-*/bin/python"))
    assert "not built yet" in bare.run("exec", "--runtime", "--", "true", code=1).output
    assert bare.json("play", "runtime", env=OFFLINE)["changed"] == 1
    assert outputs(bare, "import slow; print(slow.VERSION)") == ["1.0"]


def test_nodes_download_what_they_can_and_never_see_an_index_password(bare):
    wheel(bare.shared / "public/ray", "ray", "2.61.0")
    wheel(bare.shared / "private/ours", "ours")
    serve(bare.laptop, INDEX, 8000)
    cut_off(bare["n2"], 8000)
    bare.want("ours")
    address = f"{bare.laptop.ssh_ip}:8000"
    indexes = {
        "PIP_INDEX_URL": f"http://{address}/public",
        "UV_INDEX": f"http://ada:s3cret@{address}/private",
    }
    assert "s3cret" not in bare.run("play", "runtime", env=indexes).output
    assert outputs(bare, "import ours, ray; print(ray.VERSION)") == ["2.61.0"] * 2
    requests = (bare.home / "server8000.log").read_text().splitlines()
    assert [line for line in requests if line.startswith(f"{bare['n1'].ssh_ip} /")] == [
        f"{bare['n1'].ssh_ip} /public/ray/ray-2.61.0-py3-none-any.whl"
    ]
    assert bare["n1"].sh("grep -r s3cret .clusterctl", check=False).returncode == 1


def test_nodes_with_no_python_in_common_are_sent_one(make_lab):
    """uv's list of Pythons is replaced by one that offers an archive of the system's."""
    lab = make_lab(2, runtime=None)
    version = subprocess.check_output(["/usr/bin/python3", "-V"], text=True).split()[1]
    major, minor, patch = map(int, version.split("."))
    name, arch = f"python{major}.{minor}", platform.machine()
    kept = "--exclude=test --exclude=__pycache__ --exclude='config-*' --exclude=EXTERNALLY-MANAGED"
    lab.laptop.sh(
        f"tar -C /usr -ch {kept} --transform 's,^,python/,' bin/{name} lib/{name} | gzip -1 >python.tar.gz"
    )
    offer = {"name": "cpython", "arch": {"family": arch}, "os": "linux", "libc": "gnu"}
    offer |= {"major": major, "minor": minor, "patch": patch, "url": "file:///home/ada/python.tar.gz"}
    lab.write("pythons.json", json.dumps({f"cpython-{version}-linux-{arch}-gnu": offer}))
    lab["n2"].sh(
        f"cp /usr/bin/{name} /usr/local/bin/python3 && mount --bind /dev/null /usr/bin/{name}", user="root"
    )
    wheel(lab.shared / "wheels", "ray", "2.61.0")
    lab.inventory(runtime={"preset": "ray"})
    lab.run("play", "runtime", env=OFFLINE | {"UV_PYTHON_DOWNLOADS_JSON_URL": "/home/ada/pythons.json"})
    sent = f"/home/ada/.clusterctl/lab/envs/pythons/cpython-{version}-linux-{arch}-gnu"
    assert outputs(lab, "import ray, sys; print(sys.base_prefix)") == [sent] * 2


@pytest.mark.parametrize(
    ("package", "words"),
    [
        ("ray<2", "cannot be installed together"),
        ("--index-url x", "write a requirement"),
        ("./a.whl", "there is no"),
    ],
)
def test_bad_packages_are_refused_before_a_node_changes(bare, package, words):
    bare.want(package)
    output = bare.run("up", code=2, env=OFFLINE).output
    assert words in output and "inventory.toml" in output
    assert not list(bare["n1"].home.glob(".clusterctl/*/envs"))


@pytest.mark.slow
def test_the_oldest_ray_runs_a_job_and_stays_silent(make_lab):
    lab = make_lab(2, runtime=None, shared_home=True)
    prepared(lab, "ray-oldest")
    lab.inventory(runtime={"preset": "ray", "packages": ["ray==2.55.*"]})
    lab.run("up", env=OFFLINE)
    lab.write(
        "job.toml", {"engine": "command", "command": "ray --version", "needs": {"workers": 2, "cpus": 2}}
    )
    assert "2.55." in (lab.run_dir(lab.json("submit", "job.toml")["id"]) / "log.txt").read_text()
    assert lab.packets_to_outside() == 0
    lab.run("down")
    assert not any("ray" in line for node in lab.hosts.values() for line in node.processes().values())


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_three_bare_hosts_train_by_ppo_with_no_step_by_hand(make_lab):
    lab = make_lab(3, runtime=None, shared_home=True)  # so torch is byte-compiled once
    prepared(lab, "builtin")
    (lab.home / "inventory.toml").unlink()
    laptop = OFFLINE | {"HF_HUB_CACHE": "/mnt/hub", "HF_HUB_OFFLINE": "1"}
    lab.run("init", "n[1-3]")
    print(lab.run("up", env=laptop, timeout=1200).output, flush=True)
    short = ["--set", "train.steps=2", "--set", "rollout.prompts=6"]
    run = lab.json("submit", "ppo.toml", *short, env=laptop)
    lab.run("fetch", run["id"], "result")
    lab.run("down")
    assert len((lab.home / "result/metrics.jsonl").read_text().splitlines()) >= 2
    assert (lab.home / "result/model/model.safetensors").exists()
