"""A file as people really save it gives the same examples as a clean one, and no row vanishes."""

import csv
import datetime
import gzip
import io
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from studio.data.readers.grid import ERRORS
from studio.data.rows import MAX_ROW_CHARS
from studio.errors import StudioError

TABLE = [("Größe, bitte?", 'It is "large";\nvery.'), ("NA", "007"), ("café | tea", "1.50")]
ROWS = [{"prompt": prompt, "response": response} for prompt, response in TABLE]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def delimited(table=TABLE, header=("prompt", "response"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *table] if header else table)
    return text.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for y, row in enumerate(rows, 1):
            for x, value in enumerate(row, 1):
                value, style = value if isinstance(value, tuple) else (value, "General")
                sheet.cell(y, x, value).number_format = style
    book.save(stream := io.BytesIO())
    return stream.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream := io.BytesIO())
    return stream.getvalue()


SAVED = {
    "plain.jsonl": LINES,
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "powershell.jsonl": LINES.encode("utf-16"),
    "ansi.jsonl": LINES.encode("cp1252"),
    "commas.jsonl": LINES.replace("\n", ",\n"),
    "fenced.jsonl": f"```jsonl\n// three rows\n{LINES}```\n",
    "lines.json": LINES,
    "lines.txt": LINES,
    "array.jsonl": json.dumps(ROWS),
    "pretty.json": json.dumps(ROWS, indent=2),
    "row-a-line.json": "[" + LINES.strip().replace("\n", ",\n") + "]",
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 2, "tags": ["a"], "examples": ROWS, "count": 3}, indent=1),
    "wrapped-tight.json": json.dumps({"authors": [{"name": "A"}], "data": ROWS}),
    "pandas.json": json.dumps({k: {str(n): row[k] for n, row in enumerate(ROWS)} for k in ROWS[0]}),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "python.jsonl": "".join(f"{row}\n" for row in ROWS),
    "python.txt": "".join(f"{row},\n" for row in ROWS),
    "plain.csv": delimited(),
    "tabs.xls": delimited(delimiter="\t"),
    "exported.csv": "Author:,Ann\nDate:,Monday\n" + delimited(),
    "preamble.csv": "Author,Ann\nDate,Monday\nShop,North\n\n" + delimited(),
    "grouped.csv": "Input,,Output\n" + delimited([(7, *row) for row in TABLE], ("id", "prompt", "response")),
    "noted.csv": delimited([(*row, "", "check") for row in TABLE], ("prompt", "response", "", "")),
    "markdown.txt": "Here is the table:\n\n```\n| prompt | response |\n|:--|--:|\n"
    + "".join(
        "| " + " | ".join(c.replace("|", "\\|").replace("\n", "<br>") for c in row) + " |\n" for row in TABLE
    ),
    "excel.csv": delimited().encode("utf-8-sig"),
    "german.csv": ("sep=;\r\n" + delimited(delimiter=";")).encode("cp1252"),
    "unicode-text.txt": delimited(delimiter="\t").encode("utf-16"),
    "mac.csv": delimited(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "pipes.csv": delimited(delimiter="|"),
    "tabs.tsv": delimited(delimiter="\t"),
    "titled.csv": "Support answers, March\n,\n" + delimited(header=(" Prompt ", "RESPONSE")) + ",\n\n",
    "spare-columns.csv": delimited([(*row, "", "") for row in TABLE], ("prompt", "response", "", "")),
    "indexed.csv": delimited([(n, *row) for n, row in enumerate(TABLE)], ("", "prompt", "response")),
    "packed.csv.gz": gzip.compress(delimited().encode()),
    "book.xlsx": workbook(Notes=[["Read me"]], Data=[["Answers"], [], ["Prompt", "Response"], *TABLE]),
    "table.parquet": parquet(ROWS),
    "no-extension": parquet(ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_saved_forms_agree(write, exchanges, report, name):
    path = write(SAVED[name], name)
    assert exchanges(path) == TABLE
    assert report(path).rows == 3


def _table(characters):
    cell = st.text(characters, min_size=1, max_size=30).filter(str.strip)
    return st.lists(st.tuples(cell, cell), min_size=1, max_size=6)


_AWKWARD = st.sampled_from(",;\t|\"\n {}[]\\'é\u2028")
_QUICK = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)


@_QUICK
@given(
    _table(st.characters(codec="utf-8") | _AWKWARD),
    st.sampled_from(["lines", "array", "wrapped", "parquet"]),
    st.booleans(),
)
def test_structured_files_round_trip(write, exchanges, table, form, escaped):
    rows = [{"question": question, "answer": answer} for question, answer in table]
    content = {
        "lines": lambda: "\n".join(json.dumps(row, ensure_ascii=escaped) for row in rows),
        "array": lambda: json.dumps(rows, ensure_ascii=escaped, indent=1),
        "wrapped": lambda: json.dumps({"data": rows}, ensure_ascii=escaped),
        "parquet": lambda: parquet(rows),
    }[form]()
    assert exchanges(write(content, "data.json")) == table


@_QUICK
@given(
    _table(st.characters(codec="utf-8", exclude_categories=["Cc", "Cf"]) | _AWKWARD),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_tables_round_trip(write, exchanges, table, delimiter, encoding):
    assume(all(map(ERRORS.isdisjoint, table)))  # A cell such as #N/A is an error, and costs its row.
    assert exchanges(write(delimited(table, delimiter=delimiter).encode(encoding), "data.csv")) == table


@_QUICK
@given(st.lists(st.text("ab é\n", max_size=40), min_size=1, max_size=8), st.integers(1, 400))
def test_passages_join_to_the_whole_text(write, read, paragraphs, repeats):
    text = "Start " + "\n\n".join(paragraphs * repeats) + " end"
    passages = read(write(text, "book.md"))
    assert "".join(passage.text for passage in passages) == text
    assert [passage.opens for passage in passages] == [True] + [False] * (len(passages) - 1)
    assert [passage.closes for passage in passages] == [False] * (len(passages) - 1) + [True]


def test_numbers_in_json_keep_their_spelling(write, exchanges):
    lines = [
        f'{{"prompt": "Q", "response": {value}}}' for value in ("1.50", "0", "1e3", "true", '{"a": [1]}')
    ]
    assert [answer for _, answer in exchanges(write("\n".join(lines)))] == [
        "1.50",
        "0",
        "1e3",
        "true",
        '{"a": [1]}',
    ]


def test_excel_cells_read_as_shown(write, exchanges):
    cells = [
        42,
        2.5,
        (7, "000"),
        (0.25, "0%"),
        (1234.5, "#,##0.00"),
        True,
        (datetime.date(2024, 3, 1), "d/m/y"),
    ]
    path = write(workbook(Sheet=[["prompt", "response"], *(["Q", cell] for cell in cells)]), "book.xlsx")
    assert [answer for _, answer in exchanges(path)] == [
        "42",
        "2.5",
        "007",
        "25%",
        "1,234.50",
        "TRUE",
        "2024-03-01",
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "answer": "A", "sources": [{"text": "Not an example"}]},
        {"messages": [{"content": [{"text": "Q"}], "role": "user"}, {"content": "A", "role": "assistant"}]},
    ],
)
def test_a_single_row_is_not_taken_for_a_wrapper(write, exchanges, row):
    assert exchanges(write([row])) == [("Q", "A")]


