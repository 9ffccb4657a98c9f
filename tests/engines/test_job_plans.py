"""Plans of job files, against an inventory."""

import http.server
import json
import shlex
import subprocess
import threading
from dataclasses import replace

import pytest
import tomlkit
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.config.load import read_toml
from clusterctl.errors import BadInput
from clusterctl.jobs import draft, drawing
from clusterctl.jobs.plan import for_job
from tests.engines.kit import JOB, QWEN, inventory, model_folder, planned, run, surveyed
from tests.lab import REPO
from tests.lab.lab import CONTROL, merged

TRAINERS = ["builtin", "openrlhf", "verl"]
COMMAND = {"engine": "command", "command": "true"}


def advised(plan):
    return shlex.split(plan.advice)[1::2]


def test_the_command_draws_the_plan_and_reports_it(tmp_path):
    job = merged(JOB, {"engine": "openrlhf", "model": {"path": model_folder(tmp_path, "7B")}})
    job["train"] = {"zero_stage": 3, "micro_batch": 2}
    shown = run(tmp_path, "plan", "job.toml", "--offline", job=job, inventory=inventory(8, 4, 4)).stdout
    for text in (
        "[A]" * 8,
        "16 of 16 GPUs",
        "256 / 16 ranks",
        "an estimate",
        "Disk:",
        "--train.colocate_all",
    ):
        assert text in shown
    arguments = ("plan", "job.toml", "--offline", "--json", "--set", "placement.learners=32")
    report = json.loads(run(tmp_path, *arguments, code=2).stdout)
    assert (report["fits"], report["gpus_needed"]) == (False, 32)
    assert "the cluster has 16" in report["problems"][0]
    assert report["advice"] == "--set placement.learners=16"


def test_a_job_that_cannot_be_read_is_still_one_json_document(tmp_path):
    done = run(
        tmp_path, "plan", "job.toml", "--json", code=2, job=JOB | {"trian": {}}, inventory=inventory(8)
    )
    assert json.loads(done.stdout)["fits"] is False and "did you mean train" in done.stderr


def test_the_7b_example_on_uneven_nodes(tmp_path):
    job = merged(
        read_toml(REPO / "examples/simplerl-7b.toml"), {"model": {"path": model_folder(tmp_path, "7B")}}
    )
    assert planned(inventory(8, 8, 8, 8), job).fits
    refused = planned(inventory(8, 4, 4), job)
    assert not refused.fits and refused.devices == 32
    for plan in (
        planned(inventory(8, 4, 4), job, settings=advised(refused)),
        planned(inventory(8, 4, 4), job, placement=None),
    ):
        assert (plan.fits, plan.tight, plan.devices, plan.outcome.verdict) == (True, False, 16, "always")


@pytest.mark.parametrize("engine", TRAINERS)
def test_changing_the_engine_moves_a_job(engine):
    plan = planned(inventory(8, 4, 4), engine=engine, train={"steps": 7})
    assert (plan.problems, plan.devices, plan.launch.job.placement.learners) == ([], 16, 16)
    limit = {"openrlhf": "--data.max_samples 448", "verl": "trainer.total_training_steps=7", "builtin": ""}
    assert limit[engine] in " ".join(plan.demand.command)


@pytest.mark.parametrize("engine", TRAINERS)
@pytest.mark.parametrize(
    "file", [REPO / "ppo.toml", REPO / "examples/gsm8k.toml"], ids=lambda file: file.name
)
def test_the_shipped_jobs_suit_every_trainer(file, engine):
    assert planned(inventory(8), read_toml(file), file.parent, engine=engine).problems == []


def test_verl_cuts_uneven_nodes_into_equal_groups():
    plan = planned(inventory(8, 4), engine="verl", rollout={"prompts": 48})
    assert {"trainer.nnodes=3", "trainer.n_gpus_per_node=4"} <= set(plan.demand.command)


def test_verls_critic_gets_the_one_size_that_it_heeds():
    plan = planned(inventory(8), engine="verl", train={"micro_batch": 2}, data={"max_prompt_tokens": 488})
    assert "+critic.ppo_infer_max_token_len_per_gpu=2000" in plan.demand.command


