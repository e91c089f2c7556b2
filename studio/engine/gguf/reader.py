"""The config, the tokenizer and the weights of a GGUF file, by the record that would write it.

transformers reads the files of other families. It loses RoPE scaling, soft caps, window patterns and some
tokenizers' rules.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from studio.engine import compat
from studio.engine.gguf import hyperparameters, vocabulary
from studio.engine.gguf.tensor_map import HEAD, TensorMap
from studio.engine.gguf.writer import Metadata
from studio.errors import StudioError
from studio.events import Monitor
from studio.models.architectures.record import Shape

compat.silence_gguf_progress()


_ELEMENTS_AT_ONCE = 2**22


@dataclass(frozen=True)
class _Stored:
    """Where a tensor is in the file. A mapping would keep the file from being replaced on Windows."""

    shape: Shape
    kind: gguf.GGMLQuantizationType
    offset: int

    def pieces(self, path: Path) -> Iterator[torch.Tensor]:
        """A few rows at a time, in fp32."""
        *_, row_bytes = gguf.quant_shape_to_byte_shape(self.shape, self.kind)
        rows = math.prod(self.shape[:-1])
        step = max(1, _ELEMENTS_AT_ONCE // self.shape[-1])
        for start in range(0, rows, step):
            count = min(step, rows - start) * row_bytes
            data = np.fromfile(path, np.uint8, count, offset=self.offset + start * row_bytes)
            yield torch.from_numpy(gguf.dequantize(data.reshape(-1, row_bytes), self.kind))


@dataclass(frozen=True)
class _Header:
    metadata: Metadata
    tensors: dict[str, _Stored]
    rope: dict[str, torch.Tensor]


def _refusal(path: Path, problem: str, remedy: str) -> StudioError:
    return StudioError(f"{path} {problem}.", remedy, field="model")


def _header(path: Path) -> _Header:
    stat = path.stat()
    return _read_header(path, stat.st_size, stat.st_mtime_ns)


@functools.lru_cache(1)  # A large vocabulary takes seconds to read.
def _read_header(path: Path, _size: int, _modified: int) -> _Header:
    try:
        reader = gguf.GGUFReader(path)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
    except (ValueError, IndexError, KeyError, OverflowError, RecursionError):
        raise _refusal(path, "is not a whole GGUF file", "Copy or download it again.") from None
    if metadata.get("split.count", 1) > 1:
        raise _refusal(
            path, "is one part of a split model", "Join the parts with `llama-gguf-split --merge`."
        )
    if not {"general.architecture", "tokenizer.ggml.tokens"} <= metadata.keys():
        raise _refusal(
            path, "is not a whole language model", "For a GGUF adapter, use the run that it came from."
        )
    rope = {t.name: torch.tensor(t.data) for t in reader.tensors if t.name in hyperparameters.ROPE_TENSORS}
    tensors = {
        t.name: _Stored(tuple(reversed(t.shape.tolist())), t.tensor_type, int(t.data_offset))
        for t in reader.tensors
    }
    return _Header(metadata, tensors, rope)


def has_record(path: Path) -> bool:
    return hyperparameters.has_record(_header(path).metadata)


def _unlike(path: Path, problem: str) -> StudioError:
    remedy = "Use the model's safetensors, or a file from llama.cpp's converter."
    return _refusal(path, f"is not laid out as its architecture usually is: {problem}", remedy)


def read_config(path: Path) -> PreTrainedConfig:
    if not has_record(path):
        return AutoConfig.from_pretrained(path.parent, gguf_file=path.name, trust_remote_code=False)
    header = _header(path)
    shapes = {name: stored.shape for name, stored in header.tensors.items()}
    try:
        return hyperparameters.rebuild(header.metadata, shapes, header.rope)
    except KeyError as missing:
        raise _unlike(path, f"it lacks {missing.args[0]}") from None


def read_weights(
    path: Path, skeleton: PreTrainedModel, dtype: torch.dtype, monitor: Monitor
) -> dict[str, torch.Tensor]:
    """The state of the model that `read_config` describes, in floating point."""
    tensors = _header(path).tensors
    wanted = skeleton.state_dict()
    state: dict[str, torch.Tensor] = {}
    for entry in TensorMap(skeleton, tied=HEAD not in tensors).entries:
        monitor.check()
        stored = tensors.get(entry.name)
        if not stored:
            raise _unlike(path, f"it lacks {entry.name}")
        if [size for size in stored.shape if size > 1] != [size for size in entry.shape if size > 1]:
            raise _unlike(path, f"{entry.name} has the shape {list(stored.shape)}")
        # Norms and decays are changed on the way back, which needs all their bits.
        exact = stored.kind == gguf.GGMLQuantizationType.F32
        values = torch.empty(entry.shape, dtype=torch.float32 if exact else dtype)
        start = 0
        for piece in stored.pieces(path):
            values.view(-1)[start : start + piece.numel()] = piece.flatten()
            start += piece.numel()
        if entry.is_unchanged:  # A copy of the largest tables would take gigabytes.
            state[entry.path] = values
            continue
        if entry.path not in state:
            state[entry.path] = torch.empty(wanted[entry.path].shape, dtype=values.dtype)
        entry.restore(state[entry.path], values)
    return state


def read_tokenizer(path: Path) -> PreTrainedTokenizerBase:
    try:
        tokenizer = vocabulary.rebuild(_header(path).metadata)
        if tokenizer is None:
            return AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name, trust_remote_code=False)
    except (ValueError, KeyError, IndexError):
        raise _refusal(path, "has a tokenizer that cannot be read", "Use the model's safetensors.") from None
    return tokenizer
