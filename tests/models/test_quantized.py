"""A checkpoint that is published quantized works at any precision and any `base_bits`."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from bitsandbytes.nn import Linear4bit, Linear8bitLt
from pytest import approx
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from studio.engine.hardware import CPU
from studio.engine.model import loader, low_bit
from studio.engine.model.layers import is_quantized
from studio.errors import Cancelled, StudioError
from studio.events import Monitor
from studio.jobs.planning import plan_for
from studio.models.lookup import resolve
from tests import tiny
from tests.export.support import export
from tests.loading import loaded
from tests.models import quantized, whole
from tests.training.runs import column

FORMS = {
    "bnb-4bit": ("qwen3.5", quantized.bitsandbytes),
    "bnb-fp4": ("qwen3", partial(quantized.bitsandbytes, kind="fp4")),
    "bnb-8bit": ("qwen3", partial(quantized.bitsandbytes, bits=8)),
    "bnb-moe": ("qwen3-moe", quantized.bitsandbytes),
    "fp8": ("qwen3-moe", quantized.fp8),
    "mxfp4": ("gpt-oss", quantized.mxfp4),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a form's family, its checkpoint, and the same values in floating point."""
    found = {}

    def make(form):
        if form not in found:
            family, write = FORMS[form]
            found[form] = family, *write(tmp_path_factory.mktemp(form), family)
        return found[form]

    return make


@pytest.mark.parametrize("form", FORMS)
def test_it_expands_to_the_values_that_it_stands_for(made, form):
    family, base, expanded = made(form)
    expected = whole.published(family, expanded, dtype=torch.bfloat16).state_dict()
    found = loader.load_dense(resolve(str(base), Monitor()), torch.bfloat16, CPU, Monitor()).state_dict()
    torch.testing.assert_close(found, expected, rtol=2**-7 if "8bit" in form else 0, atol=0)


@pytest.mark.parametrize("form", ["bnb-4bit", "bnb-fp4"])
def test_in_its_own_bits_it_is_just_as_its_maker_left_it(made, form):
    family, base, expanded = made(form)
    model = replace(resolve(str(base), Monitor()), bits=4)
    found = loader.load_dense(model, torch.bfloat16, CPU, Monitor()).bfloat16().state_dict()
    expected = whole.published(family, expanded, dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("form", "bits", "precision"),
    [
        ("bnb-4bit", 4, "fp32"),
        ("bnb-fp4", 4, "fp16"),
        ("bnb-fp4", 16, "bf16"),
        ("bnb-8bit", 4, "fp32"),
        ("fp8", 8, "bf16"),
        ("mxfp4", 4, "fp32"),
        ("mxfp4", 16, "fp32"),
    ],
)
def test_it_trains_chats_and_exports(made, run_config, tmp_path, form, bits, precision):
    family, base, expanded = made(form)
    run = whole.train(run_config, base, {"tuning.base_bits": bits, "training.precision": precision})
    first, second = column(run)
    assert first == approx(whole.loss(whole.published(family, expanded)), rel=0.03)
    trained = loaded(run, merge=False)
    assert is_quantized(trained) == (bits < 16 or "bnb" in form)

    assert export(run, tmp_path / "merged", "safetensors", precision="fp32").verdict == "passed"
    assert "quantization_config" not in whole.config(tmp_path / "merged")
    merged = whole.published(family, tmp_path / "merged")
    assert whole.loss(merged) < second
    assert whole.loss(merged) == approx(whole.loss(trained), abs=1e-3)
    assert whole.chat(run) == whole.greedy(merged)


