"""Governors from Python and on real arithmetic. tests/cpp has them token by token."""

import json
import math
import re
from pathlib import Path

import numpy
import pytest
import torch
import transformers
from checkpoints import SMOLLM, save_chain
from test_cli import cli

import reasoning_core as rc

HEAD = Path(__file__).parents[1] / "fixtures/value_head_1.json"
THOUGHT = "Q: What is 17 times 23?\n<think>\nFirst, 17 times 20 is 340. Then"


@pytest.fixture(scope="module")
def looper(tmp_path_factory):
    follows = {"": {"round\n\n": 1}, "round\n\n": {"round\n\n": 1}}
    follows |= {"unused": {"</think>": 1}, "</think>": {"42": 1}}
    with rc.Generator(save_chain(tmp_path_factory.mktemp("looper"), follows)) as gen:
        yield gen


@pytest.mark.parametrize("budget", [0, 1, 8])
def test_budgets_on_the_real_model(smollm, budget):
    closer = smollm.tokenize("</think>", continuation=True)
    options = {"temperature": 0, "max_tokens": 24, "min_tokens": 24}
    free = smollm.generate(THOUGHT, **options)
    output = smollm.generate(THOUGHT, thinking=rc.Thinking(budget), **options)
    end = budget + len(closer)
    assert output.token_ids[:end] == free.token_ids[:budget] + closer
    assert (output.usage.reasoning_tokens, output.forced_indices[:3]) == (
        budget,
        [*range(budget, end)],
    )
    assert (output.thinking_end, output.governor) == ("budget", "budget")
    # This model opens another thought each time, unless it is stopped.
    assert re.search(r"\w", output.text)
    assert "think" not in output.text
    # The marker went through the model, and its log-probabilities are the model's.
    with smollm.tree(THOUGHT) as tree:
        assert tree.root.score(output.token_ids) == output.logprobs


def test_every_governor_at_once_is_the_same_under_a_perfect_draft(tiny_folder):
    options = {
        "thinking": rc.Thinking(60, minimum=20, lead_in="So: "),
        "governors": [
            rc.LoopGovernor(),
            rc.ConfidenceGovernor(window=8, entropy_below=1),
            rc.AnswerProbe(every=16, max_tokens=4),
            rc.ValueHead(HEAD, threshold=0.6),
        ],
        "logit_bias": {5 + 198: 3},  # A line break.
        "max_tokens": 90,
        "seed": 1,
    }
    with rc.Generator(tiny_folder, speculation="off") as gen:
        plain = [gen.generate("<think>", index=index, **options) for index in range(12)]
    assert {output.governor for output in plain} >= {"budget", "value_head"}
    with rc.Generator(
        tiny_folder, draft=tiny_folder, draft_weights="auto", speculation="draft"
    ) as gen:
        for index, expected in enumerate(plain):
            output = gen.generate("<think>", index=index, **options)
            for name in ("token_ids", "logprobs", "entropies", "confidences", "governor"):
                assert getattr(output, name) == getattr(expected, name)
        assert gen.stats().pages_live == 0


def test_a_model_that_does_not_think_can_be_given_a_thought(smollm):
    thinking = rc.Thinking(12, open="", close="\nThe answer is")
    output = smollm.chat("What is 17 times 23?", thinking=thinking, max_tokens=24, temperature=0)
    assert output.raw_text.startswith(output.reasoning + "\nThe answer is" + output.text)
    assert (output.usage.reasoning_tokens, output.thinking_end) == (12, "budget")
    assert output.text


def test_a_minimum_on_the_real_model(smollm):
    options = {"temperature": 0, "max_tokens": 40}
    short = smollm.chat("Say hi.", **options)
    assert short.finish_reason == "eos"
    longer = smollm.chat("Say hi.", thinking=rc.Thinking(minimum=30, open=""), **options)
    assert longer.reasoning.startswith(short.text + "Wait")
    assert longer.usage.reasoning_tokens >= 30


def test_each_governor_reaches_the_core(looper):
    def landed(governor):
        output = looper.generate("<think>", governors=[governor], max_tokens=600)
        return output.usage.reasoning_tokens, output.thinking_end, output.governor, output.text

    assert landed(rc.LoopGovernor()) == (528, "loop", "loop", "42")
    assert rc.LoopGovernor().scan([7] * 600) == 527
    assert rc.LoopGovernor().scan(numpy.arange(5000)) is None
    assert landed(rc.AnswerProbe(every=10, cue="")) == (20, "converged", "answer_probe", "42")
    confident = rc.ConfidenceGovernor(window=5, confidence_above=20)
    assert landed(confident) == (5, "converged", "confidence", "42")
    assert landed(rc.ConfidenceGovernor(window=5, confidence_below=20))[:2] == (600, None)
    pruned = looper.generate("<think>", governors=[rc.LoopGovernor(action="prune")])
    assert (pruned.finish_reason, pruned.governor) == ("pruned", "loop")


