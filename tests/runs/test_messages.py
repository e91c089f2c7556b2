"""What the command line says of a run is true, and names what to do."""

import shutil

import pytest

from studio import jobs
from studio.cli.console import report_run
from studio.engine.export.grading import Findings, grade
from studio.runs.history import RunHistory
from tests.commands import as_json, whetstone
from tests.training.runs import stopping_at, train


@pytest.mark.parametrize("command", ["runs", "resume", "eval"])
def test_a_moved_run_is_listed_again_once_it_is_opened(command, run_config, tmp_path, capsys):
    moved = train(run_config, tmp_path / "run").rename(tmp_path / "moved")
    assert as_json(capsys, "runs") == []
    for name in (moved, moved / ".." / "moved"):
        assert whetstone(capsys, command, name)[0] == 0
    assert [row["path"] for row in as_json(capsys, "runs")] == [str(moved)]


def test_a_stopped_run_shows_only_its_own_steps_figures_and_checkpoints(run_config, capsys):
    changes = {"training.eval_every": 4, "training.checkpoint_every": 1, "training.keep_checkpoints": 1}
    result = jobs.train(run_config(changes), stopping_at(3))
    report_run(result)
    assert f"Stopped at step 3, loss {result.metrics['loss']:.4f}." in capsys.readouterr().out
    assert RunHistory.load(result.run_dir).kept_checkpoints() == [3]


def test_lost_data_and_lost_examples_are_named(run_config, tmp_path, capsys):
    run = train(run_config, tmp_path / "run", monitor=stopping_at(2))
    (tmp_path / "questions.jsonl").unlink()
    shutil.rmtree(run / "kept-examples")
    assert f"data.path in {run / 'run.toml'}" in whetstone(capsys, "resume", run)[1]
    said = whetstone(capsys, "eval", run)[1]
    assert "kept-examples is missing" in said and "--data" in said


def test_a_short_plan_takes_some_time(run_config, tmp_path, capsys):
    run_config().save(tmp_path / "run.toml")
    said = whetstone(capsys, "plan", tmp_path / "run.toml")[1]
    assert "0:00" not in said and "micro-batches" in said


def test_the_card_has_the_epochs_that_were_trained(run_config, tmp_path, capsys):
    run = train(run_config, tmp_path / "run")
    as_json(capsys, "export", run, "--format", "adapter", "--out", tmp_path / "out", "--no-check")
    assert "- Epochs: 0.8\n" in (tmp_path / "out" / "README.md").read_text(encoding="utf-8")


def test_a_file_that_often_picks_another_token_is_only_close():
    findings = Findings(same_tokens=True, same_prompt=True, kl=1e-3, agreement=0.87, effect=None, tokens=256)
    assert grade(findings, rounded=True, advice="")[1].startswith("Close to")
