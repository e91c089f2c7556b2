"""A tested row leads back to its data, and nothing but a new file of edits is written."""

import csv
import json
from dataclasses import replace

import pytest

from studio import paths
from studio.config import DataConfig, RunConfig
from studio.data.dataset import Dataset
from studio.data.edits import Edit, write_edits
from studio.errors import StudioError
from studio.events import Monitor
from studio.jobs import corrections, drafts
from studio.results.evaluation import Call
from studio.results.scores import Correction
from studio.results.task import Task
from studio.runs.folder import RunFolder
from studio.scoring.cases import cases_in
from tests import tiny
from tests.scoring.rows import marked, report_of

TASK = Task("labels", ("a", "b"))
MONITOR = Monitor()
ROWS = [("Café?", "a"), ("Two", "b"), ("Two", "b"), ("b", "b")]


def sheet(path, rows, header=("prompt", "completion")):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)


def chats(path, rows):
    turns = ([{"from": "human", "value": q}, {"from": "gpt", "value": a}] for q, a in rows)
    return str(tiny.write_jsonl(path.with_suffix(".jsonl"), [{"conversations": one} for one in turns]))


def read(data):
    return [(case.prompt, case.text) for case in cases_in(Dataset.open(data, MONITOR).examples())]


def run_on(tmp_path, **data):
    folder = RunFolder(tmp_path / "run")
    folder.path.mkdir()
    folder.create(RunConfig.parse({"model": "m", "data": data, "output_dir": str(folder.path)}))
    return folder


def report(run, data=None, origin="file"):
    tested = Dataset.open(data or run.config().data, MONITOR, validation=origin == "validation file")
    cases = cases_in(tested.examples())
    rows = marked(TASK, cases, "a" * len(cases))
    return report_of(TASK, rows, run=run and str(run.path), origin=origin, data=data and data.model_dump())


def next_rows(run):
    return read(corrections.next_run(run.path).data)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("write", [sheet, chats])
def test_a_correction_reaches_the_next_run_alone(write, tmp_path):
    write_edits(
        tmp_path / "old.json",
        {(old := Edit("added", cells={"prompt": "Old", "completion": "a"})).target: old},
    )
    run = run_on(tmp_path, path=write(tmp_path / "d.csv", ROWS), edits=str(tmp_path / "old.json"))
    before = snapshot(tmp_path)
    original = read(run.config().data)
    tested = report(run, origin="split")
    for row in (tested.rows[1], tested.rows[3]):
        file = corrections.correct_row(tested, row, "=c", MONITOR)
    assert next_rows(run) == [("Café?", "a"), ("Two", "=c"), ("Two", "=c"), ("b", "=c"), ("Old", "a")]
    assert (snapshot(tmp_path), read(run.config().data)) == (before, original)
    assert list(paths.edits_dir().glob("*")) == [file]
    assert corrections.made(tested, MONITOR) == {tested.rows[n].key: Correction("=c") for n in (1, 3)}
    for row in tested.rows:
        corrections.undo_row(tested, row, MONITOR)
    assert (corrections.made(tested, MONITOR), next_rows(run), file.exists()) == ({}, original, False)


@pytest.mark.parametrize("trained", [sheet, chats])
@pytest.mark.parametrize("other", [sheet, chats])
def test_a_row_of_another_file_is_added_once_and_follows_its_correction(trained, other, tmp_path):
    run = run_on(tmp_path, path=trained(tmp_path / "d.csv", ROWS))
    data = DataConfig(path=other(tmp_path / "test.csv", [("New", "b"), ("Newer", "b")]))
    tested = report(run, data)
    for _ in range(2):
        corrections.add_row(tested, tested.rows[0], MONITOR)
    corrections.correct_row(tested, tested.rows[1], "c", MONITOR)
    corrections.add_row(tested, tested.rows[1], MONITOR)
    assert next_rows(run)[4:] == [("New", "b"), ("Newer", "c")]
    corrections.correct_row(tested, tested.rows[0], "a", MONITOR)
    assert (next_rows(run)[4], read(drafts.corrected(data))[0]) == (("New", "a"), ("New", "a"))
    assert corrections.made(tested, MONITOR)[tested.rows[0].key] == Correction("a", added=True)
    corrections.undo_row(tested, tested.rows[0], MONITOR)
    assert (next_rows(run)[4:], read(drafts.corrected(data))[0]) == ([("Newer", "c")], ("New", "b"))


