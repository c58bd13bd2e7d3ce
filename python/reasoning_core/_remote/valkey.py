"""Valkey and Redis, through valkey-py."""

import ctypes
import os
from typing import Any

import valkey

from .._errors import ArgumentError
from .address import Address
from .store import Memory, Store, Value

_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
# Each read of the socket lets go of the GIL, and may have to wait to get it back.
READ_BYTES = 2**20


def _view(memory: Memory) -> memoryview:
    address, size = memory
    return memoryview((ctypes.c_char * size).from_address(address))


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
            socket_read_size=READ_BYTES,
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
        done = []
        for data, (body, trailer) in zip(self._client.mget(keys), values, strict=True):
            done.append(isinstance(data, bytes) and len(data) == body[1] + trailer[1])
            if done[-1]:
                ctypes.memmove(body[0], data, body[1])
                ctypes.memmove(trailer[0], data[body[1] :], trailer[1])
        return done

    def put(self, keys: list[str], values: list[Value]) -> list[bool]:
        pipeline = self._client.pipeline(transaction=False)
        for key, value in zip(keys, values, strict=True):
            pipeline.set(key, b"".join(map(_view, value)))
        replies = pipeline.execute(raise_on_error=False)
        for reply in replies:
            if isinstance(reply, Exception) and not isinstance(reply, valkey.OutOfMemoryError):
                raise reply
        return [reply is True for reply in replies]

    def remove(self, keys: list[str]) -> list[bool]:
        self._client.unlink(*keys)
        return [True] * len(keys)

    def close(self) -> None:
        self._pool.disconnect()
