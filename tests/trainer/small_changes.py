"""How much of a very small LoRA step a sampler sees."""

import torch
import transformers

from clusterctl.trainer.model import lora, networks
from clusterctl.trainer.model.packing import Pack
from tests.trainer import tiny

RMS = 1e-5  # of the change in the adapted weights
SHAPE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "initializer_range": 0.02}
PROMPTS = torch.randint(3, len(tiny.WORDS), (1000, 5), generator=torch.Generator().manual_seed(0)).tolist()


def shares_that_arrive(model, folder, sampled):
    """The slopes of the sampler's and the trainer's moves in log-prob over those of the same step in fp64.

    `sampled(prompts)` syncs, and gives one token with its log-prob for each prompt, by fixed seeds. Each
    move is about as small as bf16's rounding, so only the slope over many prompts can be judged.
    """
    before = sampled(PROMPTS)
    pairs = [(prompt, [token]) for prompt, (token, _) in zip(PROMPTS, before, strict=True)]
    exact = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).double().eval()

    @torch.no_grad()
    def logprobs():
        table = exact(torch.tensor(PROMPTS)).logits[:, -1].log_softmax(-1)
        true = table[range(len(pairs)), [token for token, _ in before]]
        return torch.stack([true, networks.Policy(model)(Pack.of(pairs), 1.0)[0]])

    start = logprobs()
    for name, change in step(model, pairs).items():
        exact.get_submodule(name).weight.data += change
    true, trainer = logprobs() - start
    after = sampled(PROMPTS)
    same = torch.tensor([old[0] == new[0] for old, new in zip(before, after, strict=True)])
    sampler = torch.tensor([new[1] - old[1] for old, new in zip(before, after, strict=True)]).double()
    moves = {"sampler": sampler, "trainer": trainer}
    return {who: (seen[same] @ true[same] / true[same].square().sum()).item() for who, seen in moves.items()}


def step(model, pairs):
    """One step of Adam that rewards the token "yes". Returns each layer's change, whose size is RMS."""
    advantages = torch.tensor([1.0 if response == [2] else -0.05 for _, response in pairs])
    layers = lora.layers(model)
    downs = torch.cat([layer.lora_A["default"].weight.detach() for layer in layers.values()], 1).float()
    # Adam's first step moves each number of B by the rate, and the change is 2 B A.
    rate = RMS / (2 * downs.square().sum(0).mean().sqrt().item())
    (-advantages @ networks.Policy(model)(Pack.of(pairs), 1.0)[0]).backward()
    torch.optim.Adam([layer.lora_B["default"].weight for layer in layers.values()], rate).step()
    changes = {}
    for name, layer in layers.items():
        change = 2 * layer.lora_B["default"].weight.double() @ layer.lora_A["default"].weight.double()
        changes[name] = change.detach().T if layer.fan_in_fan_out else change.detach()
    size = torch.cat([change.flatten() for change in changes.values()]).square().mean().sqrt()
    assert 0.8 * RMS < size < 1.2 * RMS
    return changes
