"""Clients of `whetstone serve` on the loopback address: all at once, and then one after another.

    python -m benchmarks.serving runs/support --data tickets.csv --column text

Each way gets a new server, so that neither finds the other's prompts in the cache.
"""

import argparse
import csv
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
from openai import OpenAI


class Reply(NamedTuple):
    text: str
    tokens: int
    first_s: float


@contextmanager
def serving(source: str, clients: int) -> Iterator[tuple[OpenAI, psutil.Process]]:
    options = ["--port", "0", "--name", "model", "--parallel", str(clients)]
    command = [sys.executable, "-m", "studio", "serve", source, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            yield OpenAI(base_url=url, api_key="none", max_retries=0), psutil.Process(server.pid)
        finally:
            server.terminate()


def ask(client: OpenAI, max_tokens: int, prompt: str) -> Reply:
    start = time.perf_counter()
    chunks = client.chat.completions.create(
        model="model",
        messages=[{"role": "user", "content": prompt}],
        temperature=0,
        max_tokens=max_tokens,
        stream=True,
        stream_options={"include_usage": True},
    )
    text = ""
    first_s = 0.0
    for chunk in chunks:
        if not text:
            first_s = time.perf_counter() - start
        text += "".join(choice.delta.content or "" for choice in chunk.choices)
    return Reply(text, chunk.usage.completion_tokens, first_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--data", type=Path, required=True, help="a CSV file with a prompt in each row")
    parser.add_argument("--column", default="text")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=32)
    args = parser.parse_args()
    with args.data.open(encoding="utf-8", newline="") as file:
        warm_up, *prompts = [row[args.column] for row in csv.DictReader(file)][: args.clients + 1]
    answers = []
    for at_once in (args.clients, 1):
        with serving(args.source, args.clients) as (client, server), ThreadPoolExecutor(at_once) as threads:
            ask(client, args.max_tokens, warm_up)
            cpu_before = sum(server.cpu_times()[:2])
            start = time.perf_counter()
            replies = list(threads.map(partial(ask, client, args.max_tokens), prompts))
            seconds = time.perf_counter() - start
            cpu_seconds = sum(server.cpu_times()[:2]) - cpu_before
        tokens = sum(reply.tokens for reply in replies)
        first = statistics.median(reply.first_s for reply in replies)
        print(
            f"{at_once:3} at once: {len(replies)} answers and {tokens:,} tokens in {seconds:.1f} s, "
            f"{tokens / seconds:.0f} tokens/s, median first text after {first:.2f} s, "
            f"{cpu_seconds:.1f} s of the server's CPU time"
        )
        answers.append([reply.text for reply in replies])
    same = sum(together == alone for together, alone in zip(*answers, strict=True))
    print(f"{same} of {len(prompts)} answers are the same both ways")


if __name__ == "__main__":
    main()
