"""Word's .docx, by mammoth. That leaves out headers, footers and comments, and accepts tracked changes."""

import io
import zipfile

import mammoth

from studio.data.readers.documents import blocks
from studio.data.readers.documents.blocks import MAX_MARKUP_BYTES, Block
from studio.data.readers.documents.markup import read_markup

_STYLES = """
p[style-name='Title'] => h1.title:fresh
p[style-name^='toc '] => !
p[style-name='TOC Heading'] => !
p[style-name='Source Code'] => pre:separator('\\n')
"""


def read_word(content: bytes, name: str) -> list[Block]:
    parts = zipfile.ZipFile(io.BytesIO(content)).infolist()
    unpacked = sum(part.file_size for part in parts if part.filename.endswith((".xml", ".rels")))
    blocks.require_size(name, unpacked, MAX_MARKUP_BYTES, "unpacks to")
    try:
        converted = mammoth.convert_to_html(
            io.BytesIO(content),
            style_map=_STYLES,
            include_embedded_style_map=False,
            convert_image=lambda image: [],
        )
    except RecursionError:
        raise blocks.too_deep(name) from None
    return read_markup(converted.value, name)
