"""What a trainer reads from rollouts, and the strategies that make them."""

import collections
import math
import random

import mixtures
import numpy as np
import pytest
import torch
import transformers
from checkpoints import save, save_chain

import reasoning_core as rc
from reasoning_core import search
from reasoning_core.search import particle_filter

PROMPT = random.Random(0).choices(range(5, 200), k=40)


def test_processed_log_probabilities_are_those_of_transformers_processors(gen, tiny_folder):
    options = {"temperature": 0.7, "top_k": 50, "top_p": 0.8, "repetition_penalty": 1.3, "seed": 1}
    result = gen.generate(PROMPT, max_tokens=30, logprobs_mode="processed", **options)
    assert result.token_ids == gen.generate(PROMPT, max_tokens=30, **options).token_ids
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(50),
            transformers.TopPLogitsWarper(0.8),
        ]
    )
    ids = torch.tensor([PROMPT + result.token_ids])
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)(ids).logits
    expected = [
        processors(ids[:, :at], logits[:, at - 1]).log_softmax(-1)[0, ids[0, at]].item()
        for at in range(len(PROMPT), ids.shape[1])
    ]
    # A token at the nucleus's very edge may fall on either side of it.
    assert np.quantile(np.abs(np.subtract(result.logprobs, expected)), 0.9) < 0.01


def test_processing_changes_no_signal_and_makes_forced_tokens_certain(thinker_folder):
    options = {"thinking": rc.Thinking(budget=2), "signals": True, "top_logprobs": 3, "seed": 0}
    with rc.Generator(thinker_folder) as gen:
        raw = gen.chat("?", temperature=0.5, **options)
        result = gen.chat("?", temperature=0.5, logprobs_mode="processed", **options)
    assert (result.token_ids, result.confidences) == (raw.token_ids, raw.confidences)
    assert (
        [at for at, kept in enumerate(result.loss_mask) if not kept] == result.forced_indices != []
    )
    for at in result.forced_indices:
        assert list(result.top_logprobs[at].values()) == [0, -math.inf, -math.inf]
        assert result.top_logprobs[at][result.token_ids[at]] == result.logprobs[at] == 0


def test_a_grammar_s_mask_counts_as_processing(gen):
    result = gen.generate(
        "?", grammar='start: "a" | "b"', logprobs_mode="processed", top_logprobs=3, temperature=1
    )
    first, second, third = result.top_logprobs[0].values()
    assert (math.exp(first) + math.exp(second), third) == (pytest.approx(1), -math.inf)


def test_a_trajectory_masks_what_was_appended_or_forced(thinker_folder):
    with rc.Generator(thinker_folder) as gen, gen.tree("?") as tree:
        (thought,) = tree.root.expand(max_tokens=2)
        given = thought.append(" and")
        gen.update_weights(thinker_folder)
        (end,) = given.expand(thinking=rc.Thinking(budget=1), max_tokens=200)
    path = end.trajectory()
    assert path.prompt_ids + path.token_ids == end.path_ids
    assert path.logprobs == [*thought.logprobs, 0, 0, 0, 0, *end.logprobs]
    assert path.weight_versions == [0, 0, -1, -1, -1, -1] + [1] * len(end.token_ids)
    masked = [at for at, kept in enumerate(path.loss_mask) if not kept]
    assert masked == [2, 3, 4, 5, *(6 + at for at in end.forced_indices)]
    assert 0 < len(end.forced_indices) < len(end.token_ids)


