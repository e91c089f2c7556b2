"""Tells one model's files from any other's, wherever they lie."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from studio import checksums
from studio.events import Monitor
from studio.models.source import Adapter, Source

SAMPLED = "sampled:"
# Keys of config.json that say nothing about what the model computes
_BOOKKEEPING = ("transformers_version", "_name_or_path", "use_cache")


def of(source: Source, adapter: Adapter | None, monitor: Monitor) -> str:
    """Covers every byte of the weights, and the config."""
    paths = _files(source, adapter)
    total = sum(path.stat().st_size for path in paths)
    done = 0

    def on_read(size: int) -> None:
        nonlocal done
        done += size
        monitor.progress(f"Reading {Path(source.name).name}", done, total, "bytes")

    config = {key: value for key, value in source.config().items() if key not in _BOOKKEEPING}
    parts = [config, *(checksums.checksum(path, on_read) for path in paths)]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def sampled(source: Source, adapter: Adapter | None) -> str:
    """What version 1 of a checkpoint holds: 64 samples of each file."""
    digest = hashlib.sha256()
    for path in _files(source, adapter):
        size = path.stat().st_size
        with path.open("rb") as file:
            for place in range(64):
                file.seek(size * place // 64)
                digest.update(file.read(4096))
    return SAMPLED + digest.hexdigest()


def matches(expected: str, source: Source, adapter: Adapter | None, monitor: Monitor) -> bool:
    if expected.startswith(SAMPLED):
        return sampled(source, adapter) == expected
    return of(source, adapter, monitor) == expected


def _files(source: Source, adapter: Adapter | None) -> Sequence[Path]:
    return [*source.weight_files(), adapter.weights_file] if adapter else source.weight_files()
