"""Text that a chat template has already written, read back into turns by a table of markers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from studio.data.examples import Message
from studio.data.rows import MAX_MESSAGES


@dataclass(frozen=True)
class Form:
    """`opener` starts a turn and captures its speaker. `ends` may close one. `is_words` if it has no tokens."""

    name: str
    opener: str
    ends: tuple[str, ...] = ()
    is_words: bool = False

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(self.opener)


TRANSCRIPT = Form("transcript", r"(?m)^(System|Human|User|Assistant): *", is_words=True)
FORMS = (
    Form("ChatML", r"<\|im_start\|> ?(\w+)(?:<\|im_sep\|>|[ \r]*\n?)", ("<|im_end|>",)),
    Form("Llama 3", r"<\|start_header_id\|> ?(\w+) ?<\|end_header_id\|> ?", ("<|eot_id|>", "<|eom_id|>")),
    Form("Llama 4", r"<\|header_start\|>(\w+)<\|header_end\|>", ("<|eot|>", "<|eom|>")),
    Form("Llama 2 or Mistral", r"(\[/?INST\]|<</?SYS>>|\[SYSTEM_PROMPT\]) *", ("[/SYSTEM_PROMPT]",)),
    Form("Gemma", r"<start_of_turn> ?(\w+) ?", ("<end_of_turn>",)),
    Form("Gemma 4", r"<\|turn>(\w+)", ("<turn|>",)),
    Form("Granite", r"<\|start_of_role\|>(\w+)<\|end_of_role\|>"),
    Form("Zephyr or Phi", r"<\|(system|user|prompter|assistant|tool|observation)\|> ?", ("<|end|>",)),
    Form("DeepSeek", "<｜(User|Assistant)｜>", ("<｜end▁of▁sentence｜>",)),
    Form(
        "Command R",
        r"<\|START_OF_TURN_TOKEN\|><\|(\w+)_TOKEN\|>(?:<\|START_RESPONSE\|>)?",
        ("<|END_OF_TURN_TOKEN|>", "<|END_RESPONSE|>"),
    ),
    Form("OpenChat", r"GPT4 Correct (System|User|Assistant): *", ("<|end_of_turn|>",)),
    Form(
        "Alpaca or Guanaco",
        r"(?i)(?<!#)### ?(System|Human|User|Instruction|Input|Context|Assistant|Response)(?:: *|\r?\n)",
        is_words=True,
    ),
    Form(
        "headings",
        r"(?<!#)### ?(System|Instruction|Input|Context|Question|Answer|Output|Response): *",
        is_words=True,
    ),
    Form("RedPajama", r"<(human|bot)>: *", is_words=True),
    Form("Vicuna", r"(?<![^\s>])(SYSTEM|USER|HUMAN|ASSISTANT|FUNCTION RESPONSE): *", is_words=True),
    TRANSCRIPT,
    Form("transcript", r"(?m)^(System|Human|User|AI|Bot): *", is_words=True),
)
_ROLES = {
    **dict.fromkeys(("[inst]", "<</sys>>", "human", "prompter"), "user"),
    **dict.fromkeys(("instruction", "input", "context", "question"), "user"),
    **dict.fromkeys(("[/inst]", "response", "answer", "output"), "assistant"),
    **dict.fromkeys(("model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(("<<sys>>", "[system_prompt]"), "system"),
}
_HEADINGS = {"system", "user", "instruction", "input", "context", "question", "response", "answer", "output"}
_THOUGHT = re.compile(
    r"(?i)(?<!#)### ?(Reasoning|Thinking|Thoughts?|Chain[ -]of[ -]Thought|CoT|Rationale|Explanation|Analysis)"
    r"(?::|\r?\n)"
)
_MARKDOWN_HEADING = re.compile(r"(?m)^#{2,6} ")  # A single mark also starts a comment in code.
_TITLE = re.compile(r"(?m)^#{1,3} ")
_SECTION = re.compile(r"### \w+\r?\n")
ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
ENDS = (*ENDS_OF_TEXT, *(end for form in FORMS for end in form.ends))
_STARTS = (
    "<s>",
    "<bos>",
    "<|begin_of_text|>",
    "<|startoftext|>",
    "<｜begin▁of▁sentence｜>",
    "[gMASK]<sop>",
    "<BOS_TOKEN>",
)
# What a template writes by itself, and the next one would write again.
_BOILERPLATE = re.compile(
    r"Cutting Knowledge Date: .*\nToday Date: .*\s*"
    r"|Below is an instruction that describes a task[^#]{0,200}completes the request\.\s*"
)
# Calls in these forms would be trained as another model's letters.
_CALLS = ("[TOOL_CALLS]", "[AVAILABLE_TOOLS]", "<|python_tag|>", "<｜tool▁call", "<|tool_call", "<|tool>")
# Cheap enough for every row. The last is gpt-oss's, which no form reads.
_MARKER = re.compile(
    r"<(?:\|(?:im_start|start_header_id|header_start|start_of_role|user|assistant|USER_TOKEN)\|>|\|turn>|start_of_turn>"
    r"|｜User｜>|\|start\|>)|\[/?INST\]|### ?Human:"
)


def marker_in(text: str) -> str:
    found = _MARKER.search(text)
    return found[0] if found else ""


def starts_with_marker(text: str) -> bool:
    found = _MARKER.search(text, 0, 100)
    return bool(found and not _trimmed(text[: found.start()], "system"))


def is_transcript_prompt(text: str) -> bool:
    """As HH-RLHF's prompts are: the chat so far, and the cue for an answer."""
    return text.endswith(("\nAssistant:", "\nAssistant: ")) and text.lstrip().startswith("Human:")


