"""A store on Mooncake, whose client reads and writes the engine's pages in place."""

import contextlib
import ctypes
import functools
import importlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

from .. import _checks
from .._errors import ArgumentError, MissingExtraError, StateError
from .address import Address
from .store import Store, Value

_USUAL_PORT = 50051
# This buffer can be small, since only calls that copy data would use it.
_LOCAL_BUFFER_BYTES = 2**20
_FULL = -200
_TRANSFER_FAILED = -800
_OUTAGES = {
    _TRANSFER_FAILED: "a holder of pages does not answer",
    -900: "the master does not answer",
    -901: "the master does not answer",
}
# After 60 s, Mooncake returns from a call without stopping its transfers, which may then write at
# any time. A call that took longer than this limit is assumed to have done so.
_GIVES_UP_SECONDS = 55
_LONGEST_TIMEOUT = 10
_GLOG_LEAST_LEVEL = "_ZN3fLI17FLAGS_minloglevelE"
_GLOG_FATAL = 3


def _silence(library: Any) -> None:
    """Turns Mooncake's log off through glog's own variable, since no setting does that.

    Mooncake would log every failed key, whereas the engine warns once.
    """
    with contextlib.suppress(OSError, ValueError):
        level = ctypes.c_int32.in_dll(ctypes.CDLL(library.__file__), _GLOG_LEAST_LEVEL)
        level.value = _GLOG_FATAL


@functools.cache
def _first_process() -> int:
    return os.getpid()


def _import_client(timeout: float) -> Any:
    """Imports Mooncake, after setting the environment variables that it reads only once.

    A variable that the user has already set is left alone.
    """
    if _first_process() != os.getpid():
        raise StateError('Mooncake does not work after a fork. Start workers with "spawn".')
    timeout = min(timeout, _LONGEST_TIMEOUT)
    milliseconds, seconds = str(round(1000 * timeout)), str(max(1, round(timeout)))
    usual = {
        "MC_RPC_TIMEOUT_MS": milliseconds,
        "MC_RPC_CONNECT_TIMEOUT_MS": milliseconds,
        "MC_HANDSHAKE_CONNECT_TIMEOUT": seconds,
        "MC_TCP_STATUS_TIMEOUT_SEC": seconds,
        "MC_TCP_PROGRESS_TIMEOUT_SEC": seconds,
        # Queued transfers to a frozen peer time out one after another, and those that await
        # admission time out together. So the queue is kept short.
        "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "4",
        "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "16384",
        "MC_TCP_ADMISSION_TIMEOUT_MS": milliseconds,
        "MC_STORE_CLIENT_SETUP_RETRIES": "1",
        "MC_STORE_CLIENT_METRIC": "0",
    }
    is_quiet = "MC_LOG_LEVEL" not in os.environ
    if is_quiet:
        usual |= {"MC_YLT_LOG_LEVEL": "critical"}
    for name, value in usual.items():
        os.environ.setdefault(name, value)
    try:
        library = importlib.import_module("mooncake.store")
    except ModuleNotFoundError:
        raise
    except ImportError as error:
        raise MissingExtraError(
            f"Mooncake cannot be loaded: {error}. On Debian it needs libibverbs1."
        ) from None
    if is_quiet:
        _silence(library)
    return library


def _parts(values: list[Value], field: int) -> list[list[int]]:
    return [[memory[field] for memory in value] for value in values]


def _checked(statuses: list[int]) -> list[int]:
    if outages := _OUTAGES.keys() & statuses:
        raise ConnectionError(_OUTAGES[min(outages)])
    return statuses


def _without_wrong_sizes(
    client: Any, keys: list[str], sizes: list[list[int]], read: list[int]
) -> list[int]:
    """Returns the statuses of a read, with a miss in place of each value of the wrong size.

    Mooncake reports the same failure for a value that is too short as for a peer that has died.
    """
    return [
        0 if got == _TRANSFER_FAILED and _checked([client.get_size(key)]) != [sum(size)] else got
        for key, size, got in zip(keys, sizes, read, strict=True)
    ]


