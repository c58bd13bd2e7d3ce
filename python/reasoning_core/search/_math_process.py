"""Asks the process that runs math-verify, and starts another when its time limit has ended it."""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from .._errors import Error


class _Worker:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """A child of os.fork() must not share its parent's pipes."""
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, *answers: str) -> Any:
        """None if it ran out of time or memory."""
        with self._lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                reply = self._exchange(json.dumps(answers).encode() + b"\n")
            except BaseException:  # After Ctrl-C, its reply would be taken for the next one's.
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
            # It finds the packages that this process finds, and SymPy orders its sets alike.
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


_worker = _Worker()
ask = _worker.ask
atexit.register(_worker.stop)
os.register_at_fork(after_in_child=_worker.forget)
