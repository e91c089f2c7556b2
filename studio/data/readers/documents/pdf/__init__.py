"""A PDF has letters and their places, and nothing else. The modules here work out the rest."""

import io
import logging
import zlib

import pdfplumber
from pdfminer.pdfdocument import PDFEncryptionError
from pdfminer.pdftypes import PDFStream, dict_value, resolve1
from pdfplumber.page import Page as PlumbedPage
from pdfplumber.utils.exceptions import PdfminerException

from studio.data.readers.documents.blocks import MAX_PAGES, Block
from studio.data.readers.documents.pdf.pages import UNMAPPED, Page, read_page
from studio.data.readers.documents.pdf.structure import blocks_of
from studio.data.rows import listed
from studio.errors import StudioError
from studio.events import Monitor
from studio.files import format_bytes

MAX_PAGE_BYTES = 16 * 2**20  # of the instructions that draw one page, unpacked
_STAMP_CHARS = 60  # A scanner may print its name or the page's number over the picture.
_MOST_UNMAPPED = 0.2  # of the words
_OCR = "Run it through text recognition (OCR), as with `ocrmypdf`, or use the file that it was made from."

logging.getLogger("pdfminer").setLevel(logging.ERROR)  # It remarks on every odd font and colour.


def read_pdf(content: bytes, name: str, monitor: Monitor) -> tuple[list[Block], list[str]]:
    """The blocks, and warnings of the pages that are not read."""
    pages = _pages(content, name, monitor)
    scans = [str(page.number) for page in pages if _is_scan(page)]
    sideways = [str(page.number) for page in pages if page.is_sideways]
    if len(sideways) == len(pages):
        raise StudioError(f"The text of {name} is set sideways.", "Turn its pages upright, and save a copy.")
    if not any(page.lines and not _is_scan(page) for page in pages):
        raise StudioError(f"{name} is scanned: its pages are pictures, with no text to read.", _OCR)
    words = [word.text for page in pages for line in page.lines for word in line.words]
    if sum(bool(UNMAPPED.search(word)) for word in words) > _MOST_UNMAPPED * len(words):
        raise StudioError(
            f"The text of {name} cannot be read: its fonts do not say which letters they draw.", _OCR
        )
    return blocks_of(pages), [
        f"Not read, being {why}: page{'s' * (len(numbers) > 1)} {listed(numbers, 8)}."
        for why, numbers in (("scanned or only pictures", scans), ("set sideways", sideways))
        if numbers
    ]


def _is_scan(page: Page) -> bool:
    return page.has_pictures and sum(len(line.text) for line in page.lines) < _STAMP_CHARS


def _pages(content: bytes, name: str, monitor: Monitor) -> list[Page]:
    try:
        document = pdfplumber.open(io.BytesIO(content))
    except PdfminerException as error:
        if isinstance(error.args[0], PDFEncryptionError):
            raise StudioError(f"{name} is locked with a password.", "Save a copy without one.") from None
        raise
    with document:
        count = resolve1(dict_value(document.doc.catalog.get("Pages")).get("Count", 0))
        if count > MAX_PAGES or len(document.pages) > MAX_PAGES:
            raise StudioError(
                f"{name} has over the limit of {MAX_PAGES:,} pages.", "Split it into smaller files."
            )
        if not document.pages:
            raise ValueError("it has no pages")
        pages: list[Page] = []
        for page in document.pages:
            monitor.progress(f"Reading {name}", len(pages), len(document.pages), "pages")
            if _unpacked_bytes(page) > MAX_PAGE_BYTES:
                raise StudioError(
                    f"Page {page.page_number} of {name} unpacks to over the limit of {format_bytes(MAX_PAGE_BYTES)}.",
                    "Save a copy without that page.",
                )
            pages.append(read_page(page))
            page.close()
        return pages


def _unpacked_bytes(page: PlumbedPage) -> int:
    """Of its contents and its drawings, but not its pictures. Counting stops just past the limit."""
    drawings = dict_value((page.page_obj.resources or {}).get("XObject", {})).values()
    size = 0
    for stream in map(resolve1, [*page.page_obj.contents, *drawings]):
        if not isinstance(stream, PDFStream) or "Width" in stream or size > MAX_PAGE_BYTES:
            continue
        packed = stream.get_rawdata() or b""
        try:
            size += len(zlib.decompressobj().decompress(packed, MAX_PAGE_BYTES + 1))
        except zlib.error:  # It is not packed that way.
            size += len(packed)
    return size
