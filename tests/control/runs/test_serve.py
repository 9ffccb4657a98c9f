"""`serve`: its tunnel, its key, and the whole of it with the real vLLM."""

import asyncio
import contextlib
import hashlib
import json
import random
import signal
import socket
import socketserver
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers

from clusterctl.bridge import serve as bridge
from clusterctl.bridge import serve_key
from clusterctl.common.config.inventory import LOCAL, Login
from clusterctl.common.config.serve import ServeJob
from clusterctl.control.engines import SERVE
from clusterctl.control.engines.base import Capacity
from clusterctl.control.ssh import openssh
from clusterctl.control.ssh.forward import Forward
from clusterctl.control.ssh.host import Host
from clusterctl.control.submit import serve, serve_options
from clusterctl.errors import BadInput, Error
from clusterctl.node.agent import tunnel
from tests.agents import models
from tests.control.runs.kit import listed, pids, send
from tests.control.runs.model_kit import CHAT, serving, with_openai
from tests.lab.machine import until
from tests.trainer import lora_runs, nf4_kit, tiny


class Reverse(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.read()[::-1])


def test_one_session_carries_many_connections_whole():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        (folder / tunnel.SEEN).touch()
        server = stack.enter_context(socketserver.ThreadingUnixStreamServer(f"{folder}/socket", Reverse))
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        stack.callback(server.shutdown)
        forward = stack.enter_context(Forward(0))
        forward.point(Host("here", openssh.connect(Login(host=LOCAL))), str(folder))
        assert forward.connected.wait(60)

        def comes_back(seed):
            data = random.Random(seed).randbytes(seed**3)
            with socket.create_connection(("127.0.0.1", forward.port), 60) as link:
                link.sendall(data)
                link.shutdown(socket.SHUT_WR)
                return link.makefile("rb").read() == data[::-1]

        assert all(ThreadPoolExecutor(32).map(comes_back, range(64)))
        with pytest.raises(Error, match="give another --port"):
            Forward(forward.port)


@pytest.mark.parametrize("header", [None, b"", b"Bearer", b"Bearer wrong", b"Basic right", b"Bearer right"])
def test_only_the_key_reaches_vllm(monkeypatch, header):
    monkeypatch.setenv(serve_key.HASH, hashlib.sha256(b"right").hexdigest())
    sent = []

    async def send(message):
        sent.append(message.get("status"))

    async def app(scope, receive, send):
        await send({"status": 200})

    scope = {"type": "http", "headers": [] if header is None else [(b"authorization", header)]}
    asyncio.run(serve_key.RequireKey(app)(scope, None, send))
    assert sent[0] == (200 if header == b"Bearer right" else 401)


REFUSED = {
    "decides that itself": "--api_key=sesame --api-k=sesame --host --uds= --ssl-keyfile=sesame",
    "a secret": "--hf-token=sesame --hf_token --hf-t=sesame --hf-token.a=sesame "
    "--tool-server=http://a:sesame@b "
    '--model-loader-extra-config={"s3_secret_access_key":"sesame"} --additional-config.api_key=sesame '
    "--chat-template=sesame-in-a-variable",
    "has not leased": "-tp -t -dp -dp=2 -dpl -pp -pcp -n2 -r "
    "--data-parallel-size --data_parallel_size_local=2 "
    "--data --pipeline-parallel-size=2 --pipe --prefill-context-parallel-size --nnodes --device-ids=0,1",
    "open a port": "--kv-transfer-config.kv_port=1 --kv_events_config={}",
}


@pytest.mark.parametrize("reason", REFUSED)
def test_options_that_leak_or_take_more_are_refused_and_not_echoed(monkeypatch, reason):
    monkeypatch.setenv("HF_TOKEN", "sesame-in-a-variable")
    for option in REFUSED[reason].split():
        with pytest.raises(BadInput, match=rf"^--?[a-z-]+ is not passed on .*{reason}") as refusal:
            serve_options.check(["--seed", "1", option])
        assert "sesame" not in str(refusal.value)


def test_other_options_are_passed_on():
    options = (
        "--max-model-len -1 --enable-auto-tool-choice --model-impl=vllm -q fp8 -O3 -cc.mode=3 -ep -dcp 2"
    )
    serve_options.check([*options.split(), "--hf-overrides", '{"eos_token": "a", "max_tokens": 3}'])


