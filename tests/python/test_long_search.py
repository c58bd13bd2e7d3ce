"""Searches whose thoughts are long, and whose paths meet their limits."""

import itertools
import re

import pytest
from checkpoints import save_chain
from serving import served
from test_cli import cli

import reasoning_core as rc
from reasoning_core import search

PARAGRAPHS = [f"p{number}\n\n" for number in range(48)]
WHOLE = [search.Vote(8), search.BestOfN(6), search.DeepConf(12, warmup=6, window=2)]
STEPWISE = [search.Beam(), search.Beam(allocation="dvts"), search.MCTS()]


def name(strategy):
    return type(strategy).__name__


@pytest.fixture(scope="module")
def long_folder(tmp_path_factory):
    """It thinks for 48 paragraphs, and only the last decides. That one is mostly wrong."""
    chain = {a: {b: 1} for a, b in itertools.pairwise(["", "<think>", *PARAGRAPHS])}
    chain[PARAGRAPHS[-1]] = {"good\n\n": 0.2, "bad\n\n": 0.8}
    chain |= {"good\n\n": {"</think>": 1}, "bad\n\n": {"</think>": 1}, "</think>": {"<42>": 1}}
    return save_chain(tmp_path_factory.mktemp("long"), chain)


@pytest.fixture(scope="module")
def endless_folder(tmp_path_factory):
    chain = {"": {"<think>": 1}, "<think>": {"on\n\n": 1}, "on\n\n": {"on\n\n": 1}}
    chain |= {"never": {"</think>": 1}, "</think>": {"<42>": 1}}
    return save_chain(tmp_path_factory.mktemp("endless"), chain)


@pytest.fixture(scope="module")
def rambler(tmp_path_factory):
    """Mostly it lists for ever, with great confidence. Some of its lists first state 9."""
    chain = {"": {"<7>": 0.35, "List:": 0.45, "The answer is 9.\n": 0.2}}
    chain |= dict.fromkeys(["List:", "The answer is 9.\n", "\n1. x"], {"\n1. x": 1})  # noqa: RUF024
    with rc.Generator(save_chain(tmp_path_factory.mktemp("rambler"), chain)) as gen:
        yield gen


@pytest.mark.parametrize(
    "kind", [search.Beam, search.MCTS, lambda **more: search.MCTS(rollouts=False, **more)]
)
def test_a_search_branches_to_the_end_of_a_long_thought(long_folder, kind):
    with rc.Generator(long_folder) as gen:
        result = search.solve(gen, "?", kind(scorer=lambda node: "good" in node.path_text), seed=1)
    forks = [node for node in result.tree.nodes if len(node.children) > 1]
    assert max(node.path_reasoning.count("p") for node in forks) >= 40
    assert max(len(node.token_ids) for node in forks[1:]) >= 4
    assert "good" in result.path[-1].path_reasoning or kind not in (search.Beam, search.MCTS)
    assert (result.answer, result.paths_landed, result.paths_cut) == ("42", 0, 0)


@pytest.mark.parametrize("strategy", [*WHOLE, *STEPWISE, search.Debate()], ids=name)
def test_every_path_lands_before_its_limit_unless_asked_not_to(endless_folder, strategy):
    with rc.Generator(endless_folder) as gen:
        result = search.solve(gen, "?", strategy, max_tokens=240, seed=1)
        plain = rc.Thinking(answer_tokens=0)
        cut = search.solve(gen, "?", strategy, max_tokens=40, thinking=plain, seed=1)
    assert {ending.answer for ending in result.endings} == {"42"}
    assert (result.paths_landed, result.paths_cut) == (len(result.endings), 0)
    assert "I have to stop" in result.path[-1].path_reasoning
    assert sum(len(node.token_ids) for node in result.path[1:]) == 180 + len(["<42>", "</s>"])
    assert (cut.answer, cut.paths_landed, cut.paths_cut) == (None, 0, len(cut.endings))
    assert cut.endings


@pytest.mark.parametrize("strategy", [*WHOLE, *STEPWISE], ids=name)
def test_a_finished_path_beats_those_that_were_cut(rambler, strategy):
    for seed in range(8):
        result = search.solve(rambler, "?", strategy, max_tokens=12, seed=seed)
        assert result.paths_cut == sum(one.node.finish_reason != "eos" for one in result.endings)
        answers = {ending.answer for ending in result.endings}
        assert answers <= {"7", "9", None}
        assert result.answer == next((one for one in "79" if one in answers), None)


@pytest.mark.parametrize("strategy", [search.Vote(2), *STEPWISE], ids=name)
def test_a_stop_spares_the_thought_unless_asked_not_to(long_folder, strategy):
    with rc.Generator(long_folder) as gen:
        assert search.solve(gen, "?", strategy, stop="\n\n").answer == "42"
        stopped = search.solve(gen, "?", strategy, stop="\n\n", stop_scope="all")
    assert (stopped.answer, stopped.paths_cut) == (None, len(stopped.endings))


def test_a_path_lands_before_it_outgrows_the_cache(endless_folder):
    with rc.Generator(endless_folder, kv_cache="1MiB") as gen:
        assert search.solve(gen, "?", search.Vote(1)).answer == "42"
        plain = gen.chat("?")
    assert plain.finish_reason == "capacity"


def test_the_command_and_the_server_count_what_was_landed_or_cut(endless_folder):
    landed = cli("search", endless_folder, "?", "--strategy", "vote:n=3,early_stop=false").stdout
    assert re.search(
        r"Final answer: 42 \(on 3 of 3.*3 paths ended: 3 had.*and 0 were cut", landed, re.DOTALL
    )
    with rc.Generator(endless_folder) as gen, served(gen) as client:
        for more, counts in [({}, ("42", 2, 0)), ({"answer_tokens": 0}, (None, 0, 2))]:
            extra = {"search": "best-of-n:n=2", **more}
            whole = client.chat(extra=extra, max_tokens=40).search
            assert (whole["answer"], whole["paths_landed"], whole["paths_cut"]) == counts
            assert list(client.chat(extra=extra, max_tokens=40, stream=True))[-1].search == whole


def test_appends_and_backtracks_go_on_within_the_path_s_limit(gen):
    state = search.Search(gen, "?", max_tokens=24, ignore_eos=True, seed=1)
    (step,) = state.grow([state.root], step_tokens=20)
    (whole,) = state.sample(1)
    for node in (step.append(" 42"), step.at(15), whole.at(15), state.root.append("a").append("b")):
        assert not state.is_finished(node)
        (end,) = state.grow([node])
        assert len(end.path_ids) - len(state.root.path_ids) == state.length(end) == 24
        assert state.is_cut(end)
    assert state.is_finished(whole.append(" 42"))
    (again,) = state.grow([state.next_turn(whole, "More")])
    assert len(again.token_ids) == 24


def test_a_node_that_is_listed_again_gets_other_children(gen):
    with gen.tree("a", max_tokens=8, seed=1) as tree:
        other = tree.root.append("b")
        first, _, second = tree.expand([tree.root, other, tree.root], 2)
        expected = tree.root.expand(4)
    assert [node.token_ids for node in first + second] == [node.token_ids for node in expected]
    assert len({tuple(node.token_ids) for node in expected}) == 4
