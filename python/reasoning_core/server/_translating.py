"""What the Responses and the Messages API share, as translations onto a chat completion.

A request becomes a Chat, and takes the same path as any other. Its chunks, or its whole message,
are then cut into blocks of thinking, text and calls, which a Writer puts in its API's words.
"""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, Literal, Protocol

from pydantic import ValidationError

from ._bodies import Chat, Extended
from ._choices import Json
from ._completions import CompletionHandler
from ._exchange import Channel
from ._receiving import first_fault
from ._requests import Translator
from ._service import Caller

Kind = Literal["reasoning", "text", "call"]


def chat_of(body: Extended, **fields: Any) -> Chat:
    """Returns the chat with these fields, and with the body's fields that mean the same in both."""
    shared = {name: getattr(body, name) for name in Extended.model_fields}
    given = {name: value for name, value in fields.items() if value is not None}
    try:
        return Chat.model_validate(shared | given)
    except ValidationError as error:
        raise first_fault(error) from None


@dataclasses.dataclass
class Block:
    """A stretch of a reply that is all of one kind. Only a call has an id and a name."""

    kind: Kind
    index: int
    id: str = ""
    name: str = ""
    pieces: list[str] = dataclasses.field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> Json | None:
        """Returns a call's arguments, or None if the model broke the call off."""
        try:
            arguments: Json = json.loads(self.text)
        except ValueError:
            return None
        return arguments


class Writer(Protocol):
    """Builds one reply of an API. Each method returns the events that a stream sends for it."""

    def begin(self, prompt_tokens: int) -> list[Json]: ...

    def open(self, block: Block) -> list[Json]: ...

    def add(self, block: Block, text: str) -> list[Json]: ...

    def close(self, block: Block) -> list[Json]: ...

    async def end(self, choice: Json, answer: Json) -> list[Json]:
        """Takes the chat's last choice, for the finish reason, and its reply, for the usage."""

    def reply(self) -> Json: ...


class _Cutter:
    """Cuts a chat's deltas into blocks, and yields the writer's events for them."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._block: Block | None = None
        self._count = 0
        self._space = {"reasoning": "", "text": ""}

    def take(self, delta: Json) -> Iterator[Json]:
        calls = delta.get("tool_calls") or []
        # A delta does not say in which order its parts came. A call that goes on was first.
        for call in calls:
            if "id" not in call:
                yield from self._add(call["function"]["arguments"])
        yield from self._words("reasoning", delta.get("reasoning") or "")
        yield from self._words("text", delta.get("content") or "")
        for call in calls:
            if "id" in call:
                yield from self._open("call", call["id"], call["function"]["name"])
                yield from self._add(call["function"]["arguments"])

    def close(self) -> Iterator[Json]:
        if self._block:
            yield from self._writer.close(self._block)
        self._block = None

    def _words(self, kind: Kind, text: str) -> Iterator[Json]:
        """White space alone opens no block, since clients refuse to send an empty one back."""
        if not self._block or self._block.kind != kind:
            text, self._space[kind] = self._space[kind] + text, ""
            if not text.strip():
                self._space[kind] = text
                return
            yield from self._open(kind)
        if text:
            yield from self._add(text)

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Json]:
        yield from self.close()
        self._block = Block(kind, self._count, call_id, name)
        self._count += 1
        yield from self._writer.open(self._block)

    def _add(self, text: str) -> Iterator[Json]:
        assert self._block
        self._block.pieces.append(text)
        yield from self._writer.add(self._block, text)


class TranslatedHandler:
    """Handles a chat in the words of another API. To the chat's handler, it is the stream."""

    def __init__(self, caller: Caller, chat: Chat, translator: Translator, writer: Writer) -> None:
        self._caller = caller
        self._handler = CompletionHandler(caller, chat, translator)
        self._streams = chat.stream
        self._writer = writer
        self._cutter = _Cutter(writer)
        self._choice: Json = {}

    async def __call__(self, channel: Channel) -> Json:
        self._channel = channel
        answer = await self._handler.run(self)
        if not self._streams:
            self._writer.begin(self._handler.prompt_tokens)
            (self._choice,) = answer["choices"]
            list(self._cutter.take(self._choice["message"]))
        await self._send(list(self._cutter.close()))
        await self._send(await self._writer.end(self._choice, answer))
        return self._writer.reply()

    async def start_stream(self) -> None:
        await self._channel.start_stream()
        await self._send(self._writer.begin(self._handler.prompt_tokens))

    async def event(self, data: Json) -> None:
        (self._choice,) = data["choices"]
        await self._send(list(self._cutter.take(self._choice["delta"])))

    async def _send(self, events: list[Json]) -> None:
        for event in events if self._streams else ():
            await self._channel.event(event, event["type"])


def extras_of(choice: Json, answer: Json) -> Json:
    """Returns the fields that this server adds to a chat's reply, which the other APIs get too."""
    own = {name: choice[name] for name in ("thinking_end", "governor")}
    return own | {name: answer[name] for name in ("seed", "search") if name in answer}
