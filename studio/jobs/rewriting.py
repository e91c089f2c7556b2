"""From an example back to cells. Each way of writing them is tried by reading it again, so any layout will do."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from studio.config.data import TaskKind
from studio.data.dataset import Dataset
from studio.data.examples import Conversation, Document, Example, Message, conversations
from studio.data.messages import unpacked
from studio.data.prepared.json_forms import value_of
from studio.data.rows import BadRow, quoted
from studio.errors import StudioError
from studio.results.evaluation import Answer, Call
from studio.scoring.cases import Case
from studio.scoring.structured import call_fault

Cells = dict[str, Any]
BY_ITS_CELLS = "Edit its cells instead: on the Data step of a new run, or with `whetstone edits --cell`."
_CALL = re.compile(r"([\w./-]+)\((.*)")
_ARGUMENT = re.compile(r"\s*([^=,()]+?)\s*=\s*")
_CALL_FORM = 'Write each call on a line of its own, with JSON values, as in book(city="Oslo", nights=2).'


def case_of(example: Example | None, kind: TaskKind) -> Case | None:
    """What a test of this kind of task asks of the example."""
    if example is None or isinstance(example, Document):
        return None
    return Case.of(example, prefers_calls=kind == "tools")


def with_answer(dataset: Dataset, row: int, typed: str, kind: TaskKind) -> Cells:
    """The row's cells, with `typed` as the answer that a test asks for. Calls are typed as a test shows them."""
    cells = dataset.cells(row)
    case = case_of(_read(dataset, cells), kind)
    if not case:
        raise StudioError("The row has no answer to correct.", BY_ITS_CELLS)
    answer = _parsed(typed, case, kind)
    if (answer.text, answer.calls) == (case.text.strip(), case.calls):
        return cells
    for way in _ways(cells, dataset.about["mapping"].get("response"), case, answer):
        found = case_of(_read(dataset, way), "text")  # The answer is now the last turn.
        is_asked_alike = found and (found.context, found.tools) == (case.context, case.tools)
        if found and is_asked_alike and (found.text.strip(), found.calls) == (answer.text, answer.calls):
            return way
    raise StudioError("The answer cannot be written in the layout of this row.", BY_ITS_CELLS)


def in_columns_of(target: Dataset, source: Dataset, cells: Cells) -> Cells:
    """A row of `source`, as the cells of a row of `target` that says the same."""
    example = _read(source, cells)
    if example:
        for way in _as_cells(example, cells, target):
            found = _read(target, way)
            if found and _said(found) == _said(example):
                return way
    remedy = "Add it as a new example: on the Data step of a new run, or with `whetstone edits --add --cell`."
    raise StudioError("The row does not fit the columns of the run's data.", remedy)


def _read(dataset: Dataset, cells: Cells) -> Example | None:
    with suppress(BadRow):
        return dataset.source.interpreter.example(cells, filtered=False)
    return None


def _parsed(typed: str, case: Case, kind: TaskKind) -> Answer:
    typed = typed.strip()
    if not typed:
        raise StudioError("The answer is empty.", "Type the right one.")
    if kind == "json" and value_of(typed) is None:
        raise StudioError(
            "The answer is not a JSON object or list.", "Check its quotes, commas and brackets."
        )
    words = []
    calls = []
    for line in typed.split("\n"):
        if (case.tools or case.calls) and (start := _CALL.fullmatch(line.strip())):
            calls.append(Call(start[1], _arguments(start[2], line)))
        else:
            words.append(line)
    if fault := call_fault(calls, case.tools):
        raise StudioError(f"The row's tools would refuse this call. {fault}", _CALL_FORM)
    return Answer("\n".join(words).strip(), 0, "stop", calls=tuple(calls))


def _arguments(rest: str, line: str) -> dict[str, Any]:
    """`rest` is what follows the call's opening bracket."""
    arguments = {}
    with suppress(ValueError, RecursionError):
        while name := _ARGUMENT.match(rest):
            arguments[name[1]], end = json.JSONDecoder().raw_decode(rest, name.end())
            rest = rest[end:].lstrip().removeprefix(",")
    if rest.strip() != ")":
        raise StudioError(f"The call {quoted(line.strip())} cannot be read.", _CALL_FORM)
    return arguments


def _ways(cells: Cells, column: str | None, case: Case, answer: Answer) -> Iterator[Cells]:
    """The least change first."""
    calls = [asdict(call) for call in answer.calls]
    tagged = [f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls]
    text = "\n".join(filter(None, [answer.text, *tagged]))
    if column and column in cells:
        for cell in (text, json.dumps(calls, ensure_ascii=False), [answer.message()]):
            yield cells | {column: cell}
    if case.text.strip():
        yield from _replaced(cells, case.text, text)
    yield from _ending_in(cells, answer.message())


def _replaced(value: Any, old: str, new: str) -> Iterator[Any]:
    """`value` with `new` in place of each one text that is `old`."""
    if isinstance(value, str) and value.strip() == old.strip():
        yield new
    elif isinstance(value, dict):
        for key, child in value.items():
            yield from (value | {key: other} for other in _replaced(child, old, new))
    elif isinstance(value, list):
        for place, child in enumerate(value):
            yield from ([*value[:place], other, *value[place + 1 :]] for other in _replaced(child, old, new))


def _ending_in(value: Any, turn: Message) -> Iterator[Any]:
    """`value` with `turn` in place of each end of each list. What came after a call followed from the old one."""
    with suppress(BadRow):
        value = unpacked(value)
    if isinstance(value, dict):
        for key, child in value.items():
            yield from (value | {key: other} for other in _ending_in(child, turn))
    elif isinstance(value, list):
        yield from ([*value[:kept], turn] for kept in reversed(range(len(value))))


def _as_cells(example: Example, own: Cells, dataset: Dataset) -> Iterator[Cells]:
    """Ways to write an example in the columns of `dataset`. `own` are its cells in the file that it is from."""
    columns = dataset.about["columns"]
    yield {name: value for name, value in own.items() if name in columns}
    if not isinstance(example, Conversation):
        return
    said = {message["role"]: message["content"] for message in example.messages}
    parts = {"prompt": said.get("user"), "response": said["assistant"], "system": said.get("system")}
    parts |= {"messages": example.messages, "tools": example.tools}
    mapping = dataset.about["mapping"]
    yield {mapping[part]: value for part, value in parts.items() if value and mapping.get(part) in columns}


def _said(example: Example) -> object:
    """But for the system prompt, which a run's settings may supply."""
    if isinstance(example, Document):
        return example.text
    return [[turn for turn in side if turn["role"] != "system"] for side in conversations(example)]
