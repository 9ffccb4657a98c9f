"""The networks that training uses (policy, reference and critic), built on transformers models.

Each takes a `Pack` of sequences, and returns one result for each response token.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from clusterctl.common.config.training import Train
from clusterctl.trainer.model import (
    activations,
    attention,
    forward_pass,
    kernels,
    loading,
    lora,
    quantization,
)
from clusterctl.trainer.model.forward_pass import ForwardPass
from clusterctl.trainer.model.logprobs import FusedLoss, LogprobHead, of_logits
from clusterctl.trainer.model.packing import Pack


def hidden_states(backbone: nn.Module, tokens: Tensor, positions: Tensor, attend: attention.Attend) -> Tensor:
    """Runs a model's backbone on packed tokens, and returns the last hidden states as [tokens, hidden size].

    `tokens` and `positions` are [tokens]. `attend` computes the attention of every layer.
    """
    output = backbone(input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend)
    return output.last_hidden_state[0]


def _response_outputs(module: nn.Module, chosen_pass: ForwardPass, pack: Pack) -> Tensor:
    """Runs a module on a pack, and returns its output at the positions that predict the response tokens.

    That is [response tokens, hidden size] for a backbone, and [response tokens, vocabulary] for a whole
    model.
    """
    if chosen_pass.packed:
        attend = attention.PackedAttention(pack.lengths, pack.tokens.device, layout=pack.layout)
        states = hidden_states(module, pack.tokens, pack.positions, attend)
        # A shared prompt's end is picked many times. On each device, this sums its gradient in a fixed order.
        return states[pack.logit_indexes] if states.is_cuda else states.index_select(0, pack.logit_indexes)

    sequences = pack.tokens.split(pack.lengths)
    if chosen_pass.alone:
        outputs = [module(input_ids=row[None], use_cache=False)[0][0] for row in sequences]
        return torch.cat(outputs)[pack.logit_indexes]

    # The padding follows each sequence, where a causal model cannot see it.
    rows = nn.utils.rnn.pad_sequence(list(sequences), batch_first=True)
    row_of = torch.searchsorted(pack.layout.bounds.long(), pack.logit_indexes, right=True) - 1
    return module(input_ids=rows, use_cache=False)[0][row_of, pack.positions[pack.logit_indexes]]


class Policy(nn.Module):
    """Wraps a language model so that it returns the log-probs of a pack's response tokens."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.forward_pass: ForwardPass = model.forward_pass
        if self.forward_pass.logits:
            self.head = LogprobHead(model.get_output_embeddings(), self.forward_pass.logits)
        module = loading.backbone(model) if self.forward_pass.logits else model
        # Through `partial`, so that the backbone is not registered as a submodule twice.
        self.response_outputs = partial(_response_outputs, module, self.forward_pass)

    def forward(
        self, pack: Pack, temperature: float, entropy: bool = False, fused_loss: FusedLoss | None = None
    ) -> Tensor:
        """Returns the response tokens' log-probs as [1, response tokens].

        `entropy` adds a row of entropies.
        """
        if self.forward_pass.logits:
            return self.head(self.response_outputs(pack), pack.targets, temperature, entropy, fused_loss)
        return of_logits(self.response_outputs(pack), pack.targets, temperature, entropy)


class Critic(nn.Module):
    """PPO's value model: a language model's backbone with a new scalar head, which starts at zero."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        output = model.get_output_embeddings()
        self.forward_pass: ForwardPass = model.forward_pass
        self.backbone = loading.backbone(model)
        self.value = nn.Linear(output.in_features, 1, device=output.weight.device, dtype=output.weight.dtype)
        nn.init.zeros_(self.value.weight)
        nn.init.zeros_(self.value.bias)

    def forward(self, pack: Pack) -> Tensor:
        """Returns the value of the state before each response token, in fp32 as [response tokens]."""
        return self.value(_response_outputs(self.backbone, self.forward_pass, pack))[:, 0].float()


def load(
    source: str,
    dtype: torch.dtype,
    device: torch.device,
    length: int | None = None,
    quantized: bool = False,
) -> Any:
    """Loads a language model without dropout, and gives it the attention and kernels that suit it.

    `model.forward_pass` then says how to run it on sequences of up to `length` tokens. `quantized` loads it
    in NF4.
    """
    attention.avoid_cudnn()
    chosen_pass = forward_pass.choose(source, dtype, device, length)
    if quantized:
        model = quantization.pretrained(source, dtype, device)
    else:
        model = loading.pretrained(source, dtype, device)

    if chosen_pass.packed:
        attention.use(model, attention.NAME)
    elif chosen_pass.eager:
        attention.use(model, "eager")
    model.forward_pass = chosen_pass
    kernels.install(model, dtype, device)
    return model


def make_trainable(model: Any, train: Train) -> Any:
    """Adds LoRA and gradient checkpointing as the job asks.

    The layers stay in evaluation mode, since in training mode some routers add noise or draw their experts.
    """
    if train.lora_rank:
        lora.add(model, train)
    model.eval()
    activations.set_recomputation(model, bool(train.gradient_checkpointing))
    return model
