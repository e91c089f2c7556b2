"""Measures pruning, recovery, distillation, QAT and merging on SmolLM2: the figures in docs/compress.md.

    python benchmarks/compress.py WORK --text wikitext2_test.txt --intents banking77_train.csv \\
        --maths gsm8k_test.jsonl [--only 'prune/*']

Each result is added to WORK/results.json as it comes, and is not measured again. llama.cpp must be on PATH.
"""

import argparse
import csv
import fnmatch
import json
import math
import os
import random
import re
import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from studio import files, jobs
from studio.config import RunConfig
from studio.config.compress import MergeConfig, PruneConfig
from studio.config.export import ExportConfig
from studio.data.examples import Conversation
from studio.engine.model.loader import load, load_tokenizer
from studio.engine.text.encoder import Encoder
from studio.events import Monitor
from studio.models.lookup import resolve

MODEL, TEACHER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M"
WINDOW = 256
PATTERNS = {"50": None, "2of4": "2:4"}
Figures = dict[str, Any]


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.work = args, args.work.absolute()
        self.work.mkdir(parents=True, exist_ok=True)
        self.train_text, self.held_text = self.work / "train.txt", self.work / "held.txt"
        # The last fifth of the file: other articles than any that are calibrated or trained on.
        articles = re.split(r"(?m)^(?= = [^=])", args.text.read_text(encoding="utf-8"))
        cut = len(articles) * 4 // 5
        if not self.held_text.exists():
            files.write_text(self.train_text, "".join(articles[:cut]))
            files.write_text(self.held_text, "".join(articles[cut:]))
        self.tokenizer = load_tokenizer(resolve(MODEL, Monitor()))

    def path(self, name: str, *, fresh: bool = False) -> str:
        path = self.work / name.replace("/", "-")
        if fresh:
            shutil.rmtree(path, ignore_errors=True)
        return str(path)

    def load(self, source: str) -> Any:
        return load(resolve(source, Monitor()), torch.device(self.args.device), torch.float32, Monitor())

    def windows(self) -> torch.Tensor:
        """[windows, 1, tokens], spread evenly over the held-out text."""
        text = self.held_text.read_text(encoding="utf-8")
        ids = torch.tensor(self.tokenizer.encode(text), device=self.args.device)
        windows = ids[: len(ids) // WINDOW * WINDOW].view(-1, 1, WINDOW)
        return windows[:: len(windows) // self.args.windows][: self.args.windows]

    @torch.no_grad()
    def score(self, source: str) -> Figures:
        """By transformers' own loss."""
        model = self.load(source)
        losses = [model(window, labels=window).loss.item() for window in self.windows()]
        return {"perplexity": math.exp(sum(losses) / len(losses)), "window_losses": losses}

    @torch.no_grad()
    def spread(self) -> Figures:
        """The mean probability that the teacher gives its 100 likeliest tokens together, at each temperature."""
        logits = self.load(TEACHER)(self.windows()[:2, 0]).logits
        likeliest = {temperature: (logits / temperature).softmax(-1).topk(100) for temperature in (1, 2, 4)}
        return {f"t{temperature}": top.values.sum(-1).mean().item() for temperature, top in likeliest.items()}

    def prune(self, name: str, **settings: Any) -> Figures:
        config = PruneConfig(
            source=MODEL,
            out=self.path(name, fresh=True),
            data=str(self.train_text),
            calibration_tokens=self.args.calibration,
            evaluation_tokens=0,
            max_length=WINDOW,
            device=self.args.device,
            **settings,
        )
        result = jobs.prune(config)
        figures = {"parameters": result.parameters_after, "dropped": result.dropped_blocks}
        return figures | self.score(config.out)

    def train(self, name: str, model: str, changes: Figures) -> str:
        config = RunConfig.parse(
            {
                "model": model,
                "output_dir": self.path(name, fresh=True),
                "device": self.args.device,
                "data": {"path": str(self.train_text), "max_length": WINDOW, "validation_split": 0},
                "training": {"max_steps": self.args.steps, "batch_size": 1, "learning_rate": 1e-3},
                "evaluation": {"verdict": False, "samples": 0},
            }
        )
        return str(jobs.train(config.changed(changes)).run_dir)

    def tune(self, name: str, model: str, changes: Figures) -> Figures:
        return self.score(self.train(name, model, changes))

    def gguf(self, name: str, source: str, quant: str) -> Path:
        out = self.path(name, fresh=True)
        values = {"source": source, "format": "gguf", "quants": [quant], "out": out}
        jobs.export(ExportConfig.parse({**values, "check": False, "weighting": False}))
        return next(Path(out).glob("*.gguf"))

    def llama(self, program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [program, "-t", str(torch.get_num_threads()), *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    def speed(self, name: str, source: str) -> Figures:
        file = self.gguf(name, source, "Q8_0")
        # By processor time, loading included, so that other programs disturb it less.
        start = sum(os.times()[2:4])
        self.llama("llama-bench", "-m", file, "-p", 0, "-n", 128, "-r", 2, "--no-warmup")
        return {
            "gguf_bytes": file.stat().st_size,
            "tokens_a_cpu_second": 256 / (sum(os.times()[2:4]) - start),
        }

    def quantized(self, name: str, source: str) -> Figures:
        file = self.gguf(name, source, "Q4_0")
        sizes = ("-c", WINDOW, "-b", WINDOW, "--chunks", 2 * self.args.windows)
        done = self.llama("llama-perplexity", "-m", file, "-f", self.held_text, *sizes)
        found = re.search(r"PPL = ([\d.]+) \+/- ([\d.]+)", done.stdout + done.stderr)
        assert found, done.stderr
        return {"gguf_bytes": file.stat().st_size, "perplexity": float(found[1]), "error": float(found[2])}

    def task(self, task: str) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
        """Prompts and answers to train on, and others to score on."""
        if task == "intents":
            with self.args.intents.open(encoding="utf-8", newline="") as file:
                rows = [(row["text"], row["category"]) for row in csv.DictReader(file)]
        else:
            records = map(json.loads, self.args.maths.read_text(encoding="utf-8").splitlines())
            rows = [(record["question"], record["answer"]) for record in records]
        random.Random(0).shuffle(rows)
        return rows[100:1100], rows[: 32 if task == "intents" else 8]

    def adapter(self, task: str) -> Figures:
        data = self.work / f"{task}.jsonl"
        lines = (
            json.dumps({"prompt": prompt, "response": answer}) + "\n" for prompt, answer in self.task(task)[0]
        )
        files.write_text(data, "".join(lines))
        changes = {"data.path": str(data), "training.batch_size": 8 if task == "intents" else 1}
        return self.score_tasks(self.train(f"merge/{task}", MODEL, changes))

    @torch.no_grad()
    def score_tasks(self, source: str) -> Figures:
        """The mean loss of the held-out answers' tokens."""
        model, encoder, figures = self.load(source), Encoder(self.tokenizer, 512), {}
        for task in ("intents", "maths"):
            total = count = 0.0
            for prompt, answer in self.task(task)[1]:
                turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
                ((tokens,),) = encoder.encode(Conversation(turns))
                ids = torch.tensor(tokens.ids, dtype=torch.long, device=model.device)[None]
                labels = ids.masked_fill(~torch.tensor(tokens.trained, device=model.device), -100)
                total += model(ids, labels=labels).loss.item() * int(tokens.trained.sum())
                count += int(tokens.trained.sum())
            figures |= {task: total / count, f"{task}_tokens": count}
        return figures

    def merge(self, name: str, **settings: Any) -> Figures:
        sources = [self.path("merge/intents"), self.path("merge/maths")]
        result = jobs.merge(MergeConfig(sources=sources, out=self.path(name, fresh=True), **settings))
        return self.score_tasks(str(result.path))

    def measurements(self) -> dict[str, Callable[[], Figures]]:
        """By name, each after those whose results it uses."""
        found: dict[str, Callable[[], Figures]] = {"prune/dense": partial(self.score, MODEL)}

        def add(name: str, measure: Callable[..., Figures], *args: Any, **kwargs: Any) -> None:
            found[name] = partial(measure, name, *args, **kwargs)

        def distill(teacher: str, temperature: float) -> Figures:
            return {"objective": {"kind": "distill", "teacher": teacher, "temperature": temperature}}

        add("sft", self.tune, MODEL, {})
        for method in ("magnitude", "wanda", "sparsegpt"):
            for label, pattern in PATTERNS.items():
                add(f"prune/{method}-{label}", self.prune, method=method, pattern=pattern)
                add(f"recover/{method}-{label}", self.tune, self.path(f"prune/{method}-{label}"), {})
        add("prune/depth", self.prune, method="depth", sparsity=0.25)
        add("recover/depth", self.tune, self.path("prune/depth"), distill(MODEL, 1))
        add("speed/dense", self.speed, MODEL)
        add("speed/depth", self.speed, self.path("recover/depth"))
        found["distill/teacher"] = partial(self.score, TEACHER)
        for temperature in (4, 1):
            add(f"distill/t{temperature}", self.tune, MODEL, distill(TEACHER, temperature))
        add("distill/tuned", self.tune, TEACHER, {})
        for temperature in (4, 1):
            add(
                f"distill/tuned-t{temperature}",
                self.tune,
                MODEL,
                distill(self.path("distill/tuned"), temperature),
            )
        found["distill/spread"] = self.spread
        add("qat/trained", self.tune, MODEL, {"quantization.kind": "Q4_0"})
        add("qat/ordinary-q4", self.quantized, self.path("sft"))
        add("qat/aware-q4", self.quantized, self.path("qat/trained"))
        found["merge/base"] = partial(self.score_tasks, MODEL)
        for task in ("intents", "maths"):
            found[f"merge/{task}"] = partial(self.adapter, task)
        for method in ("linear", "slerp", "ties", "dare"):
            add(f"merge/{method}", self.merge, method=method)
        add("merge/sum", self.merge, method="linear", scale=2)
        return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", type=Path)
    for name in ("text", "intents", "maths"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns of the names to measure")
    parser.add_argument("--calibration", type=int, default=4096, help="tokens")
    parser.add_argument("--windows", type=int, default=8, help=f"held-out windows of {WINDOW} tokens")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    os.environ["WHETSTONE_HOME"] = str(args.work.absolute() / "home")  # These runs are not the user's.
    bench = Bench(args)
    path = bench.work / "results.json"
    results = files.read_json(path) if path.exists() else {}
    for name, measure in bench.measurements().items():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in args.only):
            continue
        if name not in results:
            start = sum(os.times()[:4])
            results[name] = measure() | {"cpu_s": round(sum(os.times()[:4]) - start)}
            files.write_json(path, results)
        print(
            name, {key: value for key, value in results[name].items() if key != "window_losses"}, flush=True
        )


if __name__ == "__main__":
    main()
