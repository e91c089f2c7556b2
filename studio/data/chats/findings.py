"""What the user is told about conversations that were rewritten, or could not be."""

from collections.abc import Iterator
from typing import Any

from studio.config.data import CONDITION
from studio.data.columns import LABELS, first_named, plain
from studio.data.rows import counted, quoted
from studio.results.data import Finding, Remedy


def chat_findings(about: dict[str, Any]) -> Iterator[Finding]:
    chats = about.get("chats", {})
    if columns := chats.get("joined"):
        yield _joined(columns, chats["passed_over"] if about["complete"] else 0)
        if (label := first_named(LABELS, chats.get("varying", ()))) and not columns["is_chosen"]:
            yield _labelled(columns["content"], label)
    if about["kind"] == "text" and (columns := chats.get("replies")):
        yield _replies(columns)
    if "listed_tools" in chats:
        text = (
            "Tools that a system prompt lists, and calls such as [name(key=value)], are trained in the model's "
            "own form. The sentences of the prompt that ask for the other form are left out."
        )
        yield Finding("listed_tools", "info", text)
    if count := chats.get("forked"):
        text = f"In {counted(count, 'chat')} with several replies to a message, the best-ranked branch is trained."
        yield Finding("best_branch", "info", text, count)
    if count := chats.get("used_tools"):
        text = (
            f"ChatGPT used its own tools, such as search, in {counted(count, 'chat')}. The calls and their results "
            "are left out, so those answers may state facts that the model is never shown."
        )
        yield Finding("export_tools", "warning", text, count)
    if key := chats.get("thumb_down"):
        text = f"Answers whose {quoted(key)} is a thumb down are only context, and are not trained."
        yield Finding("turn_thumbs", "info", text)
    if key := chats.get("private"):
        text = f"Messages that {quoted(key)} marks as notes among the staff are left out."
        yield Finding("private_turns", "info", text)
    varying = {plain(name): name for name in chats.get("varying", ())}
    subjects = (plain(match[1]) for match in map(CONDITION.fullmatch, about["where"]) if match)
    for name in filter(None, map(varying.get, subjects)):
        text = (
            f"{quoted(name)} differs between the messages of a chat. The condition keeps or leaves out each chat "
            "as a whole, by its last value. To leave out single messages, take them out of the file."
        )
        yield Finding("condition_on_chats", "warning", text)
    if "grade" in chats:
        key, value = chats["grade"]
        text = (
            f"Some answers have a {quoted(key)}, such as {value:.20}, which is not used: they are trained in full. "
            "An answer with a weight of 0 is only context."
        )
        yield Finding("graded_turns", "warning", text)
    if "templated" in chats:
        column, form = chats["templated"]
        text = (
            f"{quoted(column)} holds chats with markers ({form}). They are read back into messages, "
            "and trained in the model's own template."
        )
        remedy = Remedy("Train it as plain text", {"columns": {"text": column}})
        yield Finding("templated_text", "info", text, remedies=(remedy,))
    if heading := chats.get("thought_section"):
        text = f"The section {quoted(heading)} is trained as the reasoning before each answer."
        if heading.lower() in ("explanation", "analysis"):
            text += " If it is a part of the question, take the ### before it out of the file."
            yield Finding("thought_section", "warning", text)
        else:
            yield Finding("thought_section", "info", text)
    if "templated_prompts" in chats:
        text = "Prompts with a chat template's markers are read back into messages, and trained in the model's own."
        yield Finding("templated_prompts", "info", text)
    if marker := chats.get("markers"):
        text = (
            f"Some text holds chat markers, such as {marker}, and is not read as a chat. "
            "Unless they are this model's own, it learns them as letters."
        )
        yield Finding("chat_markers", "warning", text)
    if marker := chats.get("end_marker"):
        text = f"Some answers end in a marker, such as {marker}. The model's own end token takes its place."
        yield Finding("end_marker", "info", text)


def _labelled(content: str, label: str) -> Finding:
    text = f"Each message has its own {quoted(label)}, but the model learns to go on with the chat, and not to give that."
    remedies = (
        Remedy(f"Learn {quoted(label, 20)}", {"columns": {"prompt": content, "response": label}}),
        Remedy("They are chats", {"columns": {"messages": content}}),
    )
    return Finding("labelled_messages", "warning", text, remedies=remedies)


def _replies(columns: dict[str, str]) -> Finding:
    text = (
        f"The rows reply to each other by {quoted(columns['parent'])}, but each is trained on its own as plain text. "
        "As chats, whoever opens a thread would be the user, and those who answer the assistant."
    )
    remedies = (
        Remedy("Join them into chats", {"columns": {"messages": columns["content"]}}),
        Remedy("It is plain text", {"columns": {"text": columns["content"]}}),
    )
    return Finding("replies_as_text", "warning", text, remedies=remedies)


def _joined(columns: dict[str, str], passed_over: int) -> Finding:
    link = columns["parent"] or columns["chat"]
    if not link:
        text = (
            "Each row is one message, and no column says which chat it is in. A file is read as one chat, "
            "or as a new one at each system message. To tell chats apart, add a conversation_id column."
        )
        task = {"columns": {"prompt": columns["content"], "response": columns["role"]}}
        return Finding("message_rows", "warning", text, remedies=(Remedy("Learn to name the speaker", task),))
    text = f"Each row is one message. They are joined into chats by {quoted(link)}."
    if columns["by_opener"]:
        text += " Whoever opens a thread is its user."
    if not columns["parent"]:
        order = (
            quoted(columns["order"]) + ", where it has numbers or ISO dates"
            if columns["order"]
            else "the file"
        )
        text += f" Their order is that of {order}."
    if passed_over:
        text += f" Not trained: {counted(passed_over, 'message')} deleted, unanswered or off the best-ranked branch."
    return Finding("message_rows", "info", text)
