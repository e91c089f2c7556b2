"""How well a run with nothing set learns its task, on rows that it has not seen.

    python -m benchmarks.defaults labels banking77.csv --kinds 8 --rows 60 --draws 1 2 3
    python -m benchmarks.defaults json --rows 100 --arms fitted base
    python -m benchmarks.defaults text gsm8k.jsonl --rows 100 --arms fitted fixed,precision=fp32 learning_rate=5e-4,epochs=2

An arm names the defaults, `fitted` or `fixed` (release 1's), or settings of [training] and [data]. The arm `base` is the
model without training. A draw is the seed that picks the rows, and for labels also the labels. `--rows` counts each
label's. Each run prints one line of JSON.

`exact` is scored without generating: greedy decoding gives the expected answer exactly when each of its tokens, and the
end token, is the likeliest after those before it. One forward pass shows that. It would be unfair to a base that has
not seen how answers are spaced, so `told` is the base's accuracy as a verdict measures it: told the task, and held to it.
"""

import argparse
import csv
import json
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from studio import jobs
from studio.config import DataConfig, EvaluateConfig, RunConfig
from studio.data.examples import Conversation, to_record
from studio.engine import hardware
from studio.engine.forward.network import Network
from studio.engine.model import loader
from studio.events import Evaluation, Event, Monitor
from studio.models.lookup import resolve
from studio.runs.folder import RunFolder

Row = tuple[str, str | dict]  # a prompt, and its answer or the call that it needs

UNSEEN = {"labels": 30, "json": 100, "tools": 60, "text": 50}  # for labels, of each
LONGEST_TEXT = 500  # characters of a row, which keeps a run to minutes on a CPU
SCORED_AT_ONCE = 32


def draw_labels(path: Path, kinds: int, rows: int, rng: random.Random) -> tuple[list[Row], list[Row]]:
    texts = defaultdict(set)
    with path.open(newline="", encoding="utf-8") as file:
        for text, label in list(csv.reader(file))[1:]:
            texts[label].add(text.strip())
    needed = rows + UNSEEN["labels"]
    given: list[Row] = []
    unseen: list[Row] = []
    for label in rng.sample(sorted(label for label in texts if len(texts[label]) >= needed), kinds):
        drawn = [(text, label) for text in rng.sample(sorted(texts[label]), needed)]
        given += drawn[:rows]
        unseen += drawn[rows:]
    return given, unseen


def draw_text(path: Path, rows: int, rng: random.Random) -> tuple[list[Row], list[Row]]:
    """From JSONL whose first two keys are the prompt and the answer."""
    records = [list(json.loads(line).values()) for line in path.read_text(encoding="utf-8").splitlines()]
    short = {(prompt, answer) for prompt, answer, *_ in records if len(prompt + answer) <= LONGEST_TEXT}
    shuffled = rng.sample(sorted(short), len(short))
    return shuffled[:rows], shuffled[rows:][-UNSEEN["text"] :]


# Model-written. Fields come in any order, some are missing, and days and numbers must be put in one form.
FIRST_NAMES = (
    "Ada Bruno Chen Dara Emeka Farah Gus Hana Ivo Jun Kofi Lena Mateo Nia Omar Priya Rosa Sven Tariq Uma"
)
SURNAMES = (
    "Abbott Baptiste Costa Dube Eriksen Fischer Gill Haddad Ito Jansen Kowalski Lund Moreau Novak Okafor Park"
)
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
COUNTS = ("two", "three", "four", "five", "six", "seven", "eight", "nine")
NAMED = ("This is {}.", "Put it under {}.", "The name is {}.", "{} here.", "Thanks, {}")
WHEN = (
    "We'd like to come on {0}.",
    "Is {0} free?",
    "Not {1} after all, but {0}.",
    "{0} please, as {1} is out.",
)
PARTY = ("A table for {}.", "There will be {} of us.", "We are {} people.", "Party of {}.")
SEATS = {
    "outside": ("On the terrace if you can.", "We want to sit in the garden.", "Anywhere but indoors."),
    "inside": ("Indoors, please.", "Not on the terrace, it's too cold.", "By the fire would be nice."),
    None: ("", "It's a birthday.", "We may be 10 minutes late."),
}


