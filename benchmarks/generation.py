"""How fast answers are written.

    python -m benchmarks.generation rate --model 1b             new tokens a second, for 1 and for 256 requests
    python -m benchmarks.generation sheet RUN --data gsm8k.jsonl --column question
    python -m benchmarks.generation chat MODEL --quant BF16     beside llama.cpp, which must be on the PATH

`rate` gives each request 100 random tokens, and draws 100 more at the default settings, with an adapter of rank 16 on
every linear layer. Its times include reading the prompts. `sheet` and `chat` use only the public API, so they can also
be run on an earlier release.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.shapes import model_folder
from studio import jobs
from studio.config import ChatConfig, ExportConfig, PredictConfig, SamplingConfig
from studio.events import Log, Monitor, Progress, Text

PROMPT_TOKENS = 100
NEW_TOKENS = 100
REPEATS = 3


def show_log(event: object) -> None:
    if isinstance(event, Log):
        print(f"  {event.text}", flush=True)


def random_adapter(base: str, folder: Path) -> str:
    import torch
    from peft import LoraConfig
    from safetensors.torch import save_file

    from studio.models.source import tensor_shapes

    tensors = {}
    targets = set()
    for path in Path(base).glob("*.safetensors"):
        for name, shape in tensor_shapes(path).items():
            if ".layers." in name and "proj" in name and len(shape) == 2:
                layer = name.removesuffix(".weight")
                targets.add(layer.rpartition(".")[2])
                tensors[f"base_model.model.{layer}.lora_A.weight"] = torch.randn(16, shape[1]) / 100
                tensors[f"base_model.model.{layer}.lora_B.weight"] = torch.randn(shape[0], 16) / 100
    settings = {"r": 16, "lora_alpha": 32, "target_modules": sorted(targets), "task_type": "CAUSAL_LM"}
    LoraConfig(base_model_name_or_path=base, **settings).save_pretrained(folder)
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


def load(args: argparse.Namespace, work: Path):
    from studio.engine import hardware
    from studio.engine.generate.loaded import Generators
    from studio.models.lookup import resolve
    from studio.models.trained import with_bits

    monitor = Monitor(show_log)
    adapter = random_adapter(model_folder(args.model, args.tokenizer, args.scratch), work)
    models = with_bits([resolve(adapter, monitor, trust=False)], args.bits)
    began = time.monotonic()
    generators = Generators(models, hardware.pick_device(), monitor)
    print(f"{args.model}, {args.bits} bits: loaded and ready in {time.monotonic() - began:.1f} s", flush=True)
    return generators


def timed(generator, count: int) -> tuple[int, float]:
    """New tokens and seconds."""
    from studio.engine.generate.requests import Request

    prompts = [random.choices(range(10, 4000), k=PROMPT_TOKENS) for _ in range(count)]
    began = time.monotonic()
    found = generator.run(Request(prompt, SamplingConfig(max_tokens=NEW_TOKENS)) for prompt in prompts)
    return sum(len(generation.ids) for _, generation in found), time.monotonic() - began


def report(generator, count: int) -> None:
    first, *later = (
        tokens / seconds for tokens, seconds in (timed(generator, count) for _ in range(1 + REPEATS))
    )
    print(
        f"  {count:3} requests: {statistics.median(later):,.0f} tokens/s ({min(later):,.0f} to {max(later):,.0f}), "
        f"and {first:,.0f} on first use",
        flush=True,
    )


def rate(args: argparse.Namespace, work: Path) -> None:
    with load(args, work).using(0) as generator:
        print(f"  {generator.network.describe()}")
        for count in args.requests:
            report(generator, count)


def sheet(args: argparse.Namespace, work: Path) -> None:
    rows = args.data.read_text(encoding="utf-8").splitlines()[: args.rows]
    prompts = [json.dumps({"prompt": json.loads(row)[args.column]}) for row in rows]
    (work / "rows.jsonl").write_text("\n".join(prompts), encoding="utf-8")
    times = []
    monitor = Monitor(
        lambda event: isinstance(event, Progress) and times.append((event.label, time.monotonic()))
    )
    settings = {
        "data": str(work / "rows.jsonl"),
        "columns": {"prompt": "prompt"},
        "max_tokens": args.max_tokens,
    }
    began = time.monotonic()
    jobs.predict(
        PredictConfig.parse({"source": args.source, "out": str(work / "out.jsonl"), **settings}), monitor
    )
    answering = [moment for label, moment in times if label == "Answering"]
    answers = [
        json.loads(row).get("prediction") or "" for row in (work / "out.jsonl").read_bytes().splitlines()
    ]
    print(
        f"{len(rows)} prompts: {answering[-1] - answering[0]:.1f} s answering, {time.monotonic() - began:.1f} s "
        f"with loading, {sum(map(len, answers)):,} characters written"
    )


def chat(args: argparse.Namespace, work: Path) -> None:
    import torch

    times = []
    monitor = Monitor(lambda event: isinstance(event, Text) and times.append(time.monotonic()))
    story = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
    rates = []
    with jobs.Chat(ChatConfig(sources=[args.source])) as opened:
        for _ in range(REPEATS):
            times.clear()
            (answer,) = opened.reply(story, SamplingConfig(temperature=0, max_tokens=NEW_TOKENS), monitor)
            rates.append((answer.tokens - 1) / (times[-1] - times[0]))
    print(f"Whetstone: {statistics.median(rates):.1f} tokens/s", flush=True)
    if args.quant:
        settings = {
            "source": args.source,
            "format": "gguf",
            "quants": [args.quant],
            "out": str(work / "export"),
        }
        (model,) = jobs.export(ExportConfig.parse(settings)).models
        options = [
            "-p",
            0,
            "-d",
            40,
            "-n",
            NEW_TOKENS,
            "-r",
            REPEATS,
            "-t",
            torch.get_num_threads(),
            "-o",
            "json",
        ]
        done = subprocess.run(
            ["llama-bench", "-m", model.path, *map(str, options)], capture_output=True, check=True
        )
        print(f"llama.cpp, {args.quant}: {json.loads(done.stdout)[0]['avg_ts']:.1f} tokens/s")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    own = {}
    for command in (rate, sheet, chat):
        own[command] = commands.add_parser(command.__name__)
        own[command].set_defaults(command=command)
    own[rate].add_argument("--model", required=True, help="a name from shapes.py, or a model's folder")
    own[rate].add_argument("--requests", type=int, nargs="+", default=[1, 256])
    own[rate].add_argument("--bits", type=int, default=16, choices=[16, 8, 4])
    own[rate].add_argument(
        "--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the shapes"
    )
    own[rate].add_argument(
        "--scratch", type=Path, default=Path(tempfile.gettempdir(), "whetstone-benchmarks")
    )
    own[sheet].add_argument("source")
    own[sheet].add_argument("--data", required=True, type=Path, help="JSON Lines")
    own[sheet].add_argument("--column", required=True)
    own[sheet].add_argument("--rows", type=int, default=200)
    own[sheet].add_argument("--max-tokens", type=int, default=128)
    own[chat].add_argument("source")
    own[chat].add_argument(
        "--quant", help="the GGUF type for llama.cpp: the precision that Whetstone uses here"
    )
    return parser.parse_args()


if __name__ == "__main__":
    given = arguments()
    with tempfile.TemporaryDirectory() as folder:
        given.command(given, Path(folder))