def test_corrections_of_corrected_data_add_up(tmp_path):
    data = DataConfig(path=sheet(tmp_path / "d.csv", ROWS))
    for place in (0, 3):
        tested = report(None, drafts.corrected(data))
        corrections.correct_row(tested, tested.rows[place], "c", MONITOR)
    assert [label for _, label in read(drafts.corrected(data))] == ["c", "b", "b", "c"]


def test_a_template_is_filled_from_the_rows_own_cells(tmp_path):
    columns = {"prompt": "Route: {text}", "response": "queue"}
    run = run_on(tmp_path, path=sheet(tmp_path / "d.csv", ROWS, ("text", "queue")), columns=columns)
    other = sheet(tmp_path / "t.csv", [(7, "New", "b")], ("id", "text", "queue"))
    tested = report(run, DataConfig(path=other, columns=columns))
    corrections.add_row(tested, tested.rows[0], MONITOR)
    assert next_rows(run)[-1] == ("Route: New", "b")
    unfit = report(run, DataConfig(path=chats(tmp_path / "u", [("Other", "b")])))
    with pytest.raises(StudioError, match="does not fit the columns"):
        corrections.add_row(unfit, unfit.rows[0], MONITOR)


def test_a_row_of_the_validation_file_can_be_added_but_not_corrected(tmp_path):
    held = sheet(tmp_path / "held.csv", [("New", "b")])
    run = run_on(tmp_path, path=sheet(tmp_path / "d.csv", ROWS), validation_path=held)
    tested = report(run, origin="validation file")
    corrections.add_row(tested, tested.rows[0], MONITOR)
    assert next_rows(run) == [*ROWS, ("New", "b")]
    with pytest.raises(StudioError, match="validation file has no edits"):
        corrections.correct_row(tested, tested.rows[0], "a", MONITOR)


def test_what_cannot_be_done_is_refused_and_writes_nothing(tmp_path):
    run = run_on(tmp_path, path=sheet(tmp_path / "d.csv", ROWS))
    tested = report(run, origin="split")
    row = tested.rows[0]
    for one in (tested, replace(tested, origin="file")):
        with pytest.raises(StudioError, match="in the run's data already"):
            corrections.add_row(one, row, MONITOR)
    with pytest.raises(StudioError, match="not a JSON object"):
        corrections.correct_row(replace(tested, task=Task("json")), row, '{"a": 1', MONITOR)
    with pytest.raises(StudioError, match="is empty"):
        corrections.correct_row(tested, row, " ", MONITOR)
    sheet(tmp_path / "d.csv", ROWS[1:])
    with pytest.raises(StudioError, match=r"changed or removed in 'd\.csv'"):
        corrections.correct_row(tested, row, "b", MONITOR)
    assert not list(paths.edits_dir().glob("*"))


def test_corrections_of_data_that_is_gone_are_told_and_stop_no_test(tmp_path):
    run = run_on(tmp_path, path=sheet(tmp_path / "d.csv", ROWS))
    tested = report(run, origin="split")
    corrections.correct_row(tested, tested.rows[0], "c", MONITOR)
    assert list(corrections.corrected_examples(run.config().data, MONITOR)) == [tested.rows[0].key]
    (tmp_path / "d.csv").unlink()
    events = []
    assert not corrections.corrected_examples(run.config().data, Monitor(events.append))
    assert "not counted" in events[-1].text


def test_a_correction_that_goes_back_to_the_file_stays_back(tmp_path):
    data = DataConfig(path=sheet(tmp_path / "d.csv", ROWS))
    for place, label in ((0, "c"), (0, "a"), (3, "c")):
        tested = report(None, drafts.corrected(data))
        corrections.correct_row(tested, tested.rows[place], label, MONITOR)
        assert read(drafts.corrected(data))[place][1] == label
    assert [label for _, label in read(drafts.corrected(data))] == ["a", "b", "b", "c"]


