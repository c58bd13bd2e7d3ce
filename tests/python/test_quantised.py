"""Published quantised checkpoints against their oracles, and weights quantised while they load."""

import random
import re
import shutil

import numpy as np
import pytest
import torch
from checkpoints import TOKENIZER_SIZE, edit_json, edit_tensors, random_model, save
from quantised import (
    edit_quantisation,
    rename_as_modelopt,
    rename_as_native_fp8,
    save_awq_or_gptq,
    save_compressed_tensors,
)
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import reasoning_core as rc
from reasoning_core import _progress

IDS = random.Random(0).choices(range(TOKENIZER_SIZE), k=100)
# This is a mean error in log-probabilities. KV is float16, and the oracle rounds NVFP4 to bf16.
TOLERANCE = 0.012
W4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
W8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
FP8_BLOCKS = FP8 | {"strategy": "block", "block_structure": [128, 128]}
FP4 = {"num_bits": 4, "type": "float"}
NVFP4 = FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
MXFP4 = FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
COMPRESSED = {
    "W4A16": {"Linear": W4},
    "W4A16 asymmetric": {"Linear": W4 | {"symmetric": False, "group_size": 64}},
    "W8A16": {"Linear": W8},
    "W8A16 asymmetric": {"Linear": W4 | {"num_bits": 8, "symmetric": False}},
    "FP8 by channel": {"Linear": FP8},
    "FP8 by tensor": {"Linear": FP8 | {"strategy": "tensor"}},
    "FP8 in blocks": {"Linear": FP8_BLOCKS},
    "MXFP4": {"Linear": MXFP4},
    "NVFP4": {"Linear": NVFP4},
    "mixed": {
        "re:.*q_proj": FP8_BLOCKS,
        "re:.*v_proj": W8,
        "re:.*o_proj": MXFP4,
        "re:.*gate_proj": W4,
        "re:.*up_proj": NVFP4,
        "re:.*down_proj": W4 | {"symmetric": False, "group_size": 64},
    },
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
TRANSPOSED = {
    "AWQ": AWQ,
    "AWQ symmetric": AWQ | {"sym": True, "zero_point": False},
    "GPTQ": GPTQ,
    "GPTQ in its own order": GPTQ | {"sym": False, "desc_act": True},
    "GPTQ v2 by channel": GPTQ | {"sym": False, "group_size": -1, "checkpoint_format": "gptq_v2"},
    "GPTQ in 8 bits": GPTQ | {"bits": 8, "sym": False, "group_size": 128},
}


def small_model(family="qwen2"):
    """Blocks of 128 do not divide its sizes."""
    return random_model(family, hidden_size=192, intermediate_size=320, head_dim=48)


def scores_of(model):
    with torch.no_grad():
        logprobs = model.float()(torch.tensor([IDS])).logits[0].log_softmax(-1)
    return logprobs[np.arange(len(IDS) - 1), IDS[1:]].numpy()


def oracle(folder, **options):
    return scores_of(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options))


