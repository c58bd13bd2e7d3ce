import dataclasses
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
from checkpoints import SMOLLM, TEMPLATE, edit_json, save_reciter

import reasoning_core as rc

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIELDS = [field.name for field in dataclasses.fields(rc.Completion)]
FIELDS.remove("prompt_logprobs")  # Only a request has them.


def describe(tree):
    nodes = tree.nodes
    return [
        {name: getattr(node, name) for name in [*FIELDS, "pruned"]}
        | {
            "usage": dataclasses.asdict(node.usage),
            "parent": node.parent and nodes.index(node.parent),
        }
        for node in nodes
    ]


def carry_on(tree):
    usable = [node for node in tree.nodes if not node.pruned]
    return [
        [child.raw_text, child.text, child.reasoning, child.logprobs, child.finish_reason]
        for children in tree.expand(usable, 2)
        for child in children
    ]


def grow(gen):
    """A node of every kind, cut in the middle of characters, markers and stops."""
    options = {"max_tokens": numpy.int64(12), "seed": 5, "stop": ["a", "zz"], "top_logprobs": 2}
    tree = gen.tree("a <think>", logit_bias={9: -math.inf}, repetition_penalty=1.3, **options)
    first, second, third = tree.root.expand(3)
    stop = first.raw_text[3] if first.raw_text[3:4] not in ("", "\ufffd") else "e"
    stopped = tree.root.expand(1, stop=stop, min_tokens=2)[0]
    stopped.at(len(stopped.token_ids))
    tree.root.expand(1, stop_token_ids=first.token_ids[2:3])
    second.append("x</thi").append([5 + 0xC3]).expand(2)
    second.at(3)
    third.expand(2)
    third.prune()
    tree.root.at(2)
    return tree


def test_a_loaded_tree_has_the_same_nodes_and_goes_on_alike(gen, tiny_folder, tmp_path):
    tree = grow(gen)
    run = tree.root.start(max_tokens=None, ignore_eos=True, stop=[])
    next(iter(run))
    run.snapshot()
    run.cancel()
    tree.save(tmp_path / "tree")
    code = """
import json, sys, reasoning_core as rc
from test_saved_trees import carry_on, describe
tree = rc.Generator(sys.argv[1]).load_tree(sys.argv[2])
print(json.dumps([describe(tree), carry_on(tree)]))
"""
    command = [sys.executable, "-c", code, tiny_folder, tmp_path / "tree"]
    loaded = json.loads(subprocess.check_output(command, cwd=Path(__file__).parent))
    assert loaded == json.loads(json.dumps([describe(tree), carry_on(tree)]))
    assert any(node["finish_reason"] == "stop" for node in loaded[0])


def test_stops_and_thinking_that_span_nodes_survive(tmp_path):
    folder = save_reciter(tmp_path / "model", ["<think>", "hm", "</th", "ink>", "xE", "ND", "yz"])
    with rc.Generator(folder) as gen:
        node = (tree := gen.tree("<s>", stop="ENDy", max_tokens=1)).root
        for _ in range(7):
            (node,) = node.expand()
        tree.save(tmp_path / "tree")
        loaded = gen.load_tree(tmp_path / "tree")
        assert describe(loaded) == describe(tree)
        assert {"stop", "length"} <= {node.finish_reason for node in loaded.nodes}
        assert [step[:3] for step in carry_on(loaded)] == [step[:3] for step in carry_on(tree)]


def grow_governed(gen):
    """Nodes that end within a closer, a lead-in, a "Wait" and a row of probes."""
    thinking = rc.Thinking(9, minimum=4, open="", close="a!", lead_in="So", wait="Hm")
    governors = [
        rc.LoopGovernor(window=64),
        rc.ConfidenceGovernor(window=2, entropy_below=0),
        rc.AnswerProbe(every=3, max_tokens=2, cue="="),
        rc.ValueHead(FIXTURES / "value_head_1.json", threshold=1),
    ]
    tree = gen.tree("think", thinking=thinking, governors=governors, max_tokens=2, seed=5)
    tree.set_quota(1000)
    (node,) = tree.root.expand(logit_bias={5 + ord("a") - 33: 50}, max_tokens=1)
    (node,) = node.expand(logit_bias={5: 50}, max_tokens=1)
    for _ in range(5):
        (node,) = node.expand()
    return tree


