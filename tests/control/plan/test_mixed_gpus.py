"""Where the planner puts each role: by `[placement.on]`, and by default on unlike GPUs."""

import json
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from clusterctl.control.engines import locations
from clusterctl.control.jobs import load
from clusterctl.control.plan.planner import for_job
from clusterctl.errors import BadInput
from tests.control.engines import kit
from tests.lab.lab import merged

MODELS = {  # the name, GiB and the compute capability
    "A100": ("NVIDIA A100-SXM4-80GB", 80, 8.0),
    "A10": ("NVIDIA A10", 22, 8.6),
    "4090": ("NVIDIA GeForce RTX 4090", 24, 8.9),
    "T4": ("Tesla T4", 15, 7.5),
    "V100": ("Tesla V100-SXM2-32GB", 32, 7.0),
}
SHORT = {name: short for short, (name, *_) in MODELS.items()}
GRPO = merged(kit.JOB, {"algorithm": {"advantage": "grpo"}})
SFT = {"task": "sft", "model": kit.JOB["model"], "data": kit.JOB["data"]}
EVAL = merged(kit.JOB, {"task": "eval", "data": {"eval": "org/held-out"}})


def node(gpus, **labels):
    """`gpus` is like "2 A100, 1 T4"."""
    counts = {short: int(number) for number, short in map(str.split, gpus.split(","))}
    models = [
        {"name": name, "count": counts[short], "memory": f"{gib}GiB", "capability": capability}
        for short, (name, gib, capability) in MODELS.items()
        if short in counts
    ]
    least = min(MODELS[short][1] for short in counts)
    return {"gpus": sum(counts.values()), "gpu_memory": f"{least}GiB", "gpu_models": models, "labels": labels}


LAB = kit.inventory(
    node("2 A100", rack="a"),
    node("4 4090", rack="a"),
    node("2 A10", rack="b"),
    node("1 4090, 2 T4", rack="b"),
)


def seats(launch, nodes):
    """For each role, the node and the model of each GPU that the queue would give it on an idle cluster."""
    found = {"learners": [], "engines": [], "critics": []}
    for request, spots in zip(launch.seating, locations.assign(launch.seating, nodes), strict=True):
        roles = {"learners": "policy", "engines": "sampler"}
        held = [role for role, part in roles.items() if part in request["roles"]] or ["critics"]
        for role in held * ("driver" not in request["roles"]):
            gpus = [(nodes[spot.room].name, SHORT.get(spot.model, "")) for spot in spots]
            found[role] += gpus * int(request["bundle"].get("GPU", 1))
    return found


def where(cluster, job=GRPO, on=None, **changes):
    """As in {"learners": "4 n2 4090", "engines": "2 n1 A100, 2 n3 A10"}."""
    plan = kit.planned(cluster, merged(job, {"placement": {"on": on}} if on else {}), **changes)
    assert plan.fits, plan.problems
    return {
        role: ", ".join(
            f"{count} {name} {model}".strip() for (name, model), count in sorted(Counter(gpus).items())
        )
        for role, gpus in seats(plan.launch, plan.capacity.nodes).items()
        if gpus
    }


def test_the_largest_set_of_like_gpus_learns_and_the_rest_sample():
    assert where(LAB) == {"learners": "4 n2 4090", "engines": "2 n1 A100, 2 n3 A10, 1 n4 4090, 2 n4 T4"}
    notes = "\n".join(kit.planned(LAB, GRPO).notes)
    assert "the GPUs are not alike" in notes and 'placement.mode = "split"' in notes
    assert "engines on GPUs without bf16 sample in fp32" in notes


def test_like_gpus_are_left_to_ray():
    plan = kit.planned(kit.inventory(node("2 A100"), node("2 A100") | {"gpu_models": []}), GRPO)
    layout = plan.launch.job.placement
    assert (layout.mode, layout.learners, layout.on.given, plan.launch.seating) == ("shared", 4, {}, [])


