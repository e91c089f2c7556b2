import itertools
import json
import shutil
from types import SimpleNamespace

import pytest

from studio import jobs
from studio.cli.commands import demo
from studio.cli.main import main
from studio.config import RunConfig
from studio.engine.evaluate import measure
from studio.errors import StudioError
from studio.events import Evaluation, Monitor, Progress, Samples, Step
from studio.jobs.evaluation import give_verdict
from studio.models.lineage import base_of, short_name
from studio.models.trust import Trust
from studio.results.evaluation import Verdict
from studio.runs.folder import RunFolder
from tests import tiny

# No limit on time, so that a busy machine measures as much as an idle one.
JUDGED = {"evaluation.verdict": True, "evaluation.verdict_seconds": 1e6, "evaluation.samples": 0}
LEARNS = {"tuning.kind": "full", "training.max_steps": 20, "training.eval_every": 20}


def labelled(path, labels):
    rows = [{"prompt": f"What colour is box {n}?", "completion": label} for n, label in enumerate(labels)]
    return str(tiny.write_jsonl(path, rows))


def recorded(result, kind):
    return [event for event in RunFolder(result.run_dir).history() if isinstance(event, kind)]


def test_a_run_that_learns_is_said_to_have_improved(run_config, tmp_path, tiny_model):
    data = {
        "data.path": labelled(tmp_path / "train.jsonl", ["red"] * 16),
        # The model can only learn "red": case and a full stop don't count against it, another word does.
        "data.validation_path": str(
            tiny.write_jsonl(
                tmp_path / "held.jsonl",
                [
                    {"prompt": f"What colour is box {90 + n}?", "completion": label}
                    for n, label in enumerate(["red"] * 8 + ["red.", "blue"])
                ],
            )
        ),
    }
    result = jobs.train(run_config(JUDGED | LEARNS | data))
    verdict, curve = Verdict.load(result.run_dir), recorded(result, Evaluation)
    assert (verdict.outcome, verdict.step, verdict.scores.examples) == ("improved", 20, 10)
    assert verdict.base.loss == pytest.approx(curve[0].eval_loss, rel=1e-4)
    assert verdict.scores.loss == pytest.approx(curve[-1].eval_loss, rel=1e-4)
    assert (verdict.base.exact_match, verdict.scores.exact_match, verdict.scores.stop_rate) == (0, 0.9, 1)
    assert {sample.answer for sample in verdict.samples} == {"red"}
    assert verdict.sentences[0] == "It gets 9 of 10 held-out rows right."
    assert (base_of(str(result.run_dir)), short_name(str(result.run_dir / "checkpoints" / "step-20"))) == (
        str(tiny_model),
        "run, step 20",
    )


@pytest.mark.parametrize("early_stopping", [0, 100])
def test_overfitting_points_to_the_best_checkpoint(early_stopping, run_config, tmp_path):
    words = [f"It is {tiny.COLOURS[n * n % 7]}." for n in range(8)] + ["It is brown."] * 10
    rows = [{"prompt": f"Box {n}?", "completion": word} for n, word in enumerate(words)]
    data = {
        "data.path": str(tiny.write_jsonl(tmp_path / "train.jsonl", rows[:8])),
        "data.validation_path": str(tiny.write_jsonl(tmp_path / "held.jsonl", rows[8:])),
    }
    schedule = {"training.max_steps": 30, "training.eval_every": 3, "training.early_stopping": early_stopping}
    result = jobs.train(run_config(JUDGED | LEARNS | data | schedule))
    verdict, best = Verdict.load(result.run_dir), min(recorded(result, Evaluation), key=lambda e: e.eval_loss)
    assert 0 < best.step < 30
    if early_stopping:  # The final model is then the best one.
        assert (verdict.outcome, verdict.step) == ("improved", best.step)
        assert verdict.scores.loss == pytest.approx(best.eval_loss, rel=1e-4)
    else:
        assert (verdict.outcome, verdict.use_step) == ("overfitted", best.step)
        assert RunFolder(result.run_dir).checkpoint(best.step).is_dir()


