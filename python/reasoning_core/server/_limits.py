"""The limits on what one client may ask of the server."""

import dataclasses
import math

from .. import ArgumentError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    body_bytes: int = 4 * 2**20
    """The largest size of a request's body. A larger body gets 413."""
    nesting: int = 32
    """The most levels of arrays and objects in a body. A deeper body gets 400."""
    body_items: int = 300_000
    """The most strings, arrays and objects in a body.

    A body may have twice as many values in all. A body with more gets 400.
    """
    n: int = 128
    """The most sequences that one request may run at once. A request for more gets 400."""
    queue: int = 1024
    """The most sequences that one namespace may have running or waiting. Further ones get 429."""
    searches: int = 128
    """The most completions of one namespace that may search at once.

    Each has a thread, and further ones wait.
    """
    tenant_bytes: int = 512 * 2**20
    """The most memory, by estimate, for a namespace's requests and trees, without their KV.

    New work gets 429 once three quarters of this is in use. Work that has already begun gets 429 at
    the full limit.
    """
    prompt_logprobs: int = 2**22
    """The most log-probabilities of prompt tokens in one reply. A request for more gets 400."""
    trees: int = 64
    """The most trees that one namespace may have open. Opening another gets 429."""
    tree_nodes: int = 10_000
    """The most nodes in a tree or a search. A request for more gets 400."""
    tree_tokens: int = 2**22
    """The most tokens that a tree may generate.

    It may be given as many again. A request for more gets 429.
    """
    tree_seconds: float = 600
    """A tree closes when it has not been used for this long."""
    responses: int = 1024
    """The most responses that one namespace has stored. The one that was used least lately goes."""
    response_bytes: int = 64 * 2**20
    """The most bytes that one namespace's stored responses and their conversations take."""
    response_seconds: float = 3600
    """A stored response is dropped when it has not been used for this long."""
    stall_seconds: float = 30
    """A client is dropped if it reads nothing, or sends nothing of its body, for this long."""
    header_bytes: int = 2**15
    """The largest size of a request's line and headers.

    A larger request gets 431. Only `reasoning-core serve` enforces this limit and `header_seconds`.
    """
    header_seconds: float = 10
    """A connection is dropped if it takes longer than this to send a request's line and headers."""
    connections: int = 8192
    """The most connections.

    Beyond this number, `reasoning-core serve` drops an idle connection. A namespace gets 429 once
    it has a quarter of this number of requests in progress.
    """
    health_seconds: float = 60
    """/health fails once the engine has had work, and made no progress, for this long."""
    prefill_tokens: int = 512
    """A prompt with at least this many new tokens goes to a prefill worker, if there are any."""
    prefill_seconds: float = 120
    """A prompt that a prefill worker has not finished in this time is computed locally."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            kinds = (int, float) if field.type is float else (int,)
            if type(value) not in kinds or not 0 < value < math.inf:
                kind = "number" if field.type is float else "whole number"
                raise ArgumentError(f"{field.name} must be a {kind} above 0, got {value!r}")
