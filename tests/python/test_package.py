"""The layout's rules, the types that users see, and the code in the docs."""

import ast
import graphlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from checkpoints import REASONER, SMOLLM, edit_json

import reasoning_core as rc
from reasoning_core import _core, _options

ROOT = Path(__file__).parents[2]
LAYERS = [
    "base",
    "model",
    "cache",
    "backend",
    "tiers",
    "decode",
    "schedule",
    "draft",
    "simulate",
    "engine",
    "c_api",
    "bindings",
]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_includes_point_one_way():
    for path in (ROOT / "csrc").glob("*/**/*.*"):
        layer = path.relative_to(ROOT / "csrc").parts[0]
        allowed = {"reasoning_core", *LAYERS[: LAYERS.index(layer) + 1]}
        assert set(re.findall(r'#include "(\w+)/', path.read_text())) <= allowed, path
        assert layer == "bindings" or not re.search(r"pybind11|Python\.h", path.read_text()), path


def modules_imported_by(path):
    """Relative imports anywhere in the file, even those that only a type checker follows."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for one in (source, *(source / alias.name for alias in node.names)):
                if one.with_suffix(".py").exists():
                    yield one.with_suffix(".py")


def test_python_s_imports_have_no_circle():
    graph = {path: set(modules_imported_by(path)) for path in ROOT.glob("python/**/*.py")}
    assert (
        ROOT / "python/reasoning_core/_options.py" in graph[ROOT / "python/reasoning_core/_tree.py"]
    )
    graphlib.TopologicalSorter(graph).prepare()


def test_only_the_model_folder_knows_a_family_s_name():
    families = [path.stem for path in (ROOT / "csrc/model/families").iterdir()]
    assert "llama" in families
    for path in (ROOT / "csrc").glob("*/**/*.*"):
        if path.relative_to(ROOT / "csrc").parts[0] != "model":
            code = re.sub(r"//.*", "", path.read_text()).lower()
            assert not [name for name in families if name in code], path


def test_type_checkers_see_the_options(tmp_path):
    (tmp_path / "user.py").write_text(
        "import reasoning_core as rc\n"
        "gen = rc.Generator('model')\n"
        "node: rc.Node = gen.tree('a').root.start(max_tokens=1).result()\n"
        "gen.generate('a', max_token=1)\n"
        "gen.generate('a', temperature='hot')\n"
    )
    command = [sys.executable, "-m", "mypy", "--strict", "user.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert re.findall(r"user\.py:(\d+): error", report) == ["4", "5"]


def test_the_extension_s_stub_names_what_it_has():
    stub = (ROOT / "python/reasoning_core/_core.pyi").read_text()
    classes = [value for value in vars(_core).values() if isinstance(value, type)]
    real = {name for owner in [_core, *classes] for name in vars(owner) if name[0] != "_"}
    # Not the parameters of a function, which end in commas.
    declared = r"^(?:class |def |    def |    (?=\w+:.*[^,\n]$))([a-zA-Z]\w*)"
    set_by_name = {name for name, rule in _options._RULES.items() if rule.owner}
    assert set(re.findall(declared, stub, re.MULTILINE)) | set_by_name == real


def test_both_tables_have_the_same_sampling_numbers():
    in_core = {name for name in vars(_core.SamplingOptions) if name[0] != "_"}
    assert in_core == {*_options.SamplingNumbers.__annotations__, "logit_bias"}


@pytest.mark.usefixtures("smollm")
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_the_examples_run(example):
    done = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip()


def test_the_rollouts_come_from_the_distribution_that_their_log_probabilities_are_of(
    folder, monkeypatch
):
    filters = {"top_k": 2, "top_p": 0.5, "min_p": 0.3, "repetition_penalty": 2, "do_sample": True}
    load = rc.Generator
    monkeypatch.setattr(rc, "Generator", lambda _name: load(folder))

    def rollouts():
        made = runpy.run_path(ROOT / "examples/grouped_rollouts.py")["rollouts"]
        return [rollout.token_ids for rollout in made]

    plain = rollouts()
    edit_json(folder / "generation_config.json", **filters)
    assert rollouts() == plain


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def output_of(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.usefixtures("smollm")
@pytest.mark.parametrize("page", list(filter(code_in, PAGES)), ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page):
    small = code_in(page).replace(REASONER, SMOLLM)
    assert output_of(small.replace("max_tokens=1024", "max_tokens=96")).strip()


@pytest.mark.slow
def test_the_tutorial_gets_its_answer_on_its_own_model():
    output = output_of(code_in(ROOT / "docs/tutorial.md"))
    assert "answer_probe ended the thought" in output
    assert output.splitlines()[-1].startswith("19 after")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_name_real_flags_and_pages(page):
    text = page.read_text().replace("\\\n", " ")
    known = (ROOT / "tests/fixtures/public_api.txt").read_text().splitlines()
    for command, rest in re.findall(r"reasoning-core ([a-z][\w-]*)([^`\n]*)", text):
        assert any(line.startswith(f"reasoning-core {command} ") for line in known), command
        for flag in re.findall(r" (--[\w-]+)", rest):
            assert f"reasoning-core {command} {flag}" in known
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]