def test_options_that_are_iterators_are_not_used_up_by_their_checks(looper):
    def options():
        return {"governors": iter([rc.LoopGovernor()]), "stop": iter(["2"]), "max_tokens": 900}

    nodes = [
        looper.generate("<think>", **options()),
        looper.tree("<think>", **options()).root.expand()[0],
        rc.search.solve(looper, looper.tokenize("<think>"), rc.search.Vote(1), **options()).path[
            -1
        ],
    ]
    assert [(node.governor, node.text) for node in nodes] == [("loop", "4")] * 3


def test_the_command_says_that_an_answer_looped_after_its_thought(tmp_path):
    follows = {"": {"<think>": 1}, "<think>": {"</think>": 1}, "</think>": {"again": 1}}
    folder = save_chain(tmp_path, follows | {"again": {"again": 1}})
    done = cli("search", folder, "?", "--strategy", "sample", "--governor", "loop")
    assert "(it looped)" in done.stdout


def test_a_probe_waits_until_the_model_is_sure(tmp_path):
    follows = {"": {"hm": 1}, "hm": {"hm": 1}, "unused": {"</think>": 1}}
    follows |= {"</think>": {"42": 0.9, "41": 0.1}, "42": {"}": 0.5, "}.": 0.5}}
    with rc.Generator(save_chain(tmp_path, follows)) as gen:

        def thought(**settings):
            probe = rc.AnswerProbe(cue="", **settings)
            return gen.generate("<think>", governors=[probe], max_tokens=200).usage.reasoning_tokens

        assert thought() == 200
        assert thought(certainty=0.85) == 128


@pytest.mark.parametrize("form", ["spaces", "json", "latex"])
def test_a_grid_with_repeated_rows_is_no_loop(smollm, form):
    rows = [[5 * (row % 9 == 4 and column > 20) for column in range(30)] for row in range(30)]
    text = {
        "spaces": "\n".join(" ".join(map(str, row)) for row in rows),
        "json": json.dumps(rows),
        "latex": " \\\\\n".join(" & ".join(map(str, row)) for row in rows),
    }[form]
    assert rc.LoopGovernor().scan(smollm.tokenize(text)) is None
    assert rc.LoopGovernor().scan(smollm.tokenize(text + " Wait, no, wait, no." * 200))


def test_land_and_quotas(looper):
    run = looper.stream("<think>")
    next(run)
    run.land()
    assert (run.result().thinking_end, run.result().text) == ("requested", "42")

    looper.set_quota(40, namespace="tenant")
    output = looper.generate("<think>", namespace="tenant")
    assert (output.governor, output.text, looper.quota("tenant")) == ("quota", "42", 8)
    looper.set_quota(0, "tenant")
    with pytest.raises(rc.QuotaError, match="tenant"):
        looper.generate("<think>", namespace="tenant")
    assert looper.quota() is None
    with looper.tree("<think>") as tree:
        tree.set_quota(80)
        assert [child.text for child in tree.root.expand(2)] == ["42", "42"]
        assert tree.quota() == 16


def test_the_load_policy(tiny_folder):
    with rc.Generator(tiny_folder, load_policy=rc.LoadPolicy(floor=5, runs=1)) as gen:
        options = {"thinking": rc.Thinking(40), "max_tokens": 60, "ignore_eos": True, "seed": 0}
        assert gen.generate("<think>", **options).thinking_end == "budget"
        output = gen.generate_many(["<think>"] * 20, **options)[0]
    assert (output.thinking_end, output.usage.reasoning_tokens) == ("load", 5)


def test_signals_are_those_of_the_distribution(gen):
    with gen.tree("hello", signals=True, top_logprobs=3, seed=1) as tree:
        (node,) = tree.root.expand(max_tokens=5)
        for count in range(5):
            logprobs = node.at(count).next_logprobs().astype(float)
            assert node.entropies[count] == pytest.approx(-numpy.exp(logprobs) @ logprobs, rel=1e-5)
            assert node.confidences[count] == pytest.approx(-numpy.sort(logprobs)[-20:].mean())
        assert {len(ranked) for ranked in node.top_logprobs} == {3}
    assert gen.generate("hello", max_tokens=5, seed=1).entropies == []


