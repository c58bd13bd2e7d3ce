"""The routes under /v1/messages."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from .._bodies import Chat
from .._exchange import Exchange
from .._requests import Translator
from .._service import Caller, Service
from .._translating import TranslatedHandler
from .bodies import MessagesBody
from .requests import chat_for
from .writer import MessageWriter


def add_messages(app: FastAPI, service: Service, translator: Translator) -> None:
    async def read_chat(caller: Caller) -> Chat:
        body = await caller.read(MessagesBody)
        return await caller.prepare(lambda: chat_for(body, service.field_rule.leave_out_tool))

    @app.post("/v1/messages")
    async def create(request: Request) -> Response:
        caller = service.caller(request)
        chat = await read_chat(caller)
        writer = MessageWriter(caller.record.id, service.model)
        handler = TranslatedHandler(caller, chat, translator, writer)
        return Exchange(caller, handler, streams=chat.stream, last_events=writer.last_events)

    @app.post("/v1/messages/count_tokens")
    async def count(request: Request) -> Response:
        caller = service.caller(request)
        chat = await read_chat(caller)
        tokens = await caller.prepare(lambda: translator.count_tokens(chat))
        return JSONResponse({"input_tokens": tokens})
