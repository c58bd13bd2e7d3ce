import itertools
import math
import random
import threading
from types import SimpleNamespace

import pytest
from checkpoints import save_chain

import reasoning_core as rc
from reasoning_core import _waiting, search

# The likeliest first step leads to doubt, and to many wrong answers. The likeliest whole path, the
# commonest answer and the most confident one all lie behind the second.
MAZE = {
    "": {"left\n\n": 0.5, "right\n\n": 0.4, "up\n\n": 0.1},
    "left\n\n": {"well\n\n": 0.34, "hmm\n\n": 0.33, "so\n\n": 0.33},
    **{
        step: {f"<{10 * row + i}>": 0.13 - i / 1000 for i in range(8)}
        for row, step in enumerate(["well\n\n", "hmm\n\n", "so\n\n", "up\n\n"], 5)
    },
    "right\n\n": {"on\n\n": 1},
    "on\n\n": {"<42>": 1},
}
BEST = "right\n\non\n\n<42>"
STRATEGIES = [
    search.BestOfN(12),
    search.BestOfN(12, scorer=lambda node: "42" in node.text),
    search.Vote(24),
    search.Vote(24, early_stop=False),
    search.DeepConf(n=32, warmup=12, keep=1, window=2, consensus=0.9),
    search.Beam(width=2, children=6),
    search.Beam(allocation="rebase"),
    search.Beam(width=16, children=1, allocation="dvts"),
    search.Beam(allocation="dvts", scorer=lambda node: "right" in node.path_text),
    search.MCTS(children=6),
    search.MCTS(children=6, rollouts=False),
    search.Debate(agents=24),
]


@pytest.fixture(scope="module")
def maze_folder(tmp_path_factory):
    return save_chain(tmp_path_factory.mktemp("maze"), MAZE)


@pytest.fixture
def maze(maze_folder):
    with rc.Generator(maze_folder) as gen:
        yield gen


def shape(result):
    nodes = result.tree.nodes
    return [
        (node.token_ids, node.pruned, node.parent and nodes.index(node.parent)) for node in nodes
    ]


@pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda strategy: type(strategy).__name__)
def test_a_strategy_finds_what_greedy_misses_and_repeats_from_its_seed(maze, maze_folder, strategy):
    assert maze.chat("?", temperature=0).text == "left\n\nwell\n\n<50>"
    result = search.solve(maze, "?", strategy, seed=1)
    assert (result.answer, result.text) == ("42", BEST)
    assert result.path[0] is result.tree.root
    assert result.tokens_generated == maze.stats().tokens_generated - 4
    assert maze.stats().pages_live == 0
    with pytest.raises(rc.StateError):
        result.path[-1].expand()

    # Among others, in a batch so small that the runs end in another order.
    with rc.Generator(maze_folder, max_batch=3, speculation="off") as crowded:
        again = search.solve_many(crowded, ["a", "bb", "?", "c"], strategy, seed=1)[2]
    assert shape(again) == shape(result)
    assert shape(search.solve(maze, "?", strategy, seed=2)) != shape(result)


def test_a_drawn_seed_is_reported(maze):
    result = search.solve(maze, "?", search.MCTS())
    assert shape(search.solve(maze, "?", search.MCTS(), seed=result.seed)) == shape(result)


def test_the_token_counts(maze):
    result = search.solve(maze, [7, 8, 9], search.Beam(width=1, children=2), temperature=0)
    # Three rounds of two equal steps, of which one is pruned. Four paths share the prompt.
    assert (result.tokens_generated, result.tokens_pruned) == (8, 4)
    assert result.tokens_shared == 3 * 3 + 2 + 1


def test_an_early_vote_has_the_full_vote_s_winner_and_takes_no_sample_too_many():
    def vote(ballots, early_stop):
        taken = []

        def sample(count, first):
            taken.extend(range(first, first + count))
            return taken[first:]

        def group(samples):
            order = dict.fromkeys(ballots[i] for i in samples if ballots[i] is not None)
            return [[i for i in samples if ballots[i] == ballot] for ballot in order]

        vote = search.Vote(len(ballots), early_stop=early_stop)
        winner = vote(SimpleNamespace(sample=sample, group=group, is_cut=lambda _: False))
        return winner, len(taken)

    for ballots in itertools.product([None, "a", "b", "c"], repeat=5):
        winner, taken = vote(ballots, early_stop=True)
        assert winner == vote(ballots, early_stop=False)[0]
        endings = itertools.product([None, "a", "b", "c", "d"], repeat=6 - taken)
        others = {vote(ballots[: taken - 1] + end, early_stop=False)[0] for end in endings}
        assert len(others) > 1 or not any(ballots[:taken])


