"""An executor that computes nothing, under vLLM's real AsyncScheduler, which GPUs use and CPUs do not.

A token and its log-prob follow from the request's seed, its place, the token before it and the weights'
version. It fails where a GPU would compute with stale or freed memory. This needs vLLM to import.
"""

import time
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput


@dataclass(slots=True)
class Row:
    seed: int
    tokens: list[int]
    computed: int


class Batch(Future):
    """It is on the device until the engine asks for its result."""

    def __init__(self, output, unfinished):
        super().__init__()
        self.set_result(output)
        self.unfinished = unfinished
        unfinished.add(self)

    def result(self, timeout=None):
        self.unfinished.discard(self)
        return super().result()


class NullExecutor(UniProcExecutor):
    def _init_executor(self):
        super()._init_executor()  # a real worker describes the KV cache
        self.vllm_config.scheduler_config.async_scheduling = True
        self.text = [2]  # responses are passages of this
        self.version = 0
        self.rows = {}
        self.written = {}  # the version of the weights that filled each block
        self.unfinished = set()
        self.cached_tokens = self.preemptions = 0
        self.seconds = 0.0  # of CPU time in here

    def draw(self, seed, tokens):
        """Returns the next token and its log-prob, which is exact in fp32."""
        token = self.text[(seed * 7919 + len(tokens)) % len(self.text)]
        return token, -((tokens[-1] + 3 * len(tokens) + seed) % 512) / 64 - 10 * self.version

    def change_weights(self):
        assert not self.unfinished, "a batch is still reading the weights"
        self.version += 1

    def sleep(self, level=1):
        assert not self.unfinished, "a batch is still using the memory"
        self.written.clear()
        super().sleep(level)

    def execute_model(self, scheduler_output, non_block=False):
        start, step = time.process_time(), scheduler_output
        self.preemptions += len(step.preempted_req_ids or ())
        for name in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self.rows.pop(name, None)
        for blocks in filter(None, step.scheduled_cached_reqs.new_block_ids):
            self._allocate(blocks[0])
        for new in step.scheduled_new_reqs:  # they may share blocks that this very batch fills
            self._allocate(new.block_ids[0][self._shared_blocks(new) :])
        for new in step.scheduled_new_reqs:
            self._admit(new)
        self.output = self._sample(step.num_scheduled_tokens)
        self.seconds += time.process_time() - start
        return Batch(None if step.num_scheduled_tokens else self.output, set())

    def sample_tokens(self, grammar_output, non_block=False):
        return Batch(self.output, self.unfinished)

    def _shared_blocks(self, new):
        return new.num_computed_tokens // self.vllm_config.cache_config.block_size

    def _admit(self, new):
        shared = new.block_ids[0][: self._shared_blocks(new)]
        assert all(self.written.get(block) == self.version for block in shared), "a stale prefix"
        self.rows[new.req_id] = Row(
            new.sampling_params.seed, list(new.prefill_token_ids), new.num_computed_tokens
        )
        self.cached_tokens += new.num_computed_tokens

    def _allocate(self, blocks):
        self.written |= dict.fromkeys(blocks, self.version)

    def _sample(self, scheduled):
        assert not (scheduled and self.is_sleeping), "it decodes in its sleep"
        sampled, logprobs = [], []
        for name, count in scheduled.items():
            row = self.rows[name]
            row.computed += count
            token, logprob = self.draw(row.seed, row.tokens)
            sampled.append([token] if row.computed == len(row.tokens) else [])  # or it is within the prompt
            row.tokens += sampled[-1]
            logprobs.append(logprob)
        ids = np.array([tokens[0] if tokens else 0 for tokens in sampled]).reshape(-1, 1)
        table = LogprobsLists(ids, np.array(logprobs, np.float32).reshape(-1, 1), np.ones(len(ids), int))
        return ModelRunnerOutput(req_ids=list(scheduled), sampled_token_ids=sampled, logprobs=table)
