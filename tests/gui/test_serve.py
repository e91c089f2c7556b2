"""The server's switch."""

import time

import psutil
import pytest
from PySide6.QtWidgets import QApplication, QLineEdit

from studio.config.serve import KEY_VARIABLE
from studio.errors import Cancelled, StudioError
from studio.events import Listening
from studio.gui.tools import serve
from tests.gui.support import trigger
from tests.router import QUEUES


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)


def servers():
    return [child for child in psutil.Process().children() if "studio.jobs.rank" in child.cmdline()]


def test_a_run_is_served_beside_training_until_the_window_closes(
    window, qtbot, click, dialogs, router, run_config
):
    trigger(window.run_actions.menu(router), "Serve", "The result")
    tool = window.screens.tools.serve
    tool.form.set_values({"port": 0, "device": "cpu"})
    click(tool.start_button)
    qtbot.waitUntil(lambda: tool.panel.snippet.isVisible() or not tool.task, timeout=200_000)
    assert tool.panel.models.value() == "router" and not tool.panel.key.isVisible()

    window.start(run_config({"evaluation.samples": 0, "training.max_steps": 1}))
    qtbot.waitUntil(lambda: not window.trainer.task, timeout=120_000)
    assert window.trainer.history.step == 1
    click(window.sidebar.serving)
    click(tool.panel.snippet.copy_button)
    program = {}
    exec(QApplication.clipboard().text(), program)
    assert program["answer"]("box 7 is green") == QUEUES["green"]
    qtbot.waitUntil(lambda: tool.panel.answers.value.text() == "2")
    program["client"].close()

    assert servers()
    with qtbot.waitSignal(window.closed, timeout=20_000):
        window.close()
    assert dialogs.asked == ["Stop the server and quit?"] and not servers()


def test_other_computers_get_a_hidden_key_and_a_failure_is_shown(window, qtbot, click, settle, monkeypatch):
    given = []
    failures = []

    def run_apart(job, variables, monitor):
        given.append((job.to_json(), variables[KEY_VARIABLE]))
        monitor.emit(Listening("http://here:1/v1", ("a",)))
        while not monitor.cancelled and not failures:
            time.sleep(0.01)
        raise failures.pop() if failures else Cancelled

    monkeypatch.setattr(serve, "run_apart", run_apart)
    window.serve("owner/name")
    tool = window.screens.tools.serve
    tool.form.set_values({"host": "0.0.0.0"})
    click(tool.start_button)
    click(tool.panel.details["Key"].copy_button)
    qtbot.waitUntil(tool.panel.snippet.isVisible)
    [(job, key)] = given
    assert QApplication.clipboard().text() == key and len(key) > 32
    assert tool.panel.key.echoMode() == QLineEdit.EchoMode.Password
    assert key not in job + tool.panel.snippet.code.toPlainText()
    click(tool.stop_button)
    settle()
    assert tool.start_button.isVisible() and not window.sidebar.serving.isVisible()

    click(tool.start_button)
    window.visit("wizard")
    failures.append(StudioError("Port 8000 is in use.", field="port"))
    settle()
    assert window.notices.banner.text() == tool.form.rows["port"].error.text() == "Port 8000 is in use."


def test_any_model_can_be_removed_but_the_last(window, click):
    window.serve("owner/first")
    sources = window.screens.tools.serve.sources
    sources.set_value(["owner/first", "owner/second"])
    click(sources.remove_buttons[sources.pickers[0]])
    assert sources.value() == ["owner/second"]
    assert not sources.remove_buttons[sources.pickers[0]].isVisible()
