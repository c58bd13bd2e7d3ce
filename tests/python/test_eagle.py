"""EAGLE-3 heads: the forward pass, the files, and `train-draft`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import checkpoints
import pytest
import torch
from checkpoints import TOKENIZER_SIZE, edit_json
from safetensors.torch import load_file, save_file
from test_cli import cli

import reasoning_core as rc
from reasoning_core._train import fit
from reasoning_core._train.batches import deal
from reasoning_core._train.head import Head
from reasoning_core._train.job import Job
from reasoning_core._train.prompts import read_prompts

ROOT = Path(__file__).parents[2]
PROBES = {
    "cpu": ROOT / "build/native/tests/cpp/head_probe",
    "cuda": ROOT / "build/native/tests/cuda/emulated_head_probe",
}
LAYERS = 8  # So that the features' layers, 2, 4 and 5, differ.
CONFIG = json.loads((ROOT / "tests/fixtures/head_1/config.json").read_text())

# What `Model` in SafeAILab/EAGLE's eagle/model/cnets.py holds for CONFIG, but for the embeddings.
PUBLISHED_SHAPES = {
    "d2t": (50,),
    "t2d": (TOKENIZER_SIZE,),
    "fc.weight": (64, 3 * 64),
    "lm_head.weight": (50, 64),
    "norm.weight": (64,),
    "midlayer.hidden_norm.weight": (64,),
    "midlayer.input_layernorm.weight": (64,),
    "midlayer.post_attention_layernorm.weight": (64,),
    "midlayer.self_attn.q_proj.weight": (64, 2 * 64),
    "midlayer.self_attn.k_proj.weight": (32, 2 * 64),
    "midlayer.self_attn.v_proj.weight": (32, 2 * 64),
    "midlayer.self_attn.o_proj.weight": (64, 64),
    "midlayer.mlp.gate_proj.weight": (100, 64),
    "midlayer.mlp.up_proj.weight": (100, 64),
    "midlayer.mlp.down_proj.weight": (64, 100),
}


@pytest.fixture(scope="module")
def model():
    return checkpoints.random_model(num_hidden_layers=LAYERS)


@pytest.fixture(scope="module")
def target(model, tmp_path_factory):
    return checkpoints.save(model, tmp_path_factory.mktemp("target"))


@pytest.fixture
def head(model, tmp_path):
    """A random one, which is saved in tmp_path."""
    torch.manual_seed(1)
    head = Head(CONFIG, model.model.embed_tokens.weight.detach(), torch.arange(3, 253, 5))
    for weight in head.parameters():
        values = torch.randn_like(weight) * 1.3 * weight.shape[-1] ** -0.5
        weight.data = (values + (weight.dim() == 1)).bfloat16().float()
    head.save(tmp_path)
    return head


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


def as_speculators(head, folder):
    """The other published layout, here with its other residual and its own choice of layers."""
    edit_tensors(
        folder, lambda all_: {k.replace("midlayer", "layers.0"): v for k, v in all_.items()}
    )
    config = {
        "architectures": ["Eagle3Speculator"],
        "draft_vocab_size": 50,
        "norm_before_residual": True,
        "eagle_aux_hidden_state_layer_ids": [1, 3, 7],
        "transformer_layer_config": CONFIG,
    }
    (folder / "config.json").write_text(json.dumps(config))
    head.midlayer.hidden_norm.register_forward_hook(lambda _, given, normed: given[0].copy_(normed))
    return config["eagle_aux_hidden_state_layer_ids"]


@pytest.mark.parametrize("layout", ["original", "speculators"])
@pytest.mark.parametrize(("device", "tolerance"), [("cpu", 0.01), ("cuda", 0.03)])
@torch.no_grad()
def test_the_engine_s_head_matches_the_torch_module(
    model, target, head, tmp_path, device, tolerance, layout
):
    if not PROBES[device].exists():
        pytest.skip("needs `make native`, and nvcc for the emulator")
    layers = as_speculators(head, tmp_path) if layout == "speculators" else [2, 4, 5]
    rows = 31  # The deeper guesses cross into a new page.
    tokens = torch.randint(3, 250, (rows + 3,))
    command = [PROBES[device], device, target, tmp_path, rows, *tokens.tolist()]
    lines = subprocess.check_output(list(map(str, command)), text=True).splitlines()
    fed, *actual = (torch.tensor(list(map(float, line.split()))) for line in lines)

    states = model(tokens[None], output_hidden_states=True).hidden_states
    features = torch.cat([states[layer][0, :-1] for layer in layers], dim=1)
    assert (fed.view(rows, -1) - features[:rows]).norm() < tolerance * fed.norm()
    features[:rows] = fed.view(rows, -1)
    # Beside another text, which it must not see.
    both = torch.cat([tokens[:5], tokens[1:]]), torch.cat([features[:5], features])
    depths = head(*both, [5, rows + 2], [torch.tensor([1, 5 + 9, 5 + rows - 1])] * 3)
    expected = torch.stack([logits[-1].log_softmax(0) for logits in depths])
    assert expected.std() > 1
    print(f"the largest difference is {(torch.stack(actual) - expected).abs().max():.4f}")
    torch.testing.assert_close(torch.stack(actual), expected, atol=tolerance, rtol=0)


def test_names_and_shapes_are_the_published_ones(head, tmp_path):
    tensors = load_file(tmp_path / "model.safetensors")
    assert {name: tuple(value.shape) for name, value in tensors.items()} == PUBLISHED_SHAPES
    assert (tensors["d2t"].dtype, tensors["t2d"].dtype) == (torch.int64, torch.bool)
    assert torch.equal(tensors["d2t"] + torch.arange(50), tensors["t2d"].nonzero()[:, 0])


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"vocab_size": 300}, {}, "made for another model: it expects a vocabulary of 300"),
        ({"target_hidden_size": 96}, {}, "a hidden size of 96, and the model has 64"),
        ({"num_hidden_layers": 2}, {}, "1 in an EAGLE-3 head"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2]}, {}, "three layers"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 8]}}, {}, "at least 9"),
        ({"draft_vocab_size": 51}, {}, "lm_head.weight"),
        ({}, {"d2t": torch.full((50,), 2**62)}, "outside the vocabulary"),
        ({}, {"d2t": torch.full((50,), -1)}, "outside the vocabulary"),
        ({}, {"d2t": torch.zeros(50)}, "I64"),
        ({}, {"fc.weight": torch.zeros(64, 128)}, "fc.weight"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(target, head, tmp_path, config, tensors, message):
    edit_json(tmp_path / "config.json", **config)
    edit_tensors(tmp_path, lambda saved: saved | tensors)
    with pytest.raises(rc.ModelError, match=message):
        rc.Generator(target, draft=tmp_path)


def test_a_head_that_gives_nan_changes_nothing(target, head, tmp_path):
    edit_tensors(tmp_path, lambda saved: saved | {"norm.weight": torch.full((64,), torch.nan)})
    answers = []
    for mode in ("off", "draft", "auto"):
        with rc.Generator(target, speculation=mode, draft=tmp_path) as gen:
            answers.append(gen.generate("abc", max_tokens=40, seed=1).logprobs)
    assert answers[0] == answers[1] == answers[2]


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    return checkpoints.save_reciter(
        tmp_path_factory.mktemp("reciter"), [f"w{n} " for n in range(20)]
    )


def test_train_draft_makes_a_head_that_the_engine_drafts_with(reciter, tmp_path, monkeypatch):
    monkeypatch.setenv("REASONING_CORE_REMOTE_CACHE", "would be refused if it were read")
    (tmp_path / "prompts.txt").write_text("one\ntwo\n\nthree\n")
    arguments = [
        "train-draft",
        reciter,
        tmp_path / "prompts.txt",
        tmp_path / "head",
        "--tokens",
        300,
    ]
    done = cli(*arguments, "--max-tokens", 30, "--epochs", 150, "--threads", 1)
    assert "100%, 100%, 100%" in done.stdout, done.stdout + done.stderr
    assert "Generating: 0 of 300" in done.stderr
    assert "Training: 1 of 150" in done.stderr
    assert json.loads((tmp_path / "head/config.json").read_text()).keys() == CONFIG.keys()
    with rc.Generator(reciter, speculation="draft", draft=tmp_path / "head") as gen:
        for _ in range(5):
            assert gen.chat("four", temperature=0).text == "".join(f"w{n} " for n in range(20))
        # Timing decides between few guesses, which are then right, and wide trees, which hold most.
        stats = gen.stats()
        fewer = min(stats.draft_tokens_proposed, stats.tokens_generated)
        assert stats.draft_tokens_accepted > fewer / 2 > 0
    assert "another --max-tokens" in cli(*arguments).stderr


def test_training_resumes_to_the_same_head(target, tmp_path, monkeypatch):
    monkeypatch.setattr("reasoning_core._train.fit._SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr("reasoning_core._train.examples._BATCH_POSITIONS", 200)
    prompts = [[{"role": "user", "content": text}] for text in "abc"]

    def train(name, stop_at=None):
        seen = []

        def report(stage, done, total, remark):
            seen.append((stage, done))
            if stop_at and stage == stop_at[0] and done >= stop_at[1]:
                raise KeyboardInterrupt

        job = Job(target, prompts, tmp_path / name, 300, 20, 0.7, epochs=6, threads=None)
        job.run(lambda: rc.Generator(target), report)
        return seen, (tmp_path / name / "model.safetensors").read_bytes()

    _, whole = train("whole")
    for stop_at in [("Generating", 250), ("Training", 4)]:
        with pytest.raises(KeyboardInterrupt):
            train("resumed", stop_at)
    seen, resumed = train("resumed")
    assert seen[0][1] >= 300
    assert seen[1:] == [("Training", 5), ("Training", 6)]
    assert resumed == whole


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_has_each_target_once_beside_its_own_token_and_features(seed):
    def example(start, prompt, answer):
        tokens = torch.arange(start, start + prompt + answer)
        tops = tokens[prompt:, None]
        features = tokens[:-1, None]
        return {"tokens": tokens, "features": features, "top_ids": tops, "top_logprobs": -tops}

    examples = [example(0, 1, 2), example(100, 30, 5), example(200, 3, 40)]
    targets = []
    for piece in (piece for batch in deal(examples, 8, 20, seed) for piece in batch):
        tokens, features, top_ids, top_logprobs, left = piece.rows()
        guessed = left > 0
        assert len(tokens) <= 8
        assert guessed.any()
        assert left[guessed].tolist() == list(range(guessed.sum(), 0, -1))
        assert torch.equal(features[:, 0], tokens - 1)
        assert torch.equal(top_ids[guessed, 0], tokens[guessed] + 1)
        assert torch.equal(top_logprobs, -top_ids)
        targets += top_ids[guessed, 0].tolist()
    assert sorted(targets) == [2, *range(131, 135), *range(204, 243)]


def test_training_keeps_its_progress_under_another_recipe_and_not_another_mlp(
    target, tmp_path, monkeypatch
):
    monkeypatch.setattr(fit, "_SECONDS_BETWEEN_SAVES", 0)

    def train(batch_rows, stop_at=None, mlp_size=None):
        monkeypatch.setattr(fit, "_recipe", lambda *_: fit._Recipe(16, batch_rows, 1e-3, False))
        shares = []

        def report(stage, done, total, remark):
            if stage == "Training":
                shares.append(done / total)
                if shares[-1] == stop_at:
                    raise KeyboardInterrupt

        prompts = [[{"role": "user", "content": "a"}]]
        job = Job(target, prompts, tmp_path, 150, 20, 0.7, 4, None, mlp_size)
        job.run(lambda: rc.Generator(target), report)
        return shares

    with pytest.raises(KeyboardInterrupt):
        train(1000, stop_at=0.5)
    assert 0.45 < train(16)[0] < 0.6
    assert train(1000, mlp_size=24) == [0.25, 0.5, 0.75, 1]
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["intermediate_size"], config["max_position_embeddings"]) == (24, 16)
    rc.Generator(target, draft=tmp_path).close()


@pytest.mark.parametrize("is_wide", [False, True])
def test_adamw_cuts_texts_short_only_for_a_wide_head(target, tmp_path, monkeypatch, is_wide):
    monkeypatch.setattr(fit, "_has_fast_bfloat16", lambda _: False)
    if is_wide:
        monkeypatch.setattr(fit, "_WIDEST_NARROW_HEAD", 0)
    prompts = [[{"role": "user", "content": "7" * 200}]]
    job = Job(target, prompts, tmp_path, 1000, 20, 0.7, 1, None)
    job.run(lambda: rc.Generator(target), lambda *_: None)
    window = json.loads((tmp_path / "config.json").read_text())["max_position_embeddings"]
    assert window == 192 if is_wide else window > 200
    rc.Generator(target, draft=tmp_path).close()


def train_narrow_head(folder, report):
    """The job that tests/fixtures/training_1 is from."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": LAYERS}
    model = checkpoints.random_model(num_attention_heads=1, num_key_value_heads=1, **sizes)
    checkpoints.save(model, folder / "model")
    prompts = [[{"role": "user", "content": text}] for text in "ab"]
    job = Job(folder / "model", prompts, folder / "head", 40, 4, 0.7, epochs=3, threads=None)
    job.run(lambda: rc.Generator(folder / "model"), report)


