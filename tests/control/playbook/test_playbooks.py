"""`play` over SSH, as a user without root."""

import inspect
import sys

import pytest

from clusterctl.common.config.playbook import load_playbook
from clusterctl.control.playbook.play import shipped
from clusterctl.errors import BadInput
from tests.common.data import test_hubs
from tests.control.runtimes.kit import OFFLINE, cut_off, serve, settles, source, wheel
from tests.lab.machine import run

NASTY = "a b 'c' \"d\" $(touch ~/pwned) `touch ~/pwned` $HOME; *"
HUB = inspect.getsource(test_hubs).partition("SHARDS =")[2].partition("@pytest")[0]
HUB = f"""
import hashlib, json
from http.server import *
from urllib.parse import *
SHARDS = {HUB}
server = ThreadingHTTPServer(("", 8001), Handler)
server.requests = 0
server.serve_forever()
"""


@pytest.fixture(scope="module")
def shared_lab(make_module_lab):
    return make_module_lab(2)


@pytest.fixture
def lab(shared_lab):
    shared_lab.inventory(nodes={"n2": {"labels": {"rack": "b"}}})
    return shared_lab


def book(lab, *steps, **top):
    lab.write("book.toml", top | {"steps": list(steps)})
    return "book.toml"


def test_steps_settle_and_text_stays_text(lab):
    lab.write(f"src/{NASTY.replace('/', '')}", "file")
    lab["n1"].write("synced/old/stale", "x")
    steps = [
        {"copy": "src", "to": "~/copy {{value}}"},
        {"sync": "src", "to": "~/synced"},
        {"content": "{{value}} {{.Id}}", "to": "~/note", "mode": "600"},
        {"run": 'printf %s "$value" > made', "creates": "~/copy {{value}}/made", "cwd": "~/copy {{value}}"},
        {
            "run": 'printf %s "$V" > told',
            "unless": "test -e told",
            "env": {"V": NASTY},
            "labels": {"rack": "b"},
        },
        {"run": "false", "when": 'test "$NODE" = n3'},
    ]
    first = settles(lab, book(lab, *steps, vars={"value": ""}), "--set", f"value={NASTY}")
    assert first["nodes"]["n1"] == {"ok": 0, "changed": 4, "skipped": 1, "failed": 0}
    for node in lab.hosts.values():
        assert (node.home / f"copy {NASTY}/made").read_text() == NASTY
        assert (node.home / "note").read_text() == NASTY + " {{.Id}}"
        assert (node.home / "note").stat().st_mode & 0o777 == 0o600
        assert [path.name for path in (node.home / "synced").iterdir()] == [NASTY.replace("/", "")]
        assert not (node.home / "pwned").exists()
    assert (lab["n2"].home / "told").read_text() == NASTY and not (lab["n1"].home / "told").exists()


def test_a_node_that_fails_drops_out_and_the_others_go_on(lab):
    steps = [{"run": "echo the cause; exit 3", "nodes": ["n1"]}, {"run": "touch went-on"}]
    output = lab.run("play", book(lab, *steps), code=1).output
    assert "n1  failed: exit status 3" in output and "the cause" in output
    assert [row.split() for row in output.splitlines()[-2:]] == [["n1", *"0001"], ["n2", *"0100"]]
    assert [(node.home / "went-on").exists() for node in lab.hosts.values()] == [False, True]


def test_a_command_that_fills_a_shared_folder_runs_once(lab):
    step = {"run": "sleep 0.3; mkdir /mnt/shared/clone", "creates": "/mnt/shared/clone"}
    assert lab.json("play", book(lab, step))["failed"] == 0


def test_python_packages_go_into_an_environment_of_the_users(lab):
    wheels = lab.shared / "wheels"
    wheel(wheels, "base", "1.0")
    wheel(wheels, "base", "2.0")
    wheel(wheels, "mild", needs=["base"])
    wheel(wheels, "strict", needs=["base>=2"])
    source(wheels, "raw")
    lab["n1"].sh("python3 -m venv --without-pip env")
    lab.inventory(["n1"], runtime={"python": "~/env/bin/python"})
    versions = []
    for packages in (["base==1.0"], ["mild", "raw"], ["strict"]):
        assert lab.json("play", book(lab, {"pip": packages}), env=OFFLINE)["changed"] == 1
        versions.append(lab["n1"].sh("env/bin/python -c 'import base; print(base.VERSION)'").stdout.strip())
    assert versions == ["1.0", "1.0", "2.0"]
    assert lab.json("play", book(lab, {"pip": ["mild", "raw", "strict"]}))["changed"] == 0
    lab.inventory(["n1"], runtime={"python": None})
    assert "[runtime] packages" in lab.run("play", "book.toml", code=1).output


@pytest.fixture(scope="module")
def hub(shared_lab):
    """A hub on the laptop that n1 can reach and n2 cannot."""
    serve(shared_lab.laptop, HUB, 8001)
    cut_off(shared_lab["n2"], 8001)
    return dict.fromkeys(["HF_ENDPOINT", "MODELSCOPE_ENDPOINT"], f"http://{shared_lab.laptop.ssh_ip}:8001")


