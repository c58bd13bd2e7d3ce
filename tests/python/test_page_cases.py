"""The live page, when a person prunes, stops, leaves, mistypes, or has a small screen."""

import re
import threading
import time

import pytest
from checkpoints import save_chain
from pages import click, fill, find, search, text_of
from selenium.webdriver import ActionChains
from serving import QUESTION, eventually, served

import reasoning_core as rc
from reasoning_core import search as searching
from reasoning_core.server import Limits

ENDLESS = {"strategy": "best-of-n", "settings": "n=4", "max_tokens": "8000"}


@pytest.fixture(scope="module")
def solver_folder(tmp_path_factory):
    """It thinks for some tokens, and answers 17 more often than 29."""
    thoughts = {" so": 0.45, " and": 0.45, "</think>": 0.1}
    chain = {"": {"<think>": 1}, "<think>": {" so": 0.5, " and": 0.5}}
    chain |= {" so": thoughts, " and": thoughts, "</think>": {"The answer is": 1}}
    chain["The answer is"] = {" 17": 0.7, " 29": 0.3}
    return save_chain(tmp_path_factory.mktemp("solver"), chain)


@pytest.fixture
def solver(solver_folder):
    with rc.Generator(solver_folder) as gen:
        yield gen


@pytest.fixture
def rounds(monkeypatch):
    """Each round of a search's sampling waits, once its runs have ended, until it is let go."""
    finish = searching.Search._finish

    class Rounds:
        reached, free = threading.Event(), threading.Event()

    def held(self, started):
        nodes = finish(self, started)
        Rounds.reached.set()
        while not (Rounds.free.wait(0.01) or self._is_stopped):
            pass
        return nodes

    monkeypatch.setattr(searching.Search, "_finish", held)
    yield Rounds
    Rounds.free.set()


def status(page):
    return text_of(page, "#status")


def answered(page):
    eventually(lambda: "Answer: " in status(page))


def only_tree(client):
    (tree,) = client.ok("GET", "/v1/trees")["data"]
    return client.ok("GET", f"/v1/trees/{tree['id']}")


def prune(page, number):
    card = f'.node[data-id="{number}"]'
    eventually(lambda: find(page, f"{card}:not(.running)"))
    click(page, card)
    click(page, "#prune")
    eventually(lambda: find(page, f"{card}.pruned"))


@pytest.mark.parametrize(
    ("strategy", "settings", "scorer"),
    [
        ("mcts", "rounds=4,children=3,step_tokens=3", "logprob"),
        ("beam", "width=2,children=3,step_tokens=3", "judge"),
    ],
)
def test_a_search_goes_on_without_a_pruned_branch(page, solver, rounds, strategy, settings, scorer):
    with served(solver) as client:
        search(page, client, strategy=strategy, settings=settings, scorer=scorer, seed="1")
        assert rounds.reached.wait(60)
        prune(page, 2)
        rounds.free.set()
        answered(page)
        assert not find(page, ".node.best.pruned")
        assert not text_of(page, "#error")


def test_a_pruned_branch_has_no_vote(page, solver, rounds):
    with served(solver) as client:
        search(page, client, strategy="vote", settings="n=12,early_stop=false", seed="1")
        assert rounds.reached.wait(60)
        leaders = [node["id"] for node in only_tree(client)["nodes"] if "17" in node["text"]]
        assert 6 < len(leaders) < 12
        for number in leaders[1:]:
            prune(page, number)
        rounds.free.set()
        answered(page)
        assert status(page).startswith("Answer: 29")
        tally = [one.text for one in find(page, "#tally li")]
        assert tally == [f"29: {12 - len(leaders)} votes", "17: 1 vote"]


def test_stop_ends_a_search_and_a_fork_and_keeps_the_tree(page, gen):
    def stop_once_running():
        eventually(lambda: find(page, ".node.running") and gen.stats().runs_running)
        click(page, "#stop")
        eventually(lambda: not find(page, ".node.running") and find(page, "#stop:disabled"))
        assert gen.stats().runs_running == 0
        assert status(page).startswith("Stopped")

    with served(gen, ignore_eos=True) as client:
        search(page, client, **ENDLESS | {"settings": "n=64"})
        stop_once_running()
        generated = gen.stats().tokens_generated
        assert text_of(page, "#counts") == f"64 branches · 0 pruned · {generated:,} tokens"
        click(page, '.node[data-id="2"]')
        click(page, "#fork")
        stop_once_running()
        eventually(lambda: text_of(page, "#counts").startswith("66 branches · 0 pruned"))
        assert not text_of(page, "#error")


