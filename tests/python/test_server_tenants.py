"""What one tenant can make the server do and keep. bench/tenants.py measures it."""

import contextlib
import json
import socket
import sys
import threading

import pytest
from checkpoints import TOKENIZER_SIZE
from hypothesis import given
from hypothesis import strategies as st
from serving import QUESTION, command, eventually, served

import reasoning_core as rc
from reasoning_core import _quoting
from reasoning_core.search import _math_process
from reasoning_core.server import Limits, _encoding, _receiving, _requests

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
KEYS = {"a": "a", "b": "b"}
ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}


@contextlib.contextmanager
def two_tenants(gen, **limits):
    with served(gen, api_keys=KEYS, limits=Limits(**limits)) as nobody:
        yield nobody.with_key("a"), nobody.with_key("b")


def code_of(reply):
    status, body = reply
    return status, status != 200 and body["error"]["code"]


@pytest.mark.parametrize("settings", [{"max_batch": 16}, {"kv_cache": "1MiB"}], ids=str)
def test_a_crowd_does_not_keep_another_tenant_waiting(tiny_folder, settings):
    crowd = ENDLESS | {"n": 128, "max_tokens": 3000, "priority": -1000}
    with (
        rc.Generator(tiny_folder, **settings) as gen,
        two_tenants(gen) as (a, b),
        contextlib.closing(a.send("POST", TEXT, crowd)),
    ):
        eventually(lambda: gen.stats().runs_waiting > 64 and gen.stats().steps > 100)
        assert b.complete("b" * 200, max_tokens=1).choices
        assert gen.stats().runs_waiting > 64


def test_a_text_that_is_far_too_long_is_never_tokenised_whole(gen, monkeypatch):
    tokenizer, longest = gen._model.tokenizer, []
    encode = tokenizer._encode
    monkeypatch.setattr(tokenizer, "_encode", lambda t, s: longest.append(len(t)) or encode(t, s))
    huge = "1" * 4_000_000
    chat = [{"role": "user", "content": huge}]
    with served(gen) as client:
        node = f"/v1/trees/{client.ok('POST', '/v1/trees', {'prompt': 'a'})['id']}/nodes/1"
        for path, body in [
            (CHAT, {"messages": chat}),
            (CHAT, {"messages": chat, "search": "vote"}),
            (TEXT, {"prompt": ["a", huge]}),
            ("/v1/trees", {"prompt": huge}),
            (f"{node}/append", {"text": huge}),
            (f"{node}/append", {"messages": chat}),
            (f"{node}/score", {"text": huge}),
        ]:
            assert code_of(client.call("POST", path, body)) == (400, "context_length_exceeded")
    for call in (gen.generate, gen.chat, gen.tree):
        with pytest.raises(rc.CapacityError):
            call(huge)
    assert max(longest) <= 2**15


def test_other_threads_run_while_a_text_is_tokenised(gen):
    interval, done = sys.getswitchinterval(), threading.Event()
    sys.setswitchinterval(1000)  # So only a call that lets go of the GIL lets this thread go on.
    try:
        thread = threading.Thread(target=lambda: (gen.tokenize("a b" * 300_000), done.set()))
        thread.start()
        assert not done.is_set()
    finally:
        sys.setswitchinterval(interval)
    thread.join()


def test_a_special_token_is_quoted_wherever_a_window_ends(gen):
    for before in range(_quoting._WINDOW - 6, _quoting._WINDOW + 2):
        ids = gen.tokenize([{"role": "user", "content": "x" * before + "<|b|><|b|>"}])
        assert gen.tokenize("<|b|>", continuation=True)[0] not in ids
        assert gen.detokenize(ids).count("<|b|>") == 2


