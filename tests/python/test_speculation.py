"""Speculation through the Python API. The C++ tests force trees of every shape."""

import collections

import checkpoints
import pytest
import torch
from checkpoints import SMOLLM

import reasoning_core as rc

REPEAT = "Repeat this three times: The quick brown fox jumps over the lazy dog by the river."


def bits(answer):
    return (
        answer.token_ids,
        answer.logprobs,
        answer.text,
        answer.finish_reason,
        answer.usage.completion_tokens,
    )


@pytest.fixture(scope="module")
def plain_answers():
    with rc.Generator(SMOLLM, speculation="off") as gen:
        answers = [bits(gen.chat(REPEAT, max_tokens=40, temperature=t, seed=3)) for t in (0, 0.7)]
        assert gen.stats().draft_tokens_proposed == 0
    return answers


@pytest.mark.parametrize(
    "options", [{}, {"speculation": "suffix"}, {"speculation": "draft", "draft": SMOLLM}], ids=str
)
def test_the_real_model_accepts_drafts_and_keeps_its_bits(plain_answers, options):
    with rc.Generator(SMOLLM, **options) as gen:
        for temperature, plain in zip((0, 0.7), plain_answers, strict=True):
            assert bits(gen.chat(REPEAT, max_tokens=40, temperature=temperature, seed=3)) == plain
        stats = gen.stats()
    assert 0 < stats.draft_tokens_accepted <= stats.draft_tokens_proposed
    assert stats.steps < stats.tokens_generated


def test_a_draft_past_the_end_of_the_sequence_ends_there(tmp_path):
    reciter = checkpoints.save_reciter(tmp_path, [f"w{n} " for n in range(9)])
    with rc.Generator(reciter, speculation="off") as plain, rc.Generator(reciter) as gen:
        for _ in range(5):
            gen.generate("go", ignore_eos=True, max_tokens=60, temperature=0)
        before = gen.stats()
        answer = gen.generate("again", temperature=0)
        assert bits(answer) == bits(plain.generate("again", temperature=0))
        assert answer.finish_reason == "eos"
        assert gen.stats().draft_tokens_accepted > before.draft_tokens_accepted


def test_sampling_with_drafts_follows_the_model_s_distribution(tiny_folder):
    prompt, length, draws = [1, 40, 41], 4, 2000
    expected = {(): 1.0}
    model = checkpoints.random_model()
    for _ in range(length):
        paths, expected = expected, {}
        logits = model(torch.tensor([[*prompt, *path] for path in paths])).logits
        for (path, chance), best in zip(paths.items(), logits[:, -1].detach(), strict=True):
            values, ids = best.topk(3)
            for token, share in zip(ids.tolist(), (values / 0.7).softmax(0).tolist(), strict=True):
                expected[*path, token] = chance * share
    with rc.Generator(tiny_folder, speculation="draft", draft=tiny_folder, threads=1) as gen:
        counts = collections.Counter(
            tuple(
                gen.generate(
                    prompt, max_tokens=length, temperature=0.7, top_k=3, seed=seed
                ).token_ids
            )
            for seed in range(draws)
        )
        assert gen.stats().draft_tokens_accepted > draws / 20
    assert set(counts) <= set(expected)
    chi_square = sum((counts[path] - draws * p) ** 2 / (draws * p) for path, p in expected.items())
    freedom = len(expected) - 1
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5


def test_a_draft_may_differ_in_padding_but_not_in_vocabulary(tiny_folder, tmp_path):
    padded = checkpoints.random_model(vocab_size=checkpoints.TOKENIZER_SIZE + 30, hidden_size=32)
    draft = checkpoints.save(padded, tmp_path)
    options = {"max_tokens": 50, "seed": 1}
    with rc.Generator(tiny_folder, speculation="off") as plain:
        expected = bits(plain.generate("abc", **options))
    with rc.Generator(tiny_folder, speculation="draft", draft=draft) as gen:
        assert bits(gen.generate("abc", **options)) == expected
    checkpoints.write_tokenizer(draft, ["extra"])
    with pytest.raises(
        rc.ModelError, match=r'another vocabulary: token \d+ is "extra" in it, and missing'
    ):
        rc.Generator(tiny_folder, draft=draft)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"speculation": "draft"}, ValueError, "draft must name"),
        ({"speculation": "eagle"}, ValueError, "suffix"),
        ({"draft": 3}, TypeError, "draft"),
        ({"draft": ""}, ValueError, "draft must be a path"),
        ({"draft": "/no/such/folder"}, FileNotFoundError, "no folder"),
        ({"draft_weights": "int3"}, ValueError, "draft_weights"),
    ],
)
def test_bad_arguments(tiny_folder, options, error, message):
    with pytest.raises(error, match=message):
        rc.Generator(tiny_folder, **options)