def test_a_pruned_winner_gives_way_and_a_second_search_leaves_no_first(page, solver):
    with served(solver) as client:
        search(page, client, strategy="vote", settings="n=3,early_stop=false")
        answered(page)
        page.execute_script("for (const _ of [1, 2]) document.getElementById('search').click()")
        eventually(lambda: find(page, "#stop:disabled") and solver.stats().tokens_generated)
        eventually(lambda: len(client.ok("GET", "/v1/trees")["data"]) == 1)
        answered(page)
        for left in (2, 1, 0):
            prune(page, only_tree(client)["best"])
            eventually(lambda left=left: f"of {left} path" in status(page))
            assert not find(page, ".node.best.pruned")


def test_stop_keeps_the_answers_so_far(page, solver, rounds):
    with served(solver) as client:
        search(page, client, strategy="vote", settings="n=64", seed="1")
        assert rounds.reached.wait(60)
        eventually(lambda: find(page, "#stop:enabled") and find(page, ".node"))
        click(page, "#stop")
        eventually(lambda: status(page).startswith("Stopped · answer so far: 17"))
        assert find(page, ".node.best")


def test_mistakes_have_their_own_place_and_lose_nothing(page, solver):
    with served(solver) as client:
        search(page, client, strategy="beam", seed="1")
        answered(page)
        answer, tree, cards = status(page), only_tree(client)["id"], len(find(page, ".node"))
        fill(page, settings="widht=3")
        click(page, "#search")
        eventually(lambda: "Did you mean width?" in text_of(page, "#error"))
        for wrong in ("-1", "1e9"):  # The browser refuses the first, and the server the second.
            fill(page, temperature=wrong)
            click(page, "#fork")
            eventually(lambda: text_of(page, "#error").startswith("Temperature"))
        assert (status(page), only_tree(client)["id"]) == (answer, tree)
        fill(page, temperature="1")
        eventually(lambda: find(page, "#fork:enabled"))
        click(page, "#fork")
        eventually(lambda: len(find(page, ".node:not(.running)")) >= cards + 2)
        assert (status(page), text_of(page, "#error")) == (answer, "")


@pytest.mark.parametrize("how", ["back", "reload", "lost poll"])
def test_the_page_recovers(page, solver, rounds, how):
    with served(solver) as client:
        search(page, client, strategy="vote")
        eventually(lambda: find(page, ".node"))
        if how == "back":
            page.get(f"{client.url}/version")
            eventually(lambda: only_tree(client)["expires_in"] == 120)
            page.back()
        elif how == "reload":
            page.refresh()
        else:
            page.execute_script(
                "const real = fetch; fetch = () => { fetch = real; throw new TypeError('lost'); }"
            )
            eventually(lambda: "cannot be reached" in text_of(page, "#error"))
        rounds.free.set()
        answered(page)
        assert not text_of(page, "#error")
        eventually(lambda: only_tree(client)["expires_in"] == 600)


def test_a_tree_keeps_its_key_and_lives_while_it_is_shown(page, solver, rounds):
    keys, limits = {"first": "a", "second": "b"}, Limits(tree_seconds=2)
    with served(solver, api_keys=keys, limits=limits) as nobody:
        client = nobody.with_key("first")
        search(page, client, strategy="vote")
        eventually(lambda: "API key is missing" in text_of(page, "#error"))
        fill(page, key="first")
        click(page, "#search")
        eventually(lambda: find(page, ".node"))
        fill(page, key="second\t")
        rounds.free.set()
        answered(page)
        time.sleep(2 * limits.tree_seconds)
        client.ok("DELETE", f"/v1/trees/{only_tree(client)['id']}")
        eventually(lambda: "no longer has this tree" in text_of(page, "#error"))
        assert "Answer" in status(page)
        assert not find(page, "#fork")[0].is_displayed()


def test_a_tree_that_is_left_gives_back_its_pages(page, solver):
    with served(solver, limits=Limits(tree_seconds=2)) as client:
        search(page, client, strategy="vote")
        answered(page)
        page.get("about:blank")
        eventually(lambda: solver.stats().pages_live == 0)


