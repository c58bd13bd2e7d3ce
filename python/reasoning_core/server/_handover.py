"""The decode worker's side of disaggregated prefill.

In a handover, the decode worker asks a prefill worker to compute a long prompt and to publish its
pages in the remote cache.
"""

import array
import asyncio
import dataclasses
import hashlib
import logging
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import httpx2

import reasoning_core as rc

from .. import _checks
from ._limits import Limits

HEARTBEAT_SECONDS = 0.5  # A prefill worker sends a keep-alive at this interval.
_SILENT_SECONDS = 3
_BACK_OFF_SECONDS = 5
_MOST_UNREAD = 3
_BLOCK_TOKENS = 128
_MOST_BLOCKS = 2**16


class _Declined(Exception):
    pass


@dataclasses.dataclass
class _Worker:
    url: httpx2.URL
    prompts: int = 0
    retry_at: float = 0
    is_failing: bool = False


@dataclasses.dataclass(frozen=True)
class Prompt:
    """A prompt that may be handed over.

    `prefixes` has a hash for each whole block of its tokens.
    """

    namespace: str
    salt: str | None
    ids: Sequence[int]
    prefixes: list[bytes]


def _url_of(given: str) -> httpx2.URL:
    try:
        url = httpx2.URL(given)
    except (httpx2.InvalidURL, TypeError):
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query:
        raise rc.ArgumentError("a prefill worker's address must be such as http://HOST:8000")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/v1") + "/v1/prefill")


def _prefixes(cache: object, ids: Sequence[int]) -> Iterator[bytes]:
    digest = hashlib.sha256(ascii(cache).encode())
    for end in range(_BLOCK_TOKENS, len(ids) + 1, _BLOCK_TOKENS):
        digest.update(array.array("i", ids[end - _BLOCK_TOKENS : end]))
        yield digest.digest()


class Handover:
    """Hands prompts over to prefill workers.

    A request continues whether or not its handover succeeds, and computes any pages that it lacks.
    """

    def __init__(
        self, gen: rc.Generator, urls: Sequence[str], key: str | None, limits: Limits
    ) -> None:
        if isinstance(urls, str):
            raise rc.ArgumentError("prefill_workers must be a list of URLs")
        _checks.optional(_checks.api_key, "the prefill key", key)
        self._gen = gen
        self._workers = [_Worker(_url_of(url)) for url in urls]
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._limits = limits
        # All requests share one TLS context, since making one takes milliseconds.
        self._tls = httpx2.create_ssl_context()
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        self._hits = 0
        # These are the end times of the handovers since a page was last read from the remote cache.
        self._unread: list[float] = []

    def prepare(self, namespace: str, salt: str | None, ids: Sequence[int]) -> Prompt | None:
        """Hashes a prompt's prefixes, or returns None if the engine will refuse the ids.

        This reads every token, so it runs off the event loop. Any thread may call it.
        """
        info = self._gen.info()
        fits = len(ids) <= info.context_length and all(0 <= i < info.vocab_size for i in ids)
        return (
            Prompt(namespace, salt, ids, list(_prefixes([namespace, salt], ids))) if fits else None
        )

    async def prefill(self, prompt: Prompt) -> bool | None:
        """Returns whether a prefill worker computed the prompt, or None if no worker was asked."""
        if self._new_tokens(prompt) < self._limits.prefill_tokens:
            return None
        available = [worker for worker in self._workers if worker.retry_at <= time.monotonic()]
        if not available or not self._gen.stats().remote_available:
            return None
        worker = min(available, key=lambda worker: worker.prompts)
        own_id = self._gen.info().arithmetic_id
        body = {
            "prompt": prompt.ids,
            "namespace": prompt.namespace,
            "cache_salt": prompt.salt,
            "arithmetic_id": own_id,
        }
        worker.prompts += 1
        try:
            async with asyncio.timeout(self._limits.prefill_seconds):
                await self._ask(worker.url, body)
            self._check_that_pages_arrive()
            worker.is_failing = False
            return True
        except (httpx2.HTTPError, TimeoutError, _Declined) as error:
            self._back_off(worker, str(error) or "it took too long")
            return False
        finally:
            worker.prompts -= 1

    def _check_that_pages_arrive(self) -> None:
        """Raises if several handovers in a row have led to no read from the remote cache.

        That happens when the prefill worker has other weights, or publishes to another store.
        """
        hits, now = self._gen.stats().remote_hits, time.monotonic()
        if hits != self._hits:
            self._hits, self._unread = hits, []
        self._unread = [*self._unread[:_MOST_UNREAD], now]
        if len(self._unread) > _MOST_UNREAD and now - self._unread[0] > _SILENT_SECONDS:
            raise _Declined("its pages do not arrive here. Has it the same model and store?")

    def _new_tokens(self, prompt: Prompt) -> int:
        """Estimates how many of the prompt's tokens are not cached, and remembers the prompt.

        The estimate is the tokens after the longest prefix that this worker has recently seen.
        """
        new = len(prompt.ids)
        for prefix in prompt.prefixes:
            new -= _BLOCK_TOKENS if prefix in self._seen else 0
            self._seen[prefix] = None
            self._seen.move_to_end(prefix)
        while len(self._seen) > _MOST_BLOCKS:
            self._seen.popitem(last=False)
        return new

    async def _ask(self, url: httpx2.URL, body: object) -> None:
        async with httpx2.AsyncClient(
            timeout=_SILENT_SECONDS, verify=self._tls, trust_env=False
        ) as client:
            reply = await client.post(url, json=body, headers=self._headers)
        if reply.status_code != 200 or '"published_tokens"' not in reply.text:
            raise _Declined(f"it answered {reply.status_code}, {reply.text.strip()[-300:]!r}")

    def _back_off(self, worker: _Worker, cause: str) -> None:
        """Leaves a failing worker unused for a few seconds, and warns at its first failure."""
        worker.retry_at = time.monotonic() + _BACK_OFF_SECONDS
        if not worker.is_failing:
            logging.getLogger(__package__).warning(
                "the prefill worker %s cannot be used: %s. Prompts are computed here meanwhile.",
                worker.url.netloc.decode(),
                cause,
            )
        worker.is_failing = True