def test_without_models_the_memory_tells_gpus_apart():
    cluster = kit.inventory(2, {"gpus": 4, "gpu_memory": "24GiB"}, {"gpus": 4, "gpu_memory": "23GiB"})
    assert where(cluster) == {"learners": "4 n2, 4 n3", "engines": "2 n1"}


def test_the_jobs_own_keys_stay():
    assert where(LAB, placement={"mode": "shared"}) == {"learners": "4 n2 4090", "engines": "4 n2 4090"}
    assert where(LAB, placement={"learners": 2}) == {"learners": "2 n2 4090", "engines": "2 n2 4090"}
    found = where(LAB, placement={"learners": 8, "engines": 1})
    assert sum(int(part.split()[0]) for part in found["learners"].split(", ")) == 8
    assert kit.planned(LAB, GRPO, placement={"learners": 8}).launch.job.train.precision == "fp32"


def test_a_set_that_cannot_hold_the_model_neither_learns_nor_samples(tmp_path):
    cluster = kit.inventory(node("4 A100"), node("8 T4"), node("2 4090"))
    model = {"path": kit.model_folder(tmp_path, "7B")}
    assert where(cluster, model=model) == {"learners": "4 n1 A100", "engines": "2 n3 4090"}
    notes = kit.planned(cluster, GRPO, model=model).notes
    assert "no learners on n2: 8 x Tesla T4, where the job does not fit as well" in notes


def test_the_memory_is_held_against_each_roles_own_gpus(tmp_path):
    cluster = kit.inventory(node("4 A100"), node("4 4090"), node("1 T4"))

    def plan(learners, engines):
        layout = {"on": {"learners": learners, "engines": engines}}
        model = {"path": kit.model_folder(tmp_path, "7B")}
        return kit.planned(cluster, GRPO, model=model, placement=layout, train={"zero_stage": 3})

    assert plan("n1", "n2").fits and not plan("n1", "n2").tight
    assert "but n2's have 24.0 GiB" in plan("n2", "n1").problems[0]
    assert "take 28.4 GiB on each GPU, but n3's have 15.0 GiB" in plan("n1", "n3").problems[0]  # in fp32


def test_gpus_that_vllm_cannot_use_do_not_sample_with_it():
    cluster = kit.inventory(node("4 A100"), node("2 V100"), runtime={"python": "/env/bin/python"})
    assert where(cluster) == {"learners": "4 n1 A100", "engines": "4 n1 A100"}
    assert "too old for vLLM, so not used: n2: 2 x Tesla V100-SXM2-32GB" in kit.planned(cluster, GRPO).notes
    assert where(cluster, rollout={"backend": "transformers"})["engines"] == "2 n2 V100"
    assert where(cluster | {"runtime": {"preset": "builtin"}})["engines"] == "2 n2 V100"  # it has no vLLM
    assert (
        "will not start on n2" in kit.planned(cluster, GRPO, placement={"on": {"engines": "n2"}}).problems[0]
    )


def test_learners_have_one_precision():
    cluster = kit.inventory(node("2 A100"), node("4 T4"))
    assert kit.planned(cluster, GRPO).launch.job.train.precision == "fp32"
    assert where(cluster, train={"precision": "bf16"}) == {"learners": "2 n1 A100", "engines": "4 n2 T4"}


def test_with_lora_no_engine_in_fp32_joins_those_that_take_the_adapter():
    lora = merged(GRPO, {"train": {"lora_rank": 8}})
    assert "T4" not in where(LAB, lora)["engines"]
    assert "T4" in where(LAB, lora, train={"precision": "fp32"})["engines"]
    assert where(LAB, lora, {"learners": "n1", "engines": "T4"})["engines"] == "2 n4 T4"
    [problem] = kit.planned(LAB, lora, placement={"on": {"engines": "n4"}}).problems
    assert "merged weights on GPUs without bf16 (n4: 2 x Tesla T4)" in problem


