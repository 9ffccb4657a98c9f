"""The policy, the reference and the critic: models of transformers that read packed sequences."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from clusterctl.config.ppo import Train
from clusterctl.errors import BadInput, Error
from clusterctl.trainer import attention, hub
from clusterctl.trainer.logprobs import Head
from clusterctl.trainer.packing import Pack

MAX_PACKING_ERROR = {torch.float32: 1e-3, torch.bfloat16: 0.25}  # in the mean log-prob of arbitrary tokens


def hidden_states(backbone: nn.Module, tokens: Tensor, positions: Tensor, attend: attention.Attend) -> Tensor:
    output = backbone(input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend)
    return output.last_hidden_state[0]


def _picked_states(backbone: nn.Module, pack: Pack) -> Tensor:
    attend = attention.Packed(pack.lengths, pack.tokens.device)
    return hidden_states(backbone, pack.tokens, pack.positions, attend)[pack.picks]


class Policy(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.head = Head(model.get_output_embeddings())

    def forward(self, pack: Pack, temperature: float, entropy: bool = False) -> Tensor:
        """[1, response tokens] of log-probs, with the entropies in a second row if asked for."""
        return self.head(_picked_states(self.model.base_model, pack), pack.targets, temperature, entropy)


class Critic(nn.Module):
    """The policy's body under a new head, which starts at zero."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        output = model.get_output_embeddings()
        self.backbone = model.base_model
        self.value = nn.Linear(output.in_features, 1, device=output.weight.device, dtype=output.weight.dtype)
        nn.init.zeros_(self.value.weight)
        nn.init.zeros_(self.value.bias)

    def forward(self, pack: Pack) -> Tensor:
        """The value of the state in which each response token was chosen."""
        return self.value(_picked_states(self.backbone, pack))[:, 0].float()


def folder_of(source: str) -> Path:
    try:
        return hub.model_folder(source)
    except BadInput:
        raise
    except Error as error:  # the hub is out of reach, which another try may cure
        raise ConnectionError(str(error)) from None


def load(source: str, dtype: torch.dtype, device: torch.device, check: bool = False) -> Any:
    """A causal language model without dropout, on packed attention. `check` proves that it can take that."""
    transformers.logging.disable_progress_bar()
    folder = folder_of(source)
    try:
        config = transformers.AutoConfig.from_pretrained(folder)
        for key, value in config.to_dict().items():
            if re.search("dropout|pdrop|layerdrop", key) and isinstance(value, float):
                setattr(config, key, 0.0)
            elif value == "gelu_new":
                setattr(config, key, "gelu_pytorch_tanh")  # the same function in one kernel
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=dtype)
    except (OSError, ValueError) as error:
        raise BadInput(f"model.path: {source} is no causal language model that loads: {error}") from None
    model.to(device)
    if check and (problem := _packing_problem(model)):
        raise BadInput(
            f"model.path: the built-in trainer cannot train {source} ({config.model_type}): {problem}; "
            "choose a model with plain attention, such as Llama, Qwen2 or GPT-2"
        )
    model.set_attn_implementation(attention.NAME)
    return model


@torch.no_grad()
def _packing_problem(model: Any) -> str | None:
    """Compare our way to the log-probs with the model's own."""
    tokens = torch.arange(24, device=model.device) * 7 % model.get_output_embeddings().out_features
    rows = tokens.view(2, -1)
    logits = model(input_ids=rows, attention_mask=torch.ones_like(rows), use_cache=False).logits
    expected = logits[:, :-1].float().log_softmax(-1).gather(2, rows[:, 1:, None]).flatten()
    model.set_attn_implementation(attention.NAME)
    pack = Pack.of([(row[:1], row[1:]) for row in rows.tolist()]).to(model.device)
    attend = attention.Packed(pack.lengths, model.device)
    try:
        states = hidden_states(model.base_model, pack.tokens, pack.positions, attend)
    except (NotImplementedError, TypeError) as error:
        return str(error)
    if attend.calls != model.config.get_text_config().num_hidden_layers:
        return "not all of its layers use the attention interface of transformers"
    found = Head(model.get_output_embeddings())(states, pack.targets, 1.0, False)[0]
    error_size = (found - expected).abs().mean().item()
    if error_size > MAX_PACKING_ERROR[model.dtype]:
        return f"its log-probs change by {error_size:.3g} when sequences are packed"
    return None


def make_trainable(model: Any, train: Train) -> Any:
    """Add LoRA and gradient checkpointing as the job asks."""
    if train.lora_rank:
        _add_lora(model, train)
    checkpointing = train.gradient_checkpointing
    if model.device.type == "cuda" if checkpointing is None else checkpointing:
        enable = (
            getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        )
        enable({"use_reentrant": False})
    return model.train()


def _add_lora(model: Any, train: Train) -> None:
    import peft  # slow to import

    config = peft.LoraConfig(
        r=train.lora_rank,
        lora_alpha=train.lora_alpha or 2 * train.lora_rank,
        target_modules=train.lora_targets or "all-linear",
    )
    torch.manual_seed(train.seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
        try:
            peft.inject_adapter_in_model(config, model)
        except ValueError as error:
            raise BadInput(f"train.lora_targets is {train.lora_targets}: {error}") from None
    head = model.get_output_embeddings()
    if any(layer is head or not layer.lora_A for layer in lora_layers(model).values()):
        raise BadInput(
            f"train.lora_targets is {train.lora_targets}, which takes in an embedding or the output layer; "
            "name only linear layers inside the blocks"
        )


def lora_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


@contextmanager
def without_lora(model: nn.Module) -> Iterator[None]:
    layers = lora_layers(model).values()
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
