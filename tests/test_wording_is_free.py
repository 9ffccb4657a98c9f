"""Behaviour follows types and fields, so any message can be reworded. Markers in logs cannot."""

import json
import pickle
from math import inf
from unittest.mock import MagicMock

import pytest

from clusterctl.common.config.load import validate
from clusterctl.common.config.ppo import PpoJob
from clusterctl.common.runfolder import protocol
from clusterctl.control.cluster import doctor
from clusterctl.control.convert.scripts import launch, translate
from clusterctl.control.convert.scripts.imported import Imported
from clusterctl.control.runs import comparison
from clusterctl.control.runs.failures import FailureKind, first_cause
from clusterctl.control.runs.store import DamagedFile
from clusterctl.control.runtimes import gpu_choice, resolver
from clusterctl.control.ssh.diagnose import Unreachable
from clusterctl.errors import BadInput, BadSetting, Error
from clusterctl.node import RefusalWithFix
from clusterctl.node.agent import server
from clusterctl.node.files import listing
from clusterctl.node.gpus import nvidia_smi
from clusterctl.node.jobs import terminal
from clusterctl.node.runs import prune, working_copy
from clusterctl.runner.queue import recovery, turn
from clusterctl.runner.queue.admission import Obstacle, WaitReason


@pytest.mark.parametrize(
    ("obstacle", "shrinks"),
    [
        (Obstacle(WaitReason.EARLIER_JOB, "any words"), False),
        (Obstacle(WaitReason.RESOURCES, "waits behind a closed door"), True),
    ],
)
def test_only_the_first_job_in_line_shrinks(monkeypatch, obstacle, shrinks):
    shrink = MagicMock()
    monkeypatch.setattr(recovery, "_shrink", shrink)
    monkeypatch.setattr(recovery, "_nodes", lambda: ({}, "n2"))
    place = MagicMock()
    place.wait.side_effect = [obstacle, None]
    spec = {"bundles": [{"GPU": 1}], "job": {"placement": {"timeout": -1}}}

    recovery._wait(spec, MagicMock(), place, inf, inf)

    assert shrink.called == shrinks


@pytest.mark.parametrize(("reason", "is_shown"), [(WaitReason.BROKER, False), (WaitReason.RESOURCES, True)])
def test_a_short_wait_for_the_broker_is_not_shown(monkeypatch, reason, is_shown):
    ticket = MagicMock(seats=[])
    ticket.obstacle.side_effect = [Obstacle(reason, "any words"), None]
    monkeypatch.setattr(turn, "Ticket", lambda *_: ticket)
    monkeypatch.setattr(turn, "POLL_SECONDS", 0)
    folder = MagicMock(state={"queued": 0, "message": ""})
    folder.stop_asked.return_value = None

    turn.QueuePlace({"id": "run", "bundles": [{"CPU": 1}], "job": {}}, folder).wait()

    assert folder.record.called == is_shown


def test_only_a_damaged_job_file_counts_as_missing(monkeypatch):
    errors = [DamagedFile("any words"), Error("the link is damaged")]
    monkeypatch.setattr(comparison, "read_json", MagicMock(side_effect=errors))

    assert comparison.stored_job(None, "run") == {}
    with pytest.raises(Error, match="the link"):
        comparison.stored_job(None, "run")


@pytest.mark.parametrize(
    ("text", "is_command"),
    [
        ('{"job":{"engine":"command"}}', True),
        (json.dumps({"job": {"engine": "builtin", "env": {"engine": "command"}}}), False),
        ('{"job": {"eng', True),
        ("[]", False),
        ("", False),
    ],
)
def test_prune_reads_the_engine_from_the_job(text, is_command):
    assert prune._may_be_command(text) == is_command