def test_the_base_of_a_continued_adapter_is_that_adapter(run_config, adapters, capsys):
    changes = {"objective.kind": "dpo", "data.validation_split": 0.4, "training.max_steps": 8}
    result = jobs.train(run_config(JUDGED | changes | {"model": str(adapters[0])}))
    verdict, last = Verdict.load(result.run_dir), recorded(result, Evaluation)[-1]
    wins = round(last.extra["reward_accuracy"] * 10)
    assert (verdict.outcome, verdict.scores.examples) == ("improved", 10)
    assert f"in {wins} of 10 held-out pairs" in verdict.sentences[0]

    (result.run_dir / "verdict.json").unlink()
    moved = shutil.move(result.run_dir, result.run_dir.with_name("moved"))
    assert main(["eval", str(moved), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["base"]["loss"] == verdict.base.loss
    untrained = {
        "output_dir": str(moved.with_name("still")),
        "training.learning_rate": 0,
        "training.max_steps": 1,
    }
    still = Verdict.load(
        jobs.train(run_config(JUDGED | changes | {"model": str(adapters[0])} | untrained)).run_dir
    )
    assert (still.outcome, still.scores.loss) == ("unchanged", pytest.approx(verdict.base.loss))


@pytest.mark.parametrize("leaky", [False, True])
def test_without_held_out_examples_nothing_is_claimed(leaky, run_config, tmp_path):
    data = (
        {"data.validation_path": str(tmp_path / "questions.jsonl")} if leaky else {"data.validation_split": 0}
    )
    verdict = Verdict.load(jobs.train(run_config(JUDGED | data)).run_dir)
    assert (verdict.outcome, verdict.headline) == ("unknown", "No examples were held out")
    assert [figure.label for figure in verdict.figures()] == ["Loss on general text"]
    assert len(verdict.samples) == 4


def judge(run_dir):
    return give_verdict(RunFolder(run_dir), Trust.NO, Monitor(), thorough=False)


def test_out_of_time_both_models_are_scored_on_the_same_few_examples(run_config, tmp_path, monkeypatch):
    data = {"data.path": labelled(tmp_path / "many.jsonl", ["red"] * 400), "data.validation_split": 0.5}
    result = jobs.train(run_config(data | {"training.max_steps": 1, "evaluation.verdict_seconds": 1}))
    ticks = itertools.count()
    monkeypatch.setattr(measure, "time", SimpleNamespace(monotonic=lambda: -1e9 + next(ticks)))
    verdict = judge(result.run_dir)
    assert 0 < verdict.scores.examples == verdict.base.examples < 200
    assert verdict.scores.tokens == verdict.base.tokens
    assert len(verdict.report.rows) == 100
    assert verdict.scores.answered == verdict.base.answered
    assert verdict.basis.endswith("as far as its time allowed.")


def test_skipping_the_verdict_leaves_a_finished_run_that_can_be_judged_later(run_config, tmp_path):
    monitor = Monitor(
        lambda e: isinstance(e, Progress) and e.label.startswith("Measuring") and monitor.cancel()
    )
    config = run_config(JUDGED)
    result = jobs.train(config, monitor)
    assert (result.state, Verdict.load(result.run_dir)) == ("finished", None)
    verdict = judge(result.run_dir)
    assert (verdict.outcome, Verdict.load(result.run_dir)) == ("unknown", verdict)

    tiny.write_jsonl(tmp_path / "questions.jsonl", tiny.questions(30))
    assert judge(result.run_dir) == verdict


def test_samples_come_at_each_evaluation_and_change_no_loss(run_config, tmp_path):
    noisy = {
        "tuning.dropout": 0.3,
        "training.max_steps": 5,
        "training.eval_every": 2,
        "training.gradient_checkpointing": True,
    }
    sampled = jobs.train(run_config(noisy))
    plain = jobs.train(run_config(noisy | {"evaluation.samples": 0, "output_dir": str(tmp_path / "plain")}))
    assert [step.loss for step in recorded(sampled, Step)] == [step.loss for step in recorded(plain, Step)]
    assert recorded(sampled, Evaluation) == recorded(plain, Evaluation)
    rounds = recorded(sampled, Samples)
    assert [samples.step for samples in rounds] == [0, 2, 4, 5]
    assert len({samples.prompts for samples in rounds}) == 1
    assert len(rounds[0].answers) == 3
    assert rounds[0].answers != rounds[-1].answers
    assert not recorded(plain, Samples)


def test_a_pinned_prompt_that_cannot_fit_is_refused_before_training(run_config):
    with pytest.raises(StudioError, match="longer than the 512 tokens") as caught:
        jobs.train(run_config({"evaluation.prompts": ["z" * 600]}))
    assert caught.value.field == "evaluation.prompts"


def test_the_demo_prints_answers_before_and_after(tiny_model, monkeypatch, capsys):
    load, quick = (
        RunConfig.load,
        {"model": str(tiny_model), "training.max_steps": 2, "evaluation.sample_tokens": 4},
    )
    monkeypatch.setattr(demo, "RunConfig", SimpleNamespace(load=lambda path: load(path).changed(quick)))
    assert main(["demo", "--terminal"]) == 0
    printed = capsys.readouterr().out
    assert "What is the capital of Germany?" in printed
    assert printed.count("\nBefore") == printed.count("\nAfter") == 3
    assert "On 12 held-out examples" in " ".join(printed.split())


@pytest.mark.parametrize(
    ("display", "platform", "expected"), [(":0", "", True), ("", "", False), (":0", "offscreen", False)]
)
def test_the_demo_opens_a_window_only_where_it_can_be_seen(display, platform, expected, monkeypatch):
    monkeypatch.setattr(demo, "sys", SimpleNamespace(platform="linux"))
    for name, value in (("DISPLAY", display), ("WAYLAND_DISPLAY", ""), ("QT_QPA_PLATFORM", platform)):
        monkeypatch.setenv(name, value)
    assert demo.has_display() is expected
