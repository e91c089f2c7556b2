"""A model's sizes, from its config.json."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

FUSED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_UNGATED = (
    "gpt2",
    "gpt_neox",
    "gpt_neo",
    "gptj",
    "opt",
    "phi",
    "bloom",
    "falcon",
    "starcoder2",
    "gpt_bigcode",
)


@dataclass(frozen=True)
class ModelSizes:
    family: str
    blocks: int
    width: int
    query_width: int
    key_width: int
    mlp_width: int  # of all the experts that one token uses
    vocabulary: int
    tied: bool
    context: int
    linears: Mapping[str, tuple[int, int]]  # (inputs, outputs) of each linear layer of a block
    expert_parameters: int = 0  # in a block; they are neither adapted nor quantized

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "ModelSizes":
        """Exact for transformers of the usual kinds; any other is treated as one of the same width."""
        values = {**config, **(config.get("text_config") or {})}

        def first(*names: str, default: int) -> int:
            return next((values[name] for name in names if isinstance(values.get(name), int)), default)

        family = str(values.get("model_type"))
        width = first("hidden_size", "n_embd", "d_model", default=1024)
        heads = first("num_attention_heads", "n_head", default=1)
        head_size = first("head_dim", default=width // heads)
        query, key = heads * head_size, first("num_key_value_heads", default=heads) * head_size
        mlp = first("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", default=4 * width)
        experts = first("num_local_experts", "num_experts", "n_routed_experts", default=0)
        linears = {
            "q_proj": (width, query),
            "k_proj": (width, key),
            "v_proj": (width, key),
            "o_proj": (query, width),
        }
        if family == "gpt2":
            linears = {"c_attn": (width, 3 * width), "c_proj": (width, width)}
            linears |= {"c_fc": (width, mlp), "mlp.c_proj": (mlp, width)}
        elif family == "phi3":
            linears = {"qkv_proj": (width, query + 2 * key), "o_proj": (query, width)}
            linears |= {"gate_up_proj": (width, 2 * mlp), "down_proj": (mlp, width)}
        elif not experts:
            linears |= {"up_proj": (width, mlp), "down_proj": (mlp, width)}
            linears |= {} if family in _UNGATED else {"gate_proj": (width, mlp)}
        return cls(
            family,
            first("num_hidden_layers", "n_layer", "num_layers", default=1),
            width,
            query,
            key,
            mlp * first("num_experts_per_tok", default=1),
            first("vocab_size", default=32_000),
            bool(values.get("tie_word_embeddings", family not in (*FUSED_FAMILIES, "phi3"))),
            first("max_position_embeddings", "n_positions", default=2**31),
            linears,
            3 * experts * width * mlp,
        )

    @property
    def linear_parameters(self) -> int:
        return self.blocks * sum(inputs * outputs for inputs, outputs in self.linears.values())

    @property
    def embedding_parameters(self) -> int:
        positions = self.context if self.family == "gpt2" else 0
        return (self.vocabulary * (1 if self.tied else 2) + positions) * self.width

    @property
    def parameters(self) -> int:
        """Norms and biases are left out: they are under a thousandth of a real model."""
        return self.linear_parameters + self.blocks * self.expert_parameters + self.embedding_parameters

    @property
    def active_parameters(self) -> int:
        """The weights that one token is multiplied by."""
        experts = 3 * self.width * self.mlp_width * self.blocks if self.expert_parameters else 0
        return self.linear_parameters + experts + self.vocabulary * self.width

    def adapted(self, targets: str | Sequence[str]) -> list[tuple[int, int]]:
        """The linear layers of one block that get an adapter."""
        wanted = {target.rpartition(".")[2] for target in targets}
        return [
            size
            for name, size in self.linears.items()
            if targets == "all-linear" or name.rpartition(".")[2] in wanted
        ]
