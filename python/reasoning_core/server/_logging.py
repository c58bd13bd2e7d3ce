"""The log of `serve`. Warnings and errors go to standard error, and the rest to standard output."""

import contextlib
import logging
import os
import queue
import threading
import time

_MOST_WAITING = 10_000
_SECONDS_TO_FLUSH = 1


class _NonBlockingHandler(logging.Handler):
    """A log handler that writes on its own thread.

    If nobody reads the log, the handler drops lines and stalls no request.
    """

    def __init__(self, descriptor: int, levels: range) -> None:
        super().__init__()
        self.addFilter(lambda record: record.levelno in levels)
        self._descriptor = descriptor
        self._lines: queue.Queue[str] = queue.Queue(_MOST_WAITING)
        self._lost = 0
        threading.Thread(target=self._write, name="reasoning-core-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        gap = f"({self._lost} lines of the log were lost)\n" if self._lost else ""
        try:
            self._lines.put_nowait(f"{gap}{self.format(record)}\n")
            self._lost = 0
        except queue.Full:
            self._lost += 1

    def flush(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_FLUSH
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.01)

    def _write(self) -> None:
        # This bypasses sys.stdout and sys.stderr, since the interpreter needs their locks to exit.
        while True:
            data = self._lines.get().encode(errors="backslashreplace")
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(self._descriptor, data) :]
            self._lines.task_done()


def configure(level: str) -> None:
    """Sets up logging at `level`.

    Other packages log only warnings and errors, since their debug lines can hold whole requests.
    """
    number = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(name)s: %(message)s",
        level=max(number, logging.WARNING),
        handlers=[
            _NonBlockingHandler(1, range(logging.WARNING)),
            _NonBlockingHandler(2, range(logging.WARNING, logging.CRITICAL + 1)),
        ],
        force=True,
    )
    logging.getLogger("reasoning_core").setLevel(number)
