"""The slips of a first day. Each must get an error of ours that says what to do."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from checkpoints import edit_json
from huggingface_hub import constants
from test_cli import COMMAND, cli

import reasoning_core as rc
from reasoning_core import _foreign, _hub, search
from reasoning_core.server import create_app


@pytest.mark.parametrize(
    ("file", "given", "advice"),
    [
        ("m/q4.gguf", "m", "GGUF is not read"),
        ("m/adapter_config.json", "m", "adapter"),
        ("m/notes.txt", "m", "A model is a folder with config.json"),
        ("m/inner/config.json", "m", "Did you mean .*m/inner"),
        ("m/snapshots/abc/config.json", "m", "Did you mean .*snapshots/abc"),
        ("m/snapshots/abc/config.json", "m/snapshots", "Did you mean .*snapshots/abc"),
    ],
)
def test_a_folder_that_is_no_model(tmp_path, tiny_folder, file, given, advice):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).touch()
    for arguments in (
        {"model": tmp_path / given},
        {"model": tiny_folder, "draft": tmp_path / given},
    ):
        with pytest.raises(rc.ModelNotFoundError, match=advice):
            rc.Generator(**arguments)


@pytest.mark.parametrize(
    "name",
    [
        "owner/model ",
        "owner/model/",
        "owner/model:latest",
        "owner/model@main",
        "hf.co/owner/model",
        "https://huggingface.co/owner/model/tree/main",
    ],
)
def test_a_name_with_a_hub_id_in_it(name):
    with pytest.raises(rc.ModelNotFoundError, match=r"Did you mean owner/model\?"):
        rc.Generator(name)


def test_a_name_that_the_hub_does_not_know(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    (tmp_path / "models--Some--Model-135M-Instruct").mkdir()
    for name in ("Model-135M-Instruct", "Some/Model-135m-instruct"):
        assert _hub._guess(name) == " The cache has Some/Model-135M-Instruct."
    assert "owner" in _hub._guess("llama3:8b")
    assert "GGUF" in _hub._guess("missing.gguf")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "checkpoints").mkdir()
    for name in ("another/thing", "checkpoints/run1/", "hf.co/gpt2/tree/main"):
        assert _hub._guess(name) == ""


@pytest.mark.parametrize(
    ("code", "refused", "advice"),
    [
        ("GatedRepo", "/resolve/", "is gated. Accept its terms"),  # Anyone may list its files.
        ("RepoNotFound", "/", "Check the spelling"),
    ],
)
def test_a_model_that_the_hub_refuses(tmp_path, monkeypatch, code, refused, advice):
    names = ("config.json", "model.safetensors")
    files = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401 if refused in self.path else 200)
            if refused in self.path:
                self.send_header("X-Error-Code", code)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            listed = "/tree/" in self.path and refused not in self.path
            self.wfile.write(json.dumps(files if listed else {}).encode())

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        done = cli("generate", "owner/model", "a")
        hub.shutdown()
    assert done.returncode > 0
    assert advice in " ".join(done.stderr.split())


@pytest.mark.parametrize("name", _foreign.ADVICE)
def test_an_option_of_another_engine(gen, name):
    for call in (gen.generate, rc.Generator):
        with pytest.raises(rc.ArgumentError) as caught:
            call("a", **{name: 1})
        assert isinstance(caught.value, TypeError)
        assert _foreign.ADVICE[name] in str(caught.value)


def solving(strategy):
    return lambda gen: search.solve(gen, "a", strategy, max_tokens=2)


@pytest.mark.parametrize(
    ("slip", "advice"),
    [
        (lambda gen: rc.Generator("a", kv_cach=1), "Did you mean kv_cache"),
        (lambda gen: rc.Generator("a", temperature=1), "belongs to a call"),
        (lambda gen: rc.Generator("a", kv_cache=0.5), "2GiB"),
        (lambda gen: gen.generate(["a", "b"]), "generate_many"),
        (lambda gen: gen.generate_many([[1], []]), "at index 1 is empty"),
        (lambda gen: gen.chat([{"role": "user", "text": "a"}]), 'needs a "content"'),
        (lambda gen: gen.chat("a", tool_choice="any"), '"required"'),
        (lambda gen: search.solve("model", "a", search.Vote()), "rc.Generator"),
        (lambda gen: search.solve(gen, ["a", "b"], search.Vote()), "solve_many"),
        (solving(search.Beam(scorer="judge")), r"search.Judge\(\)"),
        (solving(search.BestOfN(scorer=search.Judge)), r"search.Judge\(\)"),
        (solving(lambda state: state.grow(state.root)), "a list of nodes"),
        (solving(lambda state: state.drop([state.sample(2)])), "a Node"),
        (solving(lambda state: state.best([], search.logprob)), "at least one node"),
        (lambda gen: create_app(gen, scorers=[search.logprob]), "a dict"),
        (lambda gen: create_app(gen, scorers={"a": "b"}), "a function of a node"),
    ],
)
def test_a_slip_in_python(gen, slip, advice):
    with pytest.raises(rc.ArgumentError, match=advice):
        slip(gen)


def test_no_tools_need_no_place_in_the_template(gen):
    messages = [{"role": "user", "content": "a"}]
    assert gen.tokenize(messages, tools=[]) == gen.tokenize(messages)


def test_a_message_in_parts(gen):
    parts = [{"type": "text", "text": text} for text in "ab"]
    ids = [gen.tokenize([{"role": "user", "content": one}]) for one in (parts, "a\nb")]
    assert ids[0] == ids[1]


def test_json_in_a_windows_code_page(folder):
    config = json.loads((folder / "config.json").read_text()) | {"name": "é"}
    (folder / "config.json").write_text(json.dumps(config, ensure_ascii=False), "cp1252")
    with pytest.raises(rc.ModelError, match="Save it as UTF-8"):
        rc.Generator(folder)


def test_slips_on_the_command_line(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    for arguments, advice in [
        (["serve", folder, "--api-key", folder / "config.json"], "use --api-keys"),
        (["generate", folder, ""], "the prompt is empty"),
        (["generate", folder, "a"], "--raw"),
    ]:
        done = cli(*arguments)
        assert (done.returncode > 0, advice in done.stderr) == (True, True), done.stderr
    assert cli("--version").stdout == f"{rc.__version__}\n"


def test_a_prompt_that_windows_piped_in(tiny_folder, gen):
    command = [*COMMAND, "tokenize", tiny_folder, "--raw", "-"]
    ids = subprocess.check_output(command, input="é\r\nb".encode("utf-16")).split()
    assert list(map(int, ids)) == gen.tokenize("é\nb")
