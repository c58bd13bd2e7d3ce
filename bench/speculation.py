"""Measures speculation. docs/speculation.md says where the data comes from.

speculation.py replay MODEL TRACES...
speculation.py speed MODEL SVAMP [--draft DRAFT] [--modes ...] [--temperatures ...] [--branches ...]
speculation.py thinking MODEL SVAMP [--draft DRAFT] [--weights WEIGHTS] [--branches ...]
speculation.py useless MODEL SVAMP DRAFT
"""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import reasoning_core as rc

MAX_TOKENS = 320
MOST_THOUGHT_TOKENS = 1024
REPLAY = Path(__file__).parents[1] / "build/native/bench/reasoning-replay"


def replay(arguments):
    with rc.Generator(arguments.model, speculation="off") as gen:
        for path in arguments.traces:
            lines = []
            for trace in json.loads(path.read_text()):
                answer = trace.get("model_answer") or trace["deepseek-reasoner (question)"]
                ids = [gen.tokenize(text) for text in (trace.get("question", ""), answer)]
                lines.append(";".join(" ".join(map(str, part)) for part in ids) + "\n")
            result = subprocess.check_output([REPLAY, "7"], input="".join(lines), text=True)
            print(f"{path.name}: {result}", end="")


def word_problems(path, count):
    """Spread over the file, which has variations of one story side by side."""
    problems = json.loads(path.read_text())
    chosen = problems[:: len(problems) // count][:count]
    texts = [f"{one['Body'].rstrip('.')}. {one['Question']}" for one in chosen]
    return [[{"role": "user", "content": text}] for text in texts]


def loops(answer):
    """It does not end, or a quarter of its tokens finish 16 in a row that it had before."""
    ids = answer.token_ids
    runs = [tuple(ids[end - 16 : end]) for end in range(16, len(ids) + 1)]
    return answer.finish_reason != "eos" or len(runs) - len(set(runs)) > len(ids) / 4


class Tally:
    """One engine's work, from each request's first token to its end."""

    def __init__(self, gen):
        self.gen, self.seconds = gen, []
        self.tokens = self.proposed = self.accepted = 0

    def run(self, prompt, branches, **options):
        with self.gen.tree(prompt) as tree:
            before, start = self.gen.stats(), time.perf_counter()
            answers = tree.root.expand(branches, **options)
            self.seconds.append(time.perf_counter() - start)
        self.tokens += sum(len(answer.token_ids) for answer in answers)
        after = self.gen.stats()
        self.proposed += after.draft_tokens_proposed - before.draft_tokens_proposed
        self.accepted += after.draft_tokens_accepted - before.draft_tokens_accepted
        return [(answer.token_ids, answer.logprobs) for answer in answers]

    def against(self, plain):
        each = [theirs / ours for theirs, ours in zip(plain.seconds, self.seconds, strict=True)]
        steps = self.tokens - self.accepted
        return (
            f"{sum(plain.seconds) / sum(self.seconds):.2f}x "
            f"(median {statistics.median(each):.2f}, {min(each):.2f} to {max(each):.2f}), "
            f"{self.proposed / steps:.2f} guesses and {self.tokens / steps:.2f} tokens a step, "
            f"{self.tokens / sum(self.seconds):.0f} tokens/s"
        )


def compare(engines, prompts, branches, **options):
    """The engines take turns on each prompt, and must agree with the first to the bit."""
    tallies = {name: Tally(gen) for name, gen in engines.items()}
    order = list(tallies.values())
    plain = order[0]
    for prompt in prompts:
        results = [tally.run(prompt, branches, **options) for tally in order]
        assert all(result == results[0] for result in results), "speculation changed the output"
        order = order[1:] + order[:1]
    for name, tally in tallies.items():
        print(f"  {name}: {tally.against(plain)}", flush=True)


def load(arguments, mode, draft=None):
    return rc.Generator(
        arguments.model, speculation=mode, draft=draft, weights=arguments.weights, kv_cache="2GiB"
    )


def speed(arguments):
    prompts = word_problems(arguments.problems, arguments.count)
    for temperature in arguments.temperatures:
        options = {"temperature": temperature, "seed": 1, "max_tokens": MAX_TOKENS}
        with load(arguments, "off") as gen:
            answers = gen.generate_many(prompts, **options)
        kept = [one for one, answer in zip(prompts, answers, strict=True) if not loops(answer)]
        print(f"temperature {temperature}: {len(prompts) - len(kept)} of {len(prompts)} loop")
        for branches in arguments.branches:
            print(f" {branches} at once")
            modes = ["off", *arguments.modes]
            engines = {mode: load(arguments, mode, arguments.draft) for mode in modes}
            compare(engines, kept, branches, **options)


def thinking(arguments):
    """Times a reasoning model's whole replies, sampled as its settings say."""
    prompts = word_problems(arguments.problems, arguments.count)
    for branches in arguments.branches:
        print(f" {branches} at once")
        engines = {mode: load(arguments, mode, arguments.draft) for mode in ("off", "auto")}
        compare(engines, prompts, branches, seed=1, max_tokens=MOST_THOUGHT_TOKENS)


def scrambled(draft, folder):
    """A draft that costs what the real one does and is never right."""
    import torch
    from safetensors.torch import load_file, save_file

    from reasoning_core import _hub

    shutil.copytree(
        _hub.resolve(draft), folder, ignore=shutil.ignore_patterns("training"), dirs_exist_ok=True
    )
    tensors = load_file(folder / "model.safetensors")
    for tensor in tensors.values():
        if tensor.dim() == 2:
            tensor.copy_(tensor[torch.randperm(len(tensor), generator=torch.manual_seed(1))])
    save_file(tensors, folder / "model.safetensors")
    return folder


def useless(arguments):
    """At this temperature the text is noise, so the suffix drafter is useless too."""
    prompts = word_problems(arguments.problems, arguments.count)
    with tempfile.TemporaryDirectory() as folder:
        draft = scrambled(arguments.draft, Path(folder))
        for branches in arguments.branches:
            print(f" {branches} at once")
            engines = {
                "off": load(arguments, "off"),
                "off again, to show the noise": load(arguments, "off"),
                "auto": load(arguments, "auto"),
                "auto with the draft": load(arguments, "auto", draft),
            }
            tokens = max(8, 32 // (1 + branches // 8))  # Short turns, since the machine drifts.
            compare(
                engines,
                prompts,
                branches,
                temperature=5,
                seed=1,
                max_tokens=tokens,
                ignore_eos=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for command in (replay, speed, thinking, useless):
        own = commands.add_parser(command.__name__)
        own.set_defaults(command=command)
        own.add_argument("model")
        if command is replay:
            own.add_argument("traces", type=Path, nargs="+")
            continue
        own.add_argument("problems", type=Path)
        own.add_argument("draft" if command is useless else "--draft")
        own.add_argument("--weights", default="auto")
        own.add_argument("--count", type=int, default=40)
        branches = [1, 4, 16, 64] if command is useless else [1]
        own.add_argument("--branches", type=int, nargs="+", default=branches)
        if command is speed:
            own.add_argument("--modes", nargs="+", default=["suffix"])
            own.add_argument("--temperatures", type=float, nargs="+", default=[0, 0.7])
    arguments = parser.parse_args()
    arguments.command(arguments)


if __name__ == "__main__":
    main()