def booking(rng: random.Random) -> Row:
    name = f"{rng.choice(FIRST_NAMES.split())} {rng.choice(SURNAMES.split())}"
    day, other_day = rng.sample(DAYS, 2)
    guests = rng.randint(2, 9)
    seat = rng.choice(list(SEATS))
    sentences = [
        rng.choice(NAMED).format(name),
        rng.choice(WHEN).format(day, other_day),
        rng.choice(PARTY).format(rng.choice([guests, COUNTS[guests - 2]])),
        rng.choice(SEATS[seat]),
    ]
    rng.shuffle(sentences)
    answer = {"name": name, "day": day[:3].lower(), "guests": guests, "seat": seat}
    return " ".join(filter(None, sentences)), json.dumps(answer)


TOOLS = {"book": ("name", "day", "guests"), "cancel": ("name", "day"), "hours": ("day",)}
CANCELLED = ("We can't make it on {0}.", "Please drop our table for {0}.", "{0} is off, but keep {1}.")
HOURS = ("When do you close on {0}?", "Are you open for lunch on {0}?", "You were shut on {1}. And on {0}?")


def request(rng: random.Random) -> Row:
    """A booking, a cancellation or a question about opening hours."""
    text, answer = booking(rng)
    fields = json.loads(answer)
    tool = rng.choice(list(TOOLS))
    if tool != "book":
        day, other_day = rng.sample(DAYS, 2)
        fields["day"] = day[:3].lower()
        text = rng.choice(HOURS if tool == "hours" else CANCELLED).format(day, other_day)
    if tool == "cancel":
        text += " " + rng.choice(NAMED).format(fields["name"])
    return text, {"name": tool, "arguments": {name: fields[name] for name in TOOLS[tool]}}


def definition(tool: str) -> dict[str, Any]:
    properties = {name: {"type": "integer" if name == "guests" else "string"} for name in TOOLS[tool]}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": tool, "parameters": parameters}}


def conversation(row: Row) -> Conversation:
    prompt, answer = row
    asked = {"role": "user", "content": prompt}
    if isinstance(answer, str):
        return Conversation([asked, {"role": "assistant", "content": answer}])
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": answer}]}
    return Conversation([asked, call], [definition(tool) for tool in TOOLS])


def written(rows: Sequence[Row], path: Path) -> str:
    lines = [json.dumps(to_record(conversation(row))) + "\n" for row in rows]
    path.write_text("".join(lines), encoding="utf-8")
    return str(path)


def draw(task: str, path: Path, kinds: int, rows: int, seed: int) -> tuple[list[Row], list[Row]]:
    """The rows that a user has, and others to score on."""
    rng = random.Random(seed)
    if task == "labels":
        return draw_labels(path, kinds, rows, rng)
    if task == "text":
        return draw_text(path, rows, rng)
    make = booking if task == "json" else request
    unseen = [make(rng) for _ in range(UNSEEN[task])]
    return [make(rng) for _ in range(rows)], unseen


def word_counts_accuracy(given: Sequence[Row], unseen: Sequence[Row]) -> float:
    """TF-IDF on character n-grams with logistic regression. It learns from every row, the held-out ones too."""
    counts = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    classifier = make_pipeline(counts, LogisticRegression(C=10, max_iter=1000))
    return float(classifier.fit(*zip(*given, strict=True)).score(*zip(*unseen, strict=True)))


@torch.no_grad()
def score(source: Path | str, unseen: Sequence[Row]) -> dict[str, float]:
    """The share of answers that greedy decoding gets exactly, with no constraint, and the loss for a token."""
    model = resolve(str(source), Monitor())
    dtype = loader.compute_dtype(model, hardware.CPU, Monitor())
    network = Network(loader.load(model, hardware.CPU, dtype, Monitor()), dtype)
    encoder = loader.load_encoder(model, 2048)
    examples = [encoder.encode(conversation(row))[0] for row in unseen]
    right = 0
    losses = []
    for start in range(0, len(examples), SCORED_AT_ONCE):
        batch = network.collate(examples[start : start + SCORED_AT_ONCE])
        logits = network.head(network.hidden(batch))
        misses = batch.sum_by_sequence((logits.argmax(-1) != batch.targets).float())
        right += int((misses == 0).sum())
        losses.append(torch.nn.functional.cross_entropy(logits, batch.targets, reduction="none"))
    return {"exact": round(right / len(examples), 4), "loss": round(torch.cat(losses).mean().item(), 4)}


