"""Random-weight models in the shapes of real ones. Speed and memory don't depend on what weights hold."""

from pathlib import Path

_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {
    "1b": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
    "gemma3-1b": {
        "model_type": "gemma3_text",
        "vocab_size": 262_144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
    },
    "gpt2": {"model_type": "gpt2"},
}


def model_folder(name: str, tokenizer: str, scratch: Path) -> str:
    """A name that is not a shape is a real model, and is used as it is."""
    if name not in SHAPES:
        return name
    folder = scratch / f"model-{name}"
    if not (folder / "tokenizer.json").exists():
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        tokens = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
        context = {} if name == "gpt2" else {"max_position_embeddings": 8192}
        config = AutoConfig.for_model(**SHAPES[name], **context, eos_token_id=tokens.eos_token_id)
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        tokens.save_pretrained(folder)
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
    return str(folder)
