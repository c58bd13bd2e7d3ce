"""Keeps each tenant's recent responses. Only the event loop's thread may use this module."""

import asyncio
import collections
from typing import NamedTuple

from .._errors import Refusal
from .._limits import Limits


class Stored(NamedTuple):
    """A response, and the whole chat up to its end, both as JSON.

    Each response has its own copy of the chat, so it outlives the responses before it.
    """

    response: bytes
    messages: bytes

    @property
    def size(self) -> int:
        return len(self.response) + len(self.messages)


class ResponseStore:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        # Each tenant's responses are in the order of their last use.
        self._kept = collections.defaultdict[str, dict[str, tuple[Stored, asyncio.TimerHandle]]](
            dict
        )
        self._bytes = collections.Counter[str]()

    def put(self, namespace: str, response_id: str, stored: Stored) -> bool:
        """Keeps a response in place of the tenant's oldest. Returns False if it is too large."""
        limits, kept = self._limits, self._kept[namespace]
        if stored.size > limits.response_bytes:
            return False
        while (
            len(kept) >= limits.responses
            or self._bytes[namespace] + stored.size > limits.response_bytes
        ):
            self.delete(namespace, next(iter(kept)))
        loop = asyncio.get_running_loop()
        expiry = loop.call_later(limits.response_seconds, self.delete, namespace, response_id)
        kept[response_id] = stored, expiry
        self._bytes[namespace] += stored.size
        return True

    def get(self, namespace: str, response_id: str, param: str | None = None) -> Stored:
        """Returns a response, and starts its time anew. Another tenant's is simply not found."""
        if response_id not in self._kept[namespace]:
            raise Refusal(
                404,
                f"there is no response {response_id[:100]!r}. It was not stored, or has expired or "
                "made room for newer ones. Send the whole conversation as the input.",
                param=param,
                code="previous_response_not_found" if param == "previous_response_id" else None,
            )
        stored = self.delete(namespace, response_id)
        self.put(namespace, response_id, stored)
        return stored

    def delete(self, namespace: str, response_id: str) -> Stored:
        stored, expiry = self._kept[namespace].pop(response_id)
        expiry.cancel()
        self._bytes[namespace] -= stored.size
        return stored
