"""Which sources of a job get a commit, and what its engine is then told to load."""

import pytest

from clusterctl.common.runfolder import record

COMMIT = "c" * 40
JOB = {
    "engine": "builtin",
    "task": "ppo",
    "model": {"path": "org/policy", "revision": "v2"},
    "data": {"train": ["org/rows@v1", "node:/data/a@b.jsonl"], "eval": {"held": "./inputs/held.jsonl"}},
    "reward": {"model": "org/judge", "function": None},
}


def pinned(job):
    made_from = record.without_digests(job)
    for key, entry in made_from["inputs"].items():
        if record.takes_a_commit(job, key, entry):
            entry["commit"] = COMMIT
    return record.pinned_job({"job": job, "record": made_from})


def test_every_source_on_the_hub_is_loaded_by_its_commit_and_no_other_changes():
    job = pinned(JOB)
    assert (job["model"]["path"], job["reward"]["model"]) == (f"org/policy@{COMMIT}", f"org/judge@{COMMIT}")
    assert job["data"] == JOB["data"] | {"train": [f"org/rows@{COMMIT}", "node:/data/a@b.jsonl"]}


def test_data_that_another_trainer_reads_by_itself_is_left_as_it_is():
    assert pinned(JOB | {"engine": "openrlhf", "reward": None})["data"] == JOB["data"]


@pytest.mark.parametrize("damaged", [None, 7, {}, {"format": 1}, {"format": 1, "inputs": []}])
def test_a_job_with_no_sound_record_is_loaded_by_the_revisions_that_it_names(damaged):
    job = record.pinned_job({"job": JOB, "record": damaged})
    assert (job["model"]["path"], job["data"]) == ("org/policy@v2", JOB["data"])