def test_governors_and_quotas_survive(gen, tmp_path):
    tree = grow_governed(gen)
    tree.save(tmp_path / "tree")
    loaded = gen.load_tree(tmp_path / "tree")
    assert describe(loaded) == describe(tree)
    assert tree.nodes[2].forced_indices == [0]
    assert (tree.nodes[-1].thinking_end, tree.nodes[-1].text) == ("budget", "S")
    assert loaded.nodes[-1].expand()[0].text.startswith("o")
    assert tree.nodes[-1].expand()[0].text.startswith("o")
    assert loaded.quota() == tree.quota() < 1000 - 12
    assert carry_on(loaded) == carry_on(tree)


def test_a_probe_that_was_saved_without_a_certainty_still_counts_every_answer(gen):
    governors = gen.load_tree(FIXTURES / "tree_2.bin")._context.defaults["governors"]
    assert rc.AnswerProbe(every=3, agree=3, certainty=0, max_tokens=2, cue="=") in governors


def within(stored, found):
    """Later releases may add fields."""
    if isinstance(stored, dict):
        return all(within(value, found[name]) for name, value in stored.items())
    return stored == found


@pytest.mark.parametrize("version", [1, 2])
def test_a_tree_of_each_format_opens_whole(gen, version):
    tree = gen.load_tree(FIXTURES / f"tree_{version}.bin")
    stored = json.loads((FIXTURES / f"tree_{version}.json").read_text())
    for expected, node in zip(stored, json.loads(json.dumps(describe(tree))), strict=True):
        assert within(expected, node)
    assert tree.root.expand()[0].seed == 5
    assert bool(tree.root.expand()[0].entropies) == (version == 2)


@pytest.mark.parametrize("name", ["tree_2_landed", "tree_3", "tree_4"])
def test_a_stored_chat_that_landed_opens_whole(thinker_folder, name):
    tree = rc.Generator(thinker_folder).load_tree(FIXTURES / f"{name}.bin")
    stored = json.loads((FIXTURES / f"{name}.json").read_text())
    for expected, node in zip(stored, json.loads(json.dumps(describe(tree))), strict=True):
        assert within(expected, node)
    assert tree.root.expand()[0].text == "OK"


def test_ids_and_the_template_s_arguments_survive(folder, tmp_path):
    template = TEMPLATE + "{{ tools | tojson }}"
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    gen = rc.Generator(folder)
    asked = [{"role": "user", "content": "?"}]
    options = {
        "chat_template_kwargs": {"think": True},
        "tools": ({"name": "add"},),
        "max_tokens": 2,
    }
    tree = gen.tree(asked, **options)
    for _ in range(2):
        (last,) = tree.root.expand()
        last.score("a")
    tree.save(tmp_path / "tree")
    loaded = gen.load_tree(tmp_path / "tree")
    ours, theirs = (one.nodes[-1].append(asked) for one in (tree, loaded))
    assert ours.raw_text.endswith('<think>\n[{"name": "add"}]')
    assert theirs.token_ids == ours.token_ids
    assert [node.id for node in loaded.nodes] == [node.id for node in tree.nodes] == [1, 2, 4, 6]


def test_a_failed_save_leaves_the_old_file(gen, tmp_path):
    tree = grow(gen)
    with pytest.raises(rc.StorageError, match="No such file"):
        tree.save(tmp_path / "absent" / "tree")
    tree.save(tmp_path / "tree")
    before = (tmp_path / "tree").read_bytes()
    tree.root.expand(50)
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before), limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            tree.save(tmp_path / "tree")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.usefixtures("smollm")
def test_a_bad_file_is_refused_with_its_cause(gen, tmp_path):
    whole = (FIXTURES / "tree_1.bin").read_bytes()
    path = tmp_path / "tree"
    with pytest.raises(FileNotFoundError):
        gen.load_tree(path)
    cases = [
        (b"", "not a saved tree"),
        (b"{}", "not a saved tree"),
        (whole[:8] + b"\5" + whole[9:], "format 5"),
    ]
    cases += [(whole[:end], "damaged") for end in range(8, len(whole), 97)]
    cases += [
        (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], "damaged")
        for at in range(12, len(whole), 89)
    ]
    for contents, cause in cases:
        path.write_bytes(contents)
        with pytest.raises(rc.StorageError, match=cause):
            gen.load_tree(path)
    with rc.Generator(SMOLLM) as other, pytest.raises(rc.StorageError, match="another vocabulary"):
        other.load_tree(FIXTURES / "tree_1.bin")
