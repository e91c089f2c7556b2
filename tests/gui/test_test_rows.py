"""How the Test screen shows a wrong object or call."""

from studio.gui.test.detail import RowDetail
from studio.results.evaluation import Answer, Call
from studio.results.task import Task
from tests.scoring.rows import marked, report_of


def marks(box):
    return [mark.cursor.selectedText() for mark in box.extraSelections()]


def shown(qtbot, task, expected, answers):
    detail = RowDetail()
    qtbot.addWidget(detail)
    report = report_of(task, marked(task, expected, answers))
    detail.show_row(report, 0)
    return detail, report


def test_only_the_values_that_differ_are_marked(qtbot):
    expected = '{"note": "🙂 a, b", "days": 2, "city": "Oslo"}'
    answers = ['{"note":"🙂 a, b","days":3,"city":"Oslo"}', expected]
    detail, report = shown(qtbot, Task("json"), [expected] * 2, answers)
    assert (marks(detail.answer), marks(detail.expected)) == (["3"], ["2"])
    detail.show_row(report, 1)
    assert not marks(detail.answer) and not marks(detail.expected)


def test_the_wrong_tool_is_one_fault_and_a_refused_rewrite_is_not_lost(qtbot, dialogs):
    expected = '<tool_call>{"name": "book", "arguments": {"city": "Oslo"}}</tool_call>'
    answer = Answer("", 1, "stop", calls=(Call("weather", {"city": "Oslo"}),))
    detail, _ = shown(qtbot, Task("tools"), [expected], [answer])
    assert (detail.remarks.text(), marks(detail.answer)) == ("Wrong choice of tool", ["weather"])
    dialogs.text = "book(city=Rome)"
    for _ in range(2):
        detail.other_button.click()
    assert dialogs.passages == ['book(city="Oslo")', "book(city=Rome)"]
