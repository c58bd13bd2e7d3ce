"""The families with recurrent layers or windows, against transformers."""

import json
import subprocess
from itertools import combinations_with_replacement

import pytest
import torch
import transformers
from checkpoints import TOKENIZER_SIZE, edit_json, edit_tensors, random_model, save
from hybrids import SETTINGS, hybrid, to_mxfp4
from mixtures import usual_gap
from test_cli import cli
from test_cuda import needs_toolkit, on_emulator
from test_eagle import PROBES
from test_families import IDS, checkpoint_copier, expected_scores, gap, scores
from test_mixtures import BENCH, change_config, change_tensors
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import reasoning_core as rc

# A recurrent layer rounds three things to float16, where attention rounds two.
TOLERANCE = 0.05
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
GEMMA_SMALL = {
    "enable_moe_block": False,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": TOKENIZER_SIZE,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "attention_k_eq_v": False,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return checkpoint_copier(hybrid, tmp_path_factory)


@pytest.mark.parametrize("family", SETTINGS)
def test_each_family_in_the_published_layout_and_in_transformers_own(tmp_path, saved, family):
    expected = saved(family, tmp_path / "published")
    published = scores(tmp_path / "published")
    assert gap(published, expected) < TOLERANCE
    assert usual_gap(published, expected) < TOLERANCE / 20
    assert scores(save(hybrid(family), tmp_path / "own", save_original_format=False)) == published


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5_text", {"head_dim": 256, "linear_key_head_dim": 128, "attention_bias": True}),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 4, "linear_conv_kernel_dim": 2}),
        ("qwen3_5_moe_text", {"num_experts": 9, "tie_word_embeddings": True}),
        ("qwen3_next", {"num_experts": 7, "norm_topk_prob": False, "mlp_only_layers": [1]}),
        ("gpt_oss", {"num_local_experts": 8, "sliding_window": 128}),
        (
            "gpt_oss",
            {
                "layer_types": ["sliding_attention"] * 4,
                "sliding_window": 3,
                "attention_bias": False,
            },
        ),
        ("gemma4_text", {"num_experts": 8, "head_dim": 64, "global_head_dim": 512}),
        ("gemma4_text", GEMMA_SMALL),
        ("olmo3", {"rope_scaling": YARN, "attention_bias": True, "sliding_window": 257}),
        ("nemotron_h", {"n_routed_experts": 8, "n_group": 2, "num_experts_per_tok": 2}),
        ("nemotron_h", {"use_bias": True, "use_conv_bias": False, "time_step_limit": [0.5, 1.0]}),
        ("nemotron_h", {"layers_block_type": ["linear_attention", "mlp"], "mlp_bias": True}),
        ("kimi_linear", {"num_local_experts": 8, "q_lora_rank": 20, "linear_head_dim": 128}),
    ],
)
def test_other_shapes(tmp_path, family, changes):
    save(hybrid(family, **changes), tmp_path)
    assert usual_gap(scores(tmp_path), expected_scores(tmp_path)) < TOLERANCE / 12


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {}),
        ("phi3", {}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 0}),
        ("smollm3", {"use_sliding_window": True, "no_rope_layers": [0, 1]}),
    ],
)
def test_the_older_families_windows_slide(tmp_path, family, settings):
    save(random_model(family, sliding_window=41, **settings), tmp_path)
    edit_json(tmp_path / "config.json", remove=["layer_types"])
    assert gap(scores(tmp_path), expected_scores(tmp_path)) < TOLERANCE


WRONG = {
    "decay": change_tensors("A_log", lambda logs: logs + 0.5),
    "time step": change_tensors("dt_bias", torch.zeros_like),
    "convolution": change_tensors("conv1d.weight", lambda taps: taps.flip(-1)),
    "sink": change_tensors("sinks", torch.zeros_like),
    "clamp": change_config(swiglu_limit=7.0),
    "cap": change_config(final_logit_softcapping=None),
    "skip": change_tensors(r"\.D$", torch.zeros_like),
}
RECURRENT = ["decay", "time step", "convolution"]
CONTROLS = dict.fromkeys(SETTINGS, RECURRENT) | {
    "gpt_oss": ["window edge", "sink", "clamp"],
    "gemma4_text": ["window edge", "cap"],
    "olmo3": ["window edge"],
    "nemotron_h": [*RECURRENT, "skip"],
}


