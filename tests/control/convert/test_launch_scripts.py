"""Launch scripts: how they are read, planned and imported."""

import contextlib
import json
import re
import shlex
import subprocess
import time
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.control.convert import scripts
from clusterctl.control.convert.scripts import syntax
from clusterctl.control.convert.scripts.bash import patterns
from clusterctl.control.convert.scripts.shell import Shell
from clusterctl.control.engines import dialects
from clusterctl.errors import BadInput
from tests.control.engines.kit import box_script, inventory, model_folder, planned, run, script_plan

FLAT = """set -x
export HF_TOKEN=hf_abcdefgh NCCL_DEBUG=WARN
touch ran
ray job submit --address="ray://10.0.0.7:10001" --entrypoint-num-cpus 1 -- \\
   python3 -m openrlhf.cli.train_ppo_ray \\
   --actor_num_gpus_per_node 4 --ref_num_gpus_per_node 4 --critic_num_gpus_per_node 4 \\
   --reward_num_gpus_per_node 4 --vllm_num_engines 2 --vllm_tensor_parallel_size 2 --colocate_all_models \\
   --pretrain /models/$(whoami) --reward_pretrain org/judge --prompt_data org/prompts --apply_chat_template \\
   --micro_train_batch_size 4 --train_batch_size 64 --rollout_batch_size 256 --top_p 0.9 --ptx_coef 0.1 \\
   --vllm_gpu_memory_utilization 0.5 --prompt_max_len 100 --generate_max_len 200 --use_wandb hunter2hunter2
"""
DOTTED = """N=${N:-8}
python -m openrlhf.cli.train_ppo_ray --actor.model_name_or_path org/model --data.prompt_dataset org/prompts \\
  --actor.num_gpus_per_node $((N / 2)) --ref.num_gpus_per_node 4 --train.colocate_actor_ref \\
  --vllm.num_engines 4 --reward.remote_url http://judge/score --algo.advantage.estimator reinforce_baseline \\
  --rollout.n_samples_per_prompt 4 --data.input_template $'Q: {}\\nA:' --data.label_key gold \\
  --actor.adam.lr=3e-7 --actor.adam.betas 0.9 0.99 \\
  --data.max_len 900 --rollout.max_new_tokens 300 --ds.packing_samples
"""
VERL = """#!/usr/bin/env bash
DATA=(
  data.train_files=$HOME/gsm8k/train.parquet  # made earlier
  "data.val_files=['$HOME/gsm8k/test.parquet']"
  data.train_batch_size=256
)
ARR=actor_rollout_ref
python3 -m verl.trainer.main_ppo "${DATA[@]}" algorithm.adv_estimator=grpo $ARR.model.path=org/model \\
  $ARR.actor.ppo_mini_batch_size=64 $ARR.actor.ppo_micro_batch_size_per_gpu=4 $ARR.rollout.n=5 \\
  $ARR.actor.use_kl_loss=True $ARR.actor.kl_loss_coef=0.002 $ARR.rollout.name=vllm $ARR.rollout.top_p=0.9 \\
  $ARR.rollout.log_prob_micro_batch_size_per_gpu=8 $ARR.ref.log_prob_micro_batch_size_per_gpu=4 \\
  trainer.logger='["console","wandb"]' trainer.n_gpus_per_node=8 trainer.nnodes=1 trainer.total_epochs=3 \\
  trainer.test_freq=5 "$@" 2>&1 | tee log.txt
"""
SFT = """read -r -d '' options <<EOF
openrlhf.cli.train_sft \\
   --pretrain org/model --dataset org/pairs --input_key question --output_key response \\
   --train_batch_size 16 --micro_train_batch_size 2 --lora_rank 8 --max_len 512 --packing_samples
EOF
if [[ ${1} != "slurm" ]]; then
    deepspeed --include localhost:0,1 --module $options
fi
"""
SCRIPTS = {"flat": FLAT, "dotted": DOTTED, "verl": VERL, "sft": SFT}


def imported(folder, text, engine=None):
    (folder / "run.sh").write_text(text)
    return scripts.to_job(folder / "run.sh", engine)


