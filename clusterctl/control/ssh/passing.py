"""Has the nodes that hold some files pass them on to the others, over the lab's network
(node/agent/peers.py).
"""

import datetime
import json
from collections.abc import Callable
from functools import partial

from clusterctl.control.ssh.fleet import each
from clusterctl.control.ssh.host import Host
from clusterctl.node.agent import peers
from clusterctl.node.files import endpoints
from clusterctl.node.files.copy_target import FileRequest

FAN_OUT = 2  # nodes that one node serves at a time
SEEDS = 3  # nodes that are tried as a source. Behind firewalls, each costs the others a wait
DISK_SECONDS = 1800  # for a node to checksum what it holds
WITHDRAW_SECONDS = 10


class NodeTarget(endpoints.CopyTarget):
    """A place on a node. A hub's cache there is made of links, which stay."""

    def __init__(self, host: Host, root: str) -> None:
        super().__init__(root, partial(host.remote, wait=DISK_SECONDS), follow_links=True)
        self.host = host


Deliver = Callable[[NodeTarget], object]


class _Pulling(NodeTarget):
    """Takes the bytes from another node, and only the checksums from the source."""

    def __init__(self, target: NodeTarget, peer: peers.PeerAddress, key: peers.Key) -> None:
        super().__init__(target.host, target.root)
        self._peer = peer
        self._key = key

    def receive(self, source: endpoints.CopySource, batches: list[list[FileRequest]]) -> endpoints.Progress:
        for line in self.remote(peers.pull)(self.root, batches, self._peer, self._key):
            size, ended = json.loads(line)
            yield size, ended


def pass_on(holders: list[NodeTarget], waiting: list[NodeTarget], names: list[str], deliver: Deliver) -> None:
    """Fills as many of `waiting` as the network allows. `deliver` copies to one target.

    Where no holder can serve them, one of the rest gets the files from this machine, and serves the others.
    """
    waiting = _spread(holders, waiting, names, deliver)
    for _ in range(SEEDS):
        if len(waiting) > 1:
            waiting = _spread(_filled(waiting[:1], deliver), waiting[1:], names, deliver)


def _spread(
    holders: list[NodeTarget], waiting: list[NodeTarget], names: list[str], deliver: Deliver
) -> list[NodeTarget]:
    """Returns those that are still waiting. Each node that is filled serves in the next round."""
    key = new_key()
    failed = list[NodeTarget]()
    while waiting and holders:
        offers = _offers(holders[: len(waiting)], names, key)
        peer_of = dict(zip(waiting, [*offers.values()] * FAN_OUT, strict=False))
        try:
            filled = _filled([_Pulling(target, peer, key) for target, peer in peer_of.items()], deliver)
        finally:
            each(offers, lambda host: host.remote(peers.withdraw, WITHDRAW_SECONDS)())
        hosts = {target.host for target in filled}
        failed += [target for target in peer_of if target.host not in hosts]
        holders, waiting = filled and filled + holders, waiting[len(peer_of) :]  # a barren round is the last
    return waiting + failed


def _filled(targets: list[NodeTarget], deliver: Deliver) -> list[NodeTarget]:
    by_host = {target.host: target for target in targets}
    done, _ = each(by_host, lambda host: deliver(by_host[host]))
    return [target for target in targets if target.host.name in done]


def _offers(holders: list[NodeTarget], names: list[str], key: peers.Key) -> dict[Host, peers.PeerAddress]:
    roots = {holder.host: holder.root for holder in holders}
    found, _ = each(
        roots, lambda host: host.remote(peers.offer)(roots[host], names, key, str(host.cluster), host.ip)
    )
    return {host: found[host.name] for host in roots if host.name in found}


def new_key() -> peers.Key:
    """The certificate holds at any time, since a node's clock may be wrong. It is forgotten after one use."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    private = ec.generate_private_key(ec.SECP256R1())
    pem = serialization.Encoding.PEM
    name = x509.Name.from_rfc4514_string("CN=clusterctl")
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=private.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.datetime(1970, 1, 1),
        not_valid_after=datetime.datetime(9999, 1, 1),
    )
    certificate = builder.sign(private, hashes.SHA256()).public_bytes(pem)
    secret = private.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return peers.Key(certificate=certificate.decode(), private=secret.decode())