@pytest.mark.parametrize("family", SETTINGS)
def test_the_comparison_would_notice(tmp_path, saved, family):
    wider = change_config(sliding_window=SETTINGS[family].get("sliding_window", 0) + 1)
    for wrong in CONTROLS[family]:
        expected = saved(family, tmp_path)
        (WRONG | {"window edge": wider})[wrong](tmp_path)
        assert gap(scores(tmp_path), expected) > 2 * TOLERANCE, wrong


@needs_toolkit
@pytest.mark.parametrize("family", [*SETTINGS, "small Gemma"])
def test_each_family_on_the_emulator(tmp_path, saved, family):
    if family in SETTINGS:
        expected = saved(family, tmp_path)
    else:
        expected = expected_scores(save(hybrid("gemma4_text", **GEMMA_SMALL), tmp_path))
    code = f"""
with rc.Generator(model, device="cuda", kv_cache="8MiB", prefill_chunk=40, max_batch=4) as gen:
    result = list(gen.tree({IDS[:1]}).root.score({IDS[1:70]})), gen.info().arithmetic_id
"""
    actual, arithmetic = on_emulator(code, tmp_path)
    is_gemma = "gemma" in family.lower()
    assert ("in_bf16" in arithmetic) == is_gemma
    assert gap(actual, expected[:69]) < 4 * TOLERANCE
    assert usual_gap(actual, expected[:69]) < TOLERANCE / (2 if is_gemma else 8)


def test_gpt_oss_in_mxfp4(tmp_path, saved):
    saved("gpt_oss", tmp_path / "packed")
    saved("gpt_oss", tmp_path / "floats")
    floats = {}

    def pack(tensors):
        floats.update(to_mxfp4(tensors))
        for name, weight in floats.items():
            stored = tensors[f"{name}_blocks"], tensors[f"{name}_scales"]
            assert convert_moe_packed_tensors(*stored, dtype=torch.float32).equal(weight)

    edit_tensors(tmp_path / "packed", pack)
    edit_json(tmp_path / "packed/config.json", quantization_config={"quant_method": "mxfp4"})
    edit_tensors(tmp_path / "floats", lambda tensors: tensors.update(floats))
    assert gap(scores(tmp_path / "packed"), expected_scores(tmp_path / "floats")) < TOLERANCE
    with rc.Generator(tmp_path / "packed") as packed, rc.Generator(tmp_path / "floats") as wide:
        assert packed.info().weight_bytes < wide.info().weight_bytes / 2


def published_nemotron(config):
    del config["layers_block_type"]
    return config | {"hybrid_override_pattern": "ME*M-", "time_step_limit": [0, float("inf")]}


def published_kimi(config):
    for key in ("layer_types", "mlp_layer_types", "linear_num_heads", "linear_head_dim"):
        del config[key]
    linear = {"kda_layers": [1, 2, 4], "full_attn_layers": [3], "num_heads": 3, "head_dim": 20}
    return config | {"linear_attn_config": linear, "mla_use_nope": True}


def published_gemma(config):
    del config["per_layer_config"]
    text = config | {"global_head_dim": 40, "num_global_key_value_heads": 1}
    return {"model_type": "gemma4", "text_config": text, "vision_config": {}}


def published_olmo(config):
    return config | {"rope_parameters": None, "rope_theta": 500000}


