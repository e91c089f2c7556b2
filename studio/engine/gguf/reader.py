"""The config and the tokenizer of a GGUF file. Its weights are dequantized by transformers.

transformers reads only some of a file's metadata: it loses RoPE scaling, soft caps, window patterns and
some tokenizers' rules. For the families that Whetstone writes, all of that is read here instead.
"""

import functools
from dataclasses import dataclass
from pathlib import Path

import gguf
import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from studio.engine import compat
from studio.engine.gguf import hyperparameters, vocabulary
from studio.engine.gguf.writer import Metadata
from studio.errors import StudioError

compat.silence_gguf_progress()


@dataclass(frozen=True)
class _Header:
    metadata: Metadata
    names: set[str]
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
    return _Header(metadata, {tensor.name for tensor in reader.tensors}, rope)


def read_config(path: Path) -> PreTrainedConfig:
    header = _header(path)
    config = hyperparameters.rebuild(header.metadata, header.names, header.rope)
    return config or AutoConfig.from_pretrained(path.parent, gguf_file=path.name, trust_remote_code=False)


def read_tokenizer(path: Path) -> PreTrainedTokenizerBase:
    try:
        tokenizer = vocabulary.rebuild(_header(path).metadata)
        if tokenizer is None:
            return AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name, trust_remote_code=False)
    except (ValueError, KeyError, IndexError):
        raise _refusal(path, "has a tokenizer that cannot be read", "Use the model's safetensors.") from None
    return tokenizer
