"""Updating weights, adapters, pausing and sleeping. The oracle is always a new Generator."""

import copy
import json
import math
import random
import shutil
import threading

import hybrids
import mixtures
import numpy as np
import peft
import pytest
import torch
from checkpoints import changed, edit_json, edit_tensors, random_model, save
from quantised import save_awq_or_gptq
from safetensors.torch import load_file, save_file
from serving import eventually
from stores import Valkey

import reasoning_core as rc

PROMPT = random.Random(0).choices(range(5, 200), k=100)
OPTIONS = {"max_tokens": 6, "seed": 3, "ignore_eos": True}
DENSE = ["llama", "mistral", "qwen2", "qwen3", "phi3", "granite", "smollm3"]
UP = "model.layers.1.mlp.up_proj.weight"


def model_of(family):
    if family in DENSE:
        return random_model(family)
    return mixtures.mixture(family) if family in mixtures.SETTINGS else hybrids.hybrid(family)


def bits(result):
    return result.token_ids, result.logprobs


def sample(gen):
    return bits(gen.generate(PROMPT, **OPTIONS))


def fresh(folder, **options):
    with rc.Generator(folder, **options) as gen:
        return sample(gen)


@pytest.fixture(scope="module")
def trained():
    return changed(random_model())


@pytest.fixture(scope="module")
def trained_folder(trained, tmp_path_factory):
    return save(trained, tmp_path_factory.mktemp("trained"))


@pytest.mark.parametrize("family", [*DENSE, *mixtures.SETTINGS, *hybrids.SETTINGS])
def test_each_family_takes_its_parameters_and_its_folder(family, tmp_path):
    model = model_of(family)
    old = save(model, tmp_path / "old")
    new = save(changed(model), tmp_path / "new")
    with rc.Generator(old) as gen, gen.tree(PROMPT, **OPTIONS) as held:
        before = sample(gen)
        assert gen.update_weights(model.named_parameters()) == 1
        assert bits(held.root.expand()[0]) == fresh(new) != before
        assert gen.update_weights(old) == 2
        assert sample(gen) == before


@pytest.mark.parametrize("weights", ["auto", "int8", "int4"])
def test_any_type_of_tensor_goes_into_any_format(weights, tiny_folder, trained, tmp_path):
    with rc.Generator(tiny_folder, weights=weights) as gen:
        for dtype in (torch.bfloat16, torch.bfloat16, torch.float16, torch.float32):
            model = changed(copy.deepcopy(trained), seed=gen.stats().weight_version).to(dtype)
            gen.update_weights(model.state_dict())
            with rc.Generator(save(model, tmp_path, dtype), weights=weights) as new:
                assert sample(gen) == sample(new)
                assert gen.info().weight_bytes == new.info().weight_bytes


def test_a_published_quantised_checkpoint_is_updated_both_ways(tmp_path):
    model, config = random_model(intermediate_size=128), {"bits": 4, "group_size": 32}
    plain = save(model, tmp_path / "plain")
    save_awq_or_gptq(changed(model), tmp_path / "awq", quant_method="awq", **config)
    with rc.Generator(plain) as gen, rc.Generator(tmp_path / "awq") as quantised:
        expected = sample(gen), sample(quantised), quantised.info().arithmetic_id
        gen.update_weights(tmp_path / "awq")
        quantised.update_weights(load_file(plain / "model.safetensors"))
        assert (sample(quantised), sample(gen), gen.info().arithmetic_id) == expected


def test_tensors_may_have_any_layout_and_come_from_numpy(gen, trained, trained_folder):
    def scattered(index, values):
        if index % 4 == 0:
            return np.asfortranarray(values)
        if index % 4 == 1:
            return np.flip(np.flip(values).copy())
        if index % 4 == 2:
            return np.concatenate([values, values], -1)[..., values.shape[-1] :]
        values.flags.writeable = False
        return values

    pairs = enumerate(trained.state_dict().items())
    gen.update_weights((name, scattered(index, one.numpy())) for index, (name, one) in pairs)
    assert sample(gen) == fresh(trained_folder)


def test_tied_embeddings_stay_tied(tmp_path):
    model = random_model(tie_word_embeddings=True)
    with rc.Generator(save(model, tmp_path / "old")) as gen:
        size, expected = gen.info().weight_bytes, fresh(save(changed(model), tmp_path / "new"))
        for source in (model.named_parameters(), model.state_dict()):
            gen.update_weights(source)
            assert (sample(gen), gen.info().weight_bytes) == (expected, size)


