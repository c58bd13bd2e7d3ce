"""What the routes share: the model, the tenants, and the room that each has."""

import asyncio
import contextlib
import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Request

import reasoning_core as rc

from .. import _checks
from .._specs import SCORERS
from . import _bodies
from ._errors import Refusal, invalid
from ._handover import Handover, Prompt
from ._limits import Limits
from ._metrics import Metrics

_T = TypeVar("_T")
_Kind = TypeVar("_Kind", bound=_bodies.Body)
# Threads are made as they are needed, and each that waits for the engine has a place in a queue.
_MOST_THREADS = 4096
_BYTES_PARSED_IN_PLACE = 2**14
_EVENTS_IN_SECOND = 200
_LONGEST_PAUSE = 0.1


def _digest(key: str) -> bytes:
    """Keys are looked up by it, so that timing says nothing about them."""
    return hashlib.sha256(key.encode()).digest()


class Service:
    """Only the event loop's thread changes it."""

    def __init__(
        self,
        gen: rc.Generator,
        model: str,
        api_keys: Mapping[str, str] | None,
        limits: Limits,
        scorers: Mapping[str, rc.search.Scorer],
        defaults: rc.Options,
        handover: Handover | None = None,
    ) -> None:
        self.gen = gen
        self.model = model
        self.limits = limits
        self.scorers = {**SCORERS, **scorers}
        self.defaults = {name: value for name, value in defaults.items() if value is not None}
        self.metrics = Metrics(gen, model)
        self._handover = handover
        self._namespaces = None if api_keys is None else self._by_digest(api_keys)
        self._in_flight: Counter[str] = Counter()
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "reasoning-core-server")

    def _by_digest(self, api_keys: Mapping[str, str]) -> dict[bytes, str]:
        if not isinstance(api_keys, Mapping) or not api_keys:
            raise rc.ArgumentError("api_keys must map at least one key to its namespace")
        for key, namespace in api_keys.items():
            _checks.api_key("an API key", key)
            if not isinstance(namespace, str) or len(namespace.encode()) > 1024:
                raise rc.ArgumentError("a key's namespace must be text of at most 1,024 bytes")
        return {_digest(key): namespace for key, namespace in api_keys.items()}

    @property
    def needs_key(self) -> bool:
        return self._namespaces is not None

    def namespace(self, request: Request) -> str:
        """The caller's. Every route under /v1 starts here."""
        if self._namespaces is None:
            return ""
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        found = self._namespaces.get(_digest(key.strip())) if scheme.lower() == "bearer" else None
        if found is None:
            message = "send a valid API key in the header Authorization: Bearer KEY"
            raise Refusal(401, message, code="invalid_api_key")
        return found

    async def read(self, request: Request, kind: type[_Kind]) -> _Kind:
        data = await _bodies.receive(request, self.limits)
        if len(data) <= _BYTES_PARSED_IN_PLACE:
            return _bodies.parse(data, kind, self.limits)
        return await self.in_thread(lambda: _bodies.parse(data, kind, self.limits))

    def check_model(self, model: str | None) -> None:
        if model not in (None, self.model):
            message = f"this server has only the model {self.model!r}, not {model!r}"
            raise Refusal(404, message, param="model", code="model_not_found")

    @contextlib.contextmanager
    def place_in_queue(self, namespace: str, sequences: int, param: str = "n") -> Iterator[None]:
        most = min(self.limits.n, self.limits.queue)
        if sequences > most:
            raise invalid(
                param, f"a request runs at most {most} sequences at once, not {sequences}"
            )
        if self._in_flight[namespace] + sequences > self.limits.queue:
            message = f"at most {self.limits.queue} sequences can run or wait. Try again shortly."
            raise Refusal(429, message, code="queue_full")
        self._in_flight[namespace] += sequences
        try:
            yield
        finally:
            self._in_flight[namespace] -= sequences

    async def hand_over(self, prompt: Any, options: Mapping[str, Any]) -> None:
        """Has a prefill worker compute these ids or messages, if that is worth it."""
        if self._handover is None or options.get("prompt_logprobs") is not None:
            return
        handover = self._handover

        def prepare() -> Prompt | None:
            self.gen.generate_many([], **options)  # It checks them.
            to_template: Any = {
                name: options.get(name) for name in ("tools", "chat_template_kwargs")
            }
            is_chat = prompt and isinstance(prompt[0], Mapping)
            ids = self.gen.tokenize(prompt, **to_template) if is_chat else prompt
            return handover.prepare(options["namespace"], ids)

        prepared = await self.in_thread(prepare)
        if prepared and (succeeded := await handover.prefill(prepared)) is not None:
            self.metrics.count_handover(succeeded)

    def seconds_to_next_event(self) -> float:
        """An event costs the same for one token as for several, and each waking of this thread
        holds up the model's. So under load, all streams send together, and less often.
        """
        period = min(self._in_flight.total() / _EVENTS_IN_SECOND, _LONGEST_PAUSE)
        return period - time.monotonic() % period

    async def in_thread(
        self,
        work: Callable[[], _T],
        undo: Callable[[_T], Any] | None = None,
        stop: Callable[[], Any] | None = None,
    ) -> _T:
        """If the task is cancelled, it calls `stop`, waits for the work, and calls `undo` on it.

        So work never outlasts its place in the queue.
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
