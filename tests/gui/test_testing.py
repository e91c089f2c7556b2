"""The Test screen and the verdict that leads to it. Most verdicts here are written without a model."""

import csv
import json
import time
from dataclasses import replace

import pytest
from openpyxl import load_workbook
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QLabel
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from studio import jobs
from studio.config import EvaluateConfig
from studio.data.dataset import Dataset
from studio.events import Monitor
from studio.gui import theme
from studio.gui.widgets import Button
from studio.results.evaluation import Answer, Scores, Verdict
from studio.results.scores import Baseline, MarkedRow, NextStep
from studio.results.task import Task
from studio.runs.folder import RunFolder
from studio.scoring.usability import led_by_task
from tests.gui.support import trigger
from tests.scoring.rows import marked, report_of

LABELS = ("card", "<b>cash</b>", "=loan")
CARD, CASH, LOAN = LABELS
EXPECTED = [CARD] * 20 + [CASH] * 12 + [LOAN] * 8
ANSWERS = [CASH] * 3 + [CARD] * 17 + [LOAN] + [CASH] * 11 + [LOAN] * 8
# The three mistakes on cards are the least sure rows, and the one on cash is the surest of all.
SURE = [0.3, 0.4, 0.5] + [0.8] * 17 + [0.99] + [0.9] * 19
COLUMNS = {"prompt": "text", "response": "queue"}
LOSSES = Scores(1.0, 2.7, None, None, None, 3.0, 40, 100, 40)


def sheet(path, rows, header=("text", "queue")):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def verdict_on(task, rows, **others):
    report = report_of(task, rows, **others or {"data": {"path": "rows.csv"}})
    return led_by_task(Verdict(LOSSES, (), report=report), 0.95)


def answers_in(config):
    examples = Dataset.open(config.data, Monitor()).examples()
    return [tuple(turn["content"] for turn in example.messages) for example in examples]


@pytest.fixture
def router(stored, tmp_path):
    """A finished run whose verdict has the rows above. It has no weights, so nothing can answer anew."""
    data = sheet(tmp_path / "tickets.csv", [(f"Q{n}", label) for n, label in enumerate(EXPECTED)])
    path = stored("Router", changes={"data.path": str(data), "data.columns": COLUMNS})
    RunFolder(path).final.mkdir()
    task = Task("labels", LABELS)
    base = Baseline(
        kind="model",
        name="Base",
        value=0.5,
        own_value=0.9,
        rows=40,
        p_value=0,
        standing="worse",
        instruction="Sort.",
    )
    rows = marked(task, EXPECTED, ANSWERS, SURE)
    verdict_on(task, rows, origin="split", baselines=(base,)).save(path)
    return path


@pytest.fixture
def result(window, settle, router):
    window.test(str(router))
    settle()
    return window.screens.test.result


@pytest.fixture
def showing(window, settle):
    def show(verdict):
        view = window.go(window.screens.test)
        view.show_verdict(verdict)
        settle()
        return view.result

    return show


def prompts(result):
    return [row.prompt for row in result.rows.listed]


def cells(table):
    model = table.model()
    return [[model.index(y, x).data() for x in range(model.columnCount())] for y in range(model.rowCount())]


def test_a_finished_run_opens_on_its_stored_figures_which_are_scikit_learns(result):
    assert result.isVisible() and result.summary.score.value.text() == "90%"
    assert result.summary.score.note.text().endswith("77% to 96%")
    assert [(line.name, line.value) for line in result.summary.bars.lines] == [
        ("This model", 0.9),
        ("Base", 0.5),
    ]
    matrix = result.breakdown.confusion
    assert cells(matrix.grid) == confusion_matrix(EXPECTED, ANSWERS, labels=matrix.cells.labels).tolist()
    listed = cells(result.breakdown.labels.table)
    *shares, rows = precision_recall_fscore_support(EXPECTED, ANSWERS, labels=[line[0] for line in listed])
    assert [line[1:] for line in listed] == [
        [str(rows[n]), *(f"{share[n]:.0%}" for share in shares)] for n in range(3)
    ]
    assert listed[0][0] == CASH and prompts(result)[:4] == ["Q20", "Q2", "Q1", "Q0"]
    assert all(label.textFormat() == Qt.TextFormat.PlainText for label in result.findChildren(QLabel))