def test_the_server_stops_where_training_does_and_takes_no_other_default_from_the_model(tmp_path):
    folder = tiny.save_model(tmp_path, eos_token_id=5)
    (folder / "generation_config.json").write_text('{"eos_token_id": 7, "top_k": 1, "repetition_penalty": 9}')
    assert bridge.generation_config(folder) == {"eos_token_id": [tiny.END, 5, 7]}
    models.save_model(tmp_path / "chat", "qwen2_5")
    words = transformers.AutoTokenizer.from_pretrained(tmp_path / "chat")
    words.eos_token = "<|endoftext|>"  # as a base model has it, whose template ends a turn in another token
    words.save_pretrained(tmp_path / "chat")
    (tmp_path / "chat/generation_config.json").unlink()
    (tmp_path / "chat/config.json").write_text("{}")
    wanted = sorted(words.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"]))
    assert bridge.generation_config(tmp_path / "chat") == {"eos_token_id": wanted}


def test_a_short_key_is_refused(monkeypatch):
    monkeypatch.setenv(serve.KEY, "sesame")
    with pytest.raises(BadInput, match="20 or more"):
        serve.key()


def test_the_server_holds_gpus_of_one_node_or_else_cpus():
    def bundles(gpus, *nodes):
        keys = {"model": {"path": "a/b"}, "served_as": "a/b", "key_hash": "0", "gone_after": 10.0}
        job = ServeJob.model_validate({"engine": "serve", "gpus": gpus} | keys)
        return SERVE.prepare(job, [Capacity(f"n{i}", 8, count) for i, count in enumerate(nodes)]).bundles

    assert bundles(None, 0, 2) == [{"CPU": 1, "GPU": 1}]
    assert bundles(None, 0, 0) == bundles(0, 2) == [{"CPU": 8}]
    with pytest.raises(BadInput, match="no node has more than 2"):
        bundles(4, 2, 2)


CALLS = """
from concurrent.futures import ThreadPoolExecutor
asked = dict(model=model, messages=[{"role": "user", "content": "a b c"}], temperature=0, max_tokens=8)
answer = lambda _: client.chat.completions.create(**asked).choices[0].message.content
chunks = client.chat.completions.create(**asked, stream=True)
streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
print(*{*ThreadPoolExecutor(24).map(answer, range(24)), streamed}, sep="|")
"""


def vllm_on(node):
    """The server, and its engine and workers, which rename themselves."""
    return [*pids(node, "vllm.entrypoints"), *pids(node, "VLLM::")]


@pytest.fixture(scope="module")
def served(make_module_lab):
    """A lab whose head has no CPUs, and a run whose model has the answer `lab.answer`."""
    lab = make_module_lab(2)
    lab.inventory(nodes={"n1": {"cpus": 0}})
    lab.run("up")
    folder = tiny.save_model(lab.home / "job/model", hidden_size=256, max_position_embeddings=128)
    (folder / "chat_template.jinja").write_text(CHAT)
    (folder / "model.safetensors").chmod(0o644)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = words("a b c s", return_tensors="pt").input_ids
    tokens = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(prompt, max_new_tokens=8)
    lab.answer = words.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True).split()
    job = {"engine": "command", "command": "cp -r model $CLUSTERCTL_RUN_DIR", "working_dir": "job"}
    lab.write("job.toml", job | {"name": "made"})
    lab.run("submit", "job.toml")
    return lab


@pytest.mark.vllm
def test_openais_client_gets_the_models_answer_and_nothing_answers_without_the_key(served):
    lab, node = served, served["n2"]
    with serving(lab, "run:made") as (process, server):
        assert with_openai(lab, server, CALLS).split() == lab.answer != []
        status = "curl -s -o /dev/null -w '%{http_code}' " + server["url"].removesuffix("/v1")
        for route in ("v1/models", "health", "metrics", "docs", "tokenize -d {}", "invocations -d {}"):
            assert lab.laptop.sh(f"{status}/{route}", user="bob").stdout == "401", route
        listening = node.sh("ss -Hltnp").stdout.splitlines()
        ours = vllm_on(node)
        addresses = [line.split()[3] for line in listening if any(f"pid={pid}," in line for pid in ours)]
        assert len(ours) > 1 and [address for address in addresses if "127.0.0.1" not in address] == []
        for machine in (lab.laptop, lab["n1"], node):
            assert server["key"] not in str(machine.processes())
            found = machine.sh(f"grep -rlsF {server['key']} ~ /tmp", check=False)
            assert not found.stdout
        assert "uses the model" in lab.run("rm", "made", code=2).stderr

        send(node, "KILL", pids(node, "sys.stdin.buffer.read("))  # the session is opened again
        until(lambda: lab.laptop.sh(f"{status}/health", check=False).stdout == "401", 60)
        lab.interrupt(process)
    assert process.returncode == 130
    assert listed(lab)[server["id"]]["status"] == "STOPPED"
    assert not vllm_on(node)
    assert "run `clusterctl serve` again" in lab.run("submit", "--resume", server["id"], code=2).stderr
    assert lab.packets_to_outside() == 0


