"""The families with experts and latent attention, against transformers."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from checkpoints import edit_json, edit_tensors, save
from mixtures import SETTINGS, YARN, mixture, save_with_mtp_head, usual_gap
from test_cli import cli
from test_cuda import needs_toolkit, on_emulator
from test_eagle import PROBES
from test_families import IDS, checkpoint_copier, expected_scores, gap, scores
from transformers.modeling_layers import MtpModel

import reasoning_core as rc

TOLERANCE = 0.004
BENCH = Path(__file__).parents[2] / "bench"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return checkpoint_copier(mixture, tmp_path_factory)


@pytest.mark.parametrize("family", SETTINGS)
def test_each_family_in_the_published_layout_and_the_fused_one(tmp_path, saved, family):
    expected = saved(family, tmp_path / "published")
    published = scores(tmp_path / "published")
    assert usual_gap(published, expected) < TOLERANCE
    fused = save(mixture(family), tmp_path / "fused", save_original_format=False)
    assert b"experts.gate_up_proj" in (fused / "model.safetensors").read_bytes()
    assert b"experts.gate_up_proj" not in (tmp_path / "published/model.safetensors").read_bytes()
    assert scores(fused) == published


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": False, "attention_bias": True, "mlp_only_layers": [0]}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "num_experts": 130, "moe_intermediate_size": 4}),
        ("granitemoe", {"num_local_experts": 1, "num_experts_per_tok": 1, "attention_bias": True}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}),
        (
            "deepseek_v3",
            {"n_shared_experts": 2, "norm_topk_prob": False, "first_k_dense_replace": 0},
        ),
        ("deepseek_v3", {"n_group": 1, "topk_group": 1, "rope_parameters": {"rope_theta": 99.0}}),
        ("deepseek_v3", {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 129}),
        ("glm4_moe", {"use_qk_norm": False, "partial_rotary_factor": 1.0, "n_shared_experts": 3}),
        (
            "glm4_moe_lite",
            {"mlp_layer_types": ["sparse", "dense", "sparse"], "attention_bias": True},
        ),
        ("minimax_m2", {"rotary_dim": None, "num_key_value_heads": 1}),
    ],
)
def test_other_shapes(tmp_path, family, changes):
    save(mixture(family, **changes), tmp_path)
    assert usual_gap(scores(tmp_path), expected_scores(tmp_path)) < TOLERANCE


@pytest.mark.parametrize("family", SETTINGS)
def test_every_position_matches_if_all_experts_are_chosen(tmp_path, family):
    config = mixture(family).config
    groups = {"topk_group": config.n_group} if hasattr(config, "n_group") else {}
    save(mixture(family, num_experts_per_tok=config.num_local_experts, **groups), tmp_path)
    assert gap(scores(tmp_path), expected_scores(tmp_path)) < 0.02


def change_tensors(pattern, change):
    def edit(tensors):
        names = [name for name in tensors if re.search(pattern, name)]
        assert names
        tensors.update({name: change(tensors[name]) for name in names})

    return lambda folder: edit_tensors(folder, edit)


def change_config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


WRONG = {
    "router": change_tensors(r"(gate|router\.layer)\.weight", lambda weight: weight.roll(1, 0)),
    "count": change_config(num_experts_per_tok=1),
    "theta": change_config(rope_parameters={"rope_theta": 20.0}),
    "bias": change_tensors("correction_bias", torch.zeros_like),
    "scale": change_config(routed_scaling_factor=1.0),
    "normalising": change_config(norm_topk_prob=False),
    "groups": change_config(topk_group=4),
    "shared": change_config(n_shared_experts=0),
    "interleaving": change_config(rope_interleave=False),
    "score gain": change_config(rope_parameters=YARN | {"mscale": 0.01, "mscale_all_dim": 0.01}),
    "rotated share": change_config(rope_parameters={"partial_rotary_factor": 1.0}),
    "key norm": change_tensors("k_norm", lambda weight: weight.roll(32)),
    "multiplier": change_config(residual_multiplier=1.0),
}
CONTROLS = {
    "qwen3_moe": ["normalising"],
    "granitemoe": ["multiplier"],
    "deepseek_v3": [
        "bias",
        "scale",
        "normalising",
        "groups",
        "shared",
        "interleaving",
        "score gain",
    ],
    "glm4_moe": ["bias", "scale", "groups", "rotated share"],
    "glm4_moe_lite": ["bias", "scale", "interleaving"],
    "minimax_m2": ["bias", "rotated share", "key norm"],
}


@pytest.mark.parametrize("family", SETTINGS)
def test_the_comparison_would_notice(tmp_path, saved, family):
    for wrong in ["router", "count", "theta", *CONTROLS[family]]:
        expected = saved(family, tmp_path)
        WRONG[wrong](tmp_path)
        assert usual_gap(scores(tmp_path), expected) > 10 * TOLERANCE, wrong


@needs_toolkit
@pytest.mark.parametrize("family", SETTINGS)
def test_each_family_on_the_emulator(tmp_path, saved, family):
    expected = saved(family, tmp_path)
    code = f"""
