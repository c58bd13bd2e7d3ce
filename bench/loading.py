"""Measures how long a model takes to load, and how far its memory peaks above its final size."""

import argparse
import re
import time
from pathlib import Path

import reasoning_core as rc


def megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--weights", default="int4")
    arguments = parser.parse_args()
    start = time.perf_counter()
    with rc.Generator(arguments.model, weights=arguments.weights, device="cpu") as gen:
        print(
            f"{time.perf_counter() - start:.1f} s; weights {gen.info().weight_bytes / 1e6:.0f} MB, "
            f"process {megabytes('VmRSS'):.0f} MB, at its peak {megabytes('VmHWM'):.0f} MB"
        )


if __name__ == "__main__":
    main()
