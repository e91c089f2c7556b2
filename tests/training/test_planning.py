"""The planner's arithmetic against real models and the tensors that autograd really keeps."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.shapes import SHAPES
from studio import jobs
from studio.cli.main import main
from studio.config import RunConfig
from studio.devices import Device
from studio.engine.model import sizing
from studio.errors import StudioError
from studio.events import Log, Monitor
from studio.planning import choice, memory, offloading
from tests import today
from tests.hub import LLAMA_8B
from tests.training import peaks

CONFIG = RunConfig.parse({"model": "m", "data": {"path": "d"}})


def card(gib, capability=(8, 6), ram=0):
    return Device(
        "cuda:0", "GPU", "cuda", gib << 30, gib << 30, capability=capability, spare_ram_bytes=ram << 30
    )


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
    lengths = (161 - shared,) * 2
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
    monkeypatch.setattr("sys.platform", "win32")  # Without flash attention, each query head has its own keys.
    assert 0 < activations((8, 9)) - consumer < 64 * 2048**2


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
@pytest.mark.parametrize("system", ["linux", "win32"])
def test_qlora_on_2048_tokens_is_planned_within_a_consumer_card(shape, gib, system, monkeypatch):
    sizes = sizing.sizes_of_config(SHAPES[shape])
    monkeypatch.setattr("studio.planning.kernels.sys", SimpleNamespace(platform=system))
    qlora = choice.Workload(CONFIG.changed({"tuning.base_bits": 4}), sizes, np.full(200, 2048))
    assert choice.assess(qlora, card(gib)).fits
    assert not choice.assess(qlora, card(gib // 2)).fits


QLORA = {"tuning.base_bits": 4}


@pytest.mark.parametrize(("shape", "gib"), [("8b", 4), ("gemma3-27b", 12), ("qwen3-30b", 8)])
def test_as_few_blocks_stream_as_fit_and_micro_batches_stay_large(shape, gib):
    config = CONFIG.changed(QLORA | {"training.batch_size": 32})
    qlora = choice.Workload(config, sizing.sizes_of_config(SHAPES[shape]), np.full(640, 180))
    plan = choice.assess(qlora, card(gib, ram=32))
    assert plan.fits and plan.micro_batch_tokens >= 3072
    assert f"{plan.streamed_blocks} of the model's {plan.blocks} blocks" in plan.offloading
    chosen = choice.choose(qlora, card(gib, ram=32))
    assert not qlora.fits(replace(chosen, streamed_blocks=plan.streamed_blocks - 1), card(gib, ram=32))
    assert not choice.assess(qlora, card(gib, ram=1)).fits
    assert choice.assess(qlora, card(80, ram=32)).offloading == ""


def test_a_cpu_is_told_that_moving_to_ram_saves_nothing():
    moved = work({"training.streamed_blocks": 4, "training.offload_activations": True})
    cpu = Device("cpu", "CPU", "cpu", 64 << 30, 64 << 30)
    assert "saves no memory" in choice.assess(moved, cpu).offloading
    assert "RAM holds" in choice.assess(moved, card(24, ram=32)).offloading


def test_a_run_that_the_system_would_kill_is_refused_and_one_that_may_swap_trains(run_config, monkeypatch):
    config = run_config({"training.max_steps": 1, "evaluation.samples": 0})
    parts = jobs.plan(config).chosen.memory
    certain = parts["Weights"] + parts["Gradients and optimizer"]
    monkeypatch.setattr("studio.engine.hardware.memory_available", lambda _: certain)
    monkeypatch.setattr("studio.devices.ram_limit", lambda: certain // 4)
    with pytest.raises(StudioError, match=r"of RAM and swap.*smaller model"):
        jobs.train(config)
    monkeypatch.setattr("studio.devices.ram_limit", lambda: certain)
    events = []
    jobs.train(config, Monitor(events.append))
    assert any(isinstance(event, Log) and "If memory runs out" in event.text for event in events)


def test_a_long_example_sends_its_activations_to_ram():
    long = choice.Workload(
        CONFIG.changed(QLORA | {"data.max_length": 80_000}),
        sizing.sizes_of_config(SHAPES["8b"]),
        np.full(9, 80_000),
    )
    plan = choice.assess(long, card(24, ram=32))
    assert (plan.fits, plan.streamed_blocks, plan.ram) == (True, 0, {"Activations": 32 * 80_000 * 4096 * 2})
    assert not choice.assess(long, card(24, ram=16)).fits


def test_ram_that_the_user_asks_for_is_counted():
    asked = work({"training.streamed_blocks": 99})
    plan = choice.assess(asked, card(80, ram=8))
    assert (plan.streamed_blocks, plan.fits) == (32, False) and "of RAM" in plan.shortfall
    assert choice.offers(asked, card(80, ram=8))[0].changes["training.streamed_blocks"] == "auto"
    assert not choice.assess(work({"training.streamed_blocks": 0}), card(8, ram=64)).fits


def test_the_8_bit_optimizer_is_offered_and_never_taken():
    full = work({"tuning.kind": "full"})
    assert not choice.assess(full, card(100, ram=256)).fits
    assert choice.offers(full, card(100, ram=256))[0].changes == {"training.optimizer": "adamw_8bit"}
    mac = Device("mps", "GPU", "mps", 100 << 30, 100 << 30)
    assert "Use the 8-bit optimizer" not in [offer.label for offer in choice.offers(full, mac)]


def test_a_model_streams_to_answer_only_if_it_must():
    base = memory.FrozenBase(sizing.sizes_of_config(SHAPES["8b"]), 4, 2)
    counts = [base.blocks_to_stream(gib << 30, 16 << 30) for gib in (8, 5, 4, 1)]
    assert counts[0] == 0 and 2 < counts[1] < counts[2] < 32 and counts[3] is None
    assert base.blocks_to_stream(4 << 30, 0) is None


@pytest.mark.parametrize(("family", "changes"), [("qwen3", {}), ("qwen3", OWN_LAYERS), ("qwen3-moe", {})])
def test_activations_in_tiles_are_the_peak_of_a_real_pass(family, changes, monkeypatch):
    monkeypatch.setattr(offloading, "TILE_TOKENS", 128)
    model = today.model(family, hidden_size=128, intermediate_size=1024)
    planned, measured = peaks.planned_and_measured(
        model, changes | CHECKPOINTING, (161, 161), dtype=torch.bfloat16
    )
    assert planned == pytest.approx(measured, rel=0.2)


def test_a_model_is_sharded_only_when_one_card_cannot_hold_it():
    assert not choice.assess(work(), card(40), devices=2).sharding
    plan = choice.assess(work(), card(14), devices=2)
    assert plan.sharding and plan.fits


def test_auto_does_not_shard_a_run_that_replays():
    assert not choice.assess(work({"training.replay": 2}), card(14), devices=2).sharding


def test_the_plan_command_foretells_the_run(run_config, tmp_path, capsys):
    run_config({"training.max_steps": None, "training.epochs": 1, "evaluation.samples": 0}).save(
        tmp_path / "r.toml"
    )
    assert main(["plan", str(tmp_path / "r.toml"), "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert not (tmp_path / "run").exists()
    assert main(["train", str(tmp_path / "r.toml")]) == 0
    assert "Finished at step 5" in capsys.readouterr().out
    figures = json.loads((tmp_path / "run/artifact.json").read_text(encoding="utf-8"))["metrics"]
    assert (plan["steps"], plan["tokens"]) == (figures["steps"], figures["tokens"])
    assert plan["chosen"]["fits"] and plan["chosen"]["memory_bytes"] == sum(plan["chosen"]["memory"].values())
