"""The broker's rules over seeded histories. Ray's scheduler and the hosts' leases are simulated."""

import random
from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.runner.gpus.allocation import PoolGpu, PoolNode, choose
from clusterctl.runner.gpus.broker import Broker
from clusterctl.runner.gpus.ledger import Ledger
from clusterctl.runner.queue.fitting import fits

HOSTS, CARDS, ROUND = ("n1", "n2", "n3"), "0123", 0.25
ALL = [(host, card) for host in HOSTS for card in CARDS]


def model_of(at):
    return "new" if at[0] == "n3" or at[1] == "3" else "old"


@dataclass
class Hosts:
    leases: dict = field(default_factory=dict)
    claims: dict = field(default_factory=dict)  # by cluster
    failed: set = field(default_factory=set)
    strangers: set = field(default_factory=set)


class SimulatedPool:
    def __init__(self, name, hosts):
        self.name, self.hosts, self.withheld, self.busy = name, hosts, set(), {}
        self.nodes = [
            PoolNode(host, host, host == "n1", {}, {"GPU": len(CARDS)}, {}, exposed=True) for host in HOSTS
        ]

    def idle(self, host):
        return [at for at in ALL if at[0] == host and at not in self.withheld and at not in self.busy]

    def refresh(self):
        for node in self.nodes:
            node.free = {"GPU": len(self.idle(node.id))}

    def withhold_idle(self, names):
        self.withheld |= {at for name in names for at in self.idle(name)}
        for node in self.nodes:
            for card in node.gpus:
                card.open = (node.id, card.id) not in self.withheld

    def lease(self, owned, claimed, since, oldest, ending, kill):
        hosts = self.hosts
        hosts.claims[self.name] = since, set(claimed)
        for at in ALL:
            if at in owned or at not in self.withheld:
                hosts.leases.setdefault(at, self.name)
            elif hosts.leases.get(at) == self.name:
                del hosts.leases[at]
        for node in self.nodes:
            node.gpus = [self.card((node.id, card)) for card in CARDS]
            node.alive = {job: job in self.busy.values() for job in ending}
            node.exposed = any(card.open and not card.leased for card in node.gpus)

    def card(self, at):
        hosts = self.hosts
        holder = hosts.leases.get(at, "")
        claims = [
            (since, who) for who, (since, cards) in hosts.claims.items() if at in cards and who != self.name
        ]
        troubles = "broken" * (at in hosts.failed), "a notebook" * (at in hosts.strangers)
        ours = holder == self.name
        facts = ours, holder * (not ours), min(claims, default=None), *troubles, at not in self.withheld
        return PoolGpu(at[1], *facts, model={"name": model_of(at), "memory": 0, "capability": None})

    def open(self, wanted):
        for node in self.nodes:
            for card in node.gpus:
                if (node.id, card.id) in wanted and card.leased:
                    self.withheld.discard((node.id, card.id))
                    card.open = True

    def has_driver(self, submission):
        return True

    def lacks_gpus(self):
        return self.stuck

    def place(self, job, rng):
        """As Ray does: all bundles or none, on any node with room, and the lowest GPUs there."""
        free, taken = {host: self.idle(host) for host in HOSTS}, []
        for bundle in job["bundles"]:
            if not (room := [host for host in HOSTS if len(free[host]) >= bundle["GPU"]]):
                return False
            host = rng.choice(room)
            taken += [free[host].pop(0) for _ in range(bundle["GPU"])]
        self.busy |= dict.fromkeys(taken, job["id"])
        return True


def jobs_of(cluster, rng):
    shapes = [(1, 1), (1, 1), (2, 1), (1, 5), (3, 2), (2, 4)]
    request = {"cluster": cluster, "labels": {}, "on_head": False}
    return [
        {"id": f"{cluster}{number}", "queued": queued, "admitted": False}
        | {"gpus": request | {"submission": f"{cluster}{number}"}}
        | {"bundles": [{"GPU": size}] * count, "imports": rng.uniform(0, 15), "lasts": rng.uniform(1, 40)}
        for number, queued in enumerate(sorted(rng.uniform(0, 300) for _ in range(12)))
        for size, count in [rng.choice(shapes)]
    ]


