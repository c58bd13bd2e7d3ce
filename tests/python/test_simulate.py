import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from test_cli import cli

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
        ("--output-lengths", "5,1\nlots,1\n", "line 2"),
        ("--output-lengths", "5,nan\n", "line 1"),
        ("--output-lengths", "5,\n6,0.5\n", "line 2"),
        ("--output-lengths", "", "no length"),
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
