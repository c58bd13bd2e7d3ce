"""The journal, which is a file of one strategy's results with a line for each attempt.

Format 2 is JSON Lines: {"format": "reasoning_core eval", "version": 2, "grader": "...",
"settings": {...}}, and then an object with Outcome's fields for each attempt, in the order they
ended. Format 1 lacks "grader", the setting "answer_tokens", and the last two fields of an Outcome.
"""

import dataclasses
import fcntl
import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from .._errors import ArgumentError, BusyError, StorageError

_FORMAT = "reasoning_core eval"
_VERSION = 2
_DEFAULTS = "governor_defaults"
# This setting numbers the governors' defaults. Raise it when they change, so that results from
# before and after are not averaged. A journal without it has the defaults of release 0.1.0.
GOVERNOR_DEFAULTS = {_DEFAULTS: 2}


@dataclasses.dataclass(frozen=True)
class PathOutcome:
    """The result of one path that a strategy took to its end."""

    answer: str | None
    correct: bool
    finish_reason: str | None
    landed: bool
    cut: bool


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The result of one attempt at a problem."""

    key: str
    """A hash of the question and its answer, so that the order of problems does not matter.

    A repeated attempt has its number appended.
    """
    expected: str
    answer: str | None
    correct: bool
    tokens: int
    tokens_pruned: int
    seconds: float
    """The time since the previous outcome. Problems run together, so only the sum is meaningful."""
    text: str
    finish_reason: str | None = None
    """The finish reason of the path that the strategy chose."""
    paths: list[PathOutcome] | None = None
    """The result of each path. It is None in outcomes that were recorded in format 1."""


def _outcome_from(line: bytes) -> Outcome:
    stored = dict(json.loads(line))
    if stored.get("paths") is not None:
        stored["paths"] = [PathOutcome(**path) for path in stored["paths"]]
    return Outcome(**stored)


class Journal:
    """Opens and locks a journal, and reads the outcomes in it, so that an evaluation can resume."""

    def __init__(self, path: Path, settings: Mapping[str, Any], grader: str) -> None:
        self._path = path
        self._header: dict[str, Any] = {"format": _FORMAT, "version": _VERSION, "grader": grader}
        self._header["settings"] = json.loads(json.dumps(settings))
        # This is false while the file has another header, and so must be rewritten.
        self._is_current = True
        self._has_other_governors = False
        self.outcomes: dict[str, Outcome] = {}
        self.needs_grading = False
        """This is true if another grader judged the outcomes that the file had."""
        self._file = self._open(path)
        try:
            self._read()
        except BaseException:
            self._file.close()
            raise

    def check_can_grow(self) -> None:
        """Raises if new outcomes could not be averaged with those that the file has."""
        if self._has_other_governors:
            raise ArgumentError(
                f"{self._path} has results from a release whose governors had other defaults, so "
                "none can be added to it. Give another --out."
            )

    def add(self, outcome: Outcome) -> None:
        if not self._is_current:
            self._rewrite()
        self._write(dataclasses.asdict(outcome))
        self.outcomes[outcome.key] = outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    @staticmethod
    def _open(path: Path) -> io.FileIO:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = path.open("a+b", buffering=0)
        except OSError as error:
            raise StorageError(f"cannot write {path}: {error.strerror}") from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise BusyError(f"another evaluation is writing {path}") from None
        return file

    def _read(self) -> None:
        self._file.seek(0)
        *lines, torn = self._file.read().split(b"\n")
        try:
            stored: Any = json.loads(lines[0]) if lines else self._header
            is_ours = stored["format"] == _FORMAT and stored["version"] in (1, _VERSION)
            if not is_ours or not (lines or json.dumps(stored).encode().startswith(torn[:30])):
                raise ValueError
            outcomes = [_outcome_from(line) for line in lines[1:] if line.strip()]
            was = dict(stored["settings"])
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise StorageError(
                f"{self._path} is damaged, or is not this release's results. Give another --out."
            ) from None
        if outcomes:
            self._check_settings(was)
        self.outcomes = {outcome.key: outcome for outcome in outcomes}
        self._file.truncate(self._file.tell() - len(torn) if outcomes else 0)
        if outcomes:
            self._is_current = stored == self._header
            self.needs_grading = stored.get("grader") != self._header["grader"]
        else:
            self._write(self._header)

    def _check_settings(self, was: dict[str, Any]) -> None:
        settings = self._header["settings"]
        self._has_other_governors = settings.get(_DEFAULTS) != was.get(_DEFAULTS)
        for name in (one for one in settings | was if one != _DEFAULTS):
            # Format 1 has no answer_tokens, and always cut thoughts off. Its results resume both
            # with 0, which does the same, and with the default.
            is_format_1 = name == "answer_tokens" and name not in was and not settings[name]
            if settings.get(name) != was.get(name) and not is_format_1:
                raise ArgumentError(
                    f"{self._path} has results for {name} {was.get(name)!r}, and now it is "
                    f"{settings.get(name)!r}. Give another --out, or delete that file."
                )

    def _rewrite(self) -> None:
        """Rewrites the file in the current format.

        The old file stays until the new one is whole.
        """
        new = self._path.with_suffix(".partial")
        with self._file:
            self._file = self._open(new)
            self._file.truncate(0)
            for value in (self._header, *map(dataclasses.asdict, self.outcomes.values())):
                self._write(value)
            os.fsync(self._file.fileno())
            new.replace(self._path)
        self._is_current = True

    def _write(self, value: object) -> None:
        line = json.dumps(value).encode() + b"\n"
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise StorageError(f"cannot write {self._path}: {error.strerror}") from None
