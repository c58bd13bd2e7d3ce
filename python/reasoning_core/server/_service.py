"""The state that all routes share (Service), and one request's access to it (Caller)."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

import reasoning_core as rc

from .. import _checks, _grammar
from .._specs import SCORERS
from . import _receiving
from ._access_log import record_of
from ._efforts import Efforts
from ._errors import Refusal
from ._fields import FieldRule
from ._handover import Handover, Prompt
from ._limits import Limits
from ._metrics import Metrics
from ._receiving import Kind
from ._tenants import Lease, Tenants

_T = TypeVar("_T")
# Threads are made as they are needed. The limits on each tenant bound their number, so this limit
# is never meant to be reached.
_MOST_THREADS = 2**20
_LARGE_BODY_BYTES = 2**18
_BYTES_FOR_REQUEST = 2**16  # This estimates the memory of a request's buffers and tasks.
_EVENTS_IN_SECOND = 160
_LONGEST_PAUSE = 0.1
# The trainer has a namespace of its own, so that no tenant can fill its queue.
_ADMIN_NAMESPACE = "(admin)"


def _digest(key: str) -> bytes:
    """Hashes a key. Keys are looked up by their hash, so that timing reveals nothing about them."""
    return hashlib.sha256(key.encode()).digest()


def _digests_in(request: Request) -> list[bytes]:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    keys = [key if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    return [_digest(one.strip()) for one in keys]


def _unauthorised(wanted: str) -> Refusal:
    message = f"send {wanted} in the header Authorization: Bearer KEY, or x-api-key"
    return Refusal(401, message, code="invalid_api_key")


class Service:
    """The engine, keys, limits and threads of one app. Only the event loop's thread changes it."""

    def __init__(
        self,
        gen: rc.Generator,
        model: str,
        api_keys: Mapping[str, str] | None,
        limits: Limits,
        scorers: Mapping[str, rc.search.Scorer],
        defaults: rc.Options,
        handover: Handover | None = None,
        admin_key: str | None = None,
    ) -> None:
        self.gen = gen
        self.model = model
        self.limits = limits
        self.context_length = gen.info().context_length
        self.scorers = {**SCORERS, **scorers}
        self.defaults: dict[str, Any] = {
            name: value for name, value in defaults.items() if value is not None
        }
        # The schema is stored as a grammar, so that a request's own grammar replaces it.
        if "json_schema" in self.defaults:
            self.defaults["grammar"] = _grammar.from_schema(self.defaults.pop("json_schema"))
        self.metrics = Metrics(gen, model)
        self.tenants = Tenants(limits)
        self.field_rule = FieldRule()
        self.efforts = Efforts(gen)
        self.handover = handover
        self._namespaces = None if api_keys is None else self._by_digest(api_keys)
        self._admin = (
            None if admin_key is None else _digest(_checks.api_key("admin_key", admin_key))
        )
        if self._admin in (self._namespaces or ()):
            raise rc.ArgumentError("the admin key must differ from every API key")
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "reasoning-core-server")

    def _by_digest(self, api_keys: Mapping[str, str]) -> dict[bytes, str]:
        if not isinstance(api_keys, Mapping) or not api_keys:
            raise rc.ArgumentError("api_keys must map at least one key to its namespace")
        for key, namespace in api_keys.items():
            _checks.api_key("an API key", key)
            if (
                not isinstance(namespace, str)
                or len(namespace.encode()) > 1024
                or "\0" in namespace
            ):
                raise rc.ArgumentError("a key's namespace must be text of at most 1,024 bytes")
        return {_digest(key): namespace for key, namespace in api_keys.items()}

    @property
    def needs_key(self) -> bool:
        return self._namespaces is not None

    @property
    def has_admin(self) -> bool:
        return self._admin is not None

    def caller(self, request: Request) -> "Caller":
        """Authenticates a request. Every route that needs a key starts with this or `admin`."""
        if self._admin in _digests_in(request):
            return Caller(self, request, _ADMIN_NAMESPACE)
        if self._namespaces is None:
            return Caller(self, request, "")
        known = map(self._namespaces.get, _digests_in(request))
        if (found := next((one for one in known if one is not None), None)) is None:
            raise _unauthorised("a valid API key")
        return Caller(self, request, found)

    def admin(self, request: Request) -> "Caller":
        if self._admin not in _digests_in(request):
            raise _unauthorised("the admin key")
        return Caller(self, request, _ADMIN_NAMESPACE)

    def check_model(self, model: str | None) -> None:
        if model not in (None, self.model):
            message = f"this server has only the model {self.model!r}, not {str(model)[:200]!r}"
            raise Refusal(404, message, param="model", code="model_not_found")

    def seconds_to_next_event(self) -> float:
        """Returns how long a stream should wait before it sends its next event.

        An event costs the same for one token as for several, and each time the event loop's thread
        wakes, it delays the model's threads. So under load, all streams send at the same moments,
        and less often.
        """
        period = min(max(self.tenants.sequences, 1) / _EVENTS_IN_SECOND, _LONGEST_PAUSE)
        return period - time.monotonic() % period

    async def in_thread(
        self,
        work: Callable[[], _T],
        undo: Callable[[_T], Any] | None = None,
        stop: Callable[[], Any] | None = None,
    ) -> _T:
        """Runs work on a thread.

        The work should mostly wait for the engine, and the caller should hold a place in its
        tenant's queue.

        If the task is cancelled, this calls `stop`, waits for the work, and calls `undo` on its
        result. So the work never outlasts its place in the queue.
        """
        future = asyncio.get_running_loop().run_in_executor(self._threads, work)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            if stop:
                stop()
            with contextlib.suppress(Exception):
                result = await future
                if undo:
                    undo(result)
            raise


