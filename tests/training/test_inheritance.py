"""Training on a few corrections from chat leaves a model its task."""

import pytest

from studio import jobs
from studio.jobs import feedback
from studio.models.lineage import known_of
from tests.router import QUEUES, SYSTEM

QUICK = {"training.max_steps": 1, "evaluation.verdict": False, "evaluation.samples": 0, "device": "cpu"}


def trained_on(answers, router, tmp_path):
    corrections = feedback.Collection.of("correction", str(router))
    for number, answer in enumerate(answers):
        asked = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"Ticket: box {number}"}]
        corrections.add(feedback.correction(asked, answer))
    config = corrections.run_config(str(router)).changed(QUICK | {"output_dir": str(tmp_path / "run")})
    return known_of(str(jobs.train(config).run_dir))


@pytest.mark.parametrize("colours", [["red"], ["red", "green", "blue"]])
def test_corrections_keep_the_labels_the_template_and_the_system_prompt(colours, router, tmp_path):
    parent = known_of(str(router))
    child = trained_on([QUEUES[colour] for colour in colours], router, tmp_path)
    assert (child.task, child.task.columns) == (parent.task, parent.task.columns)
    assert child.is_greedy and child.system_prompt == SYSTEM


def test_other_answers_make_another_task(router, tmp_path):
    assert trained_on(["It is a fine box.", "Nobody knows."], router, tmp_path).task.kind == "text"
