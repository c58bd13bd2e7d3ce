"""`reasoning-core train-probe`."""

import json
import os
import random
import sys
from pathlib import Path
from typing import Annotated

import typer

from .. import ArgumentError, Error, _specs
from .._eval.layout import Layout
from .._eval.problems import read_problems
from .._value_head import FORMAT
from . import specs
from .arguments import AnswerField, Instruction, Limit, Model, Problems, QuestionFields, Skip
from .loading import Loading, with_loading_options
from .view import Stages, printable


@with_loading_options
def train_probe(
    loading: Loading,
    model: Model,
    problems: Problems,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new file for the head.")],
    question_fields: QuestionFields = None,
    answer_field: AnswerField = None,
    instruction: Instruction = "",
    skip: Skip = 0,
    limit: Limit = None,
    samples: Annotated[int, typer.Option(min=1, max=64, help="Answers to each problem.")] = 4,
    held_out: Annotated[
        float, typer.Option(min=0, max=0.9, help="The share of problems kept to test it on.")
    ] = 0.25,
    layer: Annotated[int, typer.Option(help="Whose hidden state it reads. -1 is the last.")] = -1,
    step: Annotated[str, typer.Option(help="The text that ends a step.")] = "\\n\\n",
    max_tokens: Annotated[int, typer.Option(min=1, help="The most in one answer.")] = 4096,
    temperature: Annotated[float, typer.Option(help="Of the answers.")] = 0.7,
    seed: Annotated[int, typer.Option(help="Fixes the head.")] = 0,
    thinking_budget: specs.Budget = None,
) -> None:
    """Train a value head on a model's right and wrong answers, and test it on other problems."""
    from .._train import value_head

    listed = read_problems(
        problems, Layout(question_fields or (), answer_field, instruction), skip, limit
    )
    chosen = list({problem.key: problem for problem in listed}.values())
    random.Random(seed).shuffle(chosen)
    step = _specs.unescape(step)
    _check_output(out, step)
    options = specs.governing(thinking_budget, None)
    options |= {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    with loading.load(model) as generator, Stages() as stages:
        with generator.tree(chosen[0].messages) as tree:
            tree.root.hidden(layer)  # This reports a wrong layer before any answers are sampled.
        examples, stops = value_head.collect(
            generator,
            chosen,
            samples,
            layer,
            step,
            lambda done: stages("Answering", done, len(chosen)),
            **options,
        )
    tested = round(held_out * len(examples))
    head = value_head.train(examples[tested:])
    stored = {"trained_on": model, "layer": layer, "step": step} | head.to_json()
    landing = None
    if value_head.has_both_verdicts(stops[tested:]):
        landing = value_head.train(stops[tested:])
        stored["landing"] = landing.to_json()
    elif any(stops):
        print(
            "warning: the model's answers were nearly all right or all wrong when it was stopped "
            "early, so the head has not learned when to land a thought",
            file=sys.stderr,
        )
    try:
        out.write_text(json.dumps(FORMAT | stored) + "\n")
    except OSError as error:
        raise Error(f"cannot write {out}: {error.strerror}") from None

    print(printable(f"Trained on {len(examples) - tested:,} problems, and wrote {out}."))
    if tested == 0:
        return
    right = sum(example.correct for problem in examples[:tested] for example in problem)
    print(
        f"On {tested:,} others, with {right:,} of {tested * samples:,} answers right, AUROC (95%):"
    )

    def report(name: str, some: value_head.Examples, score: value_head.Score) -> None:
        print("  {:<28} {:.3f} ({:.3f} to {:.3f})".format(name, *value_head.auroc(some, score)))

    report("the head, at the end", examples[:tested], lambda one: head.logits(one)[-1])
    report("the head, at the first step", examples[:tested], lambda one: head.logits(one)[0])
    report("mean log-probability", examples[:tested], lambda one: one.logprob)
    if landing and any(stops[:tested]):
        report("the head, on stopping early", stops[:tested], lambda one: landing.logits(one)[0])


def _check_output(out: Path, step: str) -> None:
    """Checks the output path and the step, so that neither fails after the long training."""
    if os.path.lexists(out):
        raise ArgumentError(f"{out} exists. Name a new file, or delete it.")
    if not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise ArgumentError(f"cannot write {out}: its folder is missing or read-only")
    if not 1 <= len(step.encode()) <= 64:
        raise ArgumentError("--step must have from 1 to 64 bytes")
