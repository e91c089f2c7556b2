"""Answers every row of a file, and writes the rows out again with their answers."""

import json
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from studio import paths
from studio.config import PredictConfig
from studio.data import writers
from studio.data.examples import Conversation
from studio.data.prepared.json_forms import unfenced
from studio.data.rows import BadRow, counted, quoted
from studio.data.unanswered.prompts import PromptBuilder
from studio.data.unanswered.sheet import Sheet
from studio.engine import hardware
from studio.engine.evaluate.tasks import task_of_run
from studio.engine.generate.generator import Generator
from studio.engine.generate.loaded import Generators
from studio.engine.generate.predictions import Prediction, Predictor, Prompt
from studio.engine.model import loader
from studio.engine.text.run_examples import run_examples
from studio.errors import Cancelled, StudioError
from studio.events import Monitor, Progress
from studio.jobs.outputs import resolve_for
from studio.jobs.sheets import open_sheet
from studio.models.trained import TrainedModel, with_bits
from studio.results.predictions import PredictedRow, PredictResult
from studio.results.task import Task

THOUGHT_TOKENS = 4096
_SHOWN_ROWS = 500
_SHOWN_CHARS = 500
_NOT_REACHED = PredictedRow(note="The job stopped before this row.")
_NOTE = "prediction_note"
_ORIGIN = "prediction_source"


def predict(config: PredictConfig, monitor: Monitor | None = None) -> PredictResult:
    """Once a row is answered, the file is written however the job ends. Cancelling then returns."""
    monitor = monitor or Monitor()
    out = paths.expand(config.out).absolute()
    writers.check_destination(out, [paths.expand(config.data)], config.overwrite)
    hardware.pick_device(config.device)
    found = resolve_for("source", config.source, monitor, trust=config.trust_remote_code)
    (model,) = with_bits([found], config.base_bits)
    sheet, builder = open_sheet(config, model, monitor)
    writers.check_destination(out, sheet.paths, config.overwrite)
    writers.check_fits(out, sheet.columns, (row if isinstance(row, dict) else {} for row in sheet.rows))
    for warning in sheet.warnings:
        monitor.warn(warning)
    task = _task_of(model, monitor) if config.hold else Task()
    rows = [_NOT_REACHED] * len(sheet.rows)
    answered = 0
    stopped = False
    try:
        for number, row in _answer_rows(config, model, task, builder, sheet, monitor):
            rows[number] = row
            answered += not row.note
    except Cancelled:
        if not answered:
            raise
        stopped = True
    except BaseException:
        if answered:
            _write(out, sheet, rows, task, monitor)
            monitor.warn(f"The {answered:,} rows that were answered are in {out}.")
        raise
    finally:
        hardware.release_memory()
    _write(out, sheet, rows, task, monitor)
    labels = Counter(row.prediction for row in rows if task.labels and not row.note)
    return PredictResult(
        out, len(rows), answered, stopped, dict(labels.most_common()), (*rows[:_SHOWN_ROWS],)
    )


def _task_of(model: TrainedModel, monitor: Monitor) -> Task:
    if model.task or not model.run:
        return model.task or Task()
    data = model.run.config().data  # Version 1 recorded no task, so the run's examples have to tell.
    encoder = loader.load_encoder(model, data.max_length, data.train_on, model.thinking)
    try:
        return task_of_run(model, run_examples(model, encoder, monitor), monitor)
    except StudioError as error:
        monitor.warn(f"The answers are not held to labels or a schema. {error.cause}")
        return Task()


def _answer_rows(
    config: PredictConfig,
    model: TrainedModel,
    task: Task,
    builder: PromptBuilder,
    sheet: Sheet,
    monitor: Monitor,
) -> Iterator[tuple[int, PredictedRow]]:
    """The model lives only as long as this does."""
    with (
        hardware.needing_memory("answer", "Use 4 bits, or shorter rows."),
        Generators([model], hardware.pick_device(config.device), monitor).using(0) as generator,
    ):
        yield from _Answerer(generator, model, task, builder, config.max_tokens).answers(sheet, monitor)