class Caller:
    """One request from an authenticated tenant. Its lease ends when its reply has been sent."""

    def __init__(self, service: Service, request: Request, namespace: str) -> None:
        self.service = service
        self.tenant = service.tenants.named(namespace)
        self.record = record_of(request.scope)
        self.record.namespace = namespace
        self.lease = self.record.cleanup.enter_context(Lease(self.tenant))
        self.record.cleanup.enter_context(self.tenant.place_for_request())
        self.lease.add(_BYTES_FOR_REQUEST)
        self.has_large_body = False
        self._request = request

    async def read(self, kind: type[Kind]) -> Kind:
        limits, rule = self.service.limits, self.service.field_rule
        try:
            data = await _receiving.receive(self._request, self.tenant, self.lease)
        except ClientDisconnect:
            self.record.abort = "disconnected"
            raise Refusal(400, "the body stopped before its end") from None
        await self.tenant.take_turn()
        self.count_as_body(len(data))
        if len(data) <= _receiving.SMALL_BYTES:
            fields, _ = _receiving.parse(data, limits)
            if not rule.unknown(fields, kind):
                return _receiving.validate(fields, kind, rule)
            return await self.compute(lambda: _receiving.validate(fields, kind, rule))

        def parse() -> tuple[Kind, int]:
            fields, size = _receiving.parse(data, limits)
            return _receiving.validate(fields, kind, rule), size

        body, size = await self.prepare(parse)
        self.lease.take(size)
        return body

    def count_as_body(self, size: int) -> None:
        """Notes the size of what the request brings, in its body or from an earlier request."""
        self.has_large_body = self.has_large_body or size > _LARGE_BODY_BYTES

    async def make_room_to_read(self, size: int) -> None:
        """Reserves memory for reading a tree, and never refuses.

        A tenant can always read what it has made. If its memory is full, its readers take turns.
        """
        try:
            self.lease.take(size, is_new_work=False)
        except Refusal:
            await self.tenant.reading_beyond_limit.acquire()
            self.record.cleanup.callback(self.tenant.reading_beyond_limit.release)

    async def prepare(self, work: Callable[[], _T], undo: Callable[[_T], Any] | None = None) -> _T:
        """Runs work that grows with the body on a thread.

        A tenant's large bodies are processed one at a time, and small ones do not wait for them.
        """
        if not self.has_large_body:
            return await self.compute(work, undo)
        async with self.tenant.large_jobs:
            return await self.service.in_thread(work, undo)

    async def compute(self, work: Callable[[], _T], undo: Callable[[_T], Any] | None = None) -> _T:
        """Runs CPU-bound work, such as encoding a reply, on one of the tenant's few threads."""
        async with self.tenant.small_jobs:
            return await self.service.in_thread(work, undo)

    async def hand_over(self, ids: list[int], options: Mapping[str, Any]) -> None:
        """Has a prefill worker compute these ids, if that is worth it."""
        service = self.service
        if (handover := service.handover) is None:
            return

        def check() -> Prompt | None:
            service.gen.generate_many([], **options)  # This call checks the options.
            return handover.prepare(options["namespace"], options.get("cache_salt"), ids)

        prompt = await self.prepare(check)
        if prompt and (succeeded := await handover.prefill(prompt)) is not None:
            service.metrics.count_handover(succeeded)
