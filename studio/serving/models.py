"""A model as it is served, and a request put into its terms: a prompt, a way to sample, and a constraint."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from studio.config.chat import SamplingConfig
from studio.config.data import Thinking
from studio.engine.generate.call_grammar import CallGrammar
from studio.engine.generate.constraints import Held
from studio.engine.generate.generator import Generator
from studio.engine.generate.json_grammar import JsonGrammar, vocabulary
from studio.engine.generate.penalties import Penalties
from studio.engine.text import asking
from studio.errors import StudioError
from studio.models.trained import TrainedModel
from studio.results.task import JsonStyle
from studio.serving.errors import ApiError
from studio.serving.schema import ChatRequest

_MAX_TOKENS = 65_536
_SEEDS = 2**31
_SEED_STRIDE = 0x9E3779B1  # so that the second choice of one seed is not the first of the next
_THOUGHT_SHARE = 0.75  # of the length limit, where a held answer must still follow


class ServedModel:
    """`side` is its number among the generators."""

    def __init__(self, name: str, side: int, trained: TrainedModel, generator: Generator) -> None:
        self.name = name
        self.side = side
        self.trained = trained
        self.encoder = generator.encoder
        self.context = generator.context
        self.vocabulary_size = generator.network.head.vocabulary  # A tokenizer can have more.
        self.longest_token = max(map(len, self.encoder.tokenizer.get_vocab()))


class Question:
    """Making one raises for whatever can be known to be wrong before the model runs."""

    def __init__(self, model: ServedModel, request: ChatRequest) -> None:
        self.model = model
        self.request = request
        self.tools = request.offered_tools or None
        self._can_think = asking.can_think(model.trained, model.encoder)
        self.ids = self._prompt()
        self._sampling = self._base_sampling()
        # A seed of our own lets an answer be written again, if its batch fails.
        self._seed = secrets.randbelow(_SEEDS) if request.seed is None else request.seed
        self._bias = {int(token): bias for token, bias in request.logit_bias.items()}
        if max(self._bias, default=0) >= model.vocabulary_size:
            raise ApiError(f"This model's tokens end at {model.vocabulary_size - 1}.", "logit_bias")
        if request.logprobs:
            with _blaming("logprobs"):
                vocabulary(model.encoder)
        with _blaming("tools" if self.tools else "response_format"):
            self._start = self._grammar()
            self.held()  # This compiles it.

    def sampling(self, index: int) -> SamplingConfig:
        return self._sampling.changed({"seed": (self._seed + index * _SEED_STRIDE) % _SEEDS})

    def penalties(self) -> Penalties | None:
        settings = (self._bias, self.request.frequency_penalty, self.request.presence_penalty)
        return Penalties(*settings) if any(settings) else None

    def held(self) -> Held[Any] | None:
        """A new constraint, for one answer."""
        if not (start := self._start):
            return None
        request = self.request
        template = self.model.encoder.template
        thinks = self.model.trained.thinks if request.thinks is None else request.thinks
        is_bound = request.tool_choice.requires_call or request.answer_schema is not None
        thought_tokens = int(self._sampling.max_tokens * (_THOUGHT_SHARE if is_bound else 1))
        if not self._can_think or thinks is False:
            thought_tokens = 0
        # Where the template has no switch, the prompt has already closed an empty thought.
        is_hushed = request.thinks is False and self._can_think and not template.jinja.switch
        closed = template.thoughts.closing.lstrip() if is_hushed else ""
        start(closed)  # A prompt that opens a thought would put off any error until that has ended.
        return Held(
            self.model.encoder, self.ids, thought_tokens, lambda thought_end: start(thought_end or closed)
        )

    def _prompt(self) -> list[int]:
        model = self.model
        messages = asking.with_system(self.request.conversation(), model.trained.system_prompt)
        if not messages:
            raise ApiError("There is no message to answer.", "messages")
        if self.request.thinks and not self._can_think:
            param = "reasoning_effort" if self.request.reasoning_effort else "chat_template_kwargs"
            raise ApiError(f"{model.name} has no form for thoughts, and was not trained on any.", param)
        characters = sum(len(message["content"]) for message in messages)
        if characters > model.context * model.longest_token:  # It need not be tokenized to know.
            raise self._too_long(f"{characters:,} characters")
        thinking: Thinking = "auto" if self.request.thinks is None else "on" if self.request.thinks else "off"
        with _blaming("messages"):
            ids = asking.prompt_for(model.trained, model.encoder, messages, self.tools, thinking)
        if len(ids) >= model.context:
            raise self._too_long(f"{len(ids):,} tokens")
        return ids

    def _too_long(self, size: str) -> ApiError:
        message = (
            f"The messages have {size}, and this model holds {self.model.context:,} tokens. Shorten them."
        )
        return ApiError(message, "messages", code="context_length_exceeded")

    def _base_sampling(self) -> SamplingConfig:
        request = self.request
        limit = request.max_completion_tokens or request.max_tokens or _MAX_TOKENS
        values: dict[str, Any] = {
            "max_tokens": min(limit, _MAX_TOKENS, self.model.context - len(self.ids)),
            "top_k": max(request.top_k, 0),
            "repetition_penalty": request.repetition_penalty,
        }
        # A caller who chooses a temperature expects the API's top p, and not Chat's.
        if request.temperature is not None:
            values |= {"temperature": request.temperature, "top_p": 1}
        if request.top_p is not None:
            values |= {"top_p": request.top_p} if request.top_p else {"top_k": 1}
        return asking.with_temperature(self.model.trained, SamplingConfig.parse(values))

    def _grammar(self) -> Callable[[str], Any] | None:
        """What starts the constraint, given the end of the thought."""
        request = self.request
        encoder = self.model.encoder
        schema = request.answer_schema
        allowed = request.allowed_functions
        if not allowed:
            return None if schema is None else JsonGrammar(encoder, schema, self._style(), foreign=True).start
        functions = [function.model_dump() for function in allowed]
        several = request.allows_several_calls
        if request.tool_choice.requires_call:
            return CallGrammar(encoder, functions, several=several).start
        if schema is not None:
            return CallGrammar(encoder, functions, several=several, otherwise=schema).start
        if request.tool_choice.names or any(function.strict for function in allowed):
            return CallGrammar(encoder, functions, several=several).start_free
        if not encoder.replies.calls:
            raise ApiError("This model's chat template has no form of call that can be read.", "tools")
        return None

    def _style(self) -> JsonStyle:
        """The spacing of training, but never its code fence."""
        task = self.model.trained.task
        style = task.style if task else JsonStyle()
        return JsonStyle(style.item_separator, style.key_separator, style.indented)


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    """The engine's remedies are for the command line."""
    try:
        yield
    except StudioError as error:
        raise ApiError(error.cause, param) from None
