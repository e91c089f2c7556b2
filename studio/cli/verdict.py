"""Prints a verdict, for a person or as JSON."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from studio.cli.answers import paragraph, print_answers, printable
from studio.files import format_bytes
from studio.results.evaluation import Verdict
from studio.results.scores import JudgeTrial, Share, TaskReport, percent

_ACCURACIES = (0.9, 0.95, 0.99)
_SAMPLES = 3
_LINES = 20  # of labels or fields, weakest first
_NAME_CHARS = 40


def print_verdict(verdict: Verdict, target: float | None = None) -> None:
    if verdict.headline:
        paragraph(" ".join([f"{verdict.headline}.", *verdict.sentences]))
        print()
    report = verdict.report
    if report:
        _print_report(report, target)
    if verdict.base:
        print(f"{'':<22}{'Base':>10}{'Tuned':>10}")
    for figure in verdict.figures():
        print(f"{figure.label:<22}{f'{figure.base:>10}' if verdict.base else ''}{figure.value:>10}")
    print(verdict.basis)
    if report and report.scores.accuracy:
        for place in [place for place, row in enumerate(report.rows) if not row.right][:_SAMPLES]:
            _print_mistake(report, place)
    else:
        for sample in verdict.samples[:_SAMPLES]:
            name = "Tuned" if verdict.base else "Answer"
            answers = [("Base", sample.base_answer), (name, sample.answer), ("Expected", sample.expected)]
            print_answers(sample.prompt, answers)
    if verdict.next_steps:
        print("\nNext steps")
    for step in verdict.next_steps:
        settings = ", ".join(
            f"{key} = {json.dumps(value)}" for key, value in step.changes.items() if value is not None
        )
        how = "`whetstone eval` with --out FILE" if step.kind == "see_rows" else settings
        paragraph(f"{step.title}{f' ({how})' * bool(how)}. {step.reason}", "- ")


def _print_mistake(report: TaskReport, place: int) -> None:
    row = report.rows[place]
    if report.teacher and row.written_by_model:
        print_answers(row.prompt, [("Student", row.answer), ("Teacher", row.expected)])
        return
    answers: list[tuple[str, str | None]] = [("Wrong", row.answer), ("Expected", row.expected)]
    if report.marks_facts:
        retrieval = report.baseline("retrieval")
        answers.insert(1, ("Why", row.note or None))
        answers.append(("Retrieval", retrieval.answers[place] if retrieval else None))
        answers += [("Source", row.source or None), ("Passage", row.passage or None)]
    print_answers(row.prompt, answers)


def _print_rivals(report: TaskReport) -> None:
    if report.marks_facts:
        lines = [[one.name, f"{one.rows:,}", percent(one.value)] for one in report.baselines]
        own = ["This model, book closed", f"{report.score.rows:,}", percent(report.score.value)]
        _table(["", "Questions", "Right"], [*lines, own])
    if report.teacher and report.footprint:
        lines = [
            [
                name,
                one.size,
                format_bytes(one.size_bytes) if one.size_bytes else "",
                one.speed,
                printable(one.place or ""),
            ]
            for name, one in (("Student", report.footprint), ("Teacher", report.teacher))
        ]
        _table(["", "Parameters", "Size", "Answers a second", "On"], lines)


def _print_report(report: TaskReport, target: float | None) -> None:
    _print_rivals(report)
    scores = report.scores
    labels = sorted(scores.labels, key=lambda one: one.f1)
    lines = [
        [one.label, f"{one.rows:,}", *map(percent, (one.precision, one.recall, one.f1))] for one in labels
    ]
    _table(["Label", "Rows", "Precision", "Recall", "F1"], lines)
    cutoffs = [(wanted, scores.cutoff_for(wanted)) for wanted in _accuracies(target)]
    lines = [
        [
            percent(wanted),
            str(one.taken),
            _rounded_down(one.confidence),
            " to ".join(map(percent, one.accuracy.interval)),
        ]
        for wanted, one in cutoffs
        if one
    ]
    _table([f"For an {report.score.metric} of", "Rows left to it", "From confidence", "Expect"], lines)
    if scores.valid and report.task.kind != "labels":
        shares = [
            ("Valid", scores.valid),
            (f"{'Same' if report.is_agreement else 'Right'} as a whole", scores.accuracy),
        ]
        shares += sorted(scores.fields.items(), key=lambda field: field[1].value)
        _table(["", "Rows", "Share"], [[name, f"{one.total:,}", str(one)] for name, one in shares if one])


def _rounded_down(confidence: float) -> str:
    """Rounded up, it would leave out the row that it is taken from."""
    return f"{math.floor(confidence * 1e4) / 1e4:.4f}"


def _table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> None:
    if not lines:
        return
    shown = [
        [" ".join(printable(name).split())[:_NAME_CHARS], *rest] for name, *rest in [header, *lines[:_LINES]]
    ]
    first, *widths = (max(map(len, column)) for column in zip(*shown, strict=True))
    for name, *figures in shown:
        print(name.ljust(first), *map(str.rjust, figures, widths), sep="   ")
    print(f"and {len(lines) - _LINES:,} better ones\n" if len(lines) > _LINES else "")


def _accuracies(target: float | None) -> list[float]:
    return sorted({*_ACCURACIES, target or _ACCURACIES[0]})


def as_json(verdict: Verdict, target: float | None) -> str:
    values = {**asdict(verdict.scores), **_task_values(verdict.report, target), "usable": verdict.usable}
    values |= {"headline": verdict.headline, "sentences": verdict.sentences}
    values["next_steps"] = list(map(asdict, verdict.next_steps))
    if verdict.base:
        values |= {"base": asdict(verdict.base), "outcome": verdict.outcome, "use_step": verdict.use_step}
    values["samples"] = list(map(asdict, verdict.samples))
    text = json.dumps(values)
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2)  # JSON has no NaN.


def _task_values(report: TaskReport | None, target: float | None) -> dict[str, Any]:
    if not report:
        return {"task": "text", "accuracy": None}
    scores = report.scores
    labels = {
        one.label: {"rows": one.rows, "precision": one.precision, "recall": one.recall, "f1": one.f1}
        for one in scores.labels
    }
    values = {
        "task": report.task.kind,
        "accuracy": _value(scores.accuracy),
        "agreement": None,
        "interval": report.score.interval,
        "valid": _value(scores.valid),
        "unheld_accuracy": _value(scores.unheld_accuracy),
        "unheld_valid": _value(scores.unheld_valid),
        "overlap": scores.overlap,
        "macro_f1": scores.macro_f1,
        "labels": labels or None,
        "confusion": scores.confusion or None,
        "fields": {name: share.value for name, share in scores.fields.items()} or None,
        "cutoffs": {str(wanted): _cutoff(report, wanted) for wanted in _accuracies(target)}
        if scores.cutoffs
        else None,
        "baselines": [
            {name: value for name, value in vars(baseline).items() if name not in ("answers", "marks")}
            for baseline in report.baselines
        ],
        "trained_on": report.trained_on,
        "judge_trial": _trial(report.judge_trial) if report.judge_trial else None,
        "rows_fingerprint": report.score.fingerprint,
        "teacher": asdict(report.teacher) if report.teacher else None,
        "student": asdict(report.footprint) if report.footprint else None,
    }
    if report.is_agreement:
        own = report.own_rows
        values["agreement"] = report.score.value
        values["accuracy"] = own.value if own.total else None
        values["unheld_accuracy"] = None
    return values


def _trial(trial: JudgeTrial) -> dict[str, Any]:
    return {**asdict(trial), "passed": trial.is_passed}


def _cutoff(report: TaskReport, accuracy: float) -> dict[str, float] | None:
    cutoff = report.scores.cutoff_for(accuracy)
    if not cutoff:
        return None
    return {"confidence": cutoff.confidence, "share": cutoff.taken.value, "accuracy": cutoff.accuracy.value}


def _value(share: Share | None) -> float | None:
    return share.value if share else None
