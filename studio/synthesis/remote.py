"""A teacher behind an OpenAI-compatible address."""

import json
import re
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

import httpx2
import openai

from studio.background import awaited, in_background
from studio.config.synthesize import Endpoint, SynthesizeConfig
from studio.data.rows import listed, quoted
from studio.errors import Cancelled, StudioError
from studio.events import Monitor, Progress
from studio.results.documents import TeacherRecord
from studio.synthesis import keys
from studio.synthesis.teacher import Query, Reply, estimated_tokens

RETRIES = 6  # The client waits as long as the server says, or else doubles its wait.
GRACE_S = 10.0  # Replies on their way are paid for, so stopping waits this long to keep them.
_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent"}
_OPTIONAL = (
    "temperature",
    "seed",
    "reasoning_effort",
    "chat_template_kwargs",
    "response_format",
    "max_tokens",
)
_REFUSED = (400, 413, 422)
_THOUGHT = re.compile(r"\A\s*<think>.*?(</think>|\Z)", re.DOTALL)
_SHORTEST_SECRET = 8  # "ollama" and "EMPTY" are keys by convention, and also words.
_KEY_REMEDY = "Give it one with --save-key or --key-variable."


class RemoteTeacher:
    """It sends nothing until it is asked, except that a server on this computer may be asked for its one model."""

    def __init__(self, config: SynthesizeConfig, endpoint: Endpoint, monitor: Monitor) -> None:
        self._endpoint = endpoint
        self._parallel = config.parallel
        self._monitor = monitor
        self._key = keys.key_for(endpoint, config.key_variable)
        self._refused: set[str] = set()  # parameters that the server does not take
        self._retries: deque[str] = deque()
        self._stopping = threading.Event()
        self._about: dict[str, Any] = {}
        connections = openai.DefaultHttpxClient(
            follow_redirects=False,  # The user agreed to this address alone.
            trust_env=not endpoint.is_loopback,  # A proxy would take the text off this computer.
            event_hooks={"request": [self._authorize]},
        )
        self._client = openai.OpenAI(
            base_url=endpoint.url,
            api_key="unused",  # The client never has the key, so it cannot log it.
            http_client=connections,
            max_retries=RETRIES,
            on_retry=lambda event: self._retries.append(f"{event.status_code or 'no connection'}"),
        )
        self.name = config.teacher_model or self._only_model()
        self.identity = f"{self.name} at {endpoint.url}"

    @property
    def leaves(self) -> bool:
        """Ollama passes requests for its cloud models on."""
        return not self._endpoint.is_loopback or self.name.endswith((":cloud", "-cloud"))

    def open(self) -> None:
        """Connections are made as they are needed."""

    def replies(self, queries: Iterable[Query]) -> Iterator[tuple[Query, Reply]]:
        unsent = iter(queries)
        running: dict[Future[Reply], Query] = {}
        failure: BaseException | None = None
        deadline = float("inf")
        while time.monotonic() < deadline:
            if self._monitor.cancelled and not failure:
                failure = Cancelled()
                self._monitor.emit(Progress("Keeping the replies that are on their way"))
            if failure:
                self._stopping.set()
                deadline = min(deadline, time.monotonic() + GRACE_S)
            while not failure and len(running) < self._parallel and (query := next(unsent, None)):
                running[in_background(partial(self._reply, query))] = query
            if not running:
                break
            for ended in wait(running, 0.1, FIRST_COMPLETED).done:
                query = running.pop(ended)
                failure = failure or ended.exception()
                if not ended.exception():
                    yield query, ended.result()
            if self._retries and not failure:
                self._monitor.emit(Progress(f"Trying {self._endpoint.host} again ({self._retries.pop()})"))
                self._retries.clear()
        if failure:
            raise failure

    def record(self) -> TeacherRecord:
        """llama.cpp lists a model's size."""
        sizes = {name: value for name, value in self._about.items() if isinstance(value, int)}
        return TeacherRecord(
            name=self.name,
            address=self._endpoint.host,
            parameters=sizes.get("n_params"),
            size_bytes=sizes.get("size"),
        )

    def close(self) -> None:
        self._stopping.set()
        self._client.close()

    def _authorize(self, request: httpx2.Request) -> None:
        """The client adds headers from the OPENAI_ variables, whatever the address."""
        if self._stopping.is_set():  # It also ends the client's retries.
            raise openai.OpenAIError("The job has stopped.")
        if not keys.is_openai(self._endpoint):
            for name in set(request.headers) - _HEADERS:
                del request.headers[name]
        request.headers.pop("authorization", None)
        if self._key:
            request.headers["authorization"] = f"Bearer {self._key}"

    def _only_model(self) -> str:
        host = self._endpoint.host
        remedy = "Name it with --teacher-model."
        if not self._endpoint.is_loopback:
            raise StudioError(f"Which model at {host} is the teacher?", remedy, field="teacher_model")
        listing = self._client.with_options(max_retries=0, timeout=30).models.list
        try:
            models = awaited(in_background(lambda: listing().data or []), self._monitor.check)
        except (openai.APIConnectionError, openai.AuthenticationError) as error:
            raise self._explained(error) from None
        except (openai.APIError, AttributeError, ValueError):  # It has no such list.
            models = []
        names = [self._redacted(str(model.id)) for model in models]
        if len(names) != 1:
            has = f"has {listed(map(quoted, names), 12)}" if names else "lists no model"
            raise StudioError(f"{host} {has}. Which is the teacher?", remedy, field="teacher_model")
        about = getattr(models[0], "meta", None)
        self._about = about if isinstance(about, dict) else {}
        return names[0]

    def _reply(self, query: Query) -> Reply:
        """Servers differ in the parameters that they take, and name those that they refuse.

        Only a reply shows that those were at fault: a prompt that is too long is blamed on `max_tokens` too.
        """
        refused = set(self._refused)
        while True:
            options = _options(query, refused)
            try:
                body = {"model": self.name, "messages": query.messages, **options}
                response = self._client.post("/chat/completions", body=body, cast_to=httpx2.Response)
            except openai.APIError as error:
                if getattr(error, "status_code", None) not in _REFUSED:
                    raise self._explained(error) from None
                named = {name for name in _OPTIONAL if name in options and name in error.message}
                if not named:
                    return Reply(refusal=self._said(error))
                refused |= named
            else:
                self._refused |= refused
                return self._read(response.text, query)

    def _read(self, body: str, query: Query) -> Reply:
        try:
            completion = json.loads(body)
            choice = completion["choices"][0]
            written = choice["message"].get("content") or ""
            text = self._redacted(_THOUGHT.sub("", written)).strip()
            counted = int((completion.get("usage") or {}).get("total_tokens") or 0)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise StudioError(
                f"{self._endpoint.url} does not answer as OpenAI's API does.",
                "Check the address, which usually ends in /v1.",
                field="teacher",
            ) from None
        if query.task.labels:
            with suppress(ValueError, LookupError, TypeError):  # A server may ignore the schema.
                text = str(json.loads(text)["label"])
        is_whole = choice.get("finish_reason") not in ("length", "content_filter")
        return Reply(text, is_whole, counted or query.tokens_sent + estimated_tokens(written))

    def _explained(self, error: openai.APIError) -> StudioError:
        host = self._endpoint.host
        status = getattr(error, "status_code", None)
        if status is None:
            remedy = "Check the address, and that its server is running."
            return StudioError(f"{host} cannot be reached, or does not answer.", remedy, field="teacher")
        if status in (401, 403):  # Their messages quote parts of the key.
            cause = f"{host} did not accept the key." if self._key else f"{host} wants a key."
            return StudioError(cause, _KEY_REMEDY)
        if status < 400:
            cause = f"{host} redirects to another address, and nothing was sent there."
            return StudioError(cause, "Give the final address.", field="teacher")
        remedy = "Check the address and the model's name." if status == 404 else "Try again later."
        return StudioError(f"{host} answered {status}: {self._said(error)}", remedy)

    def _said(self, error: openai.APIError) -> str:
        message = error.body.get("message") if isinstance(error.body, dict) else error.body
        return quoted(self._redacted(str(message or error.message)), 300)

    def _redacted(self, text: str) -> str:
        text = text.encode(errors="replace").decode()  # JSON can spell half a character.
        return text.replace(self._key, "[key]") if self._key and len(self._key) >= _SHORTEST_SECRET else text


def _options(query: Query, refused: set[str]) -> dict[str, Any]:
    limit = "max_completion_tokens" if "max_tokens" in refused else "max_tokens"
    options: dict[str, Any] = {limit: query.most_tokens_received}
    options |= {"temperature": query.temperature, "seed": query.seed}
    if not query.thought_tokens:  # as Ollama and OpenAI spell it, and as llama.cpp and vLLM do
        options |= {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}}
    if schema := _label_schema(query) or query.task.schema:
        form = {"name": "answer", "schema": schema, "strict": bool(query.task.labels)}
        options["response_format"] = {"type": "json_schema", "json_schema": form}
    return {name: value for name, value in options.items() if name not in refused}


def _label_schema(query: Query) -> dict[str, Any] | None:
    """An object, since OpenAI takes no bare string."""
    if not query.task.labels:
        return None
    properties = {"label": {"type": "string", "enum": list(query.task.labels)}}
    return {"type": "object", "properties": properties, "required": ["label"], "additionalProperties": False}
