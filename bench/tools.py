"""Tool calls: the server's throughput beside the library's, and the time to read an argument."""

import argparse
import asyncio
import re
import sys
import time
from statistics import median
from typing import Any

from server import CHAT, STREAMS, TOKENS, fetch, question, serving

import reasoning_core as rc
from reasoning_core._tools.format import known_formats
from reasoning_core._tools.reader import CallReader

# The argument is so long that every run streams it until its last token.
PARAMETERS = {
    "type": "object",
    "properties": {"story": {"type": "string", "minLength": 2000}},
    "required": ["story"],
}
FUNCTION = {"name": "publish", "description": "Publishes a story.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
ROUTES = (CHAT, "/v1/responses", "/v1/messages")


def options(seed: int, is_required: bool) -> dict[str, Any]:
    least = {} if is_required else {"ignore_eos": True}
    return {"seed": seed, "max_tokens": TOKENS, "temperature": 0.8, **least}


def body(route: str, number: int, seed: int, is_required: bool) -> dict[str, Any]:
    choice = "required" if is_required else "auto"
    own = {
        CHAT: {"tools": TOOLS, "tool_choice": choice, "stream_options": {"include_usage": True}},
        "/v1/responses": {"tools": [{"type": "function", **FUNCTION}], "tool_choice": choice},
        "/v1/messages": {
            "tools": [
                {
                    "name": "publish",
                    "description": FUNCTION["description"],
                    "input_schema": PARAMETERS,
                }
            ],
            "tool_choice": {"type": "any" if is_required else "auto"},
        },
    }[route]
    messages = {"input" if route == "/v1/responses" else "messages": question(number)}
    return {"stream": True, **messages, **own, **options(seed, is_required)}


async def through_server(port: int, route: str, seed: int, is_required: bool) -> int:
    """Returns the number of tokens that the streams report."""
    bodies = [body(route, seed * STREAMS + i, seed, is_required) for i in range(STREAMS)]
    answers = await asyncio.gather(*(fetch(port, route, one) for one in bodies))
    counts = [re.findall(rb'"(?:completion|output)_tokens":(\d+)', one) for one in answers]
    return sum(int(one[-1]) for one in counts)


def through_library(gen: rc.Generator, seed: int, is_required: bool) -> int:
    prompts = [question(seed * STREAMS + i) for i in range(STREAMS)]
    choice: Any = "required" if is_required else "auto"
    results = gen.generate_many(
        prompts, tools=TOOLS, tool_choice=choice, **options(seed, is_required)
    )
    return sum(result.usage.completion_tokens for result in results)


def throughput(gen: rc.Generator, port: int, route: str, is_required: bool, seeds: range) -> None:
    ratios, speeds = [], []
    for seed in seeds:
        seconds, tokens = {}, {}
        for side in ("library", "server")[:: 1 if seed % 2 else -1]:
            start = time.perf_counter()
            if side == "server":
                tokens[side] = asyncio.run(through_server(port, route, seed, is_required))
            else:
                tokens[side] = through_library(gen, seed, is_required)
            seconds[side] = time.perf_counter() - start
        if tokens["server"] != tokens["library"]:
            sys.exit(f"the two sides made different numbers of tokens: {tokens}")
        if seed != seeds[0]:  # The first round warms both up.
            ratios.append(seconds["library"] / seconds["server"])
            speeds.append(tokens["server"] / seconds["server"])
    kind = "an enforced call" if is_required else "free text"
    print(
        f"{route}, {kind}: {median(speeds):.0f} tokens "
        f"a second, {median(ratios):.2f} of the library's ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def reading_seconds(name: str, size: int, piece: int) -> float:
    """Returns the time to read a call whose argument is source code, in pieces of that length."""
    call_format = known_formats()[name]
    line = 'if (a < b) { print("<p>\\n"); }\n'
    call = rc.ToolCall("", "publish", {"story": (line * (size // len(line) + 1))[:size]})
    assert call_format.syntax
    text = call_format.syntax.write([call])
    reader = CallReader(call_format.template, {"publish": PARAMETERS})
    start = time.perf_counter()
    for first in range(0, len(text), piece):
        part = text[first : first + piece]
        reader.read((part, b"\1" * len(part), False), is_last=False)
    reader.read(("", b"", True), is_last=True)
    seconds = time.perf_counter() - start
    if [one.arguments for one in reader.calls] != [call.arguments]:
        sys.exit(f"{name}: the call was not read back")
    return seconds


def reading() -> None:
    print("format          whole: 1 MiB, and over 128 KiB   4 characters at a time: the same")
    for name in known_formats():
        cells = []
        for piece in (2**22, 4):
            small, large = (
                min(reading_seconds(name, size, piece) for _ in range(2)) for size in (2**17, 2**20)
            )
            cells.append(f"{large:14.3f} s {large / small:8.1f} times")
        print(f"{name:14}", *cells, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a hub id or a folder; without it, time reading")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if not arguments.model:
        reading()
        return
    each = arguments.rounds + 1
    with rc.Generator(arguments.model) as gen, serving(arguments.model) as (port, _):
        cases = [(route, is_required) for route in ROUTES for is_required in (False, True)]
        for number, case in enumerate(cases):
            throughput(gen, port, *case, range(number * each, (number + 1) * each))


if __name__ == "__main__":
    main()
