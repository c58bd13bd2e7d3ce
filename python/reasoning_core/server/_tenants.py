"""Tracks and limits what each namespace uses. Only the event loop's thread may use this module."""

import asyncio
import contextlib
import weakref
from collections.abc import Awaitable, Callable, Iterator
from typing import Self, TypeVar

from ._errors import Refusal, invalid
from ._limits import Limits

_T = TypeVar("_T")
# New work may use this share of a tenant's memory. The rest is kept for work that has begun.
_SHARE_FOR_NEW_WORK = 0.75
_SECONDS_BETWEEN_MEASURES = 0.25
_SMALL_JOBS_AT_ONCE = 4
_TREE_CALLS_AT_ONCE = 128


def bytes_of_tokens(tokens: int, top_logprobs: int | None = None) -> int:
    """Estimates the memory of a run's or a node's tokens: ids, text, signals and log-probabilities.

    The likeliest tokens at each position are kept twice, by the engine and by its result.
    """
    return tokens * (96 + (2 * (48 + 8 * top_logprobs) if top_logprobs else 0))


class Tenants:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._busy = weakref.WeakValueDictionary[str, Tenant]()
        self.sequences = 0
        """The number of sequences that all tenants together have running or waiting."""

    def named(self, namespace: str) -> "Tenant":
        if (tenant := self._busy.get(namespace)) is None:
            tenant = self._busy[namespace] = Tenant(namespace, self._limits, self)
        return tenant


class Tenant:
    """One namespace's use of the server. It lives as long as any of its requests or trees does."""

    def __init__(self, namespace: str, limits: Limits, everyone: Tenants) -> None:
        self.namespace = namespace
        self.limits = limits
        self.bytes = 0
        self._entrance = asyncio.Lock()
        # Every busy thread competes with the event loop for the GIL, so a tenant gets only a few.
        self.small_jobs = asyncio.Semaphore(_SMALL_JOBS_AT_ONCE)
        self.large_jobs = asyncio.Semaphore(1)
        # These threads mostly wait for the engine, but they are limited because each has a stack.
        self.searches = asyncio.Semaphore(limits.searches)
        self.tree_calls = asyncio.Semaphore(_TREE_CALLS_AT_ONCE)
        self.reading_beyond_limit = asyncio.Lock()
        self._everyone = everyone
        self._requests = 0
        self._sequences = 0

    async def take_turn(self) -> None:
        """Yields to the event loop, for one of the tenant's requests or uploads at a time.

        The loop serves other tenants in between, however many requests this tenant sends.
        """
        async with self._entrance:
            await asyncio.sleep(0)

    @contextlib.contextmanager
    def place_for_request(self) -> Iterator[None]:
        """Counts a request in progress.

        Each request holds a connection, so one tenant may have only a quarter of the server's
        connections.
        """
        if self._requests >= (most := max(1, self.limits.connections // 4)):
            message = f"at most {most} requests can be under way. Try again shortly."
            raise Refusal(429, message, code="queue_full")
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    @contextlib.contextmanager
    def place_in_queue(self, sequences: int, param: str = "n") -> Iterator[Callable[[], None]]:
        """Holds places in the tenant's queue for `sequences`, or refuses the request.

        It yields a function that frees one place, to be called when a sequence ends early.
        """
        most = min(self.limits.n, self.limits.queue)
        if sequences > most:
            raise invalid(
                param, f"a request runs at most {most} sequences at once, not {sequences}"
            )
        if self._sequences + sequences > self.limits.queue:
            message = f"at most {self.limits.queue} sequences can run or wait. Try again shortly."
            raise Refusal(429, message, code="queue_full")

        def end_one() -> None:
            nonlocal sequences
            sequences -= 1
            self._count(-1)

        self._count(sequences)
        try:
            yield end_one
        finally:
            self._count(-sequences)

    def _count(self, sequences: int) -> None:
        self._sequences += sequences
        self._everyone.sequences += sequences


class Lease:
    """The part of a tenant's memory limit that one request or tree holds until it is closed."""

    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant
        self._is_closed = False
        self.bytes = 0

    def add(self, amount: int) -> None:
        """Charges memory that is already in use, and so cannot be refused."""
        if not self._is_closed:
            self.bytes += amount
            self._tenant.bytes += amount

    def take(self, amount: int, *, is_new_work: bool = True) -> None:
        """Charges memory that is about to be used, or raises a Refusal if there is no room."""
        limit = self._tenant.limits.tenant_bytes
        room = limit * (_SHARE_FOR_NEW_WORK if is_new_work else 1)
        if self._tenant.bytes + amount <= room:
            self.add(amount)
            return
        said = f"a namespace's requests and trees may take {limit / 2**20:.0f} MiB of memory"
        if self.bytes + amount > room:
            raise Refusal(400, f"{said}, and this one needs too much of it", code="memory_limit")
        advice = "Delete a tree, or try again when other requests have finished."
        raise Refusal(429, f"{said}, and too little is left. {advice}", code="memory_limit")

    async def follow(self, work: Awaitable[_T], measure: Callable[[], int]) -> _T:
        """Awaits `work`, and charges its memory as `measure` reports that it grows.

        The work is cancelled if the tenant's memory runs out.
        """
        task = asyncio.ensure_future(work)
        taken = 0
        try:
            while not (await asyncio.wait([task], timeout=_SECONDS_BETWEEN_MEASURES))[0]:
                if (growth := measure() - taken) > 0:
                    self.take(growth, is_new_work=False)
                else:
                    self.add(growth)
                taken += growth
            return task.result()
        finally:
            if task.cancel():
                await asyncio.gather(task, return_exceptions=True)

    def close(self) -> None:
        self.add(-self.bytes)
        self._is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
