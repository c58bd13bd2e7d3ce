"""Runs a strategy on one problem, or on many in shared batches."""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from collections.abc import Generator as Iteration
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Unpack

from reasoning_core import ArgumentError, Generator, Options, StateError

from ._answers import extract_answer
from ._base import Extract, Problem, Search, Strategy
from ._result import Result
from ._settings import check_counts


def solve(
    gen: Generator,
    problem: Problem,
    strategy: Strategy,
    *,
    extract: Extract = extract_answer,
    **options: Unpack[Options],
) -> Result:
    """Runs a strategy on `problem`, which is a user's message, a list of messages or token ids.

    `extract` finds the answer in a path's text, and `max_tokens` is for each whole path.
    """
    _check_strategy(strategy)
    return Search(gen, problem, extract=extract, **options).run(strategy)


def solve_many(
    gen: Generator,
    problems: Iterable[Problem],
    strategy: Strategy,
    *,
    concurrency: int = 32,
    extract: Extract = extract_answer,
    **options: Unpack[Options],
) -> list[Result]:
    """Returns the result of `solve` for each problem, in order.

    Up to `concurrency` searches run at once, each on a thread.
    """
    results = dict(
        solve_as_completed(
            gen, problems, strategy, concurrency=concurrency, extract=extract, **options
        )
    )
    return [results[index] for index in range(len(results))]


def solve_as_completed(
    gen: Generator,
    problems: Iterable[Problem],
    strategy: Strategy,
    *,
    concurrency: int = 32,
    extract: Extract = extract_answer,
    on_error: Callable[[int, Exception], object] | None = None,
    seeds: Sequence[int] | None = None,
    **options: Unpack[Options],
) -> Iteration[tuple[int, Result], None, None]:
    """Yields each problem's index and result, in the order in which the searches finish.

    Leaving the iteration early closes the open searches. So does an error in any search, unless
    `on_error` is given, which is then called with the problem's index and the error. `seeds` has a
    seed for each problem, and takes the place of `seed`.
    """
    _check_strategy(strategy)
    check_counts(concurrency=concurrency)
    if isinstance(problems, str):
        raise ArgumentError("problems must be a list. For one problem, call solve().")
    if seeds is not None:
        problems = list(problems)
        if len(problems) != len(seeds):
            raise ArgumentError(f"there are {len(seeds)} seeds for {len(problems)} problems")
    searching: set[Search] = set()
    abandoned = threading.Event()

    def work(index: int, problem: Problem) -> Result:
        own = options if seeds is None else options | {"seed": seeds[index]}
        search = Search(gen, problem, extract=extract, **own)
        searching.add(search)
        try:
            if abandoned.is_set():
                search.tree.close()
                raise StateError("the searches were abandoned")
            return search.run(strategy)
        finally:
            searching.discard(search)

    waiting = enumerate(problems)
    threads = ThreadPoolExecutor(concurrency)
    running: dict[Future[Result], int] = {}
    try:
        while True:
            for index, problem in itertools.islice(waiting, concurrency - len(running)):
                running[threads.submit(work, index, problem)] = index
            if not running:
                return
            done, _ = wait(running, return_when=FIRST_COMPLETED)
            # Results are yielded before errors are raised, so that a failure loses no result.
            for future in sorted(done, key=lambda future: future.exception() is not None):
                index, error = running.pop(future), future.exception()
                if error is None:
                    yield index, future.result()
                elif on_error and isinstance(error, Exception):
                    on_error(index, error)
                else:
                    error.add_note(f"in the search for the problem at index {index}")
                    raise error
    finally:
        abandoned.set()
        for search in searching.copy():
            search.tree.close()
        threads.shutdown(wait=False)


def _check_strategy(strategy: object) -> None:
    if isinstance(strategy, type) or not callable(strategy):
        raise ArgumentError(f"strategy must be such as search.Vote(n=8), got {strategy!r}")