def test_deepconf_prunes_in_the_core_below_its_threshold(maze):
    strategy = search.DeepConf(n=40, warmup=8, keep=0.25, window=1, consensus=1)
    # Each path's answer is its own, so that there is never a consensus.
    counter = itertools.count()
    result = search.solve(maze, "?", strategy, seed=3, extract=lambda text: str(next(counter)))
    warmup, later = result.tree.root.children[:8], result.tree.root.children[8:]
    threshold = sorted(min(node.confidences) for node in warmup)[-2]
    pruned = [node for node in later if node.pruned]
    assert 0 < len(pruned) < len(later)
    for node in later:
        assert node.pruned == (min(node.confidences) < threshold)
    assert {node.governor for node in pruned} == {"confidence"}
    assert result.tokens_pruned == sum(len(node.token_ids) for node in pruned)


def test_rebase_shares_children_by_score(maze):
    scores = {"left": 0.2 * math.log(5), "right": 0.2 * math.log(3), "up": -9}
    scorer = lambda node: scores.get(node.text, 0)  # noqa: E731
    result = search.solve(maze, "?", search.Beam(allocation="rebase", scorer=scorer), seed=1)
    children = {
        node.text: len(node.children) for node in result.tree.root.children if node.children
    }
    assert children == {"left": 10, "right": 6}


def test_agents_read_each_other(maze):
    result = search.solve(maze, "?", search.Debate(agents=3, prompt="See: {answers}"), seed=1)
    first = result.tree.root.children
    for agent in first:
        others = [other.text for other in first if other is not agent]
        expected = (
            f"<|a|>user: See: Agent 1: {others[0]}\n\nAgent 2: {others[1]}</s><|a|>assistant: "
        )
        assert agent.children[0].raw_text == expected
    assert len(result.path) == 4


@pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda strategy: type(strategy).__name__)
def test_limits_hold_for_whole_paths(gen, strategy):
    prompt = gen.tokenize("<think>")
    options = {"max_tokens": 40, "seed": 1, "logit_bias": {5 + 198: 4}, "ignore_eos": True}
    result = search.solve(gen, prompt, strategy, thinking=rc.Thinking(answer_tokens=6), **options)
    turn = list(itertools.takewhile(lambda node: node.seed is not None, reversed(result.path)))
    assert sum(len(node.token_ids) for node in turn) == 40
    assert sum(node.usage.reasoning_tokens for node in result.path) == 40 - 8 - 6
    assert result.text

    doubt = rc.ConfidenceGovernor(window=1, entropy_below=99, step="", action="prune")
    assert search.solve(gen, prompt, strategy, governors=[doubt], **options).answer is None
    assert search.solve(gen, prompt, strategy, max_tokens=0).tokens_generated == 0
    assert gen.stats().pages_live == 0


def test_room_for_the_answer_is_kept_in_the_path_and_not_in_each_step(gen):
    thinking = rc.Thinking(12, answer_tokens=50)
    options = {"thinking": thinking, "stop_token_ids": range(5, 261, 4), "seed": 1}
    options["logit_bias"] = dict.fromkeys(options["stop_token_ids"][1:], -math.inf)
    strategy = search.Beam(1, 1, steps=4, step_tokens=5)
    result = search.solve(gen, gen.tokenize("<think>"), strategy, **options)
    assert sum(node.usage.reasoning_tokens for node in result.path) == 12


def test_mcts_finishes_a_live_path_when_others_were_pruned(maze):
    doubt = rc.ConfidenceGovernor(window=1, confidence_below=21, step="", action="prune")
    strategy = search.MCTS(rounds=2, children=8, rollouts=False, step="never", step_tokens=2)
    result = search.solve(maze, "?", strategy, governors=[doubt], seed=1)
    assert any(node.governor for node in result.tree.nodes)
    assert result.answer == "42"


