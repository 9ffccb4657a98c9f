"""Several people on one account."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.cli.views import run_tables
from clusterctl.common.config.owner import VARIABLE
from clusterctl.control.runs import lookup, runs
from clusterctl.control.runs.target import Target
from clusterctl.errors import BadInput
from clusterctl.node.jobs import terminal
from tests.control.runs.kit import gate, listed, open_gate, submit
from tests.lab.machine import REPO, until

ANN, BEN = {VARIABLE: "ann"}, {VARIABLE: "ben"}
NAMES = ["gsm", "gsm-eval", "shell"]


@given(
    st.lists(
        st.tuples(st.sampled_from(NAMES), st.sampled_from(["ann", "ben", None]), st.booleans()), max_size=6
    ),
    st.sampled_from([*NAMES, "last", "g", "gsm-", "gsm-e"]),
)
def test_no_word_short_of_an_id_means_a_run_of_another_person(made, text):
    every = []
    for number, (name, owner, shell) in enumerate(made):
        run_id, settings = (
            f"{name}-0101-{number}",
            [terminal.ShellSetting(1).stored()] * (shell and name == "shell"),
        )
        every.append(
            runs.Run(run_id, name, "SUCCEEDED", "", number, None, run_id, True, settings, owner=owner)
        )
    target = Target(None, None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(VARIABLE, "ann")
        patch.setattr(runs, "list_runs", lambda _: every)
        assert [lookup.find(target, run.id) for run in every] == every
        own = [run for run in every if run.owner != "ben"]
        meant = [run for run in own if run.name == text or (text == "last" and not run.settings)]
        try:
            found = lookup.find(target, text)
        except BadInput:
            assert not meant
        else:
            assert found == meant[-1] if meant else found in own and found.id.startswith(text)


def test_waiting_runs_are_listed_last_in_the_order_of_the_queue(capsys):
    made = [("low", "QUEUED", -1, 1), ("resumed", "QUEUED", 0, 9), ("first", "RUNNING", 0, 2)]
    made += [("plain", "QUEUED", 0, 3), ("urgent", "QUEUED", 5, 4), ("done", "SUCCEEDED", 0, 5)]
    run_tables.runs(
        [
            runs.Run(name, name, status, "", 1, None, name, True, priority=priority, queued=queued)
            for name, status, priority, queued in made
        ]
    )
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    assert [row[0] for row in rows] == ["first", "done", "urgent", "plain", "resumed", "low"]
    assert "PRIORITY" in header and "OWNER" not in header


@pytest.mark.slow
def test_a_colleagues_run_is_changed_only_by_its_id_and_with_force(make_lab):
    lab = make_lab(1)
    lab.run("up")
    anns = submit(lab, "true", env=ANN, name="same")["id"]
    bens = submit(lab, gate("end"), "--no-wait", env=BEN, name="same", needs={"cpus": 2})["id"]
    until(lambda: listed(lab)[bens]["status"] == "RUNNING", 180)
    waits = submit(lab, "true", "--no-wait", env=BEN, name="only", needs={"cpus": 2}, priority=7)["id"]
    shown = [(run["owner"], run["priority"]) for run in listed(lab).values()]
    assert shown == [("ann", 0), ("ben", 0), ("ben", 7)]
    assert re.search(rf"{waits} +ben +QUEUED +7 ", lab.run("jobs").stdout)

    assert [lab.json("stop", word, env=ANN)["id"] for word in ("last", "same")] == [anns, anns]
    assert f"ben's run, give its ID: {waits}" in lab.run("stop", "only", "--force", env=ANN, code=2).stderr
    model = "--set", "model.path=run:only"
    assert "matches only your own runs" in lab.run("plan", REPO / "ppo.toml", *model, env=ANN, code=2).stderr
    assert "belongs to ben, and you are ann" in lab.run("stop", waits, env=ANN, code=2).stderr
    assert lab.json("stop", waits, "--force", env=ANN)["status"] == "STOPPED"
    for words in (("rm", anns, waits), ("rm", waits, "--checkpoints"), ("submit", "--resume", waits)):
        assert "add --force" in lab.run(*words, env=ANN, code=2).stderr
    assert [run["status"] for run in listed(lab).values()] == ["SUCCEEDED", "RUNNING", "STOPPED"]

    open_gate(lab, "end")
    assert lab.json("submit", "--resume", waits, "--force", env=ANN)["owner"] == "ann"
    assert lab.json("rm", anns, bens, waits, "--force", env=ANN)["ids"] == [anns, bens, waits]
