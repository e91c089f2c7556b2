"""Markdown and plain text to blocks."""

import html
import re
from collections.abc import Iterator

from lxml.html.defs import empty_tags
from markdown_it import MarkdownIt

from studio.data.readers.documents import blocks
from studio.data.readers.documents.blocks import BULLET, MAX_NESTING, NUMBERING, SENTENCE_END, Block
from studio.data.readers.documents.markup import read_markup

_FRONT_MATTER = re.compile(r"---\n\w+:.{0,4000}?\n---\n", re.DOTALL)
_TAG = re.compile(r"<([a-z][\w-]*)>", re.IGNORECASE)
_UNDERLINE = re.compile(r"([=\-~*_])\1{2,}")
_HASHES = re.compile(r"(#{1,6}) +(.+)")
_ITEM = re.compile(rf"({BULLET.pattern}|{NUMBERING.pattern}) ")
_WRAPPED_CHARS = 50  # No program wraps lines at fewer.


def read_markdown(text: str, name: str) -> list[Block]:
    # It drops what is nested past its own limit, so ours has to come first.
    parser = MarkdownIt("commonmark", {"maxNesting": MAX_NESTING + 1}).enable(["table", "strikethrough"])
    front = _FRONT_MATTER.match(text)
    return read_markup(_with_placeholders(parser.render(text[front.end() if front else 0 :])), name)


def _with_placeholders(markup: str) -> str:
    """A tag that nothing closes is text, as in "Mail <name>"."""
    markup_tags = {*empty_tags, "p", "li", "tr", "td", "th", *re.findall(r"</([\w-]+)", markup.lower())}
    return _TAG.sub(lambda tag: tag[0] if tag[1].lower() in markup_tags else html.escape(tag[0]), markup)


def read_plain(text: str) -> list[Block]:
    paragraphs = (paragraph.strip().splitlines() for paragraph in re.split(r"\n\s*\n", text))
    return [block for lines in paragraphs for block in _blocks([" ".join(line.split()) for line in lines])]


def _blocks(lines: list[str]) -> Iterator[Block]:
    if len(lines) > 1 and _UNDERLINE.fullmatch(lines[1]):
        yield Block("heading", lines[0], 1 if lines[1][0] == "=" else 2)
        lines = lines[2:]
    elif lines and (marked := _HASHES.fullmatch(lines[0])):
        yield Block("heading", marked[2], len(marked[1]))
        lines = lines[1:]
    elif lines and lines[0].isupper() and blocks.could_be_heading(lines[0]):
        yield Block("heading", lines[0], 2)
        lines = lines[1:]
    paragraphs: list[list[str]] = []
    for line in lines:
        if paragraphs and _is_wrapped(paragraphs[-1][-1], line):
            paragraphs[-1].append(line)
        elif line and not _UNDERLINE.fullmatch(line):
            paragraphs.append([line])
    yield from (Block("paragraph", " ".join(paragraph)) for paragraph in paragraphs)


def _is_wrapped(line: str, following: str) -> bool:
    goes_on = len(line) >= _WRAPPED_CHARS or following[:1].islower()
    return goes_on and not SENTENCE_END.search(line[-8:]) and not _ITEM.match(following)
