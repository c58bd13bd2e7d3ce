"""Checkpoints that are missing, damaged or unsupported, and downloads."""

import json
import shutil

import huggingface_hub
import pytest
from checkpoints import edit_json, random_model, save
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import reasoning_core as rc


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}, "MixtralForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"architectures": None, "model_type": "gemma2"}, "gemma2"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_parameters": {"full_attention": {}}}, "each layer type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"hidden_size": 128}, "embed_tokens"),
        ({"num_hidden_layers": 3}, "layers.2"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "multiple"),
    ],
)
def test_refused_by_name(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(rc.ModelError, match=named):
        rc.Generator(folder)


@pytest.mark.parametrize("keep", [None, 0, 5, 100, -1])
def test_a_missing_or_short_shard_is_named(tmp_path, keep):
    save(random_model(), tmp_path, max_shard_size="100KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    if keep is None:
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(FileNotFoundError if keep is None else rc.ModelError, match=shard.name):
        rc.Generator(tmp_path)


def test_an_index_cannot_point_outside_its_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside")
    edit_json(folder / "model.safetensors.index.json", weight_map={"lm_head.weight": "../outside"})
    with pytest.raises(rc.ModelError, match="own folder"):
        rc.Generator(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(rc.ModelNotFoundError, match=name):
        rc.Generator(folder)


@pytest.mark.parametrize(
    "contents", [b"", b"[]", b"\xff\xfe{\0}\0", b'{"a": "\xe9"}', b"[" * 100_000]
)
@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
)
def test_a_file_that_is_not_json_is_named(folder, name, contents):
    (folder / name).write_bytes(contents)
    with pytest.raises(rc.ModelError, match=name):
        rc.Generator(folder)


def test_files_saved_on_windows(folder, gen):
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n")
        path.write_bytes(text.encode("utf-8-sig"))
    options = {"seed": 1, "max_tokens": 8}
    assert rc.Generator(folder).chat("hi", **options) == gen.chat("hi", **options)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    name=st.sampled_from(["config.json", "model.safetensors"]),
    place=st.integers(0, 2500),
    byte=st.binary(min_size=1, max_size=1),
)
def test_a_changed_byte_gives_an_error_or_a_model(tiny_folder, folder, name, place, byte):
    original = (tiny_folder / name).read_bytes()
    place %= len(original)
    (folder / name).write_bytes(original[:place] + byte + original[place + 1 :])
    try:
        with rc.Generator(folder) as gen:
            assert gen.generate("a", max_tokens=1).finish_reason in ("length", "eos")
    except (rc.ModelError, rc.EngineError):
        pass
    finally:
        (folder / name).write_bytes(original)


def test_paths_that_are_no_model(folder):
    with pytest.raises(rc.ModelNotFoundError, match="no folder"):
        rc.Generator(str(folder / "absent"))
    with pytest.raises(rc.ArgumentError, match="GGUF"):
        rc.Generator(folder / "config.json")


class FakeHub:
    """Serves a folder as the repository owner/model, into a cache laid out like the real one."""

    def __init__(self, source, cache, monkeypatch):
        self.source, self.fetched, self.online = source, [], True
        self.repository = cache / "models--owner--model"
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(huggingface_hub, "list_repo_files", self.list_files)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", self.download)

    def list_files(self, hub_id):
        if not self.online:
            raise ConnectionError("no network")
        return [path.name for path in self.source.iterdir()]

    def download(self, hub_id, name, revision=None):
        self.fetched.append(name)
        snapshot = self.repository / "snapshots" / ("0" * 40)
        snapshot.mkdir(parents=True, exist_ok=True)
        (self.repository / "refs").mkdir(exist_ok=True)
        (self.repository / "refs" / "main").write_text(snapshot.name)
        return shutil.copy(self.source / name, snapshot)


def test_only_what_is_needed_is_downloaded_and_then_no_network_is(tmp_path, monkeypatch):
    source = save(random_model(), tmp_path / "source", max_shard_size="200KB")
    needed = {path.name for path in source.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "tokenizer.model", "README.md"):
        (source / name).touch()
    hub = FakeHub(source, tmp_path / "cache", monkeypatch)
    rc.Generator("owner/model")
    assert sorted(hub.fetched) == sorted(needed)

    hub.online = False
    assert rc.Generator("owner/model").generate("a", max_tokens=1).token_ids
    next(hub.repository.glob("snapshots/*/model-*")).unlink()
    with pytest.raises(rc.ModelNotFoundError, match="no network"):
        rc.Generator("owner/model")


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json"])
def test_a_partial_download_is_completed_when_it_can_be(folder, tmp_path, monkeypatch, name):
    hub = FakeHub(folder, tmp_path / "cache", monkeypatch)
    rc.Generator("owner/model")
    (path,) = hub.repository.glob(f"snapshots/*/{name}")
    for online in (False, True):
        hub.online = online
        path.unlink(missing_ok=True)
        rc.Generator("owner/model")
        assert path.exists() == hub.online


def test_an_unsupported_model_is_refused_before_its_weights_come(folder, tmp_path, monkeypatch):
    edit_json(folder / "config.json", model_type="mamba")
    hub = FakeHub(folder, tmp_path / "cache", monkeypatch)
    with pytest.raises(rc.ModelError, match="mamba"):
        rc.Generator("owner/model")
    assert hub.fetched == ["config.json"]


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_beside_the_weights_is_refused_by_name(folder, name):
    (folder / name).write_text("{}")
    with pytest.raises(rc.ModelError, match=f"{name} belongs to an adapter"):
        rc.Generator(folder)


def test_values_beyond_float16_fail_the_run_and_say_so(tmp_path):
    model = random_model()
    model.model.layers[0].self_attn.v_proj.weight.data *= 1e6
    gen = rc.Generator(save(model, tmp_path))
    for run in (lambda: gen.generate("abc"), lambda: list(gen.stream("abc"))):
        with pytest.raises(rc.EngineError, match="range of float16"):
            run()
