"""One file to rows. The format is told by the contents, since names are often wrong."""

import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

from studio.config import DataConfig
from studio.data.columns import recognised
from studio.data.readers import columnar, documents, encodings, json_rows, lookalikes, tables, text, workbooks
from studio.data.readers.documents.blocks import Block, as_markdown
from studio.data.readers.header import with_names
from studio.data.readers.notes import Notes
from studio.data.readers.version1 import readers as version1
from studio.data.rows import Row
from studio.data.sources.splits import MARKDOWN_SUFFIXES, PROSE_SUFFIXES, TABLE_SUFFIXES
from studio.errors import StudioError
from studio.events import Monitor
from studio.results.data import Finding, Remedy

_JSON = re.compile(r"""\s*(\[\s*(\{\s*["'}]|\[\s*\{|\]\s*$)|\{\s*("[^"\n]*"|'[^'\n]*')\s*:)""")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_UNREADABLE = {
    b"\x89PNG": "a picture. Choose a file of text.",
    b"\xff\xd8\xff": "a picture. Choose a file of text.",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first.",
    b"BZh91AY&SY": "compressed with bzip2. Unpack it first.",
    b"\xfd7zXZ": "compressed with xz. Unpack it first.",
}


class Reader:
    """Iterates over a file's rows. `position` is how far it has come, and `notes` what it had to assume."""

    def __init__(
        self, path: Path, config: DataConfig, *, version1: bool = False, monitor: Monitor | None = None
    ) -> None:
        self.path = path
        self._monitor = monitor or Monitor()
        self._notes = Notes()
        self.encoding = ""
        self._config = config
        self._version1 = version1
        self._file: IO[bytes] | None = None

    @property
    def notes(self) -> list[Finding]:
        return self._notes.findings()

    @property
    def position(self) -> int:
        return self._file.tell() if self._file and not self._file.closed else 0

    def __iter__(self) -> Iterator[Row]:
        with self._opened() as (stream, start):
            yield from self._rows(stream, start)

    def blocks(self) -> tuple[Block, ...]:
        """The file as a document, with its headings and tables."""
        name = self.path.name
        with self._opened() as (stream, start):
            if format := documents.binary_format(stream, start, name):
                return self._blocks(stream, format)
            if workbooks.is_workbook(start) or start.startswith(b"{\\rtf") or not _is_text(self._head(start)):
                raise StudioError(
                    f"{name} is not a document that can be read.", "Save it as .docx, PDF or text."
                )
            return self._blocks(stream, documents.text_format(name))

    @contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], bytes]]:
        """The file, unzipped, and its first bytes."""
        with self.path.open("rb") as file:
            self._file = file
            zipped = file.peek(2)[:2] == b"\x1f\x8b"
            try:
                stream = cast(IO[bytes], gzip.GzipFile(fileobj=file)) if zipped else file
                start = stream.read(text.HEAD_BYTES)
                for magic, what in _UNREADABLE.items():
                    if start.startswith(magic):
                        raise StudioError(f"{self.path.name} is {what}")
                yield stream, start
            except UnicodeError:
                raise StudioError(
                    f"{self.path.name} cannot be read as {encodings.title(self.encoding or 'utf-8')}.",
                    "Choose another encoding, or save it as UTF-8.",
                ) from None
            # ValueError and OSError are pyarrow's, and the last three a workbook's.
            except (
                EOFError,
                zlib.error,
                zipfile.BadZipFile,
                ValueError,
                OSError,
                LookupError,
                RuntimeError,
                SyntaxError,
            ) as error:
                raise StudioError(
                    f"{self.path.name} is damaged or incomplete: {error!s:.200}.",
                    "Save or download it again.",
                ) from None

    def _rows(self, stream: IO[bytes], start: bytes) -> Iterator[Row]:
        name = self.path.name
        if format := documents.binary_format(stream, start, name):
            yield from self._document_rows(stream, format)
        elif columnar.is_columnar(start, version1=self._version1):
            yield from columnar.read_columnar(stream, version1=self._version1)
        elif workbooks.is_workbook(start) and self._version1:
            yield from version1.workbook_rows(stream, self._config)
        elif workbooks.is_workbook(start):
            yield from workbooks.read_workbook(stream, name, self._config, self._notes)
        else:
            head = self._head(start)
            if not _is_text(head):
                raise StudioError(
                    f"{name} is not text.", "Use JSON, JSON Lines, CSV, a spreadsheet, Parquet or a document."
                )
            if documents.text_format(name) == "html" and not self._version1:  # That trained on the markup.
                yield from self._document_rows(stream, "html")
                return
            suffix = Path(name.lower().removesuffix(".gz")).suffix
            with text.open_text(stream, self.encoding) as decoded:
                if self._version1:
                    yield from version1.text_rows(decoded, head, name, suffix, self._config)
                else:
                    yield from self._text_rows(decoded, head, suffix)

    def _blocks(self, stream: IO[bytes], format: documents.Format) -> tuple[Block, ...]:
        reading = documents.read_document(stream, self.path.name, format, self.encoding, self._monitor)
        for warning in reading.warnings:
            self._notes.add(Finding("partly_read", "warning", warning))
        return reading.blocks

    def _document_rows(self, stream: IO[bytes], format: documents.Format) -> Iterator[Row]:
        return text.read_passages(io.StringIO("".join(as_markdown(self._blocks(stream, format)))))

    def _head(self, start: bytes) -> str:
        self._choose_encoding(start)
        return re.sub(r"\r\n?", "\n", start.decode(self.encoding, "replace").removeprefix("\ufeff"))

    def _choose_encoding(self, start: bytes) -> None:
        if self._config.encoding:
            self.encoding = self._config.encoding
        elif self._version1:
            self.encoding = text.detect_encoding(start, version1.ENCODINGS)
        elif text.is_mostly_utf8(start):
            self.encoding = "utf-8"
        else:
            self.encoding = text.detect_encoding(start, encodings.DETECTED)
            if not self.encoding.startswith("utf"):
                self._notes.add(_guessed(self.encoding))

    def _text_rows(self, decoded: IO[str], head: str, suffix: str) -> Iterator[Row]:
        config = self._config
        is_named_as_data = suffix in (*TABLE_SUFFIXES, ".fods")
        lookalikes.refuse_stand_ins(self.path.name, head, is_named_as_data=is_named_as_data)
        # A note or a program may well open with a comment or a fence around some JSON.
        gap = None if suffix in PROSE_SUFFIXES else json_rows.GAP.match(head)
        if _JSON.match(head, gap.end() if gap else 0):
            return self._json_rows(decoded, head)
        dialect = tables.find_dialect(head[: 2**17], config.columns)
        # Excel saves "Unicode text" tables as .txt.
        is_table = dialect.known >= 2 and dialect.even >= 0.5 and suffix not in MARKDOWN_SUFFIXES
        if suffix in _JSON_SUFFIXES and not is_table:
            return self._json_rows(decoded, head)
        # Many an "Excel export" is text with tabs.
        if is_table or is_named_as_data or config.columns.keys() - {"text"}:
            rows = tables.read_table(decoded, dialect, self._notes)
            return with_names(rows, config, self._notes, delimited=True)
        if "text" not in config.columns and (doubt := lookalikes.doubt_about_prose(head, suffix, dialect)):
            self._notes.add(doubt)
        return text.read_passages(decoded)

    def _json_rows(self, decoded: IO[str], head: str) -> Iterator[Row]:
        recognise = partial(recognised, chosen={})
        return json_rows.read_json(decoded, head, self.path.name, recognise, self._is_row)

    def _is_row(self, firsts: dict[str, dict[str, Any]]) -> bool:
        """A task's instances, a passage's questions and a chat's turns share what stands beside their list."""
        unfolded = (self._config.unfold or "").partition(".")[0]
        if firsts.get(unfolded) or any(map(_is_turn, firsts.values())):
            return True
        lists = {key.lower() for key, first in firsts.items() if first}
        return len(firsts) > 1 and not lists.isdisjoint(("instances", "qas", "replies"))


def _is_text(head: str) -> bool:
    return head.count("\0") <= len(head) / 100


def _is_turn(item: dict[str, Any]) -> bool:
    """As Gemini and Claude's export write one, which may be without a role."""
    return isinstance(item.get("parts"), list) or item.get("sender") in ("human", "assistant")


def _guessed(encoding: str) -> Finding:
    message = f"The encoding was guessed: {encodings.title(encoding)}. If letters look wrong, choose another."
    confirm = Remedy("The letters look right", {"encoding": encoding})
    return Finding("guessed_encoding", "warning", message, remedies=(confirm,))