with rc.Generator(model, device="cuda", kv_cache="1MiB", prefill_chunk=64, max_batch=4) as gen:
    result = list(gen.tree({IDS[:1]}).root.score({IDS[1:100]}))
"""
    assert usual_gap(on_emulator(code, tmp_path), expected[:99]) < 4 * TOLERANCE


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("deepseek_v3", {"index_topk": 2048}, "sparse attention"),
        (
            "deepseek_v3",
            {"model_type": "deepseek_v32", "index_topk": 9},
            "deepseek_v32.*sparse att",
        ),
        ("deepseek_v3", {"scoring_func": "softmax"}, 'scoring_func must be "sigmoid"'),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"n_group": 5}, "n_group must be a number that divides 12"),
        ("deepseek_v3", {"n_group": 12}, "groups of at least 2"),
        ("deepseek_v3", {"topk_group": 5}, "topk_group"),
        ("deepseek_v3", {"topk_group": 1, "num_experts_per_tok": 4}, "leave 4 experts"),
        ("deepseek_v3", {"kv_lora_rank": 1024}, "kv_lora_rank"),
        ("deepseek_v3", {"qk_rope_head_dim": 7}, "qk_rope_head_dim must be even"),
        ("deepseek_v3", {"v_head_dim": 16}, r"kv_b_proj.*\[128,36\].*\[112,36\]"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "at most the 6 experts"),
        ("qwen3_moe", {"num_experts": 5000}, "num_experts"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        ("minimax_m2", {"attn_type_list": [1, 0, 1]}, "linear attention"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, saved, family, changes, message):
    saved(family, tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(rc.ModelError, match=message):
        rc.Generator(tmp_path)


@pytest.mark.parametrize(
    ("family", "pattern", "change", "message"),
    [
        ("granitemoe", "input_linear", lambda fused: fused[:4], "calls for 5 experts"),
        ("granitemoe", "output_linear", lambda fused: fused.mT, r"output_linear.*\[100,64\]"),
        ("minimax_m2", r"experts\.6\.w2", lambda weight: weight.T, r"experts\.6\.w2"),
    ],
)
def test_a_misshapen_expert_is_named(tmp_path, saved, family, pattern, change, message):
    saved(family, tmp_path)
    change_tensors(pattern, change)(tmp_path)
    with pytest.raises(rc.ModelError, match=message):
        rc.Generator(tmp_path)


def round_to_fp8_blocks(weight, size=16):
    """Returns the codes, the scales and the weights that they stand for."""
    rows, columns = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight, (0, -columns % size, 0, -rows % size))
    blocks = padded.unflatten(-1, (-1, size)).unflatten(-3, (-1, size))
    scales = blocks.abs().amax((-1, -3)) / 448
    each = scales.repeat_interleave(size, -1).repeat_interleave(size, -2)[..., :rows, :columns]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * each


@pytest.mark.parametrize("fused", [False, True])
def test_block_fp8_as_deepseek_publishes_it(tmp_path, fused):
    model = mixture("deepseek_v3", moe_intermediate_size=64)
    floats = save(model, tmp_path / "floats", save_original_format=not fused)
    fp8 = shutil.copytree(floats, tmp_path / "fp8")

    def quantise(tensors, keep_codes):
        for name in [name for name in tensors if "_proj" in name]:
            codes, scales, values = round_to_fp8_blocks(tensors[name], 64)
            tensors |= {name: codes, f"{name}_scale_inv": scales} if keep_codes else {name: values}

    edit_tensors(floats, lambda tensors: quantise(tensors, keep_codes=False))
    edit_tensors(fp8, lambda tensors: quantise(tensors, keep_codes=True))
    scheme = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    edit_json(fp8 / "config.json", quantization_config=scheme)
    assert usual_gap(scores(fp8), expected_scores(floats)) < 2 * TOLERANCE


def test_the_cache_holds_the_latent_alone(tmp_path):
    save(mixture("deepseek_v3", kv_lora_rank=512, qk_rope_head_dim=64), tmp_path)
    for kv_dtype, token_bytes in [("auto", 2 * 576), ("int8", 512 + 4 + 2 * 64)]:
        with rc.Generator(tmp_path, kv_dtype=kv_dtype, device="cpu") as gen:
            stats = gen.stats()
        assert 0 <= stats.page_bytes - 3 * token_bytes * stats.page_tokens < 4096


@pytest.mark.parametrize(
    ("name", "parameters", "active", "kv"),
    [
        ("deepseek-r1", "671,026,419,200", "37,552,297,472", "68.6 KiB"),
        ("qwen3-30b-a3b", "30,532,122,624", "3,353,032,704", "96.0 KiB"),
    ],
)
def test_info_describes_a_model_from_its_config(name, parameters, active, kv):
    shown = cli("info", BENCH / f"{name}.json").stdout
    assert f"{parameters}, of which a token uses {active}" in shown
    assert re.search(f"KV a token +{kv}", shown)
    assert re.search(r"\d+ with .*attention and 8 of \d+ experts", shown)


# These are the published sizes that differ from transformers' defaults.
KIMI_K2 = {"model_type": "kimi_k2", "vocab_size": 163840, "num_attention_heads": 64}
KIMI_K2 |= {"first_k_dense_replace": 1, "n_routed_experts": 384, "n_group": 1, "topk_group": 1}


@pytest.mark.parametrize(
    ("family", "changes", "published"),
    [("deepseek_v3", KIMI_K2, "1,026,408,232,448"), ("minimax_m2", {}, "228,689,764,864")],
)
def test_the_largest_models_have_their_published_sizes(tmp_path, family, changes, published):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    assert published in cli("info", tmp_path / "config.json").stdout


@pytest.mark.parametrize("device", PROBES)
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "glm4_moe_lite"])
def test_the_mtp_head_matches_transformers(tmp_path, family, device):
    if not PROBES[device].exists():
        pytest.skip("needs `make native`, and nvcc for the emulator")
    save_with_mtp_head(family, tmp_path)
    rows = 31  # The deeper guesses cross into a new page.
    tokens = torch.tensor([IDS[: rows + 3]])
    command = [PROBES[device], device, tmp_path, tmp_path, rows, *tokens[0].tolist()]
    lines = subprocess.check_output(list(map(str, command)), text=True).splitlines()
    actual = torch.tensor([list(map(float, line.split())) for line in lines[1:]])

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    # transformers looks for the head only at the depths of the published models.
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
    model.config.num_mtp_layers = 1
    if family == "glm4_moe_lite":
        model.config.mtp_mlp_layer_types = ["sparse"]
    head = MtpModel.from_pretrained(model).eval()
    expected = []
    with torch.no_grad():
        hidden = model(tokens[:, :rows], output_hidden_states=True).hidden_states[-1]
        for end in range(rows + 1, rows + 4):
            positions = torch.arange(1, end)[None]
            last = head.forward_layer(0, hidden, positions, None, input_ids=tokens[:, 1:end])[
                :, -1:
            ]
            expected.append(head.shared_head(last)[0, 0].log_softmax(0))
            hidden = torch.cat([hidden, last], dim=1)
    assert torch.stack(expected).std() > 1
    torch.testing.assert_close(
        actual, torch.stack(expected), atol=0.02 if device == "cpu" else 0.08, rtol=0
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_the_mtp_head_drafts_unasked_and_changes_no_token(tmp_path, family):
    save_with_mtp_head(family, tmp_path)
    options = {"max_tokens": 60, "seed": 1, "ignore_eos": True}
    outputs, head_pages = {}, {}
    for speculation in ("off", "auto", "draft"):
        with rc.Generator(tmp_path, speculation=speculation) as gen, gen.tree(IDS[:40]) as tree:
            children = tree.root.expand(2, **options)
            outputs[speculation] = [(child.token_ids, child.logprobs) for child in children]
            head_pages[speculation] = gen.stats().draft_pages_live
    assert outputs["auto"] == outputs["draft"] == outputs["off"]
    assert head_pages["off"] == 0 < min(head_pages["auto"], head_pages["draft"])


def test_the_mtp_head_is_fed_the_last_hidden_state(tmp_path):
    """Tokens 10 to 73 follow one another in a ring, and only the last layer moves a token on."""

    def build_ring(tensors):
        for name, tensor in tensors.items():
            if "norm" in name or "o_proj" in name or "down_proj" in name:
                tensor.fill_(1 if "norm" in name else 0)
        step = torch.eye(64).roll(1, 0)
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = torch.zeros_like(tensors[name])
            tensors[name][10:74] = torch.eye(64)
        shared = "model.layers.1.mlp.shared_experts"
        tensors[f"{shared}.gate_proj.weight"] = torch.eye(64)
        tensors[f"{shared}.up_proj.weight"] = torch.eye(64)
        tensors[f"{shared}.down_proj.weight"] = step
        tensors["model.layers.2.eh_proj.weight"] = torch.cat([torch.zeros(64, 64), step], dim=1)

    edit_tensors(save_with_mtp_head("deepseek_v3", tmp_path, moe_intermediate_size=64), build_ring)
    with rc.Generator(tmp_path, speculation="draft") as gen:
        done = gen.generate([10, 11], max_tokens=60, temperature=0)
        assert list(done.token_ids) == list(range(12, 72))
        assert gen.stats().draft_tokens_accepted == gen.stats().draft_tokens_proposed > 0


def test_an_mtp_head_that_is_missing_or_damaged_does_not_stop_the_model(tmp_path):
    expected = scores(save_with_mtp_head("glm4_moe", tmp_path))
    edit_tensors(tmp_path, lambda tensors: tensors.pop("model.layers.2.hnorm.weight"))
    with pytest.warns(RuntimeWarning, match="without the model's MTP head.*hnorm"):
        assert scores(tmp_path) == expected
    with pytest.raises(rc.ModelError, match="hnorm"):
        rc.Generator(tmp_path, speculation="draft")
    edit_tensors(tmp_path, lambda tensors: tensors.pop("model.layers.2.eh_proj.weight"))
    assert scores(tmp_path) == expected
    with pytest.raises(rc.ArgumentError, match="no MTP head"):
        rc.Generator(tmp_path, speculation="draft")
