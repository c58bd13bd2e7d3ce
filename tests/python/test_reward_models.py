"""Reward models against transformers, and as scorers."""

import itertools
import math
import random
import shutil

import hybrids
import mixtures
import pytest
import torch
import transformers
from checkpoints import (
    SMOLLM,
    TOKENIZER_SIZE,
    edit_json,
    edit_tensors,
    random_model,
    save,
    save_chain,
    write_tokenizer,
)
from serving import served
from test_cli import cli

import reasoning_core as rc
from reasoning_core import search

IDS = random.Random(0).choices(range(5, TOKENIZER_SIZE), k=70)
MARKER = "<extra_0>"
STEPS = ["First 2 + 2.", "That is 4.", "So 4."]
QUESTION = [{"role": "user", "content": "Why?"}]
AUTO = {
    "sequence": transformers.AutoModelForSequenceClassification,
    "token": transformers.AutoModelForTokenClassification,
}


def close(expected):
    return pytest.approx(expected, abs=0.01)


def answered(text):
    return [*QUESTION, {"role": "assistant", "content": text}]


def classifier(kind, folder, language_model=None, labels=2, **settings):
    language_model = language_model or random_model(**settings)
    config = language_model.config
    config.num_labels = labels
    model = AUTO[kind].from_config(config).eval()
    model.model.load_state_dict(language_model.model.state_dict())
    for weight in model.score.parameters():
        weight.data.normal_(0, 0.2)
    save(model, folder)
    return model


def logits_of(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0]


def qwen_reward_model(folder, name, labels):
    """Qwen's classes are remote code: its layers, and a head of two layers under "score"."""
    body = random_model("qwen2", vocab_size=TOKENIZER_SIZE + 1)
    head = torch.nn.Sequential(
        torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, labels)
    )
    head[2].weight.data.normal_(0, 0.5)
    save(body, folder)
    write_tokenizer(folder, special_tokens=[MARKER])
    edit_tensors(folder, lambda tensors: tensors.update(head.state_dict(prefix="score.")))
    edit_json(folder / "config.json", architectures=[name])

    @torch.no_grad()
    def logits(ids):
        return head(body.model(torch.tensor([ids])).last_hidden_state[0])

    return logits


