"""The tree's view in headless Chromium: live, saved and in a notebook."""

import os
import re
import shutil

import pytest
from checkpoints import save_chain
from selenium import webdriver
from selenium.webdriver.support.ui import Select
from serving import eventually, served

import reasoning_core as rc

ATTACK = "</script><script>window.broken=1</script><img src=x onerror='window.broken=1'>"
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server --window-size=1300,800"
)


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    for flag in FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromedriver"):
        pytest.skip("chromium and chromedriver are not installed")
    with chromium() as driver:
        yield driver


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """It thinks without end. Its answers are markup."""
    thoughts = {"<b>on": 0.6, " and so": 0.4}
    chain = {"": {"<think>": 1}, **dict.fromkeys(["<think>", *thoughts], thoughts)}
    chain["never"] = {"</think>": 1}
    chain["</think>"] = {ATTACK: 0.7, "<i>42": 0.3}
    with rc.Generator(save_chain(tmp_path_factory.mktemp("talker"), chain)) as gen:
        yield gen


def find(browser, selector):
    return browser.find_elements("css selector", selector)


def text_of(browser, selector):
    return "".join(one.get_attribute("textContent") for one in find(browser, selector))


def click(browser, selector):
    browser.execute_script("arguments[0].click()", find(browser, selector)[0])


def fill(browser, **fields):
    for name, text in fields.items():
        (field,) = find(browser, f"#{name}")
        field.clear()
        field.send_keys(text)


def assert_text_stayed_text(browser):
    assert browser.execute_script("return window.broken") is None
    assert not find(browser, "main img, main script, main b, main i")
    assert not browser.get_log("browser")


def test_a_person_searches_reads_forks_and_prunes(browser, talker):
    with served(talker) as client:
        browser.get(client.url)
        Select(find(browser, "#strategy")[0]).select_by_visible_text("beam")
        settings = "width=2,children=3,step_tokens=4"
        fill(browser, problem=ATTACK, settings=settings, thinking_token_budget="6", seed="1")
        click(browser, "#search")
        eventually(lambda: find(browser, ".node.best") and "nswer" in text_of(browser, "#status"))
        assert text_of(browser, "#path").count(ATTACK) == 2
        assert "budget" in text_of(browser, ".node .governor")
        assert re.search(r"[1-9] landed and 0 cut off", text_of(browser, "#status"))
        assert "device" in text_of(browser, "#memory")
        cards = find(browser, ".node")
        assert len({card.value_of_css_property("border-left-color") for card in cards}) > 2
        faded = find(browser, ".node.pruned")[0]
        eventually(lambda: float(faded.value_of_css_property("opacity")) < 0.5)

        live = len(find(browser, ".node:not(.pruned)"))
        faded.click()
        assert "pruned" in text_of(browser, "#facts")
        click(browser, "#fork")  # Its tokens are given again, and two children follow.
        eventually(lambda: len(find(browser, ".node:not(.pruned, .running)")) == live + 3)
        eventually(lambda: "pruned" not in text_of(browser, "#facts"))
        click(browser, "#prune")
        eventually(lambda: len(find(browser, ".node:not(.pruned)")) == live + 2)
        assert_text_stayed_text(browser)
        loaded = browser.execute_script("return performance.getEntriesByType('resource')")
        assert all(entry["name"].startswith(client.url) for entry in loaded)
        browser.get("about:blank")
        eventually(lambda: talker.stats().pages_live == 0)


def test_the_page_shows_a_search_as_it_runs_and_stops_it(browser, gen):
    with served(gen, api_keys={"sesame": "a"}, ignore_eos=True) as client:
        browser.get(client.url)
        Select(find(browser, "#strategy")[0]).select_by_visible_text("best-of-n")
        fill(browser, problem="?", max_tokens="8000", settings="n=64")
        click(browser, "#search")
        eventually(lambda: "API key" in text_of(browser, "#status.error"))
        fill(browser, key="sesame")
        click(browser, "#search")
        eventually(lambda: find(browser, ".node.running"))
        click(browser, "#stop")
        eventually(lambda: gen.stats().pages_live == 0)
        browser.get_log("browser")  # It has the 401.


def test_a_saved_page_and_a_notebook_show_the_same_tree(browser, talker, tmp_path):
    problem = [{"role": "user", "content": ATTACK}]
    with talker.tree(problem, thinking=rc.Thinking(budget=3), seed=1) as tree:
        steps = tree.root.expand(4)
        steps[1].prune()
        tree.save_html(tmp_path / "saved.html", best=steps[2])
        (tmp_path / "notebook.html").write_text(tree._repr_html_(best=steps[2]))
    for name in ("saved.html", "notebook.html"):
        browser.get((tmp_path / name).as_uri())
        if name == "notebook.html":
            browser.switch_to.frame(0)
        assert len(eventually(lambda: find(browser, ".node"))) == 5
        (pruned,) = find(browser, ".node.pruned")
        assert pruned.get_attribute("data-id") == str(steps[1].id)
        assert ATTACK in text_of(browser, "#path .given")
        assert text_of(browser, "#path .answer") == steps[2].text
        assert_text_stayed_text(browser)


def test_a_page_that_cannot_be_saved_says_why(gen, tmp_path):
    with gen.tree("a") as tree:
        for path in (tmp_path, tmp_path / "missing" / "page.html"):
            with pytest.raises(rc.StorageError, match="cannot write"):
                tree.save_html(path)
    assert not list(tmp_path.iterdir())
