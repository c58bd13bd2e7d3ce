"""How often a real model ends its answer, and is right, after its thought is cut short."""

import argparse
import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import reasoning_core as rc
from reasoning_core import search
from reasoning_core._eval.layout import Layout
from reasoning_core._eval.problems import Problem, read_problems
from reasoning_core._specs import unescape


def report(wrap_up: str | None, problems: list[Problem], ends: list[rc.Node]) -> None:
    ended = [end.finish_reason == "eos" for end in ends]
    right = sum(
        has_ended and problem.accepts(search.extract_answer(end.path_answer))
        for has_ended, problem, end in zip(ended, problems, ends, strict=True)
    )
    tokens = statistics.fmean(len(end.token_ids) - len(end.forced_indices) for end in ends)
    print(
        f"wrap_up={wrap_up!r}: of {len(ends)}, {sum(ended)} ended and {right} ended right; "
        f"{tokens:.0f} tokens an answer",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("problems", type=Path, help="a file that `eval` can read")
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--limit", type=int, default=24)
    parser.add_argument("--budget", type=int, default=128)
    parser.add_argument("--max-tokens", type=int, default=400)
    parser.add_argument(
        "--wrap-up", action="append", type=unescape, help="default: the engine's own, and none"
    )
    parser.add_argument("--weights", default="int8")
    parser.add_argument(
        "--template", type=json.loads, help="the chat template's arguments, as JSON"
    )
    arguments = parser.parse_args()
    problems = read_problems(arguments.problems, Layout(), arguments.skip, arguments.limit)
    wrap_ups = arguments.wrap_up or [None, ""]
    with (
        rc.Generator(arguments.model, weights=arguments.weights) as gen,
        ThreadPoolExecutor(len(problems) * len(wrap_ups)) as threads,
    ):

        def think(problem: Problem) -> rc.Node:
            """All wordings share it. Each path has the bits that a plain request would have."""
            tree = gen.tree(problem.messages, seed=0, chat_template_kwargs=arguments.template)
            return tree.root.expand(max_tokens=arguments.budget)[0]

        def answer(thought: rc.Node, wrap_up: str | None) -> rc.Node:
            if thought.finish_reason == "eos":
                return thought
            thinking = rc.Thinking(arguments.budget, wrap_up=wrap_up)
            left = arguments.max_tokens - arguments.budget
            return thought.expand(thinking=thinking, max_tokens=left)[0]

        thoughts = list(threads.map(think, problems))
        answers = [threads.map(answer, thoughts, [one] * len(thoughts)) for one in wrap_ups]
        for wrap_up, ends in zip(wrap_ups, answers, strict=True):
            report(wrap_up, problems, list(ends))


if __name__ == "__main__":
    main()