def test_a_tenant_s_slow_work_takes_only_a_few_threads(gen, monkeypatch):
    prepare, inside, gate = _requests.Translator.prepare, [], threading.Event()

    def slow(self, body, namespace):
        if namespace == "a":
            inside.append(body)
            gate.wait()
        return prepare(self, body, namespace)

    monkeypatch.setattr(_requests.Translator, "prepare", slow)
    with two_tenants(gen) as (a, b), contextlib.ExitStack() as waiting:
        waiting.callback(gate.set)
        for body in [{"prompt": "a"}] * 20 + [{"prompt": "a", "user": "u" * 2**18}] * 3:
            waiting.enter_context(contextlib.closing(a.send("POST", TEXT, body)))
        eventually(lambda: len(inside) == 5)
        assert b.complete("b", max_tokens=1).choices
        assert len(inside) == 5


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"prompt": "a", "metadata": [[]] * 1001}, "1,000 strings, arrays"),
        ({"prompt": [1] * 2002}, "2,000 values"),
        ({"prompt": "a", "stop_token_ids": [1] * 1025}, "at most 1024"),
        ({"prompt": [0.5] * 1500}, "prompt.0"),
        ({"prompt": "a", **{f"k{i}": 0 for i in range(33)}}, "32 fields"),
        ({"prompt": "a" * 8000, "echo": True, "logprobs": 20, "n": 32}, "4,194,304 log-prob"),
        ({"prompt": "a", "search": "debate:prompt={answers}{answers}"}, "only once"),
        ({"prompt": "a", "logit_bias": dict.fromkeys(range(TOKENIZER_SIZE), -100)}, "bans every"),
        (
            {"prompt": "a", "min_tokens": 2, "stop_token_ids": list(range(TOKENIZER_SIZE))},
            "rule out",
        ),
        ({"prompt": "a", "regex": "(?i)" + r"[\s\S]" * 10_000}, "more than 1 s"),
        ({"prompt": "a", "ebnf": "\n" * 60_000}, "neither Lark nor GBNF"),
        (
            {"prompt": "a", "search": {"type": "beam", "width": 10**3000, "children": 10**3000}},
            "limit of",
        ),
    ],
    ids=lambda one: one if isinstance(one, str) else "",
)
def test_what_is_beyond_a_limit_is_refused_with_the_limit(gen, body, said):
    with served(gen, limits=Limits(body_items=1000)) as client:
        status, reply = client.call("POST", TEXT, body)
        assert status == 400
        assert said in reply["error"]["message"]


def test_a_template_cannot_be_made_to_multiply_an_argument(folder):
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content + eos_token + x }}{% endfor %}"
    )
    with rc.Generator(folder) as gen:
        for arguments, said in (({"eos_token": "e" * 300}, "256"), ({"x": "x" * 10**6}, "16,777")):
            with pytest.raises(rc.ArgumentError, match=said):
                gen.tokenize(QUESTION * 1000, chat_template_kwargs={"x": ""} | arguments)


JSON = st.recursive(
    st.none() | st.integers() | st.text('a"\\[{]}é\n'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('"\\[a'), inner),
)


@given(JSON, st.sampled_from([0, 8191, 8192, 20_000]))
def test_items_are_counted_without_parsing(value, escapes):
    def items(one):
        inside = [*one, *one.values()] if isinstance(one, dict) else one
        return 1 + sum(map(items, inside)) if isinstance(inside, list) else isinstance(one, str)

    whole = ['"' * escapes + "[", value]
    assert _receiving._count_items(json.dumps(whole), Limits())[0] == items(whole)


@given(JSON, st.integers(1, 3))
def test_lazy_json_is_the_same_json(value, batch):
    def lazy(one):
        if isinstance(one, dict):
            return {key: lazy(item) for key, item in one.items()}
        if isinstance(one, list):
            return _encoding.LazyArray(map(lazy, one), batch)
        return _encoding.LazyText(one) if isinstance(one, str) else one

    assert json.loads("".join(_encoding.pieces(*_encoding.outline(lazy(value))))) == value


def test_trees_fill_only_their_own_tenant_s_memory_even_when_pruned(gen):
    with two_tenants(gen, tenant_bytes=2**22) as (a, b):
        tree = f"/v1/trees/{a.ok('POST', '/v1/trees', {'prompt': 'a'})['id']}"
        wide = {"n": 4, "max_tokens": 100, "top_logprobs": 20, "ignore_eos": True}
        rounds = 0
        while (reply := a.call("POST", f"{tree}/nodes/1/expand", wide))[0] == 200:
            a.ok("POST", f"{tree}/nodes/{reply[1]['nodes'][0]['id']}/prune")
            rounds += 1
            assert rounds < 20
        assert rounds > 5
        assert code_of(reply) == (429, "memory_limit")
        assert len(a.ok("GET", tree)["nodes"]) == 1 + 4 * rounds
        assert b.complete("b" * 8000, max_tokens=1).choices
        a.ok("DELETE", tree)
        assert a.complete("a" * 8000, max_tokens=1).choices


@pytest.mark.parametrize("how", ["completion", "expansion", "search"])
def test_work_that_outgrows_the_memory_is_ended_and_gives_it_back(gen, how):
    with two_tenants(gen, tenant_bytes=2**21) as (a, _):
        tree = f"/v1/trees/{a.ok('POST', '/v1/trees', {'prompt': 'a'})['id']}"
        path, body = {
            "completion": (TEXT, ENDLESS | {"n": 64}),
            "expansion": (f"{tree}/nodes/1/expand", {"n": 64, "ignore_eos": True}),
            "search": (TEXT, ENDLESS | {"search": "best-of-n:n=64"}),
        }[how]
        assert code_of(a.call("POST", path, body))[1] == "memory_limit"
        assert a.ok("GET", tree)["nodes"]
        a.ok("DELETE", tree)
        assert gen.stats().pages_live == 0
        assert a.complete("a" * 8000, max_tokens=1).choices


