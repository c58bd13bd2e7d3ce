"""The tree's view in headless Chromium: live, saved and in a notebook."""

import re

import pytest
from checkpoints import save_chain
from pages import click, fill, find, text_of
from selenium.webdriver.support.ui import Select
from serving import eventually, served

import reasoning_core as rc

ATTACK = "</script><script>window.broken=1</script><img src=x onerror='window.broken=1'>"


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """It thinks without end. Its answers are markup."""
    thoughts = {"<b>on": 0.6, " and so": 0.4}
    chain = {"": {"<think>": 1}, **dict.fromkeys(["<think>", *thoughts], thoughts)}
    chain["never"] = {"</think>": 1}
    chain["</think>"] = {ATTACK: 0.7, "<i>42": 0.3}
    with rc.Generator(save_chain(tmp_path_factory.mktemp("talker"), chain)) as gen:
        yield gen


def assert_text_stayed_text(page):
    assert page.execute_script("return window.broken") is None
    assert not find(page, "main img, main script, main b, main i")
    assert not page.get_log("browser")


def test_a_person_searches_reads_forks_and_prunes(page, talker):
    with served(talker) as client:
        page.get(client.url)
        Select(find(page, "#strategy")[0]).select_by_visible_text("beam")
        settings = "width=2,children=3,step_tokens=4"
        fill(page, problem=ATTACK, settings=settings, thinking_token_budget="6", seed="1")
        click(page, "#search")
        eventually(lambda: find(page, ".node.best") and "nswer" in text_of(page, "#status"))
        assert text_of(page, "#path").count(ATTACK) == 2
        assert "budget" in text_of(page, ".node .governor")
        assert re.search(r"[1-9] landed and 0 cut off", text_of(page, "#status"))
        assert "device" in text_of(page, "#memory")
        cards = find(page, ".node")
        assert len({card.value_of_css_property("border-left-color") for card in cards}) > 2
        faded = find(page, ".node.pruned")[0]
        eventually(lambda: float(faded.value_of_css_property("opacity")) < 0.5)

        live = len(find(page, ".node:not(.pruned)"))
        faded.click()
        assert "pruned" in text_of(page, "#facts")
        click(page, "#fork")  # Its tokens are given again, and two children follow.
        eventually(lambda: len(find(page, ".node:not(.pruned, .running)")) == live + 3)
        eventually(lambda: "pruned" not in text_of(page, "#facts"))
        click(page, "#prune")
        eventually(lambda: len(find(page, ".node:not(.pruned)")) == live + 2)
        assert_text_stayed_text(page)
        loaded = page.execute_script("return performance.getEntriesByType('resource')")
        assert all(entry["name"].startswith(client.url) for entry in loaded)


def test_a_saved_page_and_a_notebook_show_the_same_tree(page, talker, tmp_path):
    problem = [{"role": "user", "content": ATTACK}]
    with talker.tree(problem, thinking=rc.Thinking(budget=3), seed=1) as tree:
        steps = tree.root.expand(4)
        steps[1].prune()
        tree.save_html(tmp_path / "saved.html", best=steps[2])
        (tmp_path / "notebook.html").write_text(tree._repr_html_(best=steps[2]))
    for name in ("saved.html", "notebook.html"):
        page.get((tmp_path / name).as_uri())
        if name == "notebook.html":
            page.switch_to.frame(0)
        assert len(eventually(lambda: find(page, ".node"))) == 5
        (pruned,) = find(page, ".node.pruned")
        assert pruned.get_attribute("data-id") == str(steps[1].id)
        assert ATTACK in text_of(page, "#path .given")
        assert text_of(page, "#path .answer") == steps[2].text
        assert_text_stayed_text(page)


def test_a_page_that_cannot_be_saved_says_why(gen, tmp_path):
    with gen.tree("a") as tree:
        for path in (tmp_path, tmp_path / "missing" / "page.html"):
            with pytest.raises(rc.StorageError, match="cannot write"):
                tree.save_html(path)
    assert not list(tmp_path.iterdir())
