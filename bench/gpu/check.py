"""Builds, tests and times the CUDA backend on a real GPU, with no network and no model.

The most valuable results come first, and each is printed and saved as it comes. With --emulated,
the steps run on the emulator at a toy size. That exercises this script, and its times mean nothing.
"""

import argparse
import os
import re
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from run import Command, Run, describe_status
from timings import Timings
from workloads import LLAMA_3_8B, TOY, Workload

ROOT = Path(__file__).parents[2]
PARTS = ["tests", "targets", "steps", "kernels", "models", "sanitizers", "load"]
# Sanitizers slow kernels a hundredfold. The first of these reaches every kernel and every path.
SANITIZED_CASES = "--test-case=every kernel*,prefill*,a tap*"
NO_HEADERS = """\
build/headers is missing. It has the two header libraries that the build needs, and git ignores it.
Run `make headers` where there is a network, and copy that folder into this checkout."""


def passes(run: Run, name: str, log: str, command: Command, seconds: int) -> bool:
    start = run.elapsed()
    status, output = run.logged(log, command, seconds)
    if status != 0:
        run.fail(name, f"{describe_status(status)}. {log}.log ends:\n{output[-2000:]}")
        return False
    cases = re.search(r"test cases: +(\d+)", output)
    run.say(f"{name}: passed{f' {cases[1]} cases' if cases else ''}, {run.elapsed() - start:.0f} s")
    return True


def require_headers() -> None:
    if not all((ROOT / "build/headers" / name).is_dir() for name in ("doctest", "nlohmann")):
        sys.exit(NO_HEADERS)


def build(run: Run) -> Path:
    if not shutil.which("cmake"):
        sys.exit("The build needs CMake, which is not installed.")
    folder = ROOT / "build/gpu"
    options = [f"-DREASONING_CORE_{name}=ON" for name in ("CUDA", "TESTS", "BENCH")]
    if shutil.which("ninja") and not folder.exists():
        options.append("-GNinja")
    jobs = str(len(os.sched_getaffinity(0)))
    targets = ["--target", "gpu_tests", "reasoning-gpu-bench"]
    if not (
        passes(run, "configure", "build", ["cmake", "-S", ROOT, "-B", folder, *options], 60)
        and passes(run, "build", "build", ["cmake", "--build", folder, "-j", jobs, *targets], 3600)
    ):
        sys.exit(1)
    return folder


def sanitize(run: Run, tests: Path) -> None:
    if not shutil.which("compute-sanitizer"):
        run.say("sanitizers: skipped, since compute-sanitizer is not installed")
        return
    probe = ["compute-sanitizer", tests, "--test-case=a tap*"]
    if re.search("Device not supported", run.logged("sanitizers", probe, 20)[1]):
        run.say("sanitizers: skipped, since compute-sanitizer refuses this device")
        return

    def run_tool(tool: str) -> bool:
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        return passes(run, tool, "sanitizers", [*sanitizer, tests, SANITIZED_CASES], 120)

    with ThreadPoolExecutor() as pool:
        list(pool.map(run_tool, ["memcheck", "racecheck", "synccheck"]))


def list_parts(run: Run, folder: Path, emulated: bool) -> dict[str, Callable[[], object]]:
    suite = TOY if emulated else LLAMA_3_8B
    tests = folder / ("tests/cuda/emulated_cuda_tests" if emulated else "tests/cuda/gpu_tests")
    bench = folder / ("tests/cuda/emulated_gpu_bench" if emulated else "bench/reasoning-gpu-bench")
    timings = Timings(run, bench, suite, "cpu" if emulated else "cuda")

    def against_torch(title: str, workloads: list[Workload]) -> None:
        timings.time_llama(title, workloads)
        timings.time_torch()

    def targets() -> None:
        against_torch("Workloads with a target", suite.for_targets())
        timings.report_targets()

    def models() -> None:
        rounded = [timings.llama._replace(bits=bits) for bits in (8, 4)]
        for model in [timings.llama._replace(shards=2), *rounded, *suite.other_models]:
            timings.time_other(model, suite.basic_steps)

    cases = ["--test-case=a tap*"] if emulated else []
    return {
        "tests": lambda: passes(run, "tests", "tests", [tests, "--duration", *cases], 120),
        "targets": targets,
        "steps": lambda: against_torch("Whole steps", suite.steps),
        "kernels": lambda: against_torch("Kernels", suite.kernels),
        "models": models,
        "sanitizers": lambda: sanitize(run, tests),
        "load": lambda: timings.time_other(timings.llama, [Workload("load")]),
    }


def name_gpu(run: Run) -> None:
    if not shutil.which("nvidia-smi"):
        sys.exit("There is no GPU here: nvidia-smi is not installed.")
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    run.say(f"# {run.logged('build', query, 20)[1].strip()}\n")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="after building")
    parser.add_argument("--seconds", type=float, default=570, help="for all, with the build")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check", help="for results")
    parser.add_argument("--built", type=Path, metavar="BUILD", help="use this build's programs")
    parser.add_argument("--emulated", action="store_true", help="needs --built")
    arguments = parser.parse_args()
    if arguments.emulated and not arguments.built:
        parser.error("--emulated needs --built")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if not arguments.built:
        require_headers()
    run = Run(arguments.out, arguments.seconds)
    if arguments.emulated:
        run.say("# The emulator, whose times mean nothing\n")
    else:
        name_gpu(run)
    parts = list_parts(run, arguments.built or build(run), arguments.emulated)
    for name in arguments.only:
        if run.seconds_left() > 0:
            parts[name]()
        else:
            run.fail(name, "out of time before it started")
    run.say(f"\nTook {run.elapsed():.0f} s. Failed: {', '.join(run.failures) or 'nothing'}.")
    sys.exit(1 if run.failures else 0)


if __name__ == "__main__":
    main()