@pytest.mark.parametrize(
    "text", ["From 2000 – 2005 \x1b[32mgreen\x1b[0m", "Scraped \ufffd text", "x" * (2**20 - 1) + "é"], ids=len
)
def test_odd_utf8_is_not_taken_for_a_code_page(write, read, text):
    assert "".join(passage.text for passage in read(write(text, "log.txt"))) == text


def test_accents_that_begin_after_a_long_plain_start_are_utf8(write, exchanges):
    rows = [("a" * 10_000, "b")] * 120 + [("café", "日本")]
    lines = "".join(f'{{"prompt": "{prompt}", "response": "{answer}"}}\n' for prompt, answer in rows)
    assert exchanges(write(lines.encode(), "late.jsonl")) == rows


def test_a_guessed_encoding_is_said_and_can_be_set(write, report, exchanges):
    path = write("prompt,response\nZażółć,jaźń\n".encode("cp1250"), "polish.csv")
    assert "guessed_encoding" in [finding.code for finding in report(path).findings]
    assert exchanges(path, encoding="cp1250") == [("Zażółć", "jaźń")]


def test_a_stray_byte_in_utf8_costs_only_its_row(write, report):
    path = write(LINES.encode() + b'{"prompt": "caf\xe9", "response": "A"}', "mixed.jsonl")
    assert {"guessed_encoding", "encoding"} & {finding.code for finding in report(path).findings}
    found = report(path, encoding="utf-8")
    assert (found.usable, [problem.line for problem in found.problems]) == (3, [4])


