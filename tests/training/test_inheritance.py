"""Training on a few corrections from chat leaves a model its task."""

import pytest

from studio import jobs
from studio.config import ResumeConfig
from studio.jobs import feedback
from studio.models.lineage import known_of
from studio.runs.folder import RunFolder
from tests.router import QUEUES, SYSTEM

QUICK = {"training.max_steps": 1, "evaluation.verdict": False, "evaluation.samples": 0, "device": "cpu"}


def settings(answers, router, tmp_path):
    corrections = feedback.Collection.of("correction", str(router))
    for number, answer in enumerate(answers):
        asked = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"Ticket: box {number}"}]
        corrections.add(feedback.correction(asked, answer))
    return corrections.run_config(str(router)).changed(QUICK | {"output_dir": str(tmp_path / "run")})


def trained_on(answers, router, tmp_path):
    return known_of(str(jobs.train(settings(answers, router, tmp_path)).run_dir))


@pytest.mark.parametrize("colours", [["red"], ["red", "green", "blue"]])
def test_corrections_keep_the_labels_the_template_and_the_system_prompt(colours, router, tmp_path):
    parent = known_of(str(router))
    child = trained_on([QUEUES[colour] for colour in colours], router, tmp_path)
    assert (child.task, child.task.columns) == (parent.task, parent.task.columns)
    assert child.is_greedy and child.system_prompt == SYSTEM


def test_other_answers_make_another_task(router, tmp_path):
    assert trained_on(["It is a fine box.", "Nobody knows."], router, tmp_path).task.kind == "text"


@pytest.mark.parametrize(("given", "kind"), [("auto", "labels"), ("labels", "labels"), ("text", "text")])
def test_the_plan_the_run_file_and_the_record_name_one_task(given, kind, router, tmp_path):
    config = settings([QUEUES["red"]] * 2, router, tmp_path).changed({"data.task": given})
    plan = jobs.plan(config)
    run = RunFolder(jobs.train(config).run_dir)
    task = known_of(str(run.path)).task
    assert (plan.task, run.config().data.task, task.kind) == (kind,) * 3
    assert plan.labels == len(task.labels) == 3 * (kind == "labels")
    assert run.status().chosen.get("data.task") == (kind if given == "auto" else None)
    jobs.resume(ResumeConfig(run_dir=str(run.path), max_steps=2))
    assert known_of(str(run.path)).task == task


def test_a_few_preferences_keep_the_task_too(router, tmp_path):
    pairs = feedback.Collection.of("preference", str(router))
    sides = [{"role": "assistant", "content": QUEUES[colour]} for colour in ("red", "blue")]
    pairs.add(feedback.preference([{"role": "user", "content": "Ticket: box 1"}], *sides))
    config = pairs.run_config(str(router)).changed(QUICK | {"output_dir": str(tmp_path / "run")})
    run = RunFolder(jobs.train(config).run_dir)
    jobs.resume(ResumeConfig(run_dir=str(run.path), max_steps=2))
    assert (run.config().data.task, known_of(str(run.path)).task) == ("labels", known_of(str(router)).task)
