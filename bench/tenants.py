"""One tenant does its worst to `reasoning-core serve` on loopback, while another is served.

The second streams all the while, and keeps asking for a first token and for /health. The server
runs under a cap on its memory, and is killed if one input takes longer than a cap on time.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import functools
import json
import multiprocessing
import re
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from hostile import INPUTS, Client, run
from server import serving

import reasoning_core as rc

MIB = 2**20
KV_BYTES = 512 * MIB
CAP_BYTES = 3 * 2**30  # Of writable mappings, touched or not, beyond the weights and the pool.
CAP_SECONDS = 180
TARGETS = {"steps": 10, "health_seconds": 0.3, "megabytes": 800}


@dataclasses.dataclass
class Worst:
    steps: float = 0
    health_seconds: float = 0
    megabytes: float = 0
    first_tokens: int = 0


def own_bytes(process: int) -> int:
    """What it and its children have resident, without the files that they have mapped."""
    try:
        folder = Path(f"/proc/{process}")
        found = re.search(r"RssAnon:\s*(\d+)", (folder / "status").read_text())
        children = " ".join(one.read_text() for one in folder.glob("task/*/children")).split()
    except OSError:  # It has just ended.
        return 0
    # A child that has not yet become another program shares its parent's memory.
    others = [int(one) for one in children if is_script(one)]
    return (1024 * int(found[1]) if found else 0) + sum(map(own_bytes, others))


def is_script(process: str) -> bool:
    with contextlib.suppress(OSError):
        return b".py\0" in Path(f"/proc/{process}/cmdline").read_bytes()
    return False


class Bystander:
    def __init__(self, port: int, process: int, weight_bytes: int) -> None:
        self._client = Client(port, "b")
        self._process = process
        self._weight_bytes = weight_bytes
        self._page_bytes = 0.0  # The most so far, since a page that was used stays resident.
        self._asked = 0
        self.worst = Worst()

    async def load(self) -> dict[str, float]:
        load: dict[str, float] = json.loads((await self._client.send("/v1/loads"))[1])["loads"][0]
        return load

    async def count_pages(self) -> None:
        while True:
            text = (await self._client.send("/metrics"))[1].decode()
            (held,) = re.findall(r"^reasoning_core:device_bytes{.*} (\S+)$", text, re.MULTILINE)
            self._page_bytes = max(self._page_bytes, float(held))
            await asyncio.sleep(0.5)

    async def stream(self) -> None:
        while True:
            body = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True, "stream": True}
            status, reply = await self._client.send("/v1/completions", body)
            assert (status, b'"error"' in reply) == (200, False), reply[-300:]

    async def ask_for_first_tokens(self) -> None:
        """The steps are counted from before its request is sent until after its reply has come."""
        while True:
            self._asked += 1
            messages = [{"role": "user", "content": f"{self._asked} is how much more than 1?"}]
            before = (await self.load())["steps"]
            body = {"messages": messages, "max_tokens": 1}
            status, reply = await self._client.send("/v1/chat/completions", body)
            assert status == 200, reply
            steps = (await self.load())["steps"] - before
            self.worst.steps = max(self.worst.steps, steps)
            self.worst.first_tokens += 1
            await asyncio.sleep(0.2)

    async def probe(self) -> None:
        while True:
            start = time.perf_counter()
            assert (await self._client.send("/health"))[0] == 200
            self.worst.health_seconds = max(self.worst.health_seconds, time.perf_counter() - start)
            extra = own_bytes(self._process) - self._weight_bytes - self._page_bytes
            self.worst.megabytes = max(self.worst.megabytes, extra / 1e6)
            await asyncio.sleep(0.05)

    async def until_alone(self) -> None:
        while (await self.load())["num_running_reqs"] > 2:
            await asyncio.sleep(0.1)
        await asyncio.sleep(1)


async def measure(port: int, bystander: Bystander, names: list[str], scales: list[int]) -> bool:
    met = True
    loop = asyncio.get_running_loop()
    # The hostile tenant has a process of its own, so that its work does not delay the probes.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as hostile:
        async with asyncio.TaskGroup() as group:
            works = (
                bystander.stream,
                bystander.ask_for_first_tokens,
                bystander.probe,
                bystander.count_pages,
            )
            tasks = [group.create_task(work()) for work in works]
            await loop.run_in_executor(hostile, time.sleep, 2)
            print("input | size | steps | health, s | MB | first tokens | what the sender got")
            for scale, name in ((scale, name) for scale in scales for name in names):
                bystander.worst = worst = Worst()
                async with asyncio.timeout(CAP_SECONDS):
                    got = await loop.run_in_executor(hostile, run, name, port, scale)
                    await bystander.until_alone()
                missed = [one for one, most in TARGETS.items() if getattr(worst, one) > most]
                met = met and not missed
                print(
                    f"{name} | {scale}x | {worst.steps:.0f} | {worst.health_seconds:.2f} | "
                    f"{worst.megabytes:.0f} | {worst.first_tokens} | {json.dumps(got)}"
                    + (f" | MISSED {missed}" if missed else ""),
                    flush=True,
                )
            for task in tasks:
                task.cancel()
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", help="a hub id or a folder, with a context of 8,192 tokens or more"
    )
    parser.add_argument("--inputs", nargs="+", choices=list(INPUTS), default=list(INPUTS))
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10])
    arguments = parser.parse_args()
    with rc.Generator(arguments.model) as gen:
        weight_bytes = gen.info().weight_bytes
    flags = ["--api-key=a", "--api-key=b", f"--kv-cache={KV_BYTES}", "--log-level=error"]
    cap = weight_bytes + KV_BYTES + CAP_BYTES
    capped = functools.partial(resource.setrlimit, resource.RLIMIT_DATA, (cap, cap))
    with serving(arguments.model, *flags, preexec_fn=capped) as (port, process):
        bystander = Bystander(port, process, weight_bytes)
        met = asyncio.run(measure(port, bystander, arguments.inputs, arguments.scales))
    sys.exit(0 if met else "a target was missed")


if __name__ == "__main__":
    main()
