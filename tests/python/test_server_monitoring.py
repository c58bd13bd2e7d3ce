"""What an operator and a router see: logs, metrics, health, load, and where a tree is."""

import contextlib
import dataclasses
import logging
import re
import signal

import pytest
from serving import QUESTION, command, eventually, served

import reasoning_core as rc
from reasoning_core.server import Limits, create_app

CHAT = "/v1/chat/completions"
ASKED = {"messages": QUESTION, "max_tokens": 4}
ENDLESS = {"messages": QUESTION, "max_tokens": 8000, "ignore_eos": True}


def headers_of(client, method, path, body=None, headers=None):
    with contextlib.closing(client.send(method, path, body, headers)) as connection:
        return connection.getresponse().headers


def test_a_request_s_id_is_echoed_or_made(gen):
    with served(gen) as client:
        for path, body in ((CHAT, ASKED), (CHAT, ASKED | {"stream": True}), (CHAT, {}), ("/x", {})):
            assert (
                headers_of(client, "POST", path, body, {"X-Request-Id": "r-1"})["x-request-id"]
                == "r-1"
            )
        for unfit in ("", "a b", "é", "a" * 200):
            made = headers_of(client, "POST", CHAT, ASKED, {"X-Request-Id": unfit})["x-request-id"]
            assert re.fullmatch("[0-9a-f]{24}", made)
        assert client.ok("POST", CHAT, ASKED | {"request_id": "mine"})["id"] == "chatcmpl-mine"
        assert headers_of(client, "POST", CHAT, ASKED | {"request_id": "a\r\nb: c"})["b"] is None


@pytest.mark.parametrize("level", ["debug", "warning"])
def test_the_log_has_every_refusal_and_no_prompt_or_key(tiny_folder, level):
    secret = [{"role": "user", "content": "hush, a prompt"}]
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "hush"}}}
    with command(tiny_folder, "--api-key=hush-key", f"--log-level={level}") as nobody:
        client = nobody.with_key("hush-key")
        client.call("POST", CHAT, ASKED | {"messages": secret}, {"X-Request-Id": "good"})
        wrong = [{"temperature": "hush"}, {"response_format": schema}, {"search": "hush"}]
        wrong += [{"model": "hush"}, {"structured_outputs": {"hush is here": 1}}]
        for number, more in enumerate(wrong):
            client.call("POST", CHAT, ASKED | more, {"X-Request-Id": f"bad{number}"})
        nobody.with_key("hush-wrong").call("GET", "/v1/models?key=hush-key")
        nobody.call("GET", "/hush%0Ahere")
        nobody.process.send_signal(signal.SIGTERM)
        log = nobody.process.stdout.read() + nobody.process.stderr.read()
    assert "hush" not in log
    assert re.findall(r"WARNING .* (4\d\d) ", log) == ["400"] * 3 + ["404", "400", "401", "404"]
    assert re.search(r"id=bad0 namespace=\S+ error=invalid_request_error param=temperature", log)
    assert bool(re.search(r"INFO .* 200 .* id=good .* completion_tokens=4", log)) == (
        level == "debug"
    )


def test_a_log_that_nobody_reads_stalls_nothing(tiny_folder):
    with command(tiny_folder) as client:
        for _ in range(600):  # Their lines are more than a pipe holds.
            assert client.call("GET", "/" + "x" * 120)[0] == 404
        client.process.send_signal(signal.SIGTERM)
        assert client.process.wait() == 0


def test_a_failure_is_logged_without_its_message(gen, caplog):
    def scorer(node):
        raise KeyError(node.path_text)

    with served(gen, scorers={"broken": scorer}) as client:
        body = ASKED | {"search": "best-of-n:n=2,scorer=broken", "request_id": "r-2"}
        status, reply = client.call("POST", CHAT, body)
    assert (status, "r-2" in reply["error"]["message"]) == (500, True)
    assert re.search(r"r-2 failed with KeyError.*in scorer", caplog.text, re.DOTALL)
    assert "Why" not in caplog.text


def test_replies_and_aborts_are_counted(gen, caplog):
    caplog.set_level(logging.INFO, "reasoning_core")
    with served(gen) as client:
        for body in (ASKED, ASKED | {"stream": True}, {}):
            client.call("POST", CHAT, body)
        with contextlib.closing(client.send("POST", CHAT, ENDLESS | {"n": 64})):
            eventually(lambda: gen.stats().runs_running == 64)
        eventually(lambda: "abort=disconnected" in caplog.text)
        text = client.ok("GET", "/metrics")
    counts = dict(re.findall(r'replies_total{.*status="(\d+)"} (\S+)', text))
    assert counts == {"200": "2.0", "400": "1.0", "499": "1.0"}
    assert re.search(r'aborts_total{cause="disconnected".*} 1\.0', text)
    assert re.search(r'request_success_total{finished_reason="abort".*} 64\.0', text)


