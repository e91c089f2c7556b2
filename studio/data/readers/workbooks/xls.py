"""Excel's old .xls. A sheet has at most 65,536 rows, and xlrd loads the file whole."""

import io
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from studio.data.readers.grid import error_cell
from studio.data.readers.workbooks.formats import built_in, number_cell
from studio.data.readers.workbooks.sheet import Merge, Sheet, SheetRow
from studio.data.rows import MAX_DOCUMENT_BYTES
from studio.data.typed import boolean_cell
from studio.errors import StudioError


def sheets(stream: IO[bytes], name: str) -> list[Sheet]:
    import xlrd

    stream.seek(0)
    contents = stream.read(MAX_DOCUMENT_BYTES + 1)
    if len(contents) > MAX_DOCUMENT_BYTES:
        raise StudioError(
            f"{name} is over the limit of {MAX_DOCUMENT_BYTES // 2**20} MB for .xls.",
            "Save it as .xlsx or CSV.",
        )
    try:
        book = xlrd.open_workbook(
            file_contents=contents, formatting_info=True, ragged_rows=True, logfile=io.StringIO()
        )
    except (xlrd.XLRDError, xlrd.compdoc.CompDocError, struct.error, LookupError, AssertionError):
        raise StudioError(
            f"{name} is an Office file that is protected by a password, damaged, or no workbook.",
            "Save it as .xlsx or CSV, without a password.",
        ) from None
    return [
        Sheet(sheet.name, bool(sheet.visibility), partial(_rows, sheet), _hidden_columns(sheet))
        for sheet in book.sheets()
    ]


def _hidden_columns(sheet: Any) -> list[range]:
    return [range(column, column + 1) for column, about in sheet.colinfo_map.items() if about.hidden]


def _rows(sheet: Any) -> Iterator[SheetRow]:
    merges = defaultdict(list)
    for top, below, left, beyond in sheet.merged_cells:
        merges[top].append(Merge(left, beyond - 1, below))
    for index in range(sheet.nrows):
        texts = (_cell(cell, sheet.book) for cell in sheet.row(index))
        if cells := {column: text for column, text in enumerate(texts) if text.strip()}:
            hidden = index in sheet.rowinfo_map and bool(sheet.rowinfo_map[index].hidden)
            yield SheetRow(index + 1, cells, hidden, merges.get(index, ()))


def _cell(cell: Any, book: Any) -> str:
    import xlrd

    match cell.ctype:
        case xlrd.XL_CELL_NUMBER | xlrd.XL_CELL_DATE:
            key = book.xf_list[cell.xf_index].format_key
            return number_cell(
                cell.value, book.format_map[key].format_str or built_in(key), bool(book.datemode)
            )
        case xlrd.XL_CELL_BOOLEAN:
            return boolean_cell(bool(cell.value))
        case xlrd.XL_CELL_ERROR:
            return error_cell(xlrd.error_text_from_code.get(cell.value, "#N/A"))
    return re.sub(r"\r\n?", "\n", cell.value)
