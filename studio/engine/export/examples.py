"""The text that an export is fitted to and the text that it is checked on, kept apart."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from studio.config import DataConfig
from studio.data.examples import Conversation, Document, Example, Message
from studio.engine.export.subject import Subject
from studio.engine.generate.answers import context_length
from studio.engine.text.corpus import Corpus, prepare
from studio.engine.text.tokens import Tokens
from studio.errors import StudioError

CHECKED_POSITIONS = 1024
_CHECKED_TOKENS = 3072  # prompts included
_CALIBRATION_ROW = 512

_BUILT_IN = (
    "The ferry left the harbour at six, an hour before the fog lifted. Most of the passengers stayed inside, "
    "where the coffee was free and the windows were warm, but two children stood at the rail and counted the "
    "buoys. By the time the island came into view they had reached forty, and disagreed about three of them.",
    "To make the dough, mix 500 g of flour with 350 ml of water and leave it for half an hour. Add the salt "
    "and the yeast, then fold it every twenty minutes until it holds its shape. Bake it at 230 degrees until "
    "the crust is dark and the loaf sounds hollow when you tap it.",
    'def median(values):\n    """The middle value, or the mean of the two in the middle."""\n'
    "    ordered = sorted(values)\n    middle = len(ordered) // 2\n    if len(ordered) % 2:\n"
    "        return ordered[middle]\n    return (ordered[middle - 1] + ordered[middle]) / 2\n",
    "A shop sells pencils in boxes of 12. A school needs 300 pencils, so it orders 300 / 12 = 25 boxes. If a "
    "box costs 4 dollars, the order comes to 25 * 4 = 100 dollars. Why does the price of one pencil not "
    "matter? Because the school can only buy whole boxes.",
)


@dataclass(frozen=True)
class Examples:
    checked: list[Tokens]
    origin: str  # of `checked`, in words
    calibration: list[np.ndarray] = field(default_factory=list)
    prompts: list[list[Message]] = field(default_factory=list)  # empty unless the data is conversations
    system: str | None = None  # the system prompt that the conversations share


def gather(subject: Subject) -> Examples:
    """From the data named in the settings, or else the run's own, or else a little built-in text."""
    run, given = subject.run, subject.config.data
    data = DataConfig(path=str(Path(given).expanduser()), validation_split=0.2) if given else run and run.data
    if data:
        try:
            return _from_data(subject, data)
        except StudioError as error:
            if given:
                raise StudioError(error.cause, error.remedy, field="data") from None
            subject.monitor.warn(f"The run's data cannot be used, so built-in text stands in. {error.cause}")
    items = [item[0] for text in _BUILT_IN for item in subject.encoder.encode(Document(text))]
    return Examples(_within_budget(items), "built-in text")


def _from_data(subject: Subject, data: DataConfig) -> Examples:
    run = None if subject.config.data else subject.run
    seed, pairs = (run.training.seed, run.objective.uses_pairs) if run else (0, False)
    quiet = subject.monitor.relay(lambda _: None)  # The run has already reported on its data.
    subject.monitor.progress("Reading the examples")
    prepared = prepare(data, subject.encoder, quiet, pairs=pairs, seed=seed)
    train = prepared.train.subset(np.random.default_rng(seed).permutation(len(prepared.train)))
    held, origin = prepared.validation, "held-out examples"
    if held is None:
        spared, order = max(1, len(train) // 5), np.arange(len(train))
        held, origin = train.subset(order[:spared]), "training examples"
        train = train.subset(order[spared:])
    sample = [corpus.example(index) for corpus in (held, train) for index in range(min(8, len(corpus)))]
    prompts = [prompt for prompt in map(_prompt, sample) if prompt]
    systems = {prompt[0]["content"] if prompt[0]["role"] == "system" else None for prompt in prompts}
    return Examples(
        _within_budget([held[index][0] for index in range(min(len(held), CHECKED_POSITIONS))]),
        origin,
        _rows(
            train,
            subject.config.calibration_tokens,
            min(_CALIBRATION_ROW, context_length(subject.model_config)),
        ),
        prompts,
        systems.pop() if len(systems) == 1 and len(prompts) > 1 else None,
    )


def _prompt(example: Example) -> list[Message]:
    """The turns before the first answer."""
    if isinstance(example, Document):
        return []
    messages = example.messages if isinstance(example, Conversation) else example.prompt
    return messages[: next((n for n, one in enumerate(messages) if one["role"] == "assistant"), None)]


def _within_budget(items: list[Tokens]) -> list[Tokens]:
    kept: list[Tokens] = []
    positions, tokens = CHECKED_POSITIONS, _CHECKED_TOKENS
    for item in items:
        if positions <= 0 or tokens <= 0:
            break
        scored = np.flatnonzero(item.trained)[: min(positions, CHECKED_POSITIONS // min(4, len(items)))]
        kept.append(Tokens(item.ids[: scored[-1] + 1], item.trained[: scored[-1] + 1]))
        positions, tokens = positions - len(scored), tokens - len(kept[-1])
    return kept


def _rows(corpus: Corpus, tokens: int, width: int) -> list[np.ndarray]:
    """Examples end to end, cut into rows."""
    count = min(len(corpus), int(np.searchsorted(corpus.sizes[:, 0].cumsum(), tokens)) + 1)
    if not count:
        return []
    ids = np.concatenate([corpus[index][0].ids for index in range(count)])[:tokens].astype(np.int64)
    return np.split(ids, range(width, len(ids), width))
