"""Reads a simulation's machine and its requests."""

import csv
import dataclasses
import json
import math
import os
import random
import re
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .. import _checks
from .._errors import ArgumentError
from .._files import read_user_file

MAX_TOKENS = 2**24
MAX_REQUESTS = 1_000_000
_WITH_THOUSANDS = r"[1-9][0-9]{0,2}(?:,[0-9]{3})+"


@dataclasses.dataclass(frozen=True)
class Machine:
    """A simulated machine, whose rates and memory are those of all its GPUs together.

    Its rates are those that an engine reaches, and not the hardware's peaks.
    """

    flops_per_second: float
    bytes_per_second: float
    kv_bytes: float
    step_seconds: float = 0
    host_bytes: float = 0
    host_bytes_per_second: float = 25e9
    disk_bytes: float = 0
    disk_bytes_per_second: float = 2e9
    remote_bytes: float = 0
    """The capacity that each worker adds to the remote store, which all workers share."""
    remote_bytes_per_second: float = 10e9
    remote_seconds: float = 0
    fabric_bytes_per_second: float = 0
    """The limit on the bandwidth of all the workers' links together. With 0 there is no limit."""
    gpus: float = 1
    peer_bytes_per_second: float = 300e9
    """The rate at which one GPU reads the others' shares of some activations."""
    exchange_seconds: float = 10e-6
    """The time that the GPUs wait for one another in each such exchange."""


# These figures are assumed, not measured. They are half of the peak arithmetic, three quarters of
# the peak bandwidth, and 25 GB/s over each GPU's bus.
_EIGHT_GPUS = Machine(4000e12, 20e12, 500e9, 1e-3, 1000e9, 200e9, gpus=8)
MACHINES = {
    "h100": Machine(500e12, 2.5e12, 55e9, 1e-3, 128e9, 25e9),
    "8xh100": _EIGHT_GPUS,
    # This machine adds local disks, and a terabyte for a shared store over a 400 Gb/s link.
    "8xh100-cluster": dataclasses.replace(
        _EIGHT_GPUS,
        disk_bytes=4e12,
        disk_bytes_per_second=20e9,
        remote_bytes=1000e9,
        remote_bytes_per_second=40e9,
        remote_seconds=2e-4,
    ),
}
# This is the memory of all the GPUs of each of those machines.
GPU_BYTES = {"h100": 80e9, "8xh100": 640e9, "8xh100-cluster": 640e9}


class Request(NamedTuple):
    arrival: float
    prompt_tokens: int
    output_tokens: int
    blocks: Sequence[int] = ()


def _read(path: str, expected: str) -> str:
    file = Path(path).expanduser()
    if not os.path.lexists(file):
        raise ArgumentError(f"expected {expected}, got {path!r}: No such file or directory")
    return read_user_file(file)


def _json_object(text: str, where: str) -> dict[str, object]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ArgumentError(f"{where} must be a JSON object")
    return value


def _amount(name: str, value: object, above_zero: bool = False) -> float:
    number = _checks.real(name, value)
    if not math.isfinite(number) or number < 0 or (above_zero and number == 0):
        raise ArgumentError(
            f"{name} must be {'above' if above_zero else 'at least'} 0, got {value}"
        )
    return number


def read_machine(name: str) -> Machine:
    """Returns the machine that MACHINES has under `name`, or else reads the JSON file `name`.

    The file has Machine's fields. A number of bytes may be text such as "2GiB".
    """
    if name.lower() in MACHINES:
        return MACHINES[name.lower()]
    given = _json_object(_read(name, f"a machine ({', '.join(MACHINES)}) or a JSON file"), name)
    fields = {field.name: field.default for field in dataclasses.fields(Machine)}
    if unknown := given.keys() - fields.keys():
        raise ArgumentError(f"{name} has {min(unknown)!r}, but its keys are {', '.join(fields)}")
    values = {}
    for key, default in fields.items():
        value = given.get(key, default)
        if value is dataclasses.MISSING:
            raise ArgumentError(f"{name} lacks {key}")
        if isinstance(value, str) and "bytes" in key:
            value = _checks.size(key, value)
        is_needed = default != 0 and not key.endswith("_seconds")
        values[key] = _amount(f"{key} in {name}", value, above_zero=is_needed)
    if values["gpus"] % 1:
        raise ArgumentError(f"gpus in {name} must be a whole number, got {given['gpus']}")
    return Machine(**values)


def _tokens(name: str, value: object) -> int:
    return _checks.integer(name, value, range(1, MAX_TOKENS + 1))