def test_a_lora_rank_that_vllm_lacks_is_refused():
    assert "above vLLM's 512" in planned(inventory(8), engine="verl", train={"lora_rank": 513}).problems[0]


@pytest.mark.parametrize(("cpus", "fits"), [(32, False), (33, True)])
def test_verl_hides_nine_cpus_beside_three_for_each_gpu(cpus, fits):
    plan = planned(inventory({"gpus": 8, "cpus": cpus}), engine="verl", placement={"learners": 8})
    assert plan.fits == fits and plan.demand.total("CPU") == 33


@settings(max_examples=80)
@given(
    st.sampled_from(TRAINERS),
    st.lists(
        st.fixed_dictionaries({"gpus": st.integers(1, 8), "cpus": st.sampled_from([16, 64])}),
        min_size=1,
        max_size=3,
    ),
    st.fixed_dictionaries({}, optional={key: st.integers(1, 12) for key in ("learners", "engines")}),
    st.fixed_dictionaries({}, optional={"batch": st.integers(1, 300), "micro_batch": st.integers(1, 4)}),
)
def test_the_advice_fits(engine, nodes, placement, train):
    changes = {"engine": engine, "placement": placement, "train": train}
    plan = planned(inventory(*nodes), **changes)
    if not plan.fits:
        assert planned(inventory(*nodes), settings=advised(plan), **changes).fits, plan.problems


@pytest.mark.parametrize("engine", TRAINERS)
def test_a_batch_that_does_not_divide_gets_the_nearest_that_do(engine):
    plan = planned(inventory(8), engine=engine, train={"batch": 100}, placement={"learners": 8})
    assert "train.batch = 64, or train.batch = 128" in plan.problems[0]


@pytest.mark.parametrize("engine", TRAINERS)
@pytest.mark.parametrize("train", [{"batch": 100}, {"micro_batch": 5}])
def test_a_wrong_batch_is_the_only_problem(tmp_path, engine, train):
    model = {"path": model_folder(tmp_path, "7B")}
    plan = planned(inventory(8), engine=engine, model=model, train=train | {"zero_stage": 3})
    assert (len(plan.problems), plan.devices) == (1, 8) and "pads" not in str(plan.warnings)


def test_advice_promises_no_more_than_it_mends(tmp_path):
    changes = {"model": {"path": model_folder(tmp_path, "7B")}, "data": {"template": "chat"}}
    assert planned(inventory(8), **changes).advice == ""  # its memory is tight, but the template refuses it
    refusal = drawing.refusal(planned(inventory(8), train={"batch": 100}, **changes))
    assert "This may fit, though it mends only" in refusal


def test_a_flat_flag_in_extra_gets_its_new_name():
    [problem] = planned(inventory(8), engine="openrlhf", extra={"packing_samples": True}).problems
    assert problem.endswith("write extra.ds.packing_samples")


def test_openrlhf_saves_a_best_checkpoint_only_where_the_job_ranks_them():
    def kept(**checkpoint):
        plan = planned(inventory(8), engine="openrlhf", data={"eval": "org/prompts"}, checkpoint=checkpoint)
        return plan.demand.workload.checkpoints, "none" in plan.demand.command

    assert [kept(every=0), kept(every=5, keep=3)] == [(0, True), (4, False)]


