"""gpt-oss. Its experts are stored inputs first, with gate and up in alternate columns, and have biases."""

from studio.models.architectures.record import Architecture, ConfigJson, Place, period_of

_WINDOW_PERIOD = 2


def _even(_: ConfigJson, size: int) -> range:
    return range(0, size, 2)


def _odd(_: ConfigJson, size: int) -> range:
    return range(1, size, 2)


def _other_windows(config: ConfigJson) -> str | None:
    """Ollama reads no other period."""
    alternate = period_of(config.get("layer_types") or (), _WINDOW_PERIOD) == _WINDOW_PERIOD
    return None if alternate else "order of sliding-window blocks"


GPT_OSS = Architecture(
    "gpt-oss",
    rope_types=("yarn",),
    assumes={"swiglu_limit": 7.0, "attention_bias": True, "tie_word_embeddings": False},
    unsupported=_other_windows,
    counts={
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "intermediate_size",
    },
    window_period=_WINDOW_PERIOD,
    places={
        "self_attn.sinks": [Place("attn_sinks.weight")],
        "mlp.experts.gate_up_proj": [
            Place("ffn_gate_exps.weight", transposed=True, outputs=_even),
            Place("ffn_up_exps.weight", transposed=True, outputs=_odd),
        ],
        "mlp.experts.gate_up_proj_bias": [
            Place("ffn_gate_exps.bias", outputs=_even),
            Place("ffn_up_exps.bias", outputs=_odd),
        ],
        "mlp.experts.down_proj": [Place("ffn_down_exps.weight", transposed=True)],
        "mlp.experts.down_proj_bias": [Place("ffn_down_exps.bias")],
    },
    ollama_tokenizers=("gpt-4o",),
)
