"""Installs the library, and builds and runs C and C++ programs against the installed copy."""

import ctypes
import os
import re
import shutil
import statistics
import subprocess
import tomllib
from pathlib import Path

import pytest
from checkpoints import SMOLLM, changed, random_model, save

import reasoning_core as rc
from reasoning_core._hub import resolve

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "native"
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
pytestmark = pytest.mark.skipif(not BUILD.exists(), reason="needs `make native`")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace", **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def alone(*command):
    """With nothing in its environment through which it could reach Python."""
    assert "python" not in re.sub(r"=> .*", "", run("ldd", command[0]).stdout)
    return run(*command, env={"CUDA_VISIBLE_DEVICES": ""})


def ids_in(text):
    return [list(map(int, line.split())) for line in text.splitlines()]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It is moved once installed, as a package is."""
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def library(prefix):
    (found,) = prefix.glob("**/libreasoning_core.so")
    return found


@pytest.fixture(scope="module")
def examples(prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    source = shutil.copytree(ROOT / "examples/embed", folder / "source")
    flags = [f"-DCMAKE_{language}_FLAGS={' '.join(STRICT)}" for language in ("C", "CXX")]
    run("cmake", "-S", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}", *flags)
    run("cmake", "--build", folder)
    return folder


def test_the_c_example_gives_python_s_tokens(examples, smollm):
    ids = run("reasoning-core", "tokenize", SMOLLM, QUESTION[0]["content"]).stdout.split()
    done = alone(examples / "stream", resolve(SMOLLM), *ids)
    with smollm.tree(QUESTION) as tree:
        answers = tree.root.expand(4, max_tokens=48, temperature=0.7, seed=7)
    assert ids_in(done.stdout) == [answer.token_ids for answer in answers]
    logged, streamed = done.stderr.split("\n", 1)
    assert logged.startswith("info: loaded")
    assert smollm.info().arithmetic_id in logged
    assert streamed == answers[0].text + "\n"


def test_the_cpp_example_gives_python_s_tokens(examples, smollm):
    done = alone(examples / "search", resolve(SMOLLM), *smollm.tokenize(QUESTION))
    with smollm.tree(QUESTION, max_tokens=16, temperature=0.7, seed=7) as tree:
        node = tree.root
        for _ in range(3):
            if node.finish_reason != "eos":
                node = max(node.expand(4), key=lambda step: statistics.fmean(step.logprobs))
    assert ids_in(done.stdout) == [node.path_ids]


def test_the_program_in_the_docs(library, prefix, tmp_path):
    page = (ROOT / "docs/embedding.md").read_text()
    (tmp_path / "app.c").write_text(*re.findall(r"```c\n(.*?)```", page, re.DOTALL))
    script = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)[1]
    (tmp_path / ".local").mkdir()
    (tmp_path / ".local/lib").symlink_to(library.parent)
    (tmp_path / ".local/include").symlink_to(prefix / "include")
    settings = {**os.environ, "HOME": str(tmp_path), "MODEL": str(resolve(SMOLLM))}
    answers = {run("bash", "-ec", script, cwd=tmp_path, env=settings).stdout for _ in range(2)}
    assert len(answers) == 2, "each run draws a seed"


@pytest.mark.parametrize("program", ["stream", "search"])
def test_an_error_reaches_the_program(examples, program):
    done = subprocess.run([examples / program, "nowhere", "1"], capture_output=True, text=True)
    assert done.returncode == 1
    assert re.match(r"error: .*nowhere", done.stderr)


def test_the_c_api_through_pkg_config(library, tiny_folder, thinker_folder, gen, tmp_path):
    found = {**os.environ, "PKG_CONFIG_PATH": str(library.parent / "pkgconfig")}
    flags = run("pkg-config", "--cflags", "--libs", "reasoning_core", env=found).stdout.split()
    program, source = tmp_path / "test", ROOT / "tests/c/test_c_api.c"
    run(
        "cc",
        "-std=c99",
        *STRICT,
        source,
        "-o",
        program,
        "-pthread",
        *flags,
        f"-Wl,-rpath,{library.parent}",
    )
    lines = alone(program, tiny_folder, thinker_folder, tmp_path / "tree").stdout.splitlines()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert lines[0] == f"version {rc.__version__}" == f"version {project['version']}"

    prompt = [1, 40, 41, 42, 43]
    options = {"temperature": 0.9, "top_k": 30, "top_p": 0.9, "min_p": 0.02, "index": 3}
    options |= {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.6}
    options |= {"logit_bias": {50: 2.5, 2: -float("inf")}, "top_logprobs": 3, "signals": True}
    sampled = gen.generate(prompt, max_tokens=40, seed=7, **options)
    node = gen.tree(prompt).root.expand(3, max_tokens=6, seed=7)[1].at(2).append(prompt[1:4])
    assert {name: list(map(float, rest)) for name, *rest in map(str.split, lines[1:])} == {
        "logprobs": sampled.logprobs,
        "entropies": sampled.entropies,
        "last_top": list(sampled.top_logprobs[-1]),
        "score": node.score(prompt[2:]),
        "next": node.next_logprobs().tolist(),
        "hidden": node.hidden().tolist(),
    }
    assert len(gen.load_tree(tmp_path / "tree").nodes) == 6


def test_the_c_api_takes_pytorch_s_tensors(library, tiny_folder, tmp_path):
    model = changed(random_model())
    capsules = {name: one.detach().__dlpack__() for name, one in model.named_parameters()}
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )

    class Tensor(ctypes.Structure):
        _fields_ = (("name", ctypes.c_char_p), ("dl_tensor", ctypes.c_void_p))

    pairs = [(name.encode(), pointer_in(one, b"dltensor")) for name, one in capsules.items()]
    api, size, place = ctypes.CDLL(str(library)), ctypes.c_size_t, ctypes.byref
    engine, run, root, score = (ctypes.c_void_p() for _ in range(4))
    values, count = ctypes.POINTER(ctypes.c_float)(), size()
    ids = (ctypes.c_int32 * 3)(1, 40, 41)
    statuses = [
        api.rc_engine_load(bytes(tiny_folder), None, place(engine)),
        api.rc_engine_open_tree(engine, ids, size(3), None, 0, place(run)),
        api.rc_run_node(run, place(root)),
        api.rc_engine_update_weights(engine, (Tensor * len(pairs))(*pairs), size(len(pairs)), -1),
        api.rc_node_score(root, ids, size(3), place(score)),
        api.rc_run_values(score, place(values), place(count)),
    ]
    assert statuses == [0] * 6
    with rc.Generator(save(model, tmp_path)) as fresh:
        assert values[: count.value] == fresh.tree(list(ids)).root.score(list(ids))
    for handle in (score, run):
        api.rc_run_free(handle)
    api.rc_node_free(root)
    api.rc_engine_free(engine)


def test_the_library_is_versioned_and_exports_only_the_public_api(prefix, library):
    assert "[libreasoning_core.so.0]" in run("readelf", "--dynamic", library).stdout
    listed = run("nm", "--dynamic", "--defined-only", "--demangle", library).stdout
    symbols = [line.split(" ", 2)[2] for line in listed.splitlines() if " A " not in line]
    in_c = {symbol for symbol in symbols if symbol.startswith("rc_")}
    header = (prefix / "include/reasoning_core/c_api.h").read_text()
    declared = re.findall(r"RC_PUBLIC [^(]*?(rc_\w+)\(", header)
    assert in_c == {f"{name}@@REASONING_CORE_0" for name in declared}
    names = "Engine|Node|Run|Notifier|Error|Constraint|RemoteStore"
    for symbol in set(symbols) - in_c:
        assert re.match(rf"([a-z ]+ for )?reasoning_core::({names})\b", symbol)
        assert not re.search("EngineCore|TreeOwner", symbol)


def test_each_installed_header_stands_alone(prefix):
    headers = sorted((prefix / "include/reasoning_core").iterdir())
    assert [one.name for one in headers] == sorted(one.name for one in ROOT.glob("include/*/*"))
    run(
        "c++",
        "-std=c++20",
        *STRICT[:3],
        "-fsyntax-only",
        f"-I{prefix}/include",
        "-xc++-header",
        *headers,
    )


def test_a_compiler_without_ranges_is_refused_before_the_build(tmp_path):
    (tmp_path / "ranges").write_text("#error This compiler is too old.\n")
    command = ["cmake", "-S", ROOT, "-B", tmp_path / "build", f"-DCMAKE_CXX_FLAGS=-I{tmp_path}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0
    assert "at least GCC 11 or Clang 16" in " ".join(done.stderr.split())
