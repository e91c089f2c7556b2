"""The planner's arithmetic against real models and the tensors that autograd really keeps."""

import json

import numpy as np
import pytest
import torch

from benchmarks.shapes import SHAPES
from studio.cli.main import main
from studio.config import RunConfig
from studio.devices import Device
from studio.engine.model import sizing
from studio.planning import choice
from tests import today
from tests.hub import LLAMA_8B
from tests.training import peaks

CONFIG = RunConfig.parse({"model": "m", "data": {"path": "d"}})


def card(gib, capability=(8, 6)):
    return Device("cuda:0", "GPU", "cuda", gib << 30, gib << 30, capability=capability)


def work(changes=None, length=2048):
    return choice.Workload(
        CONFIG.changed(changes or {}), sizing.sizes_of_config(LLAMA_8B), np.full(200, length)
    )


CHECKPOINTING = {"training.gradient_checkpointing": True}
OWN_LAYERS = {"training.fused": False}
WIDER = {
    "gpt-oss": {"hidden_size": 128},
    "granite4-h": {"hidden_size": 128, "mamba_d_head": 32},
    "lfm2": {
        "intermediate_size": 256,
        "num_hidden_layers": 4,
        "layer_types": ["conv"] * 3 + ["full_attention"],
    },
}
PEAKS = [
    ("qwen3", {}, 0),
    ("qwen3", OWN_LAYERS, 0),
    ("qwen3", {"tuning.kind": "full"}, 0),
    ("qwen3.5", {}, 0),
    ("qwen3.5", CHECKPOINTING, 64),
    ("gemma4-e", {}, 0),
    ("gemma4-e", CHECKPOINTING, 0),
    ("qwen3-moe", {}, 0),
    ("qwen3-moe", CHECKPOINTING, 0),
    ("gpt-oss", {}, 0),
    ("lfm2", {}, 64),
    ("granite4-h", {}, 0),
]


@pytest.mark.parametrize(("family", "changes", "shared"), PEAKS)
def test_activations_are_the_peak_of_a_real_pass(family, changes, shared):
    model = today.model(family, **WIDER.get(family, {"hidden_size": 128, "intermediate_size": 384}))
    # Without flash attention, sinks need every score. Their gradients are planned for the worst row: one example.
    lengths = (322,) if family == "gpt-oss" else (161 - shared,) * 2
    planned, measured = peaks.planned_and_measured(
        model, changes, lengths, dtype=torch.bfloat16, shared=shared
    )
    assert planned == pytest.approx(measured, rel=0.15)


def test_the_measure_of_a_peak_counts_only_what_lives_at_once():
    with peaks.Allocations() as allocations:
        for _ in range(3):
            torch.ones(1000).add_(1)[:10].clone()
    assert (allocations.peak, allocations.bytes) == (4040, 0)


def test_each_card_is_planned_with_the_kernels_that_it_has(monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    sizes = sizing.sizes_of_config(
        {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
    )
    config = CONFIG.changed({"tuning.base_bits": 4, "training.micro_batch_tokens": 2048} | CHECKPOINTING)

    def activations(capability):
        mixture = choice.Workload(config, sizes, np.full(200, 2048))
        return choice.assess(mixture, card(80, capability)).memory["Activations"]

    consumer = activations((8, 9))
    whole_stack = 32 * 5760 * 2880
    assert activations((9, 0)) - consumer > whole_stack  # which is expanded for a grouped product
    monkeypatch.setattr("sys.platform", "win32")  # Without flash attention, sinks need every score.
    assert activations((8, 9)) - consumer > 64 * 2048**2 * 4


def test_auto_gives_up_speed_only_as_memory_shrinks():
    roomy, tight, tighter = (choice.assess(work(), card(gib)) for gib in (80, 32, 20))
    assert (roomy.micro_batch_tokens, roomy.gradient_checkpointing, roomy.precision) == (8192, False, "bf16")
    assert tight.micro_batch_tokens < 8192 and not tight.gradient_checkpointing
    assert tighter.gradient_checkpointing
    assert roomy.fits and tight.fits and tighter.fits
    assert choice.assess(work(), card(80, (7, 5))).precision == "fp16"


def test_settings_that_the_user_fixed_stay():
    plan = choice.assess(
        work({"training.gradient_checkpointing": False, "training.micro_batch_tokens": 5000}), card(20)
    )
    assert (plan.micro_batch_tokens, plan.gradient_checkpointing, plan.fits) == (5000, False, False)


def test_offers_make_a_run_fit():
    assert not choice.assess(work(), card(8)).fits
    [offer] = choice.offers(work(), card(8))
    assert offer.changes == {"tuning.base_bits": 4}
    assert choice.assess(work(offer.changes), card(8)).fits
    [both] = choice.offers(work({"data.max_length": 32_768}, 32_768), card(10))
    assert both.changes["tuning.base_bits"] == 4 and both.changes["data.max_length"] < 32_768
    assert choice.offers(work(), card(2)) == []


@pytest.mark.parametrize(
    ("shape", "gib"), [("gemma4-e4b", 8), ("qwen3.5-9b", 12), ("gpt-oss-20b", 16), ("qwen3-30b", 24)]
)
def test_qlora_on_2048_tokens_is_planned_within_a_consumer_card(shape, gib):
    sizes = sizing.sizes_of_config(SHAPES[shape])
    qlora = choice.Workload(CONFIG.changed({"tuning.base_bits": 4}), sizes, np.full(200, 2048))
    assert choice.assess(qlora, card(gib)).fits
    assert not choice.assess(qlora, card(gib // 2)).fits


def test_a_model_is_sharded_only_when_one_card_cannot_hold_it():
    assert not choice.assess(work(), card(40), devices=2).sharding
    plan = choice.assess(work(), card(14), devices=2)
    assert plan.sharding and plan.fits


def test_the_plan_command_foretells_the_run(run_config, tmp_path, capsys):
    run_config({"training.max_steps": None, "training.epochs": 1, "evaluation.samples": 0}).save(
        tmp_path / "r.toml"
    )
    assert main(["plan", str(tmp_path / "r.toml"), "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert not (tmp_path / "run").exists()
    assert main(["train", str(tmp_path / "r.toml")]) == 0
    assert "Finished at step 5" in capsys.readouterr().out
    figures = json.loads((tmp_path / "run/artifact.json").read_text())["metrics"]
    assert (plan["steps"], plan["tokens"]) == (figures["steps"], figures["tokens"])
    assert plan["chosen"]["fits"] and plan["chosen"]["memory_bytes"] == sum(plan["chosen"]["memory"].values())