@pytest.mark.parametrize(
    ("engine", "changes", "words"),
    [
        ("verl", {"placement": {"mode": "split"}}, "placement.mode is 'split'"),
        ("verl", {"checkpoint": {"score": "kl"}}, "checkpoint.score has no equivalent"),
        ("verl", {"extra": {"custom_reward_function": {"path": "r.py"}}}, "accepted and ignored"),
        ("openrlhf", {"train": {"lora_rank": 8}}, "train.lora_rank is 8"),
        ("openrlhf", {"rollout": {"backend": "transformers"}}, "rollout.backend"),
        ("openrlhf", {"placement": {"mode": "split", "critics": 0}}, "placement.critics is 0"),
        ("openrlhf", {"train": {"lr": 0.1}, "extra": {"actor.adam.lr": 0.2}}, "set the same thing"),
        ("openrlhf", {"extra": {"logger.wandb.key": "abc123"}}, "secret on the command line"),
        ("openrlhf", {"extra": {"actor.num_nodes": "many"}}, "must be a whole number"),
        ("openrlhf", {"train": {"batch": 256}, "extra": {"train.batch_size": 128}}, "set the same thing"),
        ("verl", {"checkpoint": {"every": 5}, "extra": {"trainer.save_freq": -1}}, "set the same thing"),
        (
            "verl",
            {"algorithm": {"advantage": "gae"}, "extra": {"algorithm.adv_estimator": "rloo"}},
            "same thing",
        ),
        (
            "verl",
            {"placement": {"learners": 4}, "extra": {"trainer.n_gpus_per_node": 8}},
            "gives the policy 8",
        ),
        ("openrlhf", {"extra": {"train.agent_func_path": "a.py"}}, r"take the place of \[reward\]"),
        ("openrlhf", {"extra": {"data.prompt_dataset": "org/other"}}, "take the place of data.train"),
        ("verl", {"extra": {"++reward.custom_reward_function.path": "r.py"}}, r"place of \[reward\]"),
        ("verl", {"extra": {"data.val_files": ["a", "b"]}}, "take the place of data.eval"),
        ("openrlhf", {"data": {"eval": "org/more"}, "extra": {"train.async_enable": True}}, "eval_every"),
        ("builtin", {"extra": {"a": 1}}, "unknown key extra"),
        ("verl", {"task": "sft"}, 'use engine = "openrlhf"'),
    ],
)
def test_what_an_engine_cannot_honour_is_an_error(engine, changes, words):
    with pytest.raises(BadInput, match=words):
        planned(inventory(8), engine=engine, **changes)


VALUES = {
    "data": {"max_prompt_tokens": 77},
    "algorithm": {"advantage": "rloo", "kl_coef": 0.3, "kl_in": "loss", "kl_estimator": "k2", "gamma": 0.3}
    | {"lam": 0.3, "clip": 0.3, "dual_clip": 7.0, "value_clip": 0.3, "entropy_coef": 0.3}
    | {"mismatch_cap": 7.0, "max_mismatch": 0.3},
    "rollout": {"prompts": 8, "samples": 8, "max_new_tokens": 7, "temperature": 0.3, "eval_temperature": 0.3}
    | {"max_sequences": 7, "gpu_memory_utilization": 0.3, "enforce_eager": True, "weight_transfer": "plain"},
    "train": {"steps": 7, "epochs": 7, "eval_every": 7, "batch": 64, "ppo_epochs": 7, "micro_batch": 2}
    | {"micro_tokens": 7777, "lr": 0.3, "critic_lr": 0.3, "schedule": "cosine", "warmup_steps": 7}
    | {"critic_warmup": 7, "weight_decay": 0.3, "max_grad_norm": 0.3, "zero_stage": 1, "precision": "fp32"}
    | {"offload": True, "gradient_checkpointing": False, "lora_rank": 7, "seed": 7, "timeout": 7.0},
    "placement": {
        "mode": "split",
        "learners": 4,
        "critics": 2,
        "engines": 4,
        "tensor_parallel": 2,
        "cpus": 2,
    },
    "checkpoint": {"every": 7, "keep": 7, "score": "kl", "order": "min"},
}


@pytest.mark.parametrize("engine", ["openrlhf", "verl"])
def test_every_key_changes_the_command_or_is_refused(engine):
    job = merged(JOB, {"engine": engine, "data": {"eval": "org/prompts"}})
    usual = planned(inventory(8), job).demand.command
    for table, values in VALUES.items():
        for key, value in values.items():
            try:
                assert planned(inventory(8), job, **{table: {key: value}}).demand.command != usual, key
            except BadInput as error:
                assert f"{table}.{key}" in str(error)


def test_extra_options_pass_through_and_are_planned():
    plan = planned(
        inventory(8), engine="openrlhf", extra={"rollout": {"top_p": 0.9}, "train.async_enable": True}
    )
    assert "--rollout.top_p 0.9 --train.async_enable" in " ".join(plan.demand.command)
    assert [(claim.roles[-1], claim.count) for claim in plan.demand.claims] == [("critic", 4), ("sampler", 4)]


