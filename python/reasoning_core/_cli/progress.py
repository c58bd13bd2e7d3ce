"""Shows a command's progress, redrawn on a terminal or as an occasional line in a log."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

_SECONDS_BETWEEN_LINES = 5


@contextlib.contextmanager
def showing(
    console: Console, status: Callable[[], str], picture: Callable[[], list[Text]]
) -> Iterator[None]:
    """Shows progress while the block runs.

    A terminal gets the status line below as many of the picture's last lines as fit. Without a
    terminal, only the status is printed, every few seconds.
    """
    if console.is_terminal:

        def screen() -> Group:
            line = Text(status(), "bold", no_wrap=True, overflow="ellipsis")
            return Group(*[*picture(), line][1 - console.height :])

        with Live(console=console, get_renderable=screen, refresh_per_second=5, transient=True):
            yield
        return
    done = threading.Event()

    def report() -> None:
        while not done.wait(_SECONDS_BETWEEN_LINES):
            print(status(), file=sys.stderr, flush=True)

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()