def test_hidden_states_are_those_of_transformers(gen, tiny_folder):
    (node,) = gen.tree("hello there").root.expand(max_tokens=40, ignore_eos=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    with torch.no_grad():
        expected = model(torch.tensor([node.path_ids]), output_hidden_states=True).hidden_states
    for layer in range(-3, 3):
        assert node.hidden(layer) == pytest.approx(expected[layer][0, -1].numpy(), abs=0.02)
    assert len(node.hidden()) == gen.info().hidden_size
    with pytest.raises(rc.ArgumentError, match="from -3 to 2"):
        node.hidden(3)


def test_a_value_head_governs_by_the_value_that_it_scores(gen, tmp_path):
    stored = json.loads(HEAD.read_text())
    (tmp_path / "head.json").write_text(json.dumps(stored | {"step": ""}))
    with gen.tree("<think>", max_tokens=30, seed=2, ignore_eos=True) as tree:
        (free,) = tree.root.expand()
        values = [rc.ValueHead(HEAD)(free.at(count)) for count in range(1, 20)]
        logit = free.at(1).hidden() @ stored["weights"] + stored["bias"]
        assert values[0] == pytest.approx(1 / (1 + math.exp(-logit)))
        head = rc.ValueHead(tmp_path / "head.json", threshold=max(values) - 1e-4)
        (landed,) = tree.root.expand(governors=[head])
        assert landed.forced_indices[0] == values.index(max(values)) + 1


def test_a_head_lands_by_one_estimate_and_scores_and_prunes_by_the_other(gen, tmp_path):
    # In this file the outcome is nearly sure to be bad, and the answer so far to be right.
    path = HEAD.with_name("value_head_2.json")
    with gen.tree("<think>", governors=[rc.ValueHead(path)], max_tokens=99, seed=2) as tree:
        tree.save(tmp_path / "tree")
        assert rc.ValueHead(path)(tree.root) < 0.01
        (pruned,) = tree.root.expand(governors=[rc.ValueHead(path, action="prune")])
        assert pruned.finish_reason == "pruned"
        for root in (tree.root, gen.load_tree(tmp_path / "tree").root):
            assert root.expand()[0].thinking_end == "converged"


def test_a_bad_head_is_refused_with_its_cause(smollm, tmp_path):
    stored = json.loads(HEAD.read_text())
    path = tmp_path / "head.json"
    with pytest.raises(FileNotFoundError):
        rc.ValueHead(path)
    for text, cause in [
        ("", "Expecting value"),
        ("[" * 100_000, "recursion"),
        ("{}", "not written by train-probe"),
        (json.dumps(stored | {"version": 3}), "Upgrade"),
        (json.dumps(stored | {"landing": []}), "not written by train-probe"),
        (json.dumps(stored | {"weights": ["a"]}), "each weight"),
        (json.dumps(stored | {"bias": math.nan}), "finite"),
    ]:
        path.write_text(text)
        with pytest.raises(rc.StorageError, match=cause):
            rc.ValueHead(path)
    with pytest.raises(rc.ArgumentError, match="hidden size is 576"):
        smollm.generate("a", governors=[rc.ValueHead(HEAD)])
    with pytest.raises(rc.ArgumentError, match="hidden size is 576"):
        rc.ValueHead(HEAD)(smollm.tree("a").root)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (lambda: {"thinking": 100}, "rc.Thinking"),
        (lambda: {"thinking": rc.Thinking(-1)}, "budget must be from 0"),
        (lambda: {"thinking": rc.Thinking(1.5)}, "budget must be an integer"),
        (lambda: {"thinking": rc.Thinking(2, minimum=3)}, "minimum must be from 0 to 2"),
        (lambda: {"thinking": rc.Thinking(minimum=None)}, "minimum must be an integer"),
        (lambda: {"thinking": rc.Thinking(close="</s>")}, "end-of-sequence"),
        (lambda: {"governors": rc.LoopGovernor()}, "a list of governors"),
        (lambda: {"governors": [rc.LoopGovernor]}, "such as rc.LoopGovernor()"),
        (lambda: {"governors": [rc.LoopGovernor(action="stop")]}, "'land' or 'prune'"),
        (lambda: {"governors": [rc.LoopGovernor(threshold=50)]}, "at most 1"),
        (lambda: {"governors": [rc.ConfidenceGovernor(window=10**6)]}, "window"),
        (lambda: {"governors": [rc.AnswerProbe()] * 2}, "only one"),
    ],
)
def test_wrong_settings_are_refused(gen, wrong, cause):
    with pytest.raises(rc.ArgumentError, match=cause):
        gen.generate("a", **wrong())


def test_messages_are_appended_as_the_template_would_write_them(smollm):
    first = [{"role": "user", "content": "Say hi."}]
    more = [{"role": "user", "content": "Again."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    with smollm.tree(first, temperature=0) as tree:
        for max_tokens, reason in ((40, "eos"), (2, "length")):
            (answer,) = tree.root.expand(max_tokens=max_tokens)
            assert answer.finish_reason == reason
            whole = [*first, {"role": "assistant", "content": answer.text}, *more]
            expected = tokenizer.apply_chat_template(
                whole, tokenize=False, add_generation_prompt=True
            )
            turn = answer.append(more)
            assert turn.path_text == expected
            (second,) = turn.expand(max_tokens=3)
            assert second.path_answer == second.text
