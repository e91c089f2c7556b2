import pytest
from PySide6.QtWidgets import QFileDialog

from studio.gui import theme
from studio.gui.widgets import dialogs as dialog_module
from studio.gui.worker import Worker


@pytest.fixture(autouse=True)
def themed(qapp):
    theme.apply("light")


@pytest.fixture
def worker(qapp):
    worker = Worker()
    yield worker
    worker.shutdown()


@pytest.fixture
def settle(qtbot, worker):
    """Waits until every job, and those that their callbacks start, has reported back."""
    return lambda: qtbot.waitUntil(lambda: not worker.pending, timeout=300_000)


class Dialogs:
    """Set `agree`, `text` or `path` before the click; `asked` and `opened` record what came up."""

    def __init__(self):
        self.agree, self.text, self.path = True, "", ""
        self.asked, self.opened = [], []


@pytest.fixture(autouse=True)
def dialogs(monkeypatch):
    """Answers questions and file choosers, which would otherwise wait for ever."""
    answers = Dialogs()

    def question(dialog):
        answers.asked.append(dialog.title)
        dialog.field.setText(answers.text)
        return answers.agree

    monkeypatch.setattr(dialog_module.Question, "exec", question)
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(answers.path), ""))
    monkeypatch.setattr(QFileDialog, "getOpenFileNames", lambda *_: ([str(answers.path)], ""))
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(answers.path), ""))
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(answers.path))
    monkeypatch.setattr(dialog_module.QDesktopServices, "openUrl", answers.opened.append)
    return answers
