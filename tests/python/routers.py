"""Other people's routers, on loopback."""

import contextlib
import subprocess

from serving import Client, eventually
from stores import free_port

PROGRAMS = {
    "smg": ["smg", "launch"],
    "vllm-router": ["vllm-router"],
    "sglang-router": ["python", "-m", "sglang_router.launch_router"],
}


@contextlib.contextmanager
def router(environment, name, workers, *arguments, key=None):
    """A client of it, once it serves. `environment` is the venv that it is installed in."""
    program, *words = PROGRAMS[name]
    client = Client(free_port(), key)
    command = [
        *(environment / "bin" / program, *words, "--host", "127.0.0.1", "--port", client.port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
        *("--log-level", "error", "--worker-urls", *workers, *arguments),
    ]

    def serves():
        assert process.poll() is None
        with contextlib.suppress(ConnectionError):
            return client.call("GET", "/readiness")[0] == 200

    with subprocess.Popen(list(map(str, command))) as process:
        try:
            eventually(serves)
            yield client
        finally:
            process.kill()
