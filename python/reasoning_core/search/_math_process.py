"""Sends queries to worker processes that run math-verify, and replaces those that time out.

Each namespace has one query in progress at a time, and never waits for another namespace's.
"""

import atexit
import contextlib
import contextvars
import json
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._errors import Error

_MOST_IDLE = 2
_namespace = contextvars.ContextVar("namespace", default="")


class _Worker:
    """One process that runs _math_worker.py. It is started on first use."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, *answers: str) -> Any:
        try:
            if self._process is None or self._process.poll() is not None:
                self._start()
            reply = self._exchange(json.dumps(answers).encode() + b"\n")
        # After Ctrl-C, the pending reply would be mistaken for the next query's.
        except BaseException:
            self.stop()
            raise
        if not reply:
            self.stop()
        return json.loads(reply or "null")

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def _start(self) -> None:
        self.stop()
        command = [sys.executable, "-P", str(Path(__file__).with_name("_math_worker.py"))]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # The worker gets this process's import path, and a fixed hash seed so that SymPy always
            # orders its sets in the same way.
            env=os.environ
            | {
                "PYTHONPATH": os.pathsep.join(str(one) for one in sys.path if one),
                "PYTHONHASHSEED": "0",
            },
            start_new_session=True,
        )
        if self._exchange(b"") != b"true\n":
            raise Error(f"math-verify does not work. To see why, run: {' '.join(command)}")

    def _exchange(self, line: bytes) -> bytes:
        process = self._process
        assert process is not None
        assert process.stdin is not None
        assert process.stdout is not None
        process.stdin.write(line)
        process.stdin.flush()
        return process.stdout.readline()


class _Workers:
    """A pool of workers, which keeps a few idle ones for later queries."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Drops all workers, since a child of os.fork() must not share its parent's pipes."""
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._turns = weakref.WeakValueDictionary[str, threading.Semaphore]()

    def ask(self, *answers: str) -> Any:
        """Returns a worker's reply, or None if the worker ran out of time or memory."""
        with self._lock:
            turn = self._turns.setdefault(_namespace.get(), threading.Semaphore())
        with turn:
            with self._lock:
                worker = self._idle.pop() if self._idle else _Worker()
            reply = worker.ask(*answers)
            if reply is not None:
                with self._lock:
                    self._idle.append(worker)
        self.stop_idle(keep=_MOST_IDLE)
        return reply

    def stop_idle(self, keep: int = 0) -> None:
        with self._lock:
            spare, self._idle = self._idle[keep:], self._idle[:keep]
        for worker in spare:
            worker.stop()


@contextlib.contextmanager
def asking_for(namespace: str) -> Iterator[None]:
    """Attributes the queries that are made within the block to a namespace."""
    token = _namespace.set(namespace)
    try:
        yield
    finally:
        _namespace.reset(token)


_workers = _Workers()
ask = _workers.ask
atexit.register(_workers.stop_idle)
os.register_at_fork(after_in_child=_workers.forget)
