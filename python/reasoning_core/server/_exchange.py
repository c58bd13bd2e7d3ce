"""One request's answer, as JSON or as server-sent events, for as long as the client is there."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from ._errors import refusal_for

_T = TypeVar("_T")
_KEEP_ALIVE_SECONDS = 15  # Proxies drop a stream that is silent for a minute or so.
_PIECE_BYTES = 2**16
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class _ClientLost(Exception):
    """It has gone, or has stopped reading."""


class Channel:
    def __init__(self, send: Send, stall_seconds: float) -> None:
        self._send = send
        self._stall_seconds = stall_seconds
        self._writing = asyncio.Lock()
        self.started = False
        self.streaming = False

    async def start_stream(self) -> None:
        await self._start(200, _STREAM_HEADERS)
        self.streaming = True

    async def event(self, data: object) -> None:
        await self.write(f"data: {_encode(data)}\n\n".encode())

    async def write(self, data: bytes, more: bool = True) -> None:
        """In pieces, so that a slow reader is not taken for one that has stalled."""
        async with self._writing:
            for start in range(0, len(data) or 1, _PIECE_BYTES):
                end = start + _PIECE_BYTES
                body = {"body": data[start:end], "more_body": more or end < len(data)}
                await self._deliver({"type": "http.response.body", **body})

    async def finish(self, last: Response | None) -> None:
        """`last` is the whole answer or, in a stream, an error."""
        if self.streaming:
            error = b"" if last is None else b"data: %b\n\n" % bytes(last.body)
            await self.write(error + b"data: [DONE]\n\n", more=False)
        elif last is not None:
            await self._start(last.status_code, last.raw_headers)
            await self.write(bytes(last.body), more=False)

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.started = True
        await self._deliver({"type": "http.response.start", "status": status, "headers": headers})

    async def _deliver(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._stall_seconds):
                await self._send(message)
        except OSError as error:  # A time-out is one too.
            raise _ClientLost from error


def json_response(data: object) -> Response:
    return Response(_encode(data), media_type="application/json")


class Exchange(Response):
    """Does `work`, which gives JSON or else streams, and cancels it if the client is lost."""

    def __init__(
        self,
        work: Callable[[Channel], Awaitable[Any]],
        stall_seconds: float,
        keep_alive_seconds: float = _KEEP_ALIVE_SECONDS,
    ) -> None:
        super().__init__()
        self._keep_alive_seconds = keep_alive_seconds
        self._work = work
        self._stall_seconds = stall_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        channel = Channel(send, self._stall_seconds)
        working = asyncio.ensure_future(self._answer(channel))
        watching = asyncio.ensure_future(_disconnection(receive))
        with contextlib.suppress(_ClientLost):
            try:
                while not await _any_done(self._keep_alive_seconds, working, watching):
                    if channel.streaming:
                        await channel.write(b": working\n\n")
            finally:
                await _cancel([working, watching])
            if not working.cancelled():
                await channel.finish(working.result())
            elif not channel.started:
                await channel.finish(Response(status_code=499))  # For logs and middleware.

    async def _answer(self, channel: Channel) -> Response | None:
        try:
            data = await self._work(channel)
            return None if channel.streaming else json_response(data)
        except _ClientLost:
            raise
        except Exception as error:
            return refusal_for(error).response()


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
    """The first to fail cancels the others."""
    tasks: list[asyncio.Future[_T]] = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)