def test_typed_tables(write, exchanges, read):
    assert exchanges(write('prompt, response\nHi, "One, two"\n', "a.csv")) == [("Hi", "One, two")]
    assert exchanges(write('prompt\tresponse\n"Hi" she said\tYes\n', "b.tsv")) == [('"Hi" she said', "Yes")]
    assert [one.text for one in read(write("text\nOne, two\nThree, four\n", "c.csv"))] == [
        "One, two",
        "Three, four",
    ]
    bare = write(delimited(header=None), "d.csv")
    assert exchanges(bare, header=False, columns={"prompt": "1", "response": "2"}) == TABLE


GOOD = '{"prompt": "é", "response": "é"}'
BROKEN = {
    "syntax.jsonl": (f'{{"prompt": "cut\n{GOOD}\n\n7\n{GOOD}', {1: "Not valid JSON", 4: "single value"}),
    "opening.jsonl": (f'{{"messages": [\n{GOOD}\n{GOOD}', {1: "Not valid JSON"}),
    "deep.jsonl": (f"{'[' * 100_000}\n{GOOD}\n{GOOD}", {1: "nested deeper"}),
    "nested.jsonl": (f'{GOOD}\n{{"prompt": {"[" * 70}{"]" * 70}}}\n{GOOD}', {2: "nested deeper"}),
    "long.jsonl": (f'{GOOD}\n{{"prompt": "{"x" * MAX_ROW_CHARS}"}}\n{GOOD}', {2: "limit of 8 MB"}),
    "surrogate.jsonl": (f'{GOOD}\n{{"prompt": "\\ud83d", "response": "A"}}\n{GOOD}', {2: "encoding"}),
    "missing.jsonl": (
        f'{GOOD}\n{{"prompt": "Q"}}\n{{"text": "T"}}\n{GOOD}',
        {2: "no 'response'", 3: "holds text"},
    ),
    "syntax.json": (f'[\n  {GOOD},\n  {{"prompt": oops}},\n  {GOOD}\n]', {3: "Not valid JSON"}),
    "wrapped.json": (f'{{"data": [\n  {GOOD},\n  {{"prompt": oops}},\n  {GOOD}\n]}}', {3: "Not valid JSON"}),
    "one-line.json": (f'[{GOOD}, {{"prompt": oops}}, {GOOD}]', {1: "Not valid JSON"}),
    "cut.json": (f"[\n{GOOD},\n{GOOD},\n", {4: "never closed"}),
    "quote.csv": ('prompt,response\n"Open,A\nQ,A\n"Q",A\n', {2: "quotation mark"}),
    "cells.csv": (
        'prompt,response\n"Q\nQ",A\nQ,A,B\nprompt,response\nQ\nQ,A\n',
        {4: "more cells", 5: "header", 6: "empty"},
    ),
    "error.csv": ("prompt,response,check\nQ,A,#REF!\nQ,#N/A,\nQ,B,\n", {3: "#N/A"}),
    "python.json": (f"[\n{GOOD},\n{{'prompt': 'Q'}},\n{GOOD}\n]", {3: "json.dumps"}),
    "error.xlsx": (workbook(S=[["prompt", "response"], ["Q", "A"], ["Q", "#N/A"], ["Q", "B"]]), {3: "#N/A"}),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_bad_row_is_listed_and_spoils_no_other(write, report, name):
    content, expected = BROKEN[name]
    found = report(write(content, name))
    assert (found.usable, found.rows) == (2, 2 + len(expected))
    assert [problem.line for problem in found.problems] == list(expected)
    for problem in found.problems:
        assert expected[problem.line] in problem.reason


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.csv", "", "holds no rows"),
        ("empty.json", "[]", "holds no rows"),
        ("header.csv", "prompt,response\n", "holds no rows"),
        ("page.csv", "<!DOCTYPE html>\n<html>Sign in, please</html>", "is a web page"),
        ("train.parquet", "version https://git-lfs.github.com/spec/v1\r\noid sha256:00\r\n", "git lfs pull"),
        ("paper.txt", "%PDF-1.7", "damaged or incomplete"),
        ("old.xls", b"\xd0\xcf\x11\xe0....", "Save it as .xlsx"),
        ("noise.txt", bytes(range(256)) * 9 + bytes(99), "is not text"),
        ("cut.jsonl.gz", gzip.compress(LINES.encode())[:-20], "damaged or incomplete"),
        ("cut.parquet", parquet(ROWS)[:-20], "damaged or incomplete"),
        ("cut.xlsx", SAVED["book.xlsx"][:-200], "damaged or incomplete"),
        ("splits.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists: 'train', 'test'"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value[-9:] else "",
)
def test_an_unreadable_file_is_refused_with_its_cause(write, report, name, content, cause):
    with pytest.raises(StudioError, match=cause) as refusal:
        report(write(content, name))
    assert refusal.value.field == "data.path"
