"""Today's families as GGUF, from their published classes: real llama.cpp and Ollama against torch."""

import functools

import pytest
import torch

from tests import tiny, today
from tests.export.support import TEXT, export, llama, llama_logits, logits, tensors
from tests.export.test_llama_cpp import byte_level, sentencepiece_tokenizer
from tests.loading import loaded

GRANITE_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
NO_MAMBA = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
# llama.cpp starts and ends YaRN's ramp at whole rotary pairs, for any file.
WHOLE_PAIRS = today.FAMILIES["gpt-oss"].text["rope_parameters"] | {"truncate": True}
# The checkpoint in `today`, changes to it, and llama.cpp's name for the published tokenizer.
MODELS = {
    "qwen3.5": ("qwen3.5", {"linear_num_value_heads": 6}, "qwen35"),
    "qwen3.5-moe": ("qwen3.5-moe", {}, "qwen35"),
    "gemma4-e": ("gemma4-e", {"vocab_size_per_layer_input": 448}, "gemma4"),
    "gemma4-dense": ("gemma4-dense", {}, "gemma4"),
    "gemma4-moe": ("gemma4-moe", {}, "gemma4"),
    "gemma4-unified": ("gemma4-unified", {"final_logit_softcapping": None}, "gemma4"),
    "qwen3-moe": ("qwen3-moe", {"num_experts": 6}, "qwen2"),
    "gpt-oss": ("gpt-oss", {"rope_parameters": WHOLE_PAIRS}, "gpt-4o"),
    "mistral-small3": ("mistral-small3", {}, "tekken"),
    "ministral3": ("ministral3", {}, "tekken"),
    "lfm2": ("lfm2", {"block_auto_adjust_ff_dim": True, "block_multiple_of": 32}, "lfm2"),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]}, "llama-bpe"),
    "granite4-h": ("granite4-h", {}, "dbrx"),
    "granite4-h-moe": ("granite4-h", GRANITE_EXPERTS, "dbrx"),
    "granite4": ("granite4-h", NO_MAMBA, "dbrx"),
}
LONG = TEXT * 3  # past every window, YaRN's original context, and a chunk of linear attention
TOLERANCE = 0.005


@functools.cache
def tokenizer_named(name):
    return sentencepiece_tokenizer("gemma4") if name == "gemma4" else byte_level(name)


def save(folder, name, **more):
    family, overrides, tokenizer = MODELS[name]
    model = today.model(family, **{"vocab_size": 448} | overrides | more)
    with torch.no_grad():
        for key, weight in model.state_dict().items():
            # Scales, sinks and biases start as ones and zeros, which would hide a mix-up.
            if not key.endswith("norm.weight") and (weight.dim() == 1 or key.endswith("bias")):
                weight += 0.2 * torch.randn_like(weight)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer_named(tokenizer).save_pretrained(folder)
    return today.published_class(family).from_pretrained(folder, dtype=torch.float32)


def error(wanted, found):
    """A position's largest error over the spread of its logits, at nine positions in ten.

    At the others, rounding can send a token to another expert.
    """
    return float(((found - wanted).abs().amax(-1) / wanted.std(-1)).quantile(0.9))


@pytest.fixture(scope="module", params=MODELS)
def exported(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("today")
    model = save(folder / "model", request.param)
    data = tiny.write_jsonl(folder / "data.jsonl", tiny.questions(12))
    result = export(folder / "model", folder / "out", quants="F16,Q5_K_M", data=str(data))
    return request.param, model, *result.models


def test_llama_cpp_and_the_reloaded_file_agree_with_torch(exported):
    _, model, half, _ = exported
    ids, found = llama_logits(half.path, LONG)
    assert len(ids) > 128
    wanted = logits(model, ids)
    assert error(wanted, found) < TOLERANCE
    assert error(wanted, logits(loaded(half.path), ids)) < TOLERANCE
    assert half.check.verdict == "passed"


def test_the_check_sees_the_rounded_model_that_llama_cpp_runs(exported):
    _, model, _, rounded = exported
    ids, found = llama_logits(rounded.path, LONG)
    assert error(found, logits(loaded(rounded.path), ids)) < 0.2 * error(found, logits(model, ids))
    assert rounded.check.verdict == "passed"


def test_the_types_are_those_of_llama_quantize(exported, tmp_path):
    *_, half, rounded = exported
    llama("quantize", half.path, tmp_path / "theirs.gguf", rounded.kind, 1)
    ours, theirs = (
        {name: one.tensor_type for name, one in tensors(path).items()}
        for path in (rounded.path, tmp_path / "theirs.gguf")
    )
    assert ours == theirs
