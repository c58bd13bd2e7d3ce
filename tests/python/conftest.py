import os
import shutil

import checkpoints
import pages
import pytest
import transformers
from hypothesis import settings

import reasoning_core as rc

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # These tests are of the CPU. `make gpu-check` has a GPU's.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return checkpoints.save(checkpoints.random_model(), tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def thinker_folder(tmp_path_factory):
    """It thinks "so b c d", and answers "OK"."""
    pieces = ["<think>", "so", " b", " c", " d", "</think>", "OK"]
    return checkpoints.save_reciter(tmp_path_factory.mktemp("thinker"), pieces)


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """A copy of the tiny model, to change."""
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.fixture
def gen(tiny_folder):
    with rc.Generator(tiny_folder) as generator:
        yield generator


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromedriver"):
        pytest.skip("chromium and chromedriver are not installed")
    with pages.chromium() as driver:
        yield driver


@pytest.fixture
def page(browser):
    """A new tab, which has nothing of the last test's storage, screen or log."""
    first = browser.current_window_handle
    browser.switch_to.new_window("tab")
    browser.get_log("browser")
    yield browser
    browser.close()
    browser.switch_to.window(first)


@pytest.fixture(scope="session")
def smollm():
    with rc.Generator(checkpoints.SMOLLM, threads=2) as generator:
        yield generator
