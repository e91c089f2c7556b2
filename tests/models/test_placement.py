"""Towers and large frozen tables stay on the host. Without a GPU, the meta device stands in for one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from pytest import approx

from studio.engine import hardware
from studio.engine.forward import batches
from studio.engine.model import loader, placement, sizing, streaming
from studio.engine.model.merged import running_in_fp32
from studio.engine.text.tokens import Tokens
from studio.errors import StudioError
from studio.events import Monitor
from studio.models import support
from studio.models.lookup import resolve
from studio.planning import memory, offloading
from tests import tiny, today
from tests.export.support import export
from tests.models import quantized, whole
from tests.training.runs import column

META = torch.device("meta")
ON_HOST = {
    "qwen3": (),
    "qwen3.5": ("model.visual.",),  # Its embeddings are its head.
    "qwen3.5-moe": ("model.visual.", "model.language_model.embed_tokens."),
    "gemma4-e": (
        "model.vision_tower.",
        "model.audio_tower.",
        "model.embed_vision.",
        "model.embed_audio.",
        "model.language_model.embed_tokens_per_layer.",
    ),
}


@pytest.fixture(autouse=True)
def _tiny_tables_are_large(monkeypatch):
    monkeypatch.setattr(support, "_LARGE_TABLE", today.VOCABULARY * 64)


def load(folder, device, bits=16):
    model = replace(resolve(str(folder), Monitor()), bits=bits)
    return loader.load_base(model, device, torch.bfloat16, Monitor())


def on_host(model):
    return {name for name, weight in model.named_parameters() if weight.is_cpu}


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ON_HOST)
def test_what_stays_on_the_host(family, device, tmp_path):
    device = torch.device(device)
    model = load(today.save(tmp_path / "base", family), device)
    assert on_host(model) == {
        name for name, _ in model.named_parameters() if name.startswith(ON_HOST[family])
    }
    assert model.device == device
    held = sum(weight.nbytes for weight in model.parameters() if not weight.is_cpu)
    assert held == memory.frozen_bytes(sizing.measure(model), 16, 2, "cuda")
    for table in placement.large_tables(model).values():
        assert table(torch.tensor([[3, 4]])).device == device


def test_blocks_that_will_stream_are_loaded_on_the_host_with_the_embeddings(tmp_path, monkeypatch):
    monkeypatch.setattr(support, "_LARGE_TABLE", 2**29)
    monkeypatch.setattr(streaming, "stream", lambda *_: None)
    source = resolve(str(tiny.save(tmp_path / "base", num_hidden_layers=13)), Monitor())
    model = loader.load_base(source, META, torch.bfloat16, Monitor(), streamed=9)
    away = offloading.streamed_blocks(9, 13)
    assert 1 in away and 11 not in away
    prefixes = ("model.embed_tokens.", *(f"model.layers.{number}." for number in away))
    assert on_host(model) == {name for name, _ in model.named_parameters() if name.startswith(prefixes)}


@pytest.mark.parametrize("packed", [True, False])
def test_a_batchs_ids_are_not_fetched_back(packed, tmp_path):
    """Nothing can be fetched from the meta device."""
    table = load(today.save(tmp_path / "base", "qwen3-moe"), META).get_input_embeddings()
    examples = [(Tokens(np.arange(3, end), np.ones(end - 3, bool)),) for end in (9, 12)]
    seen = []
    table.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    assert table(batches.collate(examples, META, packed=packed).ids).device == META
    assert seen[0].equal(batches.collate(examples, hardware.CPU, packed=packed).ids.unique())


def test_a_table_that_is_trained_moves_to_the_device(tmp_path):
    base = load(today.save(tmp_path / "base", "qwen3.5-moe"), META)
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj"], trainable_token_indices=[2]))
    assert any("embed_tokens" in name for name in on_host(model))
    placement.fetch_trained(model)
    assert all(".visual." in name for name in on_host(model))


def test_an_export_computes_in_fp32_without_copying_them(tmp_path):
    model = load(today.save(tmp_path / "base", "gemma4-e"), hardware.CPU)
    ids = torch.arange(3, 15)[None]
    with torch.no_grad(), running_in_fp32(model, hardware.CPU):
        found = model(input_ids=ids).logits
        held = {one.dtype for name, one in model.named_parameters() if name.startswith(ON_HOST["gemma4-e"])}
    assert held == {torch.bfloat16}
    expected = whole.published("gemma4-e", tmp_path / "base")(input_ids=ids).logits
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)


def test_a_tower_is_never_quantized(tmp_path):
    model = load(today.save(tmp_path / "base", "qwen3.5"), hardware.CPU, bits=4)
    assert {weight.dtype for weight in model.model.visual.parameters()} == {torch.bfloat16}
    assert model.get_decoder().layers[0].mlp.up_proj.weight.dtype == torch.uint8
    assert model.lm_head.weight.dtype == torch.bfloat16


def test_running_out_of_memory_while_quantizing_is_called_that(tmp_path, monkeypatch):
    def full(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("bitsandbytes.functional.quantize_4bit", full)
    with pytest.raises(StudioError, match="don't fit"):
        load(today.save(tmp_path / "base", "qwen3"), hardware.CPU, bits=4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "stored", "changes"),
    [
        ("gemma4-e", None, {}),
        ("gemma4-e", None, {"tuning.base_bits": 4}),
        ("qwen3.5-moe", None, {"tuning.base_bits": 4}),
        ("qwen3.5-moe", None, {"tuning.kind": "full"}),
        ("qwen3.5", quantized.bitsandbytes, {"tuning.base_bits": 4}),
        ("qwen3-moe", quantized.fp8, {"tuning.base_bits": 8}),
        ("gpt-oss", quantized.mxfp4, {"tuning.base_bits": 4}),
    ],
)
def test_on_a_gpu_it_trains_chats_and_exports(family, stored, changes, run_config, tmp_path):
    base, plain = stored(tmp_path, family) if stored else [today.save(tmp_path / "base", family)] * 2
    run = whole.train(run_config, base, {"device": "cuda:0", "training.precision": "auto", **changes})
    first, second = column(run)
    assert first == approx(whole.loss(whole.published(family, plain)), rel=0.03)
    assert whole.chat(run, "cuda:0") in whole.nearly_greedy(run)
    assert export(run, tmp_path / "merged", "safetensors", device="cuda:0").verdict == "passed"
    assert whole.loss(whole.published(family, tmp_path / "merged")) < second
