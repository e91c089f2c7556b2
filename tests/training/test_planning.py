"""The planner's arithmetic against real models and the tensors that autograd really keeps."""

import json

import numpy as np
import pytest
import torch

from studio.cli.main import main
from studio.config import RunConfig
from studio.devices import Device
from studio.engine.forward.network import Network
from studio.engine.model import sizing
from studio.planning import choice, memory
from tests.engine import plain

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
}
CONFIG = RunConfig.parse({"model": "m", "data": {"path": "d"}})


def card(gib, capability=(8, 6)):
    return Device("cuda:0", "GPU", "cuda", gib << 30, gib << 30, capability=capability)


def work(changes=None, length=2048):
    return choice.Workload(
        CONFIG.changed(changes or {}), sizing.sizes_of_config(LLAMA_8B), np.full(200, length)
    )


@pytest.mark.parametrize(("family", "kind"), [("llama", "lora"), ("qwen3", "lora"), ("llama", "full")])
def test_activations_are_those_that_autograd_keeps(family, kind):
    def kept(blocks):
        model = plain.tuned(family, kind, num_hidden_layers=blocks)
        network = Network(model, torch.float32)
        batch = network.collate([(row,) for row in plain.sequences((101,) * 4)])
        with plain.saved_activations(model) as storages:
            network.hidden(batch)
        config = CONFIG.changed({"tuning": {"kind": kind, "rank": 4}})
        settings = memory.MemorySettings("cpu", "fp32", 400, False)
        sizes = sizing.sizes_of_config(model.config.to_dict())
        parts = memory.estimate(sizes, config, settings, memory.MicroBatch(400, 0, True))
        return np.array([sum(storages.values()), parts["Activations"]])

    real, estimated = kept(4) - kept(3)
    assert estimated == pytest.approx(real, rel=0.1)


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
