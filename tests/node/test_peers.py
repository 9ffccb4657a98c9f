"""Whom a node's listener serves, and what. Both ends are in this process."""

import socket
import ssl

import pytest

from clusterctl.control.ssh.passing import new_key
from clusterctl.node import Refusal
from clusterctl.node.agent import peers


@pytest.fixture
def offered(tmp_path):
    for name in ("named", "other"):
        (tmp_path / name).write_text(name)
    key = new_key()
    yield peers.offer(str(tmp_path), ["named"], key, "lab", "127.0.0.1"), key
    peers.withdraw()


def read(address, key, name):
    return list(peers._Peer(address, key).read([[(name, 0, 5)]]))


def test_only_the_named_files_are_served_and_only_until_the_offer_is_withdrawn(offered, tmp_path):
    assert read(*offered, "named") == [b"named"]
    for name in ("other", "./other", str(tmp_path / "other")):
        with pytest.raises(Refusal, match="closed the connection"):
            read(*offered, name)
    peers.withdraw()
    with pytest.raises(ConnectionRefusedError):
        read(*offered, "named")


def test_each_side_must_show_the_key(offered):
    address, key = offered
    with pytest.raises(ssl.SSLCertVerificationError):
        read(address, new_key(), "named")
    keyless = ssl.create_default_context(cadata=key["certificate"])
    keyless.check_hostname, keyless.verify_flags = False, ssl.VERIFY_DEFAULT
    link = socket.create_connection((address["ip"], address["port"]), 5)
    with link, pytest.raises(OSError), keyless.wrap_socket(link) as secure:
        secure.sendall(b'[["named", 0, 5]]\n')
        secure.recv(100)
    assert read(address, key, "named") == [b"named"]


def test_no_port_is_opened_before_the_node_has_an_address_in_the_cluster(tmp_path):
    with pytest.raises(Refusal, match="not known yet"):
        peers.offer(str(tmp_path), [], new_key(), "a cluster that is down", None)