def tokenizer_in(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def templated(folder, messages):
    return tokenizer_in(folder).apply_chat_template(messages, return_dict=True)["input_ids"]


@pytest.mark.parametrize(
    "make",
    [
        *(
            lambda family=family: random_model(family)
            for family in ("llama", "qwen2", "qwen3", "phi3")
        ),
        lambda: mixtures.mixture("qwen3_moe", num_experts_per_tok=6),
        lambda: hybrids.hybrid("qwen3_next"),
        lambda: hybrids.hybrid("gpt_oss"),
    ],
)
def test_classifiers_match_transformers(make, tmp_path):
    sequence = classifier("sequence", tmp_path / "sequence", make(), labels=1)
    token = classifier("token", tmp_path / "token", make())
    with rc.RewardModel(tmp_path / "sequence") as whole, rc.RewardModel(tmp_path / "token") as last:
        assert whole.score(IDS) == close(logits_of(sequence, IDS).item())
        assert last.score(IDS) == close(logits_of(token, IDS)[-1].softmax(-1)[1].item())


def test_a_sequence_model_reads_text_and_chats_and_skips_padding(tmp_path):
    model = classifier("sequence", tmp_path, labels=3, pad_token_id=2)
    with pytest.raises(rc.ArgumentError, match="3 labels"):
        rc.RewardModel(tmp_path)
    chat, text = answered("Because."), "Some text"
    inputs = [templated(tmp_path, chat), tokenizer_in(tmp_path)(text)["input_ids"], [*IDS, 2, 2]]
    with rc.RewardModel(tmp_path, label=0) as reward:
        scores = reward.score_many([chat, text, inputs[2]])
        assert scores == close([logits_of(model, ids).softmax(-1)[0].item() for ids in inputs])
    with rc.RewardModel(tmp_path, label=0) as again:
        assert [again.score(ids) for ids in reversed(inputs)] == scores[::-1]


@pytest.mark.parametrize("template", [True, False])
def test_a_token_model_scores_each_step(template, tmp_path):
    model = classifier("token", tmp_path)
    chat = answered("\n\n".join(STEPS))
    chat[0] = {"role": "user", "content": "Why\n\nso?"}
    plain = "".join(one["content"] for one in chat)
    ids = templated(tmp_path, chat)[:-1] if template else tokenizer_in(tmp_path)(plain)["input_ids"]
    ids += tokenizer_in(tmp_path)("\n\n", add_special_tokens=False)["input_ids"]
    last = len(STEPS[2]) + 2
    ends = [-1 - last - len(STEPS[1]) - 2, -1 - last, -1]
    expected = logits_of(model, ids).softmax(-1)[ends, 1].tolist()
    for combine, function in [("last", lambda all: all[-1]), ("min", min), ("product", math.prod)]:
        with rc.RewardModel(tmp_path, combine=combine, template=template) as reward:
            assert reward.score(chat) == close(function(expected))
            assert reward.step_scores(chat) == close(expected)


def test_a_step_keeps_its_score_under_a_tokenizer_that_merges_the_separator(smollm, tmp_path):
    """SmolLM2 has one token for a blank line that ends a text, and two for one before a word."""
    classifier("token", tmp_path, vocab_size=49152)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(rc._hub.resolve(SMOLLM) / name, tmp_path)
    with rc.RewardModel(tmp_path) as reward, smollm.tree(QUESTION) as tree:
        node, scores = tree.root, []
        for step in STEPS:
            node = node.append(step + "\n\n")
            scores.append(reward(node))
            assert reward.step_scores(node) == scores
        for ending in ("", "\n\n"):
            assert reward.step_scores(answered("\n\n".join(STEPS) + ending)) == scores


def test_qwen_s_process_model_scores_at_its_markers(tmp_path):
    logits = qwen_reward_model(tmp_path, "Qwen2ForProcessRewardModel", 2)
    marked = answered("".join(step + MARKER for step in STEPS))
    ids = templated(tmp_path, marked)
    expected = logits(ids).softmax(-1)[torch.tensor(ids) == TOKENIZER_SIZE, 1].tolist()
    with rc.RewardModel(tmp_path) as reward:
        for given in (ids, marked, answered("\n\n".join(STEPS) + "\n\n")):
            assert reward.step_scores(given) == close(expected)
        asking = [{"role": "user", "content": f"{MARKER}</s>"}, marked[1]]
        assert len(reward.step_scores(asking)) == 3
        with pytest.raises(rc.ArgumentError, match=MARKER):
            reward.score("no steps")


def test_qwen_s_outcome_model_scores_its_last_token(tmp_path):
    logits = qwen_reward_model(tmp_path, "Qwen2ForRewardModel", 1)
    with rc.RewardModel(tmp_path, weights="auto") as reward:
        assert reward.score(IDS) == close(logits(IDS)[-1].item())


@pytest.fixture(scope="module")
def stepper_folder(tmp_path_factory):
    """It writes steps of a few words, in a vocabulary that no reward model here has."""
    words = {"one ": 0.4, "two ": 0.3, MARKER: 0.1}
    follows = {word: words | {"\n\n": 0.4} for word in words} | {"": words}
    return save_chain(tmp_path_factory.mktemp("stepper"), follows | {"\n\n": words | {None: 0.1}})


@pytest.fixture(scope="module")
def stepper(stepper_folder):
    with rc.Generator(stepper_folder) as gen:
        yield gen


@pytest.fixture(scope="module", params=["sequence", "token", "process"])
def reward_folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "process":
        qwen_reward_model(folder, "Qwen2ForProcessRewardModel", 2)
    else:
        classifier(request.param, folder)
    return folder


def test_a_beam_computes_each_token_once_in_the_scorer(stepper, reward_folder):
    with rc.RewardModel(reward_folder, combine="min") as reward:
        beam = search.Beam(3, 3, step_tokens=12, scorer=reward)
        result = search.solve(stepper, "Why?", beam, max_tokens=80, seed=0, temperature=1)
        stats = reward.stats()
        inputs = [reward._inputs.of_node(node) for node in result.scores]
    texts = [ids[: ends[-1] + 1] for ids, ends in inputs]
    distinct = {prefix for ids in texts for prefix in itertools.accumulate((one,) for one in ids)}
    assert stats.tokens_computed == len(distinct) < sum(map(len, texts)) / 4
    assert stats.pages_live == 0
    # Beyond the prompt and the steps' own bytes, there is only what closes each step.
    written = sum(len(node.raw_text) for node in result.scores)
    assert len(distinct) < 30 + written + 2 * len(texts)
    with rc.RewardModel(reward_folder, combine="min") as cold:
        assert [cold(node) for node in result.path[:0:-1]] == [
            result.scores[node] for node in result.path[:0:-1]
        ]


def test_a_path_is_scored_as_its_chat(thinker_folder, reward_folder, tmp_path):
    with rc.Generator(thinker_folder) as gen, rc.RewardModel(reward_folder) as reward:
        tree = gen.tree(gen.tokenize(QUESTION))
        (first,) = tree.root.expand()
        (second,) = first.append(QUESTION).expand(max_tokens=3)[0].expand()
        turn = answered("so b c d\n\nOK")
        assert reward.step_scores(first) == reward.step_scores(turn)
        assert reward(second) == reward.score(turn * 2) != reward(first)
        tree.save(tmp_path / "tree")
        assert reward(gen.load_tree(tmp_path / "tree").nodes[-1]) == reward(second)


def test_a_marker_that_the_policy_writes_is_only_text(stepper, tmp_path):
    qwen_reward_model(tmp_path, "Qwen2ForProcessRewardModel", 2)
    with rc.RewardModel(tmp_path) as reward:
        for prompt in (QUESTION, "Why?"):
            node = stepper.tree(prompt).root.append(f"a{MARKER}b{MARKER}c\n\nd")
            assert len(reward.step_scores(node)) == 2


def test_a_path_without_a_chat_is_scored_as_it_is(gen, stepper, tmp_path):
    classifier("sequence", tmp_path)
    with rc.RewardModel(tmp_path) as reward:
        (node,) = gen.tree(IDS).root.expand(max_tokens=20, seed=0)
        assert reward(node) == reward.score(node.path_ids)
        (node,) = stepper.tree("Why?").root.expand(max_tokens=5, seed=0)
        assert reward(node) == reward.score(node.path_text)


def test_namespaces_share_nothing_in_the_scorer(gen, tmp_path):
    classifier("sequence", tmp_path)
    with rc.RewardModel(tmp_path) as reward:
        for name in "aab":
            reward(gen.tree(IDS, namespace=name).root)
        assert reward.stats().tokens_computed == 2 * len(IDS)
        gen.tree(IDS, namespace="b").save(tmp_path / "tree")
        reward(gen.load_tree(tmp_path / "tree").root)
        assert reward.stats().tokens_computed == 2 * len(IDS)


def test_what_cannot_be_scored_says_why(tiny_folder, tmp_path):
    classifier("sequence", tmp_path, max_position_embeddings=64)
    with pytest.raises(rc.ModelError, match="Open it as a RewardModel"):
        rc.Generator(tmp_path)
    with pytest.raises(rc.ModelError, match="LlamaForCausalLM is not a reward model"):
        rc.RewardModel(tiny_folder)
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text("{}")
    with pytest.raises(rc.ModelError, match="merge_and_unload"):
        rc.RewardModel(adapter)
    with rc.RewardModel(tmp_path) as reward:
        for given, message in [
            ([], "empty"),
            (QUESTION, "assistant's"),
            (IDS, "64"),
            ([999], "999"),
        ]:
            with pytest.raises(rc.Error, match=message):
                reward.score(given)
        with pytest.raises(rc.ArgumentError, match="use score"):
            reward("text")
    with pytest.raises(rc.StateError):
        reward.score("closed")
    edit_tensors(tmp_path, lambda tensors: tensors["score.weight"].fill_(math.inf))
    with pytest.raises(rc.ModelError, match=r"score\.weight has a value"):
        rc.RewardModel(tmp_path)


def test_the_server_and_the_command_line_search_with_it(stepper, stepper_folder, tmp_path):
    classifier("token", tmp_path)
    options = {"max_tokens": 40, "seed": 0, "temperature": 1}
    with rc.RewardModel(tmp_path, combine="min") as reward:
        strategy = search.ParticleFilter(4, scorer=reward)
        expected = search.solve(stepper, "Why?", strategy, **options)
        with served(stepper, scorers={"reward": reward}) as client:
            reply = client.chat(extra={"search": "particle-filter:n=4,scorer=reward"}, **options)
    assert reply.choices[0].message.content == expected.text
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    asked = ["search", stepper_folder, "Why?", *flags, f"--reward-model={tmp_path}:combine=min"]
    assert "no strategy uses" in cli(*asked).stderr
    shown = cli(*asked, "--strategy=particle-filter:n=4,scorer=reward").stdout
    assert f"★ {expected.scores[expected.path[-1]]:5.2f}" in shown