LOGPROBS = """
import json, urllib.request
prompts = json.load(open("prompts.json"))
asked = {"prompt": prompts, "max_tokens": 1, "logprobs": 23, "return_tokens_as_token_ids": True}  # no model
headers = {"Authorization": f"Bearer {client.api_key}", "Content-Type": "application/json"}
request = urllib.request.Request(f"{client.base_url}completions", json.dumps(asked).encode(), headers)
choices = json.load(urllib.request.urlopen(request))["choices"]
tops = [choice["logprobs"]["top_logprobs"][0] for choice in choices]
drawn = client.completions.create(model=model, prompt=prompts[0], n=64, max_tokens=24, logprobs=0).choices
print(json.dumps({
    "models": [one.id for one in client.models.list()],
    "table": [[top[f"token_id:{token}"] for token in range(23)] for top in tops],
    "drawn": [[token.strip() for token in choice.logprobs.tokens] for choice in drawn],
}))
"""


@pytest.mark.vllm
def test_a_lora_run_is_served_as_its_base_with_the_adapter_and_samples_as_it_trained(served):
    lab = served
    run = lora_runs.make(lab.home / "lora")
    narrow = {"do_sample": True, "top_k": 1, "repetition_penalty": 9.0, "eos_token_id": tiny.WORDS.index("a")}
    lab.write("lora/run/model/generation_config.json", json.dumps(narrow))
    lab.write("prompts.json", json.dumps(lora_runs.PROMPTS))
    job = {"engine": "command", "command": "cp -r model adapter $CLUSTERCTL_RUN_DIR", "name": "lora"}
    lab.write("lora.toml", job | {"working_dir": "lora/run"})
    lab.run("submit", "lora.toml")
    assert "a secret" in lab.run("serve", "run:lora", "--", "--hf-token", "sesame", code=2).stderr
    with serving(lab, "run:lora", "--", "--dtype=bfloat16", "--max-logprobs=23") as (_, server):
        answers = json.loads(with_openai(lab, server, LOGPROBS))
        listing = f"curl -s -o /dev/null -w '%{{http_code}}' {server['url']}/models"
        assert lab.laptop.sh(listing).stdout == "401"
    assert answers["models"] == ["run:lora"]
    assert run.share_of_the_change(torch.tensor(answers["table"])) == pytest.approx(1, abs=0.15)
    assert len({tokens[0] for tokens in answers["drawn"]}) > 10
    assert not {token for tokens in answers["drawn"] for token in tokens[:-1]} & {"a", "<end>"}
    assert {tokens[-1] for tokens in answers["drawn"]} >= {"a", "<end>"}


@pytest.mark.vllm
def test_an_nf4_run_is_served_in_4_bits_as_it_trained(served):
    lab = served
    base = tiny.save_model(lab.home / "nf4/base", **nf4_kit.WIDE)
    policy = nf4_kit.move_adapter(nf4_kit.ours(base, torch.bfloat16))
    nf4_kit.export(policy, base, lab.home / "nf4/run")
    lab.write("prompts.json", json.dumps(lora_runs.PROMPTS))
    with serving(lab, "nf4/run/model", "--", "--dtype=bfloat16", "--max-logprobs=23") as (_, server):
        table = torch.tensor(json.loads(with_openai(lab, server, LOGPROBS))["table"])
    assert "vLLM holds 14 of the 14 NF4 matrices in 4 bits" in lab.run("logs", server["id"]).stdout
    assert (table - lora_runs.trainers_logprobs(policy)).abs().mean() < 0.03
    assert lab.packets_to_outside() == 0


@pytest.mark.vllm
def test_it_ends_when_the_laptop_is_gone_and_says_why_vllm_failed(served):
    lab, key = served, "a-key-of-my-own-choosing"
    process = lab.start("serve", "job/model", "--gone-after=10", env={serve.KEY: key})
    until(lambda: vllm_on(lab["n2"]), 120, "vLLM")
    assert key not in lab.interrupt(process, signal.SIGKILL)
    ended = lab.json("logs", "serve", "-f")["lines"]
    assert "had been gone for 10 s" in ended[-1]
    assert [*listed(lab).values()][-1]["status"] == "STOPPED"
    assert not vllm_on(lab["n2"])
    assert "--no-such-option" in lab.run("serve", "run:made", "--", "--no-such-option", code=1).stderr
