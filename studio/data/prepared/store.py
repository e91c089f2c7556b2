"""How rows are written into a folder of the cache: each as an example, or with the reason it is none."""

import hashlib
import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from json.encoder import encode_basestring
from pathlib import Path
from typing import Any, BinaryIO

from xxhash import xxh3_64_intdigest

from studio.data.examples import Conversation, Document, Example, to_record
from studio.data.messages import as_text
from studio.data.prepared import cells
from studio.data.prepared.index import write_index
from studio.data.prepared.traits import describe
from studio.data.readers.grid import BadCell
from studio.data.rows import EXCERPT_CHARS, MAX_ROW_CHARS, BadRow, Fault, Row, too_long

_JSON = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=str)


def write_rows(folder: Path, rows: Iterable[tuple[str, Row, Callable[[Any], Example]]]) -> dict[str, Any]:
    """Writes rows.jsonl, cells.jsonl and their index. The result is for about.json.

    Each row comes with the name of its file, and the function that makes its example.
    """
    sources: dict[str, int] = {}
    roles: Counter[str] = Counter()
    contents = hashlib.sha256()

    def entries(records: BinaryIO, originals: BinaryIO) -> Iterator[tuple[Any, ...]]:
        end = 0
        cells_end = 0
        for source, (line, value, _), interpret in rows:
            original = cells.stored(value)
            cells_end += originals.write(original)
            try:
                example = interpret(value)
                record = _encoded(example)
                digest = hashlib.sha256(record).digest()
                prompt = hashlib.sha256(_asked(example).encode()).digest()
                fault = Fault.NONE
                answer, form, traits = describe(example, value)
                contents.update(digest)
            except BadRow as bad:
                if bad.fault == Fault.UNKNOWN_ROLE and (bad.subject in roles or len(roles) < 20):
                    roles[bad.subject] += 1
                record = _refusal(bad, value)
                fault, digest, prompt, answer, form, traits = bad.fault, b"", b"", 0, 0, 0
            end += records.write(record)
            file = sources.setdefault(source, len(sources))
            yield (
                end,
                cells_end,
                xxh3_64_intdigest(original),
                line,
                file,
                fault,
                digest,
                prompt,
                answer,
                form,
                traits,
            )

    with (folder / "rows.jsonl").open("wb") as records, (folder / "cells.jsonl").open("wb") as originals:
        write_index(folder, entries(records, originals))
    return {"files": list(sources), "unknown_roles": list(roles), "fingerprint": contents.hexdigest()}


def write_about(folder: Path, about: dict[str, Any]) -> None:
    (folder / "about.json").write_bytes(_JSON.encode(about).encode(errors="replace"))


def digest_of(example: Example) -> int:
    """The example's `digest` in the index of any dataset that has it."""
    return int.from_bytes(hashlib.sha256(_encoded(example)).digest()[:8], "little")


def prompt_digest_of(example: Example) -> int:
    """Its `prompt` there."""
    return int.from_bytes(hashlib.sha256(_asked(example).encode()).digest()[:8], "little")


def excerpt(value: Any) -> str:
    return (value.text if isinstance(value, Document) else as_text(value))[:EXCERPT_CHARS]


def _encoded(example: Example) -> bytes:
    text = _as_json(example)
    if len(text) > MAX_ROW_CHARS:
        raise too_long(text)
    try:
        return text.encode() + b"\n"
    except UnicodeEncodeError:
        raise BadRow(
            "The row holds bytes that are not text in the file's encoding.", Fault.ENCODING
        ) from None


def _as_json(example: Example) -> str:
    """A chat of plain turns is spelt out just as the encoder would, which takes long to set up for each row."""
    if not isinstance(example, Conversation) or example.tools is not None:
        return _JSON.encode(to_record(example))
    turns = []
    for message in example.messages:
        if tuple(message) != ("role", "content"):
            return _JSON.encode(to_record(example))
        turns.append(f'{{"role": "{message["role"]}", "content": {encode_basestring(message["content"])}}}')
    return f'{{"messages": [{", ".join(turns)}]}}'


def _refusal(bad: BadRow, value: Any) -> bytes:
    record: dict[str, Any] = {
        "reason": bad.reason,
        "row": bad.subject if isinstance(value, BadRow) else excerpt(value),
    }
    columns = value.items() if isinstance(value, dict) else ()
    if spoilt := {name: cell.reason for name, cell in columns if isinstance(cell, BadCell)}:
        record["bad_cells"] = spoilt  # An edit of another cell must not make #N/A an answer.
    return _JSON.encode(record).encode(errors="replace") + b"\n"


def _asked(example: Example) -> str:
    """What the example asks, without case and spacing. Rows that share it must not be split apart."""
    if isinstance(example, Document):
        text = example.text
    else:
        messages = example.messages if isinstance(example, Conversation) else example.prompt
        text = " ".join([message["content"] for message in messages if message["role"] != "assistant"])
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