def advance(pool, broker, queue, now, rng):
    """One round of a cluster: its runners, its broker, and its jobs' processes."""
    arrived = [job for job in queue if job["queued"] <= now]
    if first := next((job for job in arrived if not job["admitted"]), None):
        first["key"] = first["id"]
        if broker.verdicts.get(first["id"], {}).get("cards"):
            first |= {"admitted": True, "began": now}
    pool.stuck = False
    for job in [job for job in arrived if job["admitted"] and now >= job["began"] + job["imports"]]:
        if "placed" in job and now > job["placed"] + job["lasts"]:
            pool.busy = {at: name for at, name in pool.busy.items() if name != job["id"]}
            queue.remove(job)
        elif "placed" not in job and pool.place(job, rng):
            job["placed"] = now
        pool.stuck |= "placed" not in job
    broker.step([job for job in arrived if job in queue], now)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.long
def test_no_gpu_is_used_without_its_lease_and_every_job_ends_in_its_turn(seed):
    rng, hosts, now = random.Random(seed), Hosts(failed={("n1", "1")}, strangers={("n2", "0")}), 0
    pools = [SimulatedPool(name, hosts) for name in "abc"[: 2 + seed % 2]]
    clusters = [(pool, Broker(pool, {}, now), jobs_of(pool.name, rng)) for pool in pools]
    everyone = [job for _, _, queue in clusters for job in queue]
    while any(queue for _, _, queue in clusters) or hosts.leases:
        now += ROUND
        assert now < 3000, "a deadlock, or a lease that outlives its job"
        for cluster in rng.sample(clusters, len(clusters)):
            advance(*cluster, now, rng)
            for pool in pools:
                assert all(hosts.leases.get(at) == pool.name for at in pool.busy)
                assert not pool.busy.keys() & (hosts.failed | hosts.strangers)
    for job in everyone:  # only between two of its cluster's jobs, when it has no claim, can one be passed
        ahead = [
            one.get("began", 0)
            for one in everyone
            if one["id"][0] == job["id"][0] and one["queued"] < job["queued"]
        ]
        first_in_line = max([job["queued"], *ahead]) + 10
        assert not [
            one
            for one in everyone
            if one["queued"] > job["queued"] and first_in_line < one["began"] < job["began"] - 1
        ]


def test_seated_jobs_get_only_their_gpus_beside_jobs_that_ray_places():
    assert sum(map(history_with_seats, range(4))) > 0


def history_with_seats(seed):
    """Runs a queue to its end, with a new broker now and then. Returns how many jobs passed an older one."""
    rng, hosts, now, passed = random.Random(seed), Hosts(), 0, 0
    pool, queue, seated = SimulatedPool("a", hosts), jobs_of("a", rng), {}
    broker = Broker(pool, {}, now)
    for job in queue:
        job["queued"] /= 10
        if rng.random() < 0.6:
            sites = rng.choice([["n1:new", "n2:new"], ["n3"], ["n1:old"]])
            job["bundles"] = [{"GPU": 1}] * 2
            job["seating"] = [{"roles": ["policy"], "count": 2, "bundle": {"GPU": 1}, "sites": sites}]
    while queue or hosts.leases:
        now += ROUND
        assert now < 2000, "a deadlock, or a lease that outlives its job"
        broker = Broker(pool, broker.report()["verdicts"], now) if rng.random() < 0.01 else broker
        waiting = [job for job in queue if job["queued"] <= now and not job["admitted"]]
        for job in waiting:
            verdict = broker.verdicts.get(job.setdefault("key", job["id"]), {})
            if verdict.get("cards"):
                job |= {"admitted": True, "began": now}
                passed += job is not waiting[0]
            if cards := [(seat["node"], *seat["cards"]) for seat in verdict.get("seats", ())]:
                sites = job["seating"][0]["sites"]
                assert all({at[0], f"{at[0]}:{model_of(at)}"} & {*sites} for at in cards)
                assert len({*cards} - pool.busy.keys()) == 2
                pool.busy |= dict.fromkeys(cards, job["id"])
                job["placed"], seated[job["id"]] = now, cards
            if not verdict.get("passable"):
                break
        for job in [job for job in queue if job["admitted"] and now >= job["began"] + job["imports"]]:
            if "placed" in job and now > job["placed"] + job["lasts"]:
                pool.busy = {at: name for at, name in pool.busy.items() if name != job["id"]}
                queue.remove(job)
                seated.pop(job["id"], None)
            elif "placed" not in job and pool.place(job, rng):
                job["placed"] = now
        pool.stuck = any(job["admitted"] and "placed" not in job for job in queue)
        broker.step([job for job in queue if job["queued"] <= now], now)
        assert all(hosts.leases.get(at) == "a" for at in pool.busy)
        assert all(at in pool.withheld for cards in seated.values() for at in cards)
    return passed