def test_vllm_s_board_has_its_metrics(tiny_folder):
    with rc.Generator(tiny_folder, speculation="off", max_batch=1) as gen, served(gen) as client:
        usage = client.chat(n=3, max_tokens=50, extra={"ignore_eos": True}).usage
        expected = {
            "request_prompt_tokens_sum": 3 * usage.prompt_tokens,
            "request_generation_tokens_sum": 150,
            "request_max_num_generation_tokens_sum": 50,
            "inter_token_latency_seconds_count": 3 * 49,
            "spec_decode_num_draft_tokens_total": 0,
            "spec_decode_num_accepted_tokens_total": 0,
        }
        stages = [f"request_{stage}_time_seconds" for stage in ("queue", "prefill", "decode")]
        expected |= {f"{stage}_count": 3 for stage in stages}
        assert {name: client.metric(f"vllm:{name}") for name in expected} == expected
        measured = gen.latencies()
        assert measured.decode.sum == pytest.approx(measured.between_tokens.sum)
        assert measured.queue.sum > measured.decode.sum / 10  # Two of them waited for another.


def test_health_fails_while_there_is_work_and_no_progress(gen, monkeypatch):
    with served(gen, limits=Limits(health_seconds=0.05)) as client:
        idle = gen.stats()
        stats = [dataclasses.replace(idle, runs_waiting=1)]
        monkeypatch.setattr(gen, "stats", lambda: stats[-1])
        eventually(lambda: client.call("GET", "/health")[0] == 503)
        stats.append(dataclasses.replace(stats[0], steps=1))
        assert client.ok("GET", "/health")
        eventually(lambda: client.call("GET", "/health")[0] == 503)
        stats.append(dataclasses.replace(idle, steps=1))
        assert client.ok("GET", "/health")


def test_a_search_weighs_as_its_branches(gen):
    with served(gen, api_keys={"a": "a"}) as nobody:

        def load():
            (one,) = nobody.ok("GET", "/v1/loads")["loads"]
            return one

        search = ENDLESS | {"search": "vote:n=64"}
        with contextlib.closing(nobody.with_key("a").send("POST", CHAT, search)):
            eventually(lambda: load()["num_running_reqs"] > 1)
            busy = load()
        assert busy["num_running_reqs"] + busy["num_waiting_reqs"] == 64
        assert 0 < busy["token_usage"] == busy["num_used_tokens"] / busy["max_total_num_tokens"]
        eventually(lambda: load()["num_waiting_reqs"] == load()["num_used_tokens"] == 0)
        assert nobody.ok("GET", "/version") == {"version": rc.__version__}
        assert nobody.call("POST", "/tokenize", {"prompt": "a"})[0] == 401


def test_only_listed_sites_may_call_it_from_a_page(gen, tiny_folder):
    def allowed(client, origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        asking["Access-Control-Request-Headers"] = "authorization,content-type"
        before = headers_of(client, "OPTIONS", CHAT, None, asking)
        refused = headers_of(client, "POST", CHAT, {}, {"Origin": origin})
        return [one["access-control-allow-origin"] for one in (before, refused)]

    with served(gen) as client:
        assert allowed(client, "https://a.example") == [None] * 2
    with command(tiny_folder, "--cors-origin=https://A.example/") as client:
        assert allowed(client, "https://a.example") == ["https://a.example"] * 2
        assert allowed(client, "https://b.example") == [None] * 2
    for wrong in ("https://a.example", ["a.example"], ["https://a.example/path"]):
        with pytest.raises(rc.ArgumentError, match="cors_origins"):
            create_app(gen, cors_origins=wrong)


def test_a_request_for_a_tree_that_went_astray_says_so(gen):
    with served(gen, worker_name="gpu-0") as home, served(gen) as other:
        tree = home.ok("POST", "/v1/trees", {"prompt": "a"})["id"]
        status, reply = other.call("POST", f"/v1/trees/{tree}/nodes/1/expand")
        assert (status, reply["error"]["code"]) == (404, "wrong_worker")
        assert re.search("on the worker gpu-0.*x-session-id", reply["error"]["message"])
        home.ok("DELETE", f"/v1/trees/{tree}")
        assert home.call("GET", f"/v1/trees/{tree}")[1]["error"]["code"] == "tree_not_found"
