"""Real llama.cpp runs the files as torch runs the models, and they can be read back."""

import io

import gguf
import pytest
import sentencepiece
import torch
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GemmaTokenizer,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
)

from studio.engine.gguf import reader
from studio.errors import StudioError
from studio.events import Log, Monitor
from tests import tiny
from tests.export import support
from tests.export.support import TEXT, divergence, export, llama_ids, llama_logits, logits, save_model
from tests.loading import loaded

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
ORIGINAL = "original_max_position_embeddings"
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0, 1.2, 1.5, 2.0, 2.0, 3.0]}
LONGROPE |= {"long_factor": [1.5, 2.0, 4.0, 8.0, 9.0, 9.0], "partial_rotary_factor": 0.75}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
MODELS = {
    "llama": ("llama", {}),
    "llama-biases-wide-heads": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama-tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama3-short": ("llama", {"rope_parameters": LLAMA3 | {ORIGINAL: 32}}),
    "llama3": (
        "llama",
        {"rope_parameters": LLAMA3 | {ORIGINAL: 8192, "rope_theta": 5e5}, "max_position_embeddings": 2**17},
    ),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen2-yarn": (
        "qwen2",
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, ORIGINAL: 128}},
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma2": ("gemma2", {}),
    "gemma3": ("gemma3_text", {}),
    "gemma3-scaled": (
        "gemma3_text",
        {"rope_parameters": GEMMA3_ROPE, "num_hidden_layers": 7, "layer_types": None},
    ),
    "phi3": ("phi3", {}),
    "phi3-longrope": ("phi3", {"rope_parameters": LONGROPE, ORIGINAL: 64}),
    "gpt2": ("gpt2", {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_and_the_reloaded_file_agree_with_torch(name, tmp_path):
    family, overrides = MODELS[name]
    model = save_model(tmp_path / "model", family, **overrides)
    (written,) = export(tmp_path / "model", tmp_path / "out", quants="F16", check=False).models
    ids, found = llama_logits(written.path, TEXT * 3)  # long enough for RoPE scaling and windows to show
    assert ids == AutoTokenizer.from_pretrained(tmp_path / "model").encode(TEXT * 3)
    wanted = logits(model, ids)
    assert (found - wanted).abs().max() < 0.01 * wanted.abs().max()
    reloaded = loaded(written.path)
    assert (logits(reloaded, ids) - wanted).abs().max() < 0.01 * wanted.abs().max()


def test_llama_cpp_runs_every_type(tmp_path):
    model = save_model(tmp_path / "model", hidden_size=256, intermediate_size=256, initializer_range=0.04)
    limits = {"Q4_0": 0.03, "Q4_K_M": 0.02, "Q5_K_M": 0.006, "Q6_K": 0.002, "Q8_0": 5e-4, "BF16": 1e-4}
    for written in export(tmp_path / "model", tmp_path / "out", quants=list(limits), check=False).models:
        ids, found = llama_logits(written.path)
        assert divergence(logits(model, ids), found) < limits[written.kind]


def test_gemma_3_is_written_without_its_vision_tower(tmp_path):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Gemma3Config(
        text_config=tiny.model("gemma3_text").config, vision_config=vision | {"image_size": 32}
    )
    model = Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    (written,) = export(tmp_path / "model", tmp_path / "out", quants="F16").models
    ids, found = llama_logits(written.path)
    assert divergence(logits(model, ids), found) < 1e-4
    assert written.check.verdict == "passed"


def test_a_window_that_llama_cpp_ignores_is_reported_and_fails_the_check(tmp_path):
    save_model(tmp_path / "model", "mistral")
    events = []
    assert (
        export(tmp_path / "model", tmp_path / "out", monitor=Monitor(events.append), quants="F16").verdict
        == "failed"
    )
    assert any(isinstance(event, Log) and "sliding window" in event.text for event in events)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"v_proj": 3}}),
        ("gemma2", {}),
        ("gpt2", {"fan_in_fan_out": True}),
    ],
)
def test_llama_cpp_applies_a_gguf_adapter(family, settings, tmp_path):
    base = save_model(tmp_path / "base", family)
    live = support.save_adapter(tmp_path / "adapter", tmp_path / "base", **settings)
    (whole,) = export(tmp_path / "base", tmp_path / "whole", quants="F16", check=False).models
    (adapter,) = export(tmp_path / "adapter", tmp_path / "out", "gguf-adapter").models
    ids, found = llama_logits(whole.path, TEXT, "--lora", adapter.path)
    assert divergence(logits(live, ids), found) < 1e-3 * divergence(logits(live, ids), logits(base, ids))
    assert adapter.check.kl_divergence < 1e-6


