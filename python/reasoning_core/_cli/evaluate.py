"""`reasoning-core eval`."""

import contextlib
import functools
import hashlib
import re
import reprlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .. import CapacityError, Error, Generator, Options, search
from .._eval.journal import Journal, Outcome
from .._eval.problems import Layout, Problem, read_problems
from .._eval.summary import Summary, draw, summarise
from . import specs
from .arguments import AnswerField, Instruction, Limit, Model, Problems, QuestionFields, Skip, TopP
from .loading import Loading, with_loading_options
from .view import Stages, printable


@with_loading_options
def evaluate(
    loading: Loading,
    model: Model,
    problems: Problems,
    strategies: Annotated[
        list[str] | None,
        typer.Option(
            "--strategy", help=f"{specs.STRATEGY_HELP} Repeat it to compare. Default: sample."
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="A folder for the results and the plot.")] = Path(
        "eval-results"
    ),
    question_fields: QuestionFields = None,
    answer_field: AnswerField = None,
    instruction: Instruction = "",
    skip: Skip = 0,
    limit: Limit = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most on one path.")] = 4096,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.7,
    top_p: TopP = None,
    seed: Annotated[int, typer.Option(help="Fixes the results.")] = 0,
    thinking_budget: specs.Budget = None,
    governors: specs.Governors = None,
    concurrency: Annotated[int, typer.Option(min=1, help="Problems searched at once.")] = 32,
) -> None:
    """Measure strategies on problems with known answers. Run it again to resume."""
    layout = Layout(question_fields or (), answer_field, instruction)
    chosen = read_problems(problems, layout, skip, limit)
    named = {spec: specs.strategy(spec) for spec in strategies or ["sample"]}
    sampling: Options = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "seed": seed,
    }
    options = specs.governing(thinking_budget, governors) | sampling
    settings = {
        "model": model,
        "weights": loading.weights,
        "kv_dtype": loading.kv_dtype,
        **sampling,
        "thinking_budget": thinking_budget,
        "governors": governors or [],
    }
    summaries = []
    with contextlib.ExitStack() as stack:
        journals = {
            spec: stack.enter_context(
                Journal(
                    out / _file_name(spec),
                    settings
                    | {"strategy": spec, "heads": specs.digests([spec, *(governors or ())])},
                )
            )
            for spec in named
        }
        load = functools.cache(lambda: stack.enter_context(loading.load(model)))
        stages = stack.enter_context(Stages())
        for spec, journal in journals.items():
            solve = functools.partial(_solve, load, named[spec], concurrency, options)
            _fill(journal, chosen, solve, functools.partial(stages, printable(spec)))
            summaries.append(summarise(spec, [journal.outcomes[one.key] for one in chosen]))
    _report(summaries, out)


def _file_name(spec: str) -> str:
    plain = re.sub(r"[^a-z0-9]+", "-", spec.lower())[:60].strip("-")
    suffix = (
        "" if plain == spec else "-" + hashlib.sha256(spec.encode(errors="replace")).hexdigest()[:6]
    )
    return f"{plain}{suffix}.jsonl"


def _solve(
    load: Callable[[], Generator],
    strategy: search.Strategy,
    concurrency: int,
    options: Options,
    problems: Sequence[Problem],
) -> Iterator[Outcome]:
    if not problems:
        return
    generator = load()
    generator.clear_cache()  # So that no strategy gains from the one before it.
    messages = [problem.messages for problem in problems]
    too_long: list[Outcome] = []

    def on_error(index: int, error: Exception) -> None:
        if not isinstance(error, CapacityError):
            raise error
        problem = problems[index]
        start = reprlib.repr(problem.messages[-1].get("content"))
        print(printable(f"warning: {start} counts as wrong: {error}"), file=sys.stderr)
        too_long.append(
            Outcome(problem.key, problem.answer, None, False, 0, 0, 0, f"error: {error}")
        )

    last = time.perf_counter()
    for index, result in search.solve_as_completed(
        generator, messages, strategy, concurrency=concurrency, on_error=on_error, **options
    ):
        problem, now = problems[index], time.perf_counter()
        yield Outcome(
            key=problem.key,
            expected=problem.answer,
            answer=result.answer,
            correct=search.same_answer(problem.answer, result.answer),
            tokens=result.tokens_generated,
            tokens_pruned=result.tokens_pruned,
            seconds=round(now - last, 4),
            text=result.text,
        )
        last = now
    yield from too_long


def _fill(
    journal: Journal,
    problems: Sequence[Problem],
    solve: Callable[[Sequence[Problem]], Iterator[Outcome]],
    show: Callable[[int, int, str], None],
) -> None:
    """Adds the outcomes that it lacks. A problem that is listed twice is solved once."""
    copies = Counter(problem.key for problem in problems)
    known = [journal.outcomes[one.key].correct for one in problems if one.key in journal.outcomes]
    done, right = len(known), sum(known)
    show(done, len(problems), f"({right} right)")
    left = {one.key: one for one in problems if one.key not in journal.outcomes}
    for outcome in solve(list(left.values())):
        journal.add(outcome)
        done += copies[outcome.key]
        right += copies[outcome.key] * outcome.correct
        show(done, len(problems), f"({right} right)")


def _report(summaries: Sequence[Summary], out: Path) -> None:
    table = Table("strategy", "problems", "accuracy (95%)", "tokens each", "seconds each", box=None)
    table.columns[0].overflow = "fold"
    for one in summaries:
        table.add_row(
            Text(printable(one.name)),
            f"{one.problems:,}",
            f"{one.accuracy:.1%} ({one.lowest:.1%} to {one.highest:.1%})",
            f"{one.tokens:,.0f} ± {one.tokens_margin:,.0f}",
            f"{one.seconds:.2f}",
        )
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)
    try:
        (out / "plot.svg").write_text(draw(summaries), encoding="utf-8")
    except OSError as error:
        raise Error(f"cannot write {out / 'plot.svg'}: {error.strerror}") from None
    print(printable(f"The answers and plot.svg are in {out}."))
