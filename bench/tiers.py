"""Measures the disk tier on a real model: python bench/tiers.py MODEL FOLDER [PART...].

FOLDER is on the disk to be measured. The parts are pressure, restart, mover, background and cost.
Each figure is the median of alternating rounds, with its range. `mover` needs fio, and `cost` needs
`make native`.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import reasoning_core as rc
from reasoning_core import _hub

ROUNDS = 5
RANDOM = random.Random(1)


def tokens(count):
    return [RANDOM.randrange(100, 30000) for _ in range(count)]


def timed(body):
    start = time.perf_counter()
    result = body()
    return time.perf_counter() - start, result


def show(name, values):
    print(f"{name}: {statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})")


def settle(gen):
    time.sleep(0.002)  # The engine takes up a hint on its own thread.
    while gen.stats().transfers_pending:
        time.sleep(0.001)


class Bench:
    def __init__(self, model, folder):
        self.model, self.folder = model, folder
        with self.load() as gen:
            self.page_bytes = gen.stats().page_bytes

    def load(self, **options):
        return rc.Generator(self.model, device="cpu", speculation="off", host_cache=0, **options)

    def scratch(self):
        return tempfile.TemporaryDirectory(dir=self.folder)

    def pressure(self):
        """16 runs of 8 pages in a pool of 32, with a page of room for each run of a wave."""
        prompts, length = [tokens(16) for _ in range(16)], 8 * 32 - 16
        pool = {"kv_cache": 32 * self.page_bytes}
        options = {"seed": 1, "ignore_eos": True}

        def untold(gen):
            # With no max_tokens, the scheduler cannot know that they will be cancelled here.
            runs = {gen.stream(prompt, **options): 0 for prompt in prompts}
            while not all(run.done for run in runs):
                time.sleep(0.004)
                for run in runs:
                    if not run.done and len(run.snapshot().token_ids) >= length:
                        run.cancel()
            return [run.result().logprobs[:length] for run in runs]

        def in_waves(gen, size):
            waves = [prompts[first : first + size] for first in range(0, 16, size)]
            done = [gen.generate_many(wave, max_tokens=length, **options) for wave in waves]
            return [one.logprobs for wave in done for one in wave]

        with self.load() as gen:
            expected = in_waves(gen, 16)
        ratios = []
        for _ in range(3):
            with self.load(**pool) as gen:
                waves, _ = timed(lambda: in_waves(gen, 4))
            with self.scratch() as folder, self.load(disk_cache=folder, **pool) as gen:
                ours, logprobs = timed(lambda: untold(gen))
                stats = gen.stats()
            if logprobs != expected:
                sys.exit("The bits differ from an unlimited pool's.")
            print(f"  suspensions {stats.suspensions}, recomputed {stats.tokens_recomputed}")
            ratios.append(waves / ours)
        show("throughput under pressure, over that of waves that fit", ratios)

    def restart(self):
        ratios = []
        for _ in range(3):
            prompt, runs = tokens(4096), []
            with self.scratch() as folder:
                for _ in range(2):
                    with self.load(disk_cache=folder) as gen:
                        runs.append(timed(lambda p=prompt: gen.generate(p, max_tokens=1, seed=1)))
            (cold, first), (warm, second) = runs
            if first.logprobs != second.logprobs:
                sys.exit("The bits differ after the restart.")
            print(f"  prefill {cold:.2f} s, from disk {warm:.3f} s")
            ratios.append(cold / warm)
        show("first token after a restart, times sooner", ratios)

    def fio(self, path, mode, pages):
        """Its best of two depths, with the mover's block size, in bytes a second."""
        command = ["fio", "--name=peer", f"--filename={path}", f"--rw={mode}", "--direct=1"]
        command += ["--ioengine=io_uring", f"--bs={self.page_bytes}", "--output-format=json"]
        command += [f"--size={pages * self.page_bytes}"]
        speeds = []
        for depth in (8, 44):
            if mode == "write":
                path.unlink(missing_ok=True)  # The mover writes to fresh blocks too.
            report = json.loads(subprocess.check_output([*command, f"--iodepth={depth}"]))
            speeds.append(report["jobs"][0][mode]["bw_bytes"])
        return max(speeds)

    def mover(self):
        """Forks of one page are cheap to make, and each is a page that has to be written."""
        pages = 1400
        speeds = {mode: ([], []) for mode in ("write", "read")}
        for _ in range(2 * ROUNDS):
            # New files each time, as fio gets: a virtual disk is slower at blocks it never had.
            with (
                self.scratch() as folder,
                self.load(disk_cache=folder, kv_cache="2GiB") as gen,
                gen.tree(tokens(4)) as tree,
            ):
                leaves = [tree.root.append([100 + index, 1]) for index in range(pages)]
                for hint, mode in [("offload", "write"), ("prefetch", "read")]:
                    ours, theirs = speeds[mode]
                    start = time.perf_counter()
                    for leaf in leaves:
                        getattr(leaf, hint)()
                    settle(gen)
                    ours.append(pages * self.page_bytes / (time.perf_counter() - start))
                    theirs.append(self.fio(Path(folder, "fio"), mode, pages))
        for mode, (ours, theirs) in speeds.items():
            show(f"the mover's {mode}s in GB/s", [speed / 1e9 for speed in ours])
            show(f"fio's {mode}s in GB/s", [speed / 1e9 for speed in theirs])
            print(f"  best over best: {max(ours) / max(theirs):.2f}")

    def background(self):
        with self.scratch() as folder, self.load() as plain, self.load(disk_cache=folder) as saving:
            ratios = []
            for _ in range(3 * ROUNDS):
                prompts = [tokens(2) for _ in range(16)]
                without, with_disk = (
                    timed(
                        lambda g=gen, p=prompts: g.generate_many(p, max_tokens=40, ignore_eos=True)
                    )[0]
                    for gen in (plain, saving)
                )
                ratios.append(with_disk / without)
            print(f"  {saving.stats().disk_bytes_written / 1e6:.0f} MB written")
        show("time to decode 16 runs while writing back, over that without", ratios)

    def cost(self):
        """The simulator, at 80% of this machine's measured limits, against real runs."""
        folder = _hub.resolve(self.model)
        bench = Path(__file__).parents[1] / "build/native/bench/reasoning-bench"
        for count, prompt, output in [(1, 64, 200), (4, 512, 64), (16, 64, 64), (1, 2048, 1)]:
            limits = json.loads(
                subprocess.check_output(
                    [bench, folder, "decode:16", "--json", "--tokens", "2", "--repeats", "3"]
                )
            )
            machine = {key: limits[key] * 0.8 for key in ("flops_per_second", "bytes_per_second")}
            with self.load() as gen:
                prompts = [tokens(prompt) for _ in range(count)]
                real, _ = timed(
                    lambda p=prompts, n=output: gen.generate_many(p, max_tokens=n, ignore_eos=True)
                )
            with self.scratch() as scratch:
                path = Path(scratch, "machine.json")
                path.write_text(json.dumps(machine | {"kv_bytes": "2GiB"}))
                command = [sys.executable, "-m", "reasoning_core", "simulate", folder, "--json"]
                command += [f"--machine={path}", f"--requests={count}", "--prefill-chunk=128"]
                command += [f"--prompt-lengths={prompt}", f"--output-lengths={output}"]
                results = json.loads(subprocess.check_output(command))
            (ours,) = (one for one in results if (one["policy"], one["load"]) == ("tiered", None))
            error = ours["completion_p99"] / real - 1
            print(f"  {count} of {prompt} + {output} tokens: {real:.2f} s, simulated {error:+.0%}")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    bench = Bench(sys.argv[1], sys.argv[2])
    for part in sys.argv[3:] or ["pressure", "restart", "mover", "background", "cost"]:
        getattr(bench, part)()
