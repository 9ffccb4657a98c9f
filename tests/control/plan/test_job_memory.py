"""The plan's estimate of memory, from the model's config."""

import http.server
import json
import threading

import pytest

from clusterctl.control.plan import render
from tests.control.engines.kit import JOB, QWEN, advised, inventory, model_folder, planned, qwen, run


def test_only_weights_and_optimizer_state_refuse_a_job(tmp_path):
    model = {"path": model_folder(tmp_path, "7B")}
    refused = planned(inventory(4), model=model, train=(train := {"zero_stage": 2}))
    assert "weights and optimizer state alone take 82.6 GiB" in refused.problems[0]  # the reference is parked
    assert planned(inventory(4), model=model, train=train, settings=advised(refused)).fits
    tight = planned(inventory({"gpus": 8, "gpu_memory": "72GiB"}), model=model, train=train)
    assert tight.fits and tight.warnings[0].startswith("by the estimate") and tight.change


def test_the_disk_that_is_shown_is_the_disk_that_is_checked(tmp_path, capsys):
    model = {"path": model_folder(tmp_path, "7B")}
    plan = planned(inventory(8), model=model, train={"lora_rank": 8}, checkpoint={"every": 0})
    render.show(plan)
    assert f"Disk: {plan.disk_needed / (1 << 30):.1f} GiB for models" in "".join(capsys.readouterr())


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

    found = floor(), floor("transformers"), floor("transformers", precision="fp32")
    assert found == pytest.approx((4, 2, 4), abs=0.05)  # and the adapter