def test_gpus_that_no_learner_takes_sample():
    found = where(kit.inventory(node("3 A100"), node("1 A10")))
    assert found == {"learners": "2 n1 A100", "engines": "1 n1 A100, 1 n2 A10"}


def test_only_its_own_gpus_must_admit_two_processes():
    cluster = kit.capacity_of(kit.inventory(2, 2))
    cluster.nodes[1] = replace(cluster.nodes[1], exclusive=True)
    for name, mode in (("n1", "shared"), ("n2", "split")):
        job = merged(GRPO, {"placement": {"on": {"learners": name, "engines": name}}})
        plan = for_job(load.make(job, (), Path("/nonexistent"), "job.toml", ship=False), cluster)
        assert plan.fits and plan.launch.job.placement.mode == mode


def test_a_selector_may_name_a_node_that_is_down():
    cluster = kit.capacity_of(LAB)
    del cluster.nodes[2]

    def plan(engines):
        job = merged(GRPO, {"placement": {"on": {"learners": "n1", "engines": engines}}})
        return for_job(load.make(job, (), Path("/nonexistent"), "job.toml", ship=False), cluster, resume=True)

    assert plan(["n2", "n3"]).launch.job.placement.on.engines == ["n2"]
    with pytest.raises(BadInput, match="not alive: n3"):
        plan("A10")


def test_where_ray_chooses_the_gpus_unlike_ones_count_as_the_least():
    cluster = merged(LAB, {"cluster": {"address": "http://head:8265"}})
    assert {*kit.capacity_of(cluster).nodes[3].known_gpus} == {("mixed", 15 << 30, 7.5)}
    assert kit.planned(
        cluster, GRPO, placement={"on": {"engines": "4090"}}
    ).launch.job.placement.on.engines == ["n2"]


@pytest.mark.parametrize(
    ("on", "learners", "engines"),
    [
        ({"learners": ["n1"], "engines": ["n[2-3]"]}, "2 n1 A100", "4 n2 4090, 2 n3 A10"),
        ({"learners": "n3", "engines": "n1,n2"}, "2 n3 A10", "2 n1 A100, 4 n2 4090"),
        ({"learners": ["rack=a", "gpu=A100"], "engines": ["rack=b", "A10"]}, "2 n1 A100", "2 n3 A10"),
        ({"learners": ["a10"], "engines": ["rtx-4090"]}, "2 n3 A10", "4 n2 4090, 1 n4 4090"),
        ({"learners": ["n4", "gpu=4090"], "engines": ["n4:T4"]}, "1 n4 4090", "2 n4 T4"),
        ({"learners": ["n1"], "engines": ["*A100*"]}, "2 n1 A100", "2 n1 A100"),
        ({"learners": ["n2"]}, "4 n2 4090", "2 n1 A100, 2 n3 A10, 1 n4 4090, 2 n4 T4"),
        ({"engines": ["n2", "n4", "n3"]}, "2 n1 A100", "4 n2 4090, 2 n3 A10, 1 n4 4090, 2 n4 T4"),
    ],
)
def test_selectors(on, learners, engines):
    assert where(LAB, on=on) == {"learners": learners, "engines": engines}


def test_a_selector_for_critics_gives_them_ranks_of_their_own():
    found = where(LAB, kit.JOB, {"learners": "n2", "critics": "A100", "engines": "A10"})
    assert found == {"learners": "4 n2 4090", "critics": "2 n1 A100", "engines": "2 n3 A10"}


def test_an_engine_has_like_gpus():
    layout = {"tensor_parallel": 2}
    assert where(LAB, on={"learners": "n1", "engines": "n4"}, placement=layout)["engines"] == "2 n4 T4"
    cluster = kit.inventory(node("2 A100"), node("1 4090, 1 A10"))
    plan = kit.planned(cluster, GRPO, placement=layout | {"on": {"engines": "n2"}})
    assert "each of one GPU model on one node" in plan.problems[0]