@pytest.mark.parametrize(
    ("family", "publish"),
    [
        ("nemotron_h", published_nemotron),
        ("kimi_linear", published_kimi),
        ("gemma4_text", published_gemma),
        ("olmo3", published_olmo),
    ],
)
def test_a_config_as_it_is_published(tmp_path, saved, family, publish):
    saved(family, tmp_path)
    expected = scores(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(publish(json.loads(path.read_text()))))
    assert scores(tmp_path) == expected


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_5_text", {"layer_types": ["linear_attention"]}, "an entry for each layer"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 4}, "or linear_attention"),
        ("qwen3_5_text", {"linear_num_value_heads": 5}, "a multiple of linear_num_key_heads"),
        ("qwen3_5_text", {"linear_key_head_dim": 512}, "linear_key_head_dim"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 3}, "conv1d"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "an earlier layer of each kind"),
        ("nemotron_h", {"moe_latent_size": 16}, "latent space"),
        ("nemotron_h", {"time_step_limit": [2, 1]}, "time_step_limit"),
        ("nemotron_h", {"layers_block_type": [], "hybrid_override_pattern": "MX"}, "the letters"),
        ("kimi_linear", {"attn_res_block_size": 12}, "variant of kimi_linear"),
        ("kimi_linear", {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, saved, family, changes, message):
    saved(family, tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(rc.ModelError, match=message):
        rc.Generator(tmp_path)


@pytest.mark.parametrize(
    "layers",
    list(combinations_with_replacement(["mlp", "moe", "full_attention", "linear_attention"], 2)),
)
def test_any_two_kinds_of_layer_run_or_are_refused(tmp_path, layers):
    save(hybrid("nemotron_h", layers_block_type=list(layers)), tmp_path)
    if set(layers) <= {"mlp", "moe"}:
        with pytest.raises(rc.ModelError, match="no attention layer and no recurrent layer"):
            rc.Generator(tmp_path)
    else:
        assert gap(scores(tmp_path), expected_scores(tmp_path)) < TOLERANCE


def test_the_simulator_refuses_a_page_of_gigabytes(tmp_path):
    config = json.loads((BENCH / "qwen3.5-27b.json").read_text())
    heads = {"num_attention_heads": 1024, "num_key_value_heads": 1024, "head_dim": 512}
    layers = {
        "num_hidden_layers": 65,
        "layer_types": ["linear_attention"] + ["full_attention"] * 64,
    }
    (tmp_path / "config.json").write_text(json.dumps(config | heads | layers))
    done = cli("simulate", tmp_path)
    assert "a page of this model's KV takes 4" in done.stderr


def test_a_pool_without_room_for_a_state_is_refused(tmp_path, saved):
    saved("qwen3_5_text", tmp_path)
    with pytest.raises(rc.ArgumentError, match="one branch of this model takes"):
        rc.Generator(tmp_path, kv_cache="64KiB")


def test_a_small_pool_leaves_a_hybrid_draft_room_for_its_state(tmp_path, saved):
    saved("qwen3_5_text", tmp_path / "draft")
    target = save(random_model(), tmp_path / "target")
    with rc.Generator(target, kv_cache="64KiB", draft=tmp_path / "draft") as gen:
        assert len(gen.generate(IDS[:20], max_tokens=9, ignore_eos=True).token_ids) == 9


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "kimi_linear"])
def test_a_head_is_trained_for_a_model_whose_first_layer_is_recurrent(tmp_path, saved, family):
    saved(family, tmp_path / "model")
    (tmp_path / "prompts.txt").write_text("one\ntwo\n")
    paths = [tmp_path / name for name in ("model", "prompts.txt", "head")]
    done = cli("train-draft", *paths, "--tokens=100", "--max-tokens=40", "--epochs=1")
    assert done.returncode == 0, done.stderr


def bytes_in_use(gen):
    stats = gen.stats()
    return (stats.pages_live + stats.pages_cached) * stats.page_bytes


def test_a_long_branch_of_gpt_oss_holds_half_of_what_full_attention_would(tmp_path):
    held = []
    for first in ("sliding_attention", "full_attention"):
        layers = {"num_hidden_layers": 2, "layer_types": [first, "full_attention"]}
        folder = save(
            hybrid("gpt_oss", sliding_window=128, head_dim=64, **layers), tmp_path / first
        )
        with rc.Generator(folder, kv_cache="64MiB") as gen:
            tree = gen.tree(IDS[:100])
            tree.root.append((IDS * 60)[:15_900])
            held.append(bytes_in_use(gen))
    print(f"gpt-oss holds {held[0] / held[1]:.3f} of full attention's bytes")
    assert held[0] / held[1] < 0.55


def test_64_idle_siblings_hold_one_state(tmp_path):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
    with rc.Generator(save(hybrid("qwen3_5_text", **sizes), tmp_path), kv_cache="256MiB") as gen:
        tree = gen.tree(IDS[:106])
        tree.root.expand(64, max_tokens=12, seed=1, ignore_eos=True)
        stats = gen.stats()
    # Three layers have six heads each. Beside the state, the last run to end keeps its records.
    states = stats.pages_cached * stats.page_bytes / (3 * 6 * 128 * 128 * 4)
    print(f"64 siblings hold {states:.2f} states")
    assert 1 < states < 1.6


def summary(nodes):
    return [(node.token_ids, node.logprobs) for node in nodes]