def test_bodies_that_never_end_count_against_their_tenant(gen):
    with two_tenants(gen, tenant_bytes=2**22) as (a, b), contextlib.ExitStack() as open_ones:
        for _ in range(6):
            sent = a.send("POST", TEXT, b" " * 100_000, {"Content-Length": "200000"})
            open_ones.enter_context(contextlib.closing(sent))
        large = {"prompt": "a", "max_tokens": 1, "user": "u" * 100_000}
        eventually(lambda: a.call("POST", TEXT, large)[0] == 429)
        b.ok("POST", TEXT, large)


def test_masks_are_the_same_when_matchers_have_to_be_made_again(smollm):
    """Sixteen runs of this pattern make more states than a namespace may keep."""
    options = {"grammar": "start: /.*e.{40}/", "max_tokens": 40, "seed": 1}
    together = smollm.generate_many(["Hi"] * 16, **options)
    assert together[5].token_ids == smollm.generate("Hi", index=5, **options).token_ids


def test_a_namespace_s_slow_answer_does_not_keep_another_from_being_graded(monkeypatch):
    ask, entered, gate = _math_process._Worker.ask, threading.Event(), threading.Event()

    def slow(self, *answers):
        if answers == ("slow",):
            entered.set()
            gate.wait()
        return ask(self, *answers)

    def ask_slowly():
        with _math_process.asking_for("a"):
            _math_process.ask("slow")

    monkeypatch.setattr(_math_process._Worker, "ask", slow)
    thread = threading.Thread(target=ask_slowly)
    thread.start()
    entered.wait()
    try:
        assert _math_process.ask("2/4", "0.5") is True
    finally:
        gate.set()
        thread.join()


def exchange(client, *pieces):
    """All that the server says until it closes the connection."""
    said = b""
    with socket.create_connection(("127.0.0.1", client.port), timeout=60) as connection:
        with contextlib.suppress(ConnectionError):
            for piece in pieces:
                connection.sendall(piece)
        with contextlib.suppress(ConnectionError):
            while data := connection.recv(2**16):
                said += data
    return said


def test_connections_have_limits_before_any_key_is_shown(tiny_folder):
    get = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
    post = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
    limits = ["--limit=header_seconds=0.3", "--api-key=sesame"]
    with command(tiny_folder, *limits) as client:
        assert exchange(client) == exchange(client, get) == b""
        for flood in (
            [b"A: " + b"a" * 40_000 + b"\r\n\r\n"],
            [b"A: ", *[b"a" * 2**20] * 100],
            [b"A: a\r\n" * 300],
        ):
            assert exchange(client, get, *flood).startswith(b"HTTP/1.1 431")
        long = get + b"Connection: close\r\nA: " + b"a" * 30_000 + b"\r\n\r\n"
        assert exchange(client, long).startswith(b"HTTP/1.1 200")
        trailer = post + b"Transfer-Encoding: chunked\r\n\r\n0\r\nA: " + b"a" * 2**20
        assert b"HTTP/1.1 200" not in exchange(client, trailer)
        assert exchange(client, (get + b"\r\n") * 1000).count(b"200 OK") < 20
        assert client.metric("reasoning_core:aborts_total") >= 3
        assert client.with_key("sesame").chat(QUESTION, max_tokens=1).choices


def test_neither_readers_nor_senders_that_dawdle_can_take_every_connection(tiny_folder):
    limits = ["--limit=connections=12", "--api-key=a", "--api-key=b"]
    pages = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n" * 8
    with command(tiny_folder, *limits) as nobody, contextlib.ExitStack() as stack:
        for _ in range(12):
            upload = nobody.with_key("a").send("POST", TEXT, b"{", {"Content-Length": "99"})
            stack.enter_context(contextlib.closing(upload))
        for _ in range(12):
            reader = stack.enter_context(socket.socket())
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            reader.connect(("127.0.0.1", nobody.port))
            with contextlib.suppress(ConnectionError):
                for _ in range(16):
                    reader.sendall(pages)
                    nobody.ok("GET", "/health")
        assert nobody.with_key("b").chat(max_tokens=1).choices


def test_an_offer_of_http_2_is_passed_over(tiny_folder):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"}
    with command(tiny_folder) as client:
        assert client.call("POST", TEXT, {"prompt": "a" * 5000, "max_tokens": 1}, offer)[0] == 200


def test_idle_connections_make_way_for_new_ones(tiny_folder):
    with command(tiny_folder, "--limit=connections=8", "--limit=header_seconds=600") as client:
        stream = client.chat(stream=True, n=8, max_tokens=500, extra={"ignore_eos": True})
        with contextlib.ExitStack() as stack:
            address = ("127.0.0.1", client.port)
            silent = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(20)]
            assert silent[0].recv(1) == b""
            assert client.ok("GET", "/health")
        assert [one.choices[0].finish_reason for one in stream].count("length") == 8
