"""Prints the results of evaluate.py as a table, and draws them."""

import argparse
import json
from pathlib import Path
from statistics import fmean

import numpy as np

from reasoning_core._eval.journal import Outcome
from reasoning_core._eval.plot import draw
from reasoning_core._eval.summary import summarise

RESAMPLES = 10_000


def paired_intervals(outcomes: np.ndarray, plain: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns 95% bootstrap intervals for the change in tokens, and in accuracy, from plain's."""
    draws = np.random.default_rng(0).integers(len(plain), size=(RESAMPLES, len(plain)))
    ours, theirs = outcomes[draws].mean(1), plain[draws].mean(1)
    changes = ours[:, 0] / theirs[:, 0] - 1, ours[:, 1] - theirs[:, 1]
    return tuple(np.percentile(change, [2.5, 97.5]) for change in changes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    plain = np.array(results["plain"]["outcomes"], float)
    token_seconds = results["plain"]["seconds"] / plain[:, 0].sum()
    print("| method | accuracy | points against plain | tokens | against plain | seconds |")
    print("|---|---|---|---|---|---|")
    summaries = []
    for name, result in results.items():
        outcomes = np.array(result["outcomes"], float)
        seconds = (result["seconds"] or token_seconds * outcomes[:, 0].sum()) / len(outcomes)
        attempts = [
            [Outcome("", "", None, is_right, tokens, 0, seconds, "", None, [])]
            for tokens, is_right in result["outcomes"]
        ]
        label = name if result["seconds"] else f"{name} (time estimated)"
        summaries.append(one := summarise(label, attempts))
        tokens, points = paired_intervals(outcomes, plain)
        gain = 100 * (one.accuracy - fmean(plain[:, 1]))
        cells = [
            name,
            f"{one.accuracy:.1%} ({100 * one.lowest:.0f} to {100 * one.highest:.0f})",
            f"{gain:+.1f} ({100 * points[0]:+.0f} to {100 * points[1]:+.0f})",
            f"{one.tokens:,.0f}",
            f"{one.tokens / fmean(plain[:, 0]) - 1:+.0%} ({100 * tokens[0]:+.0f} to "
            f"{100 * tokens[1]:+.0f})",
            f"{seconds:.1f}" + ("" if result["seconds"] else ", estimated"),
        ]
        print("|", " | ".join(cells), "|")
    if arguments.plot:
        arguments.plot.write_text(draw(summaries))


if __name__ == "__main__":
    main()
