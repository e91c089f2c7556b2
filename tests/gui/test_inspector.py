import json

import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QTextCursor

from studio.config import DataConfig
from studio.gui.inspector import view
from studio.gui.inspector.example import CUT_MARK
from studio.gui.inspector.view import DataInspector
from tests import tiny


@pytest.fixture
def inspector(qtbot, worker):
    inspector = DataInspector(worker)
    qtbot.addWidget(inspector)
    inspector.reports, inspector.configs = [], []
    inspector.inspected.connect(inspector.reports.append)
    inspector.changed.connect(inspector.configs.append)
    inspector.resize(1040, 520)
    inspector.show()
    return inspector


@pytest.fixture
def show(inspector, settle, tmp_path):
    def show(rows, model=None, objective="sft", **settings):
        path = tiny.write_jsonl(tmp_path / "data.jsonl", rows)
        inspector.show_data(DataConfig(path=str(path), **settings), model and str(model), objective)
        settle()

    return show


def cells(inspector, column):
    return [inspector.rows.index(row, column).data() for row in range(inspector.rows.rowCount())]


def highlighted(pane):
    cursor, text = QTextCursor(pane.text.document()), ""
    for letter in pane.text.toPlainText():
        cursor.movePosition(QTextCursor.MoveOperation.NextCharacter)
        text += letter if cursor.charFormat().background().style() != Qt.BrushStyle.NoBrush else ""
    return text.strip("\n")  # A line break reports the format of the letter after it.


def test_the_first_rows_come_before_the_whole(inspector, show, monkeypatch):
    monkeypatch.setattr(view, "PREVIEW_ROWS", 10)
    show(tiny.questions(30))
    assert [(report.rows, report.complete) for report in inspector.reports] == [(10, False), (30, True)]
    assert cells(inspector, 2)[-1] == tiny.questions(30)[-1]["completion"]


def test_search_and_the_problem_filter(inspector, show, qtbot, settle):
    show([*tiny.questions(16), {"prompt": "<b>Pink</b>?", "completion": ""}])
    qtbot.keyClicks(inspector.search, "PINK")
    qtbot.waitUntil(lambda: cells(inspector, 0) == ["7", "15", "17"])
    inspector.only_problems.click()
    settle()
    assert cells(inspector, 0) == ["17"]
    assert inspector.example.remark.text() == "The answer is empty."
    assert "<b>Pink</b>" in inspector.example.panes[0].text.toPlainText()
    inspector.search.setText("assistant")  # in every stored record, and in no row's text
    inspector.only_problems.click()
    qtbot.waitUntil(lambda: inspector.example.title.text() == "No rows match")


def test_chosen_beside_rejected_with_the_cut_marked(inspector, show, settle, tiny_model):
    limit = (
        len(
            tiny.tokenizer().apply_chat_template(
                [{"role": "user", "content": "Q"}], add_generation_prompt=True
            )["input_ids"]
        )
        + 3
    )
    show([{"prompt": "Q", "chosen": "A", "rejected": "zzzzzz"}], tiny_model, "dpo", max_length=limit)
    chosen, rejected = inspector.example.panes
    assert chosen.text.toPlainText() == "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>"
    assert (highlighted(chosen), highlighted(rejected)) == ("A<|im_end|>", f"zzz{CUT_MARK}")
    assert inspector.lengths.histogram.lengths.longest == limit + 4
    inspector.lengths.suggest.click()
    settle()
    assert inspector.configs[-1].max_length == 64
    assert highlighted(rejected) == "zzzzzz<|im_end|>"


def test_a_remedy_takes_one_click_and_can_be_undone(inspector, show, settle, dialogs, tmp_path):
    show(tiny.questions(3) * 2)
    inspector.findings.buttons[0].click()
    settle()
    assert (inspector.configs[-1].leave_out, inspector.reports[-1].usable) == (["duplicates"], 3)
    dialogs.path = tmp_path / "clean.jsonl"
    inspector.save()
    settle()
    saved = [json.loads(line)["messages"][0]["content"] for line in dialogs.path.read_text().splitlines()]
    assert saved == [row["prompt"] for row in tiny.questions(3)]
    inspector.findings.buttons[0].click()
    settle()
    assert inspector.reports[-1].usable == 6


def test_unknown_columns_are_shown_and_then_chosen(inspector, show, qtbot, settle):
    show([{"Ticket": "No power", "Team": "Hardware"}])
    assert not inspector.reports[-1].trainable
    assert (inspector.rows.headers, cells(inspector, 1)) == (["Ticket", "Team"], ["Hardware"])
    for part, text in (("prompt", "Sort: {Ticket}"), ("response", "Team")):
        qtbot.keyClicks(inspector.mapping.editors[part], text)
        qtbot.keyClick(inspector.mapping.editors[part], Qt.Key.Key_Return)
    settle()
    assert [config.columns for config in inspector.configs] == [
        {"prompt": "Sort: {Ticket}", "response": "Team"}
    ]
    assert cells(inspector, 1) == ["Sort: No power"]
    assert inspector.reports[-1].trainable and not inspector.banner.isVisible()


def test_the_menu_says_that_a_table_has_no_header(inspector, settle, tmp_path):
    (tmp_path / "bare.csv").write_text("No power,Hardware\nSlow,Network\n")
    inspector.show_data(DataConfig(path=str(tmp_path / "bare.csv")), None, "sft")
    settle()
    inspector.menu.aboutToShow.emit()
    next(action for action in inspector.menu.actions() if "header" in action.text()).trigger()
    settle()
    assert (inspector.rows.headers, cells(inspector, 0)) == (["1", "2"], ["No power", "Slow"])


def test_rows_are_shown_even_when_the_model_cannot_be_loaded(inspector, show, tmp_path):
    show(tiny.questions(), tmp_path / "no-model")
    assert inspector.banner.text().startswith("Tokens cannot be shown.")
    assert inspector.reports[-1].usable == 24


def test_a_long_remedy_does_not_widen_the_findings(inspector, show, qtbot):
    show([row | {"Complex______________CoT": "Hm."} for row in tiny.questions(4)])
    [button] = [button for button in inspector.findings.buttons if "as reasoning" in button.text()]
    qtbot.waitUntil(button.isVisible)
    inspector.grab()  # lays it out, and paints it
    content = inspector.findings.parentWidget()
    assert button.sizeHint().width() > content.parentWidget().width() == content.width()
