"""The disk cache, the host cache and the queue, as a user meets them."""

import os
import re
import subprocess
import sys
import time

import pytest
from checkpoints import SMOLLM
from test_cli import cli

import reasoning_core as rc

PROMPT = list(range(10, 210))


def settle(gen, done):
    deadline = time.monotonic() + 30
    while not done(stats := gen.stats()) or stats.transfers_pending:
        assert time.monotonic() < deadline, stats
        time.sleep(0.002)
    return stats


@pytest.mark.slow
def test_runs_of_four_times_the_pool_keep_their_bits_and_compute_nothing_twice(smollm, tmp_path):
    prompts = [[100 + index] * 8 for index in range(16)]
    options = {"max_tokens": 88, "ignore_eos": True, "seed": 3}
    pool = 12 * smollm.stats().page_bytes
    with rc.Generator(SMOLLM, kv_cache=pool, host_cache=0, disk_cache=tmp_path) as gen:
        assert [one.logprobs for one in gen.generate_many(prompts, **options)] == [
            one.logprobs for one in smollm.generate_many(prompts, **options)
        ]
        stats = gen.stats()
    assert stats.suspensions > 0
    assert stats.disk_hits > 0
    assert (stats.tokens_recomputed, stats.pages_live) == (0, 0)


def test_another_process_finds_the_prompt_and_the_command_looks_after_it(tiny_folder, tmp_path):
    cache = tmp_path / "new" / "cache"
    text = "x" * 200
    assert (
        cli(
            "generate", tiny_folder, text, "--raw", "--max-tokens=1", "--disk-cache", cache
        ).returncode
        == 0
    )
    with rc.Generator(tiny_folder, disk_cache=cache) as gen, rc.Generator(tiny_folder) as plain:
        done = gen.generate(text, max_tokens=4, seed=1)
        assert done.usage.cached_tokens == 192
        assert done.logprobs == plain.generate(text, max_tokens=4, seed=1).logprobs
        with pytest.raises(rc.BusyError, match="in use"):
            rc.Generator(tiny_folder, disk_cache=cache)
        assert "6 pages" in cli("cache", "list", cache).stdout
        assert "in use" in cli("cache", "clear", cache).stderr

    assert cli("cache", "verify", cache).returncode == 0
    with next(cache.glob("*.pages")).open("r+b") as pages:
        pages.write(b"damage")
    verified = cli("cache", "verify", cache)
    assert (verified.returncode, "1 damaged" in verified.stdout) == (1, True)
    (cache / "notes.txt").touch()
    assert "Freed" in cli("cache", "clear", cache).stdout
    assert [path.name for path in cache.iterdir()] == ["notes.txt"]
    assert "No such file" in cli("cache", "list", tmp_path / "absent").stderr


def test_a_full_disk_costs_one_warning_and_no_token(tiny_folder, tmp_path, gen):
    code = f"""
import resource, reasoning_core as rc
resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
with rc.Generator({str(tiny_folder)!r}, disk_cache={str(tmp_path)!r}) as gen:
    print(gen.generate({PROMPT}, max_tokens=200, ignore_eos=True, seed=1).token_ids)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    expected = gen.generate(PROMPT, max_tokens=200, ignore_eos=True, seed=1)
    assert done.stdout == f"{expected.token_ids}\n"
    assert len(re.findall("cannot write to the disk cache", done.stderr)) == 1


def test_hints_move_a_node_s_pages_and_change_nothing(tiny_folder, tmp_path, gen):
    with rc.Generator(tiny_folder, disk_cache=tmp_path) as tiered, tiered.tree(PROMPT) as tree:
        before = tiered.stats()
        tree.root.offload()
        assert settle(tiered, lambda now: now.device_bytes == 0).pages_live == before.pages_live
        tree.root.pin()
        settle(tiered, lambda now: now.device_bytes == before.device_bytes)
        tree.root.pin(False)
        tree.root.prefetch()
        assert tree.root.score([5, 6]) == gen.tree(PROMPT).root.score([5, 6])
        assert tiered.stats().tokens_recomputed == 0
    with pytest.raises(rc.StateError):
        tree.root.offload()


def test_on_the_cpu_the_host_cache_is_more_pool(tiny_folder, gen):
    page = gen.stats().page_bytes
    with rc.Generator(tiny_folder, kv_cache=2 * page, host_cache=6 * page) as larger:
        assert larger.generate(PROMPT, max_tokens=2).finish_reason == "length"
        assert (larger.info().kv_cache_bytes, larger.stats().host_bytes) == (8 * page, 0)


def test_the_host_cache_can_be_bound_to_a_numa_node(tiny_folder):
    def bound():
        with open("/proc/self/numa_maps") as maps:  # noqa: PTH123
            return maps.read().count("bind:0")

    try:
        before = bound()
        gen = rc.Generator(tiny_folder, host_cache="1MiB", host_numa_node=0)
    except (FileNotFoundError, rc.ArgumentError) as error:
        if isinstance(error, rc.ArgumentError) and "Invalid argument" in str(error):
            raise
        pytest.skip(f"no NUMA policy here: {error}")
    with gen:
        assert bound() == before + 1


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"disk_cache": ""}, rc.ArgumentError, "must be a path"),
        ({"disk_cache": 3}, TypeError, "must be a path"),
        ({"disk_cache": os.devnull}, rc.StorageError, "cannot make"),
        ({"disk_cache": "cache", "disk_cache_size": "1kB"}, rc.ArgumentError, "two pages"),
        ({"host_cache": "900TiB"}, rc.CapacityError, "Lower it"),
        ({"host_cache": "1MiB", "host_numa_node": 999}, rc.ArgumentError, "NUMA node 999"),
        ({"host_numa_node": 0}, rc.ArgumentError, "needs a host_cache"),
        ({"max_queue": 0}, rc.ArgumentError, "max_queue"),
    ],
)
def test_bad_settings_name_their_cause(tiny_folder, tmp_path, monkeypatch, options, error, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=cause):
        rc.Generator(tiny_folder, **options)