def test_training_folder_of_format_1_resumes(tmp_path):
    work = shutil.copytree(ROOT / "tests/fixtures/training_1", tmp_path / "head/training")
    edit_json(work / "settings.json", model=str(tmp_path.resolve() / "model"))
    seen = []
    train_narrow_head(tmp_path, lambda stage, done, *_: seen.append((stage, done)))
    assert seen[0][1] >= 40
    assert seen[1:] == [("Training", 2), ("Training", 3)]
    assert (tmp_path / "head/model.safetensors").exists()


def test_train_draft_replaces_nothing_and_names_its_extra(target, tmp_path):
    (tmp_path / "prompts.txt").write_text("one\n")
    copy = shutil.copytree(target, tmp_path / "model")
    arguments = ["train-draft", str(copy), str(tmp_path / "prompts.txt"), str(copy)]
    assert "is not empty" in cli(*arguments).stderr
    code = "import sys; sys.modules['torch'] = None; from reasoning_core._cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert "pip install 'safetensors>=0.4' 'torch>=2.9'" in done.stderr


def test_what_would_strand_a_job_is_refused_before_it_starts(target, tmp_path):
    def train(last_prompt, tokens):
        prompts = [[{"role": "user", "content": text}] for text in ("a", last_prompt)]
        job = Job(target, prompts, tmp_path, tokens, 20, 0.7, epochs=1, threads=None)
        job.run(lambda: rc.Generator(target), pytest.fail)

    with pytest.raises(rc.ArgumentError, match=r"prompt 2 has 9,0\d\d tokens"):
        train("b" * 9000, 100)
    with pytest.raises(rc.CapacityError, match="Lower --tokens"):
        train("b", 10**15)


