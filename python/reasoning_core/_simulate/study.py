"""Simulates each scheduling policy at each load, and summarises the results."""

import bisect
import dataclasses
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .. import _core
from .inputs import Machine, Request

POLICIES = ("tiered", "recompute", "reserve")
SATURATED = math.inf


@dataclasses.dataclass(frozen=True)
class Result:
    """The result of simulating one policy at one load. Times are in seconds."""

    policy: str
    load: float
    """The arrival rate, as a share of the better baseline's capacity.

    If it is SATURATED, all requests arrive at once.
    """
    tokens_per_second: float
    """The throughput over the whole simulation or, if saturated, until the last request starts."""
    memory_used: float | None
    """The mean share of the device's pool that running requests held while others waited."""
    short_of_memory: float
    """The share of the simulated time during which requests waited for memory."""
    first_token_p99: float
    completion_p50: float
    completion_p99: float
    longest_gap_p99: float
    stalled: float
    """The share of the requests' time, from their start, that they spent waiting for transfers."""
    suspensions: int
    tokens_recomputed: int
    bytes_moved: float
    memory_timeline: list[tuple[float, float]] = dataclasses.field(repr=False)


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


@dataclasses.dataclass(frozen=True)
class Study:
    """A model, a machine and a list of requests, to be simulated under several policies."""

    config: bytes
    machine: Machine
    requests: Sequence[Request]
    max_tokens: int
    max_batch: int
    prefill_chunk: int
    namespaces: int = 1
    stop: threading.Event = dataclasses.field(default_factory=threading.Event)

    def run(
        self, loads: Sequence[float], threads: int, on_done: Callable[[], None]
    ) -> list[Result]:
        """Runs every policy saturated, and then at each load.

        The saturated results come first, since they measure the capacity that `loads` are shares
        of.
        """

        def run_one(policy: str, load: float, stretch: float) -> Result:
            result = self._run_policy(policy, load, stretch)
            on_done()
            return result

        with ThreadPoolExecutor(threads) as pool:
            try:
                results = list(pool.map(lambda policy: run_one(policy, SATURATED, 0), POLICIES))
                capacity = max(result.tokens_per_second for result in results[1:])
                full_load = sum(request.output_tokens for request in self.requests) / capacity
                stretch = full_load / (self.requests[-1].arrival or 1)
                jobs = [(policy, load, stretch / load) for load in loads for policy in POLICIES]
                return results + list(pool.map(lambda job: run_one(*job), jobs))
            finally:
                self.stop.set()

    def simulate(
        self, policy: str, arrivals: Sequence[float], workers: int = 1, by_prefix: bool = False
    ) -> dict[str, Any]:
        return _core.simulate(
            self.config,
            dataclasses.asdict(self.machine),
            policy,
            (self.max_tokens, self.max_batch, self.prefill_chunk, self.namespaces),
            (workers, by_prefix),
            [(time, *request[1:]) for time, request in zip(arrivals, self.requests, strict=True)],
            self.stop.is_set,
        )

    def _run_policy(self, policy: str, load: float, stretch: float) -> Result:
        arrivals = [request.arrival * stretch for request in self.requests]
        report = self.simulate(policy, arrivals)
        started, first_token, finished, gaps = map(list, zip(*report["outcomes"], strict=True))
        timeline = report["timeline"]
        duration = timeline[-1][0]
        # The last requests drain with the machine half empty, which says nothing of its capacity.
        until = max(started) if load == SATURATED and max(started) > duration / 4 else duration
        seconds, _, tokens = timeline[bisect.bisect_left(timeline, until, key=lambda row: row[0])]

        def since_arrival(times: list[float]) -> list[float]:
            return [time - arrival for time, arrival in zip(times, arrivals, strict=True)]

        short = report["seconds_short_of_memory"]
        return Result(
            policy=policy,
            load=load,
            tokens_per_second=tokens / seconds,
            memory_used=report["memory_used_then"] if short else None,
            short_of_memory=short / duration,
            first_token_p99=percentile(since_arrival(first_token), 0.99),
            completion_p50=percentile(since_arrival(finished), 0.5),
            completion_p99=percentile(since_arrival(finished), 0.99),
            longest_gap_p99=percentile(gaps, 0.99),
            stalled=report["stalled_seconds"] / (sum(finished) - sum(started)),
            suspensions=report["suspensions"],
            tokens_recomputed=report["tokens_recomputed"],
            bytes_moved=report["bytes_moved"],
            memory_timeline=[row[:2] for row in timeline[:: 1 + len(timeline) // 300]],
        )
