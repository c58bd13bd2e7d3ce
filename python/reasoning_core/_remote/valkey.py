"""A store on Valkey or Redis, through valkey-py."""

import contextlib
import ctypes
import itertools
import math
import os
import time
from collections.abc import Iterator
from typing import Any

import valkey

from .._errors import ArgumentError
from .address import Address
from .store import Memory, Store, Value

_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
# Reads are large, since each read of the socket releases the GIL and may wait to get it back.
_READ_BYTES = 2**20


def _view(memory: Memory) -> memoryview:
    address, size = memory
    return memoryview((ctypes.c_char * size).from_address(address))


def _packed_set(key: str, value: Value) -> list[bytes | memoryview]:
    """Returns a SET command in the wire protocol, in pieces that refer to the page in place.

    The client's own packing needs the value in one piece, which would copy each page.
    """
    body, trailer = map(_view, value)
    head = f"*3\r\n$3\r\nSET\r\n${len(key)}\r\n{key}\r\n${len(body) + len(trailer)}\r\n"
    return [head.encode(), body, bytes(trailer) + b"\r\n"]


def _was_stored(connection: Any) -> bool:
    try:
        connection.read_response()
    except valkey.OutOfMemoryError:
        return False
    return True


class _SocketWithDeadline:
    """Wraps a socket so that it times out at its connection's deadline.

    A socket's own timeout applies to each read, so a store that trickles data would never reach it.
    """

    def __init__(self, socket: Any, connection: Any) -> None:
        self._socket, self._connection = socket, connection

    def __getattr__(self, name: str) -> Any:
        is_late = time.monotonic() > self._connection.deadline
        if is_late and name in ("recv", "recv_into", "sendall"):
            raise TimeoutError
        return getattr(self._socket, name)


def _with_deadline(base: Any) -> Any:
    class Connection(base):  # type: ignore[misc]
        deadline = math.inf

        def _connect(self) -> Any:
            return _SocketWithDeadline(super()._connect(), self)

    return Connection


class ValkeyStore(Store):
    def __init__(self, address: Address) -> None:
        super().__init__(address, 6379)
        uses_tls = address.scheme in ("valkeys", "rediss")
        address.check_options(_TLS_FILES if uses_tls else ())
        if address.path and not (address.path.isdecimal() and len(address.path) < 10):
            raise ArgumentError("what follows the port in remote_cache must be a database's number")
        for name, file in address.options.items():
            if not os.access(file, os.R_OK):
                raise ArgumentError(f"remote_cache's {name} must be a file that can be read")
        settings: dict[str, Any] = (
            {"ssl_check_hostname": True, **address.options} if uses_tls else {}
        )
        self._pool = valkey.ConnectionPool(
            connection_class=_with_deadline(
                valkey.SSLConnection if uses_tls else valkey.Connection
            ),
            host=address.host,
            port=address.port or 6379,
            db=int(address.path or 0),
            username=address.user or None,
            password=address.password or None,
            socket_timeout=address.timeout,
            socket_read_size=_READ_BYTES,
            **settings,
        )

    def exists(self, keys: list[str]) -> list[bool]:
        """Looks the keys up with TOUCH.

        That counts as a use, so a prefix that is in demand is the last to be evicted.
        """
        with self._connection() as connection:
            connection.send_packed_command(connection.pack_commands(("TOUCH", key) for key in keys))
            return [connection.read_response() == 1 for _ in keys]

    def get(self, keys: list[str], values: list[Value]) -> list[bool]:
        """Reads the values one at a time, so that one reply's memory is reused for the next."""
        done = []
        with self._reading, self._connection() as connection:
            connection.send_packed_command(connection.pack_commands(("MGET", key) for key in keys))
            for body, trailer in values:
                (data,) = connection.read_response()
                done.append(isinstance(data, bytes) and len(data) == body[1] + trailer[1])
                if done[-1]:
                    ctypes.memmove(body[0], data, body[1])
                    ctypes.memmove(trailer[0], data[body[1] :], trailer[1])
        return done

    def put(self, keys: list[str], values: list[Value]) -> list[bool]:
        with self._writing, self._connection() as connection:
            connection.send_packed_command(itertools.chain(*map(_packed_set, keys, values)))
            return [_was_stored(connection) for _ in keys]

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Any]:
        connection: Any = self._pool.get_connection("")
        connection.deadline = time.monotonic() + self.timeout
        try:
            yield connection
        except BaseException:
            connection.disconnect()  # The connection may still have unread replies.
            raise
        finally:
            connection.deadline = math.inf
            self._pool.release(connection)

    def remove(self, keys: list[str]) -> list[bool]:
        with self._connection() as connection:
            connection.send_command("UNLINK", *keys)
            connection.read_response()
        return [True] * len(keys)

    def close(self) -> None:
        self._pool.disconnect()
