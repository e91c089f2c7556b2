"""Today's families as GGUF, from their published classes: real llama.cpp and Ollama against torch."""

import functools
import subprocess
from dataclasses import replace

import gguf
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.integrations.gguf.gguf_conversion_mapping import GGUF_ARCHS

from studio import jobs
from studio.config import TuningConfig
from studio.engine.export import activations
from studio.engine.export.formats import gguf_model
from studio.engine.gguf import reader
from studio.engine.gguf.rounding import HessianFactor
from studio.engine.gguf.tensor_map import TensorMap
from studio.errors import StudioError
from studio.events import Log, Monitor
from studio.models import families, targets
from studio.models.architectures import gemma, gpt_oss, hybrids, qwen
from studio.models.architectures import llama as llamas
from tests import tiny, today
from tests.export import support
from tests.export.support import TEXT, export, llama, llama_ids, llama_logits, logits, tensors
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
SIXTH_FULL = {"num_hidden_layers": 6, "layer_types": None}
# By model type: changes to the model in `tiny`, and the tokenizer.
EARLIER = {
    "llama": ({}, "llama-bpe"),
    "mistral": ({"sliding_window": None}, "tekken"),
    "qwen2": ({}, "qwen2"),
    "qwen3": ({}, "qwen2"),
    "gemma2": ({}, "gemma"),
    "gemma3_text": (SIXTH_FULL, "gemma"),
    "phi3": ({}, "gpt-4o"),
    "gpt2": ({"seed": 1}, "gpt-2"),
    "granite": ({"residual_multiplier": 0.5, "attention_multiplier": 0.1}, "dbrx"),
}
LONG = TEXT * 3  # past every window, YaRN's original context, and a chunk of linear attention
TOLERANCE = 0.005


@functools.cache
def tokenizer_named(name):
    return sentencepiece_tokenizer(name) if name.startswith("gemma") else byte_level(name)


def save(folder, name, **more):
    family, overrides, tokenizer = MODELS[name]
    model = today.model(family, **{"vocab_size": 448} | overrides | more)
    with torch.no_grad():
        for key, weight in model.state_dict().items():
            # Scales, sinks and biases start as ones and zeros, which would hide a mix-up.
            if not key.endswith("norm.weight") and (weight.dim() == 1 or key.endswith("bias")):
                weight += 0.2 * torch.randn_like(weight)
            if key.endswith(("A_log", "dt_bias")):  # A state that fades at once would hide one too.
                weight.normal_(-1.5 if key.endswith("A_log") else 0)
        model.get_input_embeddings().weight[0].normal_(std=0.1)  # Padding, which is also the BOS here.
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


def assert_ollama_agrees(ollama, model, half, monkeypatch):
    config = model.config.get_text_config()
    if config.model_type.startswith(("gemma3", "gemma4", "gpt_oss")):
        # Ollama runs these on its own engine, whose windows hold one token more, with any file.
        monkeypatch.setattr(config, "sliding_window", config.sliding_window + 1)
    tokenizer = reader.read_tokenizer(half.path)
    for cut in range(1, 100):  # Ollama reports nothing on a token that is only part of a character.
        ids = tokenizer.encode(LONG[:-cut])
        wanted = logits(model, ids)[-1].log_softmax(-1)
        if tokenizer.decode(wanted.argmax()).encode().isalnum():
            break
    subprocess.run([support.program("ollama"), "create", "today"], cwd=half.path.parent, check=True)
    options = {"temperature": 0, "num_thread": 1, "num_predict": 1, "num_ctx": 512}
    asked = {"raw": True, "stream": False, "keep_alive": 0, "logprobs": True, "top_logprobs": 20}
    bos = tokenizer.bos_token if config.model_type.startswith("gemma4") else ""  # as Ollama's prompts have
    answer = ollama.call("generate", model="today", prompt=bos + LONG[:-cut], options=options, **asked)
    assert answer["prompt_eval_count"] == len(ids)
    found = torch.tensor([one["logprob"] for one in answer["logprobs"][0]["top_logprobs"]])
    assert (found - wanted.topk(20).values).abs().max() < 0.02 * wanted.std()  # Its cache is in fp16.


def test_ollama_predicts_as_torch_does(exported, ollama, monkeypatch):
    _, model, half, _ = exported
    assert_ollama_agrees(ollama, model, half, monkeypatch)


@pytest.mark.parametrize("family", EARLIER)
def test_ollama_predicts_as_torch_does_for_earlier_families(family, ollama, tmp_path, monkeypatch):
    overrides, tokenizer = EARLIER[family]
    model = support.save_model(
        tmp_path / "model", family, tokenizer_named(tokenizer), vocab_size=448, **overrides
    )
    (half,) = export(tmp_path / "model", tmp_path / "out", quants="F16", check=False).models
    assert_ollama_agrees(ollama, model, half, monkeypatch)


def changed_place(architecture, name, **changes):
    places = [replace(place, **changes) for place in architecture.places[name]]
    return replace(architecture, places={**architecture.places, name: places})


