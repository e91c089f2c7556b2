"""Whole runs on a mixture of experts."""

import json

import pytest
import torch

from studio import jobs
from studio.engine.train import setup
from tests import today
from tests.commands import whetstone
from tests.engine.mixtures import first_experts
from tests.loading import loaded
from tests.training.runs import column, stopping_at, train, weights

IDS = torch.arange(3, 43)[None]


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


def is_packed(model):
    return not first_experts(model).get_base_layer().down_proj.is_floating_point()


@pytest.mark.parametrize(("name", "bits"), [("qwen3-moe", 4), ("gpt-oss", 8)])
def test_qlora_resumes_and_exports_as_it_was_trained(name, bits, run_config, tmp_path, capsys):
    base = today.save(tmp_path / "base", name)
    settings = {"model": str(base), "tuning.base_bits": bits, "training.gradient_checkpointing": True}
    whole = train(run_config, tmp_path / "whole", settings)
    run = train(run_config, tmp_path / "run", settings, stopping_at(2))
    jobs.resume(run)
    assert column(run) == column(whole)
    assert all(weight.any() for weight in weights(run / "final").values())

    trained = loaded(run)
    assert is_packed(trained)
    code, printed = whetstone(capsys, "export", run, "--format", "safetensors", "--out", tmp_path / "merged")
    assert code == 0, printed
    merged = today.published_class(name).from_pretrained(tmp_path / "merged", dtype=torch.float32)
    assert "quantization_config" not in merged.config.to_dict()
    torch.testing.assert_close(logits(merged), logits(trained), atol=1e-3, rtol=0)
    assert (logits(loaded(run, bits=16)) - logits(trained)).abs().max() > 0.01


def test_a_run_whose_experts_were_left_whole_goes_on_so(run_config, tmp_path, monkeypatch):
    """As in version 1, which has no record of it."""
    base = today.save(tmp_path / "base", "qwen3-moe")
    settings = {"model": str(base), "tuning.base_bits": 4}
    packed = train(run_config, tmp_path / "packed", settings)
    with monkeypatch.context() as patch:
        patch.setattr(setup, "_has_whole_experts", lambda _: True)
        whole = train(run_config, tmp_path / "whole", settings)
        run = train(run_config, tmp_path / "run", settings, stopping_at(2))
    jobs.resume(run)
    assert column(run) == column(whole) != column(packed)

    record = run / "final" / "trained_model.json"
    values = json.loads(record.read_text())
    assert values.pop("whole_experts")
    record.write_text(json.dumps(values))
    assert not is_packed(loaded(run))
    record.unlink()
    assert not is_packed(loaded(run))
