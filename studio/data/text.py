"""Files as text: decoding, lines of bounded length, and prose cut into passages."""

import io
from collections.abc import Iterator
from typing import IO

from charset_normalizer import from_bytes

from studio.data.examples import Document
from studio.data.rows import MAX_ROW_CHARS, Row

HEAD_BYTES = 2**20
PASSAGE_CHARS = 2000
# What editors and spreadsheets write. With every code page on offer, short Western text is often misjudged.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252"]


def detect_encoding(head: bytes) -> str:
    end = len(head)
    while len(head) == HEAD_BYTES and end and head[end - 1] > 127:  # The sample must not end inside a letter.
        end -= 4
    match = from_bytes(head[:end], cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    return match.encoding if match else "utf_8"


def open_text(stream: IO[bytes], encoding: str) -> IO[str]:
    """Bytes that don't decode become lone surrogates, so that only their row is refused."""
    stream.seek(0)
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    if text.read(1) != "\ufeff":
        text.seek(0)
    return text


def lines(text: IO[str]) -> Iterator[str]:
    """Each line. One over the limit is cut just past it, and its rest is skipped without being held."""
    while line := text.readline(MAX_ROW_CHARS + 1):
        rest = line
        while len(rest) > MAX_ROW_CHARS and not rest.endswith("\n"):
            rest = text.readline(MAX_ROW_CHARS + 1)
        yield line


def read_passages(text: IO[str]) -> Iterator[Row]:
    """Prose in pieces that end with a paragraph where they can. Joined again, they are the whole file."""
    held: list[str] = []
    size, start, number, opens, after_blank = 0, 1, 1, True, False
    while line := text.readline(16 * PASSAGE_CHARS):
        blank = line.isspace()
        if size >= (PASSAGE_CHARS if after_blank else 4 * PASSAGE_CHARS) and not blank:
            yield Row(start, Document("".join(held), opens, closes=False))
            held, size, start, opens = [], 0, number, False
        held.append(line)
        size += 0 if blank else len(line)
        number += line.endswith("\n")
        after_blank = blank
    if size:
        yield Row(start, Document("".join(held).rstrip(), opens))
