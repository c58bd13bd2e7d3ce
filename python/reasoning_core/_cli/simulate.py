"""`reasoning-core simulate`."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

from rich.console import Console
from rich.progress import Progress
from typer import Argument, BadParameter, Option

from .. import StorageError, _core
from .._simulate import chart as charts
from .._simulate import cluster, inputs
from .._simulate.study import POLICIES, SATURATED, Result, Study

_LENGTHS = "N, LOW-HIGH, or a CSV file of length,probability."


def _print_rows(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(" ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)))


def _print_cluster(results: Sequence[cluster.ClusterResult]) -> None:
    head = ["workers", "tiers", "hits", "first-mean", "first-p50", "first-p99", "done-p99"]
    rows = [
        [
            str(result.workers),
            result.tiers,
            f"{result.hit_rate:.1%}",
            f"{result.first_token_mean:,.2f}",
            f"{result.first_token_p50:,.2f}",
            f"{result.first_token_p99:,.2f}",
            f"{result.completion_p99:,.1f}",
        ]
        for result in results
    ]
    _print_rows([head, *rows])
    print(f"\nSimulated. Times are seconds. The best hit rate is {results[0].best_hit_rate:.1%}.")


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[], None]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Simulating", total=total)
        yield lambda: bar.advance(task)


def _print_table(results: Sequence[Result]) -> None:
    times = ["first-p99", "done-p50", "done-p99", "gap-p99"]
    head = ["load", "policy", "tokens/s", "memory", *times, "stalled", "suspended", "recomputed"]
    rows = [head] + [
        [
            charts.load_name(result.load),
            result.policy,
            f"{result.tokens_per_second:,.0f}",
            "-" if result.memory_used is None else f"{result.memory_used:.1%}",
            f"{result.first_token_p99:,.1f}",
            f"{result.completion_p50:,.1f}",
            f"{result.completion_p99:,.1f}",
            f"{result.longest_gap_p99:,.1f}",
            f"{result.stalled:.1%}",
            f"{result.suspensions:,}",
            f"{result.tokens_recomputed:,}",
        ]
        for result in results
    ]
    _print_rows(rows)
    print(
        "\nSimulated. Times are seconds. Memory is the share in use while requests waited for it."
    )


def _as_json(result: Result) -> dict[str, object]:
    fields = dataclasses.asdict(result)
    del fields["memory_timeline"]
    return fields | {"load": None if result.load == SATURATED else result.load}


def simulate(
    config: Annotated[Path, Argument(metavar="CONFIG", help="A model's config.json or folder.")],
    machine: Annotated[str, Option(help=f"{', '.join(inputs.MACHINES)} or a JSON file.")] = "h100",
    prompt_lengths: Annotated[str, Option(help=_LENGTHS)] = "100-2000",
    output_lengths: Annotated[str, Option(help=_LENGTHS)] = "500-16000",
    trace: Annotated[str | None, Option(help="JSON lines, in place of the lengths.")] = None,
    requests: Annotated[
        int | None,
        Option(min=1, max=inputs.MAX_REQUESTS, help="Default: 1,000, or the whole trace."),
    ] = None,
    load: Annotated[
        list[float] | None,
        Option(help="A share of the better baseline's capacity. Default: 0.7, 0.9 and 1.2."),
    ] = None,
    max_tokens: Annotated[
        int, Option(min=1, max=inputs.MAX_TOKENS, help="Cuts outputs, and is what is reserved.")
    ] = 32768,
    namespaces: Annotated[
        int, Option(min=1, max=4096, help="Tenants, which get the requests in turn.")
    ] = 1,
    max_batch: Annotated[int, Option(min=1, max=4096)] = 2048,
    prefill_chunk: Annotated[int, Option(min=1, max=4096)] = 1024,
    workers: Annotated[
        list[int] | None,
        Option(min=1, max=1024, help="Compare the tiers of so many machines. May be repeated."),
    ] = None,
    routing: Annotated[
        Literal["least-loaded", "prefix"], Option(help="How requests reach --workers.")
    ] = "least-loaded",
    speed: Annotated[
        float, Option(help="With --workers: times the trace's rate, or requests a second.")
    ] = 1,
    seed: int = 1,
    chart: Annotated[Path | None, Option(help="Write an SVG chart here.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Compare the scheduler with reserving and with recomputing, or size a cluster."""
    loads = sorted(set(load or [0.7, 0.9, 1.2]))
    if not all(0.01 <= share <= 10 for share in loads):
        raise BadParameter("--load is a share from 0.01 to 10, such as 0.9")
    if workers and (load or chart):
        raise BadParameter("--workers takes --speed in place of --load, and draws no --chart")
    if not 0.001 <= speed <= 1e6 or (not workers and (speed != 1 or routing != "least-loaded")):
        raise BadParameter(
            "--speed is from 0.001 to a million, and it and --routing need --workers"
        )
    if chart and not chart.parent.is_dir():
        raise BadParameter(f"--chart: there is no folder {chart.parent}")
    config_file = os.fsencode(config / "config.json" if config.is_dir() else config)
    _warn_unless_it_fits(config_file, machine)
    if trace is None:
        listed = inputs.draw_requests(prompt_lengths, output_lengths, requests or 1000, seed)
    else:
        listed = inputs.read_trace(trace, requests or inputs.MAX_REQUESTS)
    listed = [one._replace(output_tokens=min(one.output_tokens, max_tokens)) for one in listed]
    study = Study(
        config_file,
        inputs.read_machine(machine),
        listed,
        max_tokens,
        max_batch,
        prefill_chunk,
        namespaces,
    )

    if workers:
        _compare_tiers(study, sorted(set(workers)), routing == "prefix", speed, as_json)
    else:
        _compare_policies(study, loads, chart, as_json)


def _warn_unless_it_fits(config_file: bytes, machine: str) -> None:
    needed = 2 * _core.describe_config(config_file)["parameters"]
    if needed > (memory := inputs.GPU_BYTES.get(machine.lower(), needed)):
        print(
            f"warning: the weights take {needed / 1e9:,.0f} GB in 16 bits, and {machine} has "
            f"{memory / 1e9:.0f} GB, so no such machine could give these figures. Describe a "
            "larger one in a JSON file, and pass it as --machine.",
            file=sys.stderr,
        )


def _compare_tiers(
    study: Study, sizes: Sequence[int], by_prefix: bool, speed: float, as_json: bool
) -> None:
    with _progress(len(sizes) * len(list(cluster.with_each_tier(study.machine)))) as advance:
        results = cluster.run(study, sizes, by_prefix, speed, len(os.sched_getaffinity(0)), advance)
    if as_json:
        print(json.dumps(list(map(dataclasses.asdict, results)), indent=2))
    else:
        _print_cluster(results)


def _compare_policies(
    study: Study, loads: Sequence[float], chart: Path | None, as_json: bool
) -> None:
    with _progress(len(POLICIES) * (1 + len(loads))) as advance:
        results = study.run(loads, len(os.sched_getaffinity(0)), advance)
    results.sort(key=lambda result: result.load)
    if as_json:
        print(json.dumps(list(map(_as_json, results)), indent=2))
    else:
        _print_table(results)
    if chart:
        try:
            chart.write_text(charts.draw(results), encoding="utf-8")
        except OSError as error:
            raise StorageError(f"cannot write {chart}: {error.strerror}") from None