def test_correcting_from_an_older_test_keeps_the_corrections_of_a_newer_one(tmp_path):
    data = DataConfig(path=sheet(tmp_path / "d.csv", ROWS))
    older = report(None, data)
    corrections.correct_row(older, older.rows[0], "c", MONITOR)
    newer = report(None, drafts.corrected(data))
    corrections.correct_row(newer, newer.rows[3], "d", MONITOR)
    corrections.correct_row(older, older.rows[1], "e", MONITOR)
    assert [label for _, label in read(drafts.corrected(data))] == ["c", "e", "e", "d"]


CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "weather", "description": "Looks it up.", "parameters": CITY}
OLD = {"name": "weather", "arguments": {"city": "Rome"}}
ASKED = {"role": "user", "content": "Oslo?"}
AFTER = [{"role": "tool", "content": "Hot"}, {"role": "assistant", "content": "It is hot."}]
OPENAI = {"id": "1", "type": "function", "function": OLD | {"arguments": json.dumps(OLD["arguments"])}}
CALLING = {
    "openai": {"messages": [ASKED, {"role": "assistant", "tool_calls": [OPENAI]}, *AFTER], "tools": [TOOL]},
    "sharegpt": {
        "conversations": [
            {"from": "human", "value": "Oslo?"},
            {"from": "function_call", "value": json.dumps(OLD)},
            {"from": "observation", "value": "Hot"},
            {"from": "gpt", "value": "It is hot."},
        ],
        "tools": json.dumps([TOOL]),
    },
    "hermes": {
        "messages": [
            {"role": "system", "content": f"You may call these.\n<tools>\n{json.dumps([TOOL])}\n</tools>"},
            ASKED,
            {"role": "assistant", "content": f"<tool_call>\n{json.dumps(OLD)}\n</tool_call>"},
        ]
    },
    "anthropic": {
        "messages": [
            ASKED,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Rome"}}],
            },
        ],
        "tools": [{"name": "weather", "input_schema": CITY}],
    },
    "xlam": {"query": "Oslo?", "answers": json.dumps([OLD]), "tools": json.dumps([TOOL])},
    "in a cell": {
        "messages": json.dumps([ASKED, {"role": "assistant", "tool_calls": [OPENAI]}]),
        "tools": [TOOL],
    },
    "no call": {"messages": [ASKED, {"role": "assistant", "content": "No idea."}], "tools": [TOOL]},
}


def calling(tmp_path, layout):
    run = run_on(tmp_path, path=str(tiny.write_jsonl(tmp_path / "d.jsonl", [CALLING[layout]])))
    return run, replace(report(run, origin="split"), task=Task("tools"))


def asked_next(run):
    [case] = cases_in(
        Dataset.open(corrections.next_run(run.path).data, MONITOR).examples(), prefers_calls=True
    )
    return case


@pytest.mark.parametrize("layout", CALLING)
def test_a_call_is_corrected_as_a_test_shows_it(layout, tmp_path):
    run, tested = calling(tmp_path, layout)
    row = tested.rows[0]
    before = asked_next(run)
    calls = (
        Call("weather", {"city": 'Oslo, "N" = (1)', "days": [1, {"a": None}]}),
        Call("weather", {"city": "Å"}),
    )
    typed = "\n".join(map(str, calls))
    corrections.correct_row(tested, row, typed, MONITOR)
    after = asked_next(run)
    assert (after.calls, after.context, after.tools) == (calls, before.context, before.tools)
    assert "hot" not in repr(list(Dataset.open(corrections.next_run(run.path).data, MONITOR).examples()))
    assert corrections.made(tested, MONITOR) == {row.key: Correction(typed)}
    corrections.correct_row(tested, row, "Which Oslo?", MONITOR)
    assert (asked_next(run).text, asked_next(run).calls) == ("Which Oslo?", ())
    corrections.correct_row(tested, row, before.expected, MONITOR)
    assert asked_next(run) == before and not list(paths.edits_dir().glob("*"))


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("weather(city=Oslo)", "cannot be read"),
        ('weather(city="Oslo"', "cannot be read"),
        ('wether(city="Oslo")', "no tool named 'wether'"),
        ("weather(city=1)", "not of type 'string'"),
    ],
)
def test_a_call_that_the_tools_would_refuse_is_not_kept(typed, cause, tmp_path):
    _, tested = calling(tmp_path, "openai")
    with pytest.raises(StudioError, match=cause):
        corrections.correct_row(tested, tested.rows[0], typed, MONITOR)
    assert not list(paths.edits_dir().glob("*"))
