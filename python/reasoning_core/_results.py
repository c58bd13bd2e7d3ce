"""What comes back from the engine."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, cast, overload

from . import _core

FinishReason = Literal["eos", "stop", "length", "cancelled", "pruned", "capacity"]
ThinkingEnd = Literal["natural", "budget", "loop", "converged", "requested", "load"]
GovernorName = Literal[
    "budget", "loop", "confidence", "answer_probe", "value_head", "quota", "load"
]


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    prompt_tokens: int
    """The tokens on the path that this call did not sample."""
    cached_tokens: int
    """Those of them that it did not have to compute."""
    completion_tokens: int
    reasoning_tokens: int
    """Those of the completion's tokens that are thinking, without its markers."""
    probe_tokens: int
    """Decoded by an AnswerProbe, beside the completion."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """The output of one request."""

    text: str
    """The answer: without thinking, special tokens, or the stop and what follows it."""
    reasoning: str
    """The text between the thinking markers."""
    text_with_reasoning: str = field(repr=False)
    """Both as they came, with the markers."""
    raw_text: str = field(repr=False)
    """Everything, untrimmed."""
    token_ids: list[int] = field(repr=False)
    logprobs: list[float] = field(repr=False)
    """Of each sampled token: the model's own, before penalties, temperature and filters."""
    top_logprobs: list[dict[int, float]] = field(repr=False)
    """For each sampled token, the likeliest ids, best first. Empty unless asked for."""
    prompt_logprobs: list[dict[int, float]] = field(repr=False)
    """If asked for, for each prompt token but the first: the likeliest ids there, and its own."""
    entropies: list[float] = field(repr=False)
    """Of each token's distribution, in nats. Empty without `signals` or a ConfidenceGovernor."""
    confidences: list[float] = field(repr=False)
    """The same, for minus the mean of the 20 largest log-probabilities."""
    forced_indices: list[int] = field(repr=False)
    """Of the tokens that were fed in place of sampling: those of a landing, or a "Wait"."""
    seed: int | None
    finish_reason: FinishReason | None
    """None if no run ended here, as for a snapshot or a prompt."""
    thinking_end: ThinkingEnd | None
    """Set if thinking closed here."""
    governor: GovernorName | None
    """The last that landed, stopped or pruned the run."""
    usage: Usage


@dataclass(frozen=True, slots=True)
class Delta:
    """A piece of a stream. The pieces join to the result's fields of the same names."""

    text: str
    reasoning: str
    token_ids: list[int]
    _: KW_ONLY
    logprobs: list[float] = field(default_factory=list, repr=False, compare=False)
    top_logprobs: list[dict[int, float]] = field(default_factory=list, repr=False, compare=False)
    text_with_reasoning: str = field(default="", repr=False, compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """The cache and the scheduler now, and counts since the Generator was made."""

    pages_live: int
    """Held by a node or a run."""
    pages_cached: int
    """Kept for reuse, and the first to be evicted."""
    pages_free: int
    page_tokens: int
    page_bytes: int
    pages_copied: int
    pages_evicted: int
    tokens_computed: int
    """Rows of the model that wrote KV, without wrong guesses."""
    tokens_recomputed: int
    """Those of them that replaced KV evicted from a live page."""
    tokens_cached: int
    """The sum of every usage's `cached_tokens`."""
    tokens_generated: int
    steps: int
    suspensions: int
    runs_running: int
    runs_waiting: int
    draft_tokens_proposed: int
    """Guesses that the model was asked to verify."""
    draft_tokens_accepted: int
    """Those that were right, each of which saved its run a step."""
    draft_pages_live: int
    """In the draft model's or head's own cache."""
    device_bytes: int
    """This and the like: what the tier holds."""
    device_bytes_live: int
    """This and the like: the part that a node or a run holds."""
    device_hits: int
    """This and the like: pages found in the tier by a run that started or resumed."""
    host_bytes: int
    host_bytes_live: int
    host_hits: int
    disk_bytes: int
    disk_hits: int
    disk_bytes_written: int
    disk_errors: int
    """Pages that were damaged, or could not be read or written."""
    transfers_pending: int
    remote_available: int
    """1 while there is a remote cache that answers and is fast enough to read."""
    remote_hits: int
    remote_bytes_written: int
    remote_errors: int
    """Outages, and pages that were damaged or refused."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Histogram:
    """Durations in seconds."""

    bounds: list[float]
    counts: list[int]
    """Of those up to each bound that exceed the one before it, and last of those beyond all."""
    sum: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Latencies:
    """Of the runs that sample, since the Generator was made."""

    queue: Histogram
    """Until a run first has a place in the batch."""
    prefill: Histogram
    """From then until its first token."""
    decode: Histogram
    """From then until its last, if it was not cancelled or pruned."""
    between_tokens: Histogram
    """From one step that gives a run tokens to the next that does."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Info:
    """What a Generator loaded, and what it runs on."""

    architecture: str
    device: str
    """Either "cpu", or such as "cuda:0"."""
    arithmetic_id: str
    """Generators with equal ids give equal bits for one checkpoint."""
    threads: int
    context_length: int
    vocab_size: int
    """Rows of the output matrix, which may be more than the tokenizer has ids."""
    hidden_size: int
    layers: int
    weight_bytes: int
    kv_cache_bytes: int
    """On the CPU, it includes the host cache."""
    host_cache_bytes: int
    disk_cache_bytes: int


class _LazyRanks(Sequence[dict[int, float]]):
    """It makes a position's dict each time that one is read."""

    def __init__(self, ranks: _core.Ranks) -> None:
        self._ranks = ranks

    def __len__(self) -> int:
        return len(self._ranks)

    @overload
    def __getitem__(self, place: int) -> dict[int, float]: ...
    @overload
    def __getitem__(self, place: slice) -> list[dict[int, float]]: ...
    def __getitem__(self, place: int | slice) -> dict[int, float] | list[dict[int, float]]:
        chosen = range(len(self))[place]
        if isinstance(chosen, int):
            return self._ranks.at(chosen)
        return [self._ranks.at(position) for position in chosen]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self[:] == other[:]


def ranks_from(ranks: _core.Ranks, is_lazy: bool) -> list[dict[int, float]]:
    """With `is_lazy` it can be read like a list, but not changed."""
    lazy = _LazyRanks(ranks)
    return cast(list[dict[int, float]], lazy) if is_lazy else lazy[:]


def completion_from(output: dict[str, Any], is_lazy: bool) -> Completion:
    for name in ("top_logprobs", "prompt_logprobs"):
        output[name] = ranks_from(output[name], is_lazy)
    return Completion(**{**output, "usage": Usage(**output["usage"])})
