"""A model's sizes, from its config.json."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

# The model types whose MLP has two matrices. A gated one has three.
PLAIN_MLP: tuple[str, ...] = ("gpt2", "gpt_neo", "gpt_neox", "gptj", "gpt_bigcode")
PLAIN_MLP += ("opt", "bloom", "falcon", "phi", "starcoder2")
NORMED_HEADS = ("qwen3", "qwen3_moe")  # these normalize queries and keys


@dataclass(frozen=True)
class Shape:
    parameters: int
    layers: int
    hidden: int
    vocabulary: int
    heads: int
    kv_heads: int
    head_size: int
    inner: int  # the width of the MLP, or of all the experts through which a token passes
    gated: bool
    routed: bool  # its MLPs are experts, which are no linear layers
    tied: bool  # its output layer is its embedding
    normed_heads: bool

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        """Reads a decoder's config.json. Raises ValueError if that does not give the sizes."""
        config = config | config.get("text_config", {})

        def size(*names: str, default: int | None = None) -> int:
            found = next((config[name] for name in names if config.get(name)), default)
            if not isinstance(found, int) or found < 0:
                raise ValueError(f"it has no {names[0]}")
            return found

        hidden = size("hidden_size", "n_embd")
        layers = size("num_hidden_layers", "n_layer")
        heads = size("num_attention_heads", "n_head")
        vocabulary = size("vocab_size")
        kv_heads = size("num_key_value_heads", default=heads)
        head_size = size("head_dim", default=hidden // heads)
        inner = stored = size("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
        experts = size("num_local_experts", "num_experts", "n_routed_experts", default=0)
        if experts:
            each = size("moe_intermediate_size", default=inner)
            inner = each * size("num_experts_per_tok", default=1)
            stored = each * experts
        kind = config.get("model_type")
        gated = kind not in PLAIN_MLP
        normed = kind in NORMED_HEADS
        qkv = (heads + 2 * kv_heads) * head_size
        attention = hidden * (qkv + heads * head_size) + qkv * (kind == "qwen2") + 2 * head_size * normed
        layer = attention + (2 + gated) * hidden * stored + 2 * hidden
        tied = config.get("tie_word_embeddings", str(kind).startswith(("gpt2", "gemma", "opt", "bloom")))
        embeddings = hidden * (vocabulary * (1 if tied else 2) + size("n_positions", default=0))
        parameters = layers * layer + embeddings + hidden
        sizes = parameters, layers, hidden, vocabulary, heads, kv_heads, head_size, inner
        return cls(*sizes, gated, experts > 0, bool(tied), normed)

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The sides of each linear layer in a block, by its name in Llama."""
        queries = self.heads * self.head_size
        keys = self.kv_heads * self.head_size
        widths = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "o_proj": queries}
        if not self.routed:
            widths |= dict.fromkeys(["up_proj", "down_proj"] + ["gate_proj"] * self.gated, self.inner)
        return {name: (self.hidden, width) for name, width in widths.items()}

    @property
    def linear_parameters(self) -> int:
        return self.layers * sum(rows * columns for rows, columns in self.matrices.values())

    @property
    def largest_tensor(self) -> int:
        return max(
            self.vocabulary * self.hidden, *(rows * columns for rows, columns in self.matrices.values())
        )

    def adapter_parameters(self, rank: int, targets: Sequence[str] | None) -> int:
        """Where a target has another name than in Llama, all linear layers count."""
        names = {target.rpartition(".")[2] for target in targets or ()}
        adapted = names if names and names <= self.matrices.keys() else self.matrices
        return self.layers * rank * sum(sum(self.matrices[name]) for name in adapted)

    def kv_bytes(self, tensor_parallel: int = 1) -> int:
        """The KV cache of one token in 16 bits, on one GPU."""
        return 4 * self.layers * self.kv_heads * self.head_size // min(tensor_parallel, self.kv_heads)
