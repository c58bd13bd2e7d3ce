"""Builds, tests and times the CUDA backend on a real GPU, with no network and no model.

With --emulated, the same steps run on the emulator at a toy size. That exercises this script, and
its times mean nothing.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from workloads import LLAMA_3_8B, TOY, Suite, Workload

ROOT = Path(__file__).parents[2]
REPEATS = 5
# Sanitizers slow kernels a hundredfold. These cases reach every kernel.
SANITIZED_CASES = "prefill*,each draw*,top log*,a tap*"


@dataclass
class Programs:
    tests: list[str | Path]
    bench: Path


def run_step(name: str, command: list[str | Path], seconds: int) -> bool:
    print(f"\n== {name}", flush=True)
    start = time.monotonic()
    try:
        code = subprocess.run(command, timeout=seconds).returncode
        outcome = "passed" if code == 0 else f"FAILED with status {code}"
    except subprocess.TimeoutExpired:
        outcome = "FAILED to finish in time"
    except FileNotFoundError:
        outcome = f"FAILED: {command[0]} is not installed"
    print(f"== {name}: {outcome}, {time.monotonic() - start:.0f} s", flush=True)
    return outcome == "passed"


def build(folder: Path) -> bool:
    options = [f"-DREASONING_CORE_{name}=ON" for name in ("CUDA", "TESTS", "BENCH")]
    if shutil.which("ninja") and not folder.exists():
        options.append("-GNinja")
    targets = ["--target", "gpu_tests", "reasoning-gpu-bench"]
    return run_step("configure", ["cmake", "-S", ROOT, "-B", folder, *options], 60) and run_step(
        "build", ["cmake", "--build", folder, "--parallel", *targets], 900
    )


def run_tests(programs: Programs, sanitize: bool) -> bool:
    results = [run_step("conformance", programs.tests, 60)]
    if not sanitize:
        print("compute-sanitizer was not run.")
        return all(results)
    for tool, cases in [
        ("memcheck", "*"),
        ("racecheck", SANITIZED_CASES),
        ("synccheck", SANITIZED_CASES),
    ]:
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        results.append(run_step(tool, [*sanitizer, *programs.tests, f"--test-case={cases}"], 60))
    return all(results)


def time_ours(bench: Path, suite: Suite) -> tuple[str, dict[Workload, float]]:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(suite.shape.config()))
        command = [bench, config, str(REPEATS), *map(str, suite.workloads())]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=180)
    gpu, *seconds = done.stdout.splitlines()
    return gpu, dict(zip(suite.workloads(), map(float, seconds), strict=True))


def time_torch(suite: Suite, device: str) -> dict[Workload, float]:
    try:
        from with_torch import TorchBench
    except ModuleNotFoundError as error:
        print(f"PyTorch was not timed: {error}")
        return {}
    return TorchBench(suite.shape, device, REPEATS).time_all(suite.workloads())


def report(suite: Suite, ours: dict[Workload, float], torch: dict[Workload, float]) -> None:
    def speed(workload: Workload) -> float:
        return suite.shape.least_bytes(workload) / ours[workload]

    bandwidth = speed(suite.copy)
    print(f"Copy bandwidth, counting reads and writes: {bandwidth / 1e9:.0f} GB/s\n")
    print("| workload | µs | of copy bandwidth | TFLOP/s | PyTorch, µs |\n|---|---|---|---|---|")
    for workload, seconds in ours.items():
        theirs = f"{torch[workload] * 1e6:.1f}" if workload in torch else ""
        print(
            f"| {workload} | {seconds * 1e6:.1f} | {speed(workload) / bandwidth:.0%} "
            f"| {suite.shape.flops(workload) / seconds / 1e12:.1f} | {theirs} |"
        )
    print("\n| target on an H100 | wanted | measured | |\n|---|---|---|---|")
    for name, wanted, measured in [
        ("decode attention, of copy bandwidth", 0.8, speed(suite.batch_attention) / bandwidth),
        ("single-stream decode, of copy bandwidth", 0.7, speed(suite.single_stream) / bandwidth),
        ("tree attention, times per-branch", 10, ours[suite.per_branch] / ours[suite.tree]),
    ]:
        print(
            f"| {name} | {wanted} | {measured:.2f} | {'met' if measured >= wanted else 'missed'} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulated", type=Path, metavar="BUILD", help="where `make native` built")
    parser.add_argument("--only", choices=["tests", "timings"], help="after building")
    arguments = parser.parse_args()
    if emulated := arguments.emulated:
        folder = emulated / "tests/cuda"
        tests = [folder / "emulated_cuda_tests", "--test-case=a tap*"]
        programs = Programs(tests, folder / "emulated_gpu_bench")
    else:
        folder = ROOT / "build/gpu"
        programs = Programs([folder / "tests/cuda/gpu_tests"], folder / "bench/reasoning-gpu-bench")
        if not build(folder):
            sys.exit(
                "The build failed. On a machine with a network, `make headers` gets its needs."
            )

    passed = arguments.only == "timings" or run_tests(programs, sanitize=not emulated)
    if arguments.only != "tests":
        suite = TOY if emulated else LLAMA_3_8B
        try:
            gpu, ours = time_ours(programs.bench, suite)
        except subprocess.SubprocessError:
            sys.exit("The benchmark failed.")
        print(f"\n== timings on: {gpu}", "(they mean nothing)" if emulated else "", flush=True)
        report(suite, ours, time_torch(suite, "cpu" if emulated else "cuda"))
    if not passed:
        sys.exit("Tests failed.")


if __name__ == "__main__":
    main()
