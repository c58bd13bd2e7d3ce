"""Splits files of problems into a part to tune on and a part to report on."""

import argparse
import itertools
import random
from pathlib import Path

from reasoning_core._eval.layout import Layout
from reasoning_core._eval.problems import Problem, read_problems

USUAL_COUNTS = {"tuning": 48, "held-out": 60}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", type=Path, nargs="+", help="problems, as `eval` reads them")
    parser.add_argument("--split", choices=USUAL_COUNTS, default="held-out")
    parser.add_argument("--count", type=int, help=f"default: {USUAL_COUNTS}")


def chosen(arguments: argparse.Namespace) -> list[Problem]:
    """Takes problems from each file in turn, so a smaller count gives the first of a larger."""
    halves = [_half(path, arguments.split) for path in arguments.files]
    in_turn = itertools.chain.from_iterable(zip(*halves, strict=False))
    return list(itertools.islice(in_turn, arguments.count or USUAL_COUNTS[arguments.split]))


def _half(path: Path, split: str) -> list[Problem]:
    problems = list({problem.key: problem for problem in read_problems(path, Layout())}.values())
    random.Random(0).shuffle(problems)
    middle = len(problems) // 2
    return problems[:middle] if split == "tuning" else problems[middle:]
