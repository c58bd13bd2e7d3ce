"""The loop governor on real traces, and what the governors cost."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import reasoning_core as rc

RUNAWAYS = [3, 5, 19, 22, 51]  # In the missing-premise file, those that never stop thinking.


def thoughts(gen: rc.Generator, path: Path) -> list[list[int]]:
    rows = json.loads(path.read_text())
    texts = [row.get("model_answer") or row["deepseek-reasoner (question)"] for row in rows]
    return [gen.tokenize(text.partition("</think>")[0], continuation=True) for text in texts]


def loops(gen: rc.Generator, folder: Path) -> None:
    governor = rc.LoopGovernor()
    unanswerable = thoughts(gen, next(folder.glob("*missing-premise*")))
    runaways = [unanswerable[index] for index in RUNAWAYS]
    fired = [governor.scan(tokens) for tokens in runaways]
    saved = sum(
        len(one) - at - 1 for one, at in zip(runaways, fired, strict=True) if at is not None
    )
    total = sum(map(len, runaways))
    print(f"runaways: fires at {fired} of {list(map(len, runaways))}, saving {saved / total:.1%}")
    normal = [one for path in sorted(folder.glob("*_normal_*")) for one in thoughts(gen, path)]
    others = [one for index, one in enumerate(unanswerable) if index not in RUNAWAYS]
    for name, traces in (("normal", normal), ("unanswerable, but ending", others)):
        alarms = sum(governor.scan(one) is not None for one in traces)
        print(f"{name}: fires on {alarms} of {len(traces)}")
    for length in (10_000, 1_000_000):
        tokens = list(range(length))
        start = time.perf_counter()
        governor.scan(tokens)
        each = (time.perf_counter() - start) / length
        print(f"scan of {length:,} novel tokens: {each * 1e9:.0f} ns each")


def cost(gen: rc.Generator, turns: int) -> None:
    """None of them can fire, so both sides decode the same tokens. Every token ends a step."""
    head = {"format": "reasoning_core value head", "version": 1, "layer": -1, "step": "", "bias": 0}
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(head | {"weights": [0] * gen.info().hidden_size}, file)
        file.flush()
        governors = [
            rc.LoopGovernor(),
            rc.ConfidenceGovernor(window=4, entropy_below=-1, entropy_trend_below=0, step=""),
            rc.ValueHead(file.name),
        ]
    plain: rc.Options = {"max_tokens": 12, "ignore_eos": True, "temperature": 0.7}
    governed: rc.Options = plain | {"governors": governors, "thinking": rc.Thinking(10_000)}

    def seconds(branches: int, turn: int, options: rc.Options) -> float:
        gen.set_quota(10**9 if options is governed else None)
        with gen.tree("Count the primes below a thousand.\n<think>\n") as tree:
            starts = [tree.root.append([100 + branch]) for branch in range(branches)]
            start = time.perf_counter()
            children = tree.expand(starts, seed=turn, **options)
            elapsed = time.perf_counter() - start
            tree.root.prune()
        assert not any(child.governor for (child,) in children)
        return elapsed

    for branches in (1, 16):
        sides = [("plain", plain), ("governed", governed), ("control", dict(plain))]
        times: dict[str, list[float]] = {name: [] for name, _ in sides}
        for turn in range(turns):
            for name, options in sides[turn % 3 :] + sides[: turn % 3]:
                times[name].append(seconds(branches, turn, options))
        for name in ("governed", "control"):
            ratios = [ours / base for ours, base in zip(times[name], times["plain"], strict=True)]
            low, middle, high = statistics.quantiles(ratios, n=4)
            print(f"{branches} branches, {name} / plain: {middle:.4f} ({low:.3f} to {high:.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--traces", type=Path, help="a folder of MiP-Overthinking's responses")
    parser.add_argument("--turns", type=int, default=90, help="of the timing; 0 skips it")
    arguments = parser.parse_args()
    with rc.Generator(arguments.model, speculation="off") as gen:
        if arguments.traces:
            loops(gen, arguments.traces)
        if arguments.turns:
            cost(gen, arguments.turns)


if __name__ == "__main__":
    main()
