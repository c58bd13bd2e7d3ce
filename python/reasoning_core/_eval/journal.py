"""One strategy's results, as a file that grows by a line for each problem.

Format 1 is JSON Lines: {"format": "reasoning_core eval", "version": 1, "settings": {...}}, and then
an object with Outcome's fields for each problem, in the order they ended.
"""

import dataclasses
import fcntl
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from .._errors import ArgumentError, BusyError, StorageError

_FORMAT = {"format": "reasoning_core eval", "version": 1}


@dataclasses.dataclass(frozen=True)
class Outcome:
    key: str
    """Of the question and its answer, so that the problems' order does not matter."""
    expected: str
    answer: str | None
    correct: bool
    tokens: int
    tokens_pruned: int
    seconds: float
    """Since the outcome before it. Problems run together, so only the sum means anything."""
    text: str


class Journal:
    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self._path = path
        self.outcomes: dict[str, Outcome] = {}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            raise StorageError(f"cannot write {path}: {error.strerror}") from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._read(json.loads(json.dumps(settings)))
        except BaseException as error:
            self._file.close()
            if isinstance(error, BlockingIOError):
                raise BusyError(f"another evaluation is writing {path}") from None
            raise

    def add(self, outcome: Outcome) -> None:
        self._write(dataclasses.asdict(outcome))
        self.outcomes[outcome.key] = outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def _read(self, settings: dict[str, Any]) -> None:
        self._file.seek(0)
        *lines, torn = self._file.read().split(b"\n")
        header = _FORMAT | {"settings": settings}
        try:
            stored: Any = json.loads(lines[0]) if lines else header
            is_ours = _FORMAT.items() <= stored.items()
            if not is_ours or not (lines or json.dumps(_FORMAT).encode().startswith(torn[:30])):
                raise ValueError
            outcomes = [Outcome(**json.loads(line)) for line in lines[1:] if line.strip()]
            was = dict(stored["settings"])
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise StorageError(
                f"{self._path} is damaged, or is not this release's results. Give another --out."
            ) from None
        changed = [name for name in settings | was if settings.get(name) != was.get(name)]
        if changed and outcomes:
            name = changed[0]
            raise ArgumentError(
                f"{self._path} has results for {name} {was.get(name)!r}, and now it is "
                f"{settings.get(name)!r}. Give another --out, or delete that file."
            )
        self.outcomes = {outcome.key: outcome for outcome in outcomes}
        self._file.truncate(self._file.tell() - len(torn) if outcomes else 0)
        if not outcomes:
            self._write(header)

    def _write(self, value: object) -> None:
        line = json.dumps(value).encode() + b"\n"
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise StorageError(f"cannot write {self._path}: {error.strerror}") from None
