"""The command's log. Warnings and errors go to standard error, and the rest to standard output."""

import contextlib
import logging
import os
import queue
import threading
import time

_MOST_WAITING = 10_000
_SECONDS_TO_FLUSH = 1


class _Unblocking(logging.Handler):
    """It writes on a thread, so that a log that nobody reads loses lines and stalls no request."""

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
        # Not through sys.stdout or sys.stderr, whose locks the interpreter needs in order to exit.
        while True:
            data = self._lines.get().encode(errors="backslashreplace")
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(self._descriptor, data) :]
            self._lines.task_done()


def configure(level: str) -> None:
    """Other packages log only from warnings up, since their debug lines can hold whole requests."""
    number = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(name)s: %(message)s",
        level=max(number, logging.WARNING),
        handlers=[
            _Unblocking(1, range(logging.WARNING)),
            _Unblocking(2, range(logging.WARNING, logging.CRITICAL + 1)),
        ],
        force=True,
    )
    logging.getLogger("reasoning_core").setLevel(number)
