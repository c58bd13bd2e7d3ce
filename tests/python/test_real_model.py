"""SmolLM2-135M: accuracy against transformers, exactness and sharing."""

import pydoc_data.topics
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checkpoints import SMOLLM, reference_logprobs

import reasoning_core as rc

OPTIONS = {"max_tokens": 24, "ignore_eos": True, "seed": 7, "temperature": 0.9, "top_p": 0.95}


@pytest.fixture(scope="module")
def text(smollm):
    """2,000 tokens of the Python language reference, which comes with the interpreter."""
    ids = smollm.tokenize(pydoc_data.topics.topics["types"])[:2000]
    assert len(ids) == 2000
    return ids


def bits(*outputs):
    return [pair for one in outputs for pair in zip(one.token_ids, one.logprobs, strict=True)]


@pytest.fixture(scope="module")
def expected(text):
    return reference_logprobs(SMOLLM, text)[:-1]


@pytest.mark.parametrize(
    ("precision", "most_kl", "most_change"),
    [
        ({}, 1e-5, 0.05),
        pytest.param({"weights": "int8"}, 5e-3, 2, marks=pytest.mark.slow),
        pytest.param({"weights": "int4"}, 0.15, 8, marks=pytest.mark.slow),
        pytest.param({"kv_dtype": "int8"}, 3e-3, 2, marks=pytest.mark.slow),
    ],
)
def test_accuracy(text, expected, precision, most_kl, most_change):
    with rc.Generator(SMOLLM, **precision) as gen, ThreadPoolExecutor(32) as pool:
        tree = gen.tree(text)
        prefixes = [tree.root.at(count) for count in range(1, len(text))]
        actual = np.stack(list(pool.map(rc.Node.next_logprobs, prefixes)))
    # In float64 and normalised again, or the rounding of the normalisers would swamp the KL.
    divergences = []
    for p, q in zip(expected, actual, strict=True):
        p, q = (row - np.log(np.exp(row).sum()) for row in (p.astype(float), q.astype(float)))
        divergences.append((np.exp(p) * (p - q)).sum())
    largest = np.abs(actual - expected)[np.arange(len(text) - 1), text[1:]].max()
    print(f"mean KL {np.mean(divergences):.2e}, largest change in a log-probability {largest:.4f}")
    assert np.mean(divergences) <= most_kl
    assert largest <= most_change


@pytest.fixture(params=["auto", "int8", "int4"])
def weights(request):
    return request.param


def test_exactness(weights, text):
    smollm = rc.Generator(SMOLLM, threads=2, weights=weights)
    prompt = text[:245]  # The output crosses a page and a span.
    smollm.clear_cache()
    cold = smollm.generate(prompt, **OPTIONS)
    cached = smollm.generate(prompt, **OPTIONS)
    assert (cold.usage.cached_tokens, cached.usage.cached_tokens) == (0, len(prompt))
    assert bits(cached) == bits(cold)

    smollm.clear_cache()
    others = [prompt[: 30 * i] + text[300 + i : 310 + 2 * i] for i in range(15)]
    assert bits(smollm.generate_many([*others[:8], prompt, *others[8:]], **OPTIONS)[8]) == bits(
        cold
    )

    for threads, chunk in [(1, 128), (2, 1), (2, 7), (2, 33), (3, 4096)]:
        with rc.Generator(SMOLLM, threads=threads, prefill_chunk=chunk, weights=weights) as gen:
            assert bits(gen.generate(prompt, **OPTIONS)) == bits(cold)

    smollm.clear_cache()
    with smollm.tree(prompt[:100], **OPTIONS) as tree:
        node = tree.root.append(prompt[100:])
        assert node.score(cold.token_ids) == cold.logprobs
        head = node.expand(4, max_tokens=10)[0]
        assert bits(head, head.expand(3, max_tokens=14)[0]) == bits(cold)
    smollm.close()


def test_int8_kv_is_exact_too(smollm, text):
    int8 = {"weights": "int8", "kv_dtype": "int8"}
    with rc.Generator(SMOLLM, threads=1, **int8) as gen:
        alone = gen.generate(text[:60], **OPTIONS)
        assert gen.info().arithmetic_id != smollm.info().arithmetic_id
        assert gen.info().weight_bytes < 0.54 * smollm.info().weight_bytes
        assert gen.stats().page_bytes < 0.54 * smollm.stats().page_bytes
    with rc.Generator(SMOLLM, threads=2, prefill_chunk=7, **int8) as gen:
        root = gen.tree(text[:60]).root
        assert bits(root.expand(16, **OPTIONS)[0]) == bits(alone)
        assert root.score(alone.token_ids) == alone.logprobs


def test_64_branches_share_their_prompt(smollm, text):
    smollm.clear_cache()
    computed = smollm.stats().tokens_computed
    with smollm.tree(text) as tree:
        before = smollm.stats()
        children = tree.root.expand(64, max_tokens=6, ignore_eos=True, seed=1, temperature=2)
        grown = smollm.stats()
        assert len({tuple(child.token_ids) for child in children}) > 50
        assert grown.tokens_computed - computed <= 2000 + 64 * 5
        assert before.pages_live == -(-2000 // before.page_tokens)
        assert before.pages_live < grown.pages_live < before.pages_live + 64
        for child in children:
            child.prune()
        assert smollm.stats().pages_live == before.pages_live


def test_it_answers(smollm):
    output = smollm.chat("What is the capital of France?", temperature=0, max_tokens=40)
    assert "Paris" in output.text
    assert output.finish_reason == "eos"