class _Answerer:
    def __init__(
        self, generator: Generator, model: TrainedModel, task: Task, builder: PromptBuilder, max_tokens: int
    ) -> None:
        self._task = task
        self._builder = builder
        self._max_tokens = max_tokens
        self._generator = generator
        self._encoder = generator.encoder
        self._context = generator.context
        self._thinks = model.thinks
        may_think = self._encoder.template.thoughts.is_own if model.thinks is None else model.thinks
        self._thought_tokens = THOUGHT_TOKENS if may_think else 0

    def answers(self, sheet: Sheet, monitor: Monitor) -> Iterator[tuple[int, PredictedRow]]:
        total = len(sheet.rows)
        monitor.progress("Answering", 0, total, "rows")
        for done, answer in enumerate(self._answers(sheet, monitor), 1):
            yield answer
            # `progress` would raise on Cancel, before the step's other answers were taken.
            monitor.emit(Progress("Answering", done, total, "rows"))

    def _answers(self, sheet: Sheet, monitor: Monitor) -> Iterator[tuple[int, PredictedRow]]:
        """Rows start in order, so a job that is stopped has answered the top of the file."""
        asked: list[tuple[int, str]] = []
        refused: deque[tuple[int, PredictedRow]] = deque()

        def prompts() -> Iterator[Prompt]:
            for number, row in enumerate(sheet.rows):
                monitor.check()
                text = ""
                try:
                    chat = self._builder.build(row)
                    text = chat.messages[-1]["content"][:_SHOWN_CHARS] if number < _SHOWN_ROWS else ""
                    prompt = self._prompt(chat)
                except BadRow as bad:
                    refused.append((number, PredictedRow(text, note=bad.reason)))
                    continue
                asked.append((number, text))
                yield prompt

        for prediction in Predictor(self._generator, self._task, monitor).predict(prompts()):
            while refused:
                yield refused.popleft()
            number, text = asked[prediction.index]
            yield number, replace(self._row(prediction), prompt=text)
        yield from refused

    def _prompt(self, chat: Conversation) -> Prompt:
        try:
            ids = self._encoder.prompt_ids(chat.messages, chat.tools, self._thinks)
        except StudioError as error:
            raise BadRow(error.cause) from None
        if len(ids) >= self._context:
            raise BadRow(f"The prompt has {len(ids):,} tokens, and this model holds {self._context:,}.")
        return Prompt(ids, chat.tools, self._max_tokens, self._thought_tokens)

    def _row(self, prediction: Prediction) -> PredictedRow:
        answer = prediction.answer
        if answer.ending != "stop":
            begun = "" if self._task.labels else answer.text.strip()
            return PredictedRow(
                prediction=begun, note=f"The answer was cut off after {answer.tokens:,} tokens."
            )
        if prediction.confidence is not None:
            return PredictedRow(prediction=answer.text, confidence=round(prediction.confidence, 4))
        if answer.calls:
            return PredictedRow(prediction=json.dumps(list(map(asdict, answer.calls)), ensure_ascii=False))
        return PredictedRow(prediction=unfenced(answer.text) if self._task.schema else answer.text.strip())


def _write(out: Path, sheet: Sheet, rows: list[PredictedRow], task: Task, monitor: Monitor) -> None:
    wanted = {
        "prediction": True,
        "confidence": bool(task.labels),
        _NOTE: any(row.note for row in rows),
        _ORIGIN: bool(sheet.origins),
    }
    added = [name for name, is_wanted in wanted.items() if is_wanted]
    names = {
        name: writers.free_name(name, sheet.columns) if name in added else name for name in sheet.columns
    }
    for name, new in names.items():
        if name != new:
            monitor.warn(f"The file's own column {quoted(name)} is kept as {quoted(new)}.")

    def record(number: int, row: PredictedRow) -> dict[str, Any]:
        cells = sheet.rows[number]
        own = {names[name]: cell for name, cell in cells.items()} if isinstance(cells, dict) else {}
        origin = sheet.origins[number] if sheet.origins else None
        values = (row.prediction or None, row.confidence, row.note or None, origin)
        return {name: value for name, value in zip(wanted, values, strict=True) if name in added} | own

    def records() -> writers.Rows:
        return map(record, range(len(rows)), rows)

    _save(out, [*names.values(), *added], records)
    if escaped := writers.count_escaped(out, records()):
        monitor.warn(
            f"An apostrophe was put before {counted(escaped, 'cell')} that a spreadsheet would run as a formula. "
            "To keep them as they are, save as .xlsx or .jsonl."
        )


def _save(out: Path, columns: list[str], records: Callable[[], writers.Rows]) -> None:
    """The answers may have taken hours, and must outlive a file that is locked or a cell that is too long."""
    try:
        writers.write_rows(out, columns, records())
    except (StudioError, OSError) as error:
        rescue = paths.data_dir() / "predictions" / f"answers-{uuid.uuid4().hex[:8]}.jsonl"
        writers.write_rows(rescue, columns, records())
        cause = error.cause if isinstance(error, StudioError) else f"{error.strerror}."
        raise StudioError(
            f"{out.name} could not be saved. {cause}", f"The answers are in {rescue}."
        ) from None
