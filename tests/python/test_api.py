import asyncio
import math
import typing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checkpoints import edit_json

import reasoning_core as rc

SHORT = {"max_tokens": 12, "ignore_eos": True, "seed": 7}
ENDLESS = {"ignore_eos": True, "max_tokens": 8000}


def ids(outputs):
    return [tuple(output.token_ids) for output in outputs]


def test_seeds_and_indices(gen):
    root = gen.tree("hello").root
    eight = ids(root.expand(8, **SHORT))
    assert len(set(eight)) == 8
    assert ids(root.expand(8, **SHORT)) == eight
    assert ids(root.expand(4, **SHORT)) == eight[:4]
    assert ids(root.expand(2, index=5, **SHORT)) == eight[5:7]
    assert ids([gen.generate("hello", index=3, **SHORT)]) == eight[3:4]
    many = ids(gen.generate_many(["hello", "other", "hello", gen.tokenize("hello")], **SHORT))
    assert [many[0], *many[2:]] == eight[:3]
    assert many[1] == tuple(gen.generate("other", **SHORT).token_ids)


def test_a_drawn_seed_is_reported(gen):
    first, second = (gen.generate("a", max_tokens=9) for _ in range(2))
    assert first.seed != second.seed
    assert gen.generate("a", max_tokens=9, seed=first.seed).token_ids == first.token_ids


def test_nodes(gen):
    with gen.tree("hello", **SHORT) as tree:
        a, b = tree.root.expand(2)
        (left,), (right,) = tree.expand([a, b], 1, max_tokens=3)
        observed = left.append("42")
        shorter = a.at(5)
        assert tree.root.parent is None
        assert tree.root.children == [a, b, shorter]
        assert (left.parent, right.parent) == (a, b)
        assert (
            observed.path_ids
            == gen.tokenize("hello") + a.token_ids + left.token_ids + observed.token_ids
        )
        assert observed.path_text == gen.detokenize(observed.path_ids)
        assert (observed.logprobs, observed.finish_reason, observed.seed) == ([], None, None)
        assert (shorter.token_ids, shorter.logprobs) == (a.token_ids[:5], a.logprobs[:5])
        assert shorter.expand(max_tokens=7)[0].path_ids == a.path_ids
        a.token_ids.clear()
        assert len(a.token_ids) == 12
        a.prune()
        a.prune()
        assert (observed.pruned, b.pruned) == (True, False)
        with pytest.raises(rc.StateError, match="pruned"):
            observed.expand()
    assert gen.stats().pages_live == 0
    assert len(right.path_ids) == 6 + 12 + 3
    with pytest.raises(rc.StateError, match="closed"):
        b.score("x")


def test_log_probabilities(gen):
    root = gen.tree("hello").root
    (child,) = root.expand(temperature=0.3, top_k=5, top_logprobs=5, **SHORT)
    assert root.score(child.token_ids) == child.logprobs
    assert root.score("") == []
    following = root.next_logprobs()
    assert following[child.token_ids[0]] == child.logprobs[0]
    assert math.isclose(np.exp(following).sum(), 1, abs_tol=1e-5)
    assert list(child.top_logprobs[0]) == np.argsort(-following)[:5].tolist()
    assert all(token in top for token, top in zip(child.token_ids, child.top_logprobs, strict=True))


def test_defaults_come_from_the_generation_config(folder, gen):
    settings = {"temperature": 0.4, "top_k": 7, "top_p": 0.8, "repetition_penalty": 1.5}
    edit_json(folder / "generation_config.json", do_sample=True, **settings)
    tuned = rc.Generator(folder)
    assert ids([tuned.generate("a", **SHORT)]) == ids([gen.generate("a", **settings, **SHORT)])
    off = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
    assert ids([tuned.generate("a", **off, **SHORT)]) == ids([gen.generate("a", **SHORT)])
    edit_json(folder / "generation_config.json", remove=settings, do_sample=False)
    assert (
        rc.Generator(folder).generate("a", **SHORT).token_ids
        == gen.generate("a", temperature=0, **SHORT).token_ids
    )


def test_a_stream_joins_to_its_result(gen):
    run = gen.stream("a", max_tokens=300, ignore_eos=True, seed=1)
    deltas = list(run)
    assert run.done
    assert "".join(delta.text for delta in deltas) == run.result().text
    assert [token for delta in deltas for token in delta.token_ids] == run.result().token_ids


def test_snapshot_cancel_and_prune_of_a_run(gen):
    root = gen.tree("a").root
    run = root.start(seed=1, **ENDLESS)
    next(run)
    snapshot = run.snapshot()
    (fork,) = snapshot.expand(max_tokens=3, ignore_eos=True, seed=1)
    below = fork.start(**ENDLESS)
    fork.prune()
    run.cancel()
    assert (snapshot.finish_reason, snapshot.parent) == (None, root)
    assert (run.result().finish_reason, below.result().finish_reason) == ("cancelled", "pruned")
    assert (
        fork.path_ids
        == root.expand(max_tokens=len(fork.path_ids) - 2, ignore_eos=True, seed=1)[0].path_ids
    )


def test_dropping_a_run_or_a_tree_lets_its_pages_go(gen):
    run, node = gen.stream("a", **ENDLESS), gen.tree("b" * 100).root.expand(**SHORT)[0]
    next(run)
    del run
    assert (gen.stats().runs_running, gen.stats().pages_live) == (0, 4)
    del node
    assert gen.stats().pages_live == 0


def test_closing_ends_runs(gen):
    run = gen.stream("a", **ENDLESS)
    gen.close()
    gen.close()
    assert run.result().finish_reason == "cancelled"
    with pytest.raises(rc.StateError, match="closed"):
        gen.generate("a")


