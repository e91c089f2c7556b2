"""Lists in a cell: of answers, of questions, or of both."""

from statistics import fmean

from studio.data import columns
from studio.data.mapping import vocabulary
from studio.data.mapping.conditions import verdict
from studio.data.mapping.formats import structure
from studio.data.mapping.known.entry import Columns, Known, column_for, is_answered, passage_of
from studio.data.mapping.sample import Sample
from studio.data.messages.providers import are_unattributed
from studio.data.rows import quoted
from studio.results.data import Finding, Remedy

_LONGER = 2  # Texts that are so many times as long as those before them are plainly answers.


def intents(sample: Sample, parts: Columns) -> Known | None:
    """A chatbot's intents, once their patterns are unfolded: each gets the intent's reply, or else its name."""
    if sample.unfold not in sample.columns or is_answered(parts):
        return None
    response = column_for(sample, parts, "response", (sample.unfold,)) or sample.named(
        "intent tag label name"
    )
    return Known({"prompt": sample.unfold, "response": response}) if response else None


def first_answer(sample: Sample, parts: Columns) -> Known | None:
    """SQuAD's spans, TriviaQA's aliases and lists of accepted answers. Another structure is an answer as it is."""
    response = parts.get("response")
    value = sample.first(response) if response and "prompt" in parts else None
    if not response or not isinstance(value, list | dict) or not value:
        return None
    item = value[0] if isinstance(value, list) else value
    name = columns.plain(response)
    is_plural = name in ("answer", "answers", "responses", "completions", "targets", "outputs")
    if isinstance(item, dict) and "text" in item and ("answer_start" in item or name == "answers"):
        path = f"{response}.text[0]"
    elif isinstance(value, dict) and value.keys() >= {"value", "aliases"}:
        path = f"{response}.value"
    elif isinstance(item, str) and (is_plural or sample.unfold):
        path = f"{response}[0]"
    else:
        return None
    found = parts | {"response": path}
    text = f"Of the answers in {quoted(response)}, the first is trained."
    whole = Remedy("Train the whole cell, as JSON", {"columns": parts | {"response": f"{{{response}|json}}"}})
    # Under a name such as "answer", or written as JSON text, several items may be one answer.
    are_several = name.endswith("s") and name not in (
        "targets",
        "outputs",
    )  # These may hold a tag for each word.
    may_be_one = not are_several and (not sample.unfold or isinstance(sample.values(response)[0], str))
    if may_be_one and isinstance(item, str) and sample.values(f"{response}[1]"):
        remedies = (Remedy("That is right", {"columns": found}), whole)
        text += " The others are lost, if the whole list is the answer."
        return Known(found, Finding("first_answer", "warning", text, remedies=remedies))
    return Known(found, Finding("first_answer", "info", text, remedies=(whole,)))


def dialogue(sample: Sample, parts: Columns) -> Known | None:
    """CoQA's questions lean on the earlier ones, so they stay one conversation."""
    if not _is_dialogue(sample):
        return None
    questions = "questions.input_text" if sample.values("questions.input_text") else "questions"
    found = {"messages": f"{{{questions},answers.input_text|turns}}"}
    passage = passage_of(sample, found)
    return Known(found | {"input": passage} if passage else found)


def turn_mask(sample: Sample, parts: Columns) -> Known | None:
    """A list beside a conversation that says which of its turns to train."""
    name = sample.named("lossmask lossmasks trainmask turnmask loss train weights")
    turns = sample.first(parts.get("messages", ""))
    mask = sample.first(name) if name else None
    if not (isinstance(turns, list) and isinstance(mask, list) and len(turns) == len(mask)):
        return None
    if not all(map(verdict, mask)):
        return None
    text = f"The answers that {quoted(name)} marks with 0 or false are not trained."
    found = parts | {"messages": f"{{{parts['messages']},{name}|masked}}"}
    return Known(
        found, Finding("turn_mask", "info", text, remedies=(Remedy("Train them all", {"columns": parts}),))
    )


def unattributed_turns(sample: Sample, parts: Columns) -> Known | None:
    """Texts are read as the user and the assistant by turns, but MT-Bench's are all the user's."""
    name = parts.get("messages", "")
    if "chosen" in parts or not are_unattributed(sample.first(name)):
        return None
    chats = [chat for chat in map(structure, sample.values(name)) if are_unattributed(chat)]
    asked, answered = ([len(text) for chat in chats for text in chat[start::2]] for start in (0, 1))
    answers = next((other for other in sample.columns if _answers_each(sample, other, name)), None)
    if not answers and (not answered or fmean(answered) >= _LONGER * fmean(asked)):
        return None
    text = (
        f"The texts in {quoted(name)} don't say who speaks, so every second one is trained as an answer. "
        "If they are all questions, the model learns to ask, and you need a column with their answers."
    )
    remedies = [Remedy("They take turns", {"columns": parts})]
    if answers:
        both = f"{{{columns.typeable(name)},{columns.typeable(answers)}|turns}}"
        found = {part: one for part, one in parts.items() if one != answers} | {"messages": both}
        remedies.insert(0, Remedy(f"Their answers are in {quoted(answers, 20)}", {"columns": found}))
    return Known(parts, Finding("unattributed_turns", "warning", text, remedies=tuple(remedies)))


def _answers_each(sample: Sample, name: str, questions: str) -> bool:
    if name == questions or not (vocabulary.suggests(name, "response") or "reference" in columns.plain(name)):
        return False
    rows = (map(structure, (row.get(name), row.get(questions))) for row in sample.rows)
    return any(are_unattributed(one) and are_unattributed(two) and len(one) == len(two) for one, two in rows)


def _is_dialogue(sample: Sample) -> bool:
    return all(isinstance(sample.first(path), list) for path in ("questions", "answers.input_text"))


def has_unanswerable(sample: Sample, parts: Columns) -> bool:
    """As SQuAD 2.0 has: rows with an empty list of answers."""
    response = parts.get("response", "")
    has_passage = "input" in parts and response.endswith("[0]")
    return has_passage and len(sample.values(response)) < len(sample.rows)


def side_by_side(sample: Sample) -> str | None:
    """A list of questions and the list of their answers."""
    if _is_dialogue(sample):
        return None
    questions = sample.named("questions prompts instructions")
    answers = sample.named("answers responses completions outputs")
    first = sample.first(questions) if questions else None
    is_listed = isinstance(first, list) and first and isinstance(first[0], str)
    return (
        f"{questions},{answers}"
        if is_listed and answers and isinstance(sample.first(answers), list | dict)
        else None
    )


def patterns(sample: Sample) -> str | None:
    """The list of things that a user may say, in a file of intents."""
    name = sample.named("patterns utterances trainingphrases userinputs")
    if not name and sample.named("intent tag"):
        name = sample.named("examples questions phrases text")
    if not name and isinstance(sample.first(sample.named("answer response") or ""), str):
        name = sample.named("questions")
    first = sample.first(name) if name else None
    return name if isinstance(first, list) and first and isinstance(first[0], str) else None
