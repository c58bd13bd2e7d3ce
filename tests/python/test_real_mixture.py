"""granite-3.1-1b-a400m-instruct, a real mixture of experts: accuracy, exactness and a search."""

import pydoc_data.topics
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checkpoints import MIXTURE, reference_logprobs
from test_real_model import OPTIONS, bits
from test_reasoning_model import STOCK

import reasoning_core as rc
from reasoning_core import search

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def text():
    """1,000 tokens of the Python language reference, which comes with the interpreter."""
    with rc.Generator(MIXTURE) as gen:
        return gen.tokenize(pydoc_data.topics.topics["types"])[:1000]


@pytest.fixture(scope="module")
def expected(text):
    return reference_logprobs(MIXTURE, text)[:-1]


def normalised(row):
    return row.astype(float) - np.log(np.exp(row.astype(float)).sum())


@pytest.mark.parametrize(("weights", "most_kl"), [("auto", 1e-4), ("int8", 1e-2), ("int4", 0.1)])
def test_accuracy(text, expected, weights, most_kl):
    with rc.Generator(MIXTURE, weights=weights) as gen, ThreadPoolExecutor(32) as pool:
        tree = gen.tree(text)
        prefixes = [tree.root.at(count) for count in range(1, len(text))]
        actual = list(pool.map(rc.Node.next_logprobs, prefixes))
    pairs = zip(map(normalised, expected), map(normalised, actual), strict=True)
    divergence = np.mean([(np.exp(p) * (p - q)).sum() for p, q in pairs])
    print(f"{weights}: mean KL {divergence:.2e}")
    assert divergence <= most_kl


@pytest.mark.parametrize("weights", ["auto", "int8", "int4"])
def test_exactness(text, weights):
    prompt = text[:245]  # The output crosses a page and a span.
    with rc.Generator(
        MIXTURE, weights=weights, threads=1, prefill_chunk=7, speculation="off"
    ) as gen:
        alone = gen.generate(prompt, **OPTIONS)
    with rc.Generator(MIXTURE, weights=weights, threads=2) as gen:
        others = [text[30 * i : 31 * i + 5] for i in range(15)]
        assert bits(gen.generate_many([*others, prompt], **OPTIONS)[-1]) == bits(alone)
        root = gen.tree(prompt).root
        assert bits(root.expand(16, **OPTIONS)[0]) == bits(alone)
        assert root.score(alone.token_ids) == alone.logprobs


def test_a_search_finds_the_answer():
    question = (
        "Tom has 3 boxes of 4 pencils. How many pencils is that? Put the answer in \\boxed{}."
    )
    with rc.Generator(MIXTURE, weights="int8") as gen:
        result = search.solve(gen, question, search.Vote(n=8), max_tokens=200, seed=1)
    assert result.answer == "12"


def test_it_calls_a_tool_twice_in_granite_s_format_and_reads_the_results():
    messages = [{"role": "user", "content": "How many lanterns and ropes does the warehouse have?"}]
    with rc.Generator(MIXTURE, weights="int8") as gen:
        options = {"tools": [STOCK], "temperature": 0, "max_tokens": 200}
        reply = gen.chat(messages, **options)
        assert [call.arguments["item"][:4] for call in reply.tool_calls] == ["lant", "rope"]
        results = [call.result(731 + at) for at, call in enumerate(reply.tool_calls)]
        assert "731" in gen.chat([*messages, reply.message, *results], **options).text
