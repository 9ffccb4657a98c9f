"""The host's CPU time for a sampled token, beside an earlier commit's, on vLLM's real AsyncScheduler.

The executor computes nothing, and its own time is left out. So this is what a GPU must hide behind its
forward pass. Each commit has a process, and they take turns.
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

REPO = Path(__file__).parents[1]
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = 64
SAMPLES = 8
PROMPT_TOKENS = 256
NEW_TOKENS = 256
TURNS = 4
OBSERVATION_TOKENS = 32
ROUNDS = 8
STOP = ["</answer>", "\nQuestion: "]  # any token may complete one that ends in a space
CASES = ("plain", "lag", "stop strings", "agents")
ENGINE = {
    "distributed_executor_backend": "tests.trainer.sampling.null_executor.NullExecutor",
    "max_num_seqs": PROMPTS * SAMPLES,
    "max_num_batched_tokens": 8192,
    "block_size": 32,  # the nearest to a GPU's 16 that the CPU worker takes
    "kv_cache_memory_bytes": 128 << 20,
}
LOCAL = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def save_model(folder: Path) -> Any:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


class Workload:
    """The engine of whichever commit is first on the path. Prompts and responses are passages of our docs."""

    def __init__(self, folder: Path) -> None:
        from clusterctl.common.config.ppo import PpoJob
        from clusterctl.trainer.sampling import EngineSpec, Request, vllm
        from clusterctl.trainer.sampling.stop_strings import StopStrings

        tokenizer = save_model(folder)
        job = {
            "model": {"path": f"node:{folder}"},
            "data": {"train": "unused"},
            "reward": {"rule": "math"},
            "rollout": {"max_new_tokens": NEW_TOKENS},
            "placement": {"device": "cpu", "learners": 1, "engines": 1, "cpus": 1},
        }
        spec = EngineSpec(PpoJob.model_validate(job), 0, "float32", [0], False)
        usual = vllm.engine_arguments
        with mock.patch.object(vllm, "engine_arguments", lambda spec: usual(spec) | ENGINE):
            self.engine: Any = vllm.VllmEngine(spec)
        self.executor = self.engine.llm.llm_engine.model_executor
        text = "".join(file.read_text() for file in sorted((REPO / "docs").rglob("*.md")))
        endless = re.sub("|".join(map(re.escape, [*STOP, *tokenizer.all_special_tokens])), "", text)
        self.text = self.executor.text = tokenizer.encode(endless, verbose=False)
        self.request = Request
        self.stop_strings = StopStrings(tokenizer, STOP)
        self.rng = random.Random(0)

    def microseconds(self, case: str) -> float:
        prompts = [self.passage(PROMPT_TOKENS) for _ in range(PROMPTS)]
        contexts = dict(enumerate(prompt for prompt in prompts for _ in range(SAMPLES)))
        self.engine.stop_strings = self.stop_strings if case == "stop strings" else None
        self.engine.llm.reset_prefix_cache()
        start = time.process_time() - self.executor.seconds
        tokens = {"lag": self.lag, "agents": self.agents}.get(case, self.plain)(contexts)
        seconds = time.process_time() - self.executor.seconds - start
        assert tokens == len(contexts) * NEW_TOKENS, tokens
        return 1e6 * seconds / tokens

    def passage(self, tokens: int) -> list[int]:
        first = self.rng.randrange(len(self.text) - tokens)
        return self.text[first : first + tokens]

    def seed(self) -> int:
        return self.rng.randrange(1 << 31)

    def plain(self, contexts: dict[int, list[int]]) -> int:
        requests = {key: self.request(context, self.seed()) for key, context in contexts.items()}
        if hasattr(self.engine, "generate"):
            return sum(len(response.tokens) for response in self.engine.generate([*requests.values()], 1.0))
        return sum(len(response.tokens) for response in self.finish(requests, None).values())

    def lag(self, contexts: dict[int, list[int]]) -> int:
        """Every response pauses halfway for a sync, which empties the cache."""
        requests = {key: self.request(context, self.seed()) for key, context in contexts.items()}
        for _ in range(NEW_TOKENS // 2 // ROUNDS):
            self.engine.poll(requests, ROUNDS)
            requests = {}
        begun = self.engine.abort()
        self.engine.llm.reset_prefix_cache()
        requests = {key: self.request(contexts[key], self.seed(), one.tokens) for key, one in begun.items()}
        return sum(len(one.tokens) for one in (*begun.values(), *self.finish(requests, ROUNDS).values()))

    def agents(self, contexts: dict[int, list[int]]) -> int:
        """Each turn is a request, whose context is all turns and observations so far."""
        tokens = 0
        limit = NEW_TOKENS // TURNS
        for _ in range(TURNS):
            requests = {key: self.request(one, self.seed(), limit=limit) for key, one in contexts.items()}
            for key, response in self.finish(requests, ROUNDS).items():
                contexts[key] = contexts[key] + response.tokens + self.passage(OBSERVATION_TOKENS)
                tokens += len(response.tokens)
        return tokens

    def finish(self, requests: dict[int, Any], rounds: int | None) -> dict[int, Any]:
        ended = self.engine.poll(requests, rounds).ended
        while len(ended) < len(requests):
            ended |= self.engine.poll({}, rounds).ended
        return ended


def serve() -> None:
    """Answers each case that it reads with its time."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to stdout
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(Path(folder))
        for case in sys.stdin:
            print(workload.microseconds(case.strip()), file=answers)


def start(source: Path) -> subprocess.Popen[str]:
    variables = os.environ | LOCAL | {"PYTHONPATH": f"{source}:{REPO}", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, "--serve"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables)


def ask(process: subprocess.Popen[str], case: str) -> float:
    assert process.stdin and process.stdout
    print(case, file=process.stdin, flush=True)
    return float(process.stdout.readline() or sys.exit("the engine's process has failed"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", default="6533e13", help="the commit to compare with")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve()
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "-C", REPO, "archive", arguments.baseline, "clusterctl"])
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        with start(Path(old)) as before, start(REPO) as now:
            runs = [
                {case: (ask(before, case), ask(now, case)) for case in CASES}
                for _ in range(arguments.repeats)
            ]
    print(f"| Case | µs a token at {arguments.baseline} | Now | Now, over plain sampling then |")
    print("|---|---|---|---|")
    for case in CASES:
        then, since = (median(run[case][side] for run in runs) for side in (0, 1))
        ratio = median(run[case][1] / run["plain"][0] for run in runs)
        print(f"| {case.capitalize()} | {then:.1f} | {since:.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