def test_hidden_states_use_the_new_final_norm(gen, trained_folder):
    root = gen.tree(PROMPT).root
    gen.update_weights(trained_folder)
    with rc.Generator(trained_folder) as new:
        assert root.hidden().tolist() == new.tree(PROMPT).root.hidden().tolist()


def spoil(value, dtype=torch.float32):
    def change(tensors):
        tensors[UP] = tensors[UP].to(dtype)
        tensors[UP][-1, -1] = value

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(UP), f"no tensor {UP}"),
        (lambda tensors: tensors.update({UP: tensors[UP].T}), rf"{UP} has the shape \[64,100\]"),
        (lambda tensors: tensors.update({UP: tensors[UP].double()}), f"{UP} has the type F64"),
        (lambda tensors: tensors["model.norm.weight"].fill_(math.nan), "norm.weight has a value"),
        (spoil(math.nan), f"{UP} has a value that is not finite"),
        (spoil(-math.inf, torch.bfloat16), f"{UP} has a value that is not finite"),
        (spoil(math.inf, torch.float16), f"{UP} has a value that is not finite"),
    ],
)
def test_a_bad_tensor_is_named_and_changes_nothing(gen, trained_folder, tmp_path, change, message):
    folder = shutil.copytree(trained_folder, tmp_path / "bad")
    edit_tensors(folder, change)
    before = sample(gen)
    for source in (folder, load_file(folder / "model.safetensors")):
        with pytest.raises(rc.ModelError, match=message):
            gen.update_weights(source)
        after = gen.generate(PROMPT, **OPTIONS)
        assert (bits(after), after.weight_versions) == (before, [0] * 6)
        assert after.usage.cached_tokens > 0


def test_a_source_that_is_not_this_model_s_is_refused(gen, trained, trained_folder, tmp_path):
    tensors = trained.state_dict()
    other = shutil.copytree(trained_folder, tmp_path / "other")
    edit_json(other / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 9.0})
    for source, message in [
        (other, "RoPE of layer 0"),
        (tmp_path / "none", "no folder"),
        (other / "model.safetensors", "no folder"),
        (tmp_path, "neither model.safetensors"),
        (trained, "pairs such as"),
        (trained.parameters(), "pairs such as"),
        ({UP: [1.0]}, "supports DLPack"),
        ([*tensors.items(), (UP, tensors[UP])], "given twice"),
        ({f"module.{name}": one for name, one in tensors.items()}, "not of its wrapper"),
        (tensors | {"a.lora_A.weight": tensors[UP]}, "belongs to an adapter"),
        (tensors | {UP: tensors[UP].to("meta")}, f"{UP} cannot be shared"),
    ]:
        with pytest.raises(rc.Error, match=message):
            gen.update_weights(source)
    assert gen.stats().weight_version == 0


@pytest.mark.parametrize(
    "settings",
    [{"num_hidden_layers": 3}, {"attention_bias": True}, {"mlp_bias": True}, {"family": "qwen2"}],
)
def test_a_model_with_further_tensors_is_refused_without_its_config(gen, settings, tmp_path):
    model = random_model(**settings)
    (save(model, tmp_path) / "config.json").unlink()
    for source in (model.state_dict(), tmp_path):
        with pytest.raises(rc.ModelError, match="no such tensor"):
            gen.update_weights(source)


def test_a_run_goes_on_and_each_token_has_its_version(gen, trained_folder, tmp_path):
    tree = gen.tree(PROMPT, seed=3, ignore_eos=True)
    run = tree.root.start(max_tokens=None)
    next(run)
    gen.pause()
    old = run.snapshot().token_ids
    assert gen.update_weights(trained_folder, version=70) == 70
    assert (run.tokens, gen.stats().paused) == (len(old), 1)
    gen.resume()
    eventually(lambda: run.tokens > len(old) + 6)
    run.cancel()
    node = run.result().at(len(old) + 6)
    assert node.weight_versions == [0] * len(old) + [70] * 6
    with rc.Generator(trained_folder) as new:
        expected = new.generate(PROMPT + old, **OPTIONS)
    assert (node.token_ids[len(old) :], node.logprobs[len(old) :]) == bits(expected)
    tree.save(tmp_path / "tree")
    assert gen.load_tree(tmp_path / "tree").nodes[-1].trajectory() == node.trajectory()


