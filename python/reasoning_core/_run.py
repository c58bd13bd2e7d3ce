"""The handle through which Python reads, awaits and cancels a run in progress."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from . import _core, _waiting
from ._results import Delta, ToolCallDelta, ranks_from

if TYPE_CHECKING:
    from ._tools.reader import CallReader

Result = TypeVar("Result")


class Run(Generic[Result]):
    """A handle to sampling that continues in the background, whether or not it is read.

    Iterate over a Run, with `for` or `async for`, to get its output in Deltas as it is generated.
    Call `result()`, or `await` the Run, to get the whole result. That is a Node if the run came
    from `Node.start`, and a Completion if it came from `Generator.stream`. Interrupting a wait, by
    Ctrl-C or by cancelling the task, cancels the run.
    """

    def __init__(
        self,
        handle: _core.Run,
        result_so_far: Callable[[_core.Run], Result],
        is_lazy: bool,
        make_reader: Callable[[], CallReader] | None = None,
    ) -> None:
        self._make_reader = make_reader
        self._reader: CallReader | None = None
        self._is_lazy = is_lazy
        self._handle = handle
        self._result_so_far = result_so_far
        self._position = _core.ReadPosition()
        self._drained = False

    @property
    def done(self) -> bool:
        """Whether the run has ended."""
        return self._handle.wait(0)

    @property
    def tokens(self) -> int:
        """The number of tokens that the run has generated so far."""
        return self._handle.tokens()

    async def ended(self) -> None:
        """Waits for the run to end. It skips building the result, which takes time per token."""
        await _waiting.wait_in_loop(self._handle)

    def result(self) -> Result:
        """Waits for the run to end, and returns its result.

        A run that was cut short, as by `cancel`, returns what it had generated. A run that failed
        raises its error.
        """
        # node() raises the run's error if the run failed.
        _waiting.finished(self._handle).node()
        return self._result_so_far(self._handle)

    def snapshot(self) -> Result:
        """Returns the result so far, and lets the run continue.

        If the result is a Node, it can be expanded like any other node.
        """
        return self._result_so_far(self._handle)

    def land(self) -> None:
        """Closes the run's thinking, so that the model goes on to its answer.

        This takes effect at the next token or, if the model is not thinking yet, as soon as its
        thinking opens.
        """
        self._handle.land()

    def cancel(self) -> None:
        """Ends the run now, with the finish reason "cancelled". It is harmless after the end."""
        self._handle.cancel()

    def _read(self) -> Delta | None:
        text, reasoning, ids, logprobs, top, both, markup, self._drained = self._handle.read(
            self._position
        )
        calls: list[ToolCallDelta] = []
        if self._make_reader:
            self._reader = self._reader or self._make_reader()
            text, calls = self._reader.read(markup, is_last=self._drained)
        if not (both or ids or text or calls):
            return None
        ranks = ranks_from(top, self._is_lazy)
        return Delta(
            text,
            reasoning,
            ids,
            logprobs=logprobs,
            top_logprobs=ranks,
            text_with_reasoning=both,
            tool_calls=calls,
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
