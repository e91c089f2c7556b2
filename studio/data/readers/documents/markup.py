"""HTML to blocks. Word and Markdown come this way too, once their libraries have made HTML of them."""

import re
from collections.abc import Iterator
from contextlib import suppress

from lxml import etree, html
from lxml.html import HtmlElement

from studio.data.readers.documents import blocks
from studio.data.readers.documents.blocks import MAX_CELLS, MAX_NESTING, SUPERSCRIPTS, Block
from studio.errors import StudioError

_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_BOLD_LEVEL = 7
_CONTAINERS = {
    *("p", "div", "section", "article", "main", "aside", "header", "footer", "blockquote", "address", "form"),
    *("ul", "ol", "li", "dl", "dt", "dd", "figure", "figcaption", "details", "summary", "center", "hr"),
    *("table", "caption", "tr", "td", "th", "pre", *_HEADINGS),
}
_UNSEEN = (
    "//head | //script | //style | //template | //noscript | //svg | //iframe | //select | //textarea"
    " | //del | //s | //strike"
    " | //*[@hidden] | //*[contains(translate(@style, ' ', ''), 'display:none')]"
    " | //sup[.//a[starts-with(@href, '#')]]"  # the mark of a footnote
    " | //a[starts-with(@href, '#')][. = '¶' or . = '↑' or . = '#' or . = '↩' or . = '↩︎']"
)
_FURNITURE = (
    ".//nav | .//dialog | .//*[@aria-hidden = 'true']"
    " | .//*[@role = 'navigation' or @role = 'banner' or @role = 'contentinfo' or @role = 'search']"
    " | (.//header[not(.//h1)] | .//footer | .//aside)[not(ancestor::main | ancestor::article | ancestor::section)]"
)
_FURNITURE_NAME = re.compile(
    r"(site-?|page-?|main-?|top-?)?(nav|navbar|navigation|footer|sidebar|breadcrumbs?|toc|skip-link)"
    r"|cookie-?(banner|notice|consent|bar)",
    re.IGNORECASE,
)
_MOSTLY_LINKS = 0.9


def read_markup(text: str, name: str, *, is_web_page: bool = False) -> list[Block]:
    parser = html.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True)
    root = etree.fromstring(text.encode(errors="replace"), parser) if text.strip() else None
    if root is None:
        return []
    if root.xpath("/*" * (MAX_NESTING + 1)):
        raise blocks.too_deep(name)
    if fatal := parser.error_log.filter_from_fatals():  # The parser has stopped there.
        raise StudioError(f"{name} cannot be read past line {fatal[0].line}.", "Save it as plain text.")
    _drop(root.xpath(_UNSEEN))
    for raised in root.iter("sup"):
        raised.text = (raised.text or "").translate(SUPERSCRIPTS)
    if is_web_page:
        root = next(iter(root.xpath("//main | //*[@role = 'main']")), root)
        _drop(root.xpath(_FURNITURE))
        half = len(root.text_content()) / 2
        _drop([one for one in root.iterdescendants() if _is_furniture(one, half)])
    return _Flow(name).of(root)


def _drop(elements: list[HtmlElement]) -> None:
    for element in elements:
        if element.getparent() is not None:
            element.drop_tree()


def _is_furniture(element: HtmlElement, most_chars: float) -> bool:
    """By its name, or because it is nothing but links. What holds most of the page is the page."""
    is_titled = element.tag == "section" or element.tag in _HEADINGS  # Its id is made from its title.
    if any(map(_FURNITURE_NAME.fullmatch, [*element.classes, "" if is_titled else element.get("id", "")])):
        return len(element.text_content()) < most_chars
    if element.tag not in ("ul", "ol", "div", "p") or len(links := element.findall(".//a[@href]")) < 2:
        return False
    letters = sum(map(str.isalnum, element.text_content()))
    linked = sum(sum(map(str.isalnum, link.text_content())) for link in links)
    return linked >= _MOSTLY_LINKS * letters


