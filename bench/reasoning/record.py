"""Records whole thoughts once, with their signals, probes and hidden states, to tune rules on."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import problems
import records
from recording import hidden_states, probe, think

import reasoning_core as rc
from reasoning_core._eval.problems import Problem

PROBE_SPACING = 64


def record_whole(gen: rc.Generator, problem: Problem, folder: Path) -> None:
    record = think(gen, problem)
    places = range(record.thought_start + PROBE_SPACING, record.thought_end, PROBE_SPACING)
    with ThreadPoolExecutor(8) as threads:
        states = threads.submit(hidden_states, gen, record)
        record.probes = list(threads.map(lambda at: probe(gen, problem, record, at), places))
    np.save(records.hidden_path(folder, record), states.result())
    records.save(folder, record)
    print(record.key, len(record.token_ids), "tokens,", record.answer, record.is_right, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("out", type=Path, help="a folder; the same command resumes")
    problems.add_arguments(parser)
    parser.set_defaults(split="tuning")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    done = {record.key for record in records.load(arguments.out)}
    left = [problem for problem in problems.chosen(arguments) if problem.key not in done]
    with (
        rc.Generator(arguments.model, weights="int4", disk_cache=arguments.out / "kv") as gen,
        ThreadPoolExecutor(32) as threads,
    ):
        list(threads.map(lambda problem: record_whole(gen, problem, arguments.out), left))


if __name__ == "__main__":
    main()