def test_only_weights_and_optimizer_state_refuse_a_job(tmp_path):
    model = {"path": model_folder(tmp_path, "7B")}
    refused = planned(inventory(4), model=model)
    assert "weights and optimizer state alone take 99.3 GiB" in refused.problems[0]
    assert planned(inventory(4), model=model, settings=advised(refused)).fits
    tight = planned(inventory(8), model=model)
    assert tight.fits and tight.warnings[0].startswith("by the estimate") and tight.change


def test_a_sampler_too_large_for_one_gpu_is_split_unasked(tmp_path):
    changes = {"model": {"path": model_folder(tmp_path, "7B")}, "engine": "verl", "train": {"lora_rank": 8}}
    plan = planned(inventory({"gpus": 8, "gpu_memory": "12GiB"}), **changes)
    assert plan.fits and plan.launch.job.placement.tensor_parallel > 1


def test_the_built_in_trainers_own_ways_count(tmp_path):
    def floor(backend="auto", **train):
        changes = {"model": {"path": model_folder(tmp_path, "7B")}, "rollout": {"backend": backend}}
        plan = planned(
            inventory(8), algorithm={"advantage": "grpo"}, train={"lora_rank": 8} | train, **changes
        )
        return plan.usage[0].floor / plan.shape.parameters

    assert (floor(), floor("transformers"), floor("transformers", precision="fp32")) == (4, 2, 4)
    assert floor(zero_stage=3) >= 2  # it loads the model whole


LLAMA_8B = QWEN["7B"] | {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_8B |= {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}
LLAMA_70B = LLAMA_8B | {"hidden_size": 8192, "num_hidden_layers": 80, "intermediate_size": 28672}
LLAMA_70B |= {"num_attention_heads": 64}
GRPO = {"engine": "verl", "algorithm": {"advantage": "grpo"}}
SPLIT = {"mode": "split", "learners": 8, "critics": 8, "engines": 4, "tensor_parallel": 4}


@pytest.mark.parametrize(
    ("config", "nodes", "changes"),
    [
        (QWEN["0.5B"], [{"gpus": 1, "gpu_memory": "24GB"}], {"engine": "verl"}),
        (QWEN["7B"], [2], GRPO),
        (QWEN["7B"], [1], GRPO | {"train": {"lora_rank": 32}}),
        (LLAMA_70B, [8] * 4, GRPO | {"placement": {"tensor_parallel": 8}}),
        (LLAMA_70B, [8], GRPO | {"train": {"lora_rank": 32}, "placement": {"tensor_parallel": 8}}),
        (LLAMA_8B, [8], {"engine": "openrlhf", "train": {"zero_stage": 3}}),
        (
            LLAMA_70B,
            [8] * 4,
            {"engine": "openrlhf", "train": {"zero_stage": 3, "offload": True}, "placement": SPLIT},
        ),
    ],
)
def test_setups_that_their_makers_ran_are_not_refused(tmp_path, config, nodes, changes):
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = planned(inventory(*nodes), model={"path": str(tmp_path)}, **changes)
    assert plan.shape and plan.problems == []


def test_the_config_comes_from_the_hub_unless_offline(tmp_path):
    asked = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200 if self.path == "/org/model/resolve/main/config.json" else 404)
            self.end_headers()
            self.wfile.write(json.dumps(QWEN["1.5B"]).encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_port}"
        env = {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        files = {"job": JOB, "inventory": inventory(8, cluster={"address": url})}
        offline = run(tmp_path, "plan", "job.toml", "--offline", env=env, **files)
        assert "memory is not estimated" in offline.stderr and not asked
        online = run(tmp_path, "plan", "job.toml", env=env)
        hub.shutdown()
    assert "1.54B parameters" in online.stdout and "planned from the inventory" in online.stderr


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("def score(prompt, response, answer=None, extra=1): ...", None),
        ("from other import judge as score", None),
        ("def score(*parts): raise SystemExit\nraise SystemExit", None),
        ("def score(prompt, response): ...", "takes (prompt, response)"),
        ("def score(a, b, c, *, d): ...", "make it take"),
        ("def judge(a, b, c): ...", "functions are: judge"),
        ("def score(a, b, c)", "not valid Python"),
    ],
)
def test_the_rewards_signature_is_read_not_run(tmp_path, source, problem):
    (tmp_path / "r.py").write_text(source)
    plan = planned(inventory(8), folder=tmp_path, reward={"rule": None, "function": "r.py:score"})
    assert problem in plan.problems[0] if problem else plan.fits