@pytest.mark.parametrize(
    "text",
    [
        'A="x  y"; B=$A; show $A "$B" \'$A\' a\\ b "" c#d # a comment',
        'show one \\\n  two"three"\\\nfour "a \\"b\\" \\$c \\d" $\'e\\nf\'',
        'E=; show ${U:-a b} "${U:-a b}" ${E:-c} ${E-d} ${E:+e} ${V:=f} $V $((2 * (3 + 4))) $E',
        'L=(a "b c"\n # gone\n d); L+=(e); N=2; show "${L[@]}" ${L[1]} x"${L[@]}"y $((N * 3)) "$@"',
        'M=b\nif [ "$M" = a ]; then X=1; elif [[ $M == b ]]; then X=2; else X=3; fi\nshow $X',
        'if [ -z "$U" ]; then X=1; else X=2; fi; if [ -n "$U" ]; then Y=1; else Y=2; fi; show $X $Y',
        "D=npu\ncase $D in\n gpu) X=1;;\n tpu|npu) X=2 ;;\n *) X=3;;\nesac\nshow $X",
        "A=1; read -r -d '' T <<EOF\nit's $A \\\n more\nEOF\nshow $T 2>&1",
        "export A=1 B=2; A=3 true; C=$A$B; C+=x; show $C",
        'S=; case "$S" in a) X=1;; *) X=2;; esac; A=1 B=$A; show $X $B',
        "if [ a = b ] || [[ a == a ]]; then X=1; fi; if [ a = a ] && [ a = b ]; then X=2; fi; show $X",
        # tree-sitter-bash by itself misreads each of the following
        'A=é; B=2; show x$A-$B.c "a"\\b "a"\\ b "${U:-a;b}" 1#"$B" ==',
        "if [ a = b ]; then\n A=1 B=2\nelse\n A=3 B=4 # both\n\n C=a\\\nb\nfi\nshow $A $C",
        "if [ a = b ]; then\n true | true | true\n A=1\nelse\n true && A=2\nfi\nshow $A",
        "true x\n\\\n show a\\\n 2>&1 b",
        "true <<E &\nEx it's\nE\nread -r -d '' T <<-E; true\n\t\"${U:-\"k\"}\" 'x\n\tE\nshow $T",
        "[ \\( a \\) ]; exec 3<>/dev/null; for ((i = 0; i < 1; i++)); do show a; done",
    ],
)
def test_words_are_those_that_bash_makes(text):
    shown = subprocess.run(
        ["bash", "-c", f"show() {{ printf '%s\\0' \"$@\"; }}\n{text}"], capture_output=True
    )
    shell = Shell([])
    shell.read(text, "run.sh")
    assert shell.commands[-1].words == ["show", *shown.stdout.decode().split("\0")[:-1]]


def commands(text):
    shell = Shell([])
    shell.read(text, "run.sh")
    return [(command.line, *command.words) for command in shell.commands]


def test_only_commands_are_listed_and_what_is_unknown_stays_as_written():
    text = 'f() { ((n++)); }\nexport A\nP=<your path>\nrun $P "$(a ")" \'b\')" `# why` $((1.5 * 2))'
    assert commands(text) == [(4, "run", "<your", "path>", "$(a \")\" 'b')", "$((1.5 * 2))")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a\nb 'c", "line 2: a ' is never closed"),
        ('a\nb "c\nd', 'line 2: a " is never closed'),
        ("a $(b\nc", "line 1: a $( is never closed"),
        ("L=(a\nb", "line 1: a ( is never closed"),
        ("a\ncat <<EOF\nb", "line 2: the here-document has no line EOF"),
        ("a\nfi", "line 2: this shell syntax cannot be read"),
        ("if a; then b", "line 1: this shell syntax cannot be read"),
        ("A=xx\n" + "A=$A$A\n" * 40, "grows beyond 1 MiB"),
        pytest.param("(" * 50_000, "a ( is never closed", id="parentheses"),
    ],
)
def test_broken_shell_is_refused_with_its_line(text, words):
    with pytest.raises(BadInput, match=re.escape(words)):
        commands(text)


def test_deep_and_long_scripts_are_read_or_refused_in_time(monkeypatch):
    assert commands("if [ a = a ]; then\n" * 2000 + "b\n" + "fi\n" * 2000) == [(2001, "b")]
    assert len(commands('a "$B" && ' * 3000 + "c")) == 3001
    monkeypatch.setattr(syntax, "MAX_SECONDS", 0.2)
    for text in ("a " + '"${a:-' * 5000 + "x" + '}"' * 5000, "a " + "${" * 300_000):
        with pytest.raises(BadInput, match="too long or too deeply nested"):
            commands(text)


