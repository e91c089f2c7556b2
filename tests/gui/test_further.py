"""Finished runs that go on: for longer, or to rebuild their result."""

import threading

import pytest

from studio import jobs
from studio.runs import checkpoint
from studio.runs.folder import RunFolder
from tests import tiny
from tests.gui.support import LONG, find_action, trigger, wait_for_steps


@pytest.fixture
def opened(window, settle, run_config):
    """Trains a run of four steps or one epoch, and opens its page."""

    def opened(changes=None):
        usual = {"evaluation.samples": 0, "evaluation.verdict": True, "evaluation.verdict_seconds": 1}
        folder = RunFolder(jobs.train(run_config(usual | (changes or {}))).run_dir)
        window.open_run(folder.path)
        settle()
        return folder

    return opened


@pytest.fixture
def page(window):
    return window.screens.run


@pytest.fixture
def further(window, dialogs):
    def further(folder, total):
        dialogs.text = total
        trigger(window.run_actions.menu(folder.path), "Train further")

    return further


@pytest.mark.parametrize(
    "changes, unit, total, steps",
    [({}, "steps", "7", 7), ({"training.max_steps": None, "training.epochs": 1}, "epochs", "2", 10)],
)
def test_a_finished_run_is_made_longer(
    qtbot, page, opened, further, settle, dialogs, changes, unit, total, steps
):
    folder = opened(changes)
    further(folder, total)
    settle()
    qtbot.waitUntil(lambda: page.badge.text() == "Finished" and page.verdict.isVisible())
    assert f"How many {unit}" in dialogs.texts[0]
    assert list(page.history.curve("loss")[0]) == list(range(1, steps + 1))
    assert page.stage.text().startswith(f"Step {steps} of {steps}")
    assert page.verdict.verdict.step == folder.result_step() == steps


def test_the_old_verdict_leaves_the_screen_when_training_goes_on(
    window, qtbot, page, opened, further, click, settle
):
    folder = opened()
    page.tabs.setCurrentWidget(page.verdict)
    assert page.verdict.headline.isVisible()
    further(folder, "100000")
    qtbot.waitUntil(lambda: page.badge.text() == "Running", timeout=60_000)
    assert page.charts.isVisible() and not page.export_button.isVisible()
    page.tabs.setCurrentWidget(page.verdict)
    assert not page.verdict.headline.isVisible() and not page.verdict.measure_button.isVisible()

    click(page.stop_button)
    settle()
    qtbot.waitUntil(page.resume_button.isVisible)
    assert window.trainer.state == "stopped" and not page.verdict.verdict
    assert not find_action(window.run_actions.menu(folder.path), "Train further").isEnabled()


def test_a_total_that_is_no_longer_cannot_be_given(window, opened, further, settle, dialogs):
    folder = opened({"evaluation.verdict": False})
    for total in ("4", "many", "5.5", ""):
        further(folder, total)
        settle()
    assert dialogs.problems[0].startswith("Give more than 4")
    assert all(problem.startswith("Give a number of steps") for problem in dialogs.problems[1:])
    assert not window.trainer.history


def test_a_refusal_is_shown_and_the_run_is_still_finished(
    window, qtbot, page, opened, further, settle, tmp_path
):
    folder = opened()
    tiny.write_jsonl(tmp_path / "questions.jsonl", tiny.questions(30))
    further(folder, "8")
    settle()
    qtbot.waitUntil(page.banner.isVisible)
    assert page.banner.text().startswith("The run is unchanged. The data has changed")
    assert (page.badge.text(), window.trainer.state, folder.status().state) == (
        "Finished",
        "finished",
        "finished",
    )
    assert page.verdict.verdict and page.export_button.isVisible() and not page.resume_button.isVisible()


def test_stopping_before_it_has_begun_leaves_the_run_finished(
    window, qtbot, worker, page, opened, further, click, settle
):
    folder, released = opened(), threading.Event()
    worker.submit(lambda _: released.wait(60))
    further(folder, "8")
    click(page.stop_button)
    click(window.sidebar.buttons["runs"])
    released.set()
    settle()
    assert window.trainer.state == folder.status().state == "finished"
    assert window.notices.isHidden()


def test_it_says_at_once_that_another_run_is_training(
    window, qtbot, opened, further, dialogs, run_config, tmp_path
):
    folder = opened({"evaluation.verdict": False})
    window.start(run_config(LONG | {"output_dir": str(tmp_path / "other")}))
    wait_for_steps(qtbot, window, 1)
    further(folder, "8")
    assert "Another run is training" in window.notices.banner.text() and not dialogs.asked


def test_resume_rebuilds_a_damaged_result(window, qtbot, page, opened, click, settle):
    folder = opened({"evaluation.verdict": False})
    assert not page.resume_button.isVisible()
    weights = folder.final / "adapter_model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:100])
    window.open_run(folder.path)
    settle()
    assert "result is damaged" in page.banner.text()
    assert find_action(window.run_actions.menu(folder.path), "Resume").isEnabled()

    click(page.resume_button)
    settle()
    qtbot.waitUntil(lambda: page.badge.text() == "Finished")
    assert not page.banner.isVisible() and not page.resume_button.isVisible()
    checkpoint.verify(folder.final)
    assert weights.read_bytes() == whole
