"""Runs the app under uvicorn, for the command line."""

import asyncio
import ctypes
import dataclasses
import gc
import ipaddress
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI
from starlette.middleware import Middleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

import reasoning_core as rc

from ._connections import KEEP_ALIVE_SECONDS, guarded_protocol
from ._errors import Refusal
from ._limits import Limits
from ._visits import visit_of

_SECONDS_FOR_LAST_WORDS = 5
# The event loop waits so long for the GIL after each system call, while another thread is busy.
_SWITCH_SECONDS = 0.001
_STACK_BYTES = 2**21  # A quarter of the usual, since a tenant may have hundreds of threads.
_SECONDS_BETWEEN_TRIMS = 1
_FILES_BESIDE_CONNECTIONS = 256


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
        bound.listen(socket.SOMAXCONN)
    except OSError as error:
        raise rc.ArgumentError(f"the port was taken while the model loaded: {error}") from None


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return (host or "").rpartition(".")[2] == "localhost"


def allow_only_local_names(app: FastAPI) -> None:
    """Otherwise any web page could point a name of its own at loopback, and use the server."""
    app.user_middleware.append(Middleware(_for_local_names))  # Innermost, so that it is logged.


def _for_local_names(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            is_local = is_loopback(HTTPConnection(scope).url.hostname)
        except ValueError:
            is_local = False
        message = "without an API key, this server answers only as localhost. Give it --api-key."
        answer = app if is_local else visit_of(scope).refuse(Refusal(403, message)).response()
        await answer(scope, receive, send)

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


def with_room_for_connections(limits: Limits) -> Limits:
    """The usual limit of 1,024 open files would let idle connections lock everyone else out."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    most = max(hard - _FILES_BESIDE_CONNECTIONS, hard // 2)
    return dataclasses.replace(limits, connections=min(limits.connections, most))


def _give_back_free_memory() -> None:
    """glibc keeps what a thread has freed for that thread, so one burst would add to the next."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        while True:
            time.sleep(_SECONDS_BETWEEN_TRIMS)
            trim(0)


def run(
    app: FastAPI, gen: rc.Generator, bound: socket.socket, limits: Limits, drain_seconds: int
) -> None:
    """Until SIGTERM or Ctrl-C. Requests then have `drain_seconds` to finish, and get 503 after."""
    config = uvicorn.Config(
        app,
        http=guarded_protocol(limits, app.state.metrics),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds + _SECONDS_FOR_LAST_WORDS,
    )
    sys.setswitchinterval(_SWITCH_SECONDS)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_give_back_free_memory, daemon=True).start()
    gc.freeze()  # A full collection keeps the GIL, and need not go through what was imported.
    server = _DrainingServer(config, drain_seconds, gen.close)
    # uvicorn raises the signal again at its end, which would end us before the disk is written.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    server.run([bound])
