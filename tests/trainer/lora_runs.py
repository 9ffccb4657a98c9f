"""The folder of a LoRA run whose adapter is so small that a merge in bf16 loses most of it."""

from dataclasses import dataclass
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers

from clusterctl.common.config.training import Train
from clusterctl.trainer.model import attention, lora, networks
from clusterctl.trainer.model.weights import AdapterWeights, PolicyWeights
from tests.trainer import small_changes, tiny

PROMPTS = small_changes.PROMPTS[:400]
CPU = torch.device("cpu")


@dataclass
class LoraRun:
    model: Path
    policy: torch.nn.Module  # as the learners had it, in bf16
    before: torch.Tensor  # the log-probs of each token after each of PROMPTS, by the base in fp64
    after: torch.Tensor  # the same by peft's base with the adapter

    def share_of_the_change(self, logprobs):
        """Each move is about as small as bf16's rounding, so only the slope over many can be judged."""
        true, seen = (self.after - self.before).flatten(), (logprobs - self.before).flatten()
        return (seen @ true / true.square().sum()).item()


def make(folder):
    base = tiny.save_model(folder / "base", **small_changes.SHAPE)
    policy = start(base)
    small_changes.step(policy, [(prompt, [2 + row % 2]) for row, prompt in enumerate(PROMPTS)])
    model = export(policy, base, folder / "run")
    exact = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).double().eval()
    before = logprobs(exact)
    after = logprobs(peft.PeftModel.from_pretrained(exact, folder / "run/adapter").double().eval())
    return LoraRun(model, policy, before, after)


def start(base):
    return networks.make_trainable(networks.load(f"node:{base}", torch.bfloat16, CPU), Train(lora_rank=8))


def export(policy, base, run):
    """Writes model/ and adapter/ as the trainer does."""
    config = transformers.AutoConfig.from_pretrained(base, dtype="float32")
    config.save_pretrained(run / "model")
    tiny.save_tokenizer(run / "model")
    policy.peft_config[lora.ADAPTER].save_pretrained(run / "adapter")
    safetensors.torch.save_file(dict(PolicyWeights(policy)), run / "model/model.safetensors")
    safetensors.torch.save_file(dict(AdapterWeights(policy)), run / "adapter" / lora.WEIGHTS_FILE)
    (run / "job.json").write_text("{}")
    for file in run.rglob("*"):
        file.chmod(0o755)
    return run / "model"


@torch.no_grad()
def logprobs(model):
    """By the model's own forward pass."""
    return model(torch.tensor(PROMPTS)).logits[:, -1].double().log_softmax(-1)


@torch.no_grad()
def trainers_logprobs(model):
    """The same, of a model that the trainer has loaded."""
    attention.use(model, "sdpa")
    return logprobs(model)
