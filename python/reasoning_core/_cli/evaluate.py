"""`reasoning-core eval`."""

import contextlib
import functools
import hashlib
import re
import reprlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .. import AnswerProbe, CapacityError, Error, Generator, Options, ValueHead, search
from .._eval.attempts import Attempt, attempts_at, graded_again
from .._eval.journal import GOVERNOR_DEFAULTS, Journal, Outcome
from .._eval.layout import Layout
from .._eval.plot import draw
from .._eval.problems import read_problems
from .._eval.summary import Summary, summarise
from ..search._grading import grader_name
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
    samples: Annotated[int, typer.Option(min=1, max=100_000, help="Attempts at each problem.")] = 1,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most on one path.")] = 4096,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.7,
    top_p: TopP = None,
    seed: Annotated[int, typer.Option(help="Fixes the results.")] = 0,
    thinking_budget: specs.Budget = None,
    answer_tokens: specs.AnswerTokens = None,
    governors: specs.Governors = None,
    concurrency: Annotated[int, typer.Option(min=1, help="Problems searched at once.")] = 32,
    reward_model: specs.Rewards = None,
) -> None:
    """Measure strategies on problems with known answers. Run it again to resume."""
    layout = Layout(question_fields or (), answer_field, instruction)
    attempts = attempts_at(read_problems(problems, layout, skip, limit), samples)
    specs.check_reward_is_used(reward_model, strategies or ())
    sampling: Options = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "seed": seed,
    }
    options = specs.governing(thinking_budget, governors, answer_tokens) | sampling
    settings = {
        "model": model,
        "weights": loading.weights,
        "kv_dtype": loading.kv_dtype,
        **sampling,
        "thinking_budget": thinking_budget,
        "answer_tokens": answer_tokens,
        "governors": governors or [],
    }
    # A setting that is not given stays out, so that journals from before it existed still match.
    settings |= {"adapter": loading.adapter} if loading.adapter else {}
    settings |= {"operands": loading.operands} if loading.operands != "auto" else {}
    if any(isinstance(one, AnswerProbe | ValueHead) for one in options["governors"] or ()):
        settings |= GOVERNOR_DEFAULTS
    summaries = []
    with contextlib.ExitStack() as stack:
        scorers = stack.enter_context(specs.reward_scorers(reward_model, loading))
        named = {spec: specs.strategy(spec, scorers) for spec in strategies or ["sample"]}
        journals = {
            spec: stack.enter_context(
                Journal(
                    out / _file_name(spec),
                    settings
                    | {"strategy": spec, "heads": specs.digests([spec, *(governors or ())])}
                    | ({"reward_model": reward_model} if specs.uses_reward(spec) else {}),
                    grader_name(),
                )
            )
            for spec in named
        }
        load = functools.cache(lambda: stack.enter_context(loading.load(model)))
        stages = stack.enter_context(Stages())
        for spec, journal in journals.items():
            solve = functools.partial(_solve, load, named[spec], concurrency, options)
            _grade_again(journal, attempts, spec)
            _run_missing(journal, attempts, solve, functools.partial(stages, printable(spec)))
            by_problem: dict[str, list[Outcome]] = {}
            for attempt in attempts:
                by_problem.setdefault(attempt.problem.key, []).append(journal.outcomes[attempt.key])
            summaries.append(summarise(spec, list(by_problem.values())))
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
    attempts: Sequence[Attempt],
) -> Iterator[Outcome]:
    if not attempts:
        return
    generator = load()
    # The cache is cleared so that no strategy gains from the one before it.
    generator.clear_cache()
    too_long: list[Outcome] = []

    def on_error(index: int, error: Exception) -> None:
        if not isinstance(error, CapacityError):
            raise error
        start = reprlib.repr(attempts[index].problem.messages[-1].get("content"))
        print(printable(f"warning: {start} counts as wrong: {error}"), file=sys.stderr)
        too_long.append(attempts[index].failure(error))

    last = time.perf_counter()
    for index, result in search.solve_as_completed(
        generator,
        [attempt.problem.messages for attempt in attempts],
        strategy,
        concurrency=concurrency,
        on_error=on_error,
        seeds=[attempt.seed(options["seed"] or 0) for attempt in attempts],
        **options,
    ):
        now = time.perf_counter()
        yield attempts[index].outcome(result, now - last)
        last = now
    yield from too_long


def _grade_again(journal: Journal, attempts: Sequence[Attempt], spec: str) -> None:
    """Grades a journal's outcomes again if another grader judged them.

    One grader then judges everything that is reported together. A note is printed if any outcomes
    were recorded in format 1.
    """
    if journal.needs_grading:
        by_key = {attempt.key: attempt for attempt in attempts}
        journal.outcomes = {key: graded_again(one, by_key) for key, one in journal.outcomes.items()}
    if old := sum(outcome.paths is None for outcome in journal.outcomes.values()):
        note = (
            f"note: {old:,} results of {spec} are from a release that cut long thoughts off and "
            "recorded no paths. To take them afresh, give another --out."
        )
        print(printable(note), file=sys.stderr)


def _run_missing(
    journal: Journal,
    attempts: Sequence[Attempt],
    solve: Callable[[Sequence[Attempt]], Iterator[Outcome]],
    show: Callable[[int, int, str], None],
) -> None:
    """Runs the attempts that the journal lacks, and adds their outcomes to it."""
    known = [journal.outcomes[one.key].correct for one in attempts if one.key in journal.outcomes]
    done, right = len(known), sum(known)
    show(done, len(attempts), f"({right} right)")
    missing = [one for one in attempts if one.key not in journal.outcomes]
    if missing:
        journal.check_can_grow()
    for outcome in solve(missing):
        journal.add(outcome)
        done += 1
        right += outcome.correct
        show(done, len(attempts), f"({right} right)")


def _report(summaries: Sequence[Summary], out: Path) -> None:
    costs = ("tokens each", "seconds each")
    table = Table("strategy", "problems", "accuracy (95%)", *costs, box=None)
    by_path = Table("strategy", "k", "avg@k", "pass@k", "paths", "landed", "cut", box=None)
    by_path.columns[0].overflow = "fold"
    table.columns[0].overflow = "fold"
    for one in summaries:
        table.add_row(
            Text(printable(one.name)),
            f"{one.problems:,}",
            f"{one.accuracy:.1%} ({one.lowest:.1%} to {one.highest:.1%})",
            f"{one.tokens:,.0f} ± {one.tokens_margin:,.0f}",
            f"{one.seconds:.2f}",
        )
        shares = (f"{share:.1%}" for share in (one.avg_at_k, one.pass_at_k))
        counts = (f"{count:,}" for count in (one.paths, one.landed, one.cut))
        by_path.add_row(Text(printable(one.name)), f"{one.k:,}", *shares, *counts)
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table, "", by_path, "")
    try:
        (out / "plot.svg").write_text(draw(summaries), encoding="utf-8")
    except OSError as error:
        raise Error(f"cannot write {out / 'plot.svg'}: {error.strerror}") from None
    print(printable(f"The answers and plot.svg are in {out}. The grader is {grader_name()}."))
