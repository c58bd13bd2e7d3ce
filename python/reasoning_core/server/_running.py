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

from ._access_log import record_of
from ._connections import KEEP_ALIVE_SECONDS, limited_protocol
from ._errors import Refusal
from ._limits import Limits

_SECONDS_TO_SEND_ERRORS = 5
# While another thread is busy, the event loop waits this long for the GIL after each system call.
_SWITCH_SECONDS = 0.001
# This is a quarter of the usual stack, since a tenant may have hundreds of threads.
_STACK_BYTES = 2**21
_SECONDS_BETWEEN_TRIMS = 1
_FILES_BESIDE_CONNECTIONS = 256


def bind(host: str, port: int) -> socket.socket:
    """Binds the socket without listening yet.

    This is done before the model loads, so that a port in use is reported at once.
    """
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
    """Refuses requests whose Host header is not a loopback name.

    Otherwise any web page could point its own name at loopback (DNS rebinding), and use the server.
    """
    # This middleware is the innermost, so that its refusals are logged.
    app.user_middleware.append(Middleware(_for_local_names))


def _for_local_names(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            is_local = is_loopback(HTTPConnection(scope).url.hostname)
        except ValueError:
            is_local = False
        message = "without an API key, this server answers only as localhost. Give it --api-key."
        answer = app if is_local else record_of(scope).refuse(Refusal(403, message)).response()
        await answer(scope, receive, send)

    return guarded


class _DrainingServer(uvicorn.Server):
    """A uvicorn server that calls `cut_short` if requests still run `seconds` into its shutdown."""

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
    """Raises the limit on open files, and returns limits whose connections fit within it.

    The usual limit of 1,024 open files would let idle connections lock everyone else out.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    most = max(hard - _FILES_BESIDE_CONNECTIONS, hard // 2)
    return dataclasses.replace(limits, connections=min(limits.connections, most))


def _give_back_free_memory() -> None:
    """Returns freed memory to the system every second.

    glibc keeps the memory that a thread freed for that thread, so one burst would add to the next.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        while True:
            time.sleep(_SECONDS_BETWEEN_TRIMS)
            trim(0)


def run(
    app: FastAPI, gen: rc.Generator, bound: socket.socket, limits: Limits, drain_seconds: int
) -> None:
    """Serves until SIGTERM or Ctrl-C.

    Requests then have `drain_seconds` to finish, and those that are still running get 503.
    """
    config = uvicorn.Config(
        app,
        http=limited_protocol(limits, app.state.metrics),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds + _SECONDS_TO_SEND_ERRORS,
    )
    sys.setswitchinterval(_SWITCH_SECONDS)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_give_back_free_memory, daemon=True).start()
    # A full collection holds the GIL, so the objects that exist by now are exempted from it.
    gc.freeze()
    server = _DrainingServer(config, drain_seconds, gen.close)
    # uvicorn raises the signal again when it ends. With the default handler, that would end the
    # process before the disk cache is written.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    server.run([bound])
