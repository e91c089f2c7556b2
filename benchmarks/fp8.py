"""What FP8 does to a real model's loss, with its rounding emulated on a CPU.

    python -m benchmarks.fp8 --data gsm8k.jsonl

It makes the same LoRA run in bf16 and in FP8, and in bf16 with another seed, which shows how much runs differ anyway.
Each result is then scored on rows that it has not seen, in 16 bits, as a verdict would score it.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

from studio import jobs
from studio.config import EvaluateConfig, RunConfig
from studio.data import read_examples
from studio.events import Monitor, Step
from studio.planning import fp8

RUNS = [("bf16", 1), ("fp8", 1), ("bf16", 2)]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--examples", type=int, default=128)
    parser.add_argument("--held-out", type=int, default=48)
    return parser.parse_args()


def held_out_loss(source: str, folder: Path) -> float:
    settings = {
        "source": source,
        "data": {"path": str(folder / "held_out.json")},
        "answers": 0,
        "device": "cpu",
    }
    return jobs.evaluate(EvaluateConfig.parse(settings), Monitor()).scores.loss


def step_losses(model: str, precision: str, seed: int, run: Path) -> list[float]:
    settings = {
        "model": model,
        "device": "cpu",
        "output_dir": str(run),
        "data": {"path": str(run.with_name("train.json")), "validation_split": 0},
        "evaluation": {"verdict": False, "samples": 0},
        "training": {
            "epochs": 1,
            "batch_size": 4,
            "learning_rate": 1e-3,
            "precision": precision,
            "seed": seed,
        },
    }
    events: list[object] = []
    jobs.train(RunConfig.parse(settings), Monitor(events.append))
    return [event.loss for event in events if isinstance(event, Step)]


def main() -> None:
    args = arguments()
    fp8.has_fp8 = lambda _: True  # Off a GPU, the engine rounds both factors and multiplies them in bf16.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["WHETSTONE_HOME"] = name
        data = RunConfig.parse({"model": args.model, "data": {"path": str(args.data)}}).data
        rows = [{"messages": one.messages} for one in read_examples(data, Monitor())]
        (folder / "train.json").write_text(json.dumps(rows[: args.examples]))
        (folder / "held_out.json").write_text(json.dumps(rows[args.examples :][: args.held_out]))
        print(f"Untrained: held-out loss {held_out_loss(args.model, folder):.4f}", flush=True)
        for precision, seed in RUNS:
            run = folder / f"{precision}-{seed}"
            losses = step_losses(args.model, precision, seed, run)
            print(
                f"{precision:5}seed {seed}: first loss {losses[0]:.4f}, mean of {len(losses)} steps "
                f"{statistics.mean(losses):.4f}, held-out {held_out_loss(str(run), folder):.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
