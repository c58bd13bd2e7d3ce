"""`reasoning-core serve` on loopback: throughput beside the library's, and clients that leave."""

import argparse
import asyncio
import contextlib
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from statistics import median
from typing import Any

import reasoning_core as rc

STREAMS = 16
TOKENS = 128
CLIENTS = 200
CHAT = "/v1/chat/completions"


@contextlib.contextmanager
def serving(model: str, *arguments: str, **settings: Any) -> Iterator[tuple[int, int]]:
    """The server's port and its process id. The `settings` are for its process."""
    command = [sys.executable, "-m", "reasoning_core", "serve", model, "--port=0", *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **settings
    ) as server:
        assert server.stderr
        try:
            line = server.stderr.readline()
            if not line.startswith("Serving"):
                sys.exit(line)
            yield int(line.rpartition(":")[2]), server.pid
        finally:
            server.kill()
            said = server.stderr.readlines()
            sys.stderr.writelines(line for line in said if "abort=disconnected" not in line)


async def fetch(port: int, path: str, body: object = None, most_bytes: float = 1e9) -> bytes:
    """A bare client, since it shares the cores with the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    data = b"" if body is None else json.dumps(body).encode()
    head = (
        f"{'POST' if data else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    writer.write(head.encode() + data)
    answer = bytearray()
    try:
        while len(answer) < most_bytes and (piece := await reader.read(2**16)):
            answer += piece
    finally:
        writer.close()
    return bytes(answer)


def question(number: int) -> list[dict[str, Any]]:
    return [{"role": "user", "content": f"Tell a story about the number {number}."}]


def options(seed: int, tokens: int = TOKENS) -> dict[str, Any]:
    return {"seed": seed, "max_tokens": tokens, "ignore_eos": True, "temperature": 0.8}


async def through_server(port: int, seed: int) -> list[str]:
    bodies = [
        {"messages": question(seed * STREAMS + i), "stream": True, **options(seed)}
        for i in range(STREAMS)
    ]
    answers = await asyncio.gather(*(fetch(port, CHAT, body) for body in bodies))
    events = [map(json.loads, re.findall(rb"data: ({.*})\n", answer)) for answer in answers]
    return ["".join(e["choices"][0]["delta"].get("content", "") for e in one) for one in events]


def throughput(gen: rc.Generator, port: int, rounds: int) -> None:
    ratios, speeds = [], []
    for seed in range(rounds + 1):
        seconds, texts = {}, {}
        for side in ("library", "server")[:: 1 if seed % 2 else -1]:
            start = time.perf_counter()
            if side == "server":
                texts[side] = asyncio.run(through_server(port, seed))
            else:
                prompts = [question(seed * STREAMS + i) for i in range(STREAMS)]
                texts[side] = [one.text for one in gen.generate_many(prompts, **options(seed))]
            seconds[side] = time.perf_counter() - start
        if texts["server"] != texts["library"]:
            sys.exit("the server's text differs from the library's")
        if seed > 0:  # The first round warms both up.
            ratios.append(seconds["library"] / seconds["server"])
            speeds.append(STREAMS * TOKENS / seconds["server"])
    print(
        f"{STREAMS} streams: {median(speeds):.0f} tokens a second, {median(ratios):.2f} of the "
        f"library's ({min(ratios):.2f} to {max(ratios):.2f}), with the same text"
    )


async def client(port: int, number: int) -> str:
    """A third leave: after a while, or after a part of their stream."""
    chance = random.Random(number)
    leaves, streams = number % 3 == 0, chance.random() < 0.75
    # One that leaves asks for so much that only a cancellation can free its pages in time.
    tokens = 4096 if leaves else chance.randrange(16, 64)
    body = {"messages": question(number), "stream": streams, **options(number, tokens)}
    await asyncio.sleep(chance.uniform(0, 2))
    if leaves and streams and chance.random() < 0.5:
        answer = await fetch(port, CHAT, body, most_bytes=chance.uniform(1, 6000))
    else:
        try:
            answer = await asyncio.wait_for(
                fetch(port, CHAT, body), chance.uniform(0, 20) if leaves else None
            )
        except TimeoutError:
            return "left"
    if b'"error"' in answer or not answer.startswith(b"HTTP/1.1 200"):
        return f"failed: {answer[:300]!r}"
    return "left" if leaves else "answered" if b'"length"' in answer else "failed: cut short"


async def load(port: int) -> None:
    outcomes = Counter(await asyncio.gather(*(client(port, i) for i in range(CLIENTS))))
    await asyncio.sleep(1)
    metrics = (await fetch(port, "/metrics")).decode()
    (live,) = map(float, re.findall(r"^reasoning_core:pages_live\S* (\S+)", metrics, re.MULTILINE))
    print(f"{CLIENTS} clients: {dict(outcomes)}; {live:.0f} live pages a second later")
    if live or outcomes.keys() - {"left", "answered"}:
        sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    with rc.Generator(arguments.model) as gen, serving(arguments.model) as (port, _):
        throughput(gen, port, arguments.rounds)
        asyncio.run(load(port))


if __name__ == "__main__":
    main()