def test_scores_that_an_update_interrupts_are_all_of_the_new_weights(tiny_folder, trained_folder):
    long = PROMPT * 40
    with rc.Generator(tiny_folder, prefill_chunk=1) as gen, rc.Generator(trained_folder) as new:
        run = gen.stream(long, max_tokens=1, prompt_logprobs=0)
        eventually(lambda: gen.stats().steps > 5)
        gen.pause()
        assert not run.done
        gen.update_weights(trained_folder)
        gen.resume()
        expected = new.generate(long, max_tokens=1, prompt_logprobs=0)
        assert run.result().prompt_logprobs == expected.prompt_logprobs


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_no_tier_serves_the_kv_of_other_weights(family, tmp_path):
    model = model_of(family)
    old, new = save(model, tmp_path / "old"), save(changed(model), tmp_path / "new")
    with Valkey() as store:
        tiers = {"disk_cache": tmp_path / "disk", "remote_cache": store.url}
        with rc.Generator(old, **tiers) as gen, gen.tree(PROMPT, **OPTIONS) as tree:
            assert gen.prefill(PROMPT) == 96
            tree.root.offload()
            eventually(lambda: gen.stats().device_bytes_live == 0)
            gen.update_weights(new)
            assert bits(tree.root.expand()[0]) == fresh(new)
            assert (gen.stats().disk_hits, gen.stats().remote_hits) == (0, 0)
            assert gen.prefill(PROMPT) == 96
            gen.update_weights(old)
            assert bits(tree.root.expand()[0]) == fresh(old)
            assert gen.stats().disk_hits > 0
        # What it stored after the update serves a Generator that loaded those weights.
        for tier in tiers.items():
            with rc.Generator(new, **dict([tier])) as later:
                result = later.generate(PROMPT, **OPTIONS)
                assert (bits(result), result.usage.cached_tokens >= 96) == (fresh(new), True)


@pytest.mark.parametrize("drafter", ["suffix", "model", "mtp"])
def test_drafters_change_no_bit_after_an_update(drafter, tmp_path):
    old = mixtures.save_with_mtp_head("glm4_moe", tmp_path / "old")
    new = shutil.copytree(old, tmp_path / "new")
    edit_tensors(new, lambda tensors: [one.mul_(1.1) for one in tensors.values()])
    settings = {
        "suffix": {"speculation": "suffix"},
        "model": {"speculation": "draft", "draft": old},
        "mtp": {"speculation": "draft"},
    }[drafter]
    options = OPTIONS | {"max_tokens": 80, "logit_bias": {7: 30, 8: 29}}
    with rc.Generator(old, **settings) as gen, rc.Generator(new, speculation="off") as plain:
        tree = gen.tree(PROMPT, **options)
        (node,) = tree.root.expand()
        gen.update_weights(new)
        gen.sleep()
        gen.wake()
        assert bits(node.expand()[0]) == bits(plain.generate(node.path_ids, **options))


def resident_bytes():
    with open("/proc/self/statm") as file:  # noqa: PTH123
        return int(file.read().split()[1]) * 4096


def test_sleep_gives_back_the_cache_and_runs_wait_for_the_wake(tmp_path, capfd):
    model = random_model(head_dim=128, num_attention_heads=32, num_key_value_heads=32)
    with rc.Generator(save(model, tmp_path)) as gen:
        tree = gen.tree(PROMPT * 10, **OPTIONS)
        expected, cache, awake = (
            bits(tree.root.expand()[0]),
            gen.stats().device_bytes,
            resident_bytes(),
        )
        gen.sleep()
        assert awake - resident_bytes() > cache / 2 > 2**23
        run = tree.root.start()
        eventually(lambda: "asleep" in capfd.readouterr().err)
        assert (run.tokens, gen.stats().asleep, gen.stats().device_bytes) == (0, 1, 0)
        gen.sleep(keep_weights=False)
        with pytest.raises(rc.StateError, match="update_weights"):
            gen.wake()
        gen.update_weights(model.state_dict())
        gen.wake()
        assert bits(run.result()) == expected


