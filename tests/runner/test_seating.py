"""The search for seats against trying every way, and the seats that the queue and the broker give."""

import itertools
import random
from collections import Counter

import pytest

from clusterctl.runner.gpus.allocation import PoolGpu, PoolNode
from clusterctl.runner.gpus.ledger import Ledger
from clusterctl.runner.queue import node_seats
from clusterctl.runner.queue.seating import Room, Spot, assign


def request(count, sites=(), role="sampler", **bundle):
    return {"roles": [role], "count": count, "bundle": bundle, "sites": [*sites]}


def is_valid(requests, rooms, spots):
    cpus, cards = Counter(), Counter()
    for one, own in zip(requests, spots, strict=True):
        for room, model in own:
            name = rooms[room].name
            if one["sites"] and not {name, f"{name}:{model}"} & {*one["sites"]}:
                return False
            cpus[room] += one["bundle"]["CPU"]
            cards[room, model] += one["bundle"].get("GPU", 0)
    has_cpus = all(used <= rooms[room].amounts["CPU"] for room, used in cpus.items())
    return has_cpus and all(used <= rooms[room].models.count(model) for (room, model), used in cards.items())


@pytest.mark.parametrize("on_gpus", [True, False])
def test_it_finds_seats_whenever_there_are_any(on_gpus):
    rng, outcomes = random.Random(0), Counter()
    models = "ab" if on_gpus else [""]
    for _ in range(150):
        rooms = [
            Room(f"n{at}", {"CPU": rng.randint(1, 5)}, rng.choices("ab", k=rng.randint(0, 4)))
            for at in range(3)
        ]
        places = [room.name + end for room in rooms for end in (["", ":a", ":b"] if on_gpus else [""])]
        requests = []
        for role in ("sampler", "policy", "critic"):
            size = rng.choice([1, 1, 2])
            bundle = {"CPU": size} | ({"GPU": size} if on_gpus else {})
            requests.append(
                request(rng.randint(1, 2), rng.sample(places, rng.choice([0, 2, 3])), role, **bundle)
            )
        every = [Spot(at, model) for at in range(3) for model in models]
        each = [itertools.combinations_with_replacement(every, one["count"]) for one in requests]
        each = [
            [way for way in ways if is_valid([one], rooms, [way])]
            for one, ways in zip(requests, each, strict=True)
        ]
        found = assign(requests, rooms)
        assert bool(found) == any(is_valid(requests, rooms, way) for way in itertools.product(*each))
        if found:
            assert is_valid(requests, rooms, found) and [*map(len, found)] == [
                one["count"] for one in requests
            ]
        outcomes[bool(found)] += 1
    assert min(outcomes[True], outcomes[False]) > 15


def test_learners_take_the_smallest_node_that_holds_them_all():
    rooms = [Room(name, {"CPU": 64}, [""] * gpus) for name, gpus in (("n1", 2), ("n2", 8), ("n3", 4))]
    _, learners = assign(
        [request(6, CPU=1, GPU=1), request(4, ["n1", "n2", "n3"], "policy", CPU=1, GPU=1)], rooms
    )
    assert {spot.room for spot in learners} == {2}


def test_a_job_that_holds_nothing_yet_keeps_its_seats():
    nodes = {"id1": ("n1", {"CPU": 2}), "id2": ("n2", {"CPU": 2})}
    free, wanted = {node: amounts for node, (_, amounts) in nodes.items()}, [request(1, ["n2"], CPU=2)]
    first = {
        "bundles": [{"CPU": 2}],
        "seats": node_seats.choose(wanted, node_seats.unpromised(nodes, free, [])),
    }
    assert first["seats"] == [{"node": "id2", "cards": []}]
    assert not node_seats.choose(wanted, node_seats.unpromised(nodes, free, [first]))


def test_a_job_waits_for_its_own_model_and_claims_no_other():
    cards = [
        PoolGpu(str(index), open=False, model={"name": name, "memory": 0, "capability": None})
        for index, name in enumerate(["T4", "A100", "T4"])
    ]
    amounts, ledger = {"CPU": 8, "GPU": 3}, Ledger()
    nodes = [PoolNode("id", "n1", True, {}, amounts, amounts, cards)]
    asks = {"queued": 0, "gpus": {"labels": {}, "on_head": False}, "bundles": [{"CPU": 1, "GPU": 1}]}
    first, second = (
        asks | {"id": key, "key": key, "seating": [request(1, ["n1:A100"], CPU=1, GPU=1)]} for key in "ab"
    )
    assert ledger.decide(first, [], nodes, "us", 0) is None
    assert ledger.seats == {"a": [{"node": "id", "cards": ["1"]}]}
    verdict = ledger.decide(second, [first], nodes, "us", 0)
    assert verdict["obstacle"] == "waits for 1 GPU and 1 CPU on n1:A100: in use by a (n1: GPU 1)"
    assert ledger.owned == ledger.claimed == {("id", "1")}
    assert verdict["passable"] and ledger.kept == {("id", "1"): "b"}
