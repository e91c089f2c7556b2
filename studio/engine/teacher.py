"""A teacher that Whetstone loads itself. It answers many queries at once."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from studio.config.chat import SamplingConfig
from studio.config.synthesize import SynthesizeConfig
from studio.engine import hardware
from studio.engine.generate.constraints import Held
from studio.engine.generate.generator import Generator
from studio.engine.generate.json_grammar import JsonGrammar
from studio.engine.generate.labels import LabelConstraint, LabelSet
from studio.engine.generate.loaded import Generators
from studio.engine.generate.requests import Generation, Request
from studio.engine.model import loader
from studio.engine.text.asking import prompt_for
from studio.errors import StudioError
from studio.events import Monitor
from studio.models.lineage import short_name
from studio.models.trained import TrainedModel, with_bits
from studio.results.documents import TeacherRecord
from studio.results.task import Task
from studio.synthesis.teacher import Query, Reply

# In a larger batch, a CPU would finish nothing for minutes: no progress to show, and none to keep after Cancel.
_MOST_ON_A_CPU = 40


class LocalTeacher:
    """Its weights are loaded only if there is something to ask."""

    def __init__(
        self, config: SynthesizeConfig, model: TrainedModel, identity: str, monitor: Monitor
    ) -> None:
        self.name = short_name(model.name)
        self.identity = identity
        (self._model,) = with_bits([model], config.base_bits)
        self._device = hardware.pick_device(config.device)
        self._monitor = monitor
        self._generators: Generators | None = None
        self._forms: dict[str, Callable[[str], Any]] = {}

    def open(self) -> None:
        if not self._generators:
            with hardware.needing_memory(
                "load the teacher", "Use 4 bits, or a smaller teacher.", "base_bits"
            ):
                self._generators = Generators([self._model], self._device, self._monitor)

    def replies(self, queries: Iterable[Query]) -> Iterator[tuple[Query, Reply]]:
        assert self._generators
        unsent = iter(queries)
        running: dict[Generation, Query] = {}
        with self._generators.using(0) as generator, hardware.needing_memory("write", "Use 4 bits."):
            while True:
                while self._has_room(generator, len(running)) and (query := next(unsent, None)):
                    constraint = self._form(generator, query.task)
                    try:
                        running[generator.submit(self._request(generator, query, constraint))] = query
                    except StudioError as error:  # It is too long, or the template refuses its turns.
                        yield query, Reply(refusal=error.cause)
                if not running:
                    return
                for generation in generator.step():
                    query = running.pop(generation)
                    if generation.answer and generation.answer.ending != "cut":
                        yield query, _reply(generation)
                self._monitor.check()

    def record(self) -> TeacherRecord:
        source = self._model.source
        return TeacherRecord(
            name=self.name,
            parameters=loader.load_skeleton(self._model).num_parameters(),
            size_bytes=sum(file.stat().st_size for file in source.weight_files()),
            device=str(self._device),
        )

    def close(self) -> None:
        self._generators = None
        self._forms = {}
        hardware.release_memory()

    def _has_room(self, generator: Generator, running: int) -> bool:
        return generator.wants_more and (self._device.type != "cpu" or running < _MOST_ON_A_CPU)

    def _form(self, generator: Generator, task: Task) -> Callable[[str], Any] | None:
        """What starts the constraint of an answer, which takes long to compile."""
        key = json.dumps([task.labels, task.schema])
        if key not in self._forms and task.labels:
            self._forms[key] = LabelSet(generator.encoder, task.labels).start
        elif key not in self._forms and task.schema:
            self._forms[key] = JsonGrammar(generator.encoder, task.schema, task.style).start
            try:
                self._forms[key]("")
            except StudioError as error:
                raise StudioError(error.cause, "Simplify the schema.", field="json_schema") from None
        return self._forms.get(key)

    def _request(self, generator: Generator, query: Query, form: Callable[[str], Any] | None) -> Request:
        encoder = generator.encoder
        ids = prompt_for(self._model, encoder, query.messages, None, "on" if query.thought_tokens else "off")
        sampling = SamplingConfig(
            temperature=query.temperature, seed=query.seed, max_tokens=min(query.most_tokens_received, 65_536)
        )
        return Request(
            ids, sampling, constraint=Held(encoder, ids, query.thought_tokens, form) if form else None
        )


def _reply(generation: Generation) -> Reply:
    answer = generation.answer
    held = generation.request.constraint
    assert answer
    text = answer.text.strip()
    if isinstance(held, Held) and isinstance(held.answer, LabelConstraint):  # as the user spells it
        text = held.answer.at.node.label or text
    return Reply(text, answer.ending == "stop", len(generation.request.ids) + answer.tokens)
