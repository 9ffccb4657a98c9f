"""Copies files from the nodes that have them to the other nodes, over the cluster's own network.

This spares the laptop's uplink. The nodes' side is node/agent/peers.py.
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
    """A path on a node to which files are copied.

    Symbolic links there are followed and not replaced, since a model hub's cache is made of links.
    """

    def __init__(self, host: Host, root: str) -> None:
        super().__init__(root, partial(host.remote, wait=DISK_SECONDS), follow_links=True)
        self.host = host


Deliver = Callable[[NodeTarget], object]


class _Pulling(NodeTarget):
    """A copy target that downloads the files' bytes from another node.

    Only the checksums come from the original source.
    """

    def __init__(self, target: NodeTarget, peer: peers.PeerAddress, key: peers.Key) -> None:
        super().__init__(target.host, target.root)
        self._peer = peer
        self._key = key

    def receive(self, source: endpoints.CopySource, batches: list[list[FileRequest]]) -> endpoints.Progress:
        for line in self.remote(peers.pull)(self.root, batches, self._peer, self._key):
            size, ended = json.loads(line)
            yield size, ended


def pass_on(holders: list[NodeTarget], waiting: list[NodeTarget], names: list[str], deliver: Deliver) -> None:
    """Copies the named files from the `holders` to as many `waiting` nodes as the network allows.

    `deliver` copies to one target. If no holder can serve the waiting nodes, one waiting node gets the
    files from the laptop and then serves the others.
    """
    waiting = _spread(holders, waiting, names, deliver)
    for _ in range(SEEDS):
        if len(waiting) > 1:
            seeded = _copy_to(waiting[:1], deliver)
            waiting = _spread(seeded, waiting[1:], names, deliver)


def _spread(
    holders: list[NodeTarget], waiting: list[NodeTarget], names: list[str], deliver: Deliver
) -> list[NodeTarget]:
    """Copies files from node to node in rounds, and returns the targets that still lack the files.

    Each node that receives the files serves other nodes in the next round.
    """
    key = new_key()
    failed = list[NodeTarget]()
    while waiting and holders:
        offers = _offers(holders[: len(waiting)], names, key)
        slots = list(offers.values()) * FAN_OUT
        peer_of = dict(zip(waiting, slots, strict=False))
        try:
            filled = _copy_to([_Pulling(target, peer, key) for target, peer in peer_of.items()], deliver)
        finally:
            each(offers, lambda host: host.remote(peers.withdraw, WITHDRAW_SECONDS)())

        hosts = {target.host for target in filled}
        failed += [target for target in peer_of if target.host not in hosts]
        waiting = waiting[len(peer_of) :]
        if not filled:
            break
        holders = filled + holders
    return waiting + failed


def _copy_to(targets: list[NodeTarget], deliver: Deliver) -> list[NodeTarget]:
    """Runs `deliver` for all targets in parallel, and returns the targets for which it succeeded."""
    by_host = {target.host: target for target in targets}
    done, _ = each(by_host, lambda host: deliver(by_host[host]))
    return [target for target in targets if target.host.name in done]


def _offers(holders: list[NodeTarget], names: list[str], key: peers.Key) -> dict[Host, peers.PeerAddress]:
    """Makes each holder serve the named files, and returns the address of each server that started."""
    roots = {holder.host: holder.root for holder in holders}
    found, _ = each(
        roots, lambda host: host.remote(peers.offer)(roots[host], names, key, str(host.cluster), host.ip)
    )
    return {host: found[host.name] for host in roots if host.name in found}


def new_key() -> peers.Key:
    """Creates a private key and a self-signed TLS certificate for one transfer between nodes.

    The certificate is valid at any date, since a node's clock may be wrong. It is discarded after one use.
    """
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