def test_under_zero_3_a_model_need_not_fit_one_gpu(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    changes = {"algorithm": {"advantage": "grpo"}, "train": {"zero_stage": 3, "lora_rank": 8, "lr": 1e-5}}
    plan = planned(inventory(8, 8), model={"path": str(tmp_path)}, placement={"mode": "split"}, **changes)
    assert plan.fits and 2 * plan.shape.parameters > 80 << 30
    assert not plan.warnings


QWEN3 = {"model_type": "qwen3", "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 40960}
QWEN3_8B = qwen(4096, 36, 32, 8, 12288, 151936, False) | QWEN3
QWEN3_14B = qwen(5120, 40, 40, 8, 17408, 151936, False) | QWEN3
THINKING = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
LORA_GRPO = JOB | {
    "algorithm": {"advantage": "grpo"},
    "rollout": {"backend": "vllm"},
    "train": {"lora_rank": 16},
}


def thinking_model(folder, config):
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(config))
    settings = {"chat_template": THINKING, "eos_token": "<|im_end|>"}
    (folder / "model/tokenizer_config.json").write_text(json.dumps(settings))
    return {"path": str(folder / "model")}


@pytest.mark.parametrize(
    ("config", "model", "parameters", "parked_gib"),
    [(QWEN3_8B, {}, "8.19B", 15.3), (QWEN3_14B, {"quantization": "nf4"}, "14.77B", 9.2)],
)
def test_grpo_with_lora_fits_a_gpu_of_24_gib(tmp_path, config, model, parameters, parked_gib):
    job = LORA_GRPO | {"model": thinking_model(tmp_path, config) | model}
    files = {"job": job, "inventory": inventory({"gpus": 1, "gpu_memory": "24GiB"})}
    plan = json.loads(run(tmp_path, "plan", "job.toml", "--offline", "--json", **files).stdout)
    memory = plan["groups"][0]["memory"]
    assert plan["fits"] and not [text for text in plan["warnings"] if "estimate" in text]
    assert max(memory["phases"].values()) < 24 << 30 and memory["choice"]["gradient_checkpointing"]
    assert memory["parked"] / 2**30 == pytest.approx(parked_gib, abs=0.05)
    assert memory["host"] >= 2 * memory["parked"]  # the sleeping engine's copy too
    shown = " ".join("".join(run(tmp_path, "plan", "job.toml", "--offline").stdout).split())
    assert f"{parameters} parameters" in shown and f"{parked_gib} GiB of frozen weights wait in host" in shown


def test_without_parking_or_nf4_those_are_refused(tmp_path):
    cluster, model = inventory({"gpus": 1, "gpu_memory": "24GiB"}), thinking_model(tmp_path, QWEN3_8B)
    [problem] = planned(cluster, LORA_GRPO, model=model, train={"park_frozen": False}).problems
    assert "alone take 31.1 GiB" in problem and "remove train.park_frozen = false" in problem
    assert not planned(inventory(1), LORA_GRPO, model=model).usage[0].parked  # 80 GiB hold both
    (tmp_path / "model/config.json").write_text(json.dumps(QWEN3_14B))
    assert 'set model.quantization = "nf4"' in planned(cluster, LORA_GRPO, model=model).problems[0]


@pytest.mark.parametrize(
    ("changes", "context", "length"),
    [
        ({}, 40960, 512 + 8192),
        ({}, 4096, 512 + 2048),
        ({"data": {"max_prompt_tokens": 100}}, 40960, 100 + 8192),
        ({"data": {"chat_options": {"enable_thinking": False}}}, 40960, 512 + 512),
        ({"rollout": {"max_new_tokens": 300}}, 40960, 512 + 300),
    ],
)
def test_a_response_is_as_long_as_the_run_will_allow(tmp_path, changes, context, length):
    model = thinking_model(tmp_path, QWEN3_8B | {"max_position_embeddings": context})
    plan = planned(inventory(1), LORA_GRPO, model=model, **changes)
    assert plan.demand.workload.length == length
    assert plan.launch.job.rollout.max_new_tokens == changes.get("rollout", {}).get("max_new_tokens")


def test_gradients_count_for_one_model_and_a_context_for_each_process(tmp_path):
    def beyond_rest(advantage, backend):
        changes = {"algorithm": {"advantage": advantage}, "rollout": {"backend": backend}}
        train = {"micro_tokens": 2048, "gradient_checkpointing": True}
        plan = planned(inventory(1), model={"path": model_folder(tmp_path, "0.5B")}, train=train, **changes)
        at_rest = plan.usage[0].floor - 2 * plan.shape.parameters * (backend == "vllm")
        return (plan.usage[0].phases["train"] - at_rest) / 2**30

    alone = beyond_rest("grpo", "transformers")
    assert beyond_rest("gae", "transformers") == pytest.approx(alone, abs=0.01)
    assert beyond_rest("grpo", "vllm") == pytest.approx(alone + 1, abs=0.01)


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


@pytest.mark.parametrize("prefix", ["", "modelscope:"])
@pytest.mark.long
def test_the_hubs_clients_find_their_token_and_their_cache(tmp_path, prefix):
    config, tokens = json.dumps(QWEN["1.5B"]), []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.append(self.headers["Authorization"])
            self.send_response(200 if self.path.endswith("/config.json") else 404)
            self.end_headers()
            self.wfile.write(config.encode())

    (tmp_path / "elsewhere").write_text("secret\n")
    env = {"HF_TOKEN": "", "HF_TOKEN_PATH": str(tmp_path / "elsewhere"), "MODELSCOPE_API_TOKEN": "secret"}
    env |= {"MODELSCOPE_CACHE": str(tmp_path / "scope"), "MODELSCOPE_HOME": str(tmp_path / "scope")}
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_port}"
        env |= {
            "HF_ENDPOINT": url,
            "MODELSCOPE_ENDPOINT": url,
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        job = JOB | {"model": {"path": f"{prefix}org/model"}}
        online = run(
            tmp_path, "plan", "job.toml", env=env, job=job, inventory=inventory(8, cluster={"address": url})
        )
        hub.shutdown()
    assert "1.54B parameters" in online.stdout and "Bearer secret" in tokens

    cached = tmp_path / ("scope/models/org--model" if prefix else "hub/models--org--model")
    for name, text in {"refs/main": "master", "snapshots/master/config.json": config}.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    assert "1.54B parameters" in run(tmp_path, "plan", "job.toml", "--offline", env=env).stdout