@pytest.mark.parametrize(
    ("form", "layer", "record"),
    [
        ("bnb-moe", Linear4bit, {}),
        ("bnb-8bit", Linear8bitLt, {}),
        ("bnb-fp4", Linear4bit, {"bits": 8, "whole_experts": True}),  # a run of version 1
    ],
)
@torch.no_grad()
def test_bitsandbytes_is_held_in_its_stored_bits_by_default(made, form, layer, record):
    family, base, expanded = made(form)
    model = replace(resolve(str(base), Monitor()), **record)
    held = loader.load(model, CPU, torch.bfloat16, Monitor())
    assert isinstance(held.model.layers[0].self_attn.q_proj, layer)
    found = loader.load_dense(replace(model, bits=16), torch.bfloat16, CPU, Monitor())
    low_bit.expand_into(found, held, torch.bfloat16, Monitor())
    expected = whole.published(family, expanded, dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(found.state_dict(), expected, rtol=2**-7 if "8bit" in form else 0, atol=0)


def test_the_plan_counts_the_stored_bits_but_whole_experts(made, run_config):
    def weights(model, changes):
        config = run_config({"model": str(model)} | changes)
        return plan_for(config, np.full(8, 32), Monitor()).chosen.memory["Weights"]

    _, base, expanded = made("bnb-fp4")
    assert weights(base, {}) == weights(expanded, {"tuning.base_bits": 4}) < weights(expanded, {})
    rounded = {"quantization.kind": "Q4_0"}
    assert weights(base, rounded) == weights(expanded, rounded)
    _, base, expanded = made("bnb-moe")
    assert weights(base, {"tuning.base_bits": 4}) < weights(base, {}) < weights(expanded, {})


@pytest.mark.parametrize("changes", [{"tuning.kind": "full"}, {"quantization.kind": "Q8_0"}])
def test_bitsandbytes_is_expanded_for_what_changes_its_weights(made, run_config, changes):
    run = whole.train(run_config, made("bnb-fp4")[1], changes)
    trained = loaded(run, merge=False)
    assert not is_quantized(trained)
    assert whole.loss(trained) < column(run)[1]


def test_under_a_run_of_version_1_it_is_not_rounded_again(made):
    family, base, expanded = made("mxfp4")
    model = replace(resolve(str(base), Monitor()), bits=4, whole_experts=True)
    found = loader.load_dense(model, torch.bfloat16, CPU, Monitor()).state_dict()
    expected = whole.published(family, expanded, dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("bits", [16, 4])
def test_expanding_needs_room_on_the_disk(made, monkeypatch, bits):
    _, base, expanded = made("bnb-fp4")
    model = replace(resolve(str(base if bits == 16 else expanded), Monitor()), bits=bits)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(StudioError, match=r"Expanding .* needs"):
        loader.load_dense(model, torch.bfloat16, CPU, Monitor())


def test_expanding_it_can_be_cancelled(made):
    model = resolve(str(made("fp8")[1]), Monitor())
    monitor = Monitor(lambda _: monitor.cancel())
    with pytest.raises(Cancelled):
        loader.load_base(model, CPU, torch.bfloat16, monitor)


def test_it_can_be_fully_tuned(made, run_config):
    family, base, _ = made("mxfp4")
    run = whole.train(run_config, base, {"tuning.kind": "full"})
    assert "quantization_config" not in whole.config(run / "final")
    assert whole.loss(whole.published(family, run / "final")) < column(run)[1]


def test_gpt2s_matrices_come_back_the_right_way_round(tmp_path):
    plain = tiny.save(tmp_path / "plain", "gpt2")
    options = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True), "device_map": {"": "cpu"}}
    AutoModelForCausalLM.from_pretrained(plain, **options).save_pretrained(tmp_path / "base")
    dense = loader.load_dense(resolve(str(tmp_path / "base"), Monitor()), torch.float32, CPU, Monitor())
    torch.testing.assert_close(dense.state_dict(), loaded(plain).state_dict(), atol=0.01, rtol=0)
    ids = torch.arange(10, 20)[None]
    torch.testing.assert_close(loaded(tmp_path / "base")(ids).logits, dense(ids).logits, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("form", "lost", "said"), [("mxfp4", "_scales", "lacks"), ("fp8", "_inv", "cannot read")]
)
def test_weights_without_their_scales_are_refused(tmp_path, form, lost, said):
    family, write = FORMS[form]
    base, _ = write(tmp_path, family)
    tensors = whole.tensors(base)
    del tensors[next(name for name in tensors if name.endswith(lost))]
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(StudioError, match=said):
        loaded(base)
