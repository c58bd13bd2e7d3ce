"""A limited time on a GPU: what runs in it is stopped at the deadline, and loses no result."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

Command = Sequence[str | Path]


class Run:
    """Prints each line of the report as it comes, and adds it to `report.md` in `folder`."""

    def __init__(self, folder: Path, seconds: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.failures: list[str] = []
        self._start = time.monotonic()
        self._seconds = seconds
        self._report = folder / "report.md"
        self._report.write_text("")

    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def seconds_left(self) -> float:
        return self._seconds - self.elapsed()

    def say(self, line: str) -> None:
        print(line, flush=True)
        with self._report.open("a", encoding="utf-8") as report:
            report.write(line + "\n")

    def fail(self, what: str, why: str) -> None:
        self.failures.append(what)
        self.say(f"{what}: FAILED, {why}")

    @contextmanager
    def process(self, command: Command, seconds: float, **pipes: Any) -> Iterator[Any]:
        """Starts a process, which is killed with its children after `seconds` or at the end."""
        with subprocess.Popen(command, process_group=0, text=True, **pipes) as process:

            def kill() -> None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

            timer = threading.Timer(min(seconds, self.seconds_left()), kill)
            timer.start()
            try:
                yield process
            finally:
                timer.cancel()
                kill()

    def logged(self, log: str, command: Command, seconds: float) -> tuple[int, str]:
        """Runs a command with its output added to a log, and returns its status and that output."""
        lines = []
        with (
            self.process(command, seconds, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as ran,
            (self.folder / f"{log}.log").open("a", encoding="utf-8", buffering=1) as file,
        ):
            for line in ran.stdout:
                file.write(line)
                lines.append(line)
            return ran.wait(), "".join(lines)


def describe_status(status: int) -> str:
    return "out of time" if status == -signal.SIGKILL else f"with status {status}"
