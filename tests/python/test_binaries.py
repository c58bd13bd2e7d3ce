"""What `make test` built with CMake alone, in build/native."""

import json
import subprocess
from pathlib import Path

import pytest

BUILD = Path(__file__).parents[2] / "build" / "native"
pytestmark = pytest.mark.skipif(not BUILD.exists(), reason="needs `make native`")


def test_kernels_share_no_code_between_instruction_sets():
    """A shared inline function could put AVX-512 instructions on the portable path."""
    objects = list(BUILD.glob("csrc/CMakeFiles/kernels_*/**/*.o"))
    assert objects
    for path in objects:
        command = ["nm", "--extern-only", "--defined-only", "--demangle", path]
        (symbol,) = subprocess.check_output(command, text=True).splitlines()
        assert "kernels_" in symbol


def test_the_benchmark_runs_on_a_folder_and_on_a_config(tiny_folder):
    workloads = ["prefill:40", "decode:40", "decode:40/2x33/3"]
    for model in (tiny_folder, tiny_folder / "config.json"):
        command = [BUILD / "bench/reasoning-bench", model, *workloads, "--repeats", "1", "--json"]
        rows = json.loads(subprocess.check_output(command))["workloads"]
        assert [row["workload"] for row in rows] == workloads
        assert all(row["tokens_per_second"] > 0 and row["share_of_limit"] > 0 for row in rows)
    refused = subprocess.run([*command, "decode:x"], capture_output=True, text=True)
    assert (refused.returncode, "decode:x" in refused.stderr) == (1, True)
