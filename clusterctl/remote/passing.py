"""Has the nodes that hold some files pass them on to the others, over the lab's network (node/peers.py)."""

import datetime
import json
from collections.abc import Callable
from functools import partial

from clusterctl.node import copier, peers
from clusterctl.node.copy_target import Order
from clusterctl.remote.fleet import each
from clusterctl.remote.host import Host

FAN_OUT = 2  # nodes that one node serves at a time
DISK_SECONDS = 1800  # for a node to checksum what it holds
WITHDRAW_SECONDS = 10


class NodeTarget(copier.Target):
    """A place on a node. A hub's cache there is made of links, which stay."""

    def __init__(self, host: Host, root: str) -> None:
        super().__init__(root, partial(host.remote, wait=DISK_SECONDS), follow_links=True)
        self.host = host


class _Pulling(NodeTarget):
    """Takes the bytes from another node, and only the checksums from the source."""

    def __init__(self, target: NodeTarget, peer: peers.Address, key: peers.Key) -> None:
        super().__init__(target.host, target.root)
        self._peer, self._key = peer, key

    def receive(self, source: copier.Source, batches: list[list[Order]]) -> copier.Progress:
        for line in self.remote(peers.pull)(self.root, batches, self._peer, self._key):
            size, ended = json.loads(line)
            yield size, ended


def pass_on(
    holders: list[NodeTarget],
    waiting: list[NodeTarget],
    names: list[str],
    deliver: Callable[[NodeTarget], object],
) -> None:
    """Fills as many of `waiting` as the network allows. Each that is filled serves in the next round.

    If there is no holder, the first gets the files from this machine. `deliver` copies to one target.
    """
    key, offers = new_key(), dict[Host, peers.Address]()
    if not holders:
        holders, waiting = _filled(waiting[:1], deliver), waiting[1:]
    try:
        while waiting and holders:  # a round that fills no node is the last
            offers |= _offers(holders[: len(waiting)], names, key)
            pairs = zip(waiting, [*offers.values()] * FAN_OUT, strict=False)
            pulling = [_Pulling(target, peer, key) for target, peer in pairs]
            holders, waiting = _filled([*pulling], deliver), waiting[len(pulling) :]
    finally:
        each(offers, lambda host: host.remote(peers.withdraw, WITHDRAW_SECONDS)())


def _filled(targets: list[NodeTarget], deliver: Callable[[NodeTarget], object]) -> list[NodeTarget]:
    by_host = {target.host: target for target in targets}
    done, _ = each(by_host, lambda host: deliver(by_host[host]))
    return [target for target in targets if target.host.name in done]


def _offers(holders: list[NodeTarget], names: list[str], key: peers.Key) -> dict[Host, peers.Address]:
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

    private, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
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