def test_a_small_screen_shows_the_answer_and_the_best_path_once(page, solver):
    screen = {"width": 390, "height": 640, "deviceScaleFactor": 1, "mobile": True}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    in_view = """const box = arguments[0].getBoundingClientRect();
        const seen = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
        return arguments[0].contains(seen);"""

    def last_is_best(node):
        return node.id

    with served(solver, scorers={"last": last_is_best}, model="a-long-name/" * 4) as client:
        search(page, client, strategy="best-of-n", settings="n=3", scorer="last")
        answered(page)
        fill(page, settings="n=16")
        click(page, "#search")
        eventually(lambda: "of 16 paths" in status(page))
        (selected,) = find(page, ".node.selected")
        assert selected.get_attribute("data-id") == "17"
        eventually(lambda: page.execute_script(in_view, selected))
        assert find(page, "#status")[0].size["height"] < 45  # Two lines at most.
        assert page.execute_script("return document.documentElement.scrollWidth") == 390


def test_a_double_click_makes_one_fork_and_it_is_scored_as_the_search_was(page, solver):
    with served(solver, scorers={"mine": lambda node: 100 + node.id}) as client:
        search(page, client, strategy="best-of-n", settings="n=2", scorer="mine")
        answered(page)
        fork = find(page, "#fork")[0]
        ActionChains(page).double_click(fork).perform()
        eventually(lambda: re.search(r"Branch [5-9]", text_of(page, "#title")))
        eventually(lambda: find(page, "#fork:enabled"))
        assert text_of(page, "#counts").startswith("4 branches")
        assert re.search(r"score 10[5-9]", text_of(page, "#facts"))


def test_a_saved_search_has_its_answer_and_its_tally(page, solver, tmp_path):
    found = searching.solve(solver, QUESTION, searching.Vote(12, early_stop=False), seed=1)
    found.save_html(tmp_path / "saved.html")
    page.get((tmp_path / "saved.html").as_uri())
    assert status(page).startswith(f"Answer: {found.answer} · of 12 paths")
    assert sum(found.votes.values()) == 12
    tally = [f"{answer}: {votes} votes" for answer, votes in found.votes.items()]
    assert [one.text for one in find(page, "#tally li")] == tally


def test_thinking_a_budget_a_governor_and_the_disk_are_shown(page, thinker_folder, tmp_path):
    tiers = {"kv_cache": "1MiB", "disk_cache": tmp_path, "disk_cache_size": "8MiB"}
    with rc.Generator(thinker_folder, **tiers) as gen, served(gen) as client:
        gen.generate("x" * 1000, max_tokens=1)
        eventually(lambda: gen.stats().disk_bytes)
        search(page, client, strategy="sample", thinking_token_budget="2")
        eventually(lambda: find(page, ".node.best"))
        assert text_of(page, "#path .reasoning").startswith("so b\n\nI have to stop")
        assert text_of(page, "#path .answer") == "OK"
        assert text_of(page, "#path .governor") == "budget fired"
        assert text_of(page, ".node .governor") == "budget"
        assert "thinking closed: budget" in text_of(page, "#facts")
        device, disk = (one.get_attribute("textContent") for one in find(page, ".tier"))
        assert re.fullmatch(r"device0\.\d MiB of 1\.0 MiB", device)
        assert re.fullmatch(r"disk0\.[1-9] MiB of [78]\.\d MiB", disk)


def test_the_host_s_gauge_is_shown(page, solver, monkeypatch):
    """On the CPU the host cache is part of the pool, so a GPU's figures are stood in."""

    class WithHost:
        def info(self):
            return solver._model.engine.info() | {"host_cache_bytes": 2**32}

        def stats(self):
            return solver._model.engine.stats() | {"host_bytes": 2**31, "host_bytes_live": 2**30}

    memory = rc._describe.memory
    monkeypatch.setattr(rc._describe, "memory", lambda _: memory(WithHost()))
    with served(solver) as client:
        search(page, client, strategy="sample")
        answered(page)
        host = find(page, ".tier")[1]
        assert host.get_attribute("textContent") == "host2.0 GiB of 4.0 GiB"
        parts = host.find_elements("css selector", ".live, .cached")
        assert [part.size["width"] for part in parts] == [20, 20]
