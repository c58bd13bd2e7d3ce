"""The remote tier on a running store: the first token, and transfers beside its client's."""

import argparse
import ctypes
import random
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import reasoning_core as rc
from reasoning_core import _remote

TOKENS = 4096
PAGES = TOKENS // 32
BATCHES = (1, 4, 16, PAGES)  # The bare client gets the best of these.
PROMPT = random.Random(1).choices(range(100, 20_000), k=TOKENS)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def summary(values: list[float], digits: int = 2) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def first_token(model: str, url: str, rounds: int) -> None:
    """Each time on a new Generator, whose memory is untouched. Its load is not counted."""
    times: dict[str | None, list[float]] = {url: [], None: []}
    logprobs = set()
    for _ in range(rounds):
        for remote_cache, taken in times.items():
            with rc.Generator(model, remote_cache=remote_cache) as gen:
                start = time.perf_counter()
                result = gen.generate(PROMPT, max_tokens=1, seed=1)
                taken.append(time.perf_counter() - start)
                logprobs.add(result.logprobs[0])
                assert result.usage.cached_tokens == (TOKENS if remote_cache else 0)
    assert len(logprobs) == 1
    ratios = [local / remote for remote, local in zip(*times.values(), strict=True)]
    print(f"first token: {summary(times[url], 3)} s, {summary(ratios, 1)} times sooner, same bits")


def _valkey_like(pool: Any) -> Any:
    import valkey

    kind = pool.connection_class.__base__
    return valkey.Valkey(connection_pool=valkey.ConnectionPool(kind, **pool.connection_kwargs))


class BareClient:
    """The store's own client, with values of a page's size, and no checksum."""

    def __init__(self, url: str, page_bytes: int) -> None:
        self.store: Any = _remote.open_store(url)
        self.is_mooncake = url.startswith("mooncake")
        self.keys = [f"bench:{i}" for i in range(PAGES)]
        self.values = [random.randbytes(page_bytes) for _ in range(PAGES)]
        self.memory = ctypes.create_string_buffer(b"".join(self.values))
        self.store.register((ctypes.addressof(self.memory), len(self.memory)))
        self.places = [ctypes.addressof(self.memory) + i * page_bytes for i in range(PAGES)]
        self.sizes = [page_bytes] * PAGES
        self.store.exists(self.keys)
        self.client = self.store._connected if self.is_mooncake else _valkey_like(self.store._pool)

    def put(self, part: slice) -> None:
        if self.is_mooncake:
            put = self.client.batch_put_from
            assert not any(put(self.keys[part], self.places[part], self.sizes[part]))
        else:
            self.client.mset(dict(zip(self.keys[part], self.values[part], strict=True)))

    def get(self, part: slice) -> None:
        if self.is_mooncake:
            get = self.client.batch_get_into
            assert get(self.keys[part], self.places[part], self.sizes[part]) == self.sizes[part]
        else:
            assert all(self.client.mget(self.keys[part]))

    def seconds(self, batch: int) -> dict[str, float]:
        parts = [slice(first, first + batch) for first in range(0, PAGES, batch)]
        self.store.remove(self.keys)
        return {
            "write": seconds(lambda: list(map(self.put, parts))),
            "read": seconds(lambda: list(map(self.get, parts))),
        }


def record_keys(adapter: Any) -> set[str]:
    keys: set[str] = set()
    exists = adapter.exists
    adapter.exists = lambda self, asked: keys.update(asked) or exists(self, asked)
    return keys


def transfers(model: str, url: str, rounds: int) -> None:
    with rc.Generator(model, remote_cache=url) as gen:
        page_bytes = gen.stats().page_bytes
        bare = BareClient(url, page_bytes)
        keys = record_keys(type(bare.store))
        gen.prefill(PROMPT)
        ours: list[dict[str, float]] = []
        theirs: dict[int, list[dict[str, float]]] = {batch: [] for batch in BATCHES}
        for _ in range(rounds):
            bare.store.remove(list(keys))
            write = seconds(lambda: gen.prefill(PROMPT))
            gen.clear_cache()
            ours.append({"write": write, "read": seconds(lambda: gen.prefill(PROMPT))})
            for batch, taken in theirs.items():
                taken.append(bare.seconds(batch))
        stats = gen.stats()
        assert (stats.tokens_computed, stats.remote_bytes_written) == (
            0,
            rounds * PAGES * page_bytes,
        )
        bare.store.close()
    for way in ("read", "write"):
        best = min(theirs.values(), key=lambda taken: median(one[way] for one in taken))
        rates = [[PAGES * page_bytes / one[way] / 1e9 for one in side] for side in (ours, best)]
        ratios = [own / other for own, other in zip(*rates, strict=True)]
        print(f"{way}: {summary(rates[0])} GB/s, {summary(ratios)} of the bare client's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("url", help="with 1 GiB free. For Mooncake, add ?segment=0")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prefill", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.prefill:
        with rc.Generator(arguments.model, remote_cache=arguments.url) as gen:
            assert gen.prefill(PROMPT) == TOKENS
        return
    subprocess.run([sys.executable, *sys.argv, "--prefill"], check=True)
    first_token(arguments.model, arguments.url, arguments.rounds)
    transfers(arguments.model, arguments.url, 3 * arguments.rounds)


if __name__ == "__main__":
    main()
