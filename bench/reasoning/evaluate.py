"""Measures the accuracy, tokens and time of each way to think, on problems that none was tuned on.

To save hours, methods share their samples. A budget or a governor lands the plain thought where it
would have, and a vote and DeepConf draw from one set of samples. That gives the very tokens of a
separate run, but not its time, which is then estimated from the tokens.
"""

import argparse
import dataclasses
import functools
import json
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import problems
import recording
import records
import rules
from records import Record
from rules import Stop
from shared_samples import SharedSamples

import reasoning_core as rc
from reasoning_core import search
from reasoning_core._eval.problems import Problem

VOTE = search.Vote(5)
DEEPCONF = search.DeepConf(5, warmup=3, batch=2)
BEAM = search.Beam(2, 2)
BEAMS_AT_ONCE = 15  # Each has four paths, so a step has as many rows as in the plain run.
GOVERNORS = (rc.LoopGovernor(), rc.AnswerProbe(), rc.ConfidenceGovernor())

Outcome = tuple[int, bool]  # These are a problem's tokens, and whether its answer was right.


@dataclasses.dataclass
class Result:
    outcomes: list[Outcome]
    seconds: float | None = None  # This is for all the problems together, if it was measured.


class Methods:
    def __init__(self, gen: rc.Generator, chosen: list[Problem], folder: Path, head: Path) -> None:
        self._gen, self._problems, self._folder, self._head = gen, chosen, folder, head
        self._samples = {(one.key, one.index): one for one in records.load(folder)}
        self._landings: dict[tuple[str, int], Outcome] = {}
        self._probe = functools.cache(self._ask)
        earlier = self._samples.get((chosen[0].key, 0))
        if earlier and earlier.prompt_ids != gen.tokenize(chosen[0].messages):
            sys.exit(f"{folder} has other prompts, perhaps with another day's date. Empty it.")

    def by_name(self) -> dict[str, Callable[[], Result]]:
        loop, _, confidence = GOVERNORS
        budgets = {
            f"budget of {tokens}": functools.partial(rules.budget, tokens=tokens)
            for tokens in (128, 256, 512)
        }
        replayed = budgets | {
            "loop governor": lambda record: rules.loop(record, loop),
            "confidence governor": lambda record: rules.confidence(record, confidence),
            "answer probe": self._stop_by_probe,
            "value head": self._stop_by_head,
        }
        return {
            "plain": self._plain,
            "loop, probe and confidence": self._governed,
            **{name: functools.partial(self._replayed, rule) for name, rule in replayed.items()},
            "vote of 5": lambda: self._sampled(VOTE),
            "DeepConf of 5": lambda: self._sampled(DEEPCONF),
            "beam of 2 by 2": self._beam,
        }

    def _sample(
        self, problem: Problem, index: int = 0, governors: Sequence[rc.Governor] = ()
    ) -> Record:
        if governors:
            return recording.think(self._gen, problem, index, governors)
        if (problem.key, index) not in self._samples:
            self._samples[problem.key, index] = recording.think(self._gen, problem, index)
            records.save(self._folder, self._samples[problem.key, index])
        return self._samples[problem.key, index]

    def _plain(self) -> Result:
        if self._samples:
            sys.exit(
                f"the plain run was interrupted, and must be timed whole: empty {self._folder}"
            )
        return _timed(lambda problem: _outcome(self._sample(problem)), self._problems)

    def _governed(self) -> Result:
        """Runs the governors for real, and checks that their replay stops at the same tokens."""
        governed: dict[str, Record] = {}

        def run(problem: Problem) -> Outcome:
            governed[problem.key] = recording.think(self._gen, problem, 0, GOVERNORS, is_cold=True)
            return _outcome(governed[problem.key])

        def with_probes(problem: Problem) -> Outcome:
            plain, real = self._sample(problem), governed[problem.key]
            loop, _, confidence = GOVERNORS
            others = rules.loop(plain, loop), rules.confidence(plain, confidence)
            stop = rules.earliest(self._stop_by_probe(plain), *others)
            if real.thought_end == (stop.at or plain.thought_end):
                self._landings[problem.key, real.thought_end] = _outcome(real)
            else:
                print(f"{problem.key} stopped at {real.thought_end}, and its replay at {stop.at}")
            return len(real.token_ids) + stop.probe_tokens, real.is_right

        seconds = _timed(run, self._problems).seconds
        return Result(_timed(with_probes, self._problems).outcomes, seconds)

    def _ask(self, record: Record, at: int) -> records.Probe:
        problem = next(one for one in self._problems if one.key == record.key)
        return recording.probe(self._gen, problem, record, at)

    def _stop_by_probe(self, record: Record) -> Stop:
        return rules.answer_probe(record, rc.AnswerProbe(), lambda at: self._probe(record, at))

    def _stop_by_head(self, record: Record) -> Stop:
        head = json.loads(self._head.read_text())["landing"]
        states = recording.hidden_states(self._gen, record)
        values = [1 / (1 + np.exp(-(state @ head["weights"] + head["bias"]))) for state in states]
        return rules.value_head(record, values, rc.ValueHead(self._head)._threshold)

    def _replayed(self, rule: Callable[[Record], Stop]) -> Result:
        def solve(problem: Problem) -> Outcome:
            record = self._sample(problem)
            stop = rule(record)
            if stop.at is None:
                tokens, is_right = _outcome(record)
            else:
                known = self._landings.get((problem.key, stop.at))
                tokens, is_right = known or recording.land(self._gen, problem, record, stop.at)
            return tokens + stop.probe_tokens, is_right

        return Result(_timed(solve, self._problems).outcomes)

    def _sampled(self, strategy: search.Strategy) -> Result:
        def solve(problem: Problem) -> Outcome:
            samples = SharedSamples(functools.partial(self._sample, problem))
            winner = strategy(samples)
            return samples.tokens, winner.is_right

        return Result(_timed(solve, self._problems).outcomes)

    def _beam(self) -> Result:
        """Takes over an hour, so it saves its results after each group of problems."""

        def solve(problem: Problem) -> Outcome:
            options: rc.Options = {"max_tokens": recording.MAX_TOKENS, "seed": 0}
            result = search.solve(self._gen, problem.messages, BEAM, cache_salt="beam", **options)
            return result.tokens_generated, problem.accepts(result.answer)

        outcomes, seconds = [], 0.0
        for first in range(0, len(self._problems), BEAMS_AT_ONCE):
            path = self._folder / f"beam-{first}.json"
            if not path.exists():
                group = _timed(solve, self._problems[first : first + BEAMS_AT_ONCE])
                path.write_text(json.dumps(dataclasses.asdict(group)))
            saved = json.loads(path.read_text())
            outcomes += saved["outcomes"]
            seconds += saved["seconds"]
        return Result(outcomes, seconds)


def _timed(solve: Callable[[Problem], Outcome], chosen: list[Problem]) -> Result:
    """Solves the problems all at once."""
    start = time.perf_counter()
    with ThreadPoolExecutor(len(chosen)) as threads:
        return Result(list(threads.map(solve, chosen)), time.perf_counter() - start)


def _outcome(record: Record) -> Outcome:
    return len(record.token_ids), record.is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("out", type=Path, help="a folder; the same command resumes")
    problems.add_arguments(parser)
    parser.add_argument("--head", type=Path, required=True, help="the file that tune.py wrote")
    parser.add_argument("--without", nargs="+", default=[], help="words of methods to leave out")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    with rc.Generator(arguments.model, weights="int4", disk_cache=arguments.out / "kv") as gen:
        methods = Methods(gen, problems.chosen(arguments), arguments.out, arguments.head)
        for name, measure in methods.by_name().items():
            if name not in results and not any(word in name for word in arguments.without):
                results[name] = dataclasses.asdict(measure())
                path.write_text(json.dumps(results) + "\n")
                print(name, "is done", flush=True)


if __name__ == "__main__":
    main()
