"""Gives a model and its baselines one exam, and puts the results together."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, takewhile

import numpy as np

from studio.data.rows import counted
from studio.engine.evaluate import measure
from studio.engine.evaluate.evaluator import Evaluator, Measured, Retrieval
from studio.engine.evaluate.exam import Exam
from studio.engine.evaluate.seen_rows import seen_by
from studio.engine.text.corpus import Examples
from studio.models.seen import SeenRows, among
from studio.models.trained import TrainedModel
from studio.results.documents import TeacherRecord
from studio.results.evaluation import Answer, Comparison, Verdict
from studio.results.scores import Baseline, Footprint, MarkedRow, Share, TaskReport
from studio.scoring import classifier
from studio.scoring.background import Background
from studio.scoring.baselines import baseline
from studio.scoring.cases import cases_in
from studio.scoring.figures import task_score, task_scores
from studio.scoring.prompts import instruction_for

SHOWN = 8
RETRIEVED = 3  # passages for each question


@dataclass(frozen=True, kw_only=True)
class Entrants:
    """The measured model, and what it is compared with and judged by."""

    model: TrainedModel
    base: TrainedModel | None = None
    judge: TrainedModel | None = None
    training: Examples | None = None  # the run's, in random order
    instruction: str = "auto"
    tell: bool = False  # whether `model` is given the instruction too
    background: Background = field(default_factory=Background)


def examine(evaluator: Evaluator, exam: Exam, entrants: Entrants) -> tuple[Verdict, np.ndarray]:
    """The figures, with no conclusions yet, and each example's gain over the base."""
    exam = replace(exam, has_judge=bool(entrants.judge))
    model = entrants.model
    instruction = instruction_for(exam.task, entrants.instruction, by_facts=exam.marker.by_facts)
    retrieval = None
    if (index := entrants.background.index) and exam.cases:
        retrieval = Retrieval([index.search(one.prompt, RETRIEVED) for one in exam.asked], instruction)
    name = "the tuned model" if entrants.base else "the model"
    own = evaluator.measure(
        exam,
        model,
        name,
        instruction if entrants.tell else "",
        retrieval=None if entrants.base else retrieval,
    )
    other = None
    if base := entrants.base:
        if not base.precision:  # Otherwise a difference in rounding would count as an effect of training.
            base = replace(base, precision=model.precision)
        if entrants.instruction == "auto" and _knows_the_task(base, exam):
            instruction = ""
        same_examples = replace(exam, order=exam.order[: len(own.losses.logprobs)])
        other = evaluator.measure(
            same_examples, base, "the base model", instruction, is_baseline=True, retrieval=retrieval
        )
    examples = len((other or own).losses.logprobs)
    answered = len((other or own).answers)
    verdict = Verdict(
        own.scores(exam, examples, answered),
        _samples(exam, own, other),
        other.scores(exam, examples, answered) if other else None,
        out_of_time=examples < len(exam.order),
        report=_report(evaluator, exam, entrants, own, other, retrieval) if own.rows else None,
    )
    return verdict, measure.gains(other.losses, own.losses) if other else np.empty(0)


def _knows_the_task(model: TrainedModel, exam: Exam) -> bool:
    """A model that was tuned for it does best when it is asked as it was trained."""
    if model.task:
        own = model.task
        has_labels = set(own.labels) >= set(exam.task.labels)
        return has_labels and (own.kind, own.schema) == (exam.task.kind, exam.task.schema)
    return bool(model.adapter)  # Not its `parent`, which the copy that a run keeps of it may lack.