def test_each_figure_leads_to_its_rows(result, qtbot, click, settle):
    grid = result.breakdown.confusion.grid
    cell = grid.visualRect(grid.model().index(0, 1)).center()
    qtbot.mouseClick(grid.viewport(), Qt.MouseButton.LeftButton, pos=cell)
    settle()
    assert sorted(prompts(result)) == ["Q0", "Q1", "Q2"]
    assert result.rows.focus_label.text() == f"3 rows: card, answered {CASH}"
    for key in (Qt.Key.Key_Down, Qt.Key.Key_Right):
        qtbot.keyClick(grid, key)
    settle()
    assert prompts(result) == ["Q20"] and result.detail.prompt.text() == "Q20"

    result.breakdown.labels.table.selectRow(2)
    settle()
    assert len(prompts(result)) == 9 and not grid.selectedIndexes()
    click(result.rows.marks[False])
    qtbot.keyClicks(result.rows.search, "CARD q1")
    settle()
    assert prompts(result) == ["Q1"]
    qtbot.keyClicks(result.rows.search, "x")
    settle()
    assert not result.detail.accept_button.isVisible() and not result.save_button.isEnabled()
    click(result.rows.unfocus_button)
    settle()
    assert len(prompts(result)) == 40


def test_the_share_left_to_the_model_follows_the_accuracy_asked_for(result, click, settle):
    coverage = result.summary.coverage
    for wanted, share in ((90, "100%"), (100, "0%"), (97, "92%")):  # 36 of the surest 37 are right.
        coverage.slider.setValue(wanted)
        assert coverage.figure.value.text() == share
    assert "80% sure" in coverage.figure.note.text()
    click(coverage.rest_button)
    settle()
    assert sorted(prompts(result)) == ["Q0", "Q1", "Q2"]


def test_the_share_left_to_the_model_says_how_sure_it_is(result):
    coverage = result.summary.coverage
    for wanted, is_doubtful in ((76, False), (77, True)):  # Wilson's interval of 36 in 40 starts at 76.9%.
        coverage.slider.setValue(wanted)
        assert coverage.expected.text() == "Expect 77% to 96% right"
        assert coverage.doubt.isVisible() == is_doubtful
    coverage.slider.setValue(100)
    assert not coverage.expected.text() and not coverage.doubt.isVisible()


@pytest.mark.parametrize(
    ("labels", "is_numbered"),
    [
        (("Electrical", "Heating", "Pests", "Plumbing", "Rent"), False),
        (tuple(f"a payment by card that is {end}" for end in ("late", "lost")), True),  # alike when cut short
        (tuple(f"Queue {n}" for n in range(12)), True),
    ],
)
def test_the_matrix_names_its_columns_where_they_fit(showing, labels, is_numbered):
    task = Task("labels", labels)
    result = showing(verdict_on(task, marked(task, labels, labels, [0.9] * len(labels))))
    result.grab()
    assert result.breakdown.confusion.grid.answered.is_numbered == is_numbered


def test_one_click_corrects_a_label_for_the_next_run(window, result, router, click, settle, tmp_path):
    before = (tmp_path / "tickets.csv").read_bytes()
    assert not result.next_button.isVisible() and not result.detail.add_button.isVisible()
    click(result.detail.accept_button)
    for place in (1, 2):
        result.rows.table.selectRow(place)
        trigger(result.detail.label_menu(), LOAN)
    settle()
    click(result.detail.undo_button)
    settle()
    window.test(str(router))
    settle()
    assert list(result.rows.model.notes.values()) == ["Corrected"] * 2
    assert result.status.text().startswith("2 corrected") and result.summary.score.value.text() == "90%"

    click(result.next_button)
    settle()
    wizard = window.screens.wizard
    config = wizard.draft.config()
    assert (window.current, wizard.current, config.output_dir) == ("wizard", "data", None)
    changed = {prompt: label for n, (prompt, label) in enumerate(answers_in(config)) if label != EXPECTED[n]}
    assert changed == {"Q2": LOAN, "Q20": LOAN} and (tmp_path / "tickets.csv").read_bytes() == before


def test_a_score_that_counts_an_undone_correction_is_marked_as_out_of_date(result, showing, click, settle):
    stored = result.verdict
    row = result.detail.row
    click(result.detail.accept_button)
    settle()
    rows = [
        replace(one, expected=one.answer, right=True) if one == row else one for one in stored.report.rows
    ]
    showing(replace(stored, report=replace(stored.report, rows=tuple(rows), corrected=(row.key,))))
    assert "The score counts that" in result.status.text() and not result.outdated.isVisible()
    result.marker.undo(row)
    settle()
    assert result.outdated.isVisible() and "1 correction that you have taken back" in result.outdated.text()
    showing(stored)
    assert not result.outdated.isVisible()


