"""Tries governors' settings on recorded thoughts, without running the model.

A thought that is stopped counts as right if the last probe before that point was. That is a little
pessimistic, since the model can still finish its work in its answer.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import records
import rules
from recording import HIDDEN_LAYER, STEP
from records import Record
from rules import Stop

import reasoning_core as rc
from reasoning_core import search
from reasoning_core._train import value_head
from reasoning_core._value_head import FORMAT

# A landing's wrap-up and the short answer that follows it take about this many tokens.
LANDING_TOKENS = 130
FOLDS = 4


def is_right_at(record: Record, at: int) -> bool:
    earlier = [probe for probe in record.probes if probe.at <= at]
    return bool(earlier) and earlier[-1].is_right


def report(name: str, thoughts: Sequence[Record], rule: Callable[[Record], Stop]) -> None:
    tokens = right = stopped = 0
    for record in thoughts:
        stop = rule(record)
        tokens += stop.probe_tokens
        tokens += len(record.token_ids) if stop.at is None else stop.at + LANDING_TOKENS
        right += record.is_right if stop.at is None else is_right_at(record, stop.at)
        stopped += stop.at is not None
    saved = 1 - tokens / sum(len(record.token_ids) for record in thoughts)
    print(f"| {name} | {stopped} | {saved:.0%} | {right} |")


def try_budgets_and_loops(thoughts: Sequence[Record]) -> None:
    report("plain", thoughts, lambda _: Stop(None))
    for tokens in (128, 256, 512, 1024):
        report(f"budget {tokens}", thoughts, lambda one, n=tokens: rules.budget(one, n))
    for threshold in (0.5, 0.25, 0.1):
        governor = rc.LoopGovernor(threshold=threshold)
        report(f"loop {threshold}", thoughts, lambda one, g=governor: rules.loop(one, g))


def try_confidence(thoughts: Sequence[Record]) -> None:
    for window, below, trend in itertools.product((128, 256, 512), (0.1, 0.2, 0.3, 0.4), (None, 0)):
        governor = rc.ConfidenceGovernor(
            window=window, entropy_below=below, entropy_trend_below=trend
        )
        name = f"entropy below {below} over {window}" + ("" if trend is None else ", and falling")
        report(name, thoughts, lambda one, g=governor: rules.confidence(one, g))


def try_probes(thoughts: Sequence[Record]) -> None:
    def replay(record: Record, governor: rc.AnswerProbe) -> Stop:
        recorded = {probe.at: probe for probe in record.probes}
        return rules.answer_probe(record, governor, recorded.__getitem__)

    for every, agree, certainty in itertools.product((None, 128, 256), (1, 2, 3), (0, 0.8, 0.95)):
        governor = rc.AnswerProbe(every=every, agree=agree, certainty=certainty)
        name = f"probe every {every}, agree {agree}, certainty {certainty}"
        report(name, thoughts, lambda one, g=governor: replay(one, g))


def try_value_heads(thoughts: Sequence[Record], folder: Path, out: Path) -> None:
    """Judges each thought by a head that was trained on others, and saves one trained on all."""
    steps = {
        record.key: [
            value_head.Example(hidden[None], is_right_at(record, at), 0)
            for at, hidden in zip(
                record.step_ends, np.load(records.hidden_path(folder, record)), strict=True
            )
        ]
        for record in thoughts
    }
    values = {}
    for fold in range(FOLDS):
        tested = list(steps)[fold::FOLDS]
        head = value_head.train([own for key, own in steps.items() if key not in tested])
        for key in tested:
            values[key] = [1 / (1 + np.exp(-head.logits(step)[0])) for step in steps[key]]
    for threshold in (0.9, 0.95, 0.99):
        name = f"value head {threshold}"
        report(name, thoughts, lambda one, t=threshold: rules.value_head(one, values[one.key], t))
    landing = value_head.train(list(steps.values()))
    # Too few thoughts end wrongly to learn their outcome, so that estimate is a constant one half.
    outcome = value_head.Head(np.zeros_like(landing.weights), 0)
    stored = FORMAT | {"layer": HIDDEN_LAYER, "step": STEP, "landing": landing.to_json()}
    out.write_text(json.dumps(stored | outcome.to_json()))


def print_certainties(thoughts: Sequence[Record]) -> None:
    probes = [probe for record in thoughts for probe in record.probes]
    for low, high in itertools.pairwise((0, 0.5, 0.8, 0.95, np.inf)):
        verdicts = [one.is_right for one in probes if low <= rules.certainty_of(one) < high]
        print(f"probes with a certainty from {low}: {sum(verdicts)} of {len(verdicts)} are right")


def print_deepconf_ranks(thoughts: Sequence[Record]) -> None:
    for window in (64, 256, 1024, 2048):
        score = search.DeepConf(window=window)._score
        examples = [[value_head.Example(np.zeros(0), one.is_right, score(one))] for one in thoughts]
        auroc = value_head.auroc(examples, lambda example: example.logprob)
        print("DeepConf's score over {}: AUROC {:.2f} ({:.2f} to {:.2f})".format(window, *auroc))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path, help="the folder that record.py wrote")
    parser.add_argument("--head", type=Path, help="a file to write a value head to")
    arguments = parser.parse_args()
    thoughts = records.load(arguments.records)
    print(f"| rule | thoughts stopped | tokens saved | right, of {len(thoughts)} |")
    print("|---|---|---|---|")
    try_budgets_and_loops(thoughts)
    try_confidence(thoughts)
    try_probes(thoughts)
    if arguments.head:
        try_value_heads(thoughts, arguments.records, arguments.head)
    print_certainties(thoughts)
    print_deepconf_ranks(thoughts)


if __name__ == "__main__":
    main()
