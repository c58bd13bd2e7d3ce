"""Runs the same workloads through reasoning_core and its peers, in turn, and prints the ratios."""

import argparse
import json
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from chart import write_chart

HERE = Path(__file__).parent
SHORT = {"kind": "decode", "depth": 16, "branches": 1, "tokens": 64}
BRANCHES = {"kind": "decode", "branches": 16, "tokens": 32}
INT8_ROW = "decode, int8 weights"
WORKLOADS = {
    "decode, short context": SHORT,
    "decode at 4,096": SHORT | {"depth": 4096},
    "prefill of 512": {"kind": "prefill", "length": 512},
    "16 branches under 128": BRANCHES | {"depth": 128},
    "16 branches under 2,048": BRANCHES | {"depth": 2048},
    INT8_ROW: SHORT,
    "beam search": {
        "kind": "beam",
        "length": 1000,
        "width": 4,
        "children": 4,
        "steps": 6,
        "tokens": 24,
    },
}


class Worker:
    """An engine in a process of its own, which stays loaded and idle while the others run."""

    def __init__(
        self, stack: ExitStack, command: list[Any], settings: dict[str, Any], log: Path
    ) -> None:
        self.settings, self._log = settings, log
        pipe = subprocess.PIPE
        self._process = stack.enter_context(
            subprocess.Popen(
                [*command, json.dumps(settings)],
                stdin=pipe,
                stdout=pipe,
                stderr=stack.enter_context(log.open("a")),
                text=True,
            )
        )

    def speed(self, workload: dict[str, Any], seed: int) -> float:
        assert self._process.stdin
        assert self._process.stdout
        time.sleep(0.2)  # Lets the last engine's threads stop spinning.
        print(json.dumps(workload | {"seed": seed}), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            sys.exit(f"an engine failed; see {self._log}")
        return float(answer)


def start_engines(
    stack: ExitStack, arguments: argparse.Namespace, int8: bool
) -> dict[str, list[Worker]]:
    """Each engine, in the settings that are worth trying for it."""
    store = arguments.peers / "models" / arguments.model.resolve().name
    store.mkdir(parents=True, exist_ok=True)

    def start(command: list[Any], **settings: object) -> Worker:
        common = {"model": str(arguments.model), "threads": arguments.threads}
        worker = Worker(stack, command, common | settings, arguments.peers / "engines.log")
        worker.speed(SHORT | {"depth": 8}, 0)  # Waits for its conversion and loading.
        return worker

    llama = [arguments.peers / "llama/bin/python", HERE / "run_llama.py"]
    engines = {
        "reasoning_core": [start([sys.executable, HERE / "run_ours.py"], int8=int8)],
        "llama.cpp": [
            start(llama, int8=int8, flash=flash, store=str(store)) for flash in (False, True)
        ],
    }
    if not int8:
        # With no network, since OpenVINO's tools send telemetry.
        python = ["unshare", "--map-root-user", "--net", arguments.peers / "openvino/bin/python"]
        engines["OpenVINO"] = [start([*python, HERE / "run_openvino.py"], store=str(store))]
    return engines


@dataclass
class Row:
    name: str
    speeds: dict[str, list[float]]  # [engine][round]

    def ratios(self) -> list[float]:
        """In each round, over the faster peer of that round."""
        return [ours / max(peers) for ours, *peers in zip(*self.speeds.values(), strict=True)]


def measure(name: str, engines: dict[str, list[Worker]], rounds: int) -> Row:
    workload = WORKLOADS[name]
    # Trials warm each engine up, and pick its better settings.
    trial = workload | {"steps": 1} if workload["kind"] == "beam" else workload
    best = {
        engine: max(workers, key=lambda worker: max(worker.speed(trial, -seed) for seed in (1, 2)))
        for engine, workers in engines.items()
    }
    row = Row(name, {engine: [] for engine in best})
    for seed in range(1, rounds + 1):
        for engine in list(best)[:: 1 if seed % 2 else -1]:
            row.speeds[engine].append(best[engine].speed(workload, seed))
    return row


def print_row(row: Row) -> None:
    speeds = [f"{median(speeds):.0f}" for speeds in row.speeds.values()]
    ratios = row.ratios()
    summary = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print("|", " | ".join([row.name, *[*speeds, ""][:3], summary]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model's folder")
    parser.add_argument("peers", type=Path, help="holds the environments llama/ and openvino/")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="the workloads whose names contain this")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()

    print("| workload | reasoning_core | llama.cpp | OpenVINO | ratio to the faster peer |")
    print("|---|---|---|---|---|")
    rows = []
    for int8 in (False, True):
        names = [
            name for name in WORKLOADS if arguments.only in name and (name == INT8_ROW) == int8
        ]
        with ExitStack() as stack:
            engines = start_engines(stack, arguments, int8) if names else {}
            for name in names:
                rows.append(measure(name, engines, arguments.rounds))
                print_row(rows[-1])
    if arguments.chart:
        medians = {
            row.name: {name: median(speeds) for name, speeds in row.speeds.items()} for row in rows
        }
        write_chart(arguments.chart, medians)


if __name__ == "__main__":
    main()
