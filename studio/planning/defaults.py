"""Chooses the settings that a run leaves at "auto", and says why. docs/defaults.md has the measurements."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from studio.config import RunConfig
from studio.config.data import TaskKind
from studio.config.run import NEW_MODEL
from studio.results.plan import Choice

# Held-out examples
_FEWEST_FOR_A_LOSS = 8
_FEWEST_FOR_A_SCORE = 30  # With fewer, a score of 90% has a 95% interval more than 20 points wide.
_ENOUGH_HELD = 100
_MOST_HELD = 1000
_HELD_FOR_A_LABEL = 3
_USUAL_SHARE = 0.05
_AFFORDABLE_SHARE = 0.1
LARGEST_SHARE = 0.2

# Steps
_BATCHES = {4: 0, 8: 200, 16: 2000}  # each with the fewest examples that it is for
_EPOCHS = {5: 0, 4: 400, 3: 1000}  # likewise, where there is one right answer

# The rate, and about the largest run that it was measured on.
_MEASURED_RATES: dict[TaskKind, float] = {"labels": 1e-3, "json": 2e-3, "tools": 1e-3, "text": 1e-3}
_MEASURED_PARAMETERS = 150_000_000
_MEASURED_EXAMPLES = 600
_MEASURED_ALPHA = 32

_ANSWERS: dict[TaskKind, str] = {
    "labels": "The same few answers recur.",
    "json": "Most answers are JSON.",
    "tools": "Many answers call a tool.",
    "text": "The answers are not labels, JSON or tool calls.",
}
_FIXED = "The fixed default."


@dataclass(frozen=True)
class DataFacts:
    task: TaskKind | None  # None for pairs and plain text
    examples: int  # before any are held out
    labels: int = 0


def choose(config: RunConfig, data: DataFacts, parameters: int) -> tuple[Choice, ...]:
    """No choice depends on another, so setting or sweeping the rate, batch or epochs leaves the others alone."""
    fitted = config.defaults == "fitted"
    choices = _fitted(config, data, parameters) if fitted else _fixed(config)
    task = Choice("data.task", data.task or "text", _ANSWERS[data.task] if data.task else "")
    given = config.as_given()
    return tuple(one for one in (task, *choices) if given[one.section][one.name] == "auto")


def applied(config: RunConfig, choices: Iterable[Choice]) -> RunConfig:
    return config.changed({choice.key: choice.value for choice in choices})


def too_little(config: RunConfig, task: TaskKind | None, held_out: int, absent_labels: int) -> str:
    """What to tell the user before the start, if the held-out examples cannot judge the result."""
    data = config.data
    if not config.evaluation.verdict or not (data.validation_split or data.validation_path):
        return ""
    needed = _fewest_to_judge(task)
    if not held_out:
        fault = "There are too few examples to hold any out, so the result cannot be judged."
    elif held_out < needed:
        examples = "1 example is" if held_out == 1 else f"{held_out} examples are"
        fault = f"Only {examples} held out, and it takes {needed} to judge the result."
    elif absent_labels:
        labels = "1 label has" if absent_labels == 1 else f"{absent_labels} labels have"
        fault = f"{labels} no held-out example, and will not be tested."
    else:
        return ""
    if data.validation_path:
        return f"{fault} Add more to the validation file."
    if held_out < needed and data.validation_split < LARGEST_SHARE:
        return f"{fault} Raise the validation share, or add more examples."
    return f"{fault} Add more examples, or give a validation file."


def _fewest_to_judge(task: TaskKind | None) -> int:
    return _FEWEST_FOR_A_LOSS if task in (None, "text") else _FEWEST_FOR_A_SCORE


def _fixed(config: RunConfig) -> Iterator[Choice]:
    training = config.training
    yield Choice(
        "data.validation_split", config.data.validation_split, "" if config.data.validation_path else _FIXED
    )
    yield Choice("data.stratify", False)
    yield Choice("training.epochs", training.epochs, "" if training.max_steps else _FIXED)
    yield Choice("training.batch_size", training.batch_size, _FIXED)
    yield Choice("training.learning_rate", config.learning_rate, _FIXED)
    yield Choice("training.keep_best", False)
    yield Choice("objective.temperature", config.objective.temperature, _FIXED if config.teacher else "")


def _fitted(config: RunConfig, data: DataFacts, parameters: int) -> Iterator[Choice]:
    share = _share(config, data)
    yield share
    yield Choice("data.stratify", data.task == "labels")
    yield _epochs(config, data)
    yield _batch_size(data)
    yield _learning_rate(config, data, parameters)
    has_share = share.value if config.data.is_auto("validation_split") else config.data.validation_split
    yield _keep_best(config, data, validates=bool(has_share or config.data.validation_path))
    yield _temperature(config)


def _share(config: RunConfig, data: DataFacts) -> Choice:
    key = "data.validation_split"
    if config.data.validation_path:
        return Choice(key, _USUAL_SHARE)
    examples = data.examples
    enough = max(min(max(_USUAL_SHARE * examples, _ENOUGH_HELD), _MOST_HELD), _HELD_FOR_A_LABEL * data.labels)
    needed = max(_fewest_to_judge(data.task), data.labels)
    affordable = min(max(_AFFORDABLE_SHARE * examples, needed), LARGEST_SHARE * examples)
    share = _rounded_up(min(enough, affordable) / examples)
    if enough <= affordable:
        return Choice(key, share, "Enough to judge the result; the rest is better spent on training.")
    return Choice(key, share, f"All that {examples:,} examples can spare to judge by.")


def _epochs(config: RunConfig, data: DataFacts) -> Choice:
    key = "training.epochs"
    usual = config.training.epochs
    if config.training.max_steps:
        return Choice(key, usual)
    if not _is_measured(config, data):
        return Choice(key, usual, "The usual number.")
    if data.task == "text":
        return Choice(key, usual, "Free text gains little from more passes.")
    epochs = _suited(_EPOCHS, data.examples)
    if epochs == usual:
        return Choice(key, epochs, "The usual number is enough with so many examples.")
    return Choice(key, epochs, "Exact answers take more passes when examples are few.")


def _batch_size(data: DataFacts) -> Choice:
    key = "training.batch_size"
    size = _suited(_BATCHES, data.examples)
    if size == max(_BATCHES):
        return Choice(key, size, "There are examples enough for many steps of the usual size.")
    return Choice(key, size, f"Small batches get more steps out of {data.examples:,} examples.")


def _learning_rate(config: RunConfig, data: DataFacts, parameters: int) -> Choice:
    """Past what was measured, the rate falls towards the standard one, which is safe for models of billions."""
    key = "training.learning_rate"
    standard = config.learning_rate
    if not (data.task and _is_measured(config, data)):
        return Choice(key, standard, "The standard rate for this kind of training.")
    excess = {
        "a model of this size": parameters / _MEASURED_PARAMETERS,
        "this many examples": data.examples / _MEASURED_EXAMPLES,
        "an adapter with this alpha": (config.tuning.alpha / _MEASURED_ALPHA) ** 2,
    }
    beyond = {cause: times for cause, times in excess.items() if times > 1}
    measured = _MEASURED_RATES[data.task]
    rate = max(standard, float(f"{measured / math.sqrt(math.prod(beyond.values())):.1g}"))
    if rate == measured:
        return Choice(key, rate, "A small model needs a high rate to learn this in a short run.")
    how = (
        "The standard rate, which is safe"
        if rate == standard
        else "Lower than for a small, short run, to be safe"
    )
    return Choice(key, rate, f"{how} for {' and '.join(beyond)}.")


def _keep_best(config: RunConfig, data: DataFacts, *, validates: bool) -> Choice:
    key = "training.keep_best"
    if not validates:
        return Choice(key, False)
    if config.pruning.kind != "none":
        return Choice(key, False, "An earlier checkpoint would not be fully pruned.")
    if config.training.max_steps or not config.training.is_auto("epochs"):
        return Choice(key, False, "You set the length, so the result is the model at its end.")
    return Choice(
        key, True, "If an earlier checkpoint does clearly better on the held-out rows, it is the result."
    )


def _temperature(config: RunConfig) -> Choice:
    reason = "A higher one would spread the teacher's predictions over the whole vocabulary."
    return Choice("objective.temperature", 1.0, reason if config.teacher else "")


def _is_measured(config: RunConfig, data: DataFacts) -> bool:
    """Whether it is the kind of run that the rule was fitted on: an adapter that imitates answers."""
    adapts = config.tuning.kind != "full" and not config.model.startswith(NEW_MODEL)
    return adapts and not config.objective.uses_pairs and data.task is not None


def _suited(table: dict[int, int], examples: int) -> int:
    return [value for value, fewest in table.items() if examples >= fewest][-1]


def _rounded_up(share: float) -> float:
    """To two significant digits."""
    digits = 1 - math.floor(math.log10(share))
    return math.ceil(round(share * 10**digits, 6)) / 10**digits
