"""One pass over the files, which writes every row down: as an example, or with the reason it is none."""

import hashlib
import json
import struct
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from studio import files
from studio.config import DataConfig
from studio.data.examples import Conversation, Document, Example, to_record
from studio.data.messages import as_text
from studio.data.readers import Reader
from studio.data.rows import EXCERPT_CHARS, MAX_ROW_CHARS, BadRow, Fault, Row, quoted, too_long
from studio.data.shapes import SHAPES, Layout, Mapper
from studio.errors import StudioError
from studio.events import Monitor

# `digest` is of the whole example and `prompt` of what it asks. Both ignore where the row came from.
INDEX = np.dtype(
    [("end", "<i8"), ("line", "<i8"), ("file", "<u4"), ("fault", "u1"), ("digest", "<u8"), ("prompt", "<u8")]
)
_ENTRY = struct.Struct("<qqIB8s8s")
_SAMPLE_ROWS = 200
_MAX_COLUMNS = 200
_PROSE = Layout(SHAPES[-1], {"text": ["", "text", ""]})
_JSON = json.JSONEncoder(ensure_ascii=False, default=str)


class ColumnsNeeded(StudioError):
    """The rows can be read, but only the user can say what they mean."""

    def __init__(self, reason: str, names: list[str], rows: list[list[str]]) -> None:
        names = [name.encode(errors="replace").decode() for name in names]
        first, second = [*names, "COLUMN", "COLUMN"][:2]
        super().__init__(
            f"{reason} The columns are {', '.join(map(quoted, names[:30]))}.",
            f"Choose them, as in --map prompt={quoted(first)} --map response={quoted(second)}, "
            "or with `columns` in the run file.",
            field="data.columns",
        )
        self.reason = reason
        self.names = names
        self.rows = rows


def scan(
    paths: list[Path], config: DataConfig, limit: int | None, folder: Path, monitor: Monitor, version1: bool
) -> None:
    """Fills `folder` with rows.jsonl, index.bin and about.json."""
    readers = [Reader(path, config) for path in paths]
    total = sum(path.stat().st_size for path in paths)
    if limit is None:
        files.require_space(folder, total, "Preparing the data")
    mapper = Mapper(config, version1=version1)
    rows = _rows(readers, total, monitor)
    sample = list(islice(rows, _SAMPLE_ROWS))
    layout, names = _main_layout([row for _, row in sample], mapper, paths)
    sources: dict[str, int] = {}
    roles: Counter[str] = Counter()
    contents = hashlib.sha256()
    end = 0
    with (folder / "rows.jsonl").open("wb") as records, (folder / "index.bin").open("wb") as index:
        for source, row in islice(chain(sample, rows), limit):
            try:
                example = _example(row.value, mapper, layout)
                record = _encoded(example)
                fault = Fault.NONE
                digest = hashlib.sha256(record).digest()
                prompt = hashlib.sha256(_asked(example).encode()).digest()
                contents.update(digest)
            except BadRow as bad:
                if bad.fault == Fault.UNKNOWN_ROLE and (bad.subject in roles or len(roles) < 20):
                    roles[bad.subject] += 1
                shown = bad.subject if isinstance(row.value, BadRow) else _excerpt(row.value)
                record = _JSON.encode({"reason": bad.reason, "row": shown}).encode(errors="replace") + b"\n"
                fault = bad.fault
                digest = b""
                prompt = b""
            end += records.write(record)
            index.write(
                _ENTRY.pack(end, row.line, sources.setdefault(source, len(sources)), fault, digest, prompt)
            )
    about = {
        "shape": layout.name,
        "kind": layout.shape.kind,
        "columns": names,
        "mapping": layout.choices if names else {},
        "unused": [name for name in names if name not in layout.used | mapper.used],
        "files": list(sources),
        "unknown_roles": list(roles),
        "encodings": sorted({reader.encoding for reader in readers if reader.encoding}),
        "notes": [f"{reader.path.name}: {note}" for reader in readers for note in reader.notes][:20],
        "complete": limit is None or (len(sample) <= limit and next(rows, None) is None),
        "fingerprint": contents.hexdigest(),
    }
    (folder / "about.json").write_bytes(_JSON.encode(about).encode(errors="replace"))


