"""Waits for the core's runs, on a thread or in an event loop. An interrupt cancels the runs."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from . import _core

if TYPE_CHECKING:
    import asyncio

    import numpy
    from numpy.typing import NDArray

# A wait is cut into slices, since Python sees Ctrl-C only between calls into the core.
_SLICE_MILLISECONDS = 100


@contextmanager
def _cancelling_on_error(runs: Sequence[_core.Run]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for run in runs:
            run.cancel()
        raise


def wait(
    runs: Sequence[_core.Run],
    tokens: int | None = None,
    on_tick: Callable[[], object] | None = None,
) -> None:
    """Waits until each run has ended or has more than `tokens` tokens.

    It calls `on_tick` after each slice of the wait.
    """
    with _cancelling_on_error(runs):
        for run in runs:
            while not run.wait(_SLICE_MILLISECONDS, tokens):
                if on_tick:
                    on_tick()


def finished(run: _core.Run) -> _core.Run:
    wait([run])
    return run


def floats(query: _core.Run) -> NDArray[numpy.float32]:
    # numpy is imported only when it is needed, because importing it starts threads.
    import numpy

    return numpy.frombuffer(finished(query).value_bytes(), numpy.float32)


class _LoopWaker:
    """Wakes an event loop for all its runs through one pipe, so that no run needs a thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._notifier = _core.Notifier()
        self._keys = itertools.count()
        self._futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self._notifier.fileno(), self._wake)

    def watch(self, run: _core.Run, tokens: int | None) -> asyncio.Future[None]:
        key = next(self._keys)
        run.notify(self._notifier, key, tokens)
        self._futures[key] = self._loop.create_future()
        return self._futures[key]

    def _wake(self) -> None:
        for key in self._notifier.take():
            future = self._futures.pop(key)
            if not future.done():
                future.set_result(None)


# The wakers are keyed by the id of their loop. A loop keeps its waker alive through the reader
# callback, until the loop closes.
_wakers: weakref.WeakValueDictionary[int, _LoopWaker] = weakref.WeakValueDictionary()


async def wait_in_loop(run: _core.Run, tokens: int | None = None) -> None:
    import asyncio

    loop = asyncio.get_running_loop()
    waker = _wakers.get(id(loop))
    if waker is None:
        waker = _wakers[id(loop)] = _LoopWaker(loop)
    with _cancelling_on_error([run]):
        # A stream's next tokens are usually there already, and then the pipe would only cost time.
        await (asyncio.sleep(0) if run.wait(0, tokens) else waker.watch(run, tokens))