def test_asyncio(gen):
    expected = gen.generate_many(["a"] * 50, **SHORT)

    async def read(run):
        return "".join([delta.text async for delta in run])

    async def main():
        root = gen.tree("a").root
        nodes = await asyncio.gather(*(root.start(index=i, **SHORT) for i in range(50)))
        assert ids(nodes) == ids(expected)
        assert await read(gen.stream("a", **SHORT)) == expected[0].text

        run = gen.stream("a", **ENDLESS)
        task = asyncio.create_task(read(run))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert (await run).finish_reason == "cancelled"

    for _ in range(2):
        asyncio.run(main())


def test_threads_share_batches(tiny_folder):
    options = {"max_tokens": 1500, "ignore_eos": True, "seed": 1}
    prompts = [str(i) for i in range(8)]
    gen = rc.Generator(tiny_folder)
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda prompt: gen.generate(prompt, **options), prompts))
    assert gen.stats().steps < 8 * 1500
    gen.clear_cache()
    assert ids(together) == ids(gen.generate(prompt, **options) for prompt in prompts)


def test_namespaces(gen):
    hits = [gen.generate("hello", namespace=name, **SHORT).usage.cached_tokens for name in "aba"]
    assert hits == [0, 0, 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_token": 5}, "Did you mean max_tokens"),
        ({"max_tokens": "5"}, "max_tokens must be an integer"),
        ({"max_tokens": -1}, "max_tokens must be at least 0"),
        ({"max_tokens": 2**70}, "max_tokens must be from"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": math.nan}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": -1}, "top_k"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"seed": -1}, "seed"),
        ({"stop": ""}, "stop string"),
        ({"stop": "x" * 257}, "256"),
        ({"stop": [5]}, "stop"),
        ({"stop": "\ud800"}, "surrogate"),
        ({"stop_scope": "thinking"}, "'answer' or 'all'"),
        ({"stop_token_ids": [9999]}, "9999"),
        ({"logit_bias": {9999: 1}}, "9999"),
        ({"logit_bias": {5: math.inf}}, "logit_bias"),
        ({"ignore_eos": "no"}, "True or False"),
        ({"namespace": 5}, "namespace"),
    ],
)
def test_bad_options(gen, options, message):
    for call in (
        gen.generate,
        gen.chat,
        gen.tree,
    ):
        with pytest.raises(rc.ArgumentError, match=message):
            call("a", **options)
    assert gen.stats().tokens_generated == 0


def test_every_option_accepts_none(gen):
    unset = dict.fromkeys(typing.get_type_hints(rc.Options))
    assert ids([gen.generate("a", **unset | SHORT)]) == ids([gen.generate("a", **SHORT)])


def test_bad_arguments(gen):
    tree = gen.tree("a")
    calls = [
        lambda: gen.generate([]),
        lambda: gen.generate(b"bytes"),
        lambda: gen.generate(["a", "b"]),
        lambda: gen.generate({"role": "user", "content": "a"}),
        lambda: gen.generate_many("one prompt"),
        lambda: gen.generate_many(["fine", []]),
        lambda: gen.chat([]),
        lambda: gen.chat(["a"]),
        lambda: tree.root.expand(0),
        lambda: tree.root.expand(10**9),
        lambda: tree.root.expand(namespace="b"),
        lambda: tree.root.at(3),
        lambda: tree.expand([gen.tree("b").root]),
        lambda: tree.expand(tree.root),
    ]
    for call in calls:
        with pytest.raises(rc.ArgumentError):
            call()
    with pytest.raises(rc.CapacityError, match=r"9001 tokens.*8192"):
        gen.generate("x" * 9000)
    assert gen.stats().tokens_generated == 0


@pytest.mark.parametrize(
    ("size", "expected"), [("2MiB", 2**21), ("1.5 mb", 1_500_000), (2**20, 2**20), ("65536", 2**16)]
)
def test_sizes(tiny_folder, size, expected):
    stats = rc.Generator(tiny_folder, kv_cache=size).stats()
    assert stats.pages_free == expected // stats.page_bytes


@pytest.mark.parametrize(
    "setting",
    [
        {"kv_cache": "lots"},
        {"kv_cache": 10},
        {"kv_cache": "900TiB"},
        {"threads": 0},
        {"device": "tpu"},
        {"weights": "int3"},
        {"prefill_chunk": 0},
    ],
)
def test_bad_settings(tiny_folder, setting):
    with pytest.raises(rc.Error, match=next(iter(setting))):
        rc.Generator(tiny_folder, **setting)


def test_lazy_logprobs_read_as_the_lists_do(gen):
    options = {"max_tokens": 9, "seed": 1, "top_logprobs": 3, "prompt_logprobs": 2}
    plain = gen.generate("abc", **options)
    (run,) = gen.stream_many(["abc"], lazy_logprobs=True, **options)
    lazy = run.result()
    assert type(plain.top_logprobs) is list is not type(lazy.top_logprobs)
    assert (lazy.top_logprobs, lazy.prompt_logprobs) == (plain.top_logprobs, plain.prompt_logprobs)
    assert lazy.top_logprobs[-1] == plain.top_logprobs[-1]
    assert lazy.top_logprobs[2:5] == plain.top_logprobs[2:5]
    assert run.tokens == 9


def test_a_tree_keeps_its_salt_when_it_is_saved(gen, tmp_path):
    with gen.tree("x" * 100, cache_salt="s") as tree:
        tree.save(tmp_path / "tree")
    gen.clear_cache()
    with gen.load_tree(tmp_path / "tree") as tree:
        tree.root.expand(max_tokens=1)
    usages = [gen.generate("x" * 100, max_tokens=1, cache_salt=one).usage for one in ("", "s")]
    assert [usage.cached_tokens > 0 for usage in usages] == [False, True]
