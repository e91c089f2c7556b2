"""The findings in the inspector: a click on a remedy clears one, and another click shows its rows."""

import json

import pytest
from PySide6.QtCore import Qt

from studio.config import DataConfig
from studio.gui.inspector.fields import LabelField, TextField
from studio.gui.inspector.view import DataInspector
from tests import tiny
from tests.data.remedies import chat

TICKETS = [chat(f"Ticket {n}", ["Billing", "Network"][n % 3 // 2]) for n in range(60)]
SHEET = [{"prompt": f"Ticket {n}", "completion": ["Billing", "Network"][n % 2]} for n in range(60)]
ORDERS = [chat(f"Order {n}", json.dumps({"count": n})) for n in range(60)]


@pytest.fixture
def show(qtbot, worker, settle, tmp_path):
    def show(rows):
        inspector = DataInspector(worker)
        qtbot.addWidget(inspector)
        inspector.resize(1040, 520)
        inspector.show()
        inspector.show_data(
            DataConfig(path=str(tiny.write_jsonl(tmp_path / "data.jsonl", rows))), None, "sft"
        )
        settle()
        return inspector

    return show


def warnings(inspector):
    return [one.code for one in inspector.browser.inspection.report.findings if one.level != "info"]


def choose_first(qtbot, box):
    first = box.popup.visualRect(box.popup.model().index(0, 0))
    qtbot.mouseClick(box.popup.viewport(), Qt.MouseButton.LeftButton, pos=first.center())


def lines(inspector):
    return [int(inspector.rows.index(row, 0).data()) for row in range(inspector.rows.rowCount())]


@pytest.mark.parametrize(
    ("rows", "code", "label", "usable"),
    [
        ([*TICKETS, chat("Q", "billing")], "label_variants", "Merge spellings", 61),
        ([*TICKETS, chat("Q", "Biling")], "label_typos", "'Biling' is 'Billing'", 61),
        ([*TICKETS, chat("Q", "Legal")], "rare_labels", "Leave them out", 60),
        ([*TICKETS, chat("Ticket 0", "Network")], "conflicts", "Leave them out", 59),
        ([*TICKETS, chat("<image>", "Network")], "media", "Leave them out", 60),
        ([*ORDERS, chat("Q", "{count: 1}")], "broken_json", "Leave them out", 60),
        (
            [row | {"score": 5 if n else 1} for n, row in enumerate(ORDERS)],
            "quality_column",
            "Keep rows where score >= 4",
            59,
        ),
        (
            [chat(f"Q{n}", f"Shelf s{n}") | {"blurb": f"It lies on shelf s{n}."} for n in range(60)],
            "needed_columns",
            "Add it to the prompt",
            60,
        ),
        (
            [{"prompt": f"Q{n}", "output": {"n": n}} for n in range(60)],
            "json_text",
            "JSON is what I want",
            60,
        ),
    ],
)
def test_one_click_clears_a_warning(rows, code, label, usable, show, click, settle):
    inspector = show(rows)
    assert warnings(inspector) == [code]
    click(next(button for button in inspector.findings.buttons if button.text() == label))
    settle()
    assert (warnings(inspector), inspector.browser.inspection.report.usable) == ([], usable)


def test_the_table_shows_a_findings_rows_or_a_labels(show, click, settle, qtbot):
    inspector = show([*TICKETS, chat("Ticket 0", "Network")])
    click(inspector.findings.toggles["conflicts"])
    settle()
    assert lines(inspector) == [1, 61]
    labels = inspector.findings.labels.list
    assert [labels.item(n).text() for n in range(labels.count())] == ["Billing", "Network"]
    qtbot.mouseClick(
        labels.viewport(), Qt.MouseButton.LeftButton, pos=labels.visualItemRect(labels.item(1)).center()
    )
    settle()
    assert lines(inspector) == [*range(3, 61, 3), 61]
    assert not inspector.findings.toggles["conflicts"].isChecked()


def test_the_table_shows_the_edited_rows(show, click, settle):
    inspector = show([{"prompt": f"Q{n}", "completion": "A"} for n in range(5)])
    inspector.mender.change(inspector.browser.inspection.dataset, 2, {"completion": "B"})
    settle()
    click(inspector.findings.toggles["edits"])
    settle()
    assert lines(inspector) == [3]


def test_a_button_leads_through_findings_that_do_not_fit(show, click, qtbot):
    inspector = show([*TICKETS, TICKETS[1], chat("Q", "billing"), chat("R", "Biling"), chat("S", "Legal")])
    side = inspector._side
    qtbot.waitUntil(lambda: side.bar.maximum() > 0)
    for _ in range(5):
        if side.more.text().strip() == "More below":
            click(side.more)
    assert side.bar.value() == side.bar.maximum()
    click(side.more)
    assert side.bar.value() == 0
    inspector.resize(1040, 2000)
    qtbot.waitUntil(side.more.isHidden)


@pytest.mark.parametrize("rows", [TICKETS, SHEET], ids=["chats", "sheet"])
def test_a_new_example_is_offered_the_labels(rows, show, qtbot, settle):
    inspector = show(rows)
    inspector.editing.add.trigger()
    editor = inspector.editing.editor
    editor.findChild(TextField).box.setPlainText("No signal")
    [field] = editor.findChildren(LabelField)
    editor.activateWindow()
    field.start()
    qtbot.waitUntil(field.box.hasFocus)
    field.box.list_all.trigger()
    assert field.box.offers.completionCount() == 2
    qtbot.keyClicks(field.box, "WORK")
    assert field.note.text() == "No row has this label yet."
    choose_first(qtbot, field.box)
    assert (field.text(), field.note.text()) == ("Network", "")
    editor.yes.click()
    settle()
    assert inspector.browser.inspection.summary(60) == ("No signal", "Network")


def test_a_labels_cell_is_offered_the_labels_and_takes_a_new_one(show, qtbot, settle):
    inspector = show(SHEET)
    inspector.editing.edit_answer.trigger()
    box = inspector.focusWidget()
    qtbot.keyClicks(box, "net")
    choose_first(qtbot, box)
    settle()
    assert inspector.rows.index(0, 2).data() == "Network" and not inspector.browser.table.is_typed_in

    inspector.editing.edit_answer.trigger()
    box = inspector.focusWidget()
    qtbot.keyClicks(box, "Legal")
    assert box.warning.isVisible()
    qtbot.keyClick(box, Qt.Key.Key_Return)
    qtbot.waitUntil(lambda: inspector.rows.index(0, 2).data() == "Legal")