def without(names, key):
    return {one: name for one, name in names.items() if one != key}


FAULTS = {
    "value heads": ("qwen3.5", changed_place(qwen.QWEN3_5, "linear_attn.dt_bias", outputs=None)),
    "no norm offset": ("qwen3.5", replace(qwen.QWEN3_5, norm_offset=False)),
    "a norm offset": ("gemma4-e", replace(gemma.GEMMA4, norm_offset=True)),
    "rotary pairs": ("smollm3", replace(llamas.SMOLLM3, interleaved=False)),
    "gate and up": (
        "gpt-oss",
        changed_place(
            gpt_oss.GPT_OSS, "mlp.experts.gate_up_proj_bias", outputs=lambda _, size: range(0, size, 2)
        ),
    ),
    "temperature key": (
        "ministral3",
        replace(
            llamas.MINISTRAL3,
            rope_factors=without(llamas.MINISTRAL3.rope_factors, "attention.temperature_scale"),
        ),
    ),
    "attention scale key": (
        "granite4-h-moe",
        replace(hybrids.GRANITE4, factors=without(hybrids.GRANITE4.factors, "attention.scale")),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_tolerance_catches_a_wrong_record(fault, tmp_path, monkeypatch):
    name, architecture = FAULTS[fault]
    model = save(tmp_path / "model", name)
    record = replace(families.family_of(model.config.model_type), gguf=architecture)
    monkeypatch.setattr(families, "FAMILIES", [record])
    (written,) = export(tmp_path / "model", tmp_path / "out", quants="F16", check=False).models
    ids, found = llama_logits(written.path, LONG)
    assert error(logits(model, ids), found) > 3 * TOLERANCE


def save_adapter(folder, model):
    """On all that a run adapts by default, with random weights throughout. Returns the live model."""
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    chosen = targets.for_peft(shapes, model.config.to_dict(), TuningConfig(rank=4, alpha=12))
    live = get_peft_model(model, LoraConfig(r=4, lora_alpha=12, **chosen)).eval()
    with torch.no_grad():
        for weight in live.parameters():
            if weight.requires_grad:
                weight += 0.05 * torch.randn_like(weight)
    live.save_pretrained(folder, save_embedding_layers=False)
    return live


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-moe", "gpt-oss"])
def test_an_adapter_on_experts_reaches_llama_cpp_merged_or_alone(name, tmp_path):
    live = save_adapter(tmp_path / "adapter", save(tmp_path / "model", name))
    (base,) = export(tmp_path / "model", tmp_path / "base", quants="F16", check=False).models
    (whole,) = export(tmp_path / "adapter", tmp_path / "whole", quants="F16", check=False).models
    (alone,) = export(tmp_path / "adapter", tmp_path / "alone", "gguf-adapter").models
    ids, found = llama_logits(whole.path)
    wanted = logits(live, ids)
    assert error(wanted, found) < 2 * TOLERANCE  # Merged weights, unlike bf16 ones, are rounded by F16.
    assert error(wanted, llama_logits(base.path, TEXT, "--lora", alone.path)[1]) < TOLERANCE
    assert alone.check.effect_kept == pytest.approx(1, abs=0.01)


def test_the_check_fails_a_file_that_lacks_the_training(tmp_path, monkeypatch):
    save_adapter(tmp_path / "adapter", save(tmp_path / "model", "qwen3.5-moe"))
    (whole,) = export(tmp_path / "adapter", tmp_path / "whole", quants="F16").models
    assert whole.check.verdict == "passed"
    assert whole.check.effect_kept == pytest.approx(1, abs=0.01)

    def all_but_experts(layer, merged=gguf_model.merged):
        return layer.get_base_layer() if hasattr(layer, "parameter_name") else merged(layer)

    monkeypatch.setattr(gguf_model, "merged", all_but_experts)
    assert export(tmp_path / "adapter", tmp_path / "part", quants="F16").verdict == "failed"


def test_an_adapter_that_llama_cpp_would_apply_in_part_is_refused(tmp_path):
    save_adapter(tmp_path / "adapter", save(tmp_path / "model", "gemma4-e"))
    with pytest.raises(StudioError, match=r"also adapts \S*per_layer_model_projection"):
        export(tmp_path / "adapter", tmp_path / "out", "gguf-adapter")


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4-e", "lfm2", "granite4-h"])
def test_each_matrix_is_fitted_to_the_inputs_that_the_whole_model_gives_it(name, tmp_path, monkeypatch):
    model = save(tmp_path / "model", name).requires_grad_(False)
    entries = TensorMap(model, tied=True).entries
    rows = [torch.randint(3, 300, [length]) for length in (20, 30)]
    monkeypatch.setattr(HessianFactor, "of", lambda products, *_, **__: products)
    fits = list(activations.measure(model, entries, [row.numpy() for row in rows], model.device, Monitor()))
    inputs = {layer: [] for layer in model.modules() if isinstance(layer, torch.nn.Linear)}
    for layer in inputs:
        layer.register_forward_pre_hook(lambda one, args: inputs[one].append(args[0][0]))
    for row in rows:
        model(input_ids=row[None])
    for entry, fit in zip(entries, fits, strict=True):
        layer = model.get_output_embeddings() if entry.head else model.get_submodule(entry.layer)
        if layer in inputs and (entry.head or entry.block is not None):
            x = torch.cat(inputs[layer])[:, entry.inputs]
            torch.testing.assert_close(fit, x.T @ x, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss"])
def test_fitting_brings_the_experts_outputs_closer_on_other_examples(name, tmp_path):
    model = save(tmp_path / "model", name).requires_grad_(False)
    data = str(tiny.write_jsonl(tmp_path / "data.jsonl", tiny.questions(40)))
    calls = []
    experts = model.model.layers[0].mlp.experts
    with experts.register_forward_hook(lambda _, args, output: calls.append((args, output))):
        logits(model, tokenizer_named(MODELS[name][2]).encode("What colour is box 987? It is green. " * 3))
    [(args, wanted)] = calls

    def squared_error(weighting):
        out = tmp_path / f"out-{weighting}"
        (written,) = export(
            tmp_path / "model", out, quants="Q4_0", data=data, weighting=weighting, check=False
        ).models
        rounded = loaded(written.path).model.layers[0].mlp.experts
        return float((rounded(*args).detach() - wanted).square().mean())

    assert squared_error(True) < 0.75 * squared_error(False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-e", "gpt-oss", "lfm2", "granite4-h-moe"])
def test_a_gpu_fits_and_checks_as_a_cpu_does(name, tmp_path):
    save_adapter(tmp_path / "adapter", save(tmp_path / "model", name))
    data = str(tiny.write_jsonl(tmp_path / "data.jsonl", tiny.questions()))
    on_cpu, on_gpu = (
        export(
            tmp_path / "adapter", tmp_path / str(number), quants="F16,Q5_K_M", data=data, device=device
        ).models
        for number, device in enumerate(("cpu", "cuda:0"))
    )
    assert on_gpu[0].check.verdict == "passed"
    assert on_gpu[1].check.kl_divergence < 2 * on_cpu[1].check.kl_divergence


def test_gemma_4s_marks_of_thoughts_are_printed_and_split_as_in_torch(tmp_path):
    save(tmp_path / "model", "gemma4-dense")
    tokenizer = sentencepiece_tokenizer("gemma4")
    tokenizer.add_tokens(["<|channel>", "<|turn>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "model")
    (written,) = export(tmp_path / "model", tmp_path / "out", quants="F16", check=False).models
    types = gguf.GGUFReader(written.path).fields["tokenizer.ggml.token_type"].contents()
    found = [types[index] for index in tokenizer.convert_tokens_to_ids(["<|channel>", "<|turn>"])]
    assert found == [gguf.TokenType.USER_DEFINED, gguf.TokenType.CONTROL]
    text = f"<|turn>{TEXT}<|channel> a"
    wanted = tokenizer.encode(f"<s>{text}")
    assert llama_ids(written.path, text) == wanted == reader.read_tokenizer(written.path).encode(text)


@pytest.mark.parametrize(
    ("tokenizer", "changes", "said"),
    [("gemma", SIXTH_FULL, []), ("qwen2", SIXTH_FULL, ["Ollama splits"]), ("gemma", {}, ["Ollama assumes"])],
)
def test_the_export_says_what_ollama_would_not_follow(tokenizer, changes, said, tmp_path):
    support.save_model(
        tmp_path / "model", "gemma3_text", tokenizer_named(tokenizer), vocab_size=448, **changes
    )
    events = []
    export(tmp_path / "model", tmp_path / "out", monitor=Monitor(events.append), quants="F16", check=False)
    warnings = [event.text for event in events if isinstance(event, Log) and "Ollama" in event.text]
    assert [" ".join(text.split()[:2]) for text in warnings] == said


@pytest.mark.parametrize("name", ["qwen3.5", "lfm2"])
def test_a_file_from_llama_quantize_is_expanded_and_trains(name, run_config, tmp_path):
    save(tmp_path / "model", name)
    (half,) = export(tmp_path / "model", tmp_path / "half", quants="F16", check=False).models
    source = half.path.with_name("theirs.gguf")
    llama("quantize", half.path, source, "Q4_0", 1)
    model = loaded(source)
    assert all(weight.is_floating_point() for weight in model.parameters())
    assert not getattr(model.config, "quantization_config", None)
    config = run_config({"model": str(source), "training.max_steps": 3})
    jobs.train(config)
    (written,) = export(config.output_dir, tmp_path / "out", quants="F16").models
    assert written.check.verdict == "passed"
    assert written.check.perplexity < written.check.base_perplexity


def test_no_file_that_transformers_would_keep_packed_is_left_to_it():
    assert all(families.family_of_gguf(architecture).gguf for architecture in GGUF_ARCHS)
