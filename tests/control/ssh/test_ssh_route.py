"""A login is shared only along the same route."""

import itertools

import pytest

from clusterctl.control.ssh import ssh_route
from clusterctl.errors import BadInput

INNER = "127.0.0.1"  # behind each jump host, another machine: that jump host itself


@pytest.fixture
def resolve(tmp_path):
    def resolve(config, *options, name="node"):
        (tmp_path / "config").write_text(config.replace("CONFIG", str(tmp_path / "config")))
        return ssh_route.resolve(["ssh", "-F", str(tmp_path / "config")], list(options), name)

    return resolve


def test_any_two_ways_to_one_address_are_told_apart(resolve):
    gate = "Host node\n ProxyJump gate\nHost gate\n "
    proxy = "Host node\n ProxyCommand ssh -F CONFIG -W %h:%p gate\nHost gate\n "
    configs = ["", "Port 2", "User x", "HostKeyAlias x", "BindAddress 127.0.0.2", "IdentityFile /x"]
    configs += [f"Host node\n ProxyJump {chain}" for chain in ("a", "b", "a,b", "b,a", "c,b", "a:2", "x@a")]
    configs += [f"Host node\n ProxyJump {chain}" for chain in ("[::1]", "[::1]:2", "ssh://y@a:3")]
    ends = ("HostName g1", "HostName g2", "ProxyJump a", "ProxyJump b", "ProxyCommand a", "ProxyCommand b")
    configs += [start + end for start, end in itertools.product((gate, proxy), ends)]
    assert len({resolve(config).route for config in configs}) == len(configs)


def test_a_proxy_command_counts_with_its_tokens_and_variables(resolve, monkeypatch):
    config = "HostName 198.18.0.5\nProxyCommand proxy %n ${SITE}"
    routes = [resolve(config).route, resolve(config, name="other").route]
    for name in ("SITE", "AWS_PROFILE", "UNRELATED"):
        monkeypatch.setenv(name, "changed")
        routes.append(resolve(config).route)
    assert len(set(routes)) == 4 and routes[-1] == routes[-2]


def test_a_jump_host_has_one_route_whatever_lies_behind_it(resolve):
    alone = resolve("", name="a")
    first, second = resolve("", "-J", "a,b").jumps
    assert first.route == alone.route
    assert second.route == resolve("Host alias\n HostName b\n ProxyJump a", name="alias").route


def test_the_users_socket_serves_only_what_its_name_tells_apart(resolve):
    assert not resolve("ControlPath /%h").needs_own_socket
    assert not resolve("ControlPath /%h", "-p", "22").needs_own_socket
    assert not resolve("ControlPath /%C", "-p", "2").needs_own_socket
    assert resolve("ControlPath /%h", "-p", "2").needs_own_socket
    assert resolve("ControlPath /%C", "-J", "a").needs_own_socket


def test_jump_hosts_in_a_circle_are_refused(resolve):
    with pytest.raises(BadInput, match="form a circle"):
        resolve("Host node\n ProxyJump a\nHost a\n ProxyJump node")


def test_one_address_behind_two_jump_hosts_is_two_machines(make_lab):
    lab = make_lab(2)
    known = "".join(f"{INNER},localhost {node.host_key}\n" for node in lab.hosts.values())
    lab.laptop.write(".ssh/known_hosts", (lab.home / ".ssh/known_hosts").read_text() + known)

    def reached(config="", host=INNER, **ssh):
        found = []
        for gate in lab.hosts:
            lab.laptop.write(".ssh/config", config.format(gate))
            login = {key: value.format(gate) for key, value in ssh.items()}
            lab.inventory(["n1"], ssh=login, nodes={"n1": {"host": host}})
            found.append(lab.run("exec", "--", "echo on-$(hostname)").stdout.partition("on-")[2].split()[0])
        return found

    assert reached(jump="{}") == ["n1", "n2"]
    logins = (lab["n2"].disk / "etc/sshd.log").read_text().count("Accepted")
    assert reached("Host 127.*\n ProxyJump gate\nHost gate\n HostName {}") == ["n1", "n2"]
    assert (lab["n2"].disk / "etc/sshd.log").read_text().count("Accepted") == logins == 2  # the same route
    assert reached("Host 127.*\n ProxyCommand ssh -W %h:%p {}") == ["n1", "n2"]
    users = "ControlMaster auto\nControlPath ~/.ssh/%C\n"
    assert reached(users, host="localhost", jump=f"{{}},{INNER}") == ["n1", "n2"]
