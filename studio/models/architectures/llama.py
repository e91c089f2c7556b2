"""Llama and the families that differ little from it, and GPT-2."""

from collections.abc import Mapping

from studio.models.architectures.record import MLP_WIDTH, WINDOW, Architecture, ConfigJson, Keys, Shape

LLAMA = Architecture(
    "llama",
    rope_types=("default", "linear", "yarn", "llama3", "longrope"),
    interleaved=True,
    optional_biases=True,
)

PHI3 = Architecture(
    "phi3",
    rope_types=("default", "longrope"),
    repeats_original_context=True,
    # llama.cpp wants the key, though it applies no window.
    derive=lambda config: {WINDOW: config["sliding_window"] or 0},
)

GPT2 = Architecture(
    "gpt2",
    activations=("gelu_pytorch_tanh", "gelu_new"),
    rotary=False,
    counts={MLP_WIDTH: "n_inner"},
    derive=lambda config: {MLP_WIDTH: config["n_inner"] or 4 * config["hidden_size"]},
)


def _ministral3_settings(keys: Keys, _: Mapping[str, Shape]) -> ConfigJson:
    """Files of Mistral Small 3 have this architecture too, with neither YaRN nor a temperature."""
    rope = {
        "llama_4_scaling_beta": keys.get("attention.temperature_scale", 0.0),
        "original_max_position_embeddings": keys.get(
            "rope.scaling.original_context_length", keys["context_length"]
        ),
    }
    return {
        "rope_parameters": rope | ({"mscale": 1.0} if keys.get("rope.scaling.yarn_log_multiplier") else {})
    }


MINISTRAL3 = Architecture(
    "mistral3",
    interleaved=True,
    rope_factors={
        # Ollama's keys, then llama.cpp's.
        "rope.scaling_beta": "llama_4_scaling_beta",
        "rope.scaling.beta_fast": "beta_fast",
        "rope.scaling.beta_slow": "beta_slow",
        "rope.scaling.mscale": "mscale",
        "rope.scaling.mscale_all_dim": "mscale_all_dim",
        "attention.temperature_scale": "llama_4_scaling_beta",
        "rope.scaling.yarn_beta_fast": "beta_fast",
        "rope.scaling.yarn_beta_slow": "beta_slow",
        "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    },
    recover=_ministral3_settings,
    ollama_tokenizers=("tekken",),
)

_NO_ROPE_PERIOD = 4


def _other_blocks_without_rope(config: ConfigJson) -> str | None:
    depth = config.get("num_hidden_layers", _NO_ROPE_PERIOD)
    period = config.get("no_rope_layer_interval", _NO_ROPE_PERIOD)
    rotary = config.get("no_rope_layers") or [(index + 1) % period for index in range(depth)]
    usual = all(bool(one) == bool((index + 1) % _NO_ROPE_PERIOD) for index, one in enumerate(rotary[:depth]))
    return None if usual else "choice of blocks without RoPE"


SMOLLM3 = Architecture(
    "smollm3",
    interleaved=True,
    assumes={"attention_bias": False, "mlp_bias": False},
    unsupported=_other_blocks_without_rope,
)
