"""The wizard and the lists go on working while a run trains, and leave that run as it would have been."""

import gc
import threading
import time

import pytest

from studio import jobs
from studio.config import ExportConfig
from studio.devices import Device
from studio.engine.train.loop import Loop
from studio.gui.worker import Lane
from studio.jobs import planning, queue
from studio.jobs.job import Job
from studio.runs.folder import RunFolder
from tests import tiny
from tests.gui.support import LONG, wait_for_steps

GB = 2**30


@pytest.fixture
def wizard(window):
    return window.screens.wizard


@pytest.fixture
def wait(qtbot):
    return lambda condition: qtbot.waitUntil(lambda: bool(condition()), timeout=30_000)


@pytest.fixture
def training(window, qtbot, run_config, tmp_path):
    window.start(run_config(LONG | {"output_dir": str(tmp_path / "first")}))
    wait_for_steps(qtbot, window, 2)


@pytest.fixture
def held_plan(monkeypatch):
    """Plans wait until this event is set."""
    released, plan = threading.Event(), planning.plan

    def held(config, monitor):
        while not released.wait(0.01):
            monitor.check()
        return plan(config, monitor)

    monkeypatch.setattr(planning, "plan", held)
    return released


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr(planning, "list_devices", lambda: [Device("cpu", "CPU", "cpu", 2**20, 2**20)])


def figures(wizard):
    return [stat.value.text() for stat in wizard.step("review").needs.values()]


def test_a_job_says_which_lane_it_takes(worker, settle, run_config, tiny_model):
    sizes = ExportConfig(source=str(tiny_model), format="gguf", out=".")
    tasks = [worker.submit(job) for job in (Job("plan", run_config()), Job("export_options", sizes))]
    assert [task.lane for task in tasks] == [Lane.SLOW, Lane.WEIGHTS]
    settle()


def test_tokens_and_the_estimate_show_while_a_run_trains(window, wizard, training, wait, click, run_config):
    window.edit(run_config())
    wait(lambda: "–" not in figures(wizard))
    assert "Another run is training" in wizard.subtitle.text()
    click(wizard.crumbs["data"])
    wait(lambda: "Tokens" in wizard.step("data").inspector.rows.headers)
    click(wizard.crumbs["device"])
    wait(lambda: wizard.step("device").cards and wizard.step("device").cards["cpu"].badge.text() == "Fits")
    assert window.trainer.state == "running"


def test_it_asks_about_a_run_that_does_not_fit_while_another_trains(
    window, wizard, training, no_room, wait, click, dialogs, run_config
):
    dialogs.agree = False
    window.edit(run_config())
    click(wizard.next_button)
    wait(lambda: dialogs.asked)
    assert dialogs.asked == ["It is not expected to fit"]
    assert wizard.current == "review" and not queue.items()


