"""Answers to prompts. The teacher is told the task and shown the examples; the student learns it from the answers."""

import json
import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from studio.config.synthesize import SynthesizeConfig
from studio.data.answers import folded
from studio.data.examples import Message
from studio.data.prepared.json_forms import value_of
from studio.data.rows import listed, quoted
from studio.data.split import hold_out
from studio.errors import StudioError
from studio.events import Monitor
from studio.results.synthesis import Sample
from studio.results.task import Task
from studio.scoring.prompts import instruction_for
from studio.scoring.structured import schema_fault
from studio.synthesis import inputs
from studio.synthesis.recipe import DUPLICATE, MOST_EXAM_ROWS, Row, Written, spread, why_empty
from studio.synthesis.session import Session
from studio.synthesis.teacher import Query, Reply, estimated_tokens, few_shot, user
from studio.synthesis.wording import NEARLY_THE_SAME, similarity, words

MOST_SHOWN = 16  # examples
_PREVIEW_PROMPTS = 8
_EXAM_SHARE = 0.2
_LABEL_TOKENS = 16  # for the JSON around a label
_PROMPTS_A_QUERY = 5
_MODELS_A_QUERY = 4  # prompts that the teacher sees, to write more like them
_ROUNDS = 3
_LONGEST_INSTRUCTION = 20_000  # that a run file takes
_ITEM = re.compile(r"""^\s*(?:\d+[.)]|[-*•])\s+["“]?(.+?)["”]?\s*$""", re.MULTILINE)


@dataclass(frozen=True)
class _Answered:
    turns: list[Message]
    answer: str
    teacher: str = ""  # its name, unless the answer is the user's own
    teacher_model_answer: str = ""  # beside the user's own

    @property
    def prompt(self) -> str:
        return self.turns[-1]["content"]

    def row(self, *, as_chat: bool) -> Row:
        chat = {"messages": [*self.turns, {"role": "assistant", "content": self.answer}]}
        marks = {"written_by_model": self.teacher, "teacher_model_answer": self.teacher_model_answer}
        example = chat if as_chat else {"prompt": self.prompt, "response": self.answer}
        return example | {name: value for name, value in marks.items() if value}


