"""PDF, Word, HTML, Markdown and text, as headings, paragraphs and tables. Each library is imported on first use."""

import io
import json
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Literal

import xxhash

from studio import files
from studio.data.cache import cached
from studio.data.readers import text
from studio.data.readers.documents import blocks
from studio.data.readers.documents.blocks import MAX_FILE_BYTES, MAX_MARKUP_BYTES, Block
from studio.data.sources.splits import MARKDOWN_SUFFIXES, WEB_SUFFIXES, suffix_of
from studio.errors import Cancelled, StudioError
from studio.events import Monitor

Format = Literal["pdf", "word", "html", "markdown", "text"]
FORMAT_VERSION = 2
_STORED = "document.json"
_ZIP = b"PK\x03\x04"
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"


@dataclass(frozen=True)
class Reading:
    """`warnings` say what could not be read."""

    blocks: tuple[Block, ...]
    warnings: tuple[str, ...] = ()


def binary_format(stream: IO[bytes], start: bytes, name: str) -> Format | None:
    """None for what is neither a PDF nor a Word file."""
    if start.lstrip().startswith(b"%PDF"):
        return "pdf"
    if start.startswith(_OLD_OFFICE) and suffix_of(name) == ".docx" and not _has(start, "WordDocument"):
        raise StudioError(f"{name} is locked with a password.", "Save a copy without one.")
    if start.startswith(_OLD_OFFICE) and suffix_of(name) in (".doc", ".docx"):
        raise StudioError(f"{name} is in Word's old format.", "Save it as .docx or PDF.")
    if start.startswith(_ZIP) and any(
        part.startswith("word/") for part in zipfile.ZipFile(stream).namelist()
    ):
        return "word"
    return None


def _has(start: bytes, stream_name: str) -> bool:
    return stream_name.encode("utf-16-le") in start


def text_format(name: str) -> Format:
    suffix = suffix_of(name)
    return "html" if suffix in WEB_SUFFIXES else "markdown" if suffix in MARKDOWN_SUFFIXES else "text"


def read_document(stream: IO[bytes], name: str, format: Format, encoding: str, monitor: Monitor) -> Reading:
    """It is kept in the cache, since a PDF takes a while, and a preview reads as much as a run does."""
    limit = MAX_FILE_BYTES if format in ("pdf", "word") else MAX_MARKUP_BYTES
    stream.seek(0)
    content = stream.read(limit + 1)
    if len(content) > limit:
        raise StudioError(
            f"{name} is over the limit of {files.format_bytes(limit)}.", "Split it into smaller files."
        )

    def build(folder: Path) -> None:
        reading = _read(content, name, format, encoding, monitor)
        (folder / _STORED).write_text(json.dumps(asdict(reading)), encoding="ascii")

    identity = (_STORED, FORMAT_VERSION, format, encoding, xxhash.xxh3_128_hexdigest(content))
    return files.read_record(cached(identity, build, monitor, "text") / _STORED, Reading, FORMAT_VERSION)


def _read(content: bytes, name: str, format: Format, encoding: str, monitor: Monitor) -> Reading:
    try:
        found, warnings = _blocks(content, name, format, encoding, monitor)
    except (StudioError, Cancelled, UnicodeError, ImportError, MemoryError):
        raise
    except Exception as error:  # The libraries fail in any way on a broken file.
        raise StudioError(
            f"{name} is damaged or incomplete: {error!s:.200}.", "Save or download it again."
        ) from None
    if not found:
        remedy = "If a browser fills it in with a script, print it to PDF there." * (format == "html")
        raise StudioError(f"{name} has no text.", remedy or "Choose another file.")
    return Reading(tuple(blocks.without_contents(found)), tuple(warnings))


def _blocks(
    content: bytes, name: str, format: Format, encoding: str, monitor: Monitor
) -> tuple[list[Block], list[str]]:
    if format == "pdf":
        from studio.data.readers.documents.pdf import read_pdf

        return read_pdf(content, name, monitor)
    if format == "word":
        from studio.data.readers.documents.word import read_word

        return read_word(content, name), []
    from studio.data.readers.documents import markup, prose

    decoded = text.open_text(io.BytesIO(content), encoding).read().replace("\0", "")
    readable = decoded.encode(errors="ignore").decode()
    strays = len(decoded) - len(readable)
    warnings = [f"Left out: {strays:,} of its bytes, which are not valid {encoding}."] if strays else []
    if format == "html":
        return markup.read_markup(readable, name, is_web_page=True), warnings
    return prose.read_markdown(readable, name) if format == "markdown" else prose.read_plain(
        readable
    ), warnings