# The patterns as the models' own tokenizer.json files have them.
SPLITS = {
    "qwen2": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "qwen35": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "llama-bpe": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "tekken": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "gpt-4o": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}


def byte_level(name, splitter=None):
    """Its merges are learned without any splitting, so that a wrong way of splitting changes the ids."""
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend = Tokenizer(models.BPE(ignore_merges=name in ("llama-bpe", "tekken")))
    backend.pre_tokenizer, backend.decoder = whole, decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, initial_alphabet=whole.alphabet(), show_progress=False
    )
    backend.train_from_iterator([TEXT[start : start + 5] for start in range(len(TEXT))], trainer)
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    steps = {"gpt-2": [gpt2], "smollm": [pre_tokenizers.Digits(individual_digits=True), gpt2]}.get(name)
    pattern = splitter or SPLITS.get(name, SPLITS["llama-bpe"])
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        steps or [pre_tokenizers.Split(Regex(pattern), "isolated"), whole]
    )
    backend.add_tokens(["<think>"])
    if name in ("llama-bpe", "lfm2"):
        backend.post_processor = processors.TemplateProcessing(
            "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|endoftext|>", eos_token="<|im_end|>", chat_template=tiny.CHATML
    )


def written_with(tokenizer, tmp_path, **settings):
    save_model(tmp_path / "model", tokenizer=tokenizer, vocab_size=448)
    (written,) = export(tmp_path / "model", tmp_path / "out", quants="F16", **settings).models
    return written


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "dbrx", *SPLITS])
def test_byte_level_vocabularies_give_the_same_ids(name, tmp_path):
    tokenizer, text = byte_level(name), f"{TEXT}<|im_end|> <think>x"
    path = written_with(tokenizer, tmp_path, check=False).path
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.pre"].contents() == name
    assert llama_ids(path, text) == tokenizer.encode(text) == reader.read_tokenizer(path).encode(text)


def test_an_unknown_way_of_splitting_is_refused(tmp_path):
    with pytest.raises(StudioError, match="the way its tokenizer splits"):
        written_with(byte_level("other", r"\w+|\W"), tmp_path)


def sentencepiece_tokenizer(style):
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(
            [*TEXT.replace("🙂", "").splitlines(), *(row["prompt"] for row in tiny.questions())]
        ),
        model_writer=proto,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    vocabulary = {pieces.id_to_piece(index): index for index in range(400)}
    cuts = ((token[:cut], token[cut:]) for token in vocabulary for cut in range(1, len(token)))
    merges = [pair for pair in cuts if set(pair) <= vocabulary.keys()]
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    kind = GemmaTokenizer if style.startswith("gemma") else LlamaTokenizer
    backend = kind(vocab=vocabulary, merges=merges, **named).backend_tokenizer
    if style == "phi3":
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    added = [("<|im_start|>", True), ("<|im_end|>", True), ("</s>", True), ("<|endoftext|>", False)]
    backend.add_special_tokens(
        [AddedToken(text, rstrip=strips and style == "phi3") for text, strips in added]
    )
    if style != "gemma4":  # Only its template writes the BOS.
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template="{{ bos_token }}" + tiny.CHATML, **named
    )


@pytest.mark.parametrize("style", ["llama", "gemma", "phi3"])
@pytest.mark.parametrize("chat", [False, True])
def test_sentencepiece_vocabularies_give_the_same_ids(style, chat, tmp_path):
    tokenizer = sentencepiece_tokenizer(style)
    data = str(tiny.write_jsonl(tmp_path / "data.jsonl", tiny.questions())) if chat else None
    written = written_with(tokenizer, tmp_path, data=data)
    messages = [*support.CHAT[:-1], {"role": "user", "content": TEXT}]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    text = prompt.removeprefix("<s>") if chat else TEXT
    wanted = tokenizer.encode(prompt, add_special_tokens=False) if chat else tokenizer.encode(text)
    assert llama_ids(written.path, text) == wanted == reader.read_tokenizer(written.path).encode(text)
    assert written.check.verdict == "passed"


@pytest.mark.real
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_llama_cpp_agrees_with_torch_on_real_models(name, tmp_path):
    (written,) = export(name, tmp_path / "out", quants="F16", check=False).models
    ids, found = llama_logits(written.path)
    assert ids == AutoTokenizer.from_pretrained(name).encode(TEXT)
    assert (
        divergence(logits(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ids), found) < 1e-4
    )
