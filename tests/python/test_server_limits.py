"""Tenants, limits, lost clients, and the `serve` command."""

import contextlib
import json
import signal
import socket

import openai
import pytest
from serving import QUESTION, command, eventually, served
from test_cli import cli

import reasoning_core as rc
from reasoning_core._cli.keys import gather_keys
from reasoning_core.server import Limits

CHAT = "/v1/chat/completions"
LONG = {"messages": QUESTION, "max_tokens": 8000, "n": 64, "ignore_eos": True}


def idle(gen):
    stats = gen.stats()
    return stats.pages_live == stats.runs_running == stats.runs_waiting == 0


def test_a_key_opens_one_namespace(gen):
    with served(gen, api_keys={"ka": "a", "ka2": "a", "kb": "b"}) as nobody:
        a, a2, b, wrong = map(nobody.with_key, ("ka", "ka2", "kb", "kc"))
        for stranger in (nobody, wrong):
            with pytest.raises(openai.AuthenticationError):
                stranger.chat(max_tokens=1)
            for path in ("/v1/models", "/v1/trees", "/v1/trees/x", "/v1/trees/x/nodes/1"):
                assert stranger.call("GET", path)[0] == 401
        usages = [one.complete("x" * 100, max_tokens=1).usage for one in (a, b, a2)]
        assert [usage.prompt_tokens_details.cached_tokens > 0 for usage in usages] == [0, 0, 1]

        tree = f"/v1/trees/{a.ok('POST', '/v1/trees', {'prompt': 'secret'})['id']}"
        assert b.ok("GET", "/v1/trees")["data"] == []
        uses = [("GET", ""), ("GET", "/nodes/1"), ("POST", "/nodes/1/prune"), ("DELETE", "")]
        assert [b.call(method, tree + path)[0] for method, path in uses] == [404] * 4
        assert [a2.call(method, tree + path)[0] for method, path in uses] == [200] * 4


def test_a_namespace_s_quota_is_not_retried(gen):
    gen.set_quota(5)
    with served(gen, ignore_eos=True) as client:
        assert client.complete("a").usage.completion_tokens == 5
        with pytest.raises(openai.RateLimitError) as refusal:
            client.complete("a")
        assert refusal.value.code == "insufficient_quota"
        assert refusal.value.response.headers["X-Should-Retry"] == "false"


def nested(levels):
    return b'{"prompt": "a", "metadata": %b1%b}' % (b"[" * (levels - 1), b"]" * (levels - 1))


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (nested(8), 200),
        (nested(9), 400),
        (nested(40_000), 400),
        (b" " * 100_001, 413),
        ([b" " * 60_000] * 2, 413),  # In chunks, with no length.
        ({"prompt": "a", "n": 4}, 200),
        ({"prompt": "a", "n": 5}, 400),
        ({"prompt": ["a", "b"], "n": 3}, 400),
        ({"prompt": "a", "search": "vote:n=5"}, 400),
        ({"prompt": "\ud800"}, 400),
        ({"prompt": [10**30]}, 400),
        ({"prompt": [[]]}, 400),
        ({"prompt": "a", "max_tokens": 10**30}, 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (b'{"prompt": "a", "temperature": 1e999}', 400),
        (b'{"prompt": "\xff"}', 400),
        (b'{"prompt": "a", "seed": %b}' % (b"9" * 5000), 400),
        (b"[]", 400),
        (b"", 400),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bodies_have_limits(gen, body, status):
    with served(gen, limits=Limits(body_bytes=100_000, nesting=8, n=4)) as client:
        got, answer = client.call("POST", "/v1/completions", body)
        assert got == status, answer
        assert status == 200 or set(answer["error"]) == {"message", "type", "param", "code"}


def test_a_form_from_another_site_is_refused(gen):
    with served(gen) as client:
        assert client.call("POST", CHAT, LONG, {"Content-Type": "text/plain"})[0] == 415


def test_a_full_queue_refuses_only_its_own_tenant(gen):
    with served(gen, api_keys={"a": "a", "b": "b"}, limits=Limits(queue=64)) as client:
        a, b = client.with_key("a"), client.with_key("b")
        with contextlib.closing(a.send("POST", CHAT, LONG)):
            eventually(lambda: gen.stats().runs_running)
            with pytest.raises(openai.RateLimitError):
                a.chat(max_tokens=1)
            assert b.chat(max_tokens=1).choices
        eventually(lambda: a.call("POST", "/v1/completions", {"prompt": "a"})[0] == 200)


@pytest.mark.parametrize(
    "more", [{}, {"stream": True}, {"n": 1, "search": "best-of-n:n=64"}], ids=str
)
def test_a_disconnect_frees_the_pages(gen, more):
    with served(gen) as client:
        with contextlib.closing(client.send("POST", CHAT, LONG | more)):
            eventually(lambda: gen.stats().tokens_generated)
        eventually(lambda: idle(gen))
        assert gen.stats().tokens_generated < 64 * 4000


def test_a_stalled_reader_is_dropped(gen):
    body = json.dumps(LONG | {"stream": True, "logprobs": True, "top_logprobs": 20})
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with served(gen, limits=Limits(stall_seconds=0.2)) as client, socket.socket() as reader:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.connect(("127.0.0.1", client.port))
        reader.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: gen.stats().tokens_generated)
        eventually(lambda: idle(gen))
        assert gen.stats().tokens_generated < 64 * 4000
        assert client.call("POST", CHAT, b"{", {"Content-Length": "9"})[0] == 408