def test_the_experts_are_those_that_transformers_chooses(tmp_path):
    model = mixtures.mixture("qwen3_moe", mlp_only_layers=[1])
    with rc.Generator(save(model, tmp_path), prefill_chunk=16) as gen:
        options = {"max_tokens": 9, "seed": 0, "routed_experts": True}
        first, cached = (gen.generate(PROMPT, **options) for _ in range(2))
        with gen.tree(PROMPT[:-3], **options) as tree:
            node = tree.root.append(PROMPT[-3:]).expand()[0].at(4).expand(max_tokens=5)[0]
            from_tree = node.trajectory(routed_experts=True).routed_experts
            tree.save(tmp_path / "tree")
        loaded = gen.load_tree(tmp_path / "tree").nodes[-1]
        assert gen.generate(PROMPT, max_tokens=1).routed_experts is None
    routed = first.routed_experts
    assert routed.shape == (len(PROMPT) + 8, 3, 2)
    assert routed.tolist() == cached.routed_experts.tolist() == from_tree.tolist()
    assert loaded.routed_experts.tolist() == routed[-5:].tolist()
    assert (routed[:, 1] == -1).all()
    with torch.no_grad():
        ids = torch.tensor([PROMPT + first.token_ids[:-1]])
        logits = model.model(ids, output_router_logits=True).router_logits
    expected = np.stack([one.topk(2).indices.numpy() for one in logits], 1)
    assert (routed[:, ::2] == expected).mean() > 0.97  # A near tie may go either way.


def test_a_search_s_rollouts_have_their_experts_once_it_has_ended(tmp_path):
    with rc.Generator(save(mixtures.mixture("qwen3_moe"), tmp_path)) as gen:
        strategy = search.TreeRollouts(2, forks=1)
        result = search.solve(gen, PROMPT, strategy, max_tokens=6, seed=0, routed_experts=True)
        for rollout in search.advantages(result.scores, routed_experts=True):
            path = gen.tree(rollout.node.path_ids).root.trajectory(routed_experts=True)
            assert rollout.trajectory.routed_experts.tolist() == path.routed_experts.tolist()


def test_the_steps_above_a_leaf_are_not_rollouts(gen):
    (step,) = gen.tree(PROMPT, max_tokens=3, seed=0).root.expand()
    one, other = step.expand(2)
    found = search.advantages({step: 9.0, one: 1.0, other: 0.0})
    assert [(one.node, one.advantages[-1]) for one in found] == [(one, 0.5), (other, -0.5)]


def test_a_dense_model_has_no_experts_to_report(gen):
    with pytest.raises(rc.ArgumentError, match="dense"):
        gen.generate(PROMPT, routed_experts=True)
    with pytest.raises(rc.ArgumentError, match="dense"):
        gen.tree(PROMPT).root.trajectory(routed_experts=True)


def test_each_prompt_may_have_options_of_its_own(gen):
    chat = [{"role": "user", "content": "?"}]
    prompts = [PROMPT, PROMPT, PROMPT, chat, "a"]
    own = [
        {"seed": 5},
        {"seed": 6, "max_tokens": 2},
        None,
        {"chat_template_kwargs": {"think": True}},
        {"grammar": 'start: "xy"'},
    ]
    shared = {"seed": 1, "max_tokens": 7, "temperature": 1}
    results = gen.generate_many(prompts, own, **shared)
    for prompt, options, result in zip(prompts, own, results, strict=True):
        alone = gen.generate(prompt, **(shared | (options or {})))
        assert (result.token_ids, result.logprobs) == (alone.token_ids, alone.logprobs)
    twins = gen.generate_many([PROMPT] * 2, [{"max_tokens": 9}] * 2, temperature=1)
    assert twins[0].token_ids != twins[1].token_ids
    assert twins[0].seed == twins[1].seed


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ([{}], "1 entries for 2"),
        ([{}, {"top_p": 2}], "top_p"),
        ([{}, {"max_token": 2}], "max_tokens"),
        ([{}, {"namespace": "a"}], "whole call"),
        ([{}, 3], "a dict of options"),
        ({"seed": 1}, "a dict for each prompt"),
    ],
)
def test_one_prompt_s_bad_options_start_nothing(gen, own, message):
    with pytest.raises(rc.ArgumentError, match=message):
        gen.generate_many(["a", "b"], own)
    assert gen.stats().steps == 0


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    """It takes steps of "L" or "R" until it ends, and is unsure only when a step begins."""
    steps = {"L.": 0.65, "R.": 0.35}
    follows = {"": steps, "L.": {"x.": 1}, "R.": {"x.": 1}, "x.": {"; ": 1}}
    follows["; "] = steps | {None: 0.1}
    with rc.Generator(save_chain(tmp_path_factory.mktemp("walker"), follows)) as gen:
        yield gen


def share_of_r(node):
    return node.path_answer.count("R") / max(1, node.path_answer.count("x"))


