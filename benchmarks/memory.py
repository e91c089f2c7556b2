"""The planner's estimates against the peak of GPU memory in tensors, and QLoRA under a cap.

python -m benchmarks.memory --data alpaca.json --pairs pairs.jsonl --text any.txt
python -m benchmarks.memory --data alpaca.json --shape qwen3.5-4b --set tuning.base_bits=4
python -m benchmarks.memory --text any.txt --capped gemma4-e4b
python -m benchmarks.memory --data alpaca.json --streamed 8b
python -m benchmarks.memory --text any.txt --longest 80000
"""

import argparse
import json
import tempfile
import tomllib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks.shapes import model_folder, with_context
from benchmarks.speed_arms import go_bare
from studio import jobs
from studio.config import RunConfig
from studio.engine import hardware
from studio.events import Event, Log, Monitor, Step
from studio.planning.memory import RUNTIME

STEPS = 6
CHECKPOINTING = {"training.gradient_checkpointing": True}
CAPS = {"8b": 8, "gemma4-e4b": 8, "qwen3.5-9b": 12, "gpt-oss-20b": 16, "qwen3-30b": 24}  # GiB
STREAMED_CAPS = {"8b": 4, "gemma3-27b": 12}  # less than their weights in 4 bits
LONG_CAP = 24
WARM_UP = 2  # steps
QLORA = {"tuning.base_bits": 4}
SETTINGS = [
    ("1b", "data", {}),
    ("1b", "data", {"training.micro_batch_tokens": 2048}),
    ("1b", "data", CHECKPOINTING),
    ("1b", "data", {"tuning.base_bits": 4}),
    ("1b", "data", {"tuning.base_bits": 8, "tuning.rank": 64, "training.batch_size": 8}),
    ("1b", "data", {"tuning.dropout": 0.05}),
    ("1b", "data", {"tuning.kind": "dora", "training.micro_batch_tokens": 4096}),
    ("1b", "data", {"tuning.kind": "full"}),
    ("1b", "data", {"tuning.kind": "full", "training.optimizer": "adamw_8bit"}),
    ("1b", "data", {"training.streamed_blocks": 12, "training.offload_activations": True}),
    ("1b", "data", {"training.precision": "fp32", "training.batch_size": 8}),
    ("1b", "pairs", {"objective.kind": "dpo", "training.batch_size": 8}),
    ("qwen3-0.6b", "text", {"data.max_length": 4096, "training.batch_size": 2}),
    ("qwen3-0.6b", "data", {"tuning.kind": "full", **CHECKPOINTING}),
    ("qwen3-0.6b", "pairs", {"objective.kind": "orpo", "training.precision": "fp16"}),
    ("gemma3-1b", "data", {}),
    ("gemma3-1b", "text", {"tuning.base_bits": 4, **CHECKPOINTING}),
    ("gpt2", "text", {"tuning.kind": "full", "training.batch_size": 8}),
    ("8b", "data", {"tuning.base_bits": 4, **CHECKPOINTING}),
    ("qwen3.5-4b", "data", {}),
    ("qwen3.5-4b", "text", {"tuning.base_bits": 4, "training.batch_size": 4, **CHECKPOINTING}),
    ("gemma4-e2b", "data", {"tuning.rank": 64}),
    ("gemma4-e2b", "text", {"tuning.base_bits": 4, "training.batch_size": 4, **CHECKPOINTING}),
    ("qwen3-30b-12-blocks", "data", {}),
    ("qwen3-30b-12-blocks", "text", {"tuning.base_bits": 4, "training.batch_size": 4, **CHECKPOINTING}),
]


class Enough(Exception):
    pass


def first_steps(config: RunConfig, count: int) -> tuple[list[Step], list[str]]:
    """Leaves the run before it saves anything."""
    steps, logs = [], []

    def listen(event: Event) -> None:
        if isinstance(event, Log):
            logs.append(event.text)
        if isinstance(event, Step):
            steps.append(event)
            if len(steps) == count:
                raise Enough

    torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder, suppress(Enough):
        jobs.train(config.changed({"output_dir": folder}), Monitor(listen))
    hardware.release_memory()
    return steps, logs


def under_a_cap(config: RunConfig, title: str, gib: float | None, count: int = 4) -> list[Step]:
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(min(1.0, gib * 2**30 / total) if gib else 1.0)
    steps, logs = first_steps(config, count)
    peak = max(step.memory_bytes for step in steps) / 2**30
    where = f"under {gib:g} GiB" if gib else "with no cap"
    print(*logs, f"{title} {where}: peak {peak:.2f} GiB, {speed(steps):,.0f} tokens/s", sep="\n", flush=True)
    return steps