def untrained(model: str, task: str, unseen: Sequence[Row], folder: Path) -> dict[str, float]:
    if task == "text":
        return score(model, unseen)
    data = {"path": written(unseen, folder / "unseen.jsonl"), "task": task}
    config = EvaluateConfig.parse({"source": model, "device": "cpu", "data": data, "tell": True})
    return {"told": round(jobs.evaluate(config).report.score.value, 4)}


def settings_of(arm: str) -> dict[str, str]:
    settings = {}
    for setting in arm.split(","):
        name, _, value = setting.partition("=")
        if not value:
            settings["defaults"] = name
        else:
            settings[f"{'data' if name in DataConfig.model_fields else 'training'}.{name}"] = value
    return settings


def train(model: str, given: Sequence[Row], arm: str, folder: Path) -> dict[str, Any]:
    """Trains into `folder`/run, and says what the run did."""
    config = RunConfig.parse(
        {
            "model": model,
            "device": "cpu",
            "output_dir": str(folder / "run"),
            "data": {"path": written(given, folder / "rows.jsonl")},
            "evaluation": {"verdict": False, "samples": 0},
        }
    )
    curve = {}

    def note(event: Event) -> None:
        if isinstance(event, Evaluation):
            curve[event.step] = round(event.eval_loss, 4)

    began = time.process_time()
    result = jobs.train(config.changed(settings_of(arm)), Monitor(note))
    seconds = time.process_time() - began
    ran = RunConfig.load(result.run_dir / "run.toml")
    return {
        "learning_rate": ran.learning_rate,
        "batch_size": ran.training.batch_size,
        "epochs": ran.training.epochs,
        "validation_split": ran.data.validation_split,
        "precision": ran.training.precision,
        "steps": result.step,
        "result_step": json.loads((result.run_dir / "artifact.json").read_text(encoding="utf-8"))["step"],
        "tokens": result.metrics["tokens"],
        "cpu_s": round(seconds, 1),
        "held_out_loss": curve,
    }


def runs(arguments: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=list(UNSEEN))
    parser.add_argument("file", type=Path, nargs="?", help="for labels, a CSV of texts and their labels")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kinds", type=int, default=8, help="how many labels")
    parser.add_argument("--rows", type=int, default=60)
    parser.add_argument("--draws", type=int, nargs="+", default=[1])
    parser.add_argument("--arms", nargs="+", default=["fitted", "fixed"])
    asked = parser.parse_args(arguments)
    if asked.task in ("labels", "text") and not asked.file:
        parser.error(f"{asked.task} needs a file")
    for seed in asked.draws:
        given, unseen = draw(asked.task, asked.file, asked.kinds, asked.rows, seed)
        case = {
            "task": asked.task,
            "file": asked.file and asked.file.name,
            "model": asked.model,
            "draw": seed,
        }
        case |= {"rows": len(given), "unseen": len(unseen)}
        if asked.task == "labels":
            case |= {"labels": asked.kinds, "tf_idf": round(word_counts_accuracy(given, unseen), 4)}
        for arm in asked.arms:
            with tempfile.TemporaryDirectory() as folder:
                if arm == "base":
                    yield case | {"arm": arm} | untrained(asked.model, asked.task, unseen, Path(folder))
                    continue
                run = train(asked.model, given, arm, Path(folder))
                scores: dict[str, Any] = score(Path(folder, "run"), unseen)
                if run["result_step"] != run["steps"]:  # Was keeping an earlier checkpoint right?
                    scores["last_step"] = score(
                        RunFolder(Path(folder, "run")).checkpoint(run["steps"]), unseen
                    )
                yield case | {"arm": arm} | scores | run


if __name__ == "__main__":
    for line in runs():
        print(json.dumps(line), flush=True)