def _check_thousands(path: str, lines: list[str]) -> None:
    """Refuses a file in which a comma may either mark thousands or separate columns.

    Split at its comma, 1,024 would be read as the length 1 with the weight 24.
    """
    rows = [line.strip() for line in lines]
    has_two_columns = any(re.match(r"\"?[A-Za-z][^,]*,\W*[A-Za-z]", row) for row in rows)
    # A row such as 4096,120 or 64,0.5 shows that the comma does separate two columns.
    has_two_columns |= any(
        re.fullmatch(r"\d+, *[^,]+", row) and not re.fullmatch(_WITH_THOUSANDS, row) for row in rows
    )
    pattern = rf"{_WITH_THOUSANDS},[^,]+" if has_two_columns else rf"{_WITH_THOUSANDS}(,[^,]*)?"
    for number, row in enumerate(rows, 1):
        if re.fullmatch(rf"{pattern}|\d{{1,3}},0\d\d", row):
            raise ArgumentError(
                f"{path}, line {number}: the comma in {reprlib.repr(row)} may mark thousands or "
                "start another column. Write lengths without a thousands mark, and put the header "
                "length,probability over two columns."
            )


def _histogram(path: str) -> tuple[list[int], list[float]]:
    lines = _read(path, "a length, LOW-HIGH, or a CSV file").splitlines()
    delimiter = next((mark for mark in "\t;" if any(mark in line for line in lines[:2])), ",")
    if delimiter == ",":
        _check_thousands(path, lines)
    lengths: list[int] = []
    weights: list[float] = []
    columns = 0
    for number, row in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1):
        cells = [cell.strip() for cell in row if cell.strip()]
        if not cells or cells[0][0] == "#" or (not lengths and cells[0][0].isalpha()):
            continue  # The row is blank, a comment or the header.
        columns = columns or len(cells)
        # Where semicolons separate the columns, a comma is the decimal mark.
        if delimiter != ";" and re.fullmatch(_WITH_THOUSANDS, cells[0]):
            cells[0] = cells[0].replace(",", "")
        try:
            if len(cells) != columns or not re.fullmatch(r"[0-9]{1,12}([.,]0)?", cells[0]):
                raise ValueError(f"got {reprlib.repr(row)}")
            lengths.append(_tokens("the length", int(float(cells[0].replace(",", ".")))))
            weight = float(cells[1].replace(",", ".")) if columns > 1 else 1
            weights.append(_amount("the probability", weight))
        except ValueError as error:
            raise ArgumentError(
                f"{path}, line {number}: expected a whole length and then, on every line or on "
                f"none, its probability: {error}"
            ) from None
    if not 0 < sum(weights) < math.inf:
        raise ArgumentError(f"{path} has no length with a probability above 0")
    return lengths, weights


def draw_lengths(source: str, count: int, generator: random.Random) -> list[int]:
    """Draws `count` lengths from `source`.

    The source is "N", a uniform range "LOW-HIGH", or a CSV file of lengths and their probabilities.
    """
    plain = re.sub(rf"\b{_WITH_THOUSANDS}\b", lambda number: number[0].replace(",", ""), source)
    if match := re.fullmatch(r"([0-9]{1,12})(?:-([0-9]{1,12}))?", plain):
        low, high = sorted(_tokens("a length", int(end)) for end in match.groups(match[1]))
        return [generator.randint(low, high) for _ in range(count)]
    return generator.choices(*_histogram(source), k=count)


def draw_requests(prompts: str, outputs: str, count: int, seed: int) -> list[Request]:
    """Draws requests with Poisson arrivals, at a mean rate of one a second."""
    generator = random.Random(seed)
    lengths = [draw_lengths(source, count, generator) for source in (prompts, outputs)]
    requests, clock = [], 0.0
    for prompt, output in zip(*lengths, strict=True):
        clock += generator.expovariate(1)
        requests.append(Request(clock, prompt, output))
    return requests


def read_trace(path: str, count: int) -> list[Request]:
    """Reads up to `count` requests from a JSON Lines file.

    Each line has timestamp (in milliseconds), input_length, output_length and perhaps hash_ids.
    """
    requests: list[Request] = []
    block_numbers: dict[int, int] = {}
    for number, line in enumerate(_read(path, "a trace").splitlines(), 1):
        if not line.strip() or len(requests) == count:
            continue
        where = f"{path}, line {number}"
        entry = _json_object(line, where)
        ids = _checks.items(f"{where}: hash_ids", entry.get("hash_ids", []), "a list")
        blocks = [
            _checks.integer(f"{where}: a hash id", id_, range(-(2**64), 2**64)) for id_ in ids
        ]
        requests.append(
            Request(
                _amount(f"{where}: timestamp", entry.get("timestamp")) / 1000,
                _tokens(f"{where}: input_length", entry.get("input_length")),
                _tokens(f"{where}: output_length", entry.get("output_length")),
                [block_numbers.setdefault(block, len(block_numbers)) for block in blocks],
            )
        )
    if not requests:
        raise ArgumentError(f"{path} has no requests")
    start = min(request.arrival for request in requests)
    return sorted(request._replace(arrival=request.arrival - start) for request in requests)