def _rows(readers: list[Reader], total: int, monitor: Monitor) -> Iterator[tuple[str, Row]]:
    done = 0
    names = Counter(reader.path.name for reader in readers)
    for reader in readers:
        name = reader.path.name if names[reader.path.name] == 1 else str(reader.path)
        for count, row in enumerate(reader):
            if count % 500 == 0:
                monitor.progress("Reading the data", done + reader.position, total, "bytes")
            if isinstance(row.value, list):  # A bare list of messages
                row = row._replace(value={"messages": row.value})
            elif isinstance(row.value, str):
                row = row._replace(value={"text": row.value})
            yield f"{name}, sheet {row.sheet}" if row.sheet else name, row
        done += reader.path.stat().st_size


def _main_layout(sample: list[Row], mapper: Mapper, paths: list[Path]) -> tuple[Layout, list[str]]:
    """The layout of most of the first rows, and their columns."""
    if not sample:
        raise StudioError(f"{paths[0].name} holds no rows.", "Choose a file with examples in it.")
    tables = [row.value for row in sample if isinstance(row.value, dict)]
    if not tables or sum(isinstance(row.value, Document) for row in sample) > len(tables):
        return _PROSE, []
    seen = Counter(tuple(row) for row in tables).most_common()
    columns = list(dict.fromkeys(name for names, _ in seen for name in names))[:_MAX_COLUMNS]
    whole = mapper.layout(tuple(columns), lenient=False)
    layout = next((one for names, _ in seen if isinstance(one := mapper.layout(names), Layout)), None)
    if layout is None or (isinstance(whole, str) and mapper.chosen_by_user):
        cells = [[as_text(row.get(name))[:200] for name in columns] for row in tables]
        raise ColumnsNeeded(
            whole if isinstance(whole, str) else "No row has all the columns.", columns, cells
        )
    return whole if isinstance(whole, Layout) and whole.shape == layout.shape else layout, columns


def _example(value: Any, mapper: Mapper, main: Layout) -> Example:
    if isinstance(value, BadRow):
        raise value
    if not isinstance(value, dict | Document):
        raise BadRow("The row is a single value, not an object with columns.")
    layout = _PROSE if isinstance(value, Document) else mapper.layout(tuple(value))
    if isinstance(layout, Layout) and layout.shape.kind == main.shape.kind:
        return value if isinstance(value, Document) else mapper.example(value, layout)
    if isinstance(layout, Layout):
        raise BadRow(f"The row holds {layout.shape.kind}, and the others hold {main.shape.kind}.")
    needed = [name for part in main.shape.needs for name in main.parts[part][1::2]]
    missing = [name for name in needed if isinstance(value, dict) and name not in value]
    raise BadRow(f"The row has no {quoted(missing[0])}." if missing else layout)


def _encoded(example: Example) -> bytes:
    text = _JSON.encode(to_record(example))
    if len(text) > MAX_ROW_CHARS:
        raise too_long(text)
    try:
        return text.encode() + b"\n"
    except UnicodeEncodeError:
        raise BadRow(
            "The row holds bytes that are not text in the file's encoding.", Fault.ENCODING
        ) from None


def _asked(example: Example) -> str:
    """What the example asks, without case and spacing. Rows that share it must not be split apart."""
    if isinstance(example, Document):
        text = example.text
    else:
        messages = example.messages if isinstance(example, Conversation) else example.prompt
        text = " ".join(message["content"] for message in messages if message["role"] != "assistant")
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _excerpt(value: Any) -> str:
    return (value.text if isinstance(value, Document) else as_text(value))[:EXCERPT_CHARS]
