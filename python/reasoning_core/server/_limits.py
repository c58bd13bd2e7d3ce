"""What one client may ask of the server."""

import dataclasses
import math

from .. import ArgumentError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    body_bytes: int = 4 * 2**20
    """Beyond it, 413."""
    nesting: int = 32
    """Levels of arrays and objects in a body. Beyond it, 400."""
    body_items: int = 300_000
    """Strings, arrays and objects in a body, and half of all its values. Beyond it, 400."""
    n: int = 128
    """Sequences that one request runs at once. Beyond it, 400."""
    queue: int = 1024
    """Sequences of one namespace, running or waiting. Beyond it, 429."""
    searches: int = 128
    """Completions of one namespace that search at once, each on a thread. The others wait."""
    tenant_bytes: int = 512 * 2**20
    """Estimated memory of a namespace's requests and trees, without their KV.

    New work gets 429 from three quarters of it on, and work that is growing gets it at the limit.
    """
    prompt_logprobs: int = 2**22
    """Log-probabilities of prompts' tokens in one reply. Beyond it, 400."""
    trees: int = 64
    """Open trees of one namespace. Beyond it, 429."""
    tree_nodes: int = 10_000
    """Of a tree or a search. Beyond it, 400."""
    tree_tokens: int = 2**22
    """That a tree may generate, and again that it may be given. Beyond it, 429."""
    tree_seconds: float = 600
    """A tree that is not used for so long closes."""
    stall_seconds: float = 30
    """A client that takes nothing, or sends nothing of its body, for so long is dropped."""
    header_bytes: int = 2**15
    """Of a request's line and headers. Beyond it, 431. Only the command keeps it and the next."""
    header_seconds: float = 10
    """A connection that takes longer to send them is dropped."""
    connections: int = 8192
    """Beyond it the command drops an idle one. A namespace gets 429 at a quarter of it."""
    health_seconds: float = 60
    """/health fails once the engine has had work, and made no progress, for so long."""
    prefill_tokens: int = 512
    """A prompt with so many new tokens goes to a prefill worker, if there are any."""
    prefill_seconds: float = 120
    """Beyond it, the prompt is taken back."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            kinds = (int, float) if field.type is float else (int,)
            if type(value) not in kinds or not 0 < value < math.inf:
                kind = "number" if field.type is float else "whole number"
                raise ArgumentError(f"{field.name} must be a {kind} above 0, got {value!r}")
