"""Times workloads in `reasoning-gpu-bench` and in PyTorch, and reports them against the targets."""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict
from json import dumps
from pathlib import Path

from run import Command, Run, describe_status
from workloads import Model, Suite, Workload

REPEATS = 5
SECONDS_FOR_A_TABLE = 90


class Timings:
    def __init__(self, run: Run, bench: Path, suite: Suite, torch_device: str) -> None:
        self._run = run
        self._suite = suite
        self._bench = [bench, str(REPEATS)]
        script = Path(__file__).with_name("with_torch.py")
        shape = dumps(asdict(suite.shape))
        self._torch: Command = [sys.executable, script, shape, torch_device, str(REPEATS)]
        config = run.folder / "llama.json"
        config.write_text(dumps(suite.shape.config()))
        self.llama = Model(config, suite.shape.layers)
        self._ours: dict[Workload, float] = {}
        self._theirs: dict[Workload, float] = {}

    def time_llama(self, title: str, workloads: list[Workload]) -> None:
        shape = self._suite.shape
        self._start_table(title, "workload", "µs", "GB/s", "TFLOP/s")
        for workload, seconds in self._time_ours(self.llama, workloads):
            self._ours[workload] = seconds
            rates = shape.least_bytes(workload) / 1e9, shape.flops(workload) / 1e12
            self._row(workload, seconds, *(f"{n / seconds:.1f}" if n else "" for n in rates))

    def time_other(self, model: Model, workloads: list[Workload]) -> None:
        self._start_table(str(model), "workload", "µs")
        for workload, seconds in self._time_ours(model, workloads):
            self._row(workload, seconds)

    def time_torch(self) -> None:
        """Times those of our workloads so far that PyTorch has."""
        self._start_table("PyTorch", "workload", "µs", "times ours")
        wanted = [workload for workload in self._ours if workload not in self._theirs]
        for workload, seconds in self._time(self._torch, [], wanted):
            self._theirs[workload] = seconds
            if seconds > 0:
                self._row(workload, seconds, f"{seconds / self._ours[workload]:.2f}")

    def report_targets(self) -> None:
        suite, ours = self._suite, self._ours

        def share_of_copy(workload: Workload) -> float:
            speeds = [suite.shape.least_bytes(each) / ours[each] for each in (workload, suite.copy)]
            return speeds[0] / speeds[1]

        def share_of_torch() -> float:
            products = suite.prefill_products
            return sum(self._theirs[p] for p in products) / sum(ours[p] for p in products)

        self._start_table("Targets, which are for an H100", "target", "wanted", "measured", "")
        for name, wanted, measure in [
            ("decode attention, of a copy", 0.85, lambda: share_of_copy(suite.batch_attention)),
            ("one stream, of a copy", 0.75, lambda: share_of_copy(suite.single_stream)),
            ("prefill products, of PyTorch's", 0.8, share_of_torch),
            ("a tree, times per-branch", 10, lambda: ours[suite.per_branch] / ours[suite.tree]),
        ]:
            try:
                measured = measure()
            except KeyError:
                self._run.say(f"| {name} | {wanted} | | not measured |")
            else:
                verdict = "met" if measured >= wanted else "missed"
                self._run.say(f"| {name} | {wanted} | {measured:.2f} | {verdict} |")

    def _time_ours(
        self, model: Model, workloads: list[Workload]
    ) -> Iterator[tuple[Workload, float]]:
        choice = f"model {model.layers} {model.bits} {model.shards} {model.config}"
        return self._time(self._bench, [choice], workloads)

    def _time(
        self, command: Command, setup: list[str], workloads: list[Workload]
    ) -> Iterator[tuple[Workload, float]]:
        """A fault on a GPU spoils its process, so the workloads after one get a new process."""
        left = list(workloads)
        end = self._run.elapsed() + SECONDS_FOR_A_TABLE
        while left and (seconds := min(end - self._run.elapsed(), self._run.seconds_left())) > 0:
            pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
            with self._run.process(command, seconds, **pipes) as process:
                process.stdin.write("".join(f"{line}\n" for line in [*setup, *left]))
                process.stdin.close()
                # The first line is a greeting, and each line of the setup has an answer too.
                started = all(process.stdout.readline() for _ in range(1 + len(setup)))
                for line in process.stdout:
                    yield left.pop(0), float(line)
                if left:
                    self._run.fail(str(left.pop(0)), describe_status(process.wait()))
                if not started:
                    break
        if left:
            self._run.say(f"Not run: {', '.join(map(str, left))}.")

    def _start_table(self, title: str, *columns: str) -> None:
        self._run.say(f"\n## {title} (at {self._run.elapsed():.0f} s)\n")
        self._run.say(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")

    def _row(self, workload: Workload, seconds: float, *rest: str) -> None:
        self._run.say(f"| {' | '.join([str(workload), f'{seconds * 1e6:.1f}', *rest])} |")
