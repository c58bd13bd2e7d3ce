"""Compiles grammars for one engine, within limits of time and memory, and caches the results."""

import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict
from pathlib import Path

from . import _core
from ._errors import ArgumentError, Error, missing_extra

_Key = tuple[str, str]  # A cache key is a namespace, including its salt, and the text of a grammar.
_MOST_TEXT_BYTES = 2**18
_TRIAL_SECONDS = 1
_TRIAL_BYTES = 2**27
_LEAST_BYTES = 2**15
_MOST_BYTES = 2**25
_CACHE_BYTES = 2**26
_LONGEST_REASON = 500


class Constraints:
    def __init__(self, engine: _core.Engine) -> None:
        try:
            from llguidance import _lib
        except ModuleNotFoundError as error:
            raise missing_extra("a schema or a grammar", "grammar", error) from None
        self._library = str(_lib.__file__)
        self._compiler = _core.GrammarCompiler(engine, os.fsencode(self._library))
        self._lock = threading.Lock()
        # The cache is keyed by namespace, so that timing tells a tenant nothing about another
        # tenant's schemas. A refused grammar is cached too, as the reason for refusing it, since
        # clients retry.
        self._recent: OrderedDict[_Key, tuple[_core.Constraint | str, int]] = OrderedDict()
        self._bytes = 0
        self._turns = weakref.WeakValueDictionary[str, threading.Semaphore]()

    def of(self, lark: str, namespace: str) -> _core.Constraint:
        """Returns the compiled grammar, from the cache if possible, or raises ArgumentError."""
        if len(lark.encode()) > _MOST_TEXT_BYTES or "\0" in lark:
            raise ArgumentError("a schema or a grammar has at most 256 KiB, and no zero byte")
        key, tenant = (namespace, lark), namespace.partition("\0")[0]
        if (found := self._find(key)) is None:
            with self._lock:
                turn = self._turns.setdefault(tenant, threading.Semaphore())
            # Each namespace compiles one grammar at a time, so it keeps at most one processor busy.
            with turn:
                found = self._find(key) or self._compile(key, tenant)
        if isinstance(found, str):
            raise ArgumentError(f"cannot enforce this schema or grammar: {found}")
        return found

    def _find(self, key: _Key) -> _core.Constraint | str | None:
        with self._lock:
            if key not in self._recent:
                return None
            self._recent.move_to_end(key)
            return self._recent[key][0]

    def _compile(self, key: _Key, tenant: str) -> _core.Constraint | str:
        _, lark = key
        try:
            fitted, size = self._try(lark)
            made: _core.Constraint | str = self._compiler.compile(fitted, tenant, size)
        except ArgumentError as error:
            made, size = str(error)[:_LONGEST_REASON], _LEAST_BYTES
        with self._lock:
            self._recent[key] = made, size + len(lark)
            self._bytes += size + len(lark)
            while self._bytes > _CACHE_BYTES:
                self._bytes -= self._recent.popitem(last=False)[1][1]
        return made

    def _try(self, lark: str) -> tuple[str, int]:
        """Compiles the grammar on trial in a child process, which has limits of time and memory.

        Returns the grammar that this process should compile, and an estimate of its size in bytes.
        """
        script = Path(__file__).with_name("_grammar_trial.py")
        command = [sys.executable, "-I", "-S", script, self._library, _TRIAL_SECONDS, _TRIAL_BYTES]
        done = subprocess.run(list(map(str, command)), input=lark.encode(), capture_output=True)
        if done.returncode == -signal.SIGPROF:
            raise ArgumentError(
                f"it takes more than {_TRIAL_SECONDS} s to compile. Simplify its patterns."
            )
        too_large = ArgumentError(f"it takes more than {_MOST_BYTES >> 20} MiB once it is compiled")
        if done.returncode in (-signal.SIGABRT, -signal.SIGSEGV) or b"MemoryError" in done.stderr:
            raise too_large
        if not done.stdout:
            cause = (
                done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or done.returncode
            )
            raise Error(f"a grammar cannot be tried in a process of its own: {cause}")
        verdict = json.loads(done.stdout)
        if "error" in verdict:
            raise ArgumentError(verdict["error"])
        if verdict["bytes"] > _MOST_BYTES:
            raise too_large
        return verdict["grammar"], max(verdict["bytes"], _LEAST_BYTES)