def test_updates_from_many_threads_take_turns(gen, tiny_folder, trained_folder):
    folders, versions = [tiny_folder, trained_folder] * 4, {}
    threads = [
        threading.Thread(target=lambda one=one: versions.update({gen.update_weights(one): one}))
        for one in folders
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(versions) == list(range(1, 9))
    assert sample(gen) == fresh(versions[8])


def save_adapter(model, folder, **settings):
    """Saves an adapter of `model`, and returns the log-probabilities that PEFT gives with it."""
    config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**config)).eval()
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    with torch.no_grad():
        logprobs = adapted(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    return logprobs[range(len(PROMPT) - 1), PROMPT[1:]].numpy()


def scores(gen):
    return gen.tree(PROMPT[:1]).root.score(PROMPT[1:])


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "ignore:.*embedding")
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (random_model, {}),
        (random_model, {"use_rslora": True, "rank_pattern": {"q_proj": 2}}),
        (random_model, {"alpha_pattern": {"layers.1.mlp.up_proj": 40}}),
        (random_model, {"modules_to_save": ["lm_head", "norm"]}),
        (lambda: random_model("qwen2"), {"bias": "all"}),
        (lambda: random_model("phi3"), {}),
        (lambda: random_model(tie_word_embeddings=True), {"target_modules": ["embed_tokens"]}),
        (lambda: random_model(tie_word_embeddings=True), {"target_modules": ["lm_head"]}),
        (lambda: hybrids.hybrid("qwen3_5_text"), {}),
        (lambda: hybrids.hybrid("nemotron_h"), {"target_modules": ["q_proj", "in_proj"]}),
    ],
)
def test_an_adapter_is_merged_at_load_and_at_an_update(make, settings, tmp_path):
    model, adapter = make(), tmp_path / "adapter"
    base = save(model, tmp_path / "base")
    expected = save_adapter(model, adapter, **settings)
    with rc.Generator(base, adapter=adapter) as loaded, rc.Generator(base) as updated:
        assert (
            np.abs(scores(loaded) - expected).max()
            < 0.03
            < np.abs(scores(updated) - expected).max()
        )
        for _ in range(2):  # The second replaces the first, and is not added to it.
            updated.update_weights(adapter)
            assert scores(updated) == scores(loaded)


def test_an_adapter_s_folder_names_its_base_and_is_merged_in_float16(tmp_path):
    model = random_model().to(torch.bfloat16)
    base, adapter = save(model, tmp_path / "base", torch.bfloat16), tmp_path / "adapter"
    adapted = peft.get_peft_model(
        model,
        peft.LoraConfig(r=1, lora_alpha=2, target_modules="all-linear", init_lora_weights=False),
    )
    adapted.save_pretrained(adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    merged = save(adapted.float().merge_and_unload(), tmp_path / "merged")
    edit_tensors(
        merged,
        lambda tensors: tensors.update(
            {
                name: one.half() if "proj" in name else one.bfloat16()
                for name, one in tensors.items()
            }
        ),
    )
    for weights in ("auto", "int4"):
        assert fresh(adapter, weights=weights) == fresh(merged, weights=weights) != fresh(base)


def test_an_adapter_that_cannot_be_merged_exactly_is_refused(gen, trained, tmp_path):
    save_adapter(random_model(), good := tmp_path / "good")
    config = json.loads((good / "adapter_config.json").read_text())
    tensors = load_file(good / "adapter_model.safetensors")
    a, b = sorted(tensors)[:2]
    for settings, stored, message in [
        ({"use_dora": True}, tensors, "use_dora"),
        ({"target_parameters": ["experts.down_proj"]}, tensors, "target_parameters"),
        ({"peft_type": "IA3"}, tensors, "peft_type"),
        ({"init_lora_weights": "pissa"}, tensors, "init_lora_weights"),
        ({"alpha_pattern": {".*proj": 3}}, tensors, "alpha_pattern"),
        (
            {},
            tensors | {a.replace("layers.0", "layers.9"): tensors[a].clone()},
            "layers.9.* fits no",
        ),
        ({}, {a: tensors[a]}, "has no B"),
        ({}, tensors | {b: tensors[b][1:].clone()}, "lora_B.weight has the shape"),
        ({}, tensors | {b: tensors[b] * math.nan}, "down_proj.weight has a value that is not"),
    ]:
        (tmp_path / "adapter_config.json").write_text(json.dumps(config | settings))
        save_file(stored, tmp_path / "adapter_model.safetensors")
        with pytest.raises(rc.ModelError, match=message):
            gen.update_weights(tmp_path)
    gen.update_weights(trained.state_dict())
    with pytest.raises(rc.StateError, match="base model's folder"):
        gen.update_weights(good)
