"""The verdict's sentences where a teacher wrote the data: about documents, or for a smaller model to learn from."""

from studio.data.rows import counted
from studio.results.scores import Footprint, TaskReport, percent

_SEARCH = (
    "Give the base model a search over the documents: that needs no training, and follows their changes."
)


def retrieval_finding(report: TaskReport) -> str:
    """The end of the headline, if retrieval does at least as well as the model."""
    retrieval = report.baseline("retrieval")
    if not retrieval or retrieval.standing == "worse" or retrieval.value < retrieval.own_value:
        return ""
    if retrieval.standing == "better":
        return "retrieval alone is the better choice"
    return "retrieval alone does as well" if retrieval.value else ""


def about_documents(report: TaskReport) -> list[str]:
    """What to do about retrieval, and what the marks rest on."""
    if not report.marks_facts:
        return []
    sentences = [_SEARCH] if retrieval_finding(report) else []
    own = report.own_rows
    if own.total < len(report.rows):
        written = f"A model wrote {len(report.rows) - own.total:,} of the questions"
        sentences.append(
            f"{written}. Of your own, it gets {own.count:,} of {own.total:,} right."
            if own.total
            else "A model wrote the questions, so add some in your own words."
        )
    if not report.judge:
        sentences.append(
            "Answers are marked by their words, so one in quite other words may be marked wrong."
        )
    return sentences


def about_agreement(report: TaskReport, held: str) -> list[str]:
    """A student that repeats its teacher's mistakes agrees with it all the same."""
    assert report.teacher and report.scores.accuracy
    same = report.scores.accuracy
    own = report.own_rows
    teachers = f"the answer of its teacher, {report.teacher.name},"
    count = f"{same.count:,} of {counted(same.total, f'{held}row')}"
    fact = f"It gives {teachers} on {count}."
    if own.total:
        written = f"{same.count - own.count:,} of {same.total - own.total:,}"
        fact = f"It gives the expected answer on {count}. Where that is {teachers} it does on {written}."
    limit = "That is agreement and not accuracy: where the teacher is wrong, so is the student."
    return [fact, limit, _on_own_rows(report)]


def _on_own_rows(report: TaskReport) -> str:
    own = report.own_rows
    if not own.total:
        return "To measure accuracy, test it on rows with answers of your own."
    low, high = map(percent, own.interval)
    return f"On the {counted(own.total, 'row')} with your own answers, it gets {own} right ({low} to {high})."


def about_footprints(report: TaskReport) -> list[str]:
    student = report.footprint
    teacher = report.teacher
    if not (student and teacher):
        return []
    known = f", against the teacher's {described}" if (described := _described(teacher)) else ""
    return [f"It has {_described(student)}{known}."]


def _described(model: Footprint) -> str:
    size = model.size and f"{model.size} parameters"
    speed = model.speed and f"{model.speed} answers a second" + (f" on {model.place}" if model.place else "")
    return " and ".join(filter(None, [size, speed]))
