"""The results and statistics that the engine returns."""

import json
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, cast, overload

from . import _core

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

FinishReason = Literal["eos", "stop", "length", "cancelled", "pruned", "capacity"]
ThinkingEnd = Literal["natural", "budget", "loop", "converged", "requested", "load"]
GovernorName = Literal[
    "budget", "loop", "confidence", "answer_probe", "value_head", "quota", "load"
]


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """The token counts of one request or node."""

    prompt_tokens: int
    """The number of tokens on the path that this call did not sample."""
    cached_tokens: int
    """The number of prompt tokens that were found in the cache, and so were not computed."""
    completion_tokens: int
    reasoning_tokens: int
    """The number of completion tokens that are thinking, not counting the thinking markers."""
    probe_tokens: int
    """The number of tokens that an AnswerProbe decoded, in addition to the completion."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the model made of one of the `tools`."""

    id: str
    name: str
    arguments: dict[str, Any]

    def result(self, content: object) -> dict[str, Any]:
        """Returns the message that answers this call. Anything but text is written as JSON."""
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        return {"role": "tool", "tool_call_id": self.id, "content": text}


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A piece of a call in a stream. Only a call's first piece has its id and its name.

    The `arguments` of the pieces with one index join to a JSON object. If the model breaks the call
    off, they lack the closing brace, and the result leaves the call out.
    """

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """The output of one request."""

    text: str
    """The answer, without thinking, tool calls, special tokens, the stop or anything after it."""
    reasoning: str
    """The text between the thinking markers."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The complete calls of the request's `tools`, in order."""
    text_with_reasoning: str = field(repr=False)
    """The reasoning and the answer in the order that the model wrote them, with the markers."""
    raw_text: str = field(repr=False)
    """The text of every token, with nothing trimmed."""
    token_ids: list[int] = field(repr=False)
    logprobs: list[float] = field(repr=False)
    """The log-probability of each sampled token.

    It is the model's own, before penalties, temperature and filters. With
    `logprobs_mode="processed"`, it is that of the distribution that the token was drawn from.
    """
    weight_versions: list[int] = field(default_factory=list, repr=False, compare=False)
    """The version of the weights that drew each token; see `Generator.update_weights`."""
    routed_experts: "NDArray[numpy.int16] | None" = field(default=None, repr=False, compare=False)
    """With the option `routed_experts`, the experts that each token chose, or else None.

    The shape is [position, layer, choice], and a layer without experts has -1. The positions are
    the prompt's and the output's, apart from the last, which never went through the model.
    """
    top_logprobs: list[dict[int, float]] = field(repr=False)
    """The likeliest ids at each sampled token, best first. The list is empty unless requested."""
    prompt_logprobs: list[dict[int, float]] = field(repr=False)
    """The likeliest ids and the actual id at each prompt token but the first, if requested."""
    entropies: list[float] = field(repr=False)
    """The entropy of each token's distribution, in nats.

    The list is empty without `signals` or a ConfidenceGovernor.
    """
    confidences: list[float] = field(repr=False)
    """Minus the mean of the 20 largest log-probabilities, at each token.

    The list is empty without `signals` or a ConfidenceGovernor.
    """
    forced_indices: list[int] = field(repr=False)
    """The indices of the tokens that were fed and not sampled, as in a landing or a "Wait"."""
    seed: int | None
    finish_reason: FinishReason | None
    """Why the run ended. It is None if no run ended here, as for a snapshot or a prompt."""
    thinking_end: ThinkingEnd | None
    """Why the thought ended. It is None unless the thought closed within this output."""
    governor: GovernorName | None
    """The last governor that landed, stopped or pruned the run."""
    usage: Usage

    @property
    def loss_mask(self) -> list[int]:
        """A 1 for each token that the model chose, and a 0 for each that was forced."""
        return loss_mask(len(self.token_ids), self.forced_indices)

    @property
    def message(self) -> dict[str, Any]:
        """This reply as an assistant's message, to add to the chat for the next request."""
        calls = list(map(as_field, self.tool_calls))
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        given = {key: value for key, value in optional.items() if value}
        return {"role": "assistant", "content": self.text, **given}


