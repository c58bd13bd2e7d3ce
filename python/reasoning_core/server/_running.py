"""Runs the app under uvicorn, for the command line."""

import asyncio
import ipaddress
import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

import reasoning_core as rc

from ._errors import Refusal

_SECONDS_FOR_LAST_WORDS = 5


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is found at once. It does not listen yet."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise rc.ArgumentError(
            f"cannot listen on {host}:{port}: {error}. See --host and --port."
        ) from None
    return bound


def listen(bound: socket.socket) -> None:
    try:
        bound.listen()
    except OSError as error:
        raise rc.ArgumentError(f"the port was taken while the model loaded: {error}") from None


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return (host or "").rpartition(".")[2] == "localhost"


def for_local_names(app: ASGIApp) -> ASGIApp:
    """Otherwise any web page could point a name of its own at loopback, and use the server."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            is_local = is_loopback(HTTPConnection(scope).url.hostname)
        except ValueError:
            is_local = False
        message = "without an API key, this server answers only as localhost. Give it --api-key."
        await (app if is_local else Refusal(403, message).response())(scope, receive, send)

    return guarded


class _DrainingServer(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, seconds: float, cut_short: Callable[[], None]
    ) -> None:
        super().__init__(config)
        self._seconds = seconds
        self._cut_short = cut_short

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = asyncio.get_running_loop().call_later(self._seconds, self._cut_short)
        await super().shutdown(sockets)
        deadline.cancel()


def run(app: ASGIApp, gen: rc.Generator, bound: socket.socket, drain_seconds: int) -> None:
    """Until SIGTERM or Ctrl-C. Requests then have `drain_seconds` to finish, and get 503 after."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level="warning",
        timeout_keep_alive=75,  # Longer than clients and proxies keep an idle connection.
        timeout_graceful_shutdown=drain_seconds + _SECONDS_FOR_LAST_WORDS,
    )
    server = _DrainingServer(config, drain_seconds, gen.close)
    # uvicorn raises the signal again at its end, which would end us before the disk is written.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    server.run([bound])
