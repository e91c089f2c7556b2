"""Random-weight models in the shapes of real ones. Speed and memory don't depend on what weights hold."""

import json
import os
import shutil
from collections import ChainMap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
_GEMMA4 = {"model_type": "gemma4_text", "num_attention_heads": 8, "final_logit_softcapping": 30.0}
_QWEN3_30B = {"model_type": "qwen3_moe", "head_dim": 128}
# What a shape leaves out is transformers' default for its type.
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
    "gemma3-27b": {
        "model_type": "gemma3_text",
        "vocab_size": 262_208,
        "hidden_size": 5376,
        "intermediate_size": 21_504,
        "num_hidden_layers": 62,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "head_dim": 128,
        "query_pre_attn_scalar": 168,
        "sliding_window": 1024,
    },
    "gpt2": {"model_type": "gpt2"},
    "qwen3.5-4b": {
        "model_type": "qwen3_5_text",
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "tie_word_embeddings": True,
    },
    "qwen3.5-9b": {"model_type": "qwen3_5_text"},
    "gemma4-e2b": _GEMMA4
    | {
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    },
    "gemma4-e4b": _GEMMA4
    | {
        "hidden_size": 2560,
        "intermediate_size": 10_240,
        "num_hidden_layers": 42,
        "num_key_value_heads": 2,
        "num_kv_shared_layers": 18,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "qwen3-30b": _QWEN3_30B | {"num_hidden_layers": 48},
    "qwen3-30b-12-blocks": _QWEN3_30B | {"num_hidden_layers": 12},
}


# Too large to make whole, so the first blocks' weights serve for all.
_REPEATED_BLOCKS = {"gpt-oss-20b": 2, "qwen3-30b": 1, "gemma3-27b": 1}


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
        values = SHAPES[name] | context | {"eos_token_id": tokens.eos_token_id}
        period = _REPEATED_BLOCKS.get(name)
        config = AutoConfig.for_model(**values | ({"num_hidden_layers": period} if period else {}))
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder, max_shard_size="10GB")
        del model
        if period:
            _repeat_blocks(folder, period, values["num_hidden_layers"])
            whole = AutoConfig.for_model(**values, architectures=config.architectures, dtype="bfloat16")
            whole.save_pretrained(folder)
        tokens.save_pretrained(folder)
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
    return str(folder)


def with_context(folder: str, tokens: int) -> str:
    """The same model, able to hold so many tokens. Its weights are links."""
    longer = Path(f"{folder}-{tokens}")
    if not longer.exists():
        shutil.copytree(folder, longer, copy_function=os.link, ignore=shutil.ignore_patterns("config.json"))
        config = json.loads(Path(folder, "config.json").read_text())
        (longer / "config.json").write_text(json.dumps(config | {"max_position_embeddings": tokens}))
    return str(longer)


def _repeat_blocks(folder: Path, period: int, depth: int) -> None:
    from safetensors.torch import load_file, save_file

    first = (folder / "model.safetensors").rename(folder / "first.safetensors")
    tensors = load_file(first)

    def write(block: int) -> dict[str, str]:
        source = f".layers.{block % period}."
        own = {key.replace(source, f".layers.{block}."): one for key, one in tensors.items() if source in key}
        save_file(own, folder / f"block-{block}.safetensors", {"format": "pt"})
        return dict.fromkeys(own, f"block-{block}.safetensors")

    with ThreadPoolExecutor(8) as pool:
        files = ChainMap(dict.fromkeys(tensors, first.name), *pool.map(write, range(period, depth)))
    index = {"metadata": {}, "weight_map": dict(files)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
