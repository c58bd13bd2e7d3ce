"""The remote tier on a real Valkey or Redis server, and on a real Mooncake master."""

import contextlib
import gc
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import valkey
from serving import command, eventually
from stores import IS_ISOLATED, ISOLATE, Mooncake, Valkey, free_port

import reasoning_core as rc
from reasoning_core import _core, _remote
from reasoning_core._remote.mooncake import MooncakeStore
from reasoning_core._remote.valkey import ValkeyStore

OPTIONS = {"max_tokens": 8, "seed": 1, "ignore_eos": True}
KINDS = pytest.mark.parametrize("kind", [Valkey, Mooncake])
PREFILL = """
import json, sys
import reasoning_core as rc
gen = rc.Generator(sys.argv[1], remote_cache=sys.argv[2])
print(gen.prefill(json.load(sys.stdin)))
"""
LATE = """
import ctypes, os, signal, sys, time
from reasoning_core._remote import mooncake, open_store
store, holder, has_given_up = open_store(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
memory = ctypes.create_string_buffer(b"a" * 64 * 8200, 64 * 8200)
start = ctypes.addressof(memory)
store.register((start, len(memory)))
keys = [str(i) for i in range(64)]
values = [((start + i * 8200, 8192), (start + i * 8200 + 8192, 8)) for i in range(64)]
assert all(store.put(keys, values)) and all(store.get(keys, values))
if has_given_up:
    mooncake._GIVES_UP_SECONDS = 0.5
os.kill(holder, signal.SIGSTOP)
try:
    sys.exit(store.get(keys, values))
except ConnectionError:
    assert (store._connected is None) == has_given_up
ctypes.memset(start, 0, len(memory))
os.kill(holder, signal.SIGCONT)
time.sleep(1)
assert not any(memory.raw)
store.close()
assert all(store.get(keys, values))
store.close()
if os.fork() == 0:
    try:
        open_store(sys.argv[1])
    except RuntimeError:
        os._exit(0)
    os._exit(1)
assert os.wait()[1] == 0
"""


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(5, 261), k=length)


@pytest.fixture
def check(gen):
    """Has a worker answer as a local run does, and gives the tokens that it found."""

    def run(worker, prompt):
        result, expected = worker.generate(prompt, **OPTIONS), gen.generate(prompt, **OPTIONS)
        assert (result.token_ids, result.logprobs) == (expected.token_ids, expected.logprobs)
        return result.usage.cached_tokens

    return run


@pytest.fixture
def worker(tiny_folder):
    return lambda url, **options: rc.Generator(tiny_folder, remote_cache=url, **options)


def intercept(monkeypatch, method, before):
    for adapter in (ValkeyStore, MooncakeStore):

        def call(self, keys, *more, real=getattr(adapter, method)):  # noqa: B008
            if ":model:" not in keys[0]:
                before(keys)
            return real(self, keys, *more)

        monkeypatch.setattr(adapter, method, call)


def warnings_in(capfd):
    return capfd.readouterr().err.splitlines()