def test_the_listed_rows_are_saved_as_text(result, click, settle, dialogs, tmp_path):
    click(result.rows.marks[False])
    settle()
    click(result.detail.accept_button)
    settle()
    for name in ("wrong", "wrong.xlsx", "wrong.jsonl"):
        dialogs.path = tmp_path / name
        click(result.save_button)
        settle()
    assert len(list(csv.DictReader((tmp_path / "wrong.csv").read_text("utf-8-sig").splitlines()))) == 4
    first = json.loads((tmp_path / "wrong.jsonl").read_text("utf-8").splitlines()[0])
    assert (first["prompt"], first["expected"], first["answer"]) == ("Q20", CASH, LOAN)
    assert first["corrected_to"] == LOAN
    cell = load_workbook(tmp_path / "wrong.xlsx").active[2][list(first).index("answer")]
    assert (cell.value, cell.data_type) == (LOAN, "s") and "Saved 4 rows" in result.status.text()


def test_json_is_shown_by_field_and_free_text_by_overlap(showing, settle):
    expected = ['{"city": "Oslo", "days": 2}'] * 3
    answers = [expected[0], '{"city": "Oslo", "days": 3}', "Oslo"]
    task = Task("json", schema={"type": "object"})
    result = showing(verdict_on(task, marked(task, expected, answers)))
    assert (result.summary.score.value.text(), result.summary.validity.figure.value.text()) == ("33%", "67%")
    fields = result.breakdown.fields
    assert fields.isVisible() and cells(fields.table) == [
        ["days", "2 of 3", "33%"],
        ["city", "1 of 3", "67%"],
    ]
    fields.table.selectRow(0)
    settle()
    assert prompts(result) == ["Q1", "Q2"] and result.detail.answer.text() == answers[1]

    words = "one two three four five six seven eight"
    result = showing(verdict_on(Task(), marked(Task(), [words] * 2, [words, "one two a b c d e f"])))
    assert result.summary.score.value.text() == "62%" and prompts(result) == ["Q1", "Q0"]
    assert result.breakdown.findings.isVisible() and not result.rows.marks[False].isVisible()


def test_only_a_whole_answer_can_become_the_expected_one(showing):
    row = MarkedRow(key="0", prompt="Q", expected="a", answer="b", right=False)
    for task, changes, offered in (
        (Task(), {}, (True, True)),
        (Task(), {"answer": Answer("b", 1, "length").shown}, (False, True)),
        (Task("json"), {"valid": False}, (False, True)),
        (Task("tools"), {}, (True, True)),
    ):
        detail = showing(verdict_on(task, [replace(row, **changes)])).detail
        assert (detail.accept_button.isVisible(), detail.other_button.isVisible()) == offered


def test_the_list_leaves_out_a_template_that_every_prompt_starts_with(showing):
    task = Task("labels", LABELS)
    template = "Say which queue should get this ticket:\n"
    rows = [replace(row, prompt=template + row.prompt) for row in marked(task, EXPECTED, ANSWERS)]
    result = showing(verdict_on(task, rows))
    assert result.rows.model.prompt(result.rows.table.currentIndex()) == "… Q0"
    assert result.detail.prompt.text() == f"{template}Q0"


def test_every_control_is_reached_by_tab(window, result):
    reached = set()
    for _ in range(60):
        window.focusNextPrevChild(True)
        reached.add(window.focusWidget())
    views = (
        result.breakdown.confusion.grid,
        result.rows.table,
        result.rows.search,
        result.summary.coverage.slider,
    )
    buttons = [button for button in window.screens.test.findChildren(Button) if button.isVisible()]
    assert len(buttons) > 10 and {*views, *buttons} <= reached


def test_many_rows_and_labels_keep_the_window_quick_with_the_worst_mix_up_in_view(showing, settle):
    labels = tuple(f"label {n:02}" for n in range(77))

    def row(n):
        expected = labels[n % 77]
        answer = labels[40] if expected == labels[70] and n % 2 else expected
        return MarkedRow(
            key=str(n), prompt=f"Q{n}.", expected=expected, answer=answer, right=answer == expected
        )

    verdict = verdict_on(Task("labels", labels), [row(n) for n in range(100_000)])
    showing(verdict_on(Task("labels", labels), [row(0)]))
    began = time.thread_time()
    result = showing(verdict)
    result.rows.table.scrollToBottom()
    result.grab()
    result.rows.search.setText("q99999.")
    settle()
    assert time.thread_time() - began < 1 and prompts(result) == ["Q99999."]
    assert result.breakdown.confusion.cells.labels[:2] == [labels[70], labels[40]]


