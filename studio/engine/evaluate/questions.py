"""Turns an example into something to ask a model, with the answer that is expected."""

from dataclasses import dataclass, replace

from studio.data.examples import Conversation, Document, Tools
from studio.engine.text.corpus import Corpus, Examples
from studio.engine.text.encoder import Encoder
from studio.scoring.cases import Case

OPENING_TOKENS = 24  # Plain text is asked about by its opening, which the model continues.
UNKNOWN_THOUGHT = 512  # tokens that a thought is expected to take where the data has none


@dataclass(frozen=True)
class Question:
    ids: list[int]
    prompt: str
    expected: str = ""
    expected_tokens: int = 0
    tools: Tools = None
    thought_tokens: int = 0  # expected before the answer
    thinks: bool | None = None
    case: Case | None = None  # None for plain text, and for a prompt with no expected answer
    example: int = 0  # the number of the one that the case is from

    def told(self, instruction: str, encoder: Encoder) -> "Question":
        if not (self.case and instruction):
            return self
        return replace(
            self, ids=encoder.prompt_ids(self.case.told(instruction).context, self.tools, self.thinks)
        )


def from_text(encoder: Encoder, prompt: str, thinks: bool | None, *, is_text: bool) -> Question:
    messages = [{"role": "user", "content": prompt}]
    ids = encoder.tokenizer(prompt).input_ids if is_text else encoder.prompt_ids(messages, None, thinks)
    return Question(ids, prompt)


def from_example(
    examples: Examples, index: int, *, prefers_calls: bool = False, system_prompt: str | None = None
) -> Question | None:
    """None if nothing comes before the answer, or more than the length limit."""
    example = examples.example(index)
    encoder = examples.encoder
    if isinstance(example, Document):
        ids = examples[index][0].ids.tolist()
        cut = min(OPENING_TOKENS, len(ids) // 2)
        rest = ids[cut : cut + OPENING_TOKENS]
        return (
            Question(ids[:cut], encoder.decode(ids[:cut]), encoder.decode(rest), len(rest)) if cut else None
        )
    case = Case.of(example, prefers_calls=prefers_calls)
    if not case:
        return None
    case = case.with_system(system_prompt)
    if isinstance(examples, Corpus):
        case = replace(case, line=examples.dataset.place(int(examples.rows[index]))[1])
    answers = example.messages if isinstance(example, Conversation) else [*example.chosen, *example.rejected]
    thinks = encoder.template.thinks_in(answers)
    prompt_ids = encoder.prompt_ids(case.context, case.tools, thinks)
    if not 0 < len(prompt_ids) < encoder.max_length:
        return None
    # A call takes more tokens in the model's form than it does to read.
    written = encoder.template.written(case.turn, case.tools) if case.calls else case.text
    return Question(
        prompt_ids,
        case.prompt,
        case.expected,
        _count(encoder, written),
        case.tools,
        _thought_tokens(encoder, case.thought, thinks),
        thinks,
        case,
        index,
    )


def _thought_tokens(encoder: Encoder, thought: str, thinks: bool | None) -> int:
    template = encoder.template
    if thought and thinks is not False:
        return _count(encoder, template.thoughts.written_after("", thought))
    if thinks:
        return UNKNOWN_THOUGHT
    return _count(encoder, template.thoughts.written_after("", "")) if template.always_thinks else 0


def _count(encoder: Encoder, text: str) -> int:
    return len(encoder.tokenizer(text, add_special_tokens=False).input_ids)