class MooncakeStore(Store):
    def __init__(self, address: Address) -> None:
        super().__init__(address, _USUAL_PORT)
        address.check_options(("protocol", "devices", "segment", "local_host"))
        if address.user or address.password or address.path:
            raise ArgumentError("a mooncake:// URL has no user, password or path")
        options = address.options
        self._address = address
        self._protocol = _checks.choice("protocol", options.get("protocol", "tcp"), "tcp", "rdma")
        self._segment_bytes = _checks.size("segment", options.get("segment", "1GiB"))
        self._library = _import_client(address.timeout)
        self._changed = threading.Condition()
        self._calls = 0
        self._closing = 0
        self._connected: Any = None

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        """Yields the client, and connects first if need be.

        A client that has connected once finds a restarted master by itself.
        """
        with self._changed:
            self._changed.wait_for(lambda: not self._closing)
            self._connected = client = self._connected or self._connect()
            self._calls += 1
        start = time.monotonic()
        try:
            yield client
        finally:
            with self._changed:
                self._calls -= 1
                self._changed.notify_all()
            if time.monotonic() - start > _GIVES_UP_SECONDS:
                # Only closing ends the call's transfers, which must end before their memory is
                # reused.
                self.close()

    def _connect(self) -> Any:
        master = self._address.host, self._address.port or _USUAL_PORT
        with socket.create_connection(master, self.timeout) as probe:
            own_address = probe.getsockname()[0]
        client = self._library.MooncakeDistributedStore()
        options = self._address.options
        status = client.setup(
            options.get("local_host", own_address),
            "P2PHANDSHAKE",
            self._segment_bytes,
            _LOCAL_BUFFER_BYTES,
            self._protocol,
            options.get("devices", ""),
            self.endpoint,
        )
        for memory in self._registered:
            status = status or client.register_buffer(*memory)
        if status != 0:
            client.close()
            raise ConnectionError(f"Mooncake's {self._protocol} set-up failed with error {status}")
        return client

    def exists(self, keys: list[str]) -> list[bool]:
        with self._client() as client:
            return [status == 1 for status in _checked(client.batch_is_exist(keys))]

    def get(self, keys: list[str], values: list[Value]) -> list[bool]:
        sizes = _parts(values, 1)
        read: list[int] = []
        with self._reading:
            try:
                with self._client() as client:
                    read = client.batch_get_into_multi_buffers(keys, _parts(values, 0), sizes)
                    statuses = _without_wrong_sizes(client, keys, sizes, read)
            finally:
                # Over RDMA, a read whose submission failed half way returns while the rest of it is
                # still being written. Only closing the client ends those writes, and it must happen
                # before this call gives the slots back. Over TCP, a failure is reported only once
                # its socket is closed.
                if self._protocol == "rdma" and _TRANSFER_FAILED in read:
                    self.close()
        return [got == sum(size) for got, size in zip(_checked(statuses), sizes, strict=True)]

    def put(self, keys: list[str], values: list[Value]) -> list[bool]:
        with self._writing, self._client() as client:
            put = client.batch_put_from_multi_buffers
            statuses = _checked(put(keys, _parts(values, 0), _parts(values, 1)))
        if failed := set(statuses) - {0, _FULL}:
            raise ConnectionError(f"Mooncake could not store a page: error {min(failed)}")
        return [status == 0 for status in statuses]

    def remove(self, keys: list[str]) -> list[bool]:
        with self._client() as client:
            return [status == 0 for status in _checked(client.batch_remove(keys, True))]

    def close(self) -> None:
        """Waits for the calls in progress, and closes the client. A later call connects again."""
        with self._changed:
            self._closing += 1
            self._changed.wait_for(lambda: self._calls == 0)
            client, self._connected = self._connected, None
            self._closing -= 1
            self._changed.notify_all()
            if client:
                client.close()