@pytest.mark.skipif(IS_ISOLATED, reason="Mooncake's tests run here already")
@pytest.mark.slow
def test_in_a_network_with_only_loopback():
    if subprocess.run([*ISOLATE, "true"]).returncode != 0:
        pytest.skip("Mooncake was not tested, since no network namespace can be made")
    tests = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "Mooncake", __file__]
    done = subprocess.run([*ISOLATE, *tests], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


@KINDS
def test_another_process_computes_at_most_one_page(kind, tiny_folder, worker, check, capfd):
    prompt = prompt_of(4096)
    with kind() as store:
        first = [sys.executable, "-c", PREFILL, tiny_folder, store.url]
        done = subprocess.run(first, input=json.dumps(prompt), stdout=subprocess.PIPE, text=True)
        assert (done.returncode, done.stdout) == (0, "4096\n")
        with worker(store.url) as second:
            assert check(second, prompt) == 4096
            assert second.stats().remote_hits == 128
            assert second.stats().tokens_computed < 32
            assert second.generate(prompt, namespace="b", **OPTIONS).usage.cached_tokens == 0
    assert not warnings_in(capfd)


@pytest.mark.parametrize("method", ["get", "put"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize(
    ("kind", "part"), [(Valkey, "server"), (Mooncake, "server"), (Mooncake, "holder")]
)
def test_a_store_that_fails_in_a_transfer_costs_no_token_and_is_used_again(
    kind, part, number, method, worker, check, monkeypatch, capfd
):
    with kind() as store:
        with worker(store.url) as first:
            assert first.prefill(prompt_of(4096)) == 4096
        with worker(store.url.replace("timeout=60", "timeout=1")) as second:
            calls = iter(range(1000))
            intercept(
                monkeypatch, method, lambda _: next(calls) == 1 and store.signal(part, number)
            )
            prompt = prompt_of(4096, seed=method == "put")
            assert check(second, prompt) < 4096
            eventually(lambda: second.stats().remote_errors)
            check(second, prompt_of(200, seed=2))
            store.recover()
            check(second, prompt)  # No late transfer has spoilt what it computed.
            eventually(lambda: second.prefill(prompt_of(256, seed=3)) == 256)
            eventually(lambda: second.stats().remote_available)
            second.clear_cache()
            hits = second.stats().remote_hits
            check(second, prompt_of(256, seed=3))
            assert second.stats().remote_hits > hits
    warnings = warnings_in(capfd)
    assert ["the remote cache" in line for line in warnings] == [True], warnings


@pytest.mark.parametrize("kind", [Mooncake])
@pytest.mark.parametrize("has_given_up", [False, True])
def test_a_read_that_has_failed_writes_nothing_later(kind, has_given_up):
    """If Mooncake has given up, its transfers are still going, and the client must be closed."""
    with kind() as store:
        url = store.url.replace("timeout=60", "timeout=1")
        words = [url, store.processes["holder"].pid, int(has_given_up)]
        own = {name: value for name, value in os.environ.items() if not name.startswith("MC_")}
        subprocess.run([sys.executable, "-c", LATE, *map(str, words)], env=own, check=True)


def test_a_store_that_trickles_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as server:

        def trickle():
            with server.accept()[0] as client, contextlib.suppress(OSError):
                client.sendall(b"+OK\r\n+OK\r\n$1000000\r\n")
                while True:
                    client.sendall(b"x")
                    time.sleep(0.01)

        thread = threading.Thread(target=trickle)
        thread.start()
        store = _remote.open_store(f"valkey://127.0.0.1:{server.getsockname()[1]}?timeout=0.3")
        with pytest.raises(valkey.TimeoutError):
            store.exists(["key"])
        thread.join()


@KINDS
def test_a_corrupted_value_is_replaced(kind, worker, check, monkeypatch, capfd):
    prompt, keys = prompt_of(256), []
    intercept(monkeypatch, "put", keys.extend)
    with kind() as store:
        with worker(store.url) as first:
            first.prefill(prompt)
            size = first.stats().page_bytes + 8
        for key, wrong in zip(keys, (size, size, size - 1, size + 1), strict=False):
            store.overwrite(key, b"x" * wrong)
        for cached in (128, 256):
            with worker(store.url) as other:
                assert check(other, prompt) == cached
    (warning,) = warnings_in(capfd)
    assert "damaged" in warning


@KINDS
def test_a_full_store_costs_no_token(kind, worker, check, capfd):
    with kind(2) as store, worker(store.url) as first:
        published = [first.prefill(prompt_of(4096, seed)) for seed in range(12)]  # 24 MiB.
        # Mooncake may evict, where this Valkey refuses.
        warned = warnings_in(capfd)
        assert ["full" in line for line in warned] == [True] * (min(published) < 4096)
        check(first, prompt_of(4096, 99))
        assert first.stats().remote_available
        # Mooncake may refuse a page of that last prompt although it took all the others.
        assert ["full" in line for line in warned + warnings_in(capfd)] in ([], [True])
        with worker(store.url) as second:
            assert 0 < sum(check(second, prompt_of(4096, seed)) for seed in range(12)) < 12 * 4096


def test_sleeping_registers_no_memory_twice(worker, monkeypatch):
    opened = []
    open_store = _remote.open_store
    monkeypatch.setattr(
        _remote, "open_store", lambda url: opened.append(open_store(url)) or opened[0]
    )
    with Valkey() as store, worker(store.url) as gen:
        regions = len(opened[0]._registered)
        gen.sleep()
        gen.wake()
        assert len(opened[0]._registered) == regions > 0


@KINDS
def test_a_saved_tree_resumes_on_another_worker(kind, worker, tmp_path):
    with kind() as store:
        with worker(store.url) as first, first.tree(prompt_of(100), **OPTIONS) as tree:
            branch = tree.root.expand(2, max_tokens=300)[1]
            tree.save(tmp_path / "search")
            expected = branch.expand()[0].logprobs
        with worker(store.url) as second:
            (resumed,) = second.load_tree(tmp_path / "search").root.children[1].expand()
            assert (resumed.logprobs, resumed.usage.cached_tokens) == (expected, 384)


@KINDS
def test_a_store_that_is_not_there_yet_gives_a_warning(kind, worker, check):
    store = kind()
    with pytest.warns(RuntimeWarning, match=f"127.0.0.1:{store.port}.*refused"):
        alone = worker(store.url)
    assert (alone.prefill(prompt_of(64)), alone.stats().remote_available) == (0, 0)
    with store, alone:
        eventually(lambda: alone.prefill(prompt_of(64)) == 64)


@KINDS
def test_three_servers_share_the_work(kind, tiny_folder, gen):
    with kind() as store:
        shared = f"--remote-cache={store.url}"
        with command(tiny_folder, shared, "--role=prefill", "--api-key=inner") as prefiller:
            decoding = [shared, "--role=decode", "--prefill", prefiller.url, "--prefill-key=inner"]
            with (
                command(tiny_folder, *decoding, "--api-key=a") as one,
                command(tiny_folder, *decoding, "--api-key=a", "--api-key=b") as two,
            ):
                long = [{"role": "user", "content": "A long question. " * 200}]
                expected = gen.chat(long, seed=1, max_tokens=8).text
                for client, key in ((one, "a"), (two, "a"), (two, "b"), (two, "b")):
                    answer = client.with_key(key).chat(long, seed=1, max_tokens=8)
                    assert answer.choices[0].message.content == expected
                    usage = answer.usage
                    assert usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens < 32
                one.with_key("a").chat(max_tokens=1)
                # Each namespace once, and neither a short prompt nor one that was seen before.
                handed = [client.metric("reasoning_core:handovers_total") for client in (one, two)]
                assert handed == [1, 2]
                published = prefiller.metric("reasoning_core:remote_bytes_written_total")
                assert published == 2 * (usage.prompt_tokens // 32) * gen.stats().page_bytes
                assert prefiller.call("POST", "/v1/prefill", {"prompt": [1]})[0] == 401
                assert prefiller.call("POST", "/v1/completions", {"prompt": "a"})[0] == 404
                one.process.terminate()
                assert (one.process.wait(), one.process.stderr.read()) == (0, "")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_decode_worker_outlasts_its_prefill_worker(tiny_folder, gen, number):
    port, seeds = free_port(), iter(range(1000))

    def ask(length):
        prompt = prompt_of(length, next(seeds))
        answer = decoder.complete(prompt, seed=1, max_tokens=8)
        assert answer.choices[0].text == gen.generate(prompt, seed=1, max_tokens=8).text
        return answer.usage.prompt_tokens_details.cached_tokens

    with Valkey() as store:
        shared = f"--remote-cache={store.url}"
        prefilling = [shared, "--role=prefill", f"--port={port}"]
        decoding = [shared, "--role=decode", f"--prefill=http://127.0.0.1:{port}"]
        with command(tiny_folder, *decoding) as decoder:
            with command(tiny_folder, *prefilling) as prefiller:
                # With the store frozen, the handover cannot end before the signal.
                def interrupt():
                    eventually(lambda: prefiller.metric("vllm:num_requests_running"))
                    prefiller.process.send_signal(number)
                    store.recover()

                store.signal("server", signal.SIGSTOP)
                thread = threading.Thread(target=interrupt)
                thread.start()
                assert ask(8000) < 8000
                thread.join()
                assert ask(1024) == 0
            with command(tiny_folder, *prefilling):
                eventually(lambda: threading.Event().wait(0.2) or ask(1024) == 1024)
            decoder.process.terminate()
            (warning,) = decoder.process.stderr.read().splitlines()
            assert f"prefill worker 127.0.0.1:{port}" in warning


def test_a_prefill_worker_on_another_store_is_found_out(tiny_folder):
    with (
        Valkey() as store,
        command(
            tiny_folder, "--role=prefill", f"--remote-cache={store.url.replace('?', '/1?')}"
        ) as prefiller,
        command(
            tiny_folder, "--role=decode", f"--remote-cache={store.url}", "--prefill", prefiller.url
        ) as decoder,
    ):
        wrong = {"prompt": prompt_of(999), "temperature": -1}
        assert decoder.call("POST", "/v1/completions", wrong)[0] == 400
        assert prefiller.metric("vllm:prompt_tokens_total") == 0
        seeds = itertools.count()
        eventually(
            lambda: (
                decoder.complete(prompt_of(600, next(seeds)), max_tokens=1)
                and 'outcome="failed"' in decoder.ok("GET", "/metrics")
            )
        )
        decoder.process.terminate()
        assert "do not arrive" in decoder.process.stderr.read()


def test_other_arithmetic_shares_nothing_and_says_so(tiny_folder, worker, check):
    with Valkey() as store:
        with worker(store.url, weights="int8") as first:
            first.prefill(prompt_of(256))
        with pytest.warns(RuntimeWarning, match=first.info().arithmetic_id):
            second = worker(store.url)
        assert check(second, prompt_of(256)) == 0
        second.close()
        with command(tiny_folder, f"--remote-cache={store.url}", "--role=prefill") as prefiller:
            body = {"prompt": [1], "arithmetic_id": first.info().arithmetic_id}
            assert prefiller.call("POST", "/v1/prefill", body)[0] == 409


def test_tls_and_a_password(worker, tmp_path, capfd):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    make = [*make.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(make, check=True, capture_output=True)
    port = free_port()
    flags = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key]
    with Valkey(64, *flags, "--tls-auth-clients", "no", "--requirepass", "hush/@?#") as store:
        trusting = f"?ssl_ca_certs={certificate}&timeout=60"
        for url in (
            f"rediss://:hush/@?#@127.0.0.1:{port}/1{trusting}",
            f"valkeys://default:hush%2F%40%3F%23@127.0.0.1:{port}{trusting}",
            f"redis://:hush/@?#@127.0.0.1:{store.port}",
        ):
            with worker(url) as trusted:
                assert trusted.prefill(prompt_of(64)) == 64
        for url, cause in {
            f"valkeys://:hush@127.0.0.1:{port}{trusting}": "invalid username-password",
            f"valkeys://:hush/@?#@127.0.0.1:{port}": "certificate verify failed",
            f"valkeys://:hush/@?#@localhost:{port}{trusting}": "mismatch",
        }.items():
            with pytest.warns(RuntimeWarning, match=cause) as caught, worker(url) as refused:
                assert refused.prefill(prompt_of(64)) == 0
            assert "hush" not in str(caught[0].message)
    assert not warnings_in(capfd)


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("127.0.0.1:6379", "such as valkey://"),
        ("memcached://:hush@127.0.0.1", "one of mooncake://"),
        ("valkey://:hush", "such as"),
        ("valkey://hush@127.0.0.1", "follows a colon"),
        ("valkey://:hush@127.0.0.1:99999", "such as"),
        ("valkey://:hush@127.0.0.1/zero", "database"),
        ("valkey://127.0.0.1?password=hush", "lacks"),
        ("valkey://:hush@127.0.0.1?timout=1", "Did you mean timeout"),
        ("valkey://:hush@127.0.0.1?timeout=nan", "timeout"),
        ("valkeys://:hush@127.0.0.1?ssl_ca_certs=missing.pem", "ssl_ca_certs"),
        ("mooncake://:hush@127.0.0.1", "no user"),
        ("mooncake://127.0.0.1?protocol=udp", "'tcp' or 'rdma'"),
        (b"valkey://:hush@127.0.0.1", "got bytes"),
    ],
    ids=lambda value: str(value).replace("mooncake", "m"),
)
def test_a_wrong_url_is_refused_without_its_password(worker, url, said):
    with pytest.raises(rc.ArgumentError, match=said) as refusal:
        worker(url)
    assert "hush" not in str(refusal.value)


def test_a_generator_may_be_collected_on_its_own_store_s_thread(worker, monkeypatch):
    dropped, collected = threading.Event(), []

    def collect(_keys):
        dropped.wait()
        collected.append((_core.is_in_store_call(), gc.collect()))

    intercept(monkeypatch, "put", collect)
    gc.disable()
    try:
        with Valkey() as store:
            cycle = [worker(store.url)]
            cycle.append(cycle)
            engine = cycle[0]._model.engine
            cycle[0].generate(prompt_of(40), max_tokens=1)
            del cycle
            dropped.set()
            eventually(lambda: collected)
            engine.close()
    finally:
        gc.enable()
    assert collected[0][0]


def test_without_a_store_prefill_fills_the_local_cache(gen):
    assert gen.prefill(prompt_of(100)) == 0
    assert gen.stats().pages_live == 0
    assert gen.generate(prompt_of(100), max_tokens=1).usage.cached_tokens == 100


@pytest.mark.parametrize("protocol", ["tcp", "rdma"])
@pytest.mark.parametrize(("status", "size"), [(8, 8), (-704, -704), (-800, 8), (-800, -704)])
def test_a_failed_rdma_read_keeps_its_slot_until_the_client_is_closed(
    monkeypatch, protocol, status, size
):
    """The client is a stand-in, since no machine here has RDMA."""
    closed = []
    client = SimpleNamespace(
        batch_get_into_multi_buffers=lambda *_: [status],
        get_size=lambda _: size,
        close=lambda: closed.append(True),
    )
    monkeypatch.setattr("reasoning_core._remote.mooncake._import_client", lambda _: None)
    monkeypatch.setattr(MooncakeStore, "_connect", lambda _: client)
    store = _remote.open_store(f"mooncake://127.0.0.1?protocol={protocol}")
    with contextlib.suppress(ConnectionError):
        assert store.get(["key"], [((0, 4), (4, 4))]) == [status == 8]
    assert bool(closed) == (protocol == "rdma" and status == -800)
