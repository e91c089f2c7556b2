"""How near training on a CPU comes to the rate of its plain matrix products.

    python -m benchmarks.cpu --data gsm8k.jsonl --precision fp32

After each step of a LoRA run, it times that step's frozen products alone: torch.mm with each of the model's matrices,
forward and backward, into memory that is ready. They get the tokens that the step computed, so a shared start counts
once, and the head gets the labelled ones. The share is their time over the steps'. Where training has
a faster library make its products than torch would, they are timed with both.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from studio import jobs
from studio.config import RunConfig
from studio.data import read_examples
from studio.engine import hardware
from studio.engine.forward.batches import Batch
from studio.engine.forward.network import Network
from studio.events import Monitor, Step


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--examples", type=int, default=40)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    return parser.parse_args()


def run_config(args: argparse.Namespace, folder: Path) -> RunConfig:
    config = RunConfig.parse({"model": args.model, "data": {"path": str(args.data)}})
    examples = [{"messages": one.messages} for one in read_examples(config.data, Monitor())]
    (folder / "data.json").write_text(json.dumps(examples[: args.examples]))
    settings = {
        "device": "cpu",
        "output_dir": str(folder / "run"),
        "data": {"path": str(folder / "data.json"), "validation_split": 0},
        "evaluation": {"verdict": False, "samples": 0},
        "training": {"epochs": 1, "batch_size": args.batch, "precision": args.precision},
    }
    return config.changed(settings)


def time_products(weights: list[Tensor], tokens: int, clock: Callable[[], float]) -> float:
    widths = {width for weight in weights for width in weight.shape}
    inputs = {width: torch.randn(tokens, width).to(weights[0].dtype) for width in widths}
    outputs = {width: one.clone() for width, one in inputs.items()}
    began = clock()
    for weight in weights:
        rows, columns = weight.shape
        torch.mm(inputs[columns], weight.T, out=outputs[rows])
        torch.mm(inputs[rows], weight, out=outputs[columns])
    return clock() - began


class Turns:
    """Listens to a run, and takes its turn after each step. The first step warms up, and is not counted."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.batches: list[tuple[Network, Batch]] = []
        self.began: float | None = None
        self.training_s = self.plain_s = self.fastest_s = 0.0
        self.tokens = 0

    def __call__(self, event: object) -> None:
        if not isinstance(event, Step):
            return
        if self.began is not None:
            self.training_s += self.clock() - self.began
            for network, batch in self.batches:
                self.tokens += batch.ids.numel()
                plain = self.products(network, batch)
                with network.fast_products():
                    differs = network.dtype == torch.float32 and hardware.has_onednn_products(network.device)
                    self.fastest_s += self.products(network, batch) if differs else plain
                self.plain_s += plain
        self.batches.clear()
        self.began = self.clock()

    def products(self, network: Network, batch: Batch) -> float:
        head = network.model.get_output_embeddings()
        layers = [one for one in network.model.modules() if type(one) is nn.Linear and one is not head]
        frozen = [layer.weight for layer in layers if not layer.weight.requires_grad]
        seconds = time_products(frozen, batch.ids.numel(), self.clock)
        return seconds + time_products([head.weight], len(batch.targets), self.clock)


def main() -> None:
    args = arguments()
    turns = Turns(time.process_time if args.cpu_time else time.perf_counter)
    collate = Network.collate

    def noted(network: Network, examples: list) -> Batch:
        turns.batches.append((network, collate(network, examples)))
        return turns.batches[-1][1]

    Network.collate = noted
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WHETSTONE_HOME"] = folder
        jobs.train(run_config(args, Path(folder)), Monitor(turns))
    print(
        f"{args.precision}, {torch.get_num_threads()} threads: {turns.tokens / turns.training_s:,.0f} tokens/s"
    )
    for name, seconds in {"torch's plain products": turns.plain_s, "the fastest": turns.fastest_s}.items():
        print(f"  {seconds / turns.training_s:.0%} of {name}, at {turns.tokens / seconds:,.0f} tokens/s")


if __name__ == "__main__":
    main()