@pytest.mark.parametrize("model", ["lab/model", "modelscope:lab/model"])
def test_a_model_is_downloaded_where_it_can_be_and_sent_elsewhere(lab, hub, model):
    lab.inventory(env=hub | {"HF_HUB_CACHE": None, "HF_HUB_OFFLINE": None})
    output = lab.run("play", "model", "--set", f"model={model}", env=hub).output
    assert f"Sending {model} from here to n2\n" in output
    assert lab.json("play", "model", "--set", f"model={model}")["changed"] == 0
    find = {
        "lab/model": "import huggingface_hub as h; "
        "print(h.snapshot_download('lab/model', local_files_only=1))",
        "modelscope:lab/model": "import modelscope_hub as m; "
        "print(m.HubApi().download_repo('lab/model', 'model', local_files_only=True))",
    }[model]
    listing = lab["n2"].sh(f'ls "$({sys.prefix}/bin/python -c "{find}")"').stdout.split()
    assert set(listing) == set(test_hubs.NEEDED)


def test_a_gated_model_is_sent_to_a_node_that_reaches_the_hub_without_a_token(lab, hub):
    lab.inventory(["n1"], env=hub | {"HF_HUB_CACHE": None, "HF_HUB_OFFLINE": None})
    code = (
        "import sys; from types import SimpleNamespace as Job; from clusterctl.api import Cluster\n"
        "from clusterctl.control.ssh.fleet import Fleet\n"
        "from clusterctl.control.runtimes.hubs import send_missing_models\n"
        "job = Job(model=Job(path='lab/gated'), secrets=sys.argv[1:], env={})\n"
        "send_missing_models(Cluster().inventory, Fleet(), job)"
    )

    def sent(*secrets):
        argv = lab.laptop.argv(
            lab.control / "bin/python", "-c", code, *secrets, env=hub | {"HF_TOKEN": "hf_ok"}
        )
        return "Sending lab/gated from here to n1" in run(argv).stdout

    assert not sent("HF_TOKEN")
    token = lab["n1"].write(".cache/huggingface/token", "hf_ok\n")
    assert not sent()
    token.unlink()
    assert sent()
    assert lab.json("play", "model", "--set", "model=lab/gated")["changed"] == 0


def test_the_model_playbook_and_a_data_set_settle(lab, hub):
    lab.inventory(env={"HF_HUB_CACHE": "~/other cache"})
    settles(lab, "model", "--set", "model=lab/model", env=hub)
    settles(lab, book(lab, {"dataset": "lab/data", "to": "~/data"}), env=hub)
    assert (lab["n2"].home / "data/test.jsonl").read_text() == test_hubs.REPOS["lab/data"]["test.jsonl"]
    assert "not on the hub" in lab.run("play", "model", "--set", "model=lab/nope", env=hub, code=1).output


def test_the_ascend_check_names_all_that_is_missing_and_passes_a_ready_host(lab):
    node = lab["n1"]
    node.install("npu-smi", "#!/bin/sh\necho '| 0  910B2 | OK |'\n")
    node.install("docker", "#!/bin/sh\n")
    node.sh(
        """set -e; mkdir /run/dev /run/local; cp -a /dev/null /dev/urandom /dev/zero /usr/local/bin /run/dev
        mv /run/dev/bin /run/local; mkdir -p /run/local/dcmi /run/local/Ascend/driver/lib64
        touch /run/local/Ascend/driver/version.info /run/dev/{davinci0,davinci_manager,devmm_svm,hisi_hdc}
        chmod 666 /run/dev/*; mount --bind /run/dev /dev; mount --bind /run/local /usr/local""",
        user="root",
    )
    try:
        report = lab.json("play", "ascend", code=1)
    finally:
        node.sh("umount -l /dev /usr/local", user="root")
    assert report["changed"] == 0 and report["nodes"]["n1"]["ok"] == 5
    assert report["nodes"]["n2"]["failed"] >= 4


def test_the_shipped_playbooks_are_listed_by_the_installed_command(lab):
    assert set(lab.json("play")["playbooks"]) == {"ascend", "firewall", "limits", "model", "runtime"}
    assert all(load_playbook(path).description for path in shipped().values())


def test_a_mistake_in_a_later_step_stops_the_first(lab):
    steps = [{"run": "touch too-early"}, {"copy": "absent", "to": "~/x"}]
    assert "steps.2: there is no file" in lab.run("play", book(lab, *steps), code=2).output
    assert not (lab["n1"].home / "too-early").exists()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('name = "x"', "steps.1: has no action"),
        ('run = "a"\npip = ["b"]', "has run and pip"),
        ('run = "a"\nto = "~/b"', "run takes no to"),
        ('copy = "a"', "needs a place"),
        ('copy = "a"\nto = "~b"', "must begin with / or ~"),
        ('run = "a"\nsudo = true\nin_runtime = true', "not root's"),
        ('coppy = "a"', "did you mean copy"),
        ('system = ["git"]', "add sudo = true"),
        ('system = ["-y git"]\nsudo = true', "not the name of a package"),
        ('pip = ["-e ."]', "not a requirement"),
        ('content = ""\nto = "~/a"\nmode = "rw"', "not a mode"),
        ('model = "{{other}}"', "has no other"),
        ('run = "echo {{v}}"', 'write "$v"'),
    ],
)
def test_a_bad_step_is_explained(tmp_path, text, words):
    (tmp_path / "book.toml").write_text(f'[vars]\nv = "1"\n[[steps]]\n{text}\n')
    with pytest.raises(BadInput) as error:
        load_playbook(tmp_path / "book.toml")
    assert words in str(error.value) and "book.toml" in str(error.value)