def test_the_markers_of_stored_runs_are_still_read():
    assert terminal.is_shell(["shell.gpus=2"])
    assert terminal.is_shell([terminal.ShellSetting(0).stored()])
    assert not terminal.is_shell(["name=shell.gpus=2"])

    stuck = "warning: stuck: any words"
    assert first_cause([stuck]).kind is FailureKind.STUCK
    assert first_cause([stuck, "note: it makes progress again"]) is None
    assert first_cause(["MemoryError", "warning: any words; starting it again (1 of 1)"]) is None

    assert protocol.REFUSED == "clusterctl refused: "
    assert terminal.LISTENING == "the shell listens at "


def test_an_unreadable_file_is_marked_apart_from_its_reason():
    assert working_copy._is_unreadable(listing._unreadable("Permission denied") | {"reason": "any words"})
    assert not working_copy._is_unreadable(listing._omitted("it cannot be read"))


@pytest.mark.parametrize(
    ("output", "advice"),
    [
        ("Failed to initialize NVML: Driver/library version mismatch", "kernel module"),
        ("Unable to determine the device handle for GPU 0000:3B:00.0", "Xid errors"),
        ("Something else", "install or load"),
    ],
)
def test_a_drivers_repair_follows_the_kind_of_its_failure(output, advice):
    assert advice in gpu_choice.driver_fix(nvidia_smi.failure(output).kind)


def test_a_problem_and_its_fix_stay_apart_whatever_their_punctuation(monkeypatch):
    finding = doctor._lost("n1", Unreachable("one. Two", "three. Four"))
    assert (finding.detail, finding.fix) == ("one. Two", "three. Four")

    refusal = pickle.loads(pickle.dumps(RefusalWithFix("one; two", "three; four")))
    monkeypatch.setattr(server, "_function", lambda name: MagicMock(side_effect=refusal))
    answer = server._answer({"function": "listing.entries", "args": {}, "has_data": False}, b"", None)
    assert answer == {"error": "one; two; three; four", "problem": "one; two", "fix": "three; four"}


@pytest.mark.parametrize(
    ("error", "blames_torch"),
    [
        (resolver.UnfitTorch("any words"), True),
        (resolver.Unsolvable("any words", "no version of torch fits"), True),
        (resolver.Unsolvable("is it torch?", "no version of numpy fits"), False),
    ],
)
def test_the_resolver_reads_uvs_words_and_not_ours(monkeypatch, error, blames_torch):
    monkeypatch.setattr(resolver.Resolver, "_fitting", MagicMock(side_effect=error))
    platform = resolver.Platform("x86_64", "2.35", "3.11.9", 535, (7.0,))

    with pytest.raises(BadInput) as raised:
        resolver.Resolver(platform).files(["numpy"])

    assert ("PyTorch's own index" in str(raised.value)) == blames_torch


def test_a_scripts_stray_arguments_are_kept_apart_from_other_losses(tmp_path):
    path = tmp_path / "run.sh"
    path.write_text("launch_monitor\npython -m verl.trainer.main_ppo a.b=1 stray\n")

    script = launch.read(path)

    assert script.strays == ["stray"]
    assert len(script.dropped) == 2
    assert script.unjudged == script.dropped[1:]


def test_import_drops_the_key_that_the_error_carries(monkeypatch):
    refusals = [BadSetting("train.lr is fine, but", key="train.offload"), BadInput("train.lr is not")]
    monkeypatch.setattr(translate, "validate", MagicMock(side_effect=refusals))
    result = Imported()
    result.job |= {"engine": "builtin", "train": {"offload": True, "lr": 1e-6}}

    translate._drop_unsupported_keys(result)

    assert result.job["train"] == {"lr": 1e-6}


@pytest.mark.parametrize(
    ("train", "key"),
    [
        ({"offload": True, "zero_stage": 0}, "train.offload"),
        ({"lr": "fast"}, "train.lr"),
        ({"speed": 1}, ""),
    ],
)
def test_a_refused_job_carries_the_key_at_fault(train, key):
    document = {"model": {"path": "a/b"}, "data": {"train": "rows.jsonl"}, "reward": {"rule": "math"}}

    with pytest.raises(BadSetting) as raised:
        validate(PpoJob, document | {"train": train}, "job.toml")

    assert raised.value.key == key