def test_the_memory_that_a_run_holds_counts_as_free_for_the_next(wizard, settle, run_config, monkeypatch):
    taken = Device("cuda:0", "GPU:0", "cuda", 24 * GB, GB // 4, capability=(8, 6))
    idle = Device("cuda:1", "GPU:1", "cuda", 2 * GB, 2 * GB, capability=(8, 6))
    for module in ("gui.wizard.device", "jobs.planning"):
        monkeypatch.setattr(f"studio.{module}.list_devices", lambda: [taken, idle])
    monkeypatch.setattr("studio.engine.hardware.memory_held", lambda device: 23 * GB * (device is taken))
    wizard.load(run_config({"device": "auto", "data.max_length": 512, "training.precision": "auto"}), "model")
    settle()
    assert wizard.step("model").cards["Qwen/Qwen3.5-4B"].badge.text() == "Fits"
    wizard.go("device")
    settle()
    card = wizard.step("device").cards["cuda:0"]
    assert card.chosen and card.badge.text() == "Fits"


@pytest.mark.parametrize("button", ["next_button", "queue_button"])
def test_a_press_before_the_estimate_waits_for_it(
    window, wizard, held_plan, click, settle, run_config, button
):
    window.edit(run_config({"evaluation.samples": 0}))
    click(getattr(wizard, button))
    assert "as soon as the estimate" in wizard.step("review").banner.text()
    assert not window.trainer.task and not queue.items()
    click(window.sidebar.buttons["runs"])
    held_plan.set()
    settle()
    if button == "next_button":
        assert window.trainer.state == "finished"
    else:
        click(window.sidebar.buttons["wizard"])
        assert len(queue.items()) == 1 and "–" not in figures(wizard)


def test_the_wait_can_be_skipped(window, wizard, held_plan, click, settle, run_config):
    window.edit(run_config({"evaluation.samples": 0}))
    click(wizard.next_button)
    click(wizard.step("review").banner.buttons[0])
    settle()
    assert window.trainer.state == "finished"


@pytest.mark.parametrize("way", ["cancel", "back"])
def test_cancel_or_back_during_the_wait_starts_nothing(
    window, wizard, held_plan, click, settle, run_config, way
):
    window.edit(run_config())
    review = wizard.step("review")
    click(wizard.next_button)
    click(review.forecast.progress.cancel_button if way == "cancel" else wizard.back_button)
    settle()
    held_plan.set()
    click(review.forecast.banner.buttons[0] if way == "cancel" else wizard.next_button)
    settle()
    assert "–" not in figures(wizard)
    assert not window.trainer.history and not review.banner.text()


def test_the_estimate_arrives_while_the_user_is_on_another_screen(
    window, wizard, held_plan, click, settle, run_config
):
    window.edit(run_config())
    click(window.sidebar.buttons["runs"])
    held_plan.set()
    settle()
    click(window.sidebar.buttons["wizard"])
    assert "–" not in figures(wizard)


def test_tokenizing_does_not_hold_up_the_list_of_runs(window, wizard, wait, click, run_config, monkeypatch):
    tokenizing = []

    def endless(dataset, encoder, monitor):
        tokenizing.append(dataset)
        while not monitor._cancelled.wait(60):
            pass
        monitor.check()

    for module in ("token_view", "corpus"):
        monkeypatch.setattr(f"studio.engine.text.{module}.tokenize", endless)
    wizard.load(run_config(), "data")
    wait(lambda: tokenizing)
    wizard.go("review")
    wait(lambda: len(tokenizing) == 2)
    click(window.sidebar.buttons["runs"])
    wait(window.screens.runs.empty.isVisible)


def test_planning_beside_a_run_changes_no_bit_of_it(
    window, wizard, qtbot, wait, settle, run_config, tmp_path, monkeypatch
):
    config = run_config({"training.max_steps": 60, "tuning.dropout": 0.1, "evaluation.samples": 0})
    alone = RunFolder(jobs.train(config.changed({"output_dir": str(tmp_path / "alone")})).run_dir)
    collectors, planned_at = set(), set()

    def note_thread(phase, info):
        collectors.add(threading.get_ident())

    def step_no_faster_than_the_plans(loop):
        while loop._state.step // 20 > len(planned_at - {0}) and not loop._control.cancelled:
            time.sleep(0.01)
        step(loop)

    step = Loop._step
    monkeypatch.setattr(Loop, "_step", step_no_faster_than_the_plans)
    gc.callbacks.append(note_thread)
    try:
        window.start(config)
        while window.trainer.task:
            count = 30 + len(planned_at)  # New data each time, so that it is really tokenized.
            data = tiny.write_jsonl(tmp_path / f"{count}.jsonl", tiny.questions(count))
            model = {"model": "new:tiny", "tuning.kind": "full"} if count % 2 else {}
            wizard.load(config.changed({"data.path": str(data), **model}))
            wait(lambda: wizard.step("review").forecast.plan)
            planned_at.add(window.trainer.history.step)
        settle()
    finally:
        gc.callbacks.remove(note_thread)

    assert len(planned_at - {0, 60}) >= 2
    assert collectors == {threading.get_ident()}
    weights = [run.final / "adapter_model.safetensors" for run in (alone, RunFolder(config.output_dir))]
    assert weights[0].read_bytes() == weights[1].read_bytes()


def test_export_says_that_it_waits_for_the_run(window, training, wait, settle, tiny_model):
    window.export(str(tiny_model))
    view = window.screens.export
    assert view.total.text().startswith("Waiting for other work")
    window.trainer.stop()
    settle()
    assert view.export_button.isEnabled()
