"""How often a real model ends its answer, and is right, after its thought is cut short."""

import argparse
import statistics
from pathlib import Path

import reasoning_core as rc
from reasoning_core import search
from reasoning_core._eval.layout import Layout
from reasoning_core._eval.problems import read_problems
from reasoning_core._specs import unescape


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
    arguments = parser.parse_args()
    problems = read_problems(arguments.problems, Layout(), arguments.skip, arguments.limit)
    with rc.Generator(arguments.model, weights="int8") as gen:
        for wrap_up in arguments.wrap_up or [None, ""]:
            outputs = gen.generate_many(
                [problem.messages for problem in problems],
                thinking=rc.Thinking(arguments.budget, wrap_up=wrap_up),
                max_tokens=arguments.max_tokens,
                seed=0,
            )
            ended = [one.finish_reason == "eos" for one in outputs]
            right = sum(
                has_ended and problem.accepts(search.extract_answer(one.text))
                for has_ended, problem, one in zip(ended, problems, outputs, strict=True)
            )
            landed = sum(one.thinking_end == "budget" for one in outputs)
            tokens = statistics.fmean(len(one.token_ids) for one in outputs)
            print(
                f"wrap_up={wrap_up!r}: of {len(outputs)}, {landed} landed, {sum(ended)} ended, "
                f"{right} ended right; {tokens:.0f} tokens each",
                flush=True,
            )


if __name__ == "__main__":
    main()
