"""/v1/trees, and the rule that the server is written on the public API."""

import contextlib
import re
from pathlib import Path

import pytest
from checkpoints import WRAP_UP
from serving import QUESTION, eventually, served

import reasoning_core as rc
from reasoning_core import server
from reasoning_core.server import Limits


def open_tree(client, **body):
    return f"/v1/trees/{client.ok('POST', '/v1/trees', {'messages': QUESTION} | body)['id']}"


def test_a_remote_program_gets_what_a_local_one_does(gen):
    with gen.tree(QUESTION, seed=3, max_tokens=9) as tree:
        steps = tree.root.expand(3)
        told = steps[0].append("so")
        deeper = told.expand(1, temperature=0.5)[0]
        shorter, scores = steps[1].at(2), deeper.score("yes")
    with served(gen) as client:
        tree = open_tree(client, seed=3, max_tokens=9)

        def act(node, action, **body):
            return client.ok("POST", f"{tree}/nodes/{node['id']}/{action}", body)

        children = act({"id": 1}, "expand", n=3)["nodes"]
        for child, step in zip(children, steps, strict=True):
            assert (child["token_ids"], child["logprobs"]) == (step.token_ids, step.logprobs)
        (last,) = act(act(children[0], "append", text="so"), "expand", temperature=0.5)["nodes"]
        assert last["token_ids"] == deeper.token_ids
        assert act(last, "score", text="yes")["logprobs"] == scores
        assert act(children[1], "at", count=2)["token_ids"] == shorter.token_ids

        act(children[0], "prune")
        assert client.ok("GET", f"{tree}/nodes/{last['id']}")["pruned"]
        assert client.call("POST", f"{tree}/nodes/{last['id']}/expand")[0] == 409
        assert sum(node["pruned"] for node in client.ok("GET", tree)["nodes"]) == 3
        for path in ("99/expand", "x/expand", "1/grow"):
            assert client.call("POST", f"{tree}/nodes/{path}")[0] == 404
        assert client.call("POST", f"{tree}/nodes/1/append", {})[0] == 400
        client.ok("DELETE", tree)
        assert gen.stats().pages_live == 0


def test_an_expansion_overrides_the_tree_s_defaults(thinker_folder):
    with rc.Generator(thinker_folder) as gen, served(gen, thinking=rc.Thinking(budget=3)) as client:
        path = open_tree(client, thinking_token_budget=1, stop="K") + "/nodes/1/expand"
        asked = [{}, {"thinking_token_budget": 2}, {"reasoning_effort": "high", "stop": ""}]
        nodes = [client.ok("POST", path, body)["nodes"][0] for body in asked]
        expected = [("so" + WRAP_UP, "O"), ("so b" + WRAP_UP, "O"), ("so b c" + WRAP_UP, "OK")]
        assert [(node["reasoning"], node["text"]) for node in nodes] == expected
        path = open_tree(client, response_format={"type": "json_object"}) + "/nodes/1/expand"
        assert client.call("POST", path, {"response_format": {"type": "text"}})[0] == 400


def test_trees_have_quotas(gen):
    with served(
        gen, limits=Limits(trees=2, tree_nodes=4, tree_tokens=50), ignore_eos=True
    ) as client:
        assert client.call("POST", "/v1/trees", {"prompt": "a", "quota": 51})[0] == 400
        small, other = open_tree(client, quota=10), open_tree(client)
        assert client.call("POST", "/v1/trees", {"prompt": "a"})[0] == 429
        (child,) = client.ok("POST", f"{small}/nodes/1/expand")["nodes"]
        assert len(child["token_ids"]) == 10
        assert client.call("POST", f"{small}/nodes/1/expand")[0] == 429
        assert client.call("POST", f"{other}/nodes/1/expand", {"n": 4})[0] == 400
        client.ok("POST", f"{other}/nodes/1/append", {"text": "a" * 50})
        assert client.call("POST", f"{other}/nodes/1/append", {"text": "a"})[0] == 429
        client.ok("DELETE", small)
        open_tree(client)


def test_an_unused_tree_expires_and_one_in_use_does_not(gen):
    with served(gen) as client:
        tree = open_tree(client, expires_in=1, ignore_eos=True)
        with contextlib.closing(client.send("POST", f"{tree}/nodes/1/expand", {"n": 128})):
            later = open_tree(client, expires_in=1.5)
            eventually(lambda: len(client.ok("GET", "/v1/trees")["data"]) == 1)
            assert [client.call("GET", one)[0] for one in (tree, later)] == [200, 404]
        eventually(lambda: gen.stats().pages_live == 0)
        assert client.call("GET", tree)[0] == 404


def test_an_abandoned_expansion_frees_its_pages(gen):
    with served(gen) as client:
        tree = open_tree(client, ignore_eos=True)
        before = gen.stats().pages_live
        with contextlib.closing(client.send("POST", f"{tree}/nodes/1/expand", {"n": 64})):
            eventually(lambda: gen.stats().pages_live > 100)
        eventually(lambda: gen.stats().pages_live == before)


def test_a_tree_can_be_grown_by_a_strategy(gen):
    with served(gen) as client:
        tree = open_tree(client, search="beam:width=2,children=2,step_tokens=4", max_tokens=12)
        eventually(lambda: client.ok("GET", tree)["search"]["status"] == "done")
        state = client.ok("GET", tree)
        best = next(node for node in state["nodes"] if node["id"] == state["best"])
        assert not best["pruned"]
        assert any(node["pruned"] for node in state["nodes"])
        assert client.ok("POST", f"{tree}/nodes/{best['id']}/expand")["nodes"]


@pytest.mark.parametrize(
    "path", sorted(Path(server.__file__).parent.glob("*.py")), ids=lambda p: p.name
)
def test_the_server_uses_only_the_public_api(path):
    """And helpers that know nothing of an engine."""
    source = path.read_text()
    assert set(re.findall(r"\brc\.(\w+)", source)) <= {*rc.__all__, "__version__"}
    assert not re.findall(r"(?<!self)(?<=[\w)\]])\._[a-z]\w*", source)
    imported = re.findall(r"^from \.\.(\w*) import (.*)", source, re.MULTILINE)
    modules = {name for module, names in imported for name in (module or names).split(", ")}
    assert modules <= {
        "_checks",
        "_describe",
        "_errors",
        "_grammar",
        "_specs",
        "_view",
        *rc.__all__,
    }
