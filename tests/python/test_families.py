"""Each family, RoPE kind and way of storing a checkpoint, against transformers."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from checkpoints import (
    TOKENIZER_SIZE,
    edit_json,
    edit_tensors,
    random_model,
    reference_logprobs,
    save,
)
from safetensors.torch import load_file, save_file

import reasoning_core as rc

IDS = random.Random(0).choices(range(TOKENIZER_SIZE), k=300)
TOLERANCE = 0.02  # KV is float16.
ORIGINAL = {"original_max_position_embeddings": 64}
ROPES = {
    "plain": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    }
    | ORIGINAL,
    "yarn": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL,
    "yarn-tuned": {"rope_type": "yarn", "factor": 8.0, "beta_fast": 8, "beta_slow": 2}
    | {"truncate": False, "attention_factor": 0.9}
    | ORIGINAL,
    "yarn-mscale": {"rope_type": "yarn", "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 0.5}
    | ORIGINAL,
}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.5,
}


def scores(folder):
    with rc.Generator(folder) as gen, gen.tree(IDS[:1]) as tree:
        return tree.root.score(IDS[1:])


def expected_scores(folder):
    return reference_logprobs(folder, IDS)[np.arange(len(IDS) - 1), IDS[1:]]


def checkpoint_copier(make_model, tmp_path_factory):
    """Returns a function that copies a family's checkpoint, and gives transformers' scores."""
    known = {}

    def copy(family, to):
        if family not in known:
            folder = save(make_model(family), tmp_path_factory.mktemp(family))
            known[family] = folder, expected_scores(folder)
        shutil.copytree(known[family][0], to, dirs_exist_ok=True)
        return known[family][1]

    return copy


def gap(actual, expected):
    return np.abs(np.subtract(actual, expected)).max()


def assert_matches_transformers(folder):
    assert gap(scores(folder), expected_scores(folder)) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("llama", {"head_dim": 40, "num_key_value_heads": 4}),
        ("qwen2", {"num_key_value_heads": 1}),
        ("qwen3", {"head_dim": 128}),
        ("qwen3", {"head_dim": 32, "attention_bias": True}),
        ("smollm3", {"num_hidden_layers": 4}),
        ("smollm3", {"no_rope_layers": [0, 1]}),
        ("mistral", {"head_dim": 24, "sliding_window": None}),
        ("phi3", {}),
        ("granite", MULTIPLIERS | {"attention_bias": True, "mlp_bias": True}),
    ],
)
def test_family(tmp_path, family, settings):
    assert_matches_transformers(save(random_model(family, **settings), tmp_path))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_shards(tmp_path, dtype):
    save(random_model("qwen2"), tmp_path, dtype, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches_transformers(tmp_path)


def test_mixed_precisions(folder):
    def mix(tensors):
        for name in tensors:
            dtype = torch.float16 if "k_proj" in name or "up_proj" in name else torch.bfloat16
            tensors[name] = tensors[name].to(dtype)

    edit_tensors(folder, mix)
    assert_matches_transformers(folder)


@pytest.mark.parametrize("kind", ROPES)
def test_rope_in_every_spelling(folder, kind):
    config = folder / "config.json"
    default = scores(folder)
    edit_json(config, rope_parameters=ROPES[kind] | {"rope_theta": 500.0})
    assert_matches_transformers(folder)
    modern = scores(folder)
    assert gap(modern, default) > 20 * TOLERANCE

    for key in ("rope_type", "type"):
        scaling = {
            key if name == "rope_type" else name: value for name, value in ROPES[kind].items()
        }
        edit_json(config, remove=["rope_parameters"], rope_theta=500.0, rope_scaling=scaling)
        assert scores(folder) == modern

    if kind != "plain":
        edit_json(config, rope_scaling=None)
        assert gap(scores(folder), modern) > 20 * TOLERANCE


@pytest.mark.parametrize("projection", ["q_proj", "k_proj", "v_proj"])
def test_the_comparison_would_notice_a_missing_bias(tmp_path, projection):
    expected = expected_scores(save(random_model("qwen2"), tmp_path))
    edit_tensors(tmp_path, lambda t: t[f"model.layers.0.self_attn.{projection}.bias"].zero_())
    assert gap(scores(tmp_path), expected) > 10 * TOLERANCE


@pytest.mark.parametrize("name", MULTIPLIERS)
def test_the_comparison_would_notice_a_missing_multiplier(tmp_path, name):
    model = random_model("granite", tie_word_embeddings=True, **MULTIPLIERS)
    expected = expected_scores(save(model, tmp_path))
    assert gap(scores(tmp_path), expected) < TOLERANCE
    edit_json(tmp_path / "config.json", remove=[name])
    assert gap(scores(tmp_path), expected) > 10 * TOLERANCE
    edit_json(tmp_path / "config.json", **{name: 0})
    with pytest.raises(rc.ModelError, match=name):
        rc.Generator(tmp_path)


def test_multipliers_leave_hidden_states_as_transformers_has_them(tmp_path):
    model = random_model("granite", **MULTIPLIERS)
    with torch.no_grad():
        expected = model(torch.tensor([IDS]), output_hidden_states=True).hidden_states
    with rc.Generator(save(model, tmp_path)) as gen, gen.tree(IDS) as tree:
        for layer, states in enumerate(expected):
            assert gap(tree.root.hidden(layer), states[0, -1].numpy()) < TOLERANCE


def assert_context_is_cut(folder, length, cause):
    with pytest.warns(RuntimeWarning, match=f"limited to {length} tokens.*{cause}"):
        assert_matches_transformers(folder)
    with pytest.warns(RuntimeWarning):
        gen = rc.Generator(folder)
    with gen:
        assert gen.info().context_length == length
        with pytest.raises(rc.CapacityError, match=f"maximum context length is {length}"):
            gen.generate([5] * (length + 1))


@pytest.mark.parametrize(("kind", "share"), [("longrope", 1.0), ("longrope", 0.75), ("su", 0.5)])
def test_longrope_and_partial_rotation_within_the_original_length(tmp_path, kind, share):
    pairs = range(int(8 * share))
    factors = {"short_factor": [1 + i / 2 for i in pairs], "long_factor": [9.0 for _ in pairs]}
    edit_json(
        save(random_model("phi3"), tmp_path) / "config.json",
        remove=["rope_parameters"],
        rope_scaling={"type": kind} | factors,
        partial_rotary_factor=share,
        original_max_position_embeddings=len(IDS),
    )
    assert_context_is_cut(tmp_path, len(IDS), "LongRoPE")
    edit_json(tmp_path / "config.json", rope_scaling={"type": kind, "short_factor": [1.0]})
    with pytest.raises(rc.ModelError, match="short_factor"):
        rc.Generator(tmp_path)


def test_yarn_lengthens_the_context(folder):
    edit_json(folder / "config.json", max_position_embeddings=64, rope_parameters=ROPES["yarn"])
    assert rc.Generator(folder).info().context_length == 256


@pytest.mark.parametrize("stored", ["same", "different", "alone"])
def test_tied_embeddings_with_a_stored_head(tmp_path, stored):
    save(random_model(tie_word_embeddings=True), tmp_path)
    size = rc.Generator(tmp_path).info().weight_bytes

    def add_head(tensors):
        table = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = table.flip(0) if stored == "different" else table.clone()
        if stored == "alone":
            del tensors["model.embed_tokens.weight"]

    edit_tensors(tmp_path, add_head)
    assert_matches_transformers(tmp_path)
    assert (rc.Generator(tmp_path).info().weight_bytes > size) == (stored == "different")


def test_untied_without_a_head(folder):
    edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(rc.ModelError, match=r"lm_head\.weight"):
        rc.Generator(folder)


def test_unused_and_null_settings(tmp_path):
    expected = scores(save(random_model("qwen2", num_key_value_heads=4), tmp_path))
    edit_json(
        tmp_path / "config.json",
        remove=["layer_types"],
        sliding_window=16,
        use_sliding_window=False,
        max_window_layers=0,
        **dict.fromkeys(["head_dim", "num_key_value_heads", "rope_scaling", "quantization_config"]),
    )
    assert scores(tmp_path) == expected
    edit_json(tmp_path / "config.json", use_sliding_window=True)
    assert scores(tmp_path) != expected
    edit_json(tmp_path / "config.json", sliding_window=0, max_window_layers=100)  # None slides.
    assert scores(tmp_path) == expected


def test_the_index_decides_between_shards(tmp_path):
    expected = scores(save(random_model(), tmp_path, max_shard_size="100KB"))
    owners = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    for shard in set(owners.values()):
        decoys = {"model.norm.weight": torch.zeros(64), "lm_head.weight": torch.zeros(1)}
        tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / shard).items()}
        save_file(decoys | tensors, tmp_path / shard)
    assert scores(tmp_path) == expected


@pytest.mark.parametrize(("weights", "kv"), [("auto", "auto"), ("int8", "int8"), ("int4", "auto")])
def test_weights_that_are_not_finite_give_an_error(folder, weights, kv):
    edit_tensors(folder, lambda t: t["model.layers.1.mlp.up_proj.weight"][3].fill_(torch.nan))
    with rc.Generator(folder, weights=weights, kv_dtype=kv) as gen:
        with pytest.raises(rc.EngineError, match="not finite"):
            gen.generate("a")
        with pytest.raises(rc.EngineError, match="not finite"):
            list(gen.stream("a"))
        assert gen.stats().pages_live == 0
