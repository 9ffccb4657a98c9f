"""Single cases of a run with several histories, on the nodes of the model in test_state_machine_heads.py."""

import shutil

import pytest

from clusterctl.control.jobs import run_sources
from clusterctl.errors import BadInput, Error
from clusterctl.node.runs import run_models
from tests.control.runs.test_state_machine_heads import Copier, latest_in, world  # noqa: F401  (a fixture)

RUN = "run0"


@pytest.fixture
def nodes(world):  # noqa: F811
    """A run is live on n1. n2 has a backup of its step 1, and n3 of its step 2."""
    world.submit()
    for node in world.nodes[1:]:
        world.follow(Copier(RUN, world.leader, node, None))
        world.save()
    return world


def move_head(nodes, to, off=()):
    nodes.restart_head()
    for node in nodes.nodes:
        node.is_on, node.boots = node.name not in off, node.boots + 1
    nodes.up(next(node for node in nodes.nodes if node.name == to))


def resume(nodes):
    nodes.start(RUN, after=nodes.cluster.find_resumable(RUN).submission)


def steps_on_the_head(nodes):
    return [int(path.name[5:]) for path in (nodes.root / RUN).glob("checkpoints/*")]


def test_a_damaged_backup_is_passed_over_and_kept(nodes):
    [weights] = nodes.nodes[2].runs.glob(".copies/*/checkpoints/*/weights")
    weights.write_text("9" * weights.stat().st_size)
    move_head(nodes, "n2", off=["n1"])
    with pytest.raises(Error, match="damaged"):
        nodes.cluster.fetch(RUN, nodes.disk / "fetched")
    nodes.cluster.find_resumable(RUN)
    assert steps_on_the_head(nodes) == [1] and weights.exists()


def test_a_resume_that_saves_nothing_hides_no_steps_of_the_lost_head(nodes):
    move_head(nodes, "n2", off=["n1"])
    resume(nodes)
    nodes.end("FAILED")
    assert steps_on_the_head(nodes) == [2]
    move_head(nodes, "n2")
    nodes.cluster.find_resumable(RUN)
    assert steps_on_the_head(nodes) == [3]


def test_a_finished_history_goes_only_by_its_own_name_or_by_force(nodes):
    nodes.end("SUCCEEDED")
    model = latest_in(nodes.root / RUN, "model")
    move_head(nodes, "n2", off=["n1"])
    resume(nodes)
    nodes.save()
    nodes.end("STOPPED")
    move_head(nodes, "n2")
    with pytest.raises(BadInput, match=f"{RUN}@n1 is an earlier one, and is SUCCEEDED"):
        nodes.cluster.rm(RUN)
    with pytest.raises(BadInput, match=f"to resume the latest history, name {RUN}"):
        nodes.cluster.find_resumable(f"{RUN}@n1")
    assert nodes.fetch(f"{RUN}@n1") == (model, model)

    nodes.cluster.rm(RUN, checkpoints=True)
    assert nodes.held(RUN, nodes.nodes) == {0, model} and nodes.cluster.find(RUN).status == "STOPPED"
    nodes.cluster.rm(RUN, force=True)
    assert not nodes.held(RUN, nodes.nodes) and not nodes.cluster.jobs()


def test_a_run_and_its_earlier_history_can_be_named_together(nodes):
    move_head(nodes, "n2", off=["n1"])
    resume(nodes)
    nodes.end("SUCCEEDED")
    move_head(nodes, "n1")
    nodes.cluster.rm([RUN, f"{RUN}@n1"])
    assert not nodes.held(RUN, nodes.nodes) and not nodes.cluster.jobs()


def test_a_run_that_the_head_loses_while_it_is_up_is_found_in_its_backup(nodes):
    nodes.end("STOPPED")
    shutil.rmtree(nodes.root / RUN)
    nodes.cluster.find_resumable(RUN[:-1])
    assert steps_on_the_head(nodes) == [2]


def test_the_model_of_a_run_on_a_former_head_is_brought_to_the_head(nodes):
    nodes.end("SUCCEEDED")
    (nodes.root / RUN / "model/config.json").write_text("{}")
    model = latest_in(nodes.root / RUN, "model")
    move_head(nodes, "n2")
    target = nodes.cluster.target()
    [saved] = target.store.remote(run_models.saved)(RUN)
    run_sources.snapshot(target, {"run": RUN, "model": saved, "path": f"{target.snapshots_dir}/{RUN}/final"})
    assert latest_in(nodes.leader.runs.parent, f"inputs/{run_models.SNAPSHOTS}/{RUN}/final") == model
