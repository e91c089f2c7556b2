"""Whether a model is good enough to use, and its score in plain sentences."""

from dataclasses import replace

from studio.data.rows import counted, quoted
from studio.results.evaluation import Verdict
from studio.results.scores import Baseline, Share, TaskReport, percent
from studio.scoring import lessons

ENOUGH_ROWS = 30
BALANCE = 0.1  # how far the mean recall may be under the target
MOST_INVALID = 0.05  # of the answers that nothing holds
MOST_SEEN = 0.1  # of the rows, in training
_NAMED = 2
_ALLOWED = {"labels": "the labels", "json": "the schema"}


def shortfalls(report: TaskReport, target: float) -> list[str]:
    """Each way in which a report with an accuracy misses the rule for a usable model."""
    scores = report.scores
    assert scores.accuracy
    found = []
    if scores.accuracy.value < target:
        is_near = str(scores.accuracy) == percent(target)  # Rounded, it would seem to meet it.
        found.append(f"That is {'just ' * is_near}under the target of {percent(target)}.")
    elif scores.balanced_accuracy is not None and scores.balanced_accuracy < target - BALANCE:
        found.append(
            f"It misses its rarer labels: the average label is {percent(scores.balanced_accuracy)} right."
        )
    if scores.unheld_valid and _invalid(scores.unheld_valid).value > MOST_INVALID:
        found.append(f"Too many of its own answers are outside {_ALLOWED[report.task.kind]}.")
    return found


def is_usable(report: TaskReport, target: float) -> bool | None:
    """None if nothing marks the rows, or too few of them are known to be new to rule it in."""
    accuracy = report.scores.accuracy
    if not accuracy:
        return None
    if _has_few(report) or _has_seen_many(report):
        return False if accuracy.interval[1] < target else None
    if shortfalls(report, target):
        return False
    return None if report.trained_on is None else True


def led_by_task(verdict: Verdict, target: float) -> Verdict:
    """Puts the task's score first. Where rows are marked, what the held-out loss says is left to the table."""
    report = verdict.report
    assert report
    held = "" if report.origin == "file" else "held-out "
    compared = [_compared(baseline, report) for baseline in report.baselines]
    accuracy = report.scores.accuracy
    if not accuracy:
        overlap = percent(report.score.value)
        whose = "the teacher's" if report.is_all_written else "the expected ones"
        fact = f"On {counted(report.score.rows, f'{held}row')}, its answers overlap {whose} by {overlap}."
        limit = "Whether its answers are good enough shows only in reading them, or to a judge model."
        headline = verdict.headline or f"{overlap} overlap with the expected answers"
        return replace(
            verdict,
            headline=headline,
            sentences=(
                *_of_the_judge(report),
                fact,
                *compared,
                *lessons.about_footprints(report),
                *verdict.sentences,
                limit,
            ),
        )
    if report.is_agreement:
        return _led_by_agreement(verdict, report, target, [*lessons.about_agreement(report, held), *compared])

    usable = is_usable(report, target)
    is_unproven = report.trained_on is None and is_usable(replace(report, trained_on=0), target)
    low, high = map(percent, accuracy.interval)
    judged = ", says the judge" if report.judge else ""
    sentences = [f"It gets {accuracy.count:,} of {counted(accuracy.total, f'{held}row')} right{judged}."]
    if report.marks_facts:
        asked = counted(accuracy.total, f"{held}question")
        sentences = [f"With the book closed, it gets {accuracy.count:,} of {asked} right{judged}."]
    sentences += shortfalls(report, target) if usable is False else []
    sentences += [f"That meets the target of {percent(target)}."] if usable else []
    if not (_has_seen_many(report) or is_unproven):  # It allows only for chance.
        sentences.append(f"On new rows like these, expect {low} to {high}.")
    if usable is None and _has_few(report):
        different = "different " * (accuracy.total >= ENOUGH_ROWS)
        sentences.append(f"It takes at least {ENOUGH_ROWS} {different}rows to tell whether it is usable.")
    if report.trained_on:
        sentences.append(f"It was trained on {report.trained_on:,} of these rows, which flatters the score.")
    sentences += [*compared, *_forgetting(verdict), *_unheld(report), *_of_the_judge(report)]
    sentences += lessons.about_documents(report) + lessons.about_footprints(report)
    finding = {True: "ready to use", False: "not usable yet", None: "too few new rows to tell"}[usable]
    if is_unproven:
        finding = "ready to use, if these rows are new to it"
        sentences.insert(1, "Nothing says which rows this model was trained on, so they may be among them.")
    finding = lessons.retrieval_finding(report) or finding
    verdict = replace(verdict, usable=usable, headline=f"{accuracy} right: {finding}")
    # It recites the document's sentence, so its loss on "November" rises as it learns to get that right.
    if report.marks_facts and accuracy.count and verdict.outcome in ("overfitted", "worse"):
        verdict = replace(verdict, outcome="unknown", use_step=None)
    # A model that grows surer pays more for each mistake, so its loss can rise while it makes fewer.
    if verdict.outcome == "overfitted" and not usable:
        sentences.append(verdict.sentences[0])
    return replace(verdict, sentences=tuple(sentences))


