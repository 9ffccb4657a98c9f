"""The ZeRO stage, the pass and the layout that a plan chooses, and the traffic that it counts."""

import copy
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.common.config.inventory import Inventory
from clusterctl.control.jobs import load
from clusterctl.control.plan import links, render
from clusterctl.control.submit import submit
from clusterctl.errors import BadInput
from clusterctl.node import paths
from clusterctl.node.checks import link_speeds
from tests.control.engines import kit
from tests.control.engines.kit import advised, inventory
from tests.lab.lab import merged

GRPO = merged(kit.JOB, {"algorithm": {"advantage": "grpo"}, "rollout": {"samples": 8}})
LORA = {"lora_rank": 16}


def with_gpus(*counts, gbps=None, memory="24GiB"):
    link = {"link_gbps": gbps} if gbps else {}
    return inventory(*({"gpus": count, "gpu_memory": memory} | link for count in counts))


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    def plan(cluster, size="1.5B", **changes):
        job = merged(GRPO, {"model": {"path": kit.model_folder(folder, size)}})
        return kit.planned(cluster, job, **changes)

    return plan


def spec(plan):
    loaded = load.make(copy.deepcopy(GRPO), (), Path("/nonexistent"), "job.toml", ship=False)
    return submit.run_spec(loaded, plan.launch, "run", "/runs", None, {"inputs": {}})


def stage(plan):
    return spec(plan)["job"]["train"]["zero_stage"]


@pytest.mark.parametrize(
    ("cluster", "size", "changes", "expected"),
    [
        (with_gpus(4, 4), "1.5B", {}, 1),
        (with_gpus(1), "0.5B", {}, 2),
        (with_gpus(8, memory="80GiB"), "1.5B", {"train": {"precision": "fp32"}}, 0),
        (with_gpus(8, memory="80GiB"), "1.5B", {"train": {"precision": "fp32", "offload": True}}, 1),
        (with_gpus(8, 8, memory="48GiB"), "7B", {"algorithm": {"kl_coef": 0.0}}, 2),
        (with_gpus(8, 8), "7B", {}, 3),
        (with_gpus(4, 4), "7B", {"train": LORA}, 1),
        (with_gpus(4, 4), "1.5B", {"train": {"zero_stage": 3}}, 3),
        (with_gpus(2, memory="6GiB"), "7B", {"train": LORA, "model": {"quantization": "nf4"}}, 1),
    ],
)
def test_the_stage_is_the_first_that_fits(planned, cluster, size, changes, expected):
    plan = planned(cluster, size, **changes)
    assert stage(plan) == plan.demand.workload.zero_stage == expected


def test_a_higher_stage_is_explained(planned):
    notes = planned(with_gpus(8, 8), "7B").notes
    assert any(
        note.startswith("train.zero_stage = 3: by the estimate, stage 2 does not fit") for note in notes
    )


def test_a_model_of_unknown_size_leaves_the_stage_to_the_run():
    plan = kit.planned(with_gpus(4, 4), GRPO, model={"path": "node:/models/large"})
    assert stage(plan) is None and "The run raises it if memory is short" in "".join(plan.notes)
    assert render.document(plan)["network"] == {"bytes": None, "seconds": None}


def test_each_smaller_layout_has_a_stage_of_its_own(planned):
    plan = planned(with_gpus(4, 4, memory="80GiB"), "7B", recovery={"shrink": True})
    stages = [stage(plan), *(layout["zero_stage"] for layout in spec(plan)["smaller"])]
    assert stages == sorted(stages) and stages[0] < stages[-1]


def test_other_trainers_keep_their_defaults(planned):
    assert "--ds.zero_stage 2" in " ".join(planned(inventory(8), engine="openrlhf").demand.command)
    usual, resharded = (planned(inventory(8), engine="verl", train=keys) for keys in ({}, {"zero_stage": 3}))
    assert usual.demand.command == resharded.demand.command


def test_two_learners_send_five_bytes_a_parameter_each(planned):
    plan = planned(with_gpus(1, 1, gbps=100), "0.5B")
    wire, sent = render.document(plan)["network"], 5 * plan.shape.parameters
    assert wire == pytest.approx({"bytes": 2 * sent, "seconds": 8 * sent / 100e9}, rel=0.02)
    assert render.document(planned(with_gpus(8), "0.5B"))["network"] == {"bytes": 0, "seconds": 0}


def test_over_a_slow_link_the_learners_keep_to_one_node(planned):
    plan = planned(with_gpus(2, 4, 2, gbps=1), "0.5B", train={"batch": 128})
    layout = plan.launch.job.placement
    assert (layout.mode, layout.learners, layout.engines) == ("split", 4, 4)
    assert plan.traffic.bytes < plan.shape.parameters and not plan.change
    assert "the learners stay on one node" in "".join(plan.notes)


@pytest.mark.parametrize(
    ("cluster", "changes"),
    [
        (with_gpus(4, 4), {}),  # its speed is only assumed
        (with_gpus(4, 4, gbps=40), {}),
        (with_gpus(4, 4, gbps=1), {"placement": {"learners": 8}}),
        (with_gpus(4, 4, gbps=1), {"placement": {"link_gbps": 100}}),
    ],
)
def test_otherwise_all_gpus_learn_and_the_advice_gives_what_it_says(planned, cluster, changes):
    plan = planned(cluster, **changes)
    assert plan.launch.job.placement.learners == 8
    followed = planned(cluster, settings=advised(plan.lighter), **changes)
    assert followed.fits and followed.traffic.bytes == plan.lighter.traffic.bytes < plan.traffic.bytes / 10