@pytest.mark.parametrize("piece", ["$a", "$ab1", "\\\n", "`#`", "'a'", "(a)", "[:a:]"])
@pytest.mark.parametrize("opener", ['"', "${", "$((", "((", '[[ "', "<<E ", "[", "@("])
def test_what_is_never_closed_is_not_tried_in_every_way(opener, piece):
    text = opener + piece * 200
    started = time.thread_time()
    with contextlib.suppress(BadInput):
        commands(f"a {text}")
    patterns.regex(text)
    assert time.thread_time() - started < 1


def test_an_empty_variable_adds_no_option(tmp_path):
    plain = script_plan(inventory(8), tmp_path, VERL).demand.command
    assert script_plan(inventory(8), tmp_path, f'MORE=""\n{VERL.rstrip()} $MORE').demand.command == plain


@pytest.mark.parametrize("name", SCRIPTS)
def test_windows_line_ends_change_nothing(tmp_path, name):
    assert imported(tmp_path, SCRIPTS[name].replace("\n", "\r\n")) == imported(tmp_path, SCRIPTS[name])


PIECES = [
    "$",
    "(",
    ")",
    "{",
    "}",
    "'",
    '"',
    "\\",
    "\n",
    " ",
    "A",
    "=",
    "<<",
    "#",
    ";",
    "if ",
    "fi",
    "case ",
    "`",
]
PIECES += [
    "export ",
    "else ",
    "$((",
    "|",
    "--zero_stage ",
    "python -m openrlhf.cli.train_ppo_ray ",
    "1",
    "$'",
]
PIECES += ["ray job submit ", "python -m verl.trainer.main_ppo ", "trainer.nnodes=", "--vllm_num_engines "]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
@pytest.mark.long
def test_any_text_gives_a_plan_or_a_message(tmp_path_factory, text):
    folder = tmp_path_factory.getbasetemp()
    with contextlib.suppress(BadInput):
        assert script_plan(inventory(8), folder, text).outcome.verdict
    with contextlib.suppress(BadInput):
        assert tomllib.loads(imported(folder, text).toml())["engine"]


@pytest.mark.parametrize(("layout", "gpus"), [((8, 8, 16), 32), ((2, 2, 2), 6), ((1, 1, 4), 6)])
def test_the_layouts_of_simplerl(tmp_path, layout, gpus):
    plan = script_plan(inventory(8, 8, 8, 8), tmp_path, box_script(*layout))
    assert (plan.problems, plan.devices) == ([], gpus)
    job = imported(tmp_path, box_script(*layout))
    assert (job.job["engine"], job.job["reward"]) == ("builtin", {"rule": "math"})
    assert "becomes the engine builtin" in job.notes[0]
    plan = planned(inventory(8, 8, 8, 8), job.job)
    assert (plan.problems, plan.devices) == ([], gpus)


def test_simplerl_on_one_node_is_refused_with_a_layout_that_fits(tmp_path):
    (tmp_path / "run.sh").write_text(box_script(8, 8, 16, model_folder(tmp_path, "7B")))
    done = run(tmp_path, "plan", "run.sh", "--offline", "--json", code=2, inventory=inventory(8))
    report = json.loads(done.stdout)
    assert report["gpus_needed"] == 32 and "hunter2" not in done.stdout + done.stderr
    done = run(tmp_path, "plan", "run.sh", "--offline", "--json", *shlex.split(report["advice"]))
    assert json.loads(done.stdout)["gpus_needed"] == 8


def test_whole_node_bundles_need_whole_nodes(tmp_path):
    assert (
        "1 x (8 GPUs and 8 CPUs)"
        in script_plan(inventory(*[4] * 8), tmp_path, box_script(8, 8, 16)).problems[0]
    )
    assert script_plan(inventory(8, 4, 4), tmp_path, box_script(4, 8, 1)).outcome.verdict == "maybe"


