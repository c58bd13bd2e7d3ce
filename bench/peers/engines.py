"""Starts each engine in a process of its own, in every setting that is worth trying for it."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
OURS = "reasoning_core"
PEERS = ["llama.cpp", "OpenVINO"]
# These are the peers' formats for each of our `weights`.
GGUF_TYPES = {"auto": ["F16"], "int8": ["Q8_0"], "int4": ["Q4_0", "Q4_K_M"]}
OPENVINO_FORMATS = {"auto": "fp16", "int8": "int8", "int4": "int4"}


class Worker:
    """An engine in a process of its own, which stays loaded and idle while the others run."""

    def __init__(self, stack: ExitStack, command: list[Any], log: Path, label: str) -> None:
        self.label, self._log = label, log
        pipe = subprocess.PIPE
        self._process = stack.enter_context(
            subprocess.Popen(
                command,
                stdin=pipe,
                stdout=pipe,
                stderr=stack.enter_context(log.open("a")),
                text=True,
            )
        )

    def ask(self, request: dict[str, Any]) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        time.sleep(0.2)  # Lets the last engine's threads stop spinning.
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            sys.exit(f"an engine failed; see {self._log}")
        return json.loads(answer)

    def close(self) -> None:
        self._process.communicate()


class Engines:
    """The engines for one model at one precision. They end when `stack` is closed."""

    def __init__(
        self, stack: ExitStack, model: Path, weights: str, peers: Path, threads: int
    ) -> None:
        self._stack, self._weights, self._peers = stack, weights, peers
        self._common = {"model": str(model), "threads": threads}
        self._store = peers / "models" / model.resolve().name
        self._store.mkdir(parents=True, exist_ok=True)

    def ours(self, speculation: str = "off") -> Worker:
        command = [sys.executable, HERE / "run_ours.py"]
        return self._start(command, self._weights, weights=self._weights, speculation=speculation)

    def llama(
        self, flashes: tuple[bool, ...] = (False, True), unified: bool = True
    ) -> list[Worker]:
        command = [self._peers / "llama/bin/python", HERE / "run_llama.py"]
        return [
            self._start(
                command,
                kind + (", flash attention" if flash else "") + ("" if unified else ", KV apart"),
                kind=kind,
                flash=flash,
                unified=unified,
                store=str(self._store),
            )
            for kind in GGUF_TYPES[self._weights]
            for flash in flashes
        ]

    def openvino(self) -> list[Worker]:
        # It has no network, since OpenVINO's tools send telemetry.
        python = ["unshare", "--map-root-user", "--net", self._peers / "openvino/bin/python"]
        kind = OPENVINO_FORMATS[self._weights]
        return [
            self._start(
                [*python, HERE / "run_openvino.py"],
                f"{kind}, {kv} KV",
                kind=kind,
                kv=kv,
                store=str(self._store),
            )
            for kv in (["f16"] if self._weights == "auto" else ["f16", "u8"])
        ]

    def _start(self, command: list[Any], label: str, **settings: object) -> Worker:
        command = [*command, json.dumps(self._common | settings)]
        worker = Worker(self._stack, command, self._peers / "engines.log", label)
        worker.ask({"kind": "prefill", "length": 8, "seed": 0})  # Waits until it has loaded.
        return worker
