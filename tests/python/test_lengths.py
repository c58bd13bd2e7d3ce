"""Real lengths, on a small random model."""

import subprocess
import sys

import pytest
from checkpoints import random_model, save

import reasoning_core as rc

CONTEXT = 131_072
OPTIONS = {"ignore_eos": True, "seed": 1}
# On a stack so small that recursion to the tree's depth would end the process.
LARGE_TREE = """
import sys, threading
import reasoning_core as rc

def grow():
    with rc.Generator(sys.argv[1], kv_cache="64MiB") as gen:
        tree = gen.tree("a", max_tokens=1, ignore_eos=True, seed=1)
        end = top = tree.root.expand()[0]
        for _ in range(9_999):
            (end,) = end.expand()
        for wave in range(9):
            tree.expand(tree.root.expand(100, seed=wave), 99)
        tree.save(sys.argv[2])
        tree.save_html(sys.argv[2] + ".html", best=end)
        loaded = gen.load_tree(sys.argv[2])
        assert loaded.nodes[10_000].expand()[0].logprobs == end.expand()[0].logprobs
        is_same = end.path_answer == loaded.nodes[10_000].path_answer
        print(len(tree.nodes), len(end.path_ids), is_same)
        top.prune()
        del tree, loaded, end, top
        print(gen.stats().pages_live)

threading.stack_size(2**18)
thread = threading.Thread(target=grow)
thread.start()
thread.join()
"""


@pytest.fixture(scope="module")
def long_folder(tmp_path_factory):
    model = random_model(max_position_embeddings=CONTEXT, num_key_value_heads=1, hidden_size=32)
    return save(model, tmp_path_factory.mktemp("long"))


@pytest.mark.slow
def test_a_tree_of_100_000_nodes_with_10_000_in_a_chain(long_folder, tmp_path):
    command = [sys.executable, "-c", LARGE_TREE, long_folder, tmp_path / "tree"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "100002 10002 True\n0\n"), done.stderr


@pytest.mark.slow
def test_one_thought_fills_the_context_through_the_disk(long_folder, tmp_path):
    with rc.Generator(long_folder, disk_cache=tmp_path) as gen:
        node = gen.tree("a", **OPTIONS).root
        while len(node.path_ids) < CONTEXT:
            (node,) = node.expand(max_tokens=16_384)
            node.offload()
            while gen.stats().device_bytes > gen.stats().page_bytes:
                node.offload()
        stats = gen.stats()
    assert (node.finish_reason, stats.tokens_recomputed) == ("length", 0)
    assert stats.disk_hits > CONTEXT // stats.page_tokens
    with rc.Generator(long_folder, speculation="off") as plain:
        rest = plain.generate(node.path_ids[:-50], **OPTIONS)
    assert rest.logprobs == node.logprobs[-50:]