def test_prompts_come_as_text_messages_or_fields(tmp_path):
    chat = [{"role": "user", "content": "a\u2028b"}]
    lines = [
        json.dumps(one, ensure_ascii=False)
        for one in ("a\u2028b", chat, {"q": chat}, {"q": "a\u2028b"})
    ]
    (tmp_path / "p.jsonl").write_text("\ufeff" + "\r\n".join(lines) + "\r\n\r\n")
    assert read_prompts(tmp_path / "p.jsonl", "q") == [chat] * 4


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", 'id,Prompt\n1,"a, b"\n2,c\n'),
        ("p.tsv", "question\tanswer\na, b\t1\nc\t2\n"),
        ("p.ndjson", '{"prompt": "a, b"}\n{"prompt": "c"}\n'),
        ("p.txt", '{"question": "a, b"}\n{"question": "c"}\n'),
        ("p.json", '["a, b", {"instruction": "c", "input": ""}]'),
        ("p.txt", "a, b\nc"),
    ],
)
def test_prompts_are_read_as_eval_reads_them(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert [chat[0]["content"] for chat in read_prompts(tmp_path / name)] == ["a, b", "c"]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("p.jsonl", b'"a"\n{', "line 2 is not valid JSON"),
        ("p.jsonl", b"[" * 100_000, "nests too deeply"),
        ("p.jsonl", b'{"text": "a"}', "--field one of: text"),
        ("p.jsonl", b"[1]", "a string or a list of messages"),
        ("p.txt", b"\n \n", "no prompts"),
        ("p.txt", "é".encode("cp1252"), "not UTF-8"),
        ("p.json", b"[]", "no prompts"),
    ],
    ids=range(7),
)
def test_bad_prompts_are_refused(tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(rc.ArgumentError, match=message):
        read_prompts(tmp_path / name)