def test_the_verdict_is_green_only_when_usable_and_leads_on(window, router, click, settle):
    def is_green():
        image = page.verdict.headline.icon.grab().toImage()
        pixels = {image.pixelColor(x, y).name() for x in range(image.width()) for y in range(image.height())}
        return theme.colour("success").name() in pixels

    def opened(verdict):
        verdict.save(router)
        window.open_run(router)
        settle()
        page.tabs.setCurrentWidget(page.verdict)

    page = window.screens.run
    verdict = Verdict.load(router)
    opened(replace(verdict, outcome="improved"))
    assert page.verdict.headline.text().startswith("90% right") and not is_green()
    opened(replace(verdict, usable=True))
    assert is_green() and "4 mistakes" in page.verdict.rows_button.text()
    click(page.verdict.rows_button)
    settle()
    result = window.screens.test.result
    assert window.current == "test" and len(prompts(result)) == 4
    click(result.predict_button)
    settle()
    assert window.current == "tools" and window.screens.tools.predict.source.value() == str(router)


@pytest.mark.parametrize(
    "advice, step, key, value",
    [
        (NextStep("train_longer", "Longer", "Why", {"training.epochs": 8}), "review", "training.epochs", 8),
        (NextStep("replay", "Replay", "Why", {"training.replay": 2}), "review", "training.replay", 2),
        (NextStep("larger_model", "Larger", "Why"), "model", "model", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        (NextStep("more_rows", "More", "It is weakest on card."), "data", "output_dir", None),
        (NextStep("more_held_out", "More", "Why"), "data", "output_dir", None),
    ],
)
def test_each_next_step_prepares_its_run(window, router, click, settle, advice, step, key, value):
    replace(Verdict.load(router), next_steps=(advice,)).save(router)
    window.open_run(router)
    settle()
    page = window.screens.run
    page.tabs.setCurrentWidget(page.verdict)
    click(page.verdict.steps[advice.kind])
    settle()
    wizard = window.screens.wizard
    assert (window.current, wizard.current, wizard.draft[key]) == ("wizard", step, value)
    assert wizard.draft["data.path"].endswith("tickets.csv")


def test_a_file_is_tested_as_the_command_does_and_its_rows_join_the_next_run(
    window, click, settle, dialogs, run_config, tiny_model, tmp_path
):
    data = sheet(tmp_path / "train.csv", [(f"Box {n}", ("red", "blue")[n % 2]) for n in range(40)])
    settings = {
        "data.path": str(data),
        "data.columns": COLUMNS,
        "evaluation.samples": 0,
        "evaluation.verdict": True,
    }
    run = jobs.train(run_config(settings)).run_dir
    rows = [(f"Crate {n}", "x", ("red", "blue")[n % 2]) for n in range(6)]
    other = sheet(tmp_path / "other.csv", rows, header=("p", "q", "r"))
    view = window.screens.test
    window.test(str(run))
    settle()
    view.rows.choose(other)
    settle()
    assert view.setup.isVisible() and view.setup.form.values()["against"] == str(tiny_model)
    for part, column in (("prompt", "p"), ("response", "r")):
        view.setup.mapping.editors[part].setEditText(column)
    view.setup.mapping.editors["response"].line.editingFinished.emit()
    settle()
    assert cells(view.setup.table)[1] == ["Crate 1", "blue"]
    click(view.start_button)
    settle()
    result = view.result
    asked = {"source": str(run), "data": {"path": str(other), "columns": {"prompt": "p", "response": "r"}}}
    assert result.report.rows == jobs.evaluate(EvaluateConfig.parse(asked)).report.rows

    dialogs.text = "Say red or blue."
    click(result.summary.bars.prompt_button)
    settle()
    assert "red" in dialogs.passages[0] and dialogs.text in [
        one.instruction for one in result.report.baselines
    ]
    added = result.detail.row
    click(result.detail.add_button)
    settle()
    click(result.next_button)
    settle()
    assert answers_in(window.screens.wizard.draft.config())[40:] == [(added.prompt, added.expected)]

    window.open_run(run)
    settle()
    page = window.screens.run
    page.tabs.setCurrentWidget(page.verdict)
    for button in (page.verdict.bars.prompt_button, page.verdict.again_button):
        click(button)
        settle()
        assert dialogs.text in [one.instruction for one in Verdict.load(run).report.baselines]

    window.test(str(tiny_model))
    settle()
    assert not view.start_button.isEnabled()
    view.rows.choose(run)
    click(view.start_button)
    settle()
    assert (
        result.report.instruction
        and result.report.score.fingerprint == Verdict.load(run).report.score.fingerprint
    )
    view.rows.choose(tmp_path / "missing.csv")
    settle()
    assert "missing.csv" in view.setup.banner.text() and not result.isVisible()
