"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from studio.serving import responses
from studio.serving.choice import Choice
from studio.serving.errors import ApiError, fault
from studio.serving.models import Question, ServedModel
from studio.serving.places import Places
from studio.serving.scheduler import Scheduler
from studio.serving.schema import MAX_BODY_BYTES, ChatRequest
from studio.serving.updates import Delta, Finished, Update

_BODY_SECONDS = 60
_ROUTES = "GET /v1/models and POST /v1/chat/completions"


def build_app(models: Sequence[ServedModel], scheduler: Scheduler, places: Places) -> Starlette:
    catalog = _Catalog(models)
    routes = [
        Route("/v1/models", catalog.list_all),
        Route("/v1/models/{name:path}", catalog.describe),
        Route("/v1/chat/completions", _Completions(catalog, scheduler, places), methods=["POST"]),
    ]
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys((ApiError, HTTPException, 500), _refuse))
    app.router.redirect_slashes = False
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"There is no {request.method} {request.scope['path']:.200}. This server has {_ROUTES}."
        return ApiError(message, status=error.status_code, code="unknown_url").response()
    return (error if isinstance(error, ApiError) else fault(error)).response()


class _Catalog:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._models = {model.name: model for model in models}
        self._created = int(time.time())

    def named(self, name: str | None) -> ServedModel:
        if name is None and len(self._models) == 1:
            (name,) = self._models
        if name in self._models:
            return self._models[name]
        known = f"This server has: {', '.join(self._models)}."
        if name is None:
            raise ApiError(
                f"The parameter `model` is missing. {known}", "model", code="missing_required_parameter"
            )
        raise ApiError(
            f"There is no model `{name:.200}`. {known}", "model", status=404, code="model_not_found"
        )

    async def list_all(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(map(self._entry, self._models.values()))})

    async def describe(self, request: Request) -> Response:
        return JSONResponse(self._entry(self.named(request.path_params["name"])))

    def _entry(self, model: ServedModel) -> dict[str, Any]:
        entry = {"id": model.name, "object": "model", "created": self._created, "owned_by": "whetstone"}
        return entry | {"max_model_len": model.context}


class _Completions:
    """It sends its own response, so that one watch for a client that leaves covers waiting and streaming alike."""

    def __init__(self, catalog: _Catalog, scheduler: Scheduler, places: Places) -> None:
        self._catalog = catalog
        self._scheduler = scheduler
        self._places = places

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._places.in_line():
                body = await _read_body(Request(scope, receive))
        except ClientDisconnect:
            return
        await _while_connected(receive, self._answer(body, scope, receive, send))

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        with self._places.in_line():
            # A long prompt or a large schema takes a while, which neither other requests nor answers should feel.
            question = await asyncio.to_thread(self._prepare, body)
            request = question.request
            await self._places.take(request.n)
        inbox: asyncio.Queue[Update] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(update: Update) -> None:
            loop.call_soon_threadsafe(self._receive, inbox, update)

        choices = [Choice(question, index, deliver) for index in range(request.n)]
        self._scheduler.add(choices)
        completion = responses.Completion(question.model.name, len(question.ids), logprobs=request.logprobs)
        updates = _updates(inbox, request.n)
        try:
            if request.stream:
                first = await anext(updates)  # Until now, a failure can still have its own status.
                events = _events(completion, first, updates, request.stream_options.include_usage)
                headers = {"Cache-Control": "no-cache"}
                await StreamingResponse(events, 200, headers, "text/event-stream").stream_response(send)
            else:
                await JSONResponse(completion.whole([one async for one in updates]))(scope, receive, send)
        finally:
            for choice in choices:
                choice.abandon()

    def _prepare(self, body: bytes) -> Question:
        request = ChatRequest.parse(body)
        return Question(self._catalog.named(request.model), request)

    def _receive(self, inbox: asyncio.Queue[Update], update: Update) -> None:
        """A place is free as soon as the generator is done with it, however slowly the client reads."""
        if not isinstance(update, Delta):
            self._places.free()
        inbox.put_nowait(update)


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(
        f"The body is over {MAX_BODY_BYTES >> 20} MiB.", status=413, code="request_too_large"
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"The body did not arrive in {_BODY_SECONDS} seconds.", status=408) from None
    return bytes(body)


async def _while_connected(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    working = asyncio.ensure_future(work)
    # After the body, the only message is that the client has gone.
    leaving = asyncio.ensure_future(receive())
    try:
        done, _ = await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        leaving.cancel()
    if working in done:
        working.result()


async def _updates(inbox: asyncio.Queue[Update], choices: int) -> AsyncIterator[Delta | Finished]:
    while choices:
        update = await inbox.get()
        if isinstance(update, ApiError):
            raise update
        choices -= isinstance(update, Finished)
        yield update


async def _events(
    completion: responses.Completion,
    update: Delta | Finished | None,
    later: AsyncIterator[Delta | Finished],
    include_usage: bool,
) -> AsyncIterator[str]:
    usage = {"usage": None} if include_usage else {}
    ends = []
    try:
        while update:
            for chunk in completion.chunks(update):
                yield responses.event(chunk | usage)
            if isinstance(update, Finished):
                ends.append(update)
            update = await anext(later, None)
    except ApiError as error:
        yield responses.event(error.body())
        return
    if include_usage:
        yield responses.event(completion.usage_chunk(ends))
    yield responses.DONE