@pytest.mark.parametrize(
    ("flags", "gpus"),
    [
        ("", 40),
        ("--colocate_actor_ref", 32),
        ("--colocate_actor_ref --colocate_critic_reward", 24),
        ("--colocate_all_models", 8),
        ("--colocate_all_models --async_train", 16),
        ("--colocate_all_models --colocate_critic_reward", 16),
        ("--init_kl_coef 0 --advantage_estimator reinforce --remote_rm_url r.py", 16),
    ],
)
def test_the_gpus_of_each_way_of_sharing_in_openrlhf(tmp_path, flags, gpus):
    text = f"python -m openrlhf.cli.train_ppo_ray --reward_pretrain org/judge --vllm_num_engines 8 {flags}"
    plan = script_plan(inventory(*[8] * 5), tmp_path, text)
    assert (plan.problems, plan.devices) == ([], gpus)


@pytest.mark.parametrize(
    ("text", "setting", "words"),
    [
        (FLAT, "micro_rollout_batch_size=48", "48 micro_rollout_batch_size"),
        (FLAT, "critic_num_gpus_per_node=8", "shares the policy's 4 GPUs"),
        (DOTTED, "train.batch_size=96", "train.batch_size = 64, or train.batch_size = 128"),
        (VERL, "actor_rollout_ref.rollout.tensor_model_parallel_size=3", "samplers of 3"),
        (VERL, "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=7", "use 5"),
        (VERL, "actor_rollout_ref.actor.ppo_mini_batch_size=50", "ppo_mini_batch_size = 32"),
    ],
)
def test_rules_that_the_trainers_check_late_or_never(tmp_path, text, setting, words):
    assert words in " ".join(script_plan(inventory(8), tmp_path, text, [setting]).problems)


@pytest.mark.parametrize("cut", ["# engines \\", "\\ "])
def test_a_comment_or_a_space_that_cuts_a_command_is_pointed_out(tmp_path, cut):
    plan = script_plan(inventory(8), tmp_path, DOTTED.replace("  --vllm.num", f"  {cut}\n  --vllm.num"))
    assert plan.fits and any("line 5: a shell would end" in warning for warning in plan.warnings)


def test_a_script_that_ray_is_told_to_run_is_followed(tmp_path):
    (tmp_path / "inner.sh").write_text(VERL)
    assert (
        script_plan(inventory(8, 8), tmp_path, "ray job submit -- bash inner.sh trainer.nnodes=2").devices
        == 16
    )


def test_a_command_under_srun_is_found(tmp_path):
    text = 'N=2; srun bash -c "cd /w && python -m verl.trainer.main_ppo trainer.nnodes=$N"'
    assert script_plan(inventory(8, 8), tmp_path, text).devices == 16
    assert "line 3: the command cd" in imported(tmp_path, f"\n\n{text}\n").dropped


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_imported_job_gives_its_trainer_what_the_script_did(tmp_path, name):
    before = script_plan(inventory(8), tmp_path, SCRIPTS[name])
    result = imported(tmp_path, SCRIPTS[name])
    after = planned(inventory(8), tomllib.loads(result.toml()))
    assert (before.problems, after.problems, after.devices) == ([], [], before.devices)
    parse = dialects.overrides if name == "verl" else dialects.flags
    given, script = parse(after.demand.command)[0], scripts.launch.read(tmp_path / "run.sh")
    converted = ("data.", "reward.remote_url", "prompt_max_len") if name in ("flat", "sft") else ()
    for option, value in script.options.items():
        said = any(script.spelling(option) in line for line in result.dropped)
        if not said and not option.startswith(converted) and not option.endswith("_files"):
            assert given[option] == value, option


def test_import_prints_a_job_and_lists_what_is_lost(tmp_path):
    (tmp_path / "run.sh").write_text(FLAT)
    done = run(tmp_path, "import", "run.sh")
    job = tomllib.loads(done.stdout)
    assert (job["engine"], job["secrets"], job["driver"]) == ("openrlhf", ["HF_TOKEN"], {"cpus": 1})
    assert job["env"] == {"NCCL_DEBUG": "WARN"} and job["extra"]["rollout.top_p"] == 0.9
    for words in ("ptx_coef = 0.1", "use_wandb", "the command touch", "http://10.0.0.7:8265", "$(whoami)"):
        assert words in done.stderr
    assert "hunter2" not in done.stdout + done.stderr and "hf_abc" not in done.stdout + done.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("engine", ["builtin", "openrlhf", "verl"])
@pytest.mark.parametrize("name", ["flat", "dotted", "verl"])
def test_a_script_can_move_to_any_engine(tmp_path, name, engine):
    result = imported(tmp_path, SCRIPTS[name], engine)
    assert result.job["engine"] == engine and planned(inventory(8), result.job).problems == []


