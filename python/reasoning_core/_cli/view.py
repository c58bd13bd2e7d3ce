"""Formats text and progress for the terminal."""

import re
import sys
import time
from typing import Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID, TextColumn

_SECONDS_BETWEEN_LINES = 30
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Replaces control characters, so that a model's text cannot command the terminal."""
    return _CONTROL.sub("\ufffd", text.replace("\r", ""))


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


class Stages:
    """Shows the progress of named stages, as bars on a terminal or as occasional lines in a log."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        remark = TextColumn("{task.fields[remark]}", markup=False)
        columns = (
            TextColumn("{task.description}", markup=False),
            *Progress.get_default_columns()[1:],
            MofNCompleteColumn(),
            remark,
        )
        self._bars = Progress(*columns, console=console, disable=not console.is_terminal)
        self._tasks: dict[str, TaskID] = {}
        self._printed_at = 0.0

    def __call__(self, stage: str, done: int, total: int, remark: str = "") -> None:
        if stage not in self._tasks:
            self._tasks[stage] = self._bars.add_task(stage, total=total, completed=done, remark="")
            self._printed_at = -_SECONDS_BETWEEN_LINES
        self._bars.update(self._tasks[stage], completed=min(done, total), remark=remark)
        if self._bars.disable and time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES:
            self._printed_at = time.monotonic()
            print(f"{stage}: {done:,} of {total:,} {remark}".rstrip(), file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bars.stop()