def test_on_cpus_nodes_are_chosen_by_name_and_label():
    cluster = kit.inventory(*({"gpus": 0, "cpus": 4, "labels": {"rack": rack}} for rack in "aabb"))
    assert where(cluster, on={"learners": "rack=b", "engines": "n1"}) == {
        "learners": "1 n3, 1 n4",
        "engines": "1 n1",
    }
    assert where(cluster, on={"learners": "n[23]"}) == {"learners": "1 n2, 1 n3", "engines": "1 n2, 1 n3"}
    few = {"learners": 4, "engines": 1, "cpus": 1}
    assert where(cluster, on={"engines": "rack=a"}, placement=few)["learners"] == "2 n3, 2 n4"


def test_sft_and_eval_take_what_they_have_a_use_for():
    assert where(LAB, SFT) == {"learners": "4 n2 4090"}
    assert where(LAB, SFT, {"learners": "A100"}) == {"learners": "2 n1 A100"}
    assert where(LAB, EVAL) == {"engines": "2 n1 A100, 4 n2 4090, 2 n3 A10, 1 n4 4090, 2 n4 T4"}
    assert where(LAB, EVAL, {"learners": "n1", "engines": "T4"}) == {"engines": "2 n4 T4"}
    assert where(LAB, EVAL, {"learners": "n1"}) == {"engines": "2 n1 A100"}


def test_a_driver_is_seated_with_the_roles():
    driver = {"gpus": 1, "labels": {"rack": "b"}}
    found = where(LAB, on={"learners": "n3", "engines": "n4"}, driver=driver, placement={"learners": 2})
    assert found["learners"] == "2 n3 A10" and sum(int(one[0]) for one in found["engines"].split(", ")) == 2