@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt_oss"])
def test_a_saved_tree_goes_on_from_the_disk_cache(tmp_path, saved, family):
    saved(family, tmp_path / "model")
    options = {"max_tokens": 50, "seed": 1, "ignore_eos": True}
    with rc.Generator(tmp_path / "model", disk_cache=tmp_path / "cache") as gen:
        tree = gen.tree(IDS, **options)
        child = tree.root.expand(2)[1]
        tree.save(tmp_path / "tree")
        hidden, expected = list(child.hidden(2)), summary(child.expand(2))
    with rc.Generator(tmp_path / "model", disk_cache=tmp_path / "cache") as gen:
        child = gen.load_tree(tmp_path / "tree").root.children[1]
        assert list(child.hidden(2)) == hidden
        assert gen.stats().tokens_computed + gen.stats().tokens_replayed <= 32
        assert summary(child.expand(2)) == expected


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_a_hybrid_drafts_for_itself_and_changes_no_token(tmp_path, saved, family):
    saved(family, tmp_path)
    options = {"max_tokens": 150, "seed": 1, "ignore_eos": True}
    with rc.Generator(tmp_path, speculation="off") as gen:
        expected = summary(gen.tree(IDS[:40]).root.expand(2, **options))
    with rc.Generator(tmp_path, speculation="draft", draft=tmp_path) as gen:
        assert summary(gen.tree(IDS[:40]).root.expand(2, **options)) == expected
        assert gen.stats().draft_tokens_accepted > 0


def save_with_qwen_head(family, folder):
    """Saves a model as Qwen3.5 is published, and returns its MTP head's tensors and its layer."""
    save(hybrid(family), folder)
    donor = hybrid(family, num_hidden_layers=1, layer_types=["full_attention"]).model
    head = {name: torch.empty(64).uniform_(-0.5, 1) for name in ("embedding", "hidden")}
    head["fc"] = torch.randn(64, 128) / 10

    def publish(tensors):
        for name in [name for name in tensors if name.startswith("model.")]:
            alone = name.removeprefix("model.").removeprefix("language_model.")
            tensors[f"model.language_model.{alone}"] = tensors.pop(name)
        tensors.update({f"mtp.{name}": one for name, one in donor.state_dict().items()})
        tensors["mtp.fc.weight"] = head["fc"]
        for name in ("embedding", "hidden"):
            tensors[f"mtp.pre_fc_norm_{name}.weight"] = head[name]

    edit_tensors(folder, publish)
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"text_config": text, "vision_config": {}}))
    return head, donor


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_the_mtp_head_is_one_of_transformers_layers_on_the_normed_inputs(tmp_path, family):
    """transformers drops this head, so the test puts it together from the family's modules."""
    if not PROBES["cpu"].exists():
        pytest.skip("needs `make native`")
    head, layer = save_with_qwen_head(family, tmp_path)
    rows, model = 31, hybrid(family)
    tokens = torch.tensor([IDS[: rows + 3]])
    command = [PROBES["cpu"], "cpu", tmp_path, tmp_path, rows, *tokens[0].tolist()]
    lines = subprocess.check_output(list(map(str, command)), text=True).splitlines()
    actual = torch.tensor([list(map(float, line.split())) for line in lines[1:]])

    def norm(values, name):
        return torch.nn.functional.rms_norm(values, [64], 1 + head[name], 1e-6)

    expected = []
    with torch.no_grad():
        hidden = model.model(tokens[:, :rows]).last_hidden_state
        for end in range(rows + 1, rows + 4):
            embedded = norm(model.model.embed_tokens(tokens[:, 1:end]), "embedding")
            inputs = torch.cat([embedded, norm(hidden, "hidden")], -1) @ head["fc"].T
            last = layer(inputs_embeds=inputs, use_cache=False).last_hidden_state[:, -1:]
            expected.append(model.lm_head(last)[0, 0].log_softmax(0))
            hidden = torch.cat([hidden, last], dim=1)
    torch.testing.assert_close(actual, torch.stack(expected), atol=TOLERANCE, rtol=0)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_mtp_head_drafts_unasked_and_changes_no_token(tmp_path):
    save_with_qwen_head("qwen3_5_text", tmp_path)
    outputs, head_pages = {}, {}
    for speculation in ("off", "auto"):
        with rc.Generator(tmp_path, speculation=speculation) as gen, gen.tree(IDS[:40]) as tree:
            outputs[speculation] = summary(tree.root.expand(2, max_tokens=60, seed=1))
            head_pages[speculation] = gen.stats().draft_pages_live
    assert outputs["auto"] == outputs["off"]
    assert head_pages["off"] == 0 < head_pages["auto"]


@pytest.mark.parametrize("name", ["qwen3.5-27b", "gpt-oss-20b"])
def test_info_counts_the_parameters_that_transformers_does(name):
    settings = json.loads((BENCH / f"{name}.json").read_text())
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    printed = cli("info", BENCH / f"{name}.json").stdout
    assert f"{count:,}" in printed
    assert ("144.0 MiB" if name.startswith("qwen") else "window of 128") in printed
