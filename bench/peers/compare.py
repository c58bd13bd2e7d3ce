"""Runs the same workloads through reasoning_core and its peers, in turn, and prints the ratios."""

import argparse
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from chart import write_chart
from engines import OURS, PEERS, Engines, Worker

Workload = dict[str, Any]

SHORT = {"kind": "decode", "depth": 16, "branches": 1, "tokens": 64}
BRANCHES = {"kind": "decode", "branches": 16, "tokens": 32}
IN_16_BITS = {
    "decode, short context": SHORT,
    "decode at 4,096": SHORT | {"depth": 4096},
    "prefill of 512": {"kind": "prefill", "length": 512},
    "16 branches under 128": BRANCHES | {"depth": 128},
    "16 branches under 2,048": BRANCHES | {"depth": 2048},
    "beam search": {
        "kind": "beam",
        "length": 1000,
        "width": 4,
        "children": 4,
        "steps": 6,
        "tokens": 24,
    },
}
QUANTISED = {
    "prefill of 256": {"kind": "prefill", "length": 256},
    "one branch": SHORT | {"tokens": 32},
    "16 branches under 256": BRANCHES | {"depth": 256, "tokens": 8},
    "16 branches under 4,096": BRANCHES | {"depth": 4096, "tokens": 6},
}
# These rows replace the quantised ones for a model with a recurrent state. Each branch goes through
# a whole page, and so has to fold its state once.
RECURRENT = {
    "one branch": QUANTISED["one branch"],
    "16 branches under 2,048": IN_16_BITS["16 branches under 2,048"],
}
# In this row alone our engine speculates, on a real thought. The peers decode plainly.
THINKING = "thinking, with speculation"
WORKLOADS = {
    "auto": IN_16_BITS,
    "int8": QUANTISED,
    "int4": QUANTISED | {THINKING: QUANTISED["one branch"]},
}
# A deeper prompt takes a large model minutes in each of a peer's settings.
DEEPEST_QUANTISED_TRIAL = 1024


@dataclass
class Row:
    name: str
    speeds: dict[str, list[float]]  # [engine][round]
    settings: dict[str, str]  # [engine]

    def ratios(self) -> list[float]:
        """In each round, over the faster peer of that round."""
        return [ours / max(peers) for ours, *peers in zip(*self.speeds.values(), strict=True)]


def fastest(workers: list[Worker], workload: Workload, weights: str) -> Worker:
    """Warms an engine up, and picks its best settings."""
    trial = workload | {"steps": 1} if workload["kind"] == "beam" else workload
    if weights != "auto" and trial.get("depth", 0) > DEEPEST_QUANTISED_TRIAL and len(workers) > 1:
        trial = trial | {"depth": DEEPEST_QUANTISED_TRIAL}
    # One slow moment can spoil a short trial, so the settings take three turns at those. The large
    # model's prefills and batches last many seconds, so one turn is enough.
    seeds = (-1, -2, -3) if weights == "auto" or trial.get("branches") == 1 else (-1,)
    speeds = [(one.ask(trial | {"seed": seed}), one) for seed in seeds for one in workers]
    return max(speeds, key=lambda pair: pair[0])[1]


def measure(name: str, entrants: dict[str, tuple[Worker, Workload]], rounds: int) -> Row:
    settings = {engine: worker.label for engine, (worker, _) in entrants.items()}
    row = Row(name, {engine: [] for engine in entrants}, settings)
    for seed in range(1, rounds + 1):
        for engine in list(entrants)[:: 1 if seed % 2 else -1]:
            worker, workload = entrants[engine]
            row.speeds[engine].append(worker.ask(workload | {"seed": seed}))
    return row


def print_row(row: Row) -> None:
    cells = [
        f"{median(speeds):.{3 if median(speeds) < 999 else 4}g}"
        + ("" if engine == OURS else f" ({row.settings[engine]})")
        for engine, speeds in row.speeds.items()
    ]
    ratios = row.ratios()
    summary = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print("|", " | ".join([row.name, *cells, summary]), "|", flush=True)


def compare(arguments: argparse.Namespace, weights: str) -> list[Row]:
    model = arguments.model if weights == "auto" else arguments.reasoner
    is_recurrent = "linear_attention" in (model / "config.json").read_text()
    table = RECURRENT if is_recurrent else WORKLOADS[weights]
    workloads = {name: one for name, one in table.items() if arguments.only in name}
    if not workloads:
        return []
    rows = []
    with ExitStack() as stack:
        engines = Engines(stack, model, weights, arguments.peers, arguments.threads)
        starts: dict[str, Callable[[], list[Worker]]] = {
            "llama.cpp": engines.llama,
            "OpenVINO": engines.openvino,
        }
        workers = {OURS: [engines.ours()]} | {peer: starts[peer]() for peer in arguments.against}
        for name, workload in workloads.items():
            entrants = {
                engine: (fastest(candidates, workload, weights), workload)
                for engine, candidates in workers.items()
            }
            if name == THINKING:
                entrants[OURS] = (engines.ours(speculation="auto"), {"kind": "think"})
            title = name if weights == "auto" else f"{weights}, {name}"
            rows.append(measure(title, entrants, arguments.rounds))
            print_row(rows[-1])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the folder of the model for the 16-bit rows")
    parser.add_argument("reasoner", type=Path, help="that of the model for int8 and int4")
    parser.add_argument("peers", type=Path, help="holds the environments llama/ and openvino/")
    parser.add_argument("--weights", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--against", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="the workloads whose names contain this")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()

    columns = ["workload", OURS, *arguments.against, "ratio to the faster peer"]
    print("|", " | ".join(columns), "|")
    print("|---" * len(columns) + "|")
    rows = [row for weights in arguments.weights for row in compare(arguments, weights)]
    if arguments.chart:
        medians = {
            row.name: {name: median(speeds) for name, speeds in row.speeds.items()} for row in rows
        }
        write_chart(arguments.chart, medians)


if __name__ == "__main__":
    main()
