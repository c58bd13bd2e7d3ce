import json
import random
from pathlib import Path
from xml.etree import ElementTree

import pytest
from test_cli import cli

from reasoning_core._simulate.inputs import draw_lengths

CONFIG = Path(__file__).parents[2] / "bench/llama-3-70b.json"
MACHINE = {
    "flops_per_second": 4e15,
    "bytes_per_second": 2e13,
    "kv_bytes": "8GB",
    "host_bytes": "40GB",
}


@pytest.fixture
def simulate(tmp_path):
    def run(*options, **machine):
        (tmp_path / "machine.json").write_text(json.dumps(MACHINE | machine))
        done = cli("simulate", CONFIG, "--machine", tmp_path / "machine.json", "--json", *options)
        assert done.returncode == 0, done.stderr
        return {(one["policy"], one["load"]): one for one in json.loads(done.stdout)}

    return run


@pytest.mark.parametrize(
    "tier", [{}, {"host_bytes": 0, "disk_bytes": "40GB", "disk_bytes_per_second": 1e10}]
)
def test_the_policies_behave_as_they_are_described(simulate, tmp_path, tier):
    chart = tmp_path / "chart.svg"
    results = simulate(
        "--requests=80",
        "--output-lengths=100-4000",
        "--max-tokens=8000",
        "--load=0.5",
        "--chart",
        chart,
        **tier,
    )
    ours, recompute, reserve = (results[name, None] for name in ("tiered", "recompute", "reserve"))
    assert ours["suspensions"] > 0 < ours["bytes_moved"]
    assert ours["tokens_recomputed"] == 0 < recompute["tokens_recomputed"]
    assert reserve["suspensions"] == 0
    assert reserve["memory_used"] < 0.5 < 0.9 < ours["memory_used"]
    assert ours["tokens_per_second"] > 2 * reserve["tokens_per_second"]
    assert results["tiered", 0.5]["completion_p50"] < ours["completion_p50"]
    assert ElementTree.parse(chart).findall(".//{*}polyline")


def test_one_request_costs_what_its_bytes_do(simulate):
    results = simulate("--requests=1", "--prompt-lengths=1", "--output-lengths=100")
    assert results["tiered", None]["completion_p99"] == pytest.approx(100 * 139e9 / 2e13, rel=0.01)


def test_several_gpus_pay_for_each_gather_and_for_its_bytes(simulate):
    options = ["--requests=1", "--prompt-lengths=1", "--output-lengths=100"]
    results = simulate(*options, gpus=4, exchange_seconds=2e-5, peer_bytes_per_second=1e9)
    layer = 2 * 8192 + 4 * 8192 + 2 * 28672 + 4 * 8192
    step = 139e9 / 2e13 + (4 * 80 + 1) * 2e-5 + 3 / 4 * (80 * layer + 4 * 128256) / 1e9
    assert results["tiered", None]["completion_p99"] == pytest.approx(100 * step, rel=0.01)


def test_every_gpu_keeps_the_pages_of_latent_attention(tmp_path):
    def errors_with(gpus):
        machine = MACHINE | {"kv_bytes": "100MB", "host_bytes": 0, "gpus": gpus}
        (tmp_path / "machine.json").write_text(json.dumps(machine))
        options = ["--requests=1", "--prompt-lengths=500", "--output-lengths=2", "--max-tokens=2"]
        config = CONFIG.with_name("deepseek-r1.json")
        return cli("simulate", config, "--machine", tmp_path / "machine.json", *options).stderr

    assert "KV memory holds" not in errors_with(1)
    assert "KV memory holds" in errors_with(8)


def test_a_mixture_reads_only_the_experts_that_a_step_chooses(tmp_path):
    (tmp_path / "machine.json").write_text(json.dumps(MACHINE))

    def step_bytes(requests):
        options = [f"--requests={requests}", "--prompt-lengths=1", "--output-lengths=100", "--json"]
        config = CONFIG.with_name("deepseek-r1.json")
        done = cli("simulate", config, "--machine", tmp_path / "machine.json", *options)
        ours = next(
            one
            for one in json.loads(done.stdout)
            if (one["policy"], one["load"]) == ("tiered", None)
        )
        return ours["completion_p99"] / 100 * MACHINE["bytes_per_second"]

    assert step_bytes(1) == pytest.approx(2 * 36.6e9, rel=0.01)
    # Sixteen rows leave out (1 - 8 / 256) ** 16 of the 654 billion weights in routed experts.
    assert step_bytes(16) == pytest.approx(2 * (16.2e9 + 0.398 * 654e9), rel=0.02)


@pytest.mark.parametrize(("name", "fit"), [("qwen3.5-27b", False), ("gpt-oss-20b", True)])
def test_states_take_room_but_short_windows_hardly_do(tmp_path, name, fit):
    (tmp_path / "machine.json").write_text(json.dumps(MACHINE | {"kv_bytes": "1.2GB"}))

    def seconds(requests):
        options = [f"--requests={requests}", "--prompt-lengths=40", "--output-lengths=99", "--json"]
        config = CONFIG.with_name(f"{name}.json")
        done = cli("simulate", config, "--machine", tmp_path / "machine.json", *options)
        assert done.returncode == 0, done.stderr
        results = {(one["policy"], one["load"]): one for one in json.loads(done.stdout)}
        return results["tiered", None]["completion_p99"]

    # Requests that fit together share their steps, and the others wait for a later wave.
    assert (seconds(40) < 7 * seconds(1)) == fit


def test_a_model_that_is_too_large_for_a_named_machine_gets_a_warning():
    options = ["--machine=8xH100", "--requests=1", "--output-lengths=2", "--json"]
    assert "1,342 GB" in cli("simulate", CONFIG.with_name("deepseek-r1.json"), *options).stderr
    assert "warning" not in cli("simulate", CONFIG, *options).stderr


