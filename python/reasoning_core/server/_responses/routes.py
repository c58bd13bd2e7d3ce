"""The routes under /v1/responses."""

import json
from collections.abc import Iterator, Mapping

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import TypeAdapter

from .._bodies import Chat
from .._choices import Json
from .._errors import Refusal, invalid
from .._exchange import Exchange
from .._requests import Translator
from .._service import Caller, Service
from .._translating import TranslatedHandler
from .bodies import Item, Reference, ResponsesBody
from .requests import chat_for, messages_of
from .store import ResponseStore, Stored
from .writer import ResponseWriter, response_of

_ITEMS = TypeAdapter(list[Item])
# This estimates the memory that a stored byte takes, once it is parsed and translated.
_BYTES_FOR_STORED_BYTE = 8


def add_responses(app: FastAPI, service: Service, translator: Translator) -> None:
    store = ResponseStore(service.limits)

    @app.post("/v1/responses")
    async def create(request: Request) -> Response:
        caller = service.caller(request)
        body = await caller.read(ResponsesBody)
        messages, chat = await _translate(caller, body, store)

        async def keep(response: Json) -> bool:
            stored = await caller.compute(lambda: _to_store(messages, response))
            return store.put(caller.tenant.namespace, response["id"], stored)

        writer = ResponseWriter(body, service.model, keep)
        handler = TranslatedHandler(caller, chat, translator, writer)
        return Exchange(caller, handler, streams=body.stream, last_events=writer.last_events)

    @app.post("/v1/responses/input_tokens")
    async def count(request: Request) -> Response:
        caller = service.caller(request)
        _, chat = await _translate(caller, await caller.read(ResponsesBody), store)
        tokens = await caller.prepare(lambda: translator.count_tokens(chat))
        return JSONResponse({"object": "response.input_tokens", "input_tokens": tokens})

    @app.get("/v1/responses/{response_id}")
    async def read(request: Request, response_id: str) -> Response:
        stored = store.get(service.caller(request).tenant.namespace, response_id)
        if request.query_params.get("stream") == "true":
            raise invalid("stream", "a stored response cannot be streamed")
        return Response(stored.response, media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete(request: Request, response_id: str) -> Response:
        namespace = service.caller(request).tenant.namespace
        store.get(namespace, response_id)
        store.delete(namespace, response_id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})


async def _translate(
    caller: Caller, body: ResponsesBody, store: ResponseStore
) -> tuple[list[Json], Chat]:
    """Returns the conversation without the instructions, which are not kept, and the chat."""
    namespace, previous_id = caller.tenant.namespace, body.previous_response_id
    previous = b"[]"
    if previous_id:
        previous = store.get(namespace, previous_id, "previous_response_id").messages
    referred = {response_of(item.id) for item in body.input if isinstance(item, Reference)}
    responses = {one: store.get(namespace, one, "input").response for one in referred}
    if previous_id or responses:
        size = len(previous) + sum(map(len, responses.values()))
        caller.lease.take(_BYTES_FOR_STORED_BYTE * size)
        caller.count_as_body(size)

    def translate() -> tuple[list[Json], Chat]:
        messages = json.loads(previous) + messages_of(_resolved(body.input, responses))
        return messages, chat_for(body, messages, caller.service.field_rule.leave_out_tool)

    return await caller.prepare(translate)


def _resolved(items: list[Item], responses: Mapping[str, bytes]) -> Iterator[Item]:
    """Yields the items, with each reference replaced by the output item that it names."""
    outputs = {one["id"]: one for text in responses.values() for one in json.loads(text)["output"]}
    for item in items:
        if not isinstance(item, Reference):
            yield item
        elif item.id in outputs:
            yield from _ITEMS.validate_python([outputs.pop(item.id)])
        else:
            message = f"there is no item {item.id[:100]!r}, or it is named twice"
            raise Refusal(404, message, param="input")


def _to_store(messages: list[Json], response: Json) -> Stored:
    whole = messages + messages_of(_ITEMS.validate_python(response["output"]))
    return Stored(json.dumps(response).encode(), json.dumps(whole).encode())