def linked(*speeds):
    return inventory(*({"gpus": 4, "gpu_memory": "24GiB"} | ({"link_gbps": s} if s else {}) for s in speeds))


def learners_as_drawn(plan):
    groups = render.document(plan)["groups"]
    return {node for group in groups if "policy" in group["roles"] for node in group["nodes"]}


def test_the_one_node_of_the_learners_is_drawn_and_asked_for(planned):
    plan = planned(with_gpus(2, 6, gbps=1))
    layout = plan.launch.job.placement
    assert learners_as_drawn(plan) == {"n2"} and layout.on.learners == ["n2"] and plan.launch.seating
    assert (layout.learners, layout.engines) == (4, 4)


def test_a_job_that_shrinks_is_tied_to_no_node(planned):
    layout = planned(with_gpus(4, 4, gbps=1), recovery={"shrink": True}).launch.job.placement
    assert (layout.mode, layout.learners, layout.engines, layout.on.given) == ("split", 4, 4, {})


@pytest.mark.parametrize("slow", range(3))
def test_a_slow_node_is_avoided_or_counted_wherever_it_is_listed(planned, slow):
    cluster = linked(*(1 if node == slow else 100 for node in range(3)))
    plan = planned(cluster)
    assert (
        learners_as_drawn(plan)
        == {*plan.launch.job.placement.on.learners}
        == {"n1", "n2", "n3"} - {f"n{slow + 1}"}
    )
    assert plan.traffic.link.gbps == 100
    assert planned(cluster, placement={"learners": 8}).traffic.link.gbps == 1  # Ray chooses its nodes


def test_one_link_that_is_known_to_be_slow_is_enough(planned):
    assert len(learners_as_drawn(planned(linked(1, None)))) == 1
    assert "not known for n2" in str(planned(linked(10, None)).traffic.link)
    assert planned(linked(100, None)).traffic.link == links.ASSUMED


def test_wider_engines_are_chosen_before_any_advice(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(kit.qwen(5120, 64, 40, 8, 27648, 152064, False)))
    plan = kit.planned(inventory(8, 8), GRPO, model={"path": str(tmp_path)})
    assert plan.fits and not plan.tight and plan.launch.job.placement.tensor_parallel == 2


def test_a_mode_that_the_job_sets_stays(planned):
    layout = planned(with_gpus(4, 4, gbps=0.1), placement={"mode": "shared"}).launch.job.placement
    assert (layout.mode, layout.learners) == ("shared", 4)


def test_learners_that_fit_only_across_nodes_stay_there_with_a_warning(planned):
    plan = planned(with_gpus(4, 4, 4, 4, gbps=10), "7B")
    assert plan.launch.job.placement.learners == 16
    assert any("every pass gathers all weights" in warning for warning in plan.warnings)
    assert "every pass" not in "".join(planned(with_gpus(4, 4, 4, 4, gbps=200), "7B").warnings)


def test_where_every_pass_is_sent_passes_are_made_larger(planned):
    fixed = {"train": {"zero_stage": 2}, "placement": {"learners": 4}}
    slow, fast = (planned(with_gpus(2, 2, gbps=gbps, memory="48GiB"), **fixed) for gbps in (1, 400))
    assert slow.launch.job.train.gradient_checkpointing and not fast.launch.job.train.gradient_checkpointing
    assert slow.traffic.bytes < fast.traffic.bytes / 2


@settings(max_examples=25)
@given(
    counts=st.lists(st.integers(1, 4), min_size=1, max_size=3),
    gbps=st.sampled_from([None, 0.1, 10]),
    train=st.fixed_dictionaries({}, optional={"zero_stage": st.integers(0, 3), "lora_rank": st.just(8)}),
    placement=st.fixed_dictionaries({}, optional={"mode": st.sampled_from(["shared", "split"])}),
    device=st.sampled_from(["cuda", "cpu"]),
)
def test_a_key_that_the_job_sets_is_never_changed(planned, counts, gbps, train, placement, device):
    placement |= {"device": device}
    plan = planned(with_gpus(*counts, gbps=gbps), "0.5B", train=train, placement=placement)
    job = plan.launch.job.model_dump()
    assert train.items() <= job["train"].items() and placement.items() <= job["placement"].items()
    assert not plan.fits or len(counts) > 1 or plan.traffic.bytes == 0


def test_a_links_speed_comes_from_the_best_source(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    paths.node_dir("lab", "n1").mkdir(parents=True)

    def after(**speeds):
        found = {
            name: {"ip": name, "reported": pair[0], "measured": pair[1]} for name, pair in speeds.items()
        }
        link_speeds.store("lab", "n1", found)
        cluster = Inventory.model_validate(inventory(0, 0, 0, {"link_gbps": 2.5}))
        known = links.of_nodes(cluster, link_speeds.read("lab", "n1"))
        return [links.slowest(known, [name]).gbps for name in cluster.nodes]

    assert after(n1=(10, 0), n2=(100, 0), n3=(0, 0), n4=(10, 0)) == [10, 100, links.ASSUMED.gbps, 2.5]
    assert after(n1=(10, 0.1), n2=(100, 20), n3=(0, 20), n4=(10, 9)) == [0.1, 100, 20, 2.5]
    assert after(n1=(10, 0), n3=(25, 0)) == [0.1, 100, 25, 2.5]


def test_a_speed_of_nothing_is_refused(planned):
    with pytest.raises(BadInput, match=r"placement\.link_gbps"):
        planned(with_gpus(4, 4), placement={"link_gbps": 0})
