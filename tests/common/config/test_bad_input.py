"""Each mistake gets one message with the place, the value and the fix, and exit status 2."""

import codecs
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.common.config.inventory import Inventory, load_inventory
from clusterctl.common.config.load import override, sweep, validate
from clusterctl.errors import BadInput
from tests.lab.lab import CONTROL

NODE = '[nodes.a]\nip = "198.18.1.1"\n'
JOB = '[model]\npath = "org/model"\n[reward]\nrule = "math"\n[data]\n'


def complaint(folder, *arguments):
    done = subprocess.run(
        [CONTROL / "bin/clusterctl", *arguments], cwd=folder, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (NODE + "gpu = 8", "inventory.toml: unknown key nodes.a.gpu; did you mean gpus?"),
        (NODE + 'cpus = "8"', 'nodes.a.cpus = "8": must be a whole number; remove the quotes'),
        (NODE + NODE.replace(".a", ".b"), "nodes.b.ip is 198.18.1.1, and so is nodes.a.ip"),
        (None, "inventory.toml: no such file"),
    ],
)
def test_inventories(tmp_path, text, words):
    if text:
        (tmp_path / "inventory.toml").write_text(text)
    assert words in complaint(tmp_path, "up")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (JOB + 'trian = "org/data"', "ppo.toml: unknown key data.trian; did you mean train?"),
        (JOB + 'train = "data/train.jsonl"', 'ppo.toml: data.train is "data/train.jsonl", but there is no'),
        (
            JOB + 'train = "org/data"\n[train]\nsteps = 1.5',
            "ppo.toml: train.steps = 1.5: must be a whole number",
        ),
        (None, "ppo.toml: no such file"),
    ],
)
def test_jobs(tmp_path, text, words):
    (tmp_path / "inventory.toml").write_text('[nodes.a]\nhost = "local"')
    if text:
        (tmp_path / "ppo.toml").write_text(text)
    assert words in complaint(tmp_path, "submit", "ppo.toml")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "there is no node"),
        ("format = 2\n" + NODE, "format = 2"),
        ("[nodes.a]\nip = 10.0.0.1", "line 2"),
        ("[nodes.a]\nhost = gpu1", "straight quotes"),
        ('[nodes.a]\nip = "gpu1"', "a name goes in host"),
        ('[nodes.a]\nhost = "-oProxyCommand=x"', "no leading -"),
        ('[nodes."a b"]', "nodes.a b: must be up to 63 letters"),
        (NODE + "gpus = [0, 0]", "different indices"),
        (NODE + 'object_store_memory = "lots"', 'like "16GiB"'),
        (NODE + "object_store_memory = 16", "below Ray's least"),
        (NODE + 'data_dir = "runs"', "must begin with / or ~"),
        (NODE + '[cluster]\nhead = "b"', "use one of a"),
        (NODE + "prestarted = true", "cluster.address"),
        ('[cluster]\naddress = "ray://head:10001"', 'use "http://head:8265"'),
        (NODE + "[env]\nKEY = 123456", "env.KEY: must be text in quotes"),
        ("a" + ".a" * 2000 + " = 1", "nested too deeply"),
        ("[nodes.a]\ncpus =\u00a08", "NO-BREAK SPACE"),
        ('[ssh]\nkey = "C:\\Users"', "single quotes"),
        ("[nodes.gpu1.lab.example]", "host ="),
        ('name = "lab"\n' + NODE, "it belongs under [cluster]"),
        ("a = " + "[" * 5000, "nested too deeply"),
        pytest.param("#" * (5 << 20), "larger than 4 MiB", id="huge"),
    ],
    ids=lambda text: text[:30],
)
def test_each_rule_names_its_cause(tmp_path, text, words):
    (tmp_path / "i.toml").write_text(text)
    with pytest.raises(BadInput) as caught:
        load_inventory(tmp_path / "i.toml")
    assert words in str(caught.value)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode(),
    ],
)
def test_files_as_editors_save_them(tmp_path, save):
    (tmp_path / "i.toml").write_bytes(save(NODE + '[env]\nWHO = "Zoë"\n'))
    assert load_inventory(tmp_path / "i.toml").env == {"WHO": "Zoë"}


keys = st.sampled_from(
    ["nodes", "cluster", "ssh", "env", "a", "ip", "gpus", "address", "head", "labels", "gpu_memory"]
)
values = st.recursive(
    st.one_of(st.text(max_size=8), st.integers(), st.floats(), st.booleans()),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
)


@given(st.dictionaries(keys, values, max_size=3))
def test_any_document_is_an_inventory_or_a_message(document):
    try:
        inventory = validate(Inventory, document, "here")
    except BadInput as error:
        assert str(error).startswith("here: ")
    else:
        assert inventory.nodes or inventory.cluster.address


def test_set_and_sweep():
    document = {"train": {"lr": 1}}
    for setting in ["train.steps=3", "model.path=org/a=b", "env.N=1", *sweep(['a=[1,2],"x,y"', "b=2e-3"])[0]]:
        override(document, setting)
    assert document == {
        "train": {"lr": 1, "steps": 3},
        "model": {"path": "org/a=b"},
        "env": {"N": "1"},
        "a": [1, 2],
        "b": 0.002,
    }


def test_help_imports_nothing_heavy():
    code = "import sys, clusterctl.cli; print(*sorted({'rich', 'pydantic', 'fabric'} & set(sys.modules)))"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "\n"
    )
