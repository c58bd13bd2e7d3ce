"""Times a vote of 8 on real problems, from the prompt to the answer, in each engine in 4 bits.

The engines take turns at each problem. Each samples its own replies, so their lengths differ, and
the table gives the tokens beside the seconds.
"""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from engines import PEERS, Engines, Worker
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from reasoning_core import search
from reasoning_core._eval.problems import Problem

sys.path.append(str(Path(__file__).parents[1] / "reasoning"))
import problems

SAMPLES = 8
# Without a top-k, llama.cpp would sort the whole vocabulary for each token.
SAMPLING = {"temperature": 0.6, "top_p": 0.95, "top_k": 50, "seed": 0}
# A peer's settings are chosen at about the depth of a vote's middle step.
TRIAL = {"kind": "decode_apart", "depth": 640, "branches": SAMPLES, "tokens": 12, "seed": 0}
OURS = {"ours, governors off": {"governed": False}, "ours, governors on": {"governed": True}}

Outcome = dict[str, Any]


def fastest(workers: list[Worker]) -> Worker:
    """Ends all the workers but the fastest, since each holds the weights."""
    speeds = {worker: worker.ask(TRIAL) for worker in workers}
    best = max(speeds, key=speeds.__getitem__)
    for worker, speed in speeds.items():
        print(f"{worker.label}: {speed:.1f} tokens a second", file=sys.stderr)
        if worker is not best:
            worker.close()
    return best


def start_engines(engines: Engines, peers: list[str]) -> dict[str, Worker]:
    starts: dict[str, Callable[[], list[Worker]]] = {
        "llama.cpp": lambda: [fastest(engines.llama()), fastest(engines.llama(unified=False))],
        "OpenVINO": engines.openvino,
    }
    workers = {peer: fastest(starts[peer]()) for peer in peers}
    return dict.fromkeys(OURS, engines.ours(speculation="auto")) | workers


def commonest_answer(tokenizer: PreTrainedTokenizerBase, replies: list[list[int]]) -> str | None:
    """A reply that was cut off within its thought has no answer."""
    texts = [tokenizer.decode(reply).replace(tokenizer.eos_token, "") for reply in replies]
    said = [text.rpartition("</think>")[2] for text in texts]
    answers = [search.extract_answer(text) for text in said if "<think>" not in text]
    answers = [answer for answer in answers if answer]
    return max(
        answers,
        key=lambda answer: sum(search.same_answer(answer, other) for other in answers),
        default=None,
    )


def vote(
    worker: Worker, tokenizer: PreTrainedTokenizerBase, problem: Problem, options: dict[str, Any]
) -> Outcome:
    prompt = tokenizer.apply_chat_template(
        problem.messages, add_generation_prompt=True, return_dict=False
    )
    end = tokenizer.eos_token_id
    request = {"kind": "vote", "prompt": prompt, "count": SAMPLES, "end": end}
    outcome: Outcome = worker.ask(request | SAMPLING | options)
    replies = outcome.pop("replies")
    if any(end in reply[:-1] for reply in replies):
        sys.exit(f"{worker.label} went on after the end of a reply, which would flatter the others")
    is_right = problem.accepts(commonest_answer(tokenizer, replies))
    return outcome | {"is_right": is_right, "settings": worker.label}


def print_table(rounds: list[dict[str, Outcome]], peers: list[str]) -> None:
    def total(engine: str, key: str) -> float:
        return sum(outcomes[engine][key] for outcomes in rounds)

    peer = min(peers, key=lambda name: total(name, "seconds"))
    print(f"| engine | right, of {len(rounds)} | tokens | seconds | times as fast as {peer} |")
    print("|---" * 5 + "|")
    for engine, first in rounds[0].items():
        seconds = total(engine, "seconds")
        ratios = [outcomes[peer]["seconds"] / outcomes[engine]["seconds"] for outcomes in rounds]
        print(
            f"| {engine} ({first['settings']}) | {total(engine, 'is_right')} "
            f"| {total(engine, 'tokens'):,} | {seconds:,.0f} "
            f"| {total(peer, 'seconds') / seconds:.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |"
        )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the model's folder")
    parser.add_argument("peers", type=Path, help="holds the environments llama/ and openvino/")
    parser.add_argument("out", type=Path, help="a JSON file; the same command resumes")
    problems.add_arguments(parser)
    parser.add_argument("--against", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument("--threads", type=int, default=2)
    parser.set_defaults(count=4)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, clean_up_tokenization_spaces=False)
    rounds = json.loads(arguments.out.read_text()) if arguments.out.exists() else []
    with ExitStack() as stack:
        left = problems.chosen(arguments)[len(rounds) :]
        engines = Engines(stack, arguments.model, "int4", arguments.peers, arguments.threads)
        workers = start_engines(engines, arguments.against) if left else {}
        for problem in left:
            outcomes = {}
            for engine in list(workers)[:: -1 if len(rounds) % 2 else 1]:
                options = {"max_tokens": arguments.max_tokens} | OURS.get(engine, {})
                outcomes[engine] = vote(workers[engine], tokenizer, problem, options)
                print(engine, outcomes[engine], file=sys.stderr)
            rounds.append(outcomes)
            arguments.out.write_text(json.dumps(rounds, indent=1) + "\n")
    print_table(rounds, arguments.against)


if __name__ == "__main__":
    main()