def _report(
    evaluator: Evaluator,
    exam: Exam,
    entrants: Entrants,
    own: Measured,
    other: Measured | None,
    retrieval: Retrieval | None,
) -> TaskReport:
    groups = [own.rows, other.rows if other else [], (other or own).open_book, _teachers_rows(exam)]
    trial = None
    if entrants.judge:
        rows, trial = evaluator.judged(list(chain(*groups)), entrants.judge, own.rows)
        judged = iter(rows)
        groups = [list(islice(judged, len(group))) for group in groups]
    own_rows, base_rows, open_book, teachers_rows = groups
    baselines = []
    if other:
        name = "Base model, told the task" if other.instruction and not exam.marker.by_facts else "Base model"
        baselines.append(baseline("model", name, base_rows, own_rows, instruction=other.instruction))
    if retrieval:
        name = "Base model with retrieval" if other else "Same model with retrieval"
        baselines.append(
            baseline("retrieval", name, open_book, own_rows, detail=_how_retrieved(exam, retrieval))
        )
    if teachers_rows:
        detail = "What it answered as the data was written, on the rows that have an answer of yours."
        baselines.append(baseline("teacher", "Teacher", teachers_rows, own_rows, detail=detail))
    if exam.task.kind == "labels" and entrants.training:
        evaluator.monitor.progress("Training the word-count classifier")
        baselines += _classifier(exam, entrants.training, own_rows)
    judge = trial.name if trial and trial.is_passed else None
    model = entrants.model
    seen = seen_by(str(model.folder), model.trust, evaluator.monitor)
    writer = next((row.written_by_model for row in own_rows if row.written_by_model), "")
    teacher = entrants.background.teacher or (TeacherRecord(name=writer) if writer else None)
    if exam.marker.by_facts:  # The answers are the documents', and the teacher only asked.
        teacher = None
    return TaskReport(
        task=exam.task,
        score=task_score(exam.task, own_rows, judge, exam.metric),
        scores=task_scores(exam.task, own_rows),
        rows=tuple(own_rows),
        baselines=tuple(baselines),
        instruction=own.instruction,
        trained_on=_trained_on(exam, model, seen) if seen else None,
        judge=judge,
        judge_trial=trial,
        marks_facts=exam.marker.by_facts,
        teacher=_footprint(teacher) if teacher else None,
        footprint=own.footprint if teacher else None,
    )


def _teachers_rows(exam: Exam) -> list[MarkedRow]:
    answered = takewhile(lambda case: case.provenance.teacher_model_answer, exam.cases)
    return [
        exam.marker.row(case, Answer(case.provenance.teacher_model_answer, 0, "stop")) for case in answered
    ]


def _footprint(teacher: TeacherRecord) -> Footprint:
    return Footprint(
        name=teacher.name,
        parameters=teacher.parameters,
        size_bytes=teacher.size_bytes,
        answers_per_second=teacher.answers / teacher.seconds if teacher.seconds else None,
        place=teacher.address or teacher.device,
    )


def _how_retrieved(exam: Exam, retrieval: Retrieval) -> str:
    """Whether a miss is the search's or the reader's."""
    pairs = [
        (one.case.provenance, found)
        for one, found in zip(exam.asked, retrieval.found, strict=True)
        if one.case
    ]
    hits = [
        any(passage.text == known.source_text for passage in found)
        for known, found in pairs
        if known.written_by_model
    ]
    how = f"It reads the {RETRIEVED} passages that BM25 ranks first for each question."
    return f"{how} The question's own is among them for {Share(sum(hits), len(hits))}." if any(hits) else how


def _trained_on(exam: Exam, model: TrainedModel, seen: SeenRows) -> int:
    digests = exam.examples.digests[[question.example for question in exam.asked if question.case]]
    as_trained = np.array([case.prompt_digest(model.system_prompt) for case in exam.cases], np.uint64)
    return int(among(np.column_stack([digests, as_trained]), seen.learnt).sum())


def _classifier(exam: Exam, examples: Examples, own_rows: Sequence[MarkedRow]) -> list[Baseline]:
    training = cases_in(map(examples.example, range(min(len(examples), classifier.MOST_ROWS))))
    labels = classifier.classify(training, [exam.marker.label(case.text) for case in training], exam.cases)
    if labels is None:
        return []
    pairs = zip(exam.cases, labels, strict=True)
    rows = [exam.marker.row(case, Answer(label, 0, "stop")) for case, label in pairs]
    detail = (
        f"TF-IDF with logistic regression, trained on {counted(len(training), 'training row')} of the run."
    )
    return [baseline("classifier", "Word-count classifier", rows, own_rows, detail=detail)]


def _samples(exam: Exam, own: Measured, other: Measured | None) -> tuple[Comparison, ...]:
    before = [answer.shown for answer in other.answers[:SHOWN]] if other else [None] * SHOWN
    rows = zip(exam.asked, own.answers, before, strict=False)
    return tuple(Comparison(asked.prompt, asked.expected, answer.shown, base) for asked, answer, base in rows)