@given(
    st.lists(st.integers(1, 8), min_size=1, max_size=4),
    st.lists(st.sampled_from([0.25, 0.5, 1, 2, 4]), max_size=8),
)
def test_gpus_are_found_whenever_the_queue_would_admit_the_job(sizes, needs):
    nodes = [
        PoolNode(str(n), "", False, {}, {}, {}, [PoolGpu(str(card)) for card in range(size)])
        for n, size in enumerate(sizes)
    ]
    bundles = [{"GPU": need} for need in needs]
    shares = choose(bundles, {}, nodes, {(node.id, card.id): 1 for node in nodes for card in node.gpus})
    assert shares is not None or not fits(bundles, [{"GPU": size} for size in sizes])
    if shares:
        assert sum(shares.values()) == sum(needs)
        assert max(shares.values()) <= 1
        assert len({node for node, _ in shares}) == 1 or sum(needs) > max(sizes)


def test_a_driver_gets_its_gpu_on_the_node_with_its_labels():
    nodes = [PoolNode(kind, "", False, {"kind": kind}, {}, {}, [PoolGpu("0")]) for kind in ("a", "b")]
    room = {("a", "0"): 1, ("b", "0"): 1}
    assert choose([{"GPU": 1}], {"kind": "!a"}, nodes, room) == {("b", "0"): 1}
    assert choose([{"GPU": 1}], {"kind": "in(c,d)"}, nodes, room) is None


def verdict_for(bundles, nodes, **request):
    ledger, request = Ledger(), {"labels": {}, "on_head": False} | request
    ticket = {"id": "a", "key": "a", "queued": 1, "bundles": bundles, "admitted": False, "gpus": request}
    return ledger.decide(ticket, [], nodes, "me", 0), ledger


def two_nodes(holder="", cpus=4):
    """The head has two GPUs, and n2 one that is free."""
    head = [PoolGpu(card, holder=holder, open=False) for card in "01"]
    return [
        PoolNode("n1", "n1", True, {}, {"GPU": 2, "CPU": 4}, {"CPU": cpus}, head),
        PoolNode("n2", "n2", False, {}, {"GPU": 1, "CPU": 4}, {"CPU": cpus}, [PoolGpu("0", open=False)]),
    ]


def test_a_command_with_one_worker_waits_for_a_gpu_of_the_head():
    verdict, ledger = verdict_for([{"GPU": 1}], two_nodes("bob"), on_head=True)
    assert verdict["obstacle"] == "waits for 1 GPU: leased to bob (n1: GPU 0, 1)"
    assert ledger.claimed == {("n1", "0"), ("n1", "1")}
    assert verdict_for([{"GPU": 1}], two_nodes("bob"))[1].grants == {"a": {("n2", "0"): 1}}


def test_a_job_claims_only_the_gpus_that_it_lacks_and_can_use():
    assert verdict_for([{"GPU": 2}], two_nodes("bob"))[1].claimed == {("n1", "0"), ("n1", "1")}
    verdict, ledger = verdict_for([{"GPU": 1, "CPU": 2}], two_nodes(cpus=1))
    assert verdict["obstacle"] == "waits for 1 GPU and 2 CPU: in use by other clients of Ray"
    assert not ledger.claimed
