"""What a user of the Python package pays beyond the model: time to start, memory, and Python."""

import argparse
import resource
import subprocess
import sys
import time
from statistics import median

import reasoning_core as rc

MB = 1e6


def seconds_to_first_token(model: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "reasoning_core", "generate", model, "Hello", "--device=cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert child.stdout
        if not child.stdout.read(1):
            sys.exit("the command gave no text")
        seconds = time.perf_counter() - start
        child.kill()
    return seconds


def python_share(root: rc.Node, branches: int, streaming: bool) -> float:
    """The calling thread's CPU time, over the wall time of 64 steps."""
    starts = [root.append([100 + branch]) for branch in range(branches)]
    wall, own = time.perf_counter(), time.thread_time()
    runs = [node.start(max_tokens=64, ignore_eos=True, top_p=0.95, seed=1) for node in starts]
    for _ in zip(*runs, strict=False) if streaming else []:
        pass
    for run in runs:
        run.result()
    return (time.thread_time() - own) / (time.perf_counter() - wall)


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    model = parser.parse_args().model
    with rc.Generator(model, device="cpu") as gen:
        root = gen.tree("Count from one to a thousand, in words. " * 100).root
        root.next_logprobs()
        for branches in (1, 64):
            for streaming in (False, True):
                share = python_share(root, branches, streaming)
                print(f"Python's share, {branches} branches, streaming {streaming}: {share:.2%}")
        stats, weights = gen.stats(), gen.info().weight_bytes
    pages = (stats.pages_live + stats.pages_cached) * stats.page_bytes
    print(
        f"peak memory {peak_bytes() / MB:.0f} MB: weights {weights / MB:.0f}, "
        f"KV pages {pages / MB:.0f}, the rest {(peak_bytes() - weights - pages) / MB:.0f}"
    )
    seconds = median(seconds_to_first_token(model) for _ in range(5))
    print(f"from the command's start to its first token: {seconds:.2f} s")


if __name__ == "__main__":
    main()
