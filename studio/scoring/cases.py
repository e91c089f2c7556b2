"""An example as a test case: what is asked, and the answer that is expected."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from studio.data.examples import Conversation, Document, Example, Message, Pair, Tools, is_answer
from studio.data.messages.tagged_calls import with_calls
from studio.data.messages.thoughts import split_thought
from studio.data.prepared.store import digest_of, prompt_digest_of
from studio.data.provenance import Provenance
from studio.results.evaluation import Call


@dataclass(frozen=True)
class Case:
    key: str
    context: list[Message]  # the turns before the answer
    turn: Message  # the expected one
    thought: str
    text: str
    calls: tuple[Call, ...]
    tools: Tools = None
    line: int | None = None
    provenance: Provenance = field(default_factory=Provenance)

    @staticmethod
    def of(example: Conversation | Pair, *, prefers_calls: bool = False) -> "Case | None":
        """Asks for the last answer, or for the last call: the words after a tool's result test no tool."""
        is_chat = isinstance(example, Conversation)
        messages = example.messages if isinstance(example, Conversation) else example.prompt + example.chosen
        answers = [place for place, message in enumerate(messages) if is_answer(message)]
        calls = [place for place in answers if prefers_calls and is_chat and taken_apart(messages[place])[2]]
        last = max(calls or answers, default=0)
        if not last:
            return None
        turn = messages[last]
        return Case(key_of(example), messages[:last], turn, *taken_apart(turn), example.tools)

    @property
    def prompt(self) -> str:
        return self.context[-1]["content"]

    @property
    def expected(self) -> str:
        return "\n".join(filter(None, [self.text, *map(str, self.calls)]))

    @property
    def asks(self) -> str:
        """All that comes before the answer, but for a system prompt."""
        return "\n".join(message["content"] for message in self.context if message["role"] != "system")

    def prompt_digest(self, system_prompt: str | None) -> int:
        """That of a training row that asks the same, with this system prompt in place of any of its own."""
        turns = [message for message in self.context if message["role"] != "system"]
        system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        return prompt_digest_of(Conversation(system + turns))

    def with_system(self, prompt: str | None) -> "Case":
        """A model that was trained with a system prompt is used with it, also where a file has none."""
        if not prompt or self.context[0]["role"] == "system":
            return self
        return replace(self, context=[{"role": "system", "content": prompt}, *self.context])

    def told(self, instruction: str) -> "Case":
        """With the instruction before the last question. Small models heed that better than a system prompt."""
        asked = [place for place, message in enumerate(self.context) if message["role"] == "user"]
        if not instruction or not asked:
            return self
        context = list(self.context)
        question = context[asked[-1]]
        context[asked[-1]] = {**question, "content": f"{instruction}\n\n{question['content']}"}
        return replace(self, context=context)


def cases_in(examples: Iterable[Example], *, prefers_calls: bool = False) -> list[Case]:
    found = (Case.of(one, prefers_calls=prefers_calls) for one in examples if not isinstance(one, Document))
    return [case for case in found if case]


def taken_apart(message: Message) -> tuple[str, str, tuple[Call, ...]]:
    """The thought, the text and the calls."""
    message = with_calls(message)
    return *split_thought(message), tuple(Call(**call["function"]) for call in message.get("tool_calls", ()))


def key_of(example: Example) -> str:
    return f"{digest_of(example):016x}"