def speed(steps: list[Step]) -> float:
    """Without the first steps, if there are more: they allocate memory."""
    first = (
        steps[min(WARM_UP, len(steps) // 2) - 1] if steps[1:] else replace(steps[0], tokens=0, elapsed_s=0)
    )
    return (steps[-1].tokens - first.tokens) / (steps[-1].elapsed_s - first.elapsed_s)


def streamed_beside_resident(config: RunConfig, shape: str, count: int) -> None:
    """Both at the settings that the planner picks, on the same steps."""
    config = config.changed({"training.max_steps": count})
    resident, streamed = (under_a_cap(config, shape, gib, count) for gib in (None, STREAMED_CAPS[shape]))
    apart = max(abs(one.loss / other.loss - 1) for one, other in zip(streamed, resident, strict=True))
    print(f"{speed(streamed) / speed(resident):.0%} of the resident speed; losses within {apart:.2%}")


def one_long_example(config: RunConfig, tokens: int) -> None:
    """The text's first tokens, and the one that ends it."""
    tokenizer = AutoTokenizer.from_pretrained(config.model)
    ids = tokenizer.encode(Path(config.data.paths[0]).read_text(encoding="utf-8"), add_special_tokens=False)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "example.jsonl")
        path.write_text(json.dumps({"text": tokenizer.decode(ids[: tokens - 1])}))
        changes = {
            "model": with_context(config.model, tokens),
            "data.path": str(path),
            "data.max_length": tokens,
        }
        config = config.changed(changes | {"training.batch_size": 1, "training.max_steps": 1})
        [step] = under_a_cap(config, "One example", LONG_CAP, 1)
    print(f"It had {step.tokens:,} tokens, and took {step.elapsed_s:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "pairs", "text"):
        parser.add_argument(f"--{name}", help="the settings that train on it are left out without it")
    parser.add_argument(
        "--shape", action="append", help="these shapes or models on --data, not the usual list"
    )
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="with --shape, in TOML"
    )
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "whetstone-benchmarks"))
    parser.add_argument("--capped", choices=CAPS, help="only QLoRA of this shape on --text, under its cap")
    parser.add_argument(
        "--streamed", choices=STREAMED_CAPS, help="only QLoRA on --data, resident and under its cap"
    )
    parser.add_argument("--steps", type=int, default=12, help="with --streamed")
    parser.add_argument(
        "--longest", type=int, metavar="TOKENS", help="only 8B QLoRA on one example from --text"
    )
    parser.add_argument("--bare", action="store_true", help="with only the kernels that Windows has at worst")
    args = parser.parse_args()
    if args.bare:
        go_bare()

    def configured(shape: str, data: str, changes: dict) -> RunConfig:
        values = {
            "model": model_folder(shape, args.tokenizer, args.scratch),
            "data": {"path": getattr(args, data), "validation_split": 0},
            "training": {"batch_size": 32, "max_steps": STEPS},
            "evaluation": {"samples": 0},
        }
        return RunConfig.parse(values).changed(changes)

    if args.capped:
        config = configured(args.capped, "text", QLORA | {"training.batch_size": 4})
        under_a_cap(config, args.capped, CAPS[args.capped])
        return
    if args.streamed:
        config = configured(args.streamed, "data", QLORA | {"data.max_length": 1024})
        streamed_beside_resident(config, args.streamed, args.steps)
        return
    if args.longest:
        one_long_example(configured("8b", "text", QLORA), args.longest)
        return
    given = {
        key: tomllib.loads(f"value = {text}")["value"]
        for key, text in (one.split("=", 1) for one in args.set)
    }
    for shape, data, changes in [(shape, "data", given) for shape in args.shape or ()] or SETTINGS:
        if not getattr(args, data):
            continue
        config = configured(shape, data, changes)
        plan = jobs.plan(config).chosen
        estimate = plan.memory_bytes - plan.memory[RUNTIME]
        peak = max(step.memory_bytes for step in first_steps(config, STEPS)[0])
        print(
            f"{shape:20}{data:6}estimate {estimate / 2**30:6.2f} GiB, measured {peak / 2**30:6.2f} GiB, "
            f"{peak / estimate - 1:+6.1%}, left {torch.cuda.memory_allocated() >> 20} MiB  {changes}",
            flush=True,
        )


if __name__ == "__main__":
    main()