class PromptsRecipe:
    def __init__(self, config: SynthesizeConfig, monitor: Monitor) -> None:
        self._config = config
        self._monitor = monitor
        self._task = Task("labels", tuple(config.labels)) if config.labels else Task()
        if config.json_schema:
            self._task = Task("json", schema=inputs.read_schema(config.json_schema))
        self._spellings = {folded(label): label for label in config.labels}
        self._instruction = f"{config.instruction.strip()}\n\n{instruction_for(self._task)}".strip()
        self._examples = self._own(config.examples, "examples")
        self._own_exam = self._own(config.exam, "exam")
        own = {_key(one.turns) for one in self._examples + self._own_exam}
        given = inputs.read_prompts(config, monitor)
        firsts: dict[tuple[str, ...], list[Message]] = {}
        for turns in given:
            firsts.setdefault(_key(turns), turns)
        self._prompts = [turns for key, turns in firsts.items() if key not in own]
        if not self._prompts:
            raise StudioError(
                "Every prompt is also in the examples or the exam.", "Add others.", field="paths"
            )
        self._copies = len(given) - len(self._prompts)
        self._shown = [(one.prompt, one.answer) for one in spread(self._examples, MOST_SHOWN)]
        self.items = len(self._prompts)
        writing = _ROUNDS * len(config.labels) * _queries_for(config.per_label)
        self.most_further_queries = writing * (1 + _PROMPTS_A_QUERY)

    def first_queries(self) -> list[Query]:
        return list(map(self._query, [*self._prompts, *(one.turns for one in self._own_exam)]))

    def preview(self, session: Session) -> Written:
        written = Written()
        answered = self._answer(session, spread(self._prompts, _PREVIEW_PROMPTS), written, "Answering a few")
        return self._rows(answered, [], written)

    def write(self, session: Session) -> Written:
        written = Written(dropped=Counter([DUPLICATE] * self._copies))
        replies = session.ask(self.first_queries(), "Answering")
        written.answers = [reply for reply in replies if not reply.refusal]
        answered = self._answer(session, self._prompts, written, "Answering")
        if not answered:
            return written
        own_exam = [
            _Answered(
                one.turns, one.answer, teacher_model_answer=self._read(reply)[0] or reply.text or "(nothing)"
            )
            for one, reply in zip(self._own_exam, replies[len(self._prompts) :], strict=True)
        ]
        train, exam = (answered, own_exam) if own_exam else self._split(answered)
        examined = {_key(one.turns) for one in exam}
        train += [one for one in self._examples if _key(one.turns) not in examined]
        if self._lacking(train):
            self._fill_labels(session, train, exam, written)
        if 0 < len(self._instruction) <= _LONGEST_INSTRUCTION:
            written.settings["evaluation.instruction"] = self._instruction
        return self._rows(train, exam, written)

    def _own(self, name: str | None, field: str) -> list[_Answered]:
        """They have to be of the form that the teacher is held to."""
        own = []
        for prompt, answer in inputs.read_answered(name, field, self._monitor):
            spelt, fault = self._read(Reply(answer, is_whole=True))
            if fault:
                raise StudioError(f"The answer {quoted(answer)} is {fault}.", "Correct it.", field=field)
            own.append(_Answered([user(prompt)], spelt))
        return own

    def _query(self, turns: list[Message]) -> Query:
        config = self._config
        longest = max((len(label.encode()) + _LABEL_TOKENS for label in config.labels), default=0)
        messages = few_shot(self._instruction, self._shown, turns)
        return Query(
            messages, longest or config.max_tokens, task=self._task, thought_tokens=config.thought_tokens
        )

    def _answer(
        self, session: Session, prompts: Sequence[list[Message]], written: Written, label: str
    ) -> list[_Answered]:
        answered = []
        for turns, reply in zip(prompts, session.ask(list(map(self._query, prompts)), label), strict=True):
            answer, fault = self._read(reply)
            if fault:
                written.dropped[fault] += 1
            else:
                answered.append(_Answered(turns, answer, session.teacher.name))
        return answered

    def _read(self, reply: Reply) -> tuple[str, str]:
        """The answer in one spelling, or else its fault. An API cannot be relied on to hold it."""
        text = reply.text.strip()
        if not text:
            return "", why_empty(reply)
        if not reply.is_whole:
            return "", "cut off at the length limit"
        if self._task.labels:
            label = text if text in self._task.labels else self._spellings.get(folded(text))
            return (label, "") if label else ("", "none of the labels")
        if self._task.schema:
            value = value_of(text)
            if value is None or schema_fault(value, self._task.schema):
                return "", "not JSON of the schema"
            return json.dumps(value, ensure_ascii=False), ""
        return text, ""

    def _split(self, answered: list[_Answered]) -> tuple[list[_Answered], list[_Answered]]:
        """Prompts with the same words stay on one side."""
        groups: dict[frozenset[str], int] = {}
        keys = np.array([groups.setdefault(words(one.prompt), len(groups)) for one in answered])
        labels = np.array([self._task.labels.index(one.answer) for one in answered if self._task.labels])
        share = max(min(_EXAM_SHARE, MOST_EXAM_ROWS / len(answered)), 1 / len(answered))
        held = hold_out([keys], share, self._config.seed, labels if self._task.labels else None)
        train = [one for one, is_held in zip(answered, held, strict=True) if not is_held]
        return train, [one for one, is_held in zip(answered, held, strict=True) if is_held]

    def _fill_labels(
        self, session: Session, train: list[_Answered], exam: list[_Answered], written: Written
    ) -> None:
        """Adds to `train`. A new prompt is kept if the teacher, asked afresh, gives it the label it was written for."""
        known = [words(one.prompt) for one in train + exam]
        for turn in range(_ROUNDS):
            asked = [
                (label, self._writing_query(label, train, f"{turn}.{number}"))
                for label, lacking in self._lacking(train).items()
                for number in range(_queries_for(lacking))
            ]
            replies = session.ask([query for _, query in asked], "Writing prompts for rare labels")
            meant = {}
            for (label, _), reply in zip(asked, replies, strict=True):
                self._monitor.check()
                whole = reply.text if reply.is_whole else reply.text.rpartition("\n")[0]
                for prompt in _ITEM.findall(whole)[:_PROMPTS_A_QUERY]:
                    own = words(prompt)
                    if any(similarity(own, other) >= NEARLY_THE_SAME for other in known):
                        written.dropped[DUPLICATE] += 1
                    else:
                        known.append(own)
                        meant[prompt] = label
            lacking = self._lacking(train)
            for one in self._answer(
                session, [[user(text)] for text in meant], written, "Checking new prompts"
            ):
                if one.answer != meant[one.prompt]:
                    written.dropped["written for another label than it got"] += 1
                elif lacking[one.answer] > 0:
                    lacking[one.answer] -= 1
                    train.append(one)
        if lacking := self._lacking(train):
            names = listed(map(quoted, lacking), 8)
            shortfall = f"There are still fewer than {self._config.per_label:,} rows of {names} to train on."
            self._monitor.warn(f"{shortfall} Add prompts or examples of your own.")

    def _lacking(self, train: list[_Answered]) -> Counter[str]:
        wanted = Counter(dict.fromkeys(self._task.labels, self._config.per_label))
        return wanted - Counter(one.answer for one in train)

    def _writing_query(self, label: str, train: list[_Answered], turn: str) -> Query:
        draws = random.Random(f"{self._config.seed} {label} {turn}")
        alike = [one.prompt for one in train if one.answer == label]
        pool = alike or [one.prompt for one in train]
        models = [" ".join(text.split()) for text in draws.sample(pool, min(len(pool), _MODELS_A_QUERY))]
        heading = f"These texts have the label {label}:" if alike else "These texts have other labels:"
        request = (
            f"Write {_PROMPTS_A_QUERY} new and different texts of this kind that have the label {label}. "
            "Number them, one on each line, and do not name the label."
        )
        listing = "\n".join(f"{number}. {text}" for number, text in enumerate(models, 1))
        task = self._config.instruction.strip() or f"The labels are {', '.join(self._task.labels)}."
        messages = [user(f"Texts are being sorted by label. {task}\n\n{heading}\n{listing}\n\n{request}")]
        limit = _PROMPTS_A_QUERY * (max(map(estimated_tokens, models)) + 32)
        return Query(messages, limit, 0.9, draws.randrange(2**31), thought_tokens=self._config.thought_tokens)

    def _rows(self, train: list[_Answered], exam: list[_Answered], written: Written) -> Written:
        as_chat = any(len(one.turns) > 1 for one in train + exam)
        written.train = [one.row(as_chat=as_chat) for one in train]
        written.exam = [one.row(as_chat=as_chat) for one in exam]
        teachers = spread([one for one in train if one.teacher], _PREVIEW_PROMPTS)
        written.samples = [Sample(one.prompt, one.answer) for one in teachers]
        if self._task.kind != "text" and len({one.answer for one in train}) > 1:
            written.settings["data.task"] = self._task.kind
        return written


def _key(turns: list[Message]) -> tuple[str, ...]:
    return tuple(" ".join(turn["content"].casefold().split()) for turn in turns)


def _queries_for(prompts: int) -> int:
    return -(-prompts // _PROMPTS_A_QUERY)