def test_an_import_keeps_the_defaults_that_a_key_would_change(tmp_path):
    def given(text, parse):
        return parse(planned(inventory(8), imported(tmp_path, text).job).demand.command)[0]

    more = "$ARR.actor.clip_ratio_low=0.1 $ARR.actor.optim.weight_decay=0.1 algorithm.adv_estimator=gae"
    verl = given(VERL.replace("algorithm.adv_estimator=grpo", more), dialects.overrides)
    assert (verl["actor_rollout_ref.actor.clip_ratio_high"], verl["critic.optim.weight_decay"]) == (0.2, 0.01)
    flags = given(DOTTED.replace("--rollout.max_new_tokens 300", "--eval.dataset org/tests"), dialects.flags)
    assert (flags["data.max_len"], flags["eval.temperature"], flags["eval.n_samples_per_prompt"]) == (
        900,
        0.6,
        4,
    )
    assert "rollout.max_new_tokens" not in flags


def test_a_weight_of_a_penalty_that_is_off_is_no_conflict(tmp_path):
    job = imported(tmp_path, VERL.replace("use_kl_loss=True", "use_kl_loss=False")).job
    assert job["algorithm"]["kl_coef"] == 0 and planned(inventory(8), job).fits


def test_a_layout_survives_a_move_or_is_left_to_the_plan(tmp_path):
    assert imported(tmp_path, VERL, "builtin").job["placement"]["tensor_parallel"] == 2
    plan = planned(inventory(8), imported(tmp_path, box_script(2, 2, 4), "verl").job)
    assert (plan.problems, plan.devices) == ([], 8)


def test_what_only_a_shell_could_fill_in_is_pointed_out(tmp_path):
    result = imported(tmp_path, VERL.replace("trainer.test_freq=5", "$ARR.actor.optim.lr=$LR"))
    assert "train.lr is $LR" in str(result.notes)
    result = imported(tmp_path, 'ray job submit -- echo "$HOME/a b" --out=$HOME')
    said = subprocess.run(
        ["sh", "-c", result.job["command"]], env={"HOME": "/h"}, capture_output=True, text=True
    )
    assert said.stdout == "/h/a b --out=/h\n" and "fix it" not in str(result.notes)


def test_a_misspelt_setting_is_pointed_out(tmp_path):
    plan = script_plan(inventory(8), tmp_path, FLAT, ["vllm_num_engins=9", "actor_num_nodes=1"])
    assert [text for text in plan.warnings if text.startswith("--set")] == [
        "--set vllm_num_engins adds an option to the script; did you mean vllm_num_engines?"
    ]


def test_any_other_submission_becomes_a_command(tmp_path):
    runtime_env = '{"pip": ["six"], "env_vars": {"A": "b"}}'
    text = f"ray job submit --runtime-env-json '{runtime_env}' -- python t.py 'x y'"
    job = imported(tmp_path, text).job
    assert (job["command"], job["pip"], job["env"]) == ("python t.py 'x y'", ["six"], {"A": "b"})


def test_a_script_in_place_of_a_job_points_to_import(tmp_path):
    (tmp_path / "run.sh").write_text(FLAT)
    done = run(tmp_path, "export", "kuberay", "run.sh", code=2, inventory=inventory(8))
    assert "`clusterctl import run.sh > job.toml`" in done.stderr


def test_a_ray_train_yaml(tmp_path):
    (tmp_path / "ray.yaml").write_text(
        "cluster: {ray_address: 'ray://head:10001'}\nexperiment_id: embed\nlearning_rate: 1.0e-4\n"
        "scaling: {num_workers: 8, use_gpu: true, resources_per_worker: {CPU: 4, GPU: 1}}\n"
        "fault_tolerance: {max_failures: 3}\n"
    )
    done = run(tmp_path, "import", "ray.yaml")
    job = tomllib.loads(done.stdout)
    assert (job["name"], job["needs"]) == ("embed", {"workers": 8, "cpus": 4, "gpus": 1})
    assert job["recovery"] == {"max_failures": 3} and "http://head:8265" in done.stderr
    assert "8 of 8 GPUs" in run(tmp_path, "plan", "ray.yaml", "--offline", inventory=inventory(8)).stdout
