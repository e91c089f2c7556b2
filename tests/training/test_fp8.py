"""Runs in FP8. Off a GPU its rounding is emulated, which these tests allow."""

import pytest

from studio import jobs
from studio.config import ResumeConfig, RunConfig
from studio.engine.forward.network import Network
from studio.errors import StudioError
from studio.events import Monitor
from studio.models.lookup import resolve
from studio.planning import choice, fp8
from tests import tiny
from tests.training.runs import column, stopping_at, train
from tests.training.test_planning import card, work

FP8 = {"training.precision": "fp8"}


@pytest.fixture
def emulated(monkeypatch):
    monkeypatch.setattr(fp8, "has_fp8", lambda _: True)


def test_a_run_follows_bf16_resumes_exactly_and_leaves_a_model_in_bf16(emulated, run_config, tmp_path):
    short = {"training.max_steps": 4, "evaluation.verdict": False}
    expected = column(train(run_config, tmp_path / "bf16", short | {"training.precision": "bf16"}))
    run = train(run_config, tmp_path / "fp8", short | FP8)
    assert column(run) != expected
    assert column(run) == pytest.approx(expected, rel=0.03)
    assert RunConfig.load(run / "run.toml").training.precision == "fp8"
    assert resolve(str(run), Monitor()).precision == "bf16"

    stopped = train(run_config, tmp_path / "stopped", short | FP8, stopping_at(2))
    jobs.resume(ResumeConfig(run_dir=str(stopped)))
    assert column(stopped) == column(run)


@pytest.mark.parametrize("job", [jobs.plan, jobs.train])
def test_a_device_without_it_is_refused(job, run_config):
    with pytest.raises(StudioError, match=r"compute capability 8\.9") as refusal:
        job(run_config(FP8 | {"device": "cpu"}))
    assert refusal.value.field == "training.precision"


@pytest.mark.parametrize(
    "changes",
    [{"tuning.kind": "full"}, {"tuning.kind": "dora"}, {"tuning.dropout": 0.1}, {"training.sharding": True}],
    ids=str,
)
def test_settings_without_fused_layers_are_refused(changes):
    asked = work(FP8 | changes)
    with pytest.raises(StudioError, match="FP8 needs LoRA on fused layers"):
        fp8.require_usable(asked.config, asked.sizes, card(80, (9, 0)))


def test_a_teacher_that_takes_the_fused_layers_away_is_refused(emulated, run_config, tmp_path, monkeypatch):
    teacher = tiny.save(tmp_path / "teacher", "qwen2")
    monkeypatch.setattr(Network, "_can_pack", lambda network: network.model.config.model_type != "qwen2")
    with pytest.raises(StudioError, match="needs the fused layers"):
        train(
            run_config,
            tmp_path / "run",
            FP8 | {"objective.kind": "distill", "objective.teacher": str(teacher)},
        )


def test_the_plan_counts_its_copies_and_its_speed():
    lean = {"training.gradient_checkpointing": True, "training.micro_batch_tokens": 8192}
    usual, found = (choice.assess(work(lean | changes), card(80, (8, 9))) for changes in ({}, FP8))
    assert found.precision == "fp8"
    assert found.seconds < 0.8 * usual.seconds
    assert found.memory["Activations"] - usual.memory["Activations"] == (8192 + 4096) * 2 * 14_336
    assert choice.assess(work(FP8), card(80, (8, 6))).precision == "bf16"
