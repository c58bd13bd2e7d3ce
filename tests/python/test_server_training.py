"""The server's routes for trainers."""

import base64
import concurrent.futures
import io
import json
import shutil

import mixtures
import numpy as np
import pytest
from checkpoints import changed, random_model, save
from serving import command, eventually, served

import reasoning_core as rc
from reasoning_core.server import Limits, create_app

ADMIN, TENANT = "admin-key", "tenant-key"
IDS = [1, 40, 41, 42]
SAMPLING = {"max_tokens": 5, "seed": 3, "temperature": 0.7}
REQUEST = {"token_ids": IDS, "sampling_params": SAMPLING | {"logprobs": 2, "top_k": -1}}
GENERATE = "/inference/v1/generate"
CONTROLS = ["/pause", "/resume", "/sleep", "/wake_up", "/update_weights", "/reset_prefix_cache"]
ROUTES = [("POST", path) for path in CONTROLS] + [
    ("GET", path) for path in ("/is_paused", "/is_sleeping", "/weight_info")
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    save(changed(random_model()), folder / "step_1")
    return folder


@pytest.fixture
def admin(gen, root):
    settings = {"api_keys": {TENANT: "tenant"}, "limits": Limits(health_seconds=0.001)}
    with served(gen, admin_key=ADMIN, weights_dir=root, **settings) as client:
        yield client.with_key(ADMIN)


def bits(choice):
    return choice["token_ids"], [one["logprob"] for one in choice["logprobs"]["content"]]


def expected_from(folder):
    with rc.Generator(folder) as gen:
        result = gen.generate(IDS, logprobs_mode="processed", **SAMPLING)
    return result.token_ids, result.logprobs


def test_the_routes_exist_only_with_an_admin_key_and_obey_only_that(gen, admin, root):
    with served(gen) as plain:
        for method, path in [*ROUTES, ("POST", GENERATE)]:
            assert plain.call(method, path, {})[0] == 404
    with served(gen, admin_key=ADMIN) as keyless:
        for client in (keyless, admin.with_key(None), admin.with_key(TENANT)):
            assert {client.call(method, path, {})[0] for method, path in ROUTES} == {401}
        update = keyless.with_key(ADMIN).call("POST", "/update_weights", {"weight_dir": str(root)})
        assert update[0] == 403
    assert admin.with_key(None).call("POST", GENERATE, REQUEST)[0] == 401
    assert admin.with_key(TENANT).call("POST", GENERATE, REQUEST)[0] == 200
    admin.ok("GET", "/v1/models")
    assert (gen.stats().paused, gen.stats().asleep) == (0, 0)
    for settings, message in [
        ({"weights_dir": root}, "needs an admin key"),
        ({"admin_key": ADMIN, "weights_dir": root / "none"}, "does not exist"),
        ({"admin_key": TENANT, "api_keys": {TENANT: "a"}}, "must differ"),
        ({"admin_key": ""}, "not empty"),
    ]:
        with pytest.raises(rc.ArgumentError, match=message):
            create_app(gen, **settings)


def test_a_request_waits_through_a_pause_and_an_update(gen, admin, root, tiny_folder):
    assert bits(admin.ok("POST", GENERATE, REQUEST)["choices"][0]) == expected_from(tiny_folder)
    admin.ok("POST", "/pause?mode=keep&clear_cache=false")
    with concurrent.futures.ThreadPoolExecutor() as threads:
        waiting = threads.submit(admin.ok, "POST", GENERATE, REQUEST)
        eventually(lambda: gen.stats().runs_waiting)
        update = {"weight_dir": str(root / "step_1"), "weight_version": "12"}
        for _ in range(2):
            admin.ok("GET", "/health")
            assert admin.ok("POST", "/update_weights", update)["weight_version"] == "12"
        assert admin.ok("GET", "/is_paused")["is_paused"]
        admin.ok("POST", "/resume")
        (choice,) = waiting.result()["choices"]
    assert bits(choice) == expected_from(root / "step_1")
    assert choice["weight_versions"] == [{"version": "12", "start": 0, "end": 5}]
    assert [one["rank"] for one in choice["logprobs"]["content"][0]["top_logprobs"]] == [1, 2]
    assert admin.call("POST", "/pause?mode=abort")[0] == 400
    assert admin.call("POST", "/pause", {"mode": "abort"})[0] == 400


def test_sleeping_goes_as_with_vllm(admin, root):
    admin.ok("POST", "/sleep?level=2")
    assert admin.call("POST", "/wake_up")[0] == 503
    admin.ok("POST", "/wake_up?tags=weights")
    admin.ok("POST", "/update_weights", {"weight_dir": "step_1"})
    assert admin.ok("GET", "/is_sleeping")["is_sleeping"]
    admin.ok("POST", "/wake_up?tags=kv_cache")
    assert bits(admin.ok("POST", GENERATE, REQUEST)["choices"][0]) == expected_from(root / "step_1")
    assert admin.call("POST", "/sleep?level=3")[0] == 400
    assert admin.ok("POST", "/sleep", {"level": 2})["level"] == 2


def test_updates_load_only_from_within_the_operator_s_folder(gen, admin, root, tiny_folder):
    (root / "linked").symlink_to(tiny_folder)
    (root / "inner").mkdir()
    (root / "inner/model.safetensors").symlink_to(tiny_folder / "model.safetensors")
    beside = shutil.copytree(tiny_folder, f"{root}-beside")
    for name in (
        str(tiny_folder),
        f"../{tiny_folder.name}",
        "linked",
        "inner",
        str(beside),
        "/none",
    ):
        assert admin.call("POST", "/update_weights", {"weight_dir": name})[0] == 403, name
    (root / "empty").mkdir()
    for name in ("none", "empty", "a\0b", "step_1/config.json", "", "x" * 999):
        assert admin.call("POST", "/update_weights", {"weight_dir": name})[0] == 400, name
    assert gen.stats().weight_version == 0


def test_a_stream_of_ids_joins_to_the_whole_reply(admin):
    (whole,) = admin.ok("POST", GENERATE, REQUEST)["choices"]
    events = admin.ok("POST", GENERATE, REQUEST | {"stream": True}).split("data: ")[1:-1]
    *pieces, last = (json.loads(event)["choices"][0] for event in events)
    assert [one for piece in pieces for one in zip(*bits(piece), strict=True)] == list(
        zip(*bits(whole), strict=True)
    )
    assert (last["finish_reason"], last["weight_versions"]) == ("length", whole["weight_versions"])
    for wrong in ({"temperatur": 1}, {"search": "vote"}, {"top_p": 7}, {"bad_words": ["a"]}):
        assert admin.call("POST", GENERATE, {"token_ids": IDS, "sampling_params": wrong})[0] == 400


def test_the_command_serves_experts_and_updates(tmp_path):
    folder = save(mixtures.mixture("qwen3_moe"), tmp_path / "model")
    with command(folder, f"--admin-key={ADMIN}", f"--weights-dir={tmp_path}") as client:
        client.with_key(ADMIN).ok("POST", "/update_weights", {"weight_dir": "model"})
        (choice,) = client.ok("POST", GENERATE, REQUEST | {"return_routed_experts": True})[
            "choices"
        ]
        text = client.complete(IDS, {"logprobs_mode": "processed"}, logprobs=0, **SAMPLING)
    assert text.choices[0].logprobs.token_logprobs == bits(choice)[1]
    with rc.Generator(folder) as gen:
        expected = gen.generate(IDS, routed_experts=True, **SAMPLING).routed_experts
    assert (
        np.load(io.BytesIO(base64.b64decode(choice["routed_experts"]))).tolist()
        == expected.tolist()
    )
