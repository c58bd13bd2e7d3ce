"""Valkey and Redis, through valkey-py."""

import contextlib
import ctypes
import itertools
import os
from collections.abc import Iterator
from typing import Any

import valkey

from .._errors import ArgumentError
from .address import Address
from .store import Memory, Store, Value

_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
# Each read of the socket lets go of the GIL, and may have to wait to get it back.
_READ_BYTES = 2**20


def _view(memory: Memory) -> memoryview:
    address, size = memory
    return memoryview((ctypes.c_char * size).from_address(address))


def _packed_set(key: str, value: Value) -> list[bytes | memoryview]:
    """The client's own packing would need the value in one piece, and so a copy of each page."""
    body, trailer = map(_view, value)
    head = f"*3\r\n$3\r\nSET\r\n${len(key)}\r\n{key}\r\n${len(body) + len(trailer)}\r\n"
    return [head.encode(), body, bytes(trailer) + b"\r\n"]


def _was_stored(connection: Any) -> bool:
    try:
        connection.read_response()
    except valkey.OutOfMemoryError:
        return False
    return True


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
        tls = {"connection_class": valkey.SSLConnection, "ssl_check_hostname": True}
        settings: dict[str, Any] = {**tls, **address.options} if uses_tls else {}
        self._pool = valkey.ConnectionPool(
            host=address.host,
            port=address.port or 6379,
            db=int(address.path or 0),
            username=address.user or None,
            password=address.password or None,
            socket_timeout=address.timeout,
            socket_read_size=_READ_BYTES,
            **settings,
        )
        self._client: Any = valkey.Valkey(connection_pool=self._pool)

    def exists(self, keys: list[str]) -> list[bool]:
        """TOUCH also counts as a use, so a prefix that is in demand is the last to be evicted."""
        pipeline = self._client.pipeline(transaction=False)
        for key in keys:
            pipeline.touch(key)
        return [count == 1 for count in pipeline.execute()]

    def get(self, keys: list[str], values: list[Value]) -> list[bool]:
        """Each reply is let go before the next is read, so its memory is used again."""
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
        connection = self._pool.get_connection("")
        try:
            yield connection
        except BaseException:
            connection.disconnect()  # It may have replies that were not read.
            raise
        finally:
            self._pool.release(connection)

    def remove(self, keys: list[str]) -> list[bool]:
        self._client.unlink(*keys)
        return [True] * len(keys)

    def close(self) -> None:
        self._pool.disconnect()
