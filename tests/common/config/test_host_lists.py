"""The host lists of other tools, as `init` reads them."""

import pytest

from clusterctl.common.config import hosts
from clusterctl.errors import BadInput

INI = """\
; the lab
alone.lab:2200

[gpu]  # the fast ones
gpu[08:10:2]
first ansible_host=198.18.0.1 ansible_user="own user" ansible_password=secret  # ansible_port=1

[small]
cpu-[a:b]
gpu08 ansible_port=24

[lab:children]
gpu
small

[gpu:vars]
ansible_user = 'gpu'
[lab:vars]
ansible_user={{ who }}
ansible_port=23
[all:vars]
who=lab
ansible_user=all
"""
YAML = """\
---
all:
  vars: {who: lab, ansible_user: all, ansible_password: !vault "$ANSIBLE_VAULT;1.1"}
  hosts:
    alone.lab:2200:
  children:
    lab:
      vars: {ansible_user: "{{ who }}", ansible_port: 23}
      children:
        gpu:
          vars: {ansible_user: gpu}
          hosts:
            gpu[08:10:2]:
            first: {ansible_host: 198.18.0.1, ansible_user: own user}
        small:
small:
  hosts:
    cpu-[a:b]:
    gpu08: {ansible_port: 24}
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "list").write_text(text)
        return hosts.entries([str(tmp_path / "list")])

    return read


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a:8\nb:4  # four\nc\n", {"a": 8, "b": 4, "c": None}),
        ("a:2 ifhn=a-ib user=ada\nada@b:2\nc:1\nc:3", {"ada@a": 2, "ada@b": 2, "c": 4}),
        ("g[1-2]:192", {"g1": 192, "g2": 192}),
        ("a:22\nb:2200\nc:8 slots=2", {"a:22": None, "b:2200": None, "c:8": 2}),
        ("a slots = 2 max_slots=4\nb max-slots=4\na", {"a": 2, "b": None}),
    ],
)
def test_hostfiles(read, text, expected):
    assert {entry.address: entry.slots for entry in read(text)} == expected


def test_a_number_on_the_command_line_is_a_port():
    [entry] = hosts.entries(["ada@a:8"])
    assert (entry.address, entry.slots) == ("ada@a:8", None)


@pytest.mark.parametrize("text", [INI, YAML])
def test_ansible_inventories(read, text):
    assert [(entry.name, entry.address) for entry in read(text)] == [
        ("alone.lab", "all@alone.lab:2200"),
        ("gpu08", "gpu@gpu08:24"),
        ("gpu10", "gpu@gpu10:23"),
        ("first", "own user@198.18.0.1:23"),
        ("cpu-a", "lab@cpu-a:23"),
        ("cpu-b", "lab@cpu-b:23"),
    ]


def test_the_first_host_of_an_ansible_file_stays_first_whatever_its_group(read):
    """The first host becomes the head. `ansible-inventory` lists by group, and would put `worker` first."""
    found = read("[head]\nfirst\n[workers]\nworker\n[cluster:children]\nworkers\nhead\n")
    assert [entry.name for entry in found] == ["first", "worker"]


def test_variables_beside_an_ansible_inventory(read, tmp_path):
    files = {
        "group_vars/all/login.yml": "ansible_user: all\nansible_private_key_file: id",
        "group_vars/all/vault.yml": "$ANSIBLE_VAULT;1.1;AES256\n3031",
        "host_vars/b.lab": "ansible_user: b\nansible_private_key_file: ~/b",
        "id": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = read("[gpu]\na\nb.lab ansible_user=x\nme ansible_connection=local\n[gpu:vars]\nansible_user=gpu")
    assert [(entry.address, entry.key) for entry in found] == [
        ("all@a", str(tmp_path / "id")),
        ("b@b.lab", "~/b"),
        ("local", None),
    ]


@pytest.mark.parametrize(
    ("arguments", "jump", "warns"),
    [
        ("-J ada@gate:2200", "ada@gate:2200", False),
        ("-o ProxyJump=gate -o Compression=yes", "gate", True),
        ('-o ProxyCommand="ssh -W %h:%p -q ada@gate"', "ada@gate", False),
        ('-o ProxyCommand="ssh -p 2200 -W %h:%p gate"', None, True),
    ],
)
def test_a_jump_host_in_ansibles_ssh_arguments(read, arguments, jump, warns):
    [entry] = read(f"a\n[all:vars]\nansible_ssh_common_args='{arguments}'")
    assert (entry.jump, bool(entry.warning)) == (jump, warns)


def test_ray_up_files(read):
    text = "auth: {ssh_user: ada, ssh_private_key: ~/id}\nprovider:\n  worker_ips: [b, a]\n  head_ip: a\n"
    assert [(one.address, one.key, one.jump, one.warning) for one in read(text + "  type: local")] == [
        ("ada@a", "~/id", None, None),
        ("ada@b", "~/id", None, None),
    ]
    head, worker = read(text + "  external_head_ip: gate\ndocker: {image: x}\nsetup_commands: []")
    assert (head.name, head.host, worker.jump) == ("a", "gate", "ada@gate")
    assert head.warning.endswith("not docker")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("provider: {type: aws}", "`ray up` that lists no machines"),
        ("provider: {type: local, coordinator_address: 'a:1'}", "`ray up` that lists no machines"),
        ("provider: {head_ip: a, worker_ips: b}", "a list of them"),
        ("plugin: aws_ec2", "neither an Ansible inventory"),
        ("- hosts: all", "neither an Ansible inventory"),
        ("all:\n  hosts: [a", "line 2: not valid YAML"),
        ("all:\n  hosts: [a]", "all.hosts must be a mapping"),
        ("gpu:\n  a:", "put machines under hosts"),
        ("a: &a\n  children: {b: *a}", "its own child"),
        ("$ANSIBLE_VAULT;1.1;AES256\n3031", "encrypted"),
        ("[gpu]\n", "no host"),
        ("[gpu:var]\n", "line 1: an Ansible section"),
        ("[gpu]\na b", "line 2: .* NAME=VALUE"),
        ("[gpu]\na x='", "line 2: a quote"),
        ("[gpu]\na[3:1]", "not a range"),
        ("[gpu]\na[1:999999999]", "more than 1024"),
        ("[a:children]\nb\n[b:children]\na", "its own child"),
        ("a ansible_port=ssh", "make it a number"),
        ("a ansible_connection=winrm", "needs SSH"),
        ("a ansible_user=\"{{ lookup('env', 'USER') }}\"", "ansible_user of a is a template"),
    ],
)
def test_what_cannot_be_read_is_named(read, text, message):
    with pytest.raises(BadInput, match=message):
        read(text)
