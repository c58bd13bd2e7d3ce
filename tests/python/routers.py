"""Other people's routers, on loopback."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from serving import Client, eventually
from stores import ISOLATE, free_port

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


def rerun_with_ray(requirement, file, test, tmp_path):
    """Ray listens on every interface, so a test runs again in a network with only loopback."""
    packages = os.getenv("REASONING_CORE_RAY") or tmp_path / "ray"
    if not Path(packages).exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", packages]
        subprocess.run([*install, requirement], check=True)
    again = [sys.executable, "-m", "pytest", "-q", "-m", "slow", "-k", test, file]
    quiet = {"PYTHONPATH": str(packages), "RAY_USAGE_STATS_ENABLED": "0"}
    subprocess.run([*ISOLATE, *again], env=os.environ | quiet, check=True)
