"""Time and memory to preview and to prepare a large JSONL file.

    python benchmarks/data.py 4 16 1024

The sizes are in MB. The file is generated: questions and answers of seeded random English words.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from studio import files
from studio.config import DataConfig
from studio.data.dataset import Dataset
from studio.engine.model.loader import load_tokenizer
from studio.engine.text.corpus import prepare
from studio.engine.text.encoder import Encoder
from studio.events import Monitor
from studio.models.lookup import resolve


def write_rows(path: Path, size: int, words_a_row: int, tokenizer: Any) -> None:
    tokens = tokenizer.convert_ids_to_tokens(list(range(20_000)))
    words = [token[1:] for token in tokens if token[0] == "Ġ" and token[1:].isalpha() and token.isprintable()]
    random = np.random.default_rng(0)
    weights = 1 / np.arange(10, len(words) + 10)
    sentences = [" ".join(row) + "." for row in random.choice(words, (50_000, 10), p=weights / weights.sum())]
    with path.open("w", encoding="utf-8") as file:
        written = 0
        while written < size:
            picked = [sentences[n] for n in random.integers(len(sentences), size=max(2, words_a_row // 10))]
            cut = len(picked) // 4 + 1
            row = {"prompt": " ".join(picked[:cut]), "completion": " ".join(picked[cut:]) or "Yes."}
            written += file.write(json.dumps(row) + "\n")


def timed(name: str, work: Callable[[], Any]) -> Any:
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"  {name:14}{wall:8.2f} s {cpu:8.2f} CPU-s   peak {files.format_bytes(peak)}", flush=True)
    return result


def measure(megabytes: int, words_a_row: int, encoder: Encoder) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WHETSTONE_HOME"] = folder
        path = Path(folder, "rows.jsonl")
        write_rows(path, megabytes * 2**20, words_a_row, encoder.tokenizer)
        data = DataConfig(path=str(path))
        print(f"{megabytes} MB", flush=True)
        timed("preview", lambda: Dataset.open(data, Monitor(), limit=1000))
        rows = timed("read", lambda: len(Dataset.open(data, Monitor())))
        for name in ("tokenize", "second run"):
            total = timed(
                name, lambda: prepare(data, encoder, Monitor(), pairs=False, seed=0).train.lengths.sum()
            )
        cache = files.format_bytes(files.folder_size(Path(folder, "cache")))
        print(f"  {rows:,} rows, {total:,} training tokens, {cache} of cache", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--words", type=int, default=350, help="in each row")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    encoder = Encoder(load_tokenizer(resolve(args.model, Monitor(), weights=False)), 2048)
    for size in args.sizes:
        measure(size, args.words, encoder)


if __name__ == "__main__":
    main()
