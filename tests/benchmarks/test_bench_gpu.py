"""The parts of `make bench-gpu` that need no cluster."""

import json
import time
import tomllib

import pytest

from benchmarks.gpu import machine, results, runs, work
from benchmarks.gpu.machine import Gpus
from benchmarks.gpu.results import OURS, VERL, Result, Run
from clusterctl.bridge import logs
from clusterctl.common.config.memory_choices import GIB
from clusterctl.control.engines.memory.shape import Shape
from clusterctl.errors import BadInput
from tests.control.engines.kit import QWEN, inventory, planned
from tests.gpu_check.gpu_rows import Failed

SHAPES = {"ppo": Shape.of(QWEN["0.5B"]), "grpo": Shape.of(QWEN["1.5B"])}
LISTING = "0, NVIDIA T400, 2048\n" + "".join(
    f"{index}, NVIDIA H100 80GB HBM3, 81559\n" for index in (1, 2, 3)
)


def work_on(case, gpus):
    return work.Work(case, SHAPES[case], work.suited(case, SHAPES[case], gpus))


def test_the_largest_gpus_are_chosen_in_a_number_that_divides_the_batch():
    assert machine.choose(LISTING, None) == Gpus([1, 2], "NVIDIA H100 80GB HBM3", 81559 << 20)
    assert machine.choose(LISTING, [0]).indices == [0]
    assert machine.choose("No devices were found\n", None) is None
    with pytest.raises(BadInput, match=r"--gpus names 7, but nvidia-smi lists \[0, 1, 2, 3\]"):
        machine.choose(LISTING, [1, 7])


def test_a_large_gpu_gets_the_whole_work_and_a_small_one_says_what_it_gets():
    large, small = (Gpus([0], "GPU", size * GIB) for size in (79, 24))
    assert [str(work_on(case, gpus)) for gpus in (large, small) for case in work.CASES] == [
        "ppo: 494.0M parameters, 256 prompts x 1, up to 512 tokens",
        "grpo: 1,543.7M parameters, 64 prompts x 8, up to 2048 tokens",
        "ppo: 494.0M parameters, 64 prompts x 1, up to 512 tokens, optimizer offloaded",
        "grpo: 1,543.7M parameters, 16 prompts x 8, up to 2048 tokens, LoRA 32",
    ]


@pytest.mark.parametrize("case", work.CASES)
@pytest.mark.parametrize(("count", "size"), [(1, 16), (1, 48), (1, 79), (2, 24), (8, 79)])
def test_both_engines_accept_the_job_and_take_the_same_gpus(case, count, size, tmp_path):
    gpus = Gpus([*range(count)], "GPU", size * GIB)
    bench, job = runs.Bench(tmp_path, gpus, None, {OURS: [], VERL: []}), work_on(case, gpus)
    nodes = inventory({"gpus": count, "cpus": bench.inventory(VERL)["nodes"]["here"]["cpus"]})
    for run in (Run(case, lag, trainer) for lag in (0, 1) for trainer in results.TRAINERS):
        settings = [*bench.settings(run, job), "data.train=node:/prompts.jsonl", "model.path=node:/model"]
        plan = planned(nodes, tomllib.loads(job.file.read_text()), work.JOBS, settings)
        assert plan.fits, plan.problems
        assert sum(claim.count * claim.bundle.get("GPU", 0) for claim in plan.demand.claims) == count
        if run.trainer == VERL:
            options = plan.demand.options
            assert ("trainer.v1.trainer_mode" in options) == bool(run.lag)
            assert options["actor_rollout_ref.actor.ppo_max_token_len_per_gpu"] >= 2 * job.job.length
            assert 0.25 <= options["actor_rollout_ref.rollout.gpu_memory_utilization"] <= 0.7


def test_the_same_step_gives_the_same_row_for_both_trainers():
    ours = {"time/sync": 1, "time/generate": 4, "time/forward": 2, "time/update": 2.5, "time/reward": 1}
    ours |= {"time/step": 10, "response/length": 100, "response/tokens": 800}
    seconds = {"update_weights": 1, "gen": 4, "old_log_prob": 1, "ref": 0.5, "values": 0.25, "adv": 0.25}
    seconds |= {"update_actor": 1.5, "update_critic": 1, "step": 10}
    line = "".join(f" - timing_s/{name}:{value}" for name, value in seconds.items())
    theirs = logs.verl(f"step:2{line} - response_length/mean:100.0 - perf/total_num_tokens:1200")
    rows = {str(Result([step], 8, 60, 2 * GIB)) for step in (ours, theirs)}
    assert [" ".join(row.split()) for row in rows] == ["60.0 1 100 1.00 4.00 2.00 2.50 0.50 10.00 2.0 80"]


def test_the_speed_up_is_against_verls_fastest_run_with_no_more_lag():
    speeds = {Run("ppo", 0, OURS): 100, Run("ppo", 0, VERL): 100, Run("ppo", 1, OURS): 400}
    assert results.speed_ups(speeds) == [
        "ppo at lag 0: 1.00 times verl",
        "ppo at lag 1: 4.00 times verl with no lag",
        "speed-up 1.00",
    ]
    assert results.speed_ups(speeds | {Run("ppo", 1, VERL): 50})[-1] == "speed-up 2.00"
    assert results.speed_ups(speeds | {Run("ppo", 1, VERL): 200})[1:] == [
        "ppo at lag 1: 2.00 times verl, 4.00 times verl with no lag",
        "speed-up 1.41",
    ]
    assert results.speed_ups({Run("ppo", 0, OURS): 100}) == []


def test_a_run_is_followed_until_it_has_its_steps_or_has_used_its_time(tmp_path):
    def followed(written, share, deadline, status="RUNNING"):
        (tmp_path / "metrics.jsonl").write_text('{"time/step": 30}\n' * written + '{"time/st')
        (tmp_path / "state.json").write_text(json.dumps({"status": status, "message": "no memory"}))
        now = time.monotonic()
        return len([*runs.follow(tmp_path, 2, runs.Limits(3, now + share, now + deadline))][-1])

    assert followed(7, share=99, deadline=99) == 6  # whole cycles of 2
    assert followed(5, share=-1, deadline=99) == 4
    assert followed(4, share=50, deadline=99) == 4  # one more cycle would overrun its share
    with pytest.raises(Failed, match="the time ran out after 3 steps"):
        followed(3, share=-1, deadline=0.1)
    with pytest.raises(Failed, match=r"no memory; see .*log.txt"):
        followed(3, share=99, deadline=99, status="FAILED")