def test_best_goes_by_the_scorer_that_it_is_given(maze):
    state = search.Search(maze, "?", seed=1)
    nodes = state.sample(12)
    assert state.best(nodes, search.logprob).text == BEST
    assert state.best(nodes, lambda node: -search.logprob(node)).text != BEST


def test_scorers(smollm):
    with smollm.tree([{"role": "user", "content": "Say hi."}], signals=True, temperature=0) as tree:
        (first,) = tree.root.expand(max_tokens=2)
        (rest,) = first.expand()
        count = len(first.token_ids + rest.token_ids)
        assert search.logprob(rest) == pytest.approx(sum(first.logprobs + rest.logprobs) / count)
        assert search.confidence(rest) == pytest.approx(
            sum(first.confidences + rest.confidences) / count
        )
        live = smollm.stats().pages_live
        assert search.Judge("\nOne, two, three,", yes=" four", no=" purple")(rest) > 0.99
        assert search.Judge("\nOne, two, three,", yes=" purple", no=" four")(first) < 0.01
        assert smollm.stats().pages_live == live


def test_many_problems_share_batches(maze):
    together = threading.Barrier(8, timeout=60)

    def strategy(state):
        together.wait()
        return state.sample(1)[0]

    assert len(search.solve_many(maze, "abcdefgh".replace("", " ").split(), strategy)) == 8


def test_a_failure_or_leaving_early_closes_every_search(gen):
    started = threading.Barrier(4, timeout=60)
    trees = []

    def strategy(state):
        trees.append(state.tree)
        if started.wait() == 0:
            raise KeyError("mine")
        return state.sample(64, ignore_eos=True)[0]

    with pytest.raises(KeyError, match="mine"):
        search.solve_many(gen, list("abcdef"), strategy, concurrency=4)
    assert (len(trees), gen.stats().pages_live) == (4, 0)


def test_mistakes_are_named(maze):
    for call, cause in [
        (lambda: search.Vote(0), "n must be"),
        (lambda: search.Beam(allocation="best"), "top, rebase or dvts"),
        (lambda: search.DeepConf(keep=50), "from 0 to 1"),
        (lambda: search.solve(maze, "?", search.Vote), "such as"),
        (lambda: search.solve(maze, "?", lambda state: None), "must return a Node"),
        (lambda: search.solve(maze, "?", search.BestOfN(scorer=lambda node: None)), "a number"),
        (lambda: search.solve(maze, "?", search.Vote(), max_token=3), "Did you mean"),
        (lambda: search.solve_many(maze, "one problem", search.Vote()), "a list"),
    ]:
        with pytest.raises(rc.ArgumentError, match=cause):
            call()
    assert maze.stats().pages_live == 0


@pytest.mark.parametrize(
    "strategy",
    [*STRATEGIES, search.Beam(scorer=search.Judge())],
    ids=lambda one: type(one).__name__,
)
def test_a_search_goes_on_whatever_is_excluded_and_when(maze_folder, strategy, monkeypatch):
    """A branch goes after each call that waits, as if a person had pruned it meanwhile."""
    wait = _waiting.wait
    with rc.Generator(maze_folder) as gen:
        for seed in range(12):
            state, chance, excluded = search.Search(gen, "?", seed=seed), random.Random(seed), []

            def wait_and_exclude(runs, state=state, chance=chance, excluded=excluded, seed=seed):
                wait(runs)
                nodes = [one for one in state.tree.nodes[seed > 0 :] if not one.pruned]
                if nodes and chance.random() < 0.7:
                    excluded.append(chance.choice(nodes))
                    state.exclude(excluded[-1])

            with monkeypatch.context() as patch:
                patch.setattr(_waiting, "wait", wait_and_exclude)
                found = state.run(strategy)
            assert found.answer is None or not set(found.path) & set(excluded)
            assert not {ending.node for ending in found.endings} & set(excluded)


def test_a_search_that_is_stopped_leaves_its_tree_open(gen):
    state = search.Search(gen, "?", ignore_eos=True)
    threading.Timer(0.05, state.stop).start()
    with pytest.raises(rc.StateError, match="stopped"):
        search.BestOfN(64)(state)
    assert {node.finish_reason for node in state.root.children} == {"cancelled"}
    assert state.root.children[0].expand(max_tokens=1)
