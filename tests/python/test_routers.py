"""Two workers behind other people's routers, as docs/cluster.md sets them up."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from routers import rerun_with_ray, router
from serving import QUESTION, Client, command, eventually
from stores import IS_ISOLATED

pytestmark = pytest.mark.slow

ANN, BOB, ROUTER = (f"sk-{name}-0123456789abcdef" for name in ("ann", "bob", "router"))
TENANTS = ["--api-key", ROUTER, "--tenant-api-key", f"ann:{ANN}", "--tenant-api-key", f"bob:{BOB}"]
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A venv of their own, or the one that REASONING_CORE_ROUTERS names."""
    if given := os.getenv("REASONING_CORE_ROUTERS"):
        return Path(given)
    folder = tmp_path_factory.mktemp("routers")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", "smg", "vllm-router"], check=True)
    return folder


@pytest.fixture
def workers(tiny_folder, tmp_path):
    (tmp_path / "keys").write_text(f"{ANN} ann\n{BOB} bob\n{ROUTER} router\n")
    with contextlib.ExitStack() as stack:
        keyed = [tiny_folder, "--api-keys", tmp_path / "keys", "--worker-name"]
        yield [stack.enter_context(command(*keyed, name)) for name in ("one", "two")]


def prompts_served(worker):
    return worker.metric("vllm:request_prompt_tokens_count")


def chat(topic):
    return [{"role": "user", "content": f"{topic} " * 100}]


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def test_smg_finds_the_cache_keeps_tenants_apart_and_fails_over(environment, workers):
    with router(environment, "smg", [one.url for one in workers], *TENANTS) as nobody:
        ann, bob = nobody.with_key(ANN), nobody.with_key(BOB)
        eventually(
            lambda: (
                ann.chat(chat(os.urandom(4).hex()), max_tokens=1)
                and all(map(prompts_served, workers))
            )
        )
        for topic in "abcdefgh":
            history, before = chat(topic), 0
            for _ in range(3):
                reply = ann.chat(history, max_tokens=4)
                assert cached(reply) >= before
                before = reply.usage.prompt_tokens - 32
                history += [{"role": "assistant", "content": "So."}, *QUESTION]
        assert cached(bob.chat(chat("a"), max_tokens=1)) == 0
        assert cached(ann.chat(chat("a"), max_tokens=1)) > 100
        assert nobody.with_key("wrong").call("POST", CHAT, {"messages": QUESTION})[0] == 401
        assert ann.chat(max_tokens=4, extra={"search": "vote:n=3"}).search["paths"] > 1

        workers[0].process.kill()
        workers[0].process.wait()
        for topic in "abcdefgh" * 3:
            assert ann.chat(chat(topic), max_tokens=2).choices
            assert list(bob.chat(chat(topic), max_tokens=2, stream=True))


def test_smg_sends_requests_past_a_worker_with_a_wide_search(environment, workers):
    settings = [*TENANTS, "--policy", "least_load", "--load-monitor-interval", "1"]
    search = {"messages": QUESTION, "search": "best-of-n:n=64", "ignore_eos": True}
    with (
        router(environment, "smg", [one.url for one in workers], *settings, key=ANN) as client,
        contextlib.closing(workers[0].with_key(BOB).send("POST", CHAT, search)),
    ):
        # The router has not seen that request, so only /v1/loads can tell it of the search.

        def all_go_past():
            before = prompts_served(workers[1])
            for _ in range(12):
                client.chat(chat(os.urandom(4).hex()), max_tokens=1)
            assert workers[0].metric("vllm:num_requests_running") == 64
            return prompts_served(workers[1]) - before == 12

        eventually(lambda: workers[0].metric("vllm:num_requests_running") == 64)
        eventually(all_go_past)


def check_that_trees_stay(client):
    def call(session, method, path, body=None):
        return client.call(method, f"/v1/trees{path}", body, {"X-Session-Id": f"s{session}"})

    trees = [call(session, "POST", "", {"prompt": "a"})[1]["id"] for session in range(24)]
    first, second = dict(
        zip((tree.split("-")[1] for tree in trees), range(24), strict=True)
    ).values()
    status, astray = call(first, "GET", f"/{trees[second]}")
    assert (status, astray["error"]["code"]) == (404, "wrong_worker")
    for session, tree in enumerate(trees):
        assert call(session, "POST", f"/{tree}/nodes/1/expand", {"max_tokens": 3})[0] == 200
        assert call(session, "POST", f"/{tree}/nodes/2/prune", {})[0] == 200
        assert len(call(session, "GET", f"/{tree}")[1]["nodes"]) == 2
    return trees


def test_vllm_router_keeps_a_tree_on_its_worker_but_under_its_own_key(environment, workers):
    urls, settings = [one.url for one in workers], ["--policy", "consistent_hash"]
    with router(environment, "vllm-router", urls, *settings, "--api-key", ROUTER, key=ANN) as ann:
        trees = check_that_trees_stay(ann)
    listed = [one.with_key(ROUTER).ok("GET", "/v1/trees")["data"] for one in workers]
    assert sum(map(len, listed)) == len(trees)


def test_ray_serve_keeps_a_tree_on_its_worker_and_tenants_apart(tiny_folder, tmp_path):
    if not IS_ISOLATED:
        rerun_with_ray("ray[serve]", __file__, "ray_serve", tmp_path)
        return
    (tmp_path / "keys.json").write_text(json.dumps({ANN: "ann", BOB: "bob"}))
    example = Path(__file__).parents[2] / "examples/ray/serve.py"
    with subprocess.Popen([sys.executable, example, tiny_folder, tmp_path / "keys.json"]) as ray:
        try:
            ann = Client(8000, ANN)

            def serves():
                assert ray.poll() is None
                with contextlib.suppress(ConnectionError):
                    asked = (ann.call("GET", "/v1/trees/tree-x-" + "0" * 24) for _ in range(20))
                    return (
                        len({str(reply) for status, reply in asked if "worker" in str(reply)}) == 2
                    )

            eventually(serves)
            tree = check_that_trees_stay(ann)[0]
            as_bob = ann.with_key(BOB).call(
                "GET", f"/v1/trees/{tree}", None, {"X-Session-Id": "s0"}
            )
            assert as_bob[1]["error"]["code"] == "tree_not_found"
            assert list(ann.chat(max_tokens=4, stream=True))
        finally:
            ray.terminate()  # SIGINT would not do, since a background job inherits it ignored.
