"""Documents, cut into passages that know where they are from."""

import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from studio import files, paths
from studio.config import DataConfig
from studio.data.readers.documents.blocks import Block
from studio.data.readers.reader import Reader
from studio.data.sources.repository import Repository
from studio.data.sources.splits import DOCUMENT_SUFFIXES, TABLE_SUFFIXES, suffix_of
from studio.errors import StudioError
from studio.events import Monitor
from studio.results.documents import Passage

FORMAT_VERSION = 1
PASSAGE_CHARS = 600
MAX_PASSAGES = 100_000
_KINDS = "Whetstone reads PDF, Word (.docx), HTML, Markdown and text."
# Documents that are worth a word when a folder holds them, though they cannot be read
_OTHER_SUFFIXES = (".doc", ".odt", ".rtf", ".pages", ".epub", ".pptx")
_SENTENCE_END = re.compile(r"""[.!?]["'”’)]*\s+(?=["'“‘(]?(\w))|[。！？]""")
_REFERS_BACK = re.compile(r"(It|Its|They|Their|He|His|She|Her|This|These|That|Those|Otherwise)\b")
_ABBREVIATION = re.compile(
    r"(\b(Mr|Mrs|Ms|Dr|Prof|St|No|Fig|Art|Sec|vs|approx|ext|incl|excl|cf|e\.g|i\.e|z|[A-Z])|^\d{1,3})$"
)
_SHORT_WORD = re.compile(r"\b[^\W\d]{1,4}$")  # Before a number it is cut short, as in "Jan. 15" or "max. 3".


def read_passages(names: Sequence[str], monitor: Monitor, *, size: int = PASSAGE_CHARS) -> list[Passage]:
    """Of files, folders, and what `write_passages` wrote. Each has up to about `size` characters."""
    passages: list[Passage] = []
    for name in names:
        path = paths.expand(name)
        if path.is_dir():
            found = _in_folder(path, size, monitor)
        elif not path.is_file():
            raise StudioError(f"There is no file or folder at {name}.", "Check the path.")
        elif path.suffix == ".jsonl":
            found = _stored(path)
        else:
            found = _in_file(path, path.name, size, monitor)
        for passage in found:
            if len(passages) == MAX_PASSAGES:
                raise StudioError(
                    f"The documents have over the limit of {MAX_PASSAGES:,} passages.", "Choose fewer."
                )
            passages.append(passage)
    if not passages:
        raise StudioError(f"There is no text to read in {', '.join(names):.300}.", _KINDS)
    return list(dict.fromkeys(passages))


def write_passages(passages: Iterable[Passage], path: Path) -> None:
    rows = ({"format_version": FORMAT_VERSION, **asdict(passage)} for passage in passages)
    files.write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def sentences(text: str) -> list[str]:
    """Each sentence, list item or row of a table."""
    found = []
    for line in text.splitlines():
        start = 0
        for end in _SENTENCE_END.finditer(line):
            before = line[max(start, end.start() - 8) : end.start()]
            after = end[1] or ""
            goes_on = after.islower() or (after.isdigit() and _SHORT_WORD.search(before))
            if not (goes_on or _ABBREVIATION.search(before)):
                found.append(line[start : end.end()].strip())
                start = end.end()
        found.append(line[start:].strip())
    return list(filter(None, found))


def chains(found: Iterable[str]) -> list[list[str]]:
    """Each of these sentences with those after it that refer back to it, as one that starts with "It" does."""
    groups: list[list[str]] = []
    for sentence in found:
        if not (groups and _REFERS_BACK.match(sentence)):
            groups.append([])
        groups[-1].append(sentence)
    return groups


def _stored(path: Path) -> Iterator[Passage]:
    adapter = TypeAdapter(Passage)
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    row = json.loads(line)
                    passage = adapter.validate_python(row)
                    files.check_version(path, row.get("format_version", 1), FORMAT_VERSION)
                    yield passage
            except (ValueError, ValidationError, RecursionError):
                raise StudioError(f"Line {number} of {path.name} is not a passage.", _KINDS) from None


def _in_folder(folder: Path, size: int, monitor: Monitor) -> Iterator[Passage]:
    """One file that cannot be read does not hold up the others."""
    for name in sorted(Repository(folder).sizes):
        is_hidden = any(part.startswith((".", "~$", "__MACOSX")) for part in name.split("/"))
        if not is_hidden and suffix_of(name) in DOCUMENT_SUFFIXES + _OTHER_SUFFIXES:
            try:
                yield from _in_file(folder / name, name, size, monitor)
            except StudioError as error:
                monitor.warn(f"Left out: {error}")


def _in_file(path: Path, name: str, size: int, monitor: Monitor) -> Iterator[Passage]:
    monitor.progress(f"Reading {path.name}")
    if suffix_of(name) in TABLE_SUFFIXES:
        raise StudioError(f"{name} is a table of data, not a document.", _KINDS)
    reader = Reader(path, DataConfig(path=str(path)), monitor=monitor)
    blocks = reader.blocks()
    for note in reader.notes:
        monitor.warn(f"{name}: {note.text}")
    for headings, section in _sections(blocks):
        lines = [(piece, block.page) for block in section for piece in _pieces(block, size)]
        for group in _grouped(lines, size):
            yield Passage("\n".join(text for text, _ in group), name, headings, group[0][1])


def _sections(blocks: Sequence[Block]) -> Iterator[tuple[tuple[str, ...], list[Block]]]:
    """A heading with nothing under it is read as text, since a line in bold may as well state a fact."""
    above: list[Block] = []
    section: list[Block] = []
    for block, following in zip(blocks, [*blocks[1:], None], strict=False):
        is_empty = not following or (following.kind == "heading" and following.level <= block.level)
        if block.kind != "heading" or is_empty:
            section.append(block)
            continue
        yield tuple(heading.text for heading in above), section
        above = [*(heading for heading in above if heading.level < block.level), block]
        section = []
    yield tuple(heading.text for heading in above), section


def _pieces(block: Block, size: int) -> Iterator[str]:
    """Its lines. A long paragraph is cut between sentences, and a row of a table never."""
    if block.kind == "table":
        yield from (_row(block.header, row) for row in block.rows)
        return
    for line in filter(str.strip, block.text.split("\n")):
        if len(line) <= size:
            yield line
            continue
        parts = [(part, None) for one in sentences(line) for part in textwrap.wrap(one, 2 * size)]
        yield from (" ".join(text for text, _ in group) for group in _grouped(parts, size))


def _row(header: Sequence[str], row: Sequence[str]) -> str:
    """It names its columns, so that it can stand alone."""
    if not header:
        return (": " if len(row) == 2 else "; ").join(filter(None, row))
    return "; ".join(
        f"{name}: {cell}" if name else cell for name, cell in zip(header, row, strict=True) if cell
    )


def _grouped(lines: Sequence[tuple[str, int | None]], size: int) -> Iterator[list[tuple[str, int | None]]]:
    """Neighbours from one page that fit. A line that ends in a colon stays with what it introduces."""
    group: list[tuple[str, int | None]] = []
    length = 0
    for text, page in lines:
        is_full = group and (length + len(text) > size or page != group[0][1])
        if is_full and (not group[-1][0].endswith(":") or length > 2 * size):
            yield group
            group = []
            length = 0
        group.append((text, page))
        length += len(text) + 1
    if group:
        yield group
