"""Builds, tests and times the CUDA backend on a real GPU, with no network and no model.

With --emulated, the same steps run on the emulator at a toy size. That exercises this script, and
its times mean nothing.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from workloads import LLAMA_3_8B, TOY, Suite, Workload

ROOT = Path(__file__).parents[2]
REPEATS = 5
# Sanitizers slow kernels a hundredfold. The first of these reaches every kernel and every path.
SANITIZED_CASES = "every kernel*,prefill*,a tap*"


@dataclass
class Programs:
    tests: list[str | Path]
    bench: Path


def run_step(name: str, command: list[str | Path], seconds: int) -> bool:
    print(f"\n== {name}", flush=True)
    if not shutil.which(command[0]):
        print(f"== {name}: FAILED, since {command[0]} is not installed")
        return False
    start = time.monotonic()
    # In a group of its own, so that a sanitizer's child does not outlive it and spoil the timings.
    with subprocess.Popen(command, process_group=0) as process:
        try:
            code = process.wait(seconds)
            outcome = "passed" if code == 0 else f"FAILED with status {code}"
        except subprocess.TimeoutExpired:
            outcome = "FAILED to finish in time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    print(f"== {name}: {outcome}, {time.monotonic() - start:.0f} s", flush=True)
    return outcome == "passed"


def configure(folder: Path) -> None:
    options = [f"-DREASONING_CORE_{name}=ON" for name in ("CUDA", "TESTS", "BENCH")]
    if shutil.which("ninja") and not folder.exists():
        options.append("-GNinja")
    if not run_step("configure", ["cmake", "-S", ROOT, "-B", folder, *options], 60):
        sys.exit(
            "If doctest or nlohmann-json is missing, run `make headers` where there is a network, "
            "and copy build/headers into this checkout."
        )


def build(folder: Path) -> None:
    jobs = str(len(os.sched_getaffinity(0)))
    targets = ["--target", "gpu_tests", "reasoning-gpu-bench"]
    if not run_step("build", ["cmake", "--build", folder, "--parallel", jobs, *targets], 900):
        sys.exit("The build failed.")


def run_tests(programs: Programs, sanitize: bool) -> bool:
    passed = run_step("conformance", programs.tests, 90)
    if not sanitize:
        print("compute-sanitizer was not run.")
        return passed

    def sanitized(tool: str) -> bool:
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        return run_step(tool, [*sanitizer, *programs.tests, f"--test-case={SANITIZED_CASES}"], 120)

    with ThreadPoolExecutor() as pool:
        return all([passed, *pool.map(sanitized, ["memcheck", "racecheck", "synccheck"])])


def time_ours(bench: Path, suite: Suite) -> tuple[str, dict[Workload, float]]:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(suite.shape.config()))
        command = [bench, config, str(REPEATS), *map(str, suite.workloads())]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=120)
    gpu, *seconds = done.stdout.splitlines()
    return gpu, dict(zip(suite.workloads(), map(float, seconds), strict=True))


def report(suite: Suite, ours: dict[Workload, float]) -> None:
    def speed(workload: Workload) -> float:
        return suite.shape.least_bytes(workload) / ours[workload]

    bandwidth = speed(suite.copy)
    print(f"Copy bandwidth, counting reads and writes: {bandwidth / 1e9:.0f} GB/s\n")
    print("| workload | µs | of copy bandwidth | TFLOP/s |\n|---|---|---|---|")
    for workload, seconds in ours.items():
        print(
            f"| {workload} | {seconds * 1e6:.1f} | {speed(workload) / bandwidth:.0%} "
            f"| {suite.shape.flops(workload) / seconds / 1e12:.1f} |"
        )
    print("\n| target on an H100 | wanted | measured | |\n|---|---|---|---|")
    for name, wanted, measured in [
        ("decode attention, of copy bandwidth", 0.8, speed(suite.batch_attention) / bandwidth),
        ("single-stream decode, of copy bandwidth", 0.7, speed(suite.single_stream) / bandwidth),
        ("tree attention, times per-branch", 10, ours[suite.per_branch] / ours[suite.tree]),
    ]:
        verdict = "met" if measured >= wanted else "missed"
        print(f"| {name} | {wanted} | {measured:.2f} | {verdict} |", flush=True)


def compare_with_torch(suite: Suite, ours: dict[Workload, float], device: str) -> None:
    try:
        from with_torch import TorchBench
    except ModuleNotFoundError as error:
        print(f"PyTorch was not timed: {error}")
        return
    times = TorchBench(suite.shape, device, REPEATS).time_all(suite.workloads())
    print("\n| in PyTorch | µs | times ours |\n|---|---|---|")
    for workload, seconds in times.items():
        print(f"| {workload} | {seconds * 1e6:.1f} | {seconds / ours[workload]:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulated", type=Path, metavar="BUILD", help="where `make native` built")
    parser.add_argument("--only", choices=["tests", "timings"], help="after building")
    arguments = parser.parse_args()
    if emulated := arguments.emulated:
        with tempfile.TemporaryDirectory() as scratch:
            configure(Path(scratch, "build"))
        folder = emulated / "tests/cuda"
        tests = [folder / "emulated_cuda_tests", f"--test-case={SANITIZED_CASES}"]
        programs = Programs(tests, folder / "emulated_gpu_bench")
    else:
        folder = ROOT / "build/gpu"
        programs = Programs([folder / "tests/cuda/gpu_tests"], folder / "bench/reasoning-gpu-bench")
        configure(folder)
        build(folder)

    passed = arguments.only == "timings" or run_tests(programs, sanitize=not emulated)
    if arguments.only != "tests":
        suite = TOY if emulated else LLAMA_3_8B
        try:
            gpu, ours = time_ours(programs.bench, suite)
        except subprocess.SubprocessError:
            sys.exit("The benchmark failed.")
        print(f"\n== timings on: {gpu}", "(they mean nothing)" if emulated else "", flush=True)
        report(suite, ours)
        compare_with_torch(suite, ours, "cpu" if emulated else "cuda")
    if not passed:
        sys.exit("Tests failed.")


if __name__ == "__main__":
    main()
