"""Tiny random models of each family, with a tokenizer that needs no download."""

import functools
import json

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COLOURS = ["red", "green", "blue", "yellow", "black", "white", "pink", "brown"]
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 8},
    "gemma2": {
        "head_dim": 16,
        "sliding_window": 8,
        "final_logit_softcapping": 3.0,
        "attn_logit_softcapping": 2.0,
    },
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "phi3": {},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}


def questions(count=24):
    """Prompt/completion rows, all different and of uneven lengths."""
    return [
        {
            "prompt": f"What colour is box {n}?" + " Please say." * (n % 4),
            "completion": f"It is {COLOURS[n % 8]}.",
        }
        for n in range(count)
    ]


def pairs(count=24):
    return [
        {
            "prompt": row["prompt"],
            "chosen": row["completion"],
            "rejected": "I do not know" + " at all" * (n % 3),
        }
        for n, row in enumerate(questions(count))
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


@functools.cache
def _vocabulary():
    from tokenizers import ByteLevelBPETokenizer

    bpe = ByteLevelBPETokenizer()
    text = [value for row in pairs() for value in row.values()] + ["user assistant system"] * 4
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    bpe.train_from_iterator(text, vocab_size=320, special_tokens=special, show_progress=False)
    return bpe.to_str()


def tokenizer(chat_template=CHATML):
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary()),
        eos_token="<|im_end|>" if chat_template else "<|endoftext|>",
        pad_token="<|endoftext|>",
        chat_template=chat_template,
    )


def model(family="llama", seed=0, **overrides):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
    }
    if family != "gpt2":
        shape |= {"intermediate_size": 128, "num_key_value_heads": 2}
    tokens = {"vocab_size": 320, "bos_token_id": None, "eos_token_id": 2, "pad_token_id": 0}
    # Large enough that attention is far from uniform, so that a wrong mask shows.
    values = shape | tokens | {"initializer_range": 0.1} | FAMILIES.get(family, {}) | overrides
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **values), attn_implementation="eager"
    )


def save(folder, family="llama", seed=0, dtype="float32", **overrides):
    import torch

    model(family, seed, **overrides).to(getattr(torch, dtype)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
