"""From a PDF to a model that answers questions about it with the book closed, with nothing set.

    python -m benchmarks.handbook ferries
    python -m benchmarks.handbook ferries kiln allotments --arms tuned epochs=4 raw_text

Each name is an invented document in benchmarks/handbooks/, and several are joined into one PDF. The documents and their
questions are model-written, and no teacher sees the questions. Only `ferries` was used to choose the defaults.

The arm `tuned` is the run that `synthesize` writes. Settings of [training] or [tuning] make an arm that changes that run.
`raw_text` trains on the PDF itself, for 30 epochs at 1e-3. Each is scored beside the base, without and with retrieval.
Each stage prints a line of JSON. `has_answer` counts the answers that contain the expected words, and `verdict` those that
Whetstone's own mark passes, which also refuses a wrong number beside the right one, or a whole passage recited.
"""

import argparse
import csv
import json
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from studio import jobs
from studio.config import EvaluateConfig, RunConfig, SynthesizeConfig, TuningConfig
from studio.data import writers
from studio.results.scores import TaskReport

HANDBOOKS = Path(__file__).with_name("handbooks")
RAW_TEXT = {"training.epochs": 30, "training.learning_rate": 1e-3, "data.validation_split": 0}


def print_pdf(names: Sequence[str], path: Path) -> None:
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    from PySide6.QtGui import QGuiApplication, QPdfWriter, QTextDocument

    _application = QGuiApplication.instance() or QGuiApplication([])
    document = QTextDocument()
    document.setMarkdown("\n".join((HANDBOOKS / f"{name}.md").read_text(encoding="utf-8") for name in names))
    document.print_(QPdfWriter(str(path)))


def write_questions(names: Sequence[str], path: Path) -> None:
    texts = [(HANDBOOKS / f"{name}.csv").read_text(encoding="utf-8") for name in names]
    rows = [row for text in texts for row in csv.DictReader(text.splitlines())]
    writers.write_rows(path, ["question", "answer"], rows)


def has_answer(answer: str, expected: str) -> bool:
    """A number must be the whole number."""
    return bool(re.search(rf"(?<![\d.]){re.escape(expected)}(?![.,]?\d)", answer, re.IGNORECASE))


def scores(report: TaskReport) -> Iterator[tuple[str, dict[str, int]]]:
    ways = {"own": ([row.answer for row in report.rows], [row.right for row in report.rows])}
    ways |= {one.kind: (list(one.answers), list(one.marks)) for one in report.baselines}
    for way, (answers, marks) in ways.items():
        found = sum(
            has_answer(answer, row.expected) for answer, row in zip(answers, report.rows, strict=True)
        )
        yield way, {"has_answer": found, "verdict": sum(map(bool, marks)), "of": len(answers)}


@contextmanager
def stage(name: str) -> Iterator[dict[str, Any]]:
    """On a busy machine, only the processor time can be compared."""
    figures: dict[str, Any] = {}
    wall = time.monotonic()
    processor = time.process_time()
    yield figures
    times = {"wall_s": round(time.monotonic() - wall), "cpu_s": round(time.process_time() - processor)}
    print(json.dumps({"stage": name, **figures, **times}), flush=True)


def run_of(arm: str, written: RunConfig, pdf: Path) -> RunConfig:
    if arm == "raw_text":
        return RunConfig.parse({"model": written.model, "data": {"path": str(pdf)}}).changed(RAW_TEXT)
    settings = dict(setting.split("=") for setting in arm.split(",") if setting != "tuned")
    sections = {name: "tuning" if name in TuningConfig.model_fields else "training" for name in settings}
    return written.changed({f"{sections[name]}.{name}": value for name, value in settings.items()})


def measure(args: argparse.Namespace, folder: Path) -> None:
    pdf = folder / "handbook.pdf"
    questions = folder / "questions.jsonl"
    print_pdf(args.names, pdf)
    write_questions(args.names, questions)
    with stage("synthesize") as figures:
        given = {
            "paths": [str(pdf)],
            "teacher": args.teacher,
            "model": args.model,
            "out": str(folder / "data"),
        }
        result = jobs.synthesize(SynthesizeConfig.parse(given))
        figures |= {
            name: getattr(result, name) for name in ("train", "exam", "dropped", "requests", "tokens")
        }
    assert result.run_file
    for arm in args.arms:
        with stage(f"train {arm}") as figures:
            config = run_of(arm, RunConfig.load(result.run_file), pdf)
            config = config.changed({"evaluation.verdict": False, "output_dir": tempfile.mkdtemp(dir=folder)})
            run = jobs.train(config)
            figures |= {"steps": run.step, "run": str(run.run_dir)}
        with stage(f"score {arm}") as figures:
            asked = {
                "source": str(run.run_dir),
                "data": {"path": str(questions), "task": "text"},
                "answers": "all",
                "documents": [str(pdf)],
            }
            report = jobs.evaluate(EvaluateConfig.parse(asked)).report
            assert report
            figures |= scores(report)
            wrong = [row for row in report.rows if not has_answer(row.answer, row.expected)]
            figures |= {"wrong": {row.prompt: row.answer for row in wrong}} if args.wrong else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=sorted(path.stem for path in HANDBOOKS.glob("*.md")))
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--arms", nargs="*", default=["tuned", "raw_text"])
    parser.add_argument(
        "--keep", type=Path, help="a folder to work in, whose teacher's replies are used again"
    )
    parser.add_argument("--wrong", action="store_true", help="list the wrong answers")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        measure(args, folder)


if __name__ == "__main__":
    main()