def test_a_trace_s_shared_blocks_are_computed_once(simulate, tmp_path):
    def seconds(second_blocks):
        entries = [
            {"timestamp": 5, "input_length": 1024, "output_length": 1, "hash_ids": ids}
            for ids in ([1, 2], second_blocks)
        ]
        (tmp_path / "trace").write_text("\n".join(map(json.dumps, entries)))
        return simulate("--trace", tmp_path / "trace")["tiered", None]["completion_p99"]

    assert seconds([1, 2]) == pytest.approx(seconds([3, 4]) / 2, rel=0.05)


@pytest.mark.parametrize(
    "contents",
    [
        b"length,probability\n7,0\n100,1e0\n",
        b'\xef\xbb\xbf"100";"0,5"\r\n;\r\n',
        "100\t1\r\n".encode("utf-16"),
        b"# Exported\n100.0\n",
        b"length,count\n100,250\n",
    ],
)
def test_lengths_are_read_as_spreadsheets_save_them(simulate, tmp_path, contents):
    (tmp_path / "lengths.csv").write_bytes(contents)
    options = ["--requests=2", "--load=1", "--output-lengths"]
    results = simulate(*options, tmp_path / "lengths.csv", "--prompt-lengths=9")
    assert (
        results["tiered", None] == simulate(*options, "100", "--prompt-lengths=9")["tiered", None]
    )


@pytest.mark.parametrize(
    ("option", "contents", "cause"),
    [
        ("--machine", '{"flops": 1}', "its keys are"),
        ("--machine", '{"flops_per_second": 1e9}', "lacks bytes_per_second"),
        ("--machine", json.dumps(MACHINE | {"bytes_per_second": 0}), "above 0"),
        ("--machine", json.dumps(MACHINE | {"kv_bytes": 1, "host_bytes": 0}), "KV memory holds"),
        ("--machine", json.dumps(MACHINE | {"gpus": 2.5}), "whole number"),
        ("--output-lengths", "5,1\nlots,1\n", "line 2"),
        ("--output-lengths", "5,nan\n", "line 1"),
        ("--output-lengths", "5,\n6,0.5\n", "line 2"),
        ("--output-lengths", "", "no length"),
        ("--output-lengths", "1,024\n2,048\n", "line 1: the comma"),
        ("--output-lengths", "length,weight\n1,024\n", "line 2: the comma"),
        ("--output-lengths", "tokens\n512\n12,500\n", "line 3: the comma"),
        ("--output-lengths", "length,probability\n1,024,0.5\n", "line 2: the comma"),
        ("--trace", '{"timestamp": 0, "input_length": 0}', "line 1: input_length"),
        ("--trace", "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_input_names_its_cause(tmp_path, option, contents, cause):
    (tmp_path / "file").write_text(contents)
    done = cli("simulate", CONFIG, option, tmp_path / "file")
    assert done.returncode == 1
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


@pytest.fixture
def cluster(tmp_path):
    """Six conversations of five turns, each of which adds two blocks."""

    def run(*options, **machine):
        turns = [(turn, talk) for turn in range(1, 6) for talk in range(6)]
        entries = [
            {
                "timestamp": 10_000 * number,
                "input_length": 1024 * turn,
                "output_length": 2,
                "hash_ids": [100 * talk + block for block in range(2 * turn)],
            }
            for number, (turn, talk) in enumerate(turns)
        ]
        (tmp_path / "trace").write_text("\n".join(map(json.dumps, entries)))
        shared = {"kv_bytes": "40GB", "remote_bytes": "10GB", "remote_bytes_per_second": 1e11}
        (tmp_path / "machine").write_text(json.dumps(MACHINE | shared | machine))
        files = ["--machine", tmp_path / "machine", "--trace", tmp_path / "trace"]
        done = cli("simulate", CONFIG, *files, "--json", *options)
        assert done.returncode == 0, done.stderr
        return {(one["workers"], one["tiers"]): one for one in json.loads(done.stdout)}

    return run


def test_a_shared_store_finds_what_another_worker_computed(cluster):
    results = cluster("--workers=1", "--workers=5")
    alone, apart, sharing = (
        results[key] for key in ((1, "device"), (5, "device+host"), (5, "device+host+remote"))
    )
    assert alone["best_hit_rate"] == pytest.approx(10 / 15)
    assert alone["hit_rate"] == sharing["hit_rate"] == alone["best_hit_rate"]
    assert apart["hit_rate"] == 0  # Each turn goes to the next worker.
    assert alone["first_token_mean"] < sharing["first_token_mean"] < apart["first_token_mean"] / 2
    assert cluster("--workers=5", "--routing=prefix")[5, "device"]["hit_rate"] == alone["hit_rate"]


@pytest.mark.parametrize("narrow", ["remote_bytes_per_second", "fabric_bytes_per_second"])
def test_a_slow_fabric_is_given_up_for_computing(cluster, narrow):
    results = cluster("--workers=5", "--speed=10", **{narrow: 2e8})
    apart, sharing = results[5, "device+host"], results[5, "device+host+remote"]
    assert sharing["hit_rate"] < sharing["best_hit_rate"] / 4
    assert apart["first_token_p99"] < sharing["first_token_p99"] < apart["first_token_p99"] + 5


def test_a_thousands_mark_is_read_where_it_is_clear(tmp_path):
    (tmp_path / "quoted.csv").write_text('"1,024",1\n')
    for source in ("1,024", "1,024-1,024", str(tmp_path / "quoted.csv")):
        assert draw_lengths(source, 1, random.Random(0)) == [1024]
