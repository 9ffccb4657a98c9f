"""Reads a model's dimensions from its config.json, and counts its parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

# The model types whose MLP has two matrices. A gated one has three.
PLAIN_MLP: tuple[str, ...] = ("gpt2", "gpt_neo", "gpt_neox", "gptj", "gpt_bigcode")
PLAIN_MLP += ("opt", "bloom", "falcon", "phi", "starcoder2")
NORMED_HEADS = ("qwen3", "qwen3_moe")  # these normalize queries and keys


@dataclass(frozen=True)
class Shape:
    """The dimensions of a decoder-only transformer, as far as the memory estimate needs them."""

    parameters: int
    layers: int
    hidden: int
    vocabulary: int
    heads: int
    kv_heads: int
    head_size: int
    inner: int  # the width of the MLP, or of all the experts through which a token passes
    gated: bool
    routed: bool  # a mixture of experts, whose MLPs do not count as linear layers
    tied: bool  # its output layer is its embedding
    normed_heads: bool

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        """Builds the shape from a parsed config.json. Raises ValueError if a needed size is missing."""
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

        inner = size("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
        stored = inner  # the width of all experts together, including those that a token skips
        experts = size("num_local_experts", "num_experts", "n_routed_experts", default=0)
        if experts:
            each = size("moe_intermediate_size", default=inner)
            inner = each * size("num_experts_per_tok", default=1)
            stored = each * experts

        kind = config.get("model_type")
        gated = kind not in PLAIN_MLP
        normed = kind in NORMED_HEADS
        qkv = (heads + 2 * kv_heads) * head_size
        attention = hidden * (qkv + heads * head_size)
        if kind == "qwen2":  # it has biases for queries, keys and values
            attention += qkv
        if normed:
            attention += 2 * head_size
        mlp_matrices = 3 if gated else 2
        layer = attention + mlp_matrices * hidden * stored + 2 * hidden

        tied = config.get("tie_word_embeddings", str(kind).startswith(("gpt2", "gemma", "opt", "bloom")))
        embeddings = hidden * (vocabulary * (1 if tied else 2) + size("n_positions", default=0))
        parameters = layers * layer + embeddings + hidden
        sizes = parameters, layers, hidden, vocabulary, heads, kv_heads, head_size, inner
        return cls(*sizes, gated, experts > 0, bool(tied), normed)

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The two dimensions of each linear layer in a transformer block, by the layer's name in Llama."""
        queries = self.heads * self.head_size
        keys = self.kv_heads * self.head_size
        widths = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "o_proj": queries}
        if not self.routed:
            widths["up_proj"] = self.inner
            widths["down_proj"] = self.inner
            if self.gated:
                widths["gate_proj"] = self.inner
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
        """Returns the number of parameters in a LoRA adapter of this rank on the `targets` layers.

        If there are no targets, or a target's name is not one of Llama's, all linear layers are counted.
        """
        names = {target.rpartition(".")[2] for target in targets or ()}
        adapted = names if names and names <= self.matrices.keys() else self.matrices
        return self.layers * rank * sum(sum(self.matrices[name]) for name in adapted)

    def kv_bytes(self, tensor_parallel: int = 1) -> int:
        """Returns the bytes that one token takes in a 16-bit KV cache, on each GPU of a sampling engine."""
        return 4 * self.layers * self.kv_heads * self.head_size // min(tensor_parallel, self.kv_heads)