class _Flow:
    """Text runs on until an element that starts a block."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._blocks: list[Block] = []
        self._pieces: list[str] = []
        self._is_bold = True  # whether all the pieces are
        self._marker = ""  # of the list item that has begun

    def of(self, root: HtmlElement) -> list[Block]:
        self._inside(root, is_bold=False)
        self._end_paragraph()
        return self._blocks

    def _inside(self, element: HtmlElement, is_bold: bool) -> None:
        self._write(element.text, is_bold)
        number = _number(element, "start")
        for child in element:
            if child.tag == "li":
                self._end_paragraph()
                self._marker = f"{number}. " if element.tag == "ol" else "- "
                number += 1
            self._visit(child, is_bold)
            self._write(child.tail, is_bold)

    def _visit(self, element: HtmlElement, is_bold: bool) -> None:
        tag = element.tag
        if tag == "br":
            self._end_paragraph()
            return
        if tag not in _CONTAINERS:
            self._inside(element, is_bold or tag in ("b", "strong"))
            return
        self._end_paragraph()
        if tag in _HEADINGS:
            level = 0 if "title" in element.classes and tag == "h1" else _HEADINGS[tag]
            self._add(Block("heading", _text(element), level))
        elif tag == "pre":
            self._add(Block("code", element.text_content().strip("\n").rstrip()))
        elif tag == "table" and _holds_data(element):
            self._add(Block("paragraph", " ".join(map(_text, element.findall("caption")))))
            self._add(self._table(element))
        else:
            self._inside(element, is_bold)
            self._end_paragraph()
        if tag == "li":
            self._marker = ""

    def _write(self, text: str | None, is_bold: bool) -> None:
        if text:
            self._pieces.append(text)
            self._is_bold &= is_bold or text.isspace()

    def _end_paragraph(self) -> None:
        text = _tidy("".join(self._pieces))
        # Many people make their headings with the Bold button.
        if text and self._is_bold and not self._marker and blocks.could_be_heading(text):
            self._add(Block("heading", text, _BOLD_LEVEL))
        elif text:
            self._add(Block("paragraph", self._marker + text))
        self._pieces = []
        self._is_bold = True

    def _add(self, block: Block) -> None:
        if block.text or block.rows:
            self._blocks.append(block)
            self._marker = ""

    def _table(self, element: HtmlElement) -> Block:
        """As in a spreadsheet, a merged cell gives its text to each of its rows, in its first column only."""
        rows = list(_rows(element))
        grid: list[dict[int, str]] = [{} for _ in rows]
        cells = 0
        for top, row in enumerate(rows):
            left = 0
            for cell in row:
                while left in grid[top]:
                    left += 1
                width = _number(cell, "colspan")
                covered = grid[top : top + _number(cell, "rowspan")]
                cells += width * len(covered)
                if max(cells, (left + width) * len(rows)) > MAX_CELLS:
                    cause = f"{self._name} has a table of over the limit of {MAX_CELLS:,} cells."
                    raise StudioError(cause, "Split the table.")
                texts = dict.fromkeys(range(left, left + width), "") | {left: _text(cell)}
                for line in covered:
                    line |= texts
        lines = [[line.get(column, "") for column in range(max(line) + 1)] for line in grid]
        # A title across the whole table is not its header.
        while len(rows) > 2 and len(rows[0]) == 1:
            rows.pop(0)
            self._add(Block("paragraph", lines.pop(0)[0]))
        is_headed = all(map(_is_set_apart, rows[0])) and not all(map(_is_set_apart, rows[-1]))
        return blocks.table(lines, is_headed=is_headed)


def _rows(element: HtmlElement) -> Iterator[list[HtmlElement]]:
    return filter(None, (row.xpath("td | th") for row in element.xpath("tr | */tr")))


def _holds_data(element: HtmlElement) -> bool:
    """Otherwise it only lays out the page."""
    has_columns = any(len(row) > 1 for row in _rows(element))
    return has_columns and not element.xpath(".//table | .//td//h1 | .//td//h2 | .//td//h3")


def _is_set_apart(cell: HtmlElement) -> bool:
    bold = "".join(cell.xpath(".//text()[ancestor::b or ancestor::strong]"))
    return cell.tag == "th" or "".join(bold.split()) == "".join(cell.text_content().split())


def _number(element: HtmlElement, attribute: str) -> int:
    with suppress(ValueError):
        return max(1, int(element.get(attribute, "1")))
    return 1


def _text(element: HtmlElement) -> str:
    """All of it on one line, with a space where a block ends."""
    for inner in element.iterdescendants("br", *_CONTAINERS):
        inner.text = f" {inner.text or ''}"
        inner.tail = f" {inner.tail or ''}"
    return _tidy(element.text_content())


def _tidy(text: str) -> str:
    return " ".join(text.replace("\xad", "").replace("\u200b", "").split())