def read_chat(text: str) -> list[Message] | None:
    """The turns, if the text is a chat in which the user is answered."""
    for form in _first_forms(text):
        turns = _turns(text, form)
        roles = [turn["role"] for turn in turns if turn["content"]]
        if "user" in roles and "assistant" in roles[roles.index("user") :]:
            return turns if turns[-1]["content"] else turns[:-1]
    return None


def read_prompt(text: str) -> list[Message] | None:
    """The turns, if the text is a chat up to an answer. Plain words, as Alpaca's, may be a prompt's own."""
    form = form_of(text)
    if not form or (form.is_words and not is_transcript_prompt(text)):
        return None
    if _trimmed(form.pattern.split(text, 1)[0], "system"):
        return None
    turns = _turns(text, form)
    if turns[-1:] == [{"role": "assistant", "content": ""}]:
        turns.pop()
    return turns if turns and turns[-1]["role"] != "assistant" else None


def form_of(text: str) -> Form | None:
    return next(iter(_first_forms(text)), None)


def thought_heading(text: str) -> str:
    found = _THOUGHT.search(text)
    return found[1] if found else ""


def _first_forms(text: str) -> list[Form]:
    """Those whose marker comes first, since a turn may quote another's."""
    starts = {form: found.start() for form in FORMS if (found := form.pattern.search(text))}
    first = min(starts.values(), default=0)
    if _SECTION.match(text, first) and _TITLE.search(text, 0, first):
        return []  # A Markdown document, which has a section such as "Context" or "Response"
    return [form for form, start in starts.items() if start == first]


def without_ends(text: str, ends: tuple[str, ...] = ENDS) -> str:
    """Without the markers that end it. Text with none keeps its spaces."""
    end = len(text)
    while True:
        stop = end
        while stop and text[stop - 1].isspace():
            stop -= 1
        marker = next((one for one in ends if text.endswith(one, 0, stop)), "")
        if not marker:
            return text if end == len(text) else text[:stop]
        end = stop - len(marker)


def ends_in_marker(answer: str) -> bool:
    """In HTML, </s> closes text that is struck out."""
    answer = answer.rstrip()
    return answer.endswith(ENDS) and not (
        answer.endswith("</s>") and answer.count("<s>") >= answer.count("</s>")
    )


def _turns(text: str, form: Form) -> list[Message]:
    """None at all if a marker is left over."""
    turns: list[Message] = []
    before = asked = ""
    for role, written in _sections(text.rstrip().removesuffix("### End"), form):  # Dolly's last line
        content = _trimmed(written, role)
        if any(marker in content for marker in (*form.ends, *_CALLS)):
            return []
        if turns and turns[-1]["role"] == role == "user":  # Alpaca's input
            turns[-1]["content"] += f"\n\n{content}" if content else ""
        elif content or role == "assistant":
            turns.append({"role": role, "content": content})
        if role == "assistant" and before == "user" and "###" in form.opener:
            _move_thought(turns, len(asked))
        before, asked = role, content
    return turns


def _move_thought(turns: list[Message], length: int) -> None:
    """A heading such as "### Reasoning:" in the question's last section, of this length, starts a thought.

    Among other headings it is a part of a document, which the question is about.
    """
    question = turns[-2]["content"] if length else ""
    start = len(question) - length
    found = _THOUGHT.search(question, max(start, 1))
    if found and all(one.start() == found.start() for one in _MARKDOWN_HEADING.finditer(question, start)):
        turns[-2]["content"] = question[: found.start()].rstrip()
        turns[-1]["reasoning_content"] = question[found.end() :].strip()


def _sections(text: str, form: Form) -> Iterator[tuple[str, str]]:
    """Each role, and the text up to the next. An answer may have headings such as "### Input" of its own."""
    role = "system"
    start = 0
    asker = ""
    last_answer = 0
    for found in islice(form.pattern.finditer(text), 2 * MAX_MESSAGES + 2):
        speaker = found[1].lower()
        may_be_heading = form.is_words and role == "assistant" and speaker in _HEADINGS - {asker}
        if may_be_heading and (found.start() > last_answer or _ROLES.get(speaker, speaker) != "user"):
            continue
        yield role, text[start : found.start()]
        role = _ROLES.get(speaker, speaker)
        start = found.end()
        if role == "user":
            asker = asker or speaker
        elif role == "assistant" and not last_answer:
            last_answer = text.rfind(found[0].rstrip())
    yield role, text[start:]


def _trimmed(text: str, role: str) -> str:
    text = text.rstrip()
    for start in _STARTS:  # of the next turn
        text = text.removesuffix(start)
    text = without_ends(text).rstrip().lstrip("\r\n")
    if role != "system":
        return text
    for start in _STARTS:
        text = text.lstrip().removeprefix(start)
    return _BOILERPLATE.sub("", text, 1).strip()