@dataclass(frozen=True, slots=True, kw_only=True)
class Trajectory:
    """A path as a trainer needs it. The lists after `prompt_ids` have an entry for each token."""

    prompt_ids: list[int]
    token_ids: list[int]
    """All the tokens after the prompt, whether they were sampled, forced or appended."""
    logprobs: list[float]
    """An appended token has 0.0."""
    loss_mask: list[int]
    """This is 1 for a token that the model chose, and 0 for one that was appended or forced."""
    weight_versions: list[int]
    """An appended token has -1."""
    routed_experts: "NDArray[numpy.int16] | None" = field(default=None, repr=False, compare=False)
    """If they were asked for, these are as in a Completion."""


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
    tool_calls: list[ToolCallDelta] = field(default_factory=list, repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """The current state of the cache and the scheduler, and counts since the Generator was made."""

    pages_live: int
    """The number of pages that a node or a run holds, with running runs' states and windows."""
    pages_cached: int
    """The number of pages that are only kept for reuse. They are the first to be evicted."""
    pages_free: int
    page_tokens: int
    page_bytes: int
    pages_copied: int
    pages_evicted: int
    tokens_computed: int
    """The number of rows of the model that wrote KV, not counting rejected draft tokens."""
    tokens_recomputed: int
    """The number of computed tokens that replaced KV which was evicted from a live page."""
    tokens_replayed: int
    """The number of tokens that had their KV, but were computed again for a window or a state."""
    tokens_cached: int
    """The sum of every usage's `cached_tokens`."""
    tokens_generated: int
    steps: int
    suspensions: int
    runs_running: int
    runs_waiting: int
    draft_tokens_proposed: int
    """The number of draft tokens that the model was asked to verify."""
    draft_tokens_accepted: int
    """The number of draft tokens that the model accepted. Each saved its run a step."""
    draft_pages_live: int
    """The number of live pages in the draft model's or the head's own cache."""
    device_bytes: int
    """The bytes of KV on the device. `host_bytes` and `disk_bytes` count the other tiers."""
    device_bytes_live: int
    """The part of `device_bytes` that a node or a run holds. `host_bytes_live` is the host's."""
    device_hits: int
    """The number of pages that runs found on the device when they started or resumed.

    The other fields that end in `_hits` count the same for their tiers.
    """
    host_bytes: int
    host_bytes_live: int
    host_hits: int
    disk_bytes: int
    disk_hits: int
    disk_bytes_written: int
    disk_errors: int
    """The number of pages that were damaged, or could not be read or written."""
    transfers_pending: int
    remote_available: int
    """This is 1 while there is a remote cache that answers and is fast enough to read, or else 0.
    """
    remote_hits: int
    remote_bytes_written: int
    remote_errors: int
    """The number of outages, plus the number of pages that were damaged or refused."""
    weight_version: int
    """This is 0 for the weights that were loaded, and is then set by each update."""
    paused: int
    """This is 1 between `pause()` and `resume()`, and `asleep` between `sleep()` and `wake()`."""
    asleep: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Histogram:
    """A histogram of durations, in seconds."""

    bounds: list[float]
    counts: list[int]
    """The number of durations in each bucket.

    Bucket i has those above bound i - 1 and up to bound i. One more bucket at the end has those
    above all bounds.
    """
    sum: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Latencies:
    """The latencies of the runs that sample tokens, since the Generator was made."""

    queue: Histogram
    """The time until a run first has a place in the batch."""
    prefill: Histogram
    """The time from a run's first place in the batch until its first token."""
    decode: Histogram
    """The time from a run's first token until its last, unless it was cancelled or pruned."""
    between_tokens: Histogram
    """The time between two successive steps that each gave a run tokens."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Info:
    """What a Generator loaded, and what it runs on."""

    architecture: str
    device: str
    """The device's name, which is "cpu" or such as "cuda:0" or "cuda:0,1"."""
    arithmetic_id: str
    """Generators with equal ids compute bit-identical results for the same checkpoint."""
    threads: int
    context_length: int
    vocab_size: int
    """The number of rows in the output matrix, which may exceed the tokenizer's number of ids."""
    hidden_size: int
    layers: int
    weight_bytes: int
    kv_cache_bytes: int
    """The size of the KV cache. On the CPU, it includes the host cache."""
    host_cache_bytes: int
    disk_cache_bytes: int


class _LazyRanks(Sequence[dict[int, float]]):
    """A read-only list of top log-probabilities, which builds a position's dict on each access."""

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
    """Returns the top log-probabilities at each position.

    With `is_lazy`, the result can be read like a list, but not changed.
    """
    lazy = _LazyRanks(ranks)
    return cast(list[dict[int, float]], lazy) if is_lazy else lazy[:]


def as_field(call: ToolCall) -> dict[str, Any]:
    """Returns the call as an item of a message's `tool_calls`."""
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def loss_mask(tokens: int, forced_indices: Sequence[int]) -> list[int]:
    mask = [1] * tokens
    for index in forced_indices:
        mask[index] = 0
    return mask


def _experts_from(layers: int, choices: int, ids: bytearray) -> "NDArray[numpy.int16]":
    # numpy is imported only when it is needed, because importing it starts threads.
    import numpy

    return numpy.frombuffer(ids, numpy.int16).reshape(-1, layers, choices)


def completion_from(output: dict[str, Any], is_lazy: bool) -> Completion:
    if routed := output["routed_experts"]:
        output["routed_experts"] = _experts_from(*routed)
    for name in ("top_logprobs", "prompt_logprobs"):
        output[name] = ranks_from(output[name], is_lazy)
    del output["markup"]
    return Completion(**{**output, "usage": Usage(**output["usage"])})
