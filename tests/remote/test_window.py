from studio.gui.widgets import Label
from studio.gui.widgets.dialogs import QuestionDialog
from studio.gui.window import Window
from studio.gui.worker import Worker
from studio.remote import installation, machines
from studio.runs.folder import RunFolder
from tests.gui.support import trigger, wait_for_steps
from tests.remote.conftest import FOLDER
from tests.remote.test_machines import fingerprint
from tests.remote.test_training import ENDLESS
from tests.training.runs import column, stopping_at, train

LONG = 120_000


def test_a_machine_is_added_in_the_device_step_and_its_cpu_is_chosen(
    set_up, sshd, window, click, settle, dialogs, run_config, tmp_path, monkeypatch
):
    monkeypatch.setattr(installation, "set_up", installation.look_at)  # That has been done.
    monkeypatch.setattr(machines, "DEFAULT_FOLDER", FOLDER)
    wizard = window.screens.wizard
    wizard.load(run_config(), "device")
    step = wizard.step("device")
    dialogs.text = "-oPort=1"
    click(step.add_button)
    assert "dash" in dialogs.problems[-1] and not machines.listed()

    shown = []
    answer = QuestionDialog.exec
    monkeypatch.setattr(
        QuestionDialog,
        "exec",
        lambda box: shown.extend(one.text() for one in box.findChildren(Label)) or answer(box),
    )
    dialogs.text = sshd.command(tmp_path, host_key="") + " -L 8080:localhost:8080"
    click(step.add_button)
    settle()
    assert dialogs.asked[-1] == "Is this box?" and fingerprint(sshd) in shown
    assert wizard.draft.config().machine == "box" and not machines.named("box").sends_token
    card = step.places["box"]["cpu"]
    assert card.chosen and card.badge.text() == "Fits" and not step.places[None]["cpu"].chosen

    trigger(step.headers["box"].menu(), "Send my Hub token")
    assert machines.named("box").sends_token
    dialogs.text = sshd.command(tmp_path / "moved")
    trigger(step.headers["box"].menu(), "Change its address")
    settle()
    assert "moved" in str(machines.named("box").address) and "is ready" in step.work.banner.text()
    click(step.places[None]["cpu"])
    assert wizard.draft.config().machine is None
    trigger(step.headers["box"].menu(), "Forget")
    assert not machines.listed() and list(step.places) == [None]
    settle()


def test_a_run_outlives_its_window_and_the_next_one_catches_up_and_stops_it(
    box, sshd, window, click, dialogs, qtbot, run_config, tmp_path
):
    run = RunFolder(tmp_path / "run")
    window.start(run_config(ENDLESS | {"machine": "box"}))
    wait_for_steps(qtbot, window, 1)
    assert not window.worker.busy
    qtbot.waitUntil(lambda: bool(window.trainer.history.checkpoints), timeout=LONG)
    click(window.screens.run.pause_button)
    qtbot.waitUntil(lambda: window.trainer.state == "paused", timeout=LONG)
    paused_at = window.trainer.history.step
    with qtbot.waitSignal(window.closed, timeout=LONG):
        window.close()
    assert dialogs.asked == ["Quit, and leave the run paused?"]
    assert run.status().state == "detached" and sshd.processes("detached")

    worker = Worker()
    try:
        later = Window(worker)
        later.show()
        later.notices.offer_recovery()
        qtbot.waitUntil(lambda: bool(later.trainer.history) and later.trainer.state == "paused", timeout=LONG)
        view = later.screens.run
        assert later.trainer.history.step == paused_at and view.subtitle.text().endswith("on box")
        sshd.stop()
        qtbot.waitUntil(lambda: "Trying to reach box" in view.stage.text(), timeout=LONG)
        sshd.start()
        click(view.pause_button)
        wait_for_steps(qtbot, later, paused_at + 1)
        click(view.stop_button)
        qtbot.waitUntil(view.homecoming.isVisible, timeout=LONG)
        assert view.homecoming.banner.text() == "Everything is safely here, so box can be switched off."
        history = later.trainer.history
        view.tabs.setCurrentIndex(2)
        click(view.verdict.there_buttons[0])
        assert view.verdict.progress.task and not view.homecoming.isVisible()
        view.verdict.progress.task.cancel()
        qtbot.waitUntil(view.homecoming.isVisible, timeout=LONG)
    finally:
        worker.shutdown()
    later.hide()
    later.deleteLater()

    assert run.status().state == "stopped" and run.checkpoints()[-1] == run.checkpoint(history.step)
    local = train(run_config, tmp_path / "local", ENDLESS, stopping_at(history.step))
    assert list(history.curve("loss")[1]) == column(run.path) == column(local)
    assert len(history.log) == len(set(history.log))
