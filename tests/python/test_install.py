"""Installs outside the checkout, with the newest and the oldest dependencies that we declare."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from checkpoints import SMOLLM

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
SEARCH = ["search", SMOLLM, "Explain rain.", "--seed", "1", "--max-tokens", "20"]
TEXT = "Is 12 < é数🙂?<|im_end|>\n"


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_install(folder, smollm, *requirements):
    run(folder, sys.executable, "-m", "venv", "env")
    run(folder, "env/bin/pip", "install", *requirements)
    assert "torch" not in run(folder, "env/bin/pip", "list")
    assert "tokens/s" in run(folder, "env/bin/reasoning-core", *SEARCH)
    grading = "from reasoning_core import search; print(search.same_answer('2/4', '0.5'))"
    assert run(folder, "env/bin/python", "-c", grading) == "True\n"
    script = (
        f"import reasoning_core as rc; gen = rc.Generator({SMOLLM!r}); "
        f"print([gen.tokenize({TEXT!r}), gen.tokenize({TEXT!r}, continuation=True)])"
    )
    assert json.loads(run(folder, "env/bin/python", "-c", script)) == [smollm.tokenize(TEXT)] * 2
    (package,) = folder.glob("env/lib/*/site-packages/reasoning_core")
    assert (package / "py.typed").exists()
    assert (package / "_core.pyi").exists()


def test_a_wheel_built_from_the_source_package_with_the_oldest_dependencies(tmp_path, smollm):
    run(tmp_path, sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = [requirement.split(",")[0].replace(">=", "==") for requirement in declared]
    check_install(tmp_path, smollm, *tmp_path.glob("dist/*.whl"), *oldest)


def test_the_source_package(tmp_path, smollm):
    run(tmp_path, sys.executable, "-m", "build", "--sdist", "--outdir", "dist", ROOT)
    check_install(tmp_path, smollm, *tmp_path.glob("dist/*.tar.gz"))


def test_a_git_url_with_the_newest_dependencies(tmp_path, smollm):
    check_install(tmp_path, smollm, f"git+{ROOT.as_uri()}")
