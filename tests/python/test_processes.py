"""Signals, forks and exits, each in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest
from checkpoints import SMOLLM

pytestmark = pytest.mark.usefixtures("smollm")  # Downloaded before any child needs it.

PRELUDE = """
import os, signal, sys, threading, time
import reasoning_core as rc
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
MODEL = sys.argv[1]
def thread_count():
    return len(os.listdir("/proc/self/task"))
"""


def run(model, script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script), str(model)],
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | environment,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_importing_starts_no_thread_and_generating_needs_no_torch(tiny_folder):
    script = """
        print(thread_count())
        rc.Generator(MODEL).chat("a", max_tokens=2)
        print("torch" in sys.modules, "transformers" in sys.modules)
    """
    assert run(tiny_folder, script) == ["1", "False", "False"]


@pytest.mark.parametrize(
    "call",
    [
        "gen.generate([7] * 8000)",
        "gen.tree([7] * 8000)",
        "gen.tree('a').root.score([7] * 8000)",
        "gen.generate('a', ignore_eos=True)",
        "gen.generate_many(['a'] * 4, ignore_eos=True)",
        "gen.tree('a').root.expand(4, ignore_eos=True)",
        "list(gen.stream('a', ignore_eos=True))",
    ],
)
def test_ctrl_c_during_prefill_or_decode(call):
    script = f"""
        gen = rc.Generator(MODEL)
        expected = gen.generate("b", max_tokens=4, seed=1).logprobs
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        start = time.monotonic()
        try:
            {call}
        except KeyboardInterrupt:
            print(time.monotonic() - start < 2.3, gen.stats().runs_running)
        print(gen.generate("b", max_tokens=4, seed=1).logprobs == expected, gen.stats().pages_live)
    """
    assert run(SMOLLM, script) == ["True", "0", "True", "0"]


def test_ctrl_c_during_load():
    script = """
        def bytes_read():
            return int(open("/proc/self/io").readline().split()[1])
        def interrupt():
            while bytes_read() < 30e6:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt).start()
        try:
            rc.Generator(MODEL, threads=1)
        except KeyboardInterrupt:
            print(bytes_read() < 250e6)
        print(len(rc.Generator(MODEL).generate("a", max_tokens=1).token_ids))
    """
    assert run(SMOLLM, script) == ["True", "1"]


def test_loading_never_holds_two_copies_of_the_weights():
    script = """
        gen = rc.Generator(MODEL)
        gen.generate("a", max_tokens=2)
        peak = next(line for line in open("/proc/self/status") if "VmHWM" in line)
        print(int(peak.split()[1]) * 1024 / gen.info().weight_bytes)
    """
    assert float(run(SMOLLM, script)[0]) < 1.7


def test_fork(tiny_folder):
    script = """
        with rc.Generator(MODEL) as gen, gen.tree("a") as tree:
            running = tree.root.start(ignore_eos=True)
            for uses_it in (False, True):
                sys.stdout.flush()
                if (child := os.fork()) == 0:
                    calls = [lambda: gen.generate("a"), tree.root.expand, running.result, gen.stats]
                    for call in calls if uses_it else []:
                        try:
                            call()
                        except rc.StateError as error:
                            print("forked" in str(error))
                    print(len(rc.Generator(MODEL).generate("a", max_tokens=1).token_ids))
                    sys.exit(0)
                print(os.waitpid(child, 0)[1])
            print(len(tree.root.expand(2, max_tokens=1)))
    """
    assert run(tiny_folder, script) == ["1", "0", *["True"] * 4, "1", "0", "2"]


def test_exit_with_work_in_flight(tiny_folder):
    script = """
        gen = rc.Generator(MODEL)
        def work():
            while True:
                list(gen.stream("a", max_tokens=20))
        for _ in range(4):
            threading.Thread(target=work, daemon=True).start()
        run = gen.stream("a", ignore_eos=True)
        time.sleep(0.1)
        print("leaving")
    """
    for _ in range(5):
        assert run(tiny_folder, script) == ["leaving"]


def test_more_threads_than_cores_do_not_spin(tiny_folder):
    """If a step waited for each thread's turn on the core, this would take hours."""
    script = """
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        print(rc.Generator(MODEL).info().threads)
        options = {"max_tokens": 2000, "ignore_eos": True, "seed": 1}
        alone, crowded = (rc.Generator(MODEL, threads=count) for count in (1, 32))
        print(alone.generate("a", **options) == crowded.generate("a", **options))
        time.sleep(0.2)
        used = time.process_time()
        time.sleep(0.5)
        print(time.process_time() - used < 0.1)
    """
    assert run(tiny_folder, script) == ["1", "True", "True"]


def test_the_instruction_set_can_be_chosen(tiny_folder):
    script = """
        try:
            print(rc.Generator(MODEL).info().arithmetic_id)
        except rc.ArgumentError as error:
            print(error)
    """
    assert "portable" in run(tiny_folder, script, REASONING_CORE_ISA="portable")[0]
    assert "REASONING_CORE_ISA" in run(tiny_folder, script, REASONING_CORE_ISA="mmx")