def test_a_reader_that_falls_behind_gets_every_event_whole(gen):
    more = {"n": 8, "max_tokens": 1500, "stream": True, "logprobs": True, "top_logprobs": 20}
    with served(gen) as client, contextlib.closing(client.send("POST", CHAT, LONG | more)) as late:
        eventually(lambda: gen.stats().tokens_generated == 8 * 1500)
        lines = late.getresponse().read().splitlines()
    choices = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith(b"data: {")]
    assert max(map(len, lines)) > 2**16  # It was written in pieces.
    assert sum(len(one["logprobs"]["content"]) for one in choices if "logprobs" in one) == 8 * 1500


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_sigterm_lets_requests_finish(tiny_folder):
    with command(tiny_folder) as client:
        stream = client.chat(max_tokens=3000, n=4, stream=True, extra={"ignore_eos": True})
        client.process.send_signal(signal.SIGTERM)
        eventually(lambda: refuses_connections(client.port))
        endings = [chunk.choices[0].finish_reason for chunk in stream]
        assert list(filter(None, endings)) == ["length"] * 4
        assert client.process.wait() == 0
        assert client.process.stderr.read() == ""


def test_a_request_that_outlasts_the_drain_is_told(tiny_folder):
    with command(tiny_folder, "--drain-seconds=0") as client:
        stream = client.chat(stream=True, extra=LONG)
        client.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert client.process.wait() == 0


def test_without_keys_only_local_names_are_answered(tiny_folder):
    with command(tiny_folder, "--limit=n=2") as client:
        for host, status in (("localhost:1", 200), ("[::1]", 200), ("rebound.example", 403)):
            assert client.call("GET", "/v1/models", headers={"Host": host})[0] == status
        with pytest.raises(openai.BadRequestError, match="at most 2"):
            client.chat(n=3)
        done = cli("serve", tiny_folder, f"--port={client.port}")
        assert (done.returncode, "cannot listen" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    "data", ["# Ours\r\nk1 a\r\n\r\nk2\ta # Ann's\r\n".encode("utf-16"), b'{"k1": "a", "k2": "a"}']
)
def test_keys_come_from_a_file(tiny_folder, tmp_path, data):
    (tmp_path / "keys").write_bytes(data)
    with command(tiny_folder, "--api-keys", tmp_path / "keys", "--api-key=k3") as client:
        client.with_key("k1").ok("POST", "/v1/trees", {"prompt": "a"})
        trees = [client.with_key(key).ok("GET", "/v1/trees")["data"] for key in ("k2", "k3")]
        assert list(map(len, trees)) == [1, 0]
        assert client.call("GET", "/v1/trees")[0] == 401


SECRET = "hush-9f8e7d6c5b4a39281706"


@pytest.mark.parametrize(
    "text",
    [
        f"key namespace\n{SECRET} a",
        f"API_KEY Tenant\n{SECRET} a",
        f"Keys\n{SECRET}",
        f"team-a {SECRET}",
        f"alice {SECRET}",
        f"k8s {SECRET}",
        f"client_secret client\n{SECRET} a",
        f"{SECRET} a\ntenant2 hush1",
        f"acme-2024x sk-{SECRET}",
        json.dumps({"research-team-alpha": SECRET}),
    ],
)
def test_no_word_becomes_a_key_by_accident(tmp_path, text):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(rc.ArgumentError, match=r"(line|entry) \d: this is a word") as refusal:
        gather_keys([], tmp_path / "keys")
    assert "hush" not in str(refusal.value)
    (tmp_path / "keys").write_text(f"{SECRET} team-a\nxKqPzRmWnBvTyLcD b")
    assert gather_keys([], tmp_path / "keys") == {SECRET: "team-a", "xKqPzRmWnBvTyLcD": "b"}


@pytest.mark.parametrize(
    "text", ["", "hush a b", "hush,a", '{"hush": 1}', f"{SECRET} a\n{SECRET} b", "key namespace"]
)
def test_a_wrong_file_of_keys_is_refused_without_quoting_one(tiny_folder, tmp_path, text):
    (tmp_path / "keys").write_text(text)
    done = cli("serve", tiny_folder, "--port=0", "--api-keys", tmp_path / "keys")
    assert done.returncode == 1
    assert "hush" not in done.stderr
    assert "Traceback" not in done.stderr


def test_limits_are_checked():
    with pytest.raises(rc.ArgumentError, match="queue must be a whole number above 0"):
        Limits(queue=0)
