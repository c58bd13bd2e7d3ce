"""Sends one request's reply, as JSON or as server-sent events, while the client is connected."""

import asyncio
import contextlib
import functools
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from . import _encoding
from ._errors import Refusal
from ._service import Caller

_T = TypeVar("_T")
_KEEP_ALIVE_SECONDS = 5  # Proxies drop a silent stream, some after only ten seconds.
_PIECE_BYTES = 2**16
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_JSON_HEADERS = [(b"content-type", b"application/json")]


class _ClientLost(Exception):
    """The client has disconnected, or has stopped reading."""


def _framed(data: str, name: str | None) -> str:
    return f"event: {name}\ndata: {data}\n\n" if name else f"data: {data}\n\n"


def event_text(data: object, name: str | None = None) -> str:
    return _framed(json.dumps(data), name)


def _chat_last_events(refusal: Refusal | None) -> str:
    return (event_text(refusal.body()) if refusal else "") + _framed("[DONE]", None)


class Channel:
    """The writing side of one reply. A write raises _ClientLost if the client is gone or stalls."""

    def __init__(self, send: Send, caller: Caller) -> None:
        self._send = send
        self._caller = caller
        self._writing = asyncio.Lock()
        self.started = False
        self.streaming = False

    async def start_stream(self) -> None:
        """Sends the headers of a stream. It does nothing if the reply has already started."""
        async with self._writing:
            if not self.started:
                self.streaming = True
                await self._start(200, _STREAM_HEADERS)

    async def event(self, data: object, name: str | None = None) -> None:
        text, parts = _encoding.outline(data)
        async with self._writing:
            async for block, _ in self._blocks(_framed(text, name), parts):
                await self._write(block)

    async def comment(self) -> None:
        if not self._writing.locked():
            async with self._writing:
                await self._write(b": working\n\n")

    async def reply(self, data: object) -> None:
        async for block, is_last in self._blocks(*_encoding.outline(data)):
            if not self.started:
                length = [(b"content-length", b"%d" % len(block))] if is_last else []
                await self._start(200, _JSON_HEADERS + length)
            await self._write(block, more=not is_last)

    async def finish(self, error: Response | None, last_events: str = "") -> None:
        """Ends a stream with its last events, or sends an error in place of a reply."""
        if self.streaming:
            await self._write(last_events.encode(), more=False)
        elif error is not None and not self.started:
            await self._start(error.status_code, error.raw_headers)
            await self._write(bytes(error.body), more=False)

    async def _blocks(
        self, text: str, parts: list[_encoding.Lazy]
    ) -> AsyncIterator[tuple[bytes, bool]]:
        """Yields each block and whether it is the last.

        A block is encoded only after the previous block has been sent.
        """
        if not parts:
            yield text.encode(), True
            return
        pieces = _encoding.pieces(text, parts)
        next_block = functools.partial(_encoding.next_block, pieces, _PIECE_BYTES)
        while len(block := await self._caller.compute(next_block)) >= _PIECE_BYTES:
            yield block, False
        yield block, True

    async def _write(self, data: bytes, more: bool = True) -> None:
        """Sends the data in pieces, so that a slow reader is not taken for one that has stalled."""
        for start in range(0, len(data) or 1, _PIECE_BYTES):
            end = start + _PIECE_BYTES
            body = {"body": data[start:end], "more_body": more or end < len(data)}
            await self._deliver({"type": "http.response.body", **body})

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.started = True
        await self._deliver({"type": "http.response.start", "status": status, "headers": headers})

    async def _deliver(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._caller.service.limits.stall_seconds):
                await self._send(message)
        except OSError as error:  # TimeoutError is an OSError too.
            is_stall = isinstance(error, TimeoutError)
            self._caller.record.abort = "stalled" if is_stall else "disconnected"
            raise _ClientLost from error


class Exchange(Response):
    """A response that runs `work`, and cancels it if the client is lost.

    `work` either returns JSON or, with `streams`, writes events to its channel. A stream starts at
    the first keep-alive, even if the work has not started it yet. `last_events` returns the end
    of a stream, given the error that it failed with, if any.
    """

    def __init__(
        self,
        caller: Caller,
        work: Callable[[Channel], Awaitable[Any]],
        *,
        streams: bool = False,
        keep_alive_seconds: float | None = None,
        last_events: Callable[[Refusal | None], str] = _chat_last_events,
    ) -> None:
        super().__init__()
        self._caller = caller
        self._work = work
        self._streams = streams
        self._last_events = last_events
        self._keep_alive_seconds = keep_alive_seconds or _KEEP_ALIVE_SECONDS

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        channel = Channel(send, self._caller)
        working = asyncio.ensure_future(self._answer(channel))
        watching = asyncio.ensure_future(_disconnection(receive))
        with contextlib.suppress(_ClientLost):
            try:
                while not await _any_done(self._keep_alive_seconds, working, watching):
                    if self._streams:
                        await channel.start_stream()
                        await channel.comment()
            finally:
                await _cancel([working, watching])
            if not working.cancelled():
                refusal = working.result()
                error = refusal.response() if refusal else None
                await channel.finish(error, self._last_events(refusal))
                return
            self._caller.record.abort = "disconnected"
            if not channel.started:
                # The client is gone, but the middleware of an app that mounts this one expects a
                # response.
                await channel.finish(Response(status_code=499))

    async def _answer(self, channel: Channel) -> Refusal | None:
        """Runs the work and sends its reply. Returns the error to send if the work fails."""
        try:
            data = await self._work(channel)
            if not self._streams:
                await channel.reply(data)
        except _ClientLost:
            raise
        except Exception as error:
            return self._caller.record.refuse(error)
        return None


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _any_done(seconds: float, *tasks: asyncio.Future[Any]) -> bool:
    done, _ = await asyncio.wait(tasks, timeout=seconds, return_when="FIRST_COMPLETED")
    return bool(done)


async def _cancel(tasks: list[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def all_or_none(jobs: Iterable[Awaitable[_T]]) -> list[_T]:
    """Runs the awaitables together and returns their results. A failure cancels the others."""
    tasks: list[asyncio.Future[_T]] = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)