@pytest.mark.parametrize(
    ("engine", "file", "source", "problem"),
    [
        ("openrlhf", "r.py", "def reward_func(queries, prompts, labels, **more): ...", None),
        ("openrlhf", "r.py", "def reward_func(queries, prompts): ...", "take (queries, prompts, labels)"),
        ("openrlhf", "r.py", "def score(a, b, c): ...", "r.py:reward_func does not exist"),
        ("openrlhf", "other.py", "", "other.py, which is not in working_dir"),
        ("openrlhf", "/on/the/nodes.py", "", None),
        ("verl", "r.py", "async def compute_score(solution_str, ground_truth, **rest): ...", None),
        ("verl", "r.py", "def compute_score(data_source, solution_str, ground_truth): ...", "extra_info)"),
        ("verl", "pkg://some/module.py", "", None),
    ],
)
def test_a_trainers_own_reward_is_checked_too(tmp_path, engine, file, source, problem):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/r.py").write_text(source)
    extra = {"reward.custom_reward_function.path" if engine == "verl" else "reward.remote_url": file}
    plan = planned(inventory(8), folder=tmp_path, engine=engine, reward=None, extra=extra, working_dir="code")
    assert problem in plan.problems[0] if problem else plan.fits


def test_columns_and_the_chat_template_are_checked(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,solution\n1+1,2\n")
    model, data = {"path": model_folder(tmp_path, "0.5B")}, {"train": "rows.csv", "template": "chat"}
    columns, template = planned(inventory(8), folder=tmp_path, model=model, data=data).problems
    assert "line 2: there is no column 'answer'" in columns and "has no chat template" in template
    (tmp_path / "0.5B/chat_template.jinja").write_text("{{ messages }}")
    assert planned(inventory(8), folder=tmp_path, model=model, data=data | {"answer": "solution"}).fits


def test_a_million_rows_are_checked_in_the_memory_of_a_thousand(tmp_path):
    (tmp_path / "job.toml").write_text(tomlkit.dumps(merged(JOB, {"data": {"train": "rows.jsonl"}})))
    (tmp_path / "inventory.toml").write_text(tomlkit.dumps(inventory(8)))
    peaks = []
    for count in (1000, 1_000_000):
        with (tmp_path / "rows.jsonl").open("w") as file:
            file.writelines(f'{{"prompt": "What is {n} + 1?", "answer": "{n + 1}"}}\n' for n in range(count))
            file.write('{"prompt": "The last has no answer"}\n')
        # A child's peak starts at its parent's, so a small parent does the measuring.
        measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:]); print(r.getrusage(-1)[2])"
        command = [
            CONTROL / "bin/python",
            "-c",
            measure,
            CONTROL / "bin/clusterctl",
            "plan",
            "job.toml",
            "--offline",
        ]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert f"line {count + 1}: there is no column 'answer'" in done.stderr
        peaks.append(int(done.stdout.split()[-1]))
    assert peaks[1] < 1.1 * peaks[0]


def test_checkpoints_must_land_where_a_resume_finds_them():
    apart = inventory(8, 8, cluster={"storage": None})
    assert "cluster.storage" in planned(apart, engine="verl", checkpoint={"every": 5}).problems[0]
    assert any("cluster.storage" in warning for warning in planned(apart, engine="verl").warnings)
    assert planned(apart, checkpoint={"every": 5}).fits
    assert planned(inventory(8, cluster={"storage": None}), engine="verl", checkpoint={"every": 5}).fits


def test_an_engine_that_the_preset_lacks_is_refused():
    assert (
        'preset = "verl"' in planned(inventory(8, runtime={"preset": "builtin"}), engine="verl").problems[0]
    )


