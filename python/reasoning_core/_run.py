"""A run in progress."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, Generic, Self, TypeVar

from . import _core, _waiting
from ._results import Delta, ranks_from

Result = TypeVar("Result")


class Run(Generic[Result]):
    """Sampling that goes on in the background, whether or not it is read.

    Iterate over it, with `for` or `async for`, for its text as it comes. `result()` or `await`
    gives a Node if it came from `start` and a Completion if it came from `stream`. Interrupting
    a wait, by Ctrl-C or by cancelling the task, cancels the run.
    """

    def __init__(
        self, handle: _core.Run, result_so_far: Callable[[_core.Run], Result], is_lazy: bool
    ) -> None:
        self._is_lazy = is_lazy
        self._handle = handle
        self._result_so_far = result_so_far
        self._position = _core.ReadPosition()
        self._drained = False

    @property
    def done(self) -> bool:
        return self._handle.wait(0)

    @property
    def tokens(self) -> int:
        """How many it has so far."""
        return self._handle.tokens()

    async def ended(self) -> None:
        """Waits for the end without making the result, which takes time for each token."""
        await _waiting.wait_in_loop(self._handle)

    def result(self) -> Result:
        """Waits for the end. A run that was cut short returns what it has."""
        _waiting.finished(self._handle).node()  # Raises if the run failed.
        return self._result_so_far(self._handle)

    def snapshot(self) -> Result:
        """The result so far, while the run goes on. As a Node it can be forked like any other."""
        return self._result_so_far(self._handle)

    def land(self) -> None:
        """Closes its thinking at the next token, or as soon as it opens. An answer follows."""
        self._handle.land()

    def cancel(self) -> None:
        """Ends the run now, with the reason `cancelled`. Harmless after its end."""
        self._handle.cancel()

    def _read(self) -> Delta | None:
        text, reasoning, ids, logprobs, top, both, self._drained = self._handle.read(self._position)
        if not (both or ids):
            return None
        ranks = ranks_from(top, self._is_lazy)
        return Delta(
            text, reasoning, ids, logprobs=logprobs, top_logprobs=ranks, text_with_reasoning=both
        )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        while not self._drained:
            _waiting.wait([self._handle], self._position.tokens)
            if delta := self._read():
                return delta
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        while not self._drained:
            await _waiting.wait_in_loop(self._handle, self._position.tokens)
            if delta := self._read():
                return delta
        raise StopAsyncIteration

    def __await__(self) -> Generator[Any, None, Result]:
        yield from self.ended().__await__()
        return self.result()
