"""How a teacher is asked about a fact, and how its reply is read.

A weak teacher follows examples better than instructions, and keeps to a fact only if it sees no other.
"""

import re
from dataclasses import dataclass

from studio.synthesis.facts import Fact
from studio.synthesis.teacher import Query, Reply, estimated_tokens, few_shot, user

QUESTIONS_A_QUERY = 4
_TEMPERATURE = 0.7
_QUESTION_TOKENS = 160
_LINE = re.compile(
    r"(?:\d+[.)]|[-*•]|Q\d*:|Question:)?\s*(?P<question>[^\[\]]+?)\s*(?:\[(?P<answer>.*)\]\W*)?"
)
_TEXTS = (
    "Borrowing\nMembers may keep a book for 21 days.",
    "The greenhouse\nThe tomato beds are watered by Leo Marsh.",
    "Printers\nModel: Vista 9; Weight: 14 kg",
)


@dataclass(frozen=True)
class Style:
    instruction: str
    examples: tuple[tuple[str, ...], ...]  # the lines of a reply to each of _TEXTS

    def query(self, fact: Fact, seed: int, thought_tokens: int) -> Query:
        replies = ["\n".join(f"{n}. {line}" for n, line in enumerate(lines, 1)) for lines in self.examples]
        instruction = f"{self.instruction} Write in the language of the text."
        messages = few_shot(instruction, list(zip(_TEXTS, replies, strict=True)), [user(fact.titled)])
        limit = _QUESTION_TOKENS + estimated_tokens(fact.text)
        return Query(messages, limit, _TEMPERATURE, seed, thought_tokens=thought_tokens)


_SHORT_ANSWER = "After each, put its short answer in brackets, copied from the text."
DIRECT = Style(
    f"Write {QUESTIONS_A_QUERY} different questions that the text answers. {_SHORT_ANSWER}",
    (
        (
            "How long may members keep a book? [21 days]",
            "What is the loan period for a book? [21 days]",
            "For how many days can a member borrow a book? [21]",
            "When must a member bring a book back? [21 days]",
        ),
        (
            "Who waters the tomato beds? [Leo Marsh]",
            "Whose job is it to water the tomatoes? [Leo Marsh]",
            "Which person looks after the watering of the tomato beds? [Leo Marsh]",
            "Who is responsible for giving the tomato plants water? [Leo Marsh]",
        ),
        (
            "What is the weight of the Vista 9? [14 kg]",
            "How heavy is the Vista 9? [14 kg]",
            "How many kilograms does a Vista 9 weigh? [14]",
            "How much does the Vista 9 printer weigh? [14 kg]",
        ),
    ),
)
EVERYDAY = Style(
    f"Write {QUESTIONS_A_QUERY} different questions that the text answers, in everyday words. {_SHORT_ANSWER}",
    (
        (
            "How long can I keep a book? [21 days]",
            "When do I have to return my book? [21 days]",
            "How much time do I get with a borrowed book? [21 days]",
            "Can you tell me how long a book loan lasts? [21 days]",
        ),
        (
            "Who takes care of watering the tomatoes? [Leo Marsh]",
            "Who do I talk to about watering the tomato beds? [Leo Marsh]",
            "Do you know who gives the tomatoes their water? [Leo Marsh]",
            "If the tomato beds look dry, who should I ask? [Leo Marsh]",
        ),
        (
            "How heavy is a Vista 9 to carry? [14 kg]",
            "Can you tell me what the Vista 9 weighs? [14 kg]",
            "How many kilos is the Vista 9? [14]",
            "If I lift a Vista 9, how much weight is that? [14 kg]",
        ),
    ),
)
RESTATING = Style(
    "Write 2 requests for what the text says. After each, restate the text in brackets. Keep every name and "
    "number, and add nothing.",
    (
        (
            "Tell me about the loan period for books. [A member can keep a book for 21 days.]",
            "Explain the rule on keeping a book. [Books are lent to members for 21 days.]",
        ),
        (
            "Tell me about watering the tomatoes. [Leo Marsh waters the tomato beds.]",
            "I want to know who looks after the tomato beds. [Watering the tomato beds is the job of Leo Marsh.]",
        ),
        (
            "Tell me about the weight of the Vista 9. [The Vista 9 weighs 14 kg.]",
            "Say how heavy the Vista 9 is. [The weight of the Vista 9 is 14 kg.]",
        ),
    ),
)


def pairs_in(reply: Reply) -> list[tuple[str, str]]:
    """Each question with what is in its brackets. Without those, only a question mark tells it from chatter."""
    lines = reply.text.replace("**", "").splitlines()
    found = (_LINE.fullmatch(line.strip()) for line in lines if len(line) < 4000)
    return [
        (line["question"], (line["answer"] or "").strip())
        for line in found
        if line and (line["answer"] or line["question"].endswith(("?", "？", "؟")))
    ]
