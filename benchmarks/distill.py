"""Measures distillation against SFT, and replay against forgetting: the figures in docs/distillation.md.

    python benchmarks/distill.py WORK --intents banking77_train.csv --maths gsm8k_test.jsonl \\
        --chat alpaca_en_demo.json --text wikitext2_test.txt [--only 'intents/*']

Each result is added to WORK/results.json as it comes, and is not measured again.
"""

import argparse
import csv
import fnmatch
import json
import os
import random
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from studio import files, jobs
from studio.config import RunConfig
from studio.config.evaluation import EvaluateConfig
from studio.results.evaluation import Verdict

STUDENT = "HuggingFaceTB/SmolLM2-135M"
TEACHER = "HuggingFaceTB/SmolLM2-360M"
ASSISTANT = "HuggingFaceTB/SmolLM2-135M-Instruct"
INTENTS = 24
ROWS_OF_AN_INTENT = 4
SHORT_CHARS = 350
SEEDS = {0: 42, 1: 1}  # of the run, for each draw of its rows
BEST_SFT = {"training.learning_rate": 5e-4}  # on the development rows
Figures = dict[str, Any]
Rows = list[tuple[str, str]]


def shuffled(rows: Rows, seed: int = 0) -> Rows:
    rows = list(rows)
    random.Random(seed).shuffle(rows)
    return rows


def short(rows: Rows) -> Rows:
    return [row for row in shuffled(rows) if len("".join(row)) <= SHORT_CHARS]


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.work = args.work.absolute()
        self.work.mkdir(parents=True, exist_ok=True)
        with args.intents.open(encoding="utf-8", newline="") as file:
            rows = shuffled([(row["text"], row["category"]) for row in csv.DictReader(file)])
        self.labels = sorted(random.Random(0).sample(sorted({label for _, label in rows}), INTENTS))
        rows = [row for row in rows if row[1] in self.labels]
        self.test = self.write("intents-test", rows[:500])
        self.write("intents-development", rows[500:800])  # Settings were compared on these, with draw 0.
        self.teachers_rows = self.write("intents-teacher", rows[800:1760])
        self.pool = rows[1760:]

        records = map(json.loads, args.maths.read_text(encoding="utf-8").splitlines())
        self.maths = short([(record["question"], record["answer"]) for record in records])
        records = json.loads(args.chat.read_text(encoding="utf-8"))
        chat = short([(one["instruction"], one["output"]) for one in records if not one["input"]])
        self.chat = self.write("chat", chat[:40])
        self.text = self.work / "text.txt"
        files.write_text(self.text, args.text.read_text(encoding="utf-8")[:100_000])

    def write(self, name: str, rows: Rows) -> Path:
        path = self.work / f"{name}.jsonl"
        lines = (json.dumps({"prompt": prompt, "response": answer}) + "\n" for prompt, answer in rows)
        files.write_text(path, "".join(lines))
        return path

    def train(self, name: str, model: str, data: Path, changes: Figures) -> str:
        folder = self.work / name.replace("/", "-")
        if not (folder / "final").exists():
            shutil.rmtree(folder, ignore_errors=True)
            values = {
                "model": model,
                "output_dir": str(folder),
                "device": self.args.device,
                "data": {"path": str(data), "validation_split": 0},
                "evaluation": {"verdict": False, "samples": 0},
            }
            jobs.train(RunConfig.parse(values).changed(changes))
        return str(folder)

    def measure(self, source: str, data: Path, **settings: Any) -> Verdict:
        values = {
            "source": source,
            "data": {"path": str(data), "max_length": 256},
            "device": self.args.device,
        }
        return jobs.evaluate(EvaluateConfig.parse(values | settings))

    def accuracy(self, source: str) -> Figures:
        verdict = self.measure(source, self.test)
        assert verdict.report
        marks = "".join(str(int(bool(row.right))) for row in verdict.report.rows)
        return {"accuracy": verdict.report.score.value, "loss": verdict.scores.loss, "marks": marks}

    def teacher(self) -> str:
        training = {"epochs": 1, "batch_size": 8, "learning_rate": 1e-3}
        return self.train("intents/teacher", TEACHER, self.teachers_rows, {"training": training})

    def student(self, name: str, draw: int, changes: Figures, *, distills: bool) -> Figures:
        """Each draw has other rows. The teacher has seen none of them."""
        pool = shuffled(self.pool, draw)
        groups = ([row for row in pool if row[1] == label] for label in self.labels)
        data = self.write(f"intents-{draw}", [row for group in groups for row in group[:ROWS_OF_AN_INTENT]])
        objective = {"objective.kind": "distill", "objective.teacher": self.teacher()} if distills else {}
        return self.accuracy(self.train(name, STUDENT, data, objective | changes))

    def forgetting(self, source: str) -> Figures:
        """The loss on the task and on three sets that share nothing with replay's prompts."""
        task = self.measure(source, self.write("maths-test", self.maths[:40]), answers=0)
        chat = self.measure(source, self.chat, answers=40)
        assert chat.report
        return {
            "task_loss": task.scores.loss,
            "general_loss": task.scores.general_loss,
            "wikitext_loss": self.measure(source, self.text, answers=0, limit=8).scores.loss,
            "chat_loss": chat.scores.loss,
            "chat_answers_as_maths": sum("####" in row.answer for row in chat.report.rows),
        }

    def solver(self, name: str, draw: int, changes: Figures) -> Figures:
        data = self.write(f"maths-{draw}", shuffled(self.maths[40:], draw)[:64])
        return self.forgetting(self.train(name, ASSISTANT, data, {"training.seed": draw} | changes))

    def measurements(self) -> dict[str, Callable[[], Figures]]:
        found: dict[str, Callable[[], Figures]] = {"intents/teacher": lambda: self.accuracy(self.teacher())}

        def add(name: str, measure: Callable[..., Figures], *args: Any, **kwargs: Any) -> None:
            found[name] = partial(measure, name, *args, **kwargs)

        for draw, seed in SEEDS.items():
            seeded = {"training.seed": seed}
            add(f"intents/sft-{draw}", self.student, draw, seeded | BEST_SFT, distills=False)
            add(f"intents/distill-{draw}", self.student, draw, seeded, distills=True)
        found["replay/base"] = partial(self.forgetting, ASSISTANT)
        for draw, rate in ((1, "auto"), (2, 2e-3)):
            settings = {"training.learning_rate": rate}
            add(f"replay/off-{draw}", self.solver, draw, settings)
            add(f"replay/on-{draw}", self.solver, draw, settings | {"training.replay": 2})
        return found

    def run(self, patterns: list[str]) -> None:
        path = self.work / "results.json"
        results = files.read_json(path) if path.exists() else {}
        for name, measure in self.measurements().items():
            if not any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
                continue
            if name not in results:
                start = sum(os.times()[:4])
                results[name] = measure() | {"cpu_s": round(sum(os.times()[:4]) - start)}
                files.write_json(path, results)
            print(name, {key: value for key, value in results[name].items() if key != "marks"}, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", type=Path)
    for name in ("intents", "maths", "chat", "text"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns of the names to measure")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    os.environ["WHETSTONE_HOME"] = str(args.work.absolute() / "home")  # These runs are not the user's.
    Bench(args).run(args.only)


if __name__ == "__main__":
    main()