def _led_by_agreement(verdict: Verdict, report: TaskReport, target: float, sentences: list[str]) -> Verdict:
    """It can show that a student falls short, but never that it is usable: the teacher may not be."""
    is_close = is_usable(replace(report, trained_on=report.trained_on or 0), target)
    finding = {True: "close to its teacher", False: "short of its teacher", None: "too few new rows to tell"}[
        is_close
    ]
    if report.trained_on:
        sentences.append(f"It was trained on {report.trained_on:,} of these rows, which flatters the score.")
    sentences += [
        *lessons.about_footprints(report),
        *_forgetting(verdict),
        *_unheld(report),
        *_of_the_judge(report),
    ]
    return replace(
        verdict,
        usable=False if is_close is False else None,
        headline=f"{report.score}: {finding}",
        sentences=tuple(sentences),
    )


def _forgetting(verdict: Verdict) -> list[str]:
    return [verdict.forgetting] if verdict.has_drifted else []


def _has_few(report: TaskReport) -> bool:
    """A copy of a row tells nothing more."""
    return len({row.key for row in report.rows}) < ENOUGH_ROWS


def _has_seen_many(report: TaskReport) -> bool:
    return (report.trained_on or 0) > MOST_SEEN * report.score.rows


def _of_the_judge(report: TaskReport) -> list[str]:
    trial = report.judge_trial
    if not trial:
        return []
    right = trial.right
    wrong = trial.wrong
    fact = (
        f"In a trial, the judge passed {right.count} of {counted(right.total, 'right answer')} "
        f"and {wrong.count} of {counted(wrong.total, 'wrong one')}"
    )
    return [f"{fact}." if trial.is_passed else f"{fact}, so its marks are not used. Try a larger one."]


def _compared(baseline: Baseline, report: TaskReport) -> str:
    subject = f"The {baseline.name[0].lower()}{baseline.name[1:]}{',' * (',' in baseline.name)}"
    fact = f"{subject} gets {percent(baseline.value)}"
    if baseline.rows < report.score.rows:
        which = (
            f"{baseline.rows:,} with your answers"
            if baseline.kind == "teacher"
            else f"first {baseline.rows:,}"
        )
        fact += f" on the {which}, against {percent(baseline.own_value)}"
    if baseline.standing == "worse":
        return f"{fact}."
    if baseline.standing == "level" and baseline.value < baseline.own_value:
        return f"{fact}, and may be as good: the gap could be chance."
    if baseline.kind == "teacher" or not baseline.value:
        return f"{fact}."
    means = "retrieval" if baseline.kind == "retrieval" else "a prompt" if baseline.instruction else "it"
    return f"{fact}, so {means} does this job {'better' if baseline.standing == 'better' else 'as well'}."


def _unheld(report: TaskReport) -> list[str]:
    scores = report.scores
    if not scores.unheld_valid:
        return []
    allowed = _ALLOWED[report.task.kind]
    invalid = _invalid(scores.unheld_valid)
    if not invalid.count:
        return [f"The model keeps to {allowed} by itself."]
    strays = dict.fromkeys(row.unheld or row.answer for row in report.rows if row.unheld_valid is False)
    named = " and ".join(quoted(" ".join(stray.split()), 40) for stray in list(strays)[:_NAMED])
    such_as = f", such as {named}" if report.task.kind == "labels" else ""
    return [
        f"With nothing to hold it to {allowed}, as in a plain call of Ollama, it gets {scores.unheld_accuracy} "
        f"and gives {counted(invalid.count, 'answer')} outside {'them' if such_as else 'it'}{such_as}."
    ]


def _invalid(valid: Share) -> Share:
    return Share(valid.total - valid.count, valid.total)
