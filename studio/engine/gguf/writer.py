"""Writes a GGUF file whose tensors arrive a few rows at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol, cast

import gguf
import numpy as np
from gguf import GGUFValueType

# A file's header. Each key has its own type: a number, a string, a flag or a list.
Metadata = dict[str, Any]


@dataclass(frozen=True)
class Rows:
    """Stands in for an array: the writer asks a tensor only for these two."""

    nbytes: int
    pieces: Iterable[np.ndarray]

    def tofile(self, file: BinaryIO) -> None:
        for rows in self.pieces:
            # numpy's own writing would hide a full disk's errno.
            file.write(np.ascontiguousarray(rows).data)


class TensorWriter(Protocol):
    def write_tensor_data(self, tensor: np.ndarray | Rows) -> None: ...


@contextmanager
def gguf_file(
    path: Path,
    architecture: str,
    metadata: Metadata,
    tensors: Mapping[str, tuple[Sequence[int], gguf.GGMLQuantizationType]],
) -> Iterator[TensorWriter]:
    """Writes the header, and yields a writer whose `write_tensor_data` takes `tensors` in order."""
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        for key, value in metadata.items():
            if value is not None and value != []:
                kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        for name, (shape, stored) in tensors.items():
            size = int(np.prod(gguf.quant_shape_to_byte_shape(shape, stored), dtype=np.int64))
            writer.add_tensor_info(name, shape, np.dtype(np.float32), size, stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        yield cast(TensorWriter, writer)