def decompressed(folder):
    return oracle(folder, quantization_config=CompressedTensorsConfig(run_compressed=False))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Gives a format's folder and its oracle's scores, and writes each only once."""
    written = {}

    def write(name):
        folder = tmp_path_factory.mktemp("published") / "model"
        if name in TRANSPOSED:
            return folder, oracle(save_awq_or_gptq(small_model(), folder, **TRANSPOSED[name]))
        model = save_compressed_tensors(small_model(), folder, COMPRESSED[name])
        # transformers does not read this mixture back, but the library that wrote it does.
        return folder, scores_of(model) if name == "mixed" else decompressed(folder)

    return lambda name: written.get(name) or written.setdefault(name, write(name))


def scores(folder, **options):
    with rc.Generator(folder, **options) as gen, gen.tree(IDS[:1]) as tree:
        return np.array(tree.root.score(IDS[1:]))


def error(folder, expected, **options):
    return np.abs(scores(folder, **options) - expected).mean()


def changed(folder, copy, pattern, change):
    """Returns a copy in which `change` has replaced the tensors whose names match."""

    def replace(tensors):
        names = [name for name in tensors if re.search(pattern, name)]
        assert names
        for name in names:
            if (new := change(tensors.pop(name))) is not None:
                tensors[name] = new

    edit_tensors(shutil.copytree(folder, copy), replace)
    return copy


def swap_neighbours(codes):
    if codes.dtype == torch.float8_e4m3fn:
        return codes.view(torch.uint8).unflatten(1, (-1, 2)).flip(2).flatten(1).view(codes.dtype)
    raw = codes.view(torch.uint8)
    return (raw << 4 | raw >> 4).view(codes.dtype)


def rescale(scales):
    if scales.dtype == torch.uint8:
        return scales + 1
    return (scales.float() / 2).to(scales.dtype)


@pytest.mark.parametrize("name", [*COMPRESSED, *TRANSPOSED])
def test_a_format_matches_its_oracle_and_a_misread_one_does_not(published, tmp_path, name):
    folder, expected = published(name)
    assert error(folder, expected) < TOLERANCE
    codes = r"1\.mlp\.down_proj\.(q?weight|weight_packed)$"
    swapped = changed(folder, tmp_path / "a", codes, swap_neighbours)
    rescaled = changed(
        folder, tmp_path / "b", r"1\.mlp\.down_proj\.(weight_scale|scales)$", rescale
    )
    assert min(error(swapped, expected), error(rescaled, expected)) > 10 * TOLERANCE


def test_native_fp8_matches_transformers(tmp_path):
    model = random_model("qwen3", hidden_size=128, intermediate_size=256, head_dim=64)
    save_compressed_tensors(model, tmp_path, {"Linear": FP8_BLOCKS})
    rename_as_native_fp8(tmp_path, [128, 128])
    expected = oracle(tmp_path)
    for spelling in ("e4m3", "float8_e4m3fn"):
        edit_quantisation(tmp_path, lambda config, fmt=spelling: config.update(fmt=fmt))
        assert error(tmp_path, expected) < TOLERANCE


def test_modelopt_has_the_same_weights_under_other_names(tmp_path):
    groups = {"re:.*mlp.*proj": NVFP4, "re:.*attn.*proj": FP8 | {"strategy": "tensor"}}
    expected = scores_of(save_compressed_tensors(small_model(), tmp_path, groups))
    rename_as_modelopt(tmp_path)
    assert error(tmp_path, expected) < TOLERANCE


@pytest.mark.parametrize("weights", [W4 | {"symmetric": False}, FP8_BLOCKS])
def test_fused_matrices_and_the_output_matrix_may_be_quantised(tmp_path, weights):
    save_compressed_tensors(small_model("phi3"), tmp_path, {"Linear": weights}, ignore=())
    assert error(tmp_path, decompressed(tmp_path)) < TOLERANCE


@pytest.mark.parametrize("name", ["W4A16", "AWQ", "NVFP4", "MXFP4", "FP8 in blocks", "W8A16"])
def test_a_checkpoint_stays_as_small_as_its_file(published, name):
    folder, _ = published(name)
    # So small a model is padded by up to a tenth, and MXFP4's scales take two bytes in memory.
    with rc.Generator(folder) as gen:
        assert gen.info().weight_bytes < 1.2 * (folder / "model.safetensors").stat().st_size


def test_published_weights_can_be_made_smaller_still(published):
    folder, expected = published("FP8 in blocks")
    assert error(folder, expected, weights="int8") < 0.1
    with rc.Generator(folder) as own, rc.Generator(folder, weights="int4") as smaller:
        assert smaller.info().weight_bytes < 0.6 * own.info().weight_bytes
        assert smaller.info().arithmetic_id != own.info().arithmetic_id


def test_asking_for_fewer_bits_keeps_4_bit_codes_and_rounds_their_activations(published):
    folder, expected = published("AWQ")
    assert TOLERANCE < error(folder, expected, weights="int8") < 0.1
    with rc.Generator(folder) as own, rc.Generator(folder, weights="int8") as quicker:
        assert quicker.info().weight_bytes <= own.info().weight_bytes


def test_the_disk_cache_tells_checkpoints_apart_by_any_of_their_tensors(published, tmp_path):
    folder, _ = published("GPTQ in its own order")

    def cached_tokens(model):
        with rc.Generator(model, disk_cache=tmp_path / "cache") as gen:
            return gen.generate(IDS, max_tokens=1).usage.cached_tokens

    assert cached_tokens(folder) == 0
    assert cached_tokens(folder) > 0
    for part in ("qweight", "qzeros", "scales", "g_idx"):
        other = changed(folder, tmp_path / part, rf"0\.mlp\.up_proj\.{part}", lambda t: t.flip(0))
        assert cached_tokens(other) == 0


def group_of(weights, **more):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights} | more}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "exl3"}, "exl3"),
        ({"bits": 4}, "unnamed"),
        (AWQ | {"version": "GEMV"}, "gemv"),
        (GPTQ | {"bits": 3}, "3 bits"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "2 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"group_size": 16}, "groups of 16"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (group_of(W8, input_activations={"num_bits": 8, "type": "int"}), "W8A8"),
        (group_of(W4 | {"num_bits": 3}), "W3A16"),
        (group_of(FP8, format="mxfp8-quantized"), "mxfp8"),
        (group_of(W4) | {"format": "marlin-24"}, "marlin-24"),
        (group_of(W4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (group_of(W4) | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_any_other_scheme_is_refused_by_name(folder, config, named):
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(rc.ModelError, match=f"{named}.* is not supported"):
        rc.Generator(folder)


def with_first(value):
    def change(tensor):
        flat = tensor.float().flatten()
        flat[0] = value
        return flat.reshape(tensor.shape).to(tensor.dtype)

    return change


DAMAGE = {
    "missing": lambda tensor: None,
    "short": lambda tensor: tensor[:-1],
    "narrow": lambda tensor: tensor[..., :-1],
    "retyped": lambda tensor: tensor.double(),
    "widened": lambda tensor: tensor.bfloat16(),
    "nan": with_first(torch.nan),
    "zero": with_first(0),
    "wild": with_first(99),
}


@pytest.mark.parametrize(
    ("name", "part", "kinds"),
    [
        ("W4A16", "weight_packed", "missing short narrow retyped"),
        ("W4A16", "weight_scale", "missing short narrow retyped nan"),
        ("W4A16 asymmetric", "weight_zero_point", "missing short narrow retyped"),
        ("FP8 in blocks", "weight", "missing short narrow retyped widened nan"),
        ("FP8 in blocks", "weight_scale", "missing short narrow nan"),
        ("NVFP4", "weight_scale", "missing narrow retyped nan"),
        ("NVFP4", "weight_global_scale", "missing short nan zero"),
        ("MXFP4", "weight_scale", "missing narrow retyped"),
        ("AWQ", "qweight", "missing short narrow retyped"),
        ("AWQ", "scales", "missing short narrow nan"),
        ("AWQ", "qzeros", "missing short narrow"),
        ("GPTQ in its own order", "g_idx", "missing short retyped wild"),
    ],
)
def test_a_damaged_tensor_is_named_with_its_file(published, tmp_path, name, part, kinds):
    tensor = f"model.layers.1.mlp.up_proj.{part}"
    for kind in kinds.split():
        copy = changed(published(name)[0], tmp_path / kind, f"{tensor}$", DAMAGE[kind])
        with pytest.raises(rc.ModelError, match=rf"model\.safetensors.* {tensor}\b"):
            rc.Generator(copy)


def test_quantised_tensors_that_the_config_does_not_declare_are_refused(published, tmp_path):
    folder = shutil.copytree(published("FP8 by channel")[0], tmp_path / "model")
    edit_quantisation(folder, lambda config: config.update(group_of(W4)))
    with pytest.raises(rc.ModelError, match=r"weight_scale .* fits no FP8 scheme"):
        rc.Generator(folder)
    edit_json(folder / "config.json", remove=["quantization_config"])
    with pytest.raises(rc.ModelError, match="declares no scheme"):
        rc.Generator(folder)


def test_a_missing_order_of_inputs_is_named_where_the_config_calls_for_one(published, tmp_path):
    folder = shutil.copytree(published("W4A16")[0], tmp_path / "model")
    edit_quantisation(folder, lambda config: config.update(group_of(W4 | {"actorder": "group"})))
    with pytest.raises(rc.ModelError, match="weight_g_idx"):
        rc.Generator(folder)


def test_int8_kv_loses_nothing_to_a_huge_key_bias(tmp_path):
    def loss(bias):
        model = small_model()
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias.data[[20, 23, 70]] += bias
        folder = save(model, tmp_path / str(bias))
        return error(folder, oracle(folder), kv_dtype="int8")

    assert loss(300) < 1.5 * loss(0)


def test_only_weights_have_int4(tiny_folder):
    with pytest.raises(rc.ArgumentError, match="kv_dtype"):
        rc.Generator(tiny_folder, kv_dtype="int4")


def test_a_slow_load_shows_its_progress_and_a_quick_one_nothing(tiny_folder, capsys, monkeypatch):
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    enable_progress_bars()
    try:
        for quiet_seconds, shown in [(1e9, False), (0, True)]:
            monkeypatch.setattr(_progress, "QUIET_SECONDS", quiet_seconds)
            rc.Generator(tiny_folder, weights="int4").close()
            assert ("Loading weights: 100%" in capsys.readouterr().err) == shown
    finally:
        disable_progress_bars()
