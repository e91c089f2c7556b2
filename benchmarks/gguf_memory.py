"""The memory and CPU time that writing a GGUF file takes. Linux only.

    python benchmarks/gguf_memory.py SOURCE [--quant Q4_K_M] [--data FILE]

Memory is the peak of the process's own pages, sampled every 5 ms, above what it held as the model began to
load. The model's mapped file doesn't count: the system can drop those pages at any time.
"""

import argparse
import tempfile
import threading
import time

import psutil

from studio import jobs
from studio.config.export import ExportConfig
from studio.events import Event, Monitor, Progress
from studio.files import format_bytes
from studio.models.lookup import resolve


def own_pages() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--quant", default="Q4_K_M")
    parser.add_argument("--data", help="fit the rounding to this file")
    args = parser.parse_args()
    samples: list[int] = []
    started: list[float] = []

    def sample() -> None:
        while True:
            time.sleep(0.005)
            samples.append(own_pages())

    def listen(event: Event) -> None:
        if isinstance(event, Progress) and event.label.startswith("Loading") and not started:
            samples.append(own_pages())
            started.append(time.thread_time())
            threading.Thread(target=sample, daemon=True).start()

    with tempfile.TemporaryDirectory() as out:
        settings = {"source": args.source, "format": "gguf", "quants": args.quant, "out": out, "check": False}
        settings |= {"data": args.data, "weighting": bool(args.data), "device": "cpu"}
        jobs.export(ExportConfig.parse(settings), Monitor(listen))
    size = sum(path.stat().st_size for path in resolve(args.source, Monitor()).weight_files())
    extra, seconds = max(samples) - samples[0], time.thread_time() - started[0]
    print(
        f"model {format_bytes(size)}, extra {format_bytes(extra)} ({extra / size:.0%}), {seconds:.0f} CPU-seconds"
    )


if __name__ == "__main__":
    main()
