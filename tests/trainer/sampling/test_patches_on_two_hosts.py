"""Patches through the installed command: a learner on one host, and two real vLLM engines on another."""

import json

import pytest
import torch
import transformers

from clusterctl.common.data.hub import model_folder
from tests.lab import why_not
from tests.lab.lab import merged
from tests.lab.modes import open_to_all
from tests.trainer.inprocess import lines
from tests.trainer.sampling import split_runs
from tests.trainer.sampling.patching import held_by_vllm, vllm_spec

pytestmark = pytest.mark.vllm
LAYERS = 4
COUNTED, SAVED, STEPS = 51, 52, 56  # the sync before step 51 comes after 50 steps
FAULTS = {52: "lost", 53: "repeated", 54: "damaged", 55: "killed"}  # by the number of the sync
# Python imports this in every process of the job. Each engine notes, for each sync, what came over its
# node's interfaces and what it holds afterwards. The first one, which gets the patches, suffers the faults.
WATCHED_ENGINE = """
import hashlib, json, os, pathlib, signal, sys
NOTES = pathlib.Path("/mnt/shared/notes")

def received():
    counters = (pathlib.Path(f"/sys/class/net/{name}/statistics/rx_bytes") for name in ("eth0", "ib0"))
    return sum(int(counter.read_text()) for counter in counters)

def held(model):
    import torch
    data = {name: one.data.flatten().view(torch.uint8) for name, one in model.named_parameters()}
    return {name: hashlib.sha256(one.numpy()).hexdigest() for name, one in data.items()}

def watch(kind):
    begin, receive, end = kind.begin_update, kind.receive_patch, kind.end_update
    def begin_update(self):
        self.file = NOTES / f"{self.spec.index}.jsonl"
        with self.file.open("a+") as notes:
            notes.seek(0)
            self.sync = len(notes.readlines()) + 1
        self.fault, self.before = json.loads(os.environ["FAULTS"]).get(str(self.sync)), received()
        begin(self)
    def receive_patch(self, patch):
        fault, self.fault = self.fault, None
        if fault == "killed" and not (NOTES / "killed").exists():
            (NOTES / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        for one in {"lost": [], "repeated": [patch] * 2, "damaged": [patch[::-1]]}.get(fault, [patch]):
            receive(self, one)
    def end_update(self):
        end(self)
        note = {"bytes": received() - self.before, "held": self.sync > 50 and self.llm.apply_model(held)[0]}
        with self.file.open("a") as notes:
            print(json.dumps(note), file=notes)
    kind.begin_update, kind.receive_patch, kind.end_update = begin_update, receive_patch, end_update

if sys.orig_argv[1].endswith("default_worker.py"):
    from clusterctl.trainer.workers import process
    first_call = process._use_the_nodes_address
    def hook():
        first_call()
        if module := sys.modules.get("clusterctl.trainer.sampling.vllm"):
            watch(module.VllmEngine)
    process._use_the_nodes_address = hook
"""
WAITS_FOR_THE_CHECKPOINT = f"""
import os, pathlib, time
at_once = score
def score(response):
    run = pathlib.Path(os.environ["CLUSTERCTL_RUN_DIR"])
    is_due = (run / "metrics.jsonl").read_text().count("\\n") > {SAVED}
    while is_due and not any(run.glob("checkpoints/step-??????")):
        time.sleep(0.1)
    return at_once(response)
"""


def save_first_layers(folder):
    """Returns the bytes of the weights."""
    source, layers = model_folder(split_runs.MODEL), {"num_hidden_layers": LAYERS}
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16, **layers)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    open_to_all(folder)
    return sum(parameter.nbytes for parameter in model.parameters())


def test_a_sync_is_a_twentieth_of_the_model_and_no_fault_changes_a_bit(request, make_engine):
    assert why_not() is None  # and no skip: this is what `make test-vllm` is for
    lab = request.getfixturevalue("make_lab")(2)
    size, notes = save_first_layers(lab.shared / "model"), lab.shared / "notes"
    notes.mkdir()
    notes.chmod(0o777)
    (notes / "sitecustomize.py").write_text(WATCHED_ENGINE)
    lab.write("eval.jsonl", '{"prompt": "The end"}\n')  # an evaluation after the last step brings a last sync
    changes = {
        "data": {"eval": "eval.jsonl"},
        "rollout": {"backend": "vllm"},
        "placement": {"engines": 2, "on": {"learners": ["n1"], "engines": ["n2"]}},
        "checkpoint": {"every": SAVED, "keep": 0, "copies": 1},
        "recovery": {"max_failures": 1},
        "env": {"PYTHONPATH": "/mnt/shared/notes", "FAULTS": json.dumps(FAULTS)},
    }
    lab.write("job.toml", merged(split_runs.job(lab, "node:/mnt/shared/model", STEPS), changes))
    lab.write("reward.py", split_runs.REWARD + WAITS_FOR_THE_CHECKPOINT)
    lab.run("up")
    folder = lab.run_dir(lab.json("submit", "job.toml", "--force", timeout=850)["id"])

    log, metrics = (folder / "log.txt").read_text(), lines(folder / "metrics.jsonl")
    first, second = (lines(notes / f"{engine}.jsonl") for engine in range(2))
    wire, patch = [note["bytes"] for note in first], metrics[COUNTED - 1]["sync/bytes"]
    print(f"{size} bytes of weights; a patch of {patch}; on the interfaces {wire}")
    assert "sampler 0 is on n2" in log and "sampler 1 is on n2" in log and "learner 0 is on n1" in log
    assert metrics[0]["sync/bytes"] == 0 and wire[0] < size / 100
    assert 0 < patch < wire[COUNTED - 1] < min(size / 20, 2 * patch)
    for cause in ("was lost", "came twice", "was damaged"):
        assert f"n2 gets a full weight sync, since a patch {cause}" in log
    assert f"resumed from the checkpoint of step {SAVED}" in log and "and gets the rest whole" in log
    assert all(0.9 * size < wire[sync - 1] < 1.2 * size for sync in FAULTS)  # for both engines
    assert [note["held"] for note in first] == [note["held"] for note in second]
    # Both the sync with the repeated patch and the first after the restart bring the checkpoint's weights.
    assert first[SAVED - 1]["held"] != first[SAVED]["held"] == first[max(FAULTS) - 1]["held"]
    assert first[-2]["held"] != first[-1]["held"] == held_by_vllm(make_engine(vllm_spec(folder / "model")))