@pytest.mark.parametrize(
    ("job", "layout", "said"),
    [
        (
            GRPO,
            {"on": {"learners": "H100"}},
            "the nodes are n1, n2, n3, n4, and the models are NVIDIA A100-SXM4",
        ),
        (GRPO, {"on": {"engines": "rack=c"}}, '"rack=c" matches nothing; the labels are rack=a, rack=b'),
        (GRPO, {"on": {"engines": ["n1", "gpu=T4"]}}, "which leaves no GPU (the cluster has n1: 2 x NVIDIA"),
        (GRPO, {"on": {"engines": "n1,"}}, '"" matches no node'),
        (GRPO, {"on": {"engines": []}}, "is empty; name a node"),
        (GRPO, {"on": {"engines": "T4"}, "device": "cpu"}, "leaves no node for a job on CPUs"),
        (GRPO, {"on": {"learners": "n1", "engines": "n2"}, "mode": "shared"}, "nothing in common"),
        (GRPO, {"on": {"critics": "n1"}}, '"grpo" has no critic'),
        (kit.JOB, {"on": {"critics": "n1"}, "critics": 0}, "placement.critics = 0 keeps the critic"),
        (SFT, {"on": {"engines": "n1"}}, "has only learners"),
        (GRPO | {"engine": "verl"}, {"on": {"learners": "n1"}}, "only for the built-in trainer: verl"),
        (
            GRPO | {"engine": "openrlhf"},
            {"on": {"learners": "n1"}},
            "only for the built-in trainer: openrlhf",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(job, layout, said):
    with pytest.raises(BadInput) as refusal:
        kit.planned(LAB, job, placement=layout)
    assert said in str(refusal.value)


def test_the_installed_command_plans_offline_and_exports_no_selector(tmp_path):
    job = merged(GRPO, {"placement": {"on": {"learners": ["gpu=A100"], "engines": ["rack=b"]}}})
    plan = json.loads(
        kit.run(tmp_path, "plan", "job.toml", "--offline", "--json", job=job, inventory=LAB).stdout
    )
    assert [group["nodes"] for group in plan["groups"]] == [{"n3": 2, "n4": 3}, {"n1": 2}]
    said = kit.run(tmp_path, "plan", "job.toml", "--offline", "--set", "placement.learners=4", code=2).stderr
    assert "on the nodes allowed for it (n1: 2 x NVIDIA A100-SXM4-80GB, with 64 CPUs)" in " ".join(
        said.split()
    )
    assert (
        "cannot be exported" in kit.run(tmp_path, "export", "kuberay", "job.toml", "--image=a", code=2).stderr
    )


def random_selector(rng, gpus):
    """Returns a selector that some GPU matches, and all the GPUs that do."""
    name, rack, model = rng.choice(gpus)
    other = rng.choice(gpus)[0]
    selector, matches = rng.choice(
        [
            ([name, other], lambda gpu: gpu[0] in (name, other)),
            ([f"n[1-{name[1]}]"], lambda gpu: gpu[0] <= name),
            ([f"rack={rack}"], lambda gpu: gpu[1] == rack),
            ([model], lambda gpu: gpu[2] == model),
            ([f"gpu={model}", f"rack={rack}"], lambda gpu: gpu[1:] == (rack, model)),
        ]
    )
    return selector, {(gpu[0], gpu[2]) for gpu in filter(matches, gpus)}


@pytest.mark.parametrize("seed", range(60))
def test_no_role_of_any_layout_gets_a_gpu_that_its_selector_does_not_match(seed):
    rng, nodes, gpus = random.Random(seed), [], []
    for number in range(1, rng.randint(3, 6)):
        rack, models = rng.choice("ab"), rng.sample(["A100", "A10", "4090", "T4"], rng.choice([1, 1, 2]))
        counts = {model: rng.choice([1, 2, 4]) for model in models}
        nodes.append(node(",".join(f"{count} {model}" for model, count in counts.items()), rack=rack))
        gpus += [(f"n{number}", rack, model) for model in Counter(counts).elements()]
    chosen = {
        role: random_selector(rng, gpus) for role in rng.sample(["learners", "engines", "critics"], seed % 4)
    }
    layout = {"on": {role: selector for role, (selector, _) in chosen.items()}}
    layout |= rng.choice([{}, {}, {"mode": "split"}, {"tensor_parallel": 2}, {"learners": 2}, {"engines": 1}])
    plan = kit.planned(kit.inventory(*nodes), placement=layout, recovery={"shrink": seed % 3 == 0})
    if plan.outcome.verdict == "never":
        assert "on the nodes allowed for it" in plan.problems[0] and chosen
        return
    for launch in [plan.launch, *plan.launch.smaller]:
        placed = launch.job.placement
        found = seats(launch, plan.capacity.nodes) if launch.seating else {}
        assert found or not (chosen or len({model for *_, model in gpus}) > 1)
        assert all(set(found[role]) <= allowed and found[role] for role, (_, allowed) in chosen.items())
        if found:
            sizes = placed.learners, placed.engines * placed.tensor_parallel, placed.critics
            assert tuple(map(len, found.values())) == sizes
            apart = found["learners"] + found["critics"] + found["engines"] * (placed.mode == "split")
            assert Counter(apart) <= Counter((name, model) for name, _, model in gpus)
    kept = {key: value for key, value in layout.items() if key != "on"}
    assert kept.items() <= plan.launch.job.placement.model_dump().items()


@pytest.mark.parametrize("selector", [4090, [4090]])
def test_a_model_that_is_a_number_needs_no_quotes(selector):
    assert where(LAB, on={"learners": selector}) == where(LAB, on={"learners": "4090"})


def test_the_notes_name_no_gpus_for_a_job_on_cpus_and_say_where_bf16_is_emulated():
    def notes(**changes):
        return kit.planned(LAB, GRPO, **changes).notes

    assert "learners on n1" in notes(placement={"device": "cpu", "on": {"learners": "n1"}})
    emulated = 'train.precision is "bf16", which is only emulated, and slow, on n4: 2 x Tesla T4'
    assert emulated in notes(placement={"on": {"learners": "T4"}}, train={"precision": "bf16"})
