"""Simulates clusters of workers as cache tiers are added one by one, and summarises each result."""

import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from .inputs import Machine, Request
from .study import Study, percentile

_BLOCK_TOKENS = 512
_TIERS = {"host": "host_bytes", "disk": "disk_bytes", "remote": "remote_bytes"}


@dataclasses.dataclass(frozen=True)
class ClusterResult:
    workers: int
    tiers: str
    hit_rate: float
    """The fraction of the prompts' tokens that came from a cache and were not computed."""
    best_hit_rate: float
    first_token_mean: float
    first_token_p50: float
    first_token_p99: float
    completion_p99: float
    tokens_per_second: float
    bytes_moved: float


def best_hit_rate(requests: Sequence[Request]) -> float:
    """Returns the hit rate of one unlimited cache that has every earlier prompt without delay."""
    # `seen` is a trie of the prompts' blocks. A key is the number of a block's parent and the
    # block's id. Its value is the block's own number, and the most tokens that any prompt has had
    # in that block.
    seen: dict[tuple[int, int], tuple[int, int]] = {}
    hits = 0
    for request in requests:
        parent = -1
        for start, block in zip(
            range(0, request.prompt_tokens, _BLOCK_TOKENS), request.blocks, strict=False
        ):
            tokens = min(_BLOCK_TOKENS, request.prompt_tokens - start)
            number, known = seen.get((parent, block), (len(seen), 0))
            seen[parent, block] = number, max(known, tokens)
            hits += min(known, tokens)
            parent = number
    return hits / sum(request.prompt_tokens for request in requests)


def with_each_tier(machine: Machine) -> Iterator[tuple[str, Machine]]:
    """Yields named variants of the machine, starting with one that has only the device's cache.

    Each later variant adds one more of the tiers that the machine has.
    """
    name, so_far = "device", dataclasses.replace(machine, **dict.fromkeys(_TIERS.values(), 0))
    yield name, so_far
    for tier, field in _TIERS.items():
        if size := getattr(machine, field):
            name, so_far = f"{name}+{tier}", dataclasses.replace(so_far, **{field: size})
            yield name, so_far


def run(
    study: Study,
    sizes: Sequence[int],
    by_prefix: bool,
    speed: float,
    threads: int,
    on_done: Callable[[], None],
) -> list[ClusterResult]:
    best = best_hit_rate(study.requests)
    arrivals = [request.arrival / speed for request in study.requests]
    stop = threading.Event()

    def run_one(workers: int, tiers: str, machine: Machine) -> ClusterResult:
        one = dataclasses.replace(study, machine=machine, stop=stop)
        report = one.simulate("tiered", arrivals, workers, by_prefix)
        on_done()
        first, finished = (
            [
                outcome[field] - time
                for outcome, time in zip(report["outcomes"], arrivals, strict=True)
            ]
            for field in (1, 2)
        )
        seconds, _, tokens = report["timeline"][-1]
        return ClusterResult(
            workers=workers,
            tiers=tiers,
            hit_rate=report["prompt_tokens_cached"] / sum(r.prompt_tokens for r in study.requests),
            best_hit_rate=best,
            first_token_mean=sum(first) / len(first),
            first_token_p50=percentile(first, 0.5),
            first_token_p99=percentile(first, 0.99),
            completion_p99=percentile(finished, 0.99),
            tokens_per_second=tokens / seconds,
            bytes_moved=report["bytes_moved"],
        )

    jobs = [(workers, *tiers) for workers in sizes for tiers in with_each_tier(study.machine)]
    with ThreadPoolExecutor(threads) as pool:
        try:
            return list(pool.map(lambda job: run_one(*job), jobs))
        finally:
            stop.set()
