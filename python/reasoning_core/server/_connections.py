"""Limits that apply before a client has shown a key.

They cover the size of headers, the time that a connection may be silent, and the number of
connections.
"""

import asyncio
import dataclasses
import functools
from collections import OrderedDict
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ._access_log import access_log
from ._errors import Refusal
from ._limits import Limits
from ._metrics import Metrics

KEEP_ALIVE_SECONDS = 75  # This is longer than clients and proxies keep an idle connection.
_SECONDS_BETWEEN_DISCARDS = 0.001
_MOST_HEADERS = 256
_MOST_PIPELINED = 16


@dataclasses.dataclass
class _Shared:
    """The state that all connections of one server share."""

    limits: Limits
    metrics: Metrics
    idle: OrderedDict["_LimitedProtocol", None] = dataclasses.field(default_factory=OrderedDict)
    """The connections that wait for their client to send a request or to read, oldest first."""
    discarding: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)


def limited_protocol(limits: Limits, metrics: Metrics) -> Any:
    """Returns a protocol factory for the `http` setting of one uvicorn server."""
    return functools.partial(_LimitedProtocol, _Shared(limits, metrics))


class _ParserWithoutUpgrades:
    """An HTTP parser that ignores offers to upgrade the connection.

    Some clients, such as Java's, offer HTTP/2 in every request, and httptools then skips the
    request's body. Such a request is parsed again without the offer.
    """

    def __init__(self, protocol: HttpToolsProtocol) -> None:
        self._protocol = protocol
        self._parser = protocol.parser

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parser, name)

    def feed_data(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            protocol = self._protocol
            lines = [b"%b %b HTTP/1.1" % (self._parser.get_method(), protocol.url)]
            lines += [b"%b: %b" % header for header in protocol.headers if header[0] != b"upgrade"]
            self._parser = httptools.HttpRequestParser(protocol)
            self._parser.feed_data(b"\r\n".join([*lines, b"", data[offer.args[0] :]]))


class _LimitedProtocol(HttpToolsProtocol):
    """Extends uvicorn's HTTP protocol, which sets none of this module's limits itself."""

    def __init__(self, shared: _Shared, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limits, self._metrics, self._idle = shared.limits, shared.metrics, shared.idle
        self._discarding = shared.discarding
        self._resuming: asyncio.Task[None] | None = None
        self._head_bytes = 0  # This counts the bytes since the last body byte or end of headers.
        self._is_between_requests = False
        self._is_refused = False
        self._timer: asyncio.TimerHandle | None = None
        self.parser = cast(Any, _ParserWithoutUpgrades(self))
        self._app, self.app = self.app, self._answer

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._wait(self._limits.header_seconds)
        if len(self.connections) > self._limits.connections:
            next(iter(self._idle)).drop("too_many_connections")

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            self._discard_slowly()
        elif self._is_between_requests:
            self._is_between_requests = False
            self._wait(self._limits.header_seconds)
        # The parser is fed no more than the header limit has room for, since it would buffer it
        # all.
        rest = memoryview(data)
        while rest and not self._is_over:
            if (room := self._limits.header_bytes - self._head_bytes) <= 0:
                self._refuse_headers()
                return
            self._head_bytes += min(room, len(rest))
            super().data_received(bytes(rest[:room]))
            rest = rest[room:]

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) < _MOST_HEADERS:
            super().on_header(name, value)
        elif not self._is_over:
            self._refuse_headers()

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= _MOST_PIPELINED:
            self.drop("too_many_pipelined")
        if self._is_over:
            raise ConnectionAbortedError  # Raising from this callback stops the parser.
        if self.parser.should_upgrade():
            return
        self._head_bytes = 0
        if self.cycle is None or self.cycle.response_complete:
            self._stop_waiting()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)
        if self.cycle.response_complete:
            self._discard_slowly()

    def _discard_slowly(self) -> None:
        if not self.flow.read_paused:
            self.flow.pause_reading()
            self._resuming = self.loop.create_task(self._resume_in_turn())

    async def _resume_in_turn(self) -> None:
        """Resumes reading a refused request after a short pause, one connection at a time.

        The rest of such a request has to be read, since many clients read no reply until they have
        sent it all. The pauses keep these requests from taking much of the event loop's time.
        """
        async with self._discarding:
            await asyncio.sleep(_SECONDS_BETWEEN_DISCARDS)
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        # The request was refused before all of its body had arrived.
        if self.cycle.response_complete:
            self._start_keep_alive()

    def on_response_complete(self) -> None:
        has_next = bool(self.pipeline)
        super().on_response_complete()
        if not has_next:
            self._start_keep_alive()

    def send_400_response(self, msg: str) -> None:
        if not self._is_over:
            self._metrics.count_reply(400)
            super().send_400_response(msg)

    async def _answer(self, scope: Any, receive: Any, send: Any) -> None:
        cycle = send.__self__

        async def send_or_drop(message: Any) -> None:
            if self.flow.write_paused:
                # Where the app has its own limit on a stall, that limit expires a second sooner.
                self._wait(self._limits.stall_seconds + 1, "stalled")
                await self.flow.drain()
                self._stop_waiting()
            if not self.transport.is_closing():
                await send(message)

        await self._app(scope, receive, send_or_drop)
        # The connection is aborted, since a close would wait for ever to send what a stalled client
        # has not read.
        if not cycle.response_complete:
            cycle.disconnected = True
            self.transport.abort()

    def _start_keep_alive(self) -> None:
        """Starts the keep-alive timer between requests.

        uvicorn closes the connection a second sooner, unless the client is not even reading.
        """
        self._is_between_requests = True
        self._wait(KEEP_ALIVE_SECONDS + 1)

    def _wait(self, seconds: float, cause: str = "silent") -> None:
        """Marks the connection as idle, and drops it for `cause` if it stays idle for `seconds`."""
        self._stop_waiting()
        if self in self.connections:
            self._idle[self] = None
            self._timer = self.loop.call_later(seconds, self.drop, cause)

    def _stop_waiting(self) -> None:
        self._idle.pop(self, None)
        if self._timer:
            self._timer.cancel()

    def drop(self, cause: str) -> None:
        self._stop_waiting()
        if not self._is_over:
            self._metrics.count_abort(cause)
            access_log.info("%s dropped: %s", self._peer, cause)
        self.transport.abort()

    def _refuse_headers(self) -> None:
        message = (
            f"a request has at most {_MOST_HEADERS} headers, of {self._limits.header_bytes:,} bytes"
        )
        body = bytes(Refusal(431, message).response().body)
        self._metrics.count_reply(431)
        access_log.warning("%s - - 431 error=headers_too_large", self._peer)
        self.transport.write(
            b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n"
            b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        # Only the writing side is shut. A close would reset the connection while more data is
        # arriving, and the client could lose the reply.
        self.transport.write_eof()
        self._is_refused = True
        if self.cycle:
            self.cycle.disconnected = True
        self._wait(self._limits.header_seconds)

    @property
    def _is_over(self) -> bool:
        return self._is_refused or self.transport.is_closing()

    @property
    def _peer(self) -> str:
        return self.client[0] if self.client else "-"