@pytest.mark.parametrize(
    "job", [*(JOB | {"engine": name} for name in TRAINERS), COMMAND | {"needs": {"gpus": 1}}]
)
def test_nothing_fits_on_an_inventory_without_nodes(job):
    plan = planned({"cluster": {"address": "http://head:8265"}}, job)
    assert not plan.fits and plan.warnings[0] == "the inventory lists no nodes"


def test_a_version_that_is_not_known_is_named():
    cluster = replace(surveyed(inventory(8)), installed={"verl": "0.10.0"}.get)
    found = for_job(draft.make(JOB | {"engine": "verl"}, [], REPO, "job.toml", ship=False), cluster)
    assert found.fits and "verl 0.10.0, and these options are those of 0.9.1" in found.warnings[-1]


def test_npus_take_sft_and_refuse_ppo(tmp_path):
    [problem] = planned(inventory({"npus": 8}), engine="openrlhf").problems
    assert "Ascend" in problem and "cannot use NPUs" in planned(inventory({"npus": 8})).warnings[0]
    assert planned(inventory({"npus": 8}), COMMAND, needs={"gpus": 1}).change == {
        "needs.gpus": 0,
        "needs.npus": 1,
    }
    example = REPO / "examples/ascend-sft"
    done = run(
        tmp_path, "plan", example / "job.toml", "-i", example / "inventory.toml", "--offline", "--json"
    )
    report = json.loads(done.stdout)
    command = " ".join(report["command"])
    assert report["npus_needed"] == 1 and command.startswith("deepspeed") and "packing" not in command
    for flag in ("openrlhf.cli.train_sft", "attn_implementation eager", "--ds.adam_offload", "lora.rank 8"):
        assert flag in command


def test_workers_are_counted_node_by_node():
    job = read_toml(REPO / "examples/ray-train/job.toml")
    assert planned(inventory({"gpus": 8, "cpus": 32}), job, working_dir=None).fits
    plan = planned(inventory({"gpus": 4, "cpus": 14}, {"gpus": 4, "cpus": 18}), job, working_dir=None)
    assert "hold 7 such workers" in plan.problems[0] and plan.change == {"needs.cpus": 3}


def test_the_driver_counts_and_verls_variables_mean_it():
    env = {"VERL_DRIVER_NUM_GPUS": "1", "VERL_DRIVER_RESOURCES": '{"driver": 1}', "KEPT": "1"}
    plan = planned(inventory(4, {"gpus": 5, "resources": {"driver": 1}}), env=env)
    assert (plan.devices, plan.launch.job.env) == (9, {"KEPT": "1"})
    assert plan.launch.bundles[0] == {"GPU": 1, "driver": 1}
    assert "1 driver" in planned(inventory(8), COMMAND, env=env).problems[0]
    assert "rack = b" in planned(inventory(8), COMMAND, driver={"labels": {"rack": "b"}}).problems[0]
    with pytest.raises(BadInput, match="say different things"):
        planned(inventory(8), env=env, driver={"gpus": 2})


def test_a_driver_that_may_take_the_wrong_node_is_a_toss_up():
    plan = planned(inventory(4, 1), COMMAND, driver={"gpus": 1}, needs={"gpus": 4})
    assert plan.fits and plan.outcome.verdict == "maybe" and "either way" in plan.warnings[0]


def test_a_requirements_file_becomes_its_lines(tmp_path):
    (tmp_path / "a.txt").write_text("six==1.16.0  # old\n\n-r b.txt\n")
    (tmp_path / "b.txt").write_text("idna\n")
    assert planned(inventory(0), COMMAND, tmp_path, pip="a.txt").launch.job.pip == ["six==1.16.0", "idna"]


@pytest.mark.parametrize("engine", TRAINERS)
def test_absurd_sizes_are_refused_at_once(engine):
    for placement in ({"learners": 2**30}, {"engines": 2**30}, {"learners": 99_999}):
        try:
            assert not planned(inventory(8), engine=engine, placement=placement).fits
        except BadInput as error:
            assert "placement." in str(error)