def test_a_particle_filter_follows_its_scorer_and_a_seed_fixes_it(walker):
    def solve(softness, seed):
        strategy = search.ParticleFilter(8, step="; ", softness=softness, scorer=share_of_r)
        return search.solve(walker, "?", strategy, max_tokens=24, seed=seed, temperature=1)

    def mean_share(softness):
        endings = [one for seed in range(4) for one in solve(softness, seed).endings]
        return np.mean([share_of_r(one.node) for one in endings])

    assert mean_share(0.02) > 0.7 > 0.5 > mean_share(1000)
    result = solve(0.05, 0)
    assert (result.text, len(result.endings)) == (solve(0.05, 0).text, 8)
    assert result.tokens_pruned > 0
    limited = search.ParticleFilter(3, steps=1, step="; ")
    assert len(search.solve(walker, "?", limited, max_tokens=24).endings) == 3


def test_resampling_gives_each_particle_its_expected_copies():
    chance = random.Random(0)
    for _ in range(200):
        scores = [chance.choice([chance.gauss(0, 1), -math.inf]) for _ in range(5)] + [0.0]
        weights = np.exp(np.divide(scores, 0.7))
        copies = collections.Counter(particle_filter._resample(scores, 0.7, chance.random()))
        for place, expected in enumerate(6 * weights / weights.sum()):
            assert math.floor(expected - 1e-9) <= copies[place] <= math.ceil(expected)
    assert particle_filter._resample([-math.inf] * 2, 1, 0.5) == [0, 1]


@pytest.mark.parametrize(
    ("left", "right", "winner"),
    [(0.1, 0.9, "R"), (0.5, 0.6, "L"), (-3, -0.5, "R"), (-1, -0.9, "L"), (0, 0, None)],
)
def test_a_weighted_vote_adds_up_scores(walker, left, right, winner):
    def scorer(node):
        return left if node.text[0] == "L" else right

    options = {"max_tokens": 1, "seed": 2, "temperature": 1, "extract": lambda text: text[0]}
    result = search.solve(walker, "?", search.Vote(200, scorer=scorer), **options)
    assert 4 * result.votes["R"] > result.votes["L"] > 1.3 * result.votes["R"]
    assert result.answer == (winner or result.endings[0].answer)


def test_tree_rollouts_fork_where_the_model_is_unsure(walker):
    strategy = search.TreeRollouts(3, forks=2, children=2, rounds=2, scorer=share_of_r)
    result = search.solve(walker, "?", strategy, max_tokens=30, seed=1, temperature=1)
    stems = [node for node in result.tree.nodes[1:] if node.finish_reason is None]
    assert len(stems) == 12
    assert all(stem.path_answer.endswith("; ") for stem in stems)
    rollouts = search.advantages(result.scores)
    assert len(rollouts) == 3 + 24
    assert max(len(one.trajectory.token_ids) for one in rollouts) <= 30
    mean = np.mean([one.reward for one in rollouts])
    for one in rollouts:
        assert one.reward == share_of_r(one.node)
        assert len(one.advantages) == len(one.trajectory.token_ids)
        assert sum(segment.advantage for segment in one.segments) == pytest.approx(
            one.reward - mean
        )


def test_segments_follow_the_tokens_and_not_the_nodes(gen):
    root = gen.tree([1]).root
    a, b = root.append([5, 6, 7]), root.append([5]).append([6, 8, 9])
    c, pruned = root.append([4]), root.append([3])
    found = search.advantages({a: 1, b: 0, c: -4, pruned: -math.inf})
    shared = search.Segment(0, 2, 1.5, 2)
    assert [one.segments for one in found] == [
        [shared, search.Segment(2, 3, 0.5, 1)],
        [shared, search.Segment(2, 4, -0.5, 1)],
        [search.Segment(0, 1, -3, 1)],
    ]
    assert found[1].advantages == [1.5, 1.5, -0.5, -0.5]
    for rewards, message in [
        ({a: math.nan}, "finite"),
        ({a: 1, gen.tree([1]).root: 1}, "one tree"),
    ]:
        with pytest.raises(rc.ArgumentError, match=message):
            search.advantages(rewards)
