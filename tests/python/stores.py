"""Real stores on loopback, to kill, freeze and restart."""

import contextlib
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import valkey
from serving import eventually

from reasoning_core import _remote

# Mooncake listens on every interface, so it runs only where there is no other than loopback.
ISOLATE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
IS_ISOLATED = [name for _, name in socket.if_nameindex()] == ["lo"]
# Ports for 22 workers fit below 32,768, where the range of the kernel starts.
_FIRST_PORT = 10_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 22)
_PORTS = iter(range(_FIRST_PORT, _FIRST_PORT + 1000))
HOLDER = """
import signal, sys
from reasoning_core import _remote
store = _remote.open_store(sys.argv[1])
store.exists(["?"])
print("holding", flush=True)
signal.pause()
"""


def free_port():
    """Returns a port that stays free until the test's server takes it.

    The kernel could give a port of its own choice to another socket meanwhile. So these are below
    its range, each worker of pytest has a thousand of its own, and none is returned twice.
    """
    for port in _PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("this worker has used all its ports")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Store(contextlib.AbstractContextManager):
    def __init__(self):
        self.port = free_port()
        self.processes = {}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def launch(self, command):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.processes["server"] = server = subprocess.Popen(list(map(str, command)), **quiet)
        eventually(lambda: is_listening(self.port) or server.poll() is not None)
        assert server.poll() is None

    def kill(self):
        for process in self.processes.values():
            process.kill()
            process.communicate()
        self.processes = {}

    def signal(self, part, number):
        self.processes[part].send_signal(number)

    def recover(self):
        if all(process.poll() is None for process in self.processes.values()):
            for part in self.processes:
                self.signal(part, signal.SIGCONT)
        else:
            self.kill()
            self.start()


class Valkey(Store):
    def __init__(self, megabytes=64, *flags):
        super().__init__()
        self.program = shutil.which("valkey-server") or shutil.which("redis-server")
        if not self.program:
            pytest.skip("neither valkey-server nor redis-server is installed")
        self.flags = ["--port", self.port, "--maxmemory", f"{megabytes}mb", *flags]
        self.url = f"valkey://127.0.0.1:{self.port}?timeout=60"

    def start(self):
        self.launch([self.program, "--bind", "127.0.0.1", "--save", "", *self.flags])

    def overwrite(self, key, data):
        with valkey.Valkey("127.0.0.1", self.port) as client:
            client.set(key, data)


class Mooncake(Store):
    """A master, and a process that holds all the memory."""

    def __init__(self, megabytes=64):
        super().__init__()
        if not IS_ISOLATED:
            pytest.skip("another test runs this one, in a network of its own")
        self.holder_url = f"mooncake://127.0.0.1:{self.port}?segment={max(megabytes, 16)}MiB"
        self.url = f"mooncake://127.0.0.1:{self.port}?segment=0&timeout=60"

    def start(self):
        folder = Path(importlib.util.find_spec("mooncake").origin).parent
        flags = ["--rpc_address=127.0.0.1", f"--rpc_port={self.port}"]
        flags += ["--metrics_host=127.0.0.1", f"--metrics_port={free_port()}"]
        self.launch([folder / "mooncake_master", *flags])
        command = [sys.executable, "-c", HOLDER, self.holder_url]
        self.processes["holder"] = holder = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert b"holding\n" in holder.stdout

    def overwrite(self, key, data):
        with contextlib.closing(_remote.open_store(self.url)) as store:
            store.remove([key])
            with store._client() as client:
                assert client.put(key, data) == 0
