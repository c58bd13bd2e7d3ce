"""The inputs of bench/tenants.py. At a larger scale, each is sent both larger and more often."""

import asyncio
import contextlib
import json
import resource
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

CHAT, TEXT, TREES = "/v1/chat/completions", "/v1/completions", "/v1/trees"
LONG_SECONDS = 30  # Work that would go on for longer is left after this.
KEPT_BYTES = 2**16


class Client:
    """A bare one, since it shares the cores with the server. It counts what it gets."""

    def __init__(self, port: int, key: str) -> None:
        self.port = port
        self._key = key
        self.got: Counter[str] = Counter()
        self.slowest_refusal = 0.0

    async def send(self, path: str, body: object = None, method: str = "") -> tuple[int, bytes]:
        """The status, and the end of the reply. A long one is left in its chunks."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode() if body else b""
        head = (
            f"{method or ('POST' if data else 'GET')} {path} HTTP/1.1\r\n"
            "Host: localhost\r\nConnection: close\r\n"
            f"Authorization: Bearer {self._key}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(data)}\r\n\r\n"
        )
        return await self.raw([head.encode(), data])

    async def raw(self, pieces: list[bytes]) -> tuple[int, bytes]:
        start = time.perf_counter()
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)

        async def write() -> None:
            with contextlib.suppress(ConnectionError):
                for piece in pieces:
                    writer.write(piece)
                    await writer.drain()

        writing, status, kept = asyncio.create_task(write()), 0, b""
        try:
            with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
                status = int((await reader.readuntil(b"\r\n\r\n")).split()[1])
                while piece := await reader.read(2**20):
                    kept = (kept + piece)[-KEPT_BYTES:]
        finally:
            writing.cancel()
            writer.transport.abort()
        self.got[str(status or "dropped")] += 1
        if status >= 400:
            self.slowest_refusal = max(self.slowest_refusal, time.perf_counter() - start)
        return status, kept

    async def at_once(self, path: str, *bodies: tuple[object, int]) -> None:
        """Each body, so many times."""
        encoded = [(json.dumps(body, separators=(",", ":")).encode(), n) for body, n in bodies]
        await asyncio.gather(*(self.send(path, data) for data, n in encoded for _ in range(n)))

    async def scaled(
        self, path: str, body: Callable[[int], object], count: int, scale: int
    ) -> None:
        larger = [(body(scale), 1)] if scale > 1 else []
        await self.at_once(path, (body(1), count * scale), *larger)


def chat(content: str, role: str = "user") -> dict[str, Any]:
    return {"messages": [{"role": role, "content": content}], "max_tokens": 1}


def held_to(pattern: str) -> dict[str, Any]:
    schema = {"schema": {"type": "string", "pattern": pattern}, "strict": True}
    return {"response_format": {"type": "json_schema", "json_schema": schema}}


async def vocabulary(client: Client) -> list[int]:
    """The refusal of a wrong id names the last right one."""
    reply = (await client.send(TEXT, {"prompt": [2**30]}))[1]
    client.got.clear()
    client.slowest_refusal = 0
    return list(range(int(reply.partition(b"(0 to ")[2].partition(b")")[0]) + 1))


async def digits(client: Client, scale: int) -> None:
    await client.scaled(CHAT, lambda size: chat("1" * 4_000_000 * size), 4, scale)


async def wide_requests(client: Client, scale: int) -> None:
    """They fill the batch at once, and the pool as they grow."""
    wide = chat("Count.") | {"n": 128, "max_tokens": 1000, "ignore_eos": True, "priority": -100}
    await client.scaled(CHAT, lambda size: wide | {"n": 128 * size}, 2, scale)


async def echo(client: Client, scale: int) -> None:
    def body(size: int) -> object:
        prompt = "It was a dark night, and the rain fell. " * 200 * size
        return {"prompt": prompt, "echo": True, "logprobs": 20, "n": 32, "max_tokens": 1}

    await client.scaled(TEXT, body, 1, scale)


async def grow_trees(client: Client, count: int, prompt: str, action: str, body: object) -> None:
    """It prunes what it makes, and goes on until it is refused."""
    data = json.dumps(body, separators=(",", ":")).encode()

    async def grow() -> None:
        status, reply = await client.send(TREES, {"prompt": prompt})
        if status != 200:
            return
        nodes = f"{TREES}/{json.loads(reply)['id']}/nodes"
        number = 1
        while (await client.send(f"{nodes}/1/{action}", data))[0] == 200:
            number += 1
            await client.send(f"{nodes}/{number}/prune", method="POST")

    await asyncio.gather(*(grow() for _ in range(count)))


async def trees_with_biases(client: Client, scale: int) -> None:
    body = {"logit_bias": dict.fromkeys(await vocabulary(client), 1), "max_tokens": 1}
    await grow_trees(client, scale, "Hi", "expand", body)


async def trees_with_stops(client: Client, scale: int) -> None:
    await grow_trees(client, scale, "Hi", "expand", {"stop_token_ids": [1] * 2_000_000})


async def trees_with_logprobs(client: Client, scale: int) -> None:
    body = {"top_logprobs": 20, "n": 16, "max_tokens": 32, "ignore_eos": True}
    await grow_trees(client, scale, "Hi", "expand", body)


async def slow_pattern(client: Client, scale: int) -> None:
    def body(size: int) -> object:
        return chat("Hi") | held_to("(?i)" + r"[\s\S]" * 10_000 * size)

    await client.scaled(CHAT, body, 1, scale)


async def slow_masks(client: Client, scale: int) -> None:
    def body(size: int) -> object:
        return chat("Hi") | held_to(f"^.*e.{{{40 * size}}}$") | {"n": 128, "max_tokens": 1000}

    await client.scaled(CHAT, body, 1, scale)


async def connections(client: Client, scale: int) -> None:
    start = b"GET /v1/models HTTP/1.1\r\nHost: "
    flood = [start, *[b"a" * 2**20] * 100 * scale]
    kinds = [[], [start]] * 100 * scale + [flood] * scale
    await asyncio.gather(*map(client.raw, kinds))


async def all_banned(client: Client, scale: int) -> None:
    body = chat("Hi") | {"logit_bias": dict.fromkeys(await vocabulary(client), -100)}
    await client.at_once(CHAT, (body, scale))


async def full_trees(client: Client, scale: int) -> None:
    """Backtracking makes tokens far faster than sampling, so this reaches the limit on memory."""
    await grow_trees(client, 6 * scale, "1" * 1000, "at", {"count": 1000})


async def odd_bodies(client: Client, scale: int) -> None:
    """Each is as slow to parse, to check, to template or to tokenise as 4 MB can be."""
    bodies = [
        chat("Hi") | {"metadata": [[]] * 1_300_000},
        chat("Hi") | {"metadata": [[]] * 65_000 + [{}] * 230_000},
        chat("Hi") | {"metadata": [0.1] * 590_000},
        chat("Hi") | {"messages": [{"role": "user", "content": "a"}] * 16_000},
        chat("Hi") | {"messages": [{"role": 1}] * 16_000},
        chat("<|im_end|>" * 400_000, "assistant"),
        chat("<" * 3_300_000 + "<|im_end|>" * 65_000, "assistant"),
        chat(" " * 4_000_000),
        chat('"' * 2_000_000),
    ]
    await client.at_once(CHAT, *((body, scale) for body in bodies))


async def searches(client: Client, scale: int) -> None:
    body = chat("Hi") | {"search": "beam:width=1,children=1,step_tokens=1", "max_tokens": 1000}
    await client.at_once(CHAT, (body, 100 * scale))


INPUTS: dict[str, Callable[[Client, int], Awaitable[None]]] = {
    one.__name__: one
    for one in (
        *(digits, wide_requests, echo, trees_with_biases, trees_with_stops, trees_with_logprobs),
        *(slow_pattern, slow_masks, connections, all_banned, full_trees, odd_bodies, searches),
    )
}


def run(name: str, port: int, scale: int) -> dict[str, object]:
    async def send_and_tidy() -> dict[str, object]:
        client = Client(port, "a")
        try:
            await asyncio.wait_for(INPUTS[name](client, scale), LONG_SECONDS)
        except TimeoutError:
            client.got["left"] = 1
        got: dict[str, object] = dict(client.got)
        if client.slowest_refusal:
            got["slowest refusal, s"] = round(client.slowest_refusal, 2)
        for tree in json.loads((await client.send(TREES))[1])["data"]:
            await client.send(f"{TREES}/{tree['id']}", method="DELETE")
        return got

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return asyncio.run(send_and_tidy())
