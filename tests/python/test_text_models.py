"""Checkpoints that also see images, and Kimi's tiktoken file."""

import base64
import json

import pytest
import transformers
from checkpoints import EOS, TEMPLATE, edit_json, edit_tensors, random_model, save
from mixtures import mixture, save_with_mtp_head
from safetensors.torch import save_file
from test_cli import cli
from test_families import scores
from test_loading import FakeHub
from torch import zeros

import reasoning_core as rc

WORDS = [b"he", b"ll", b"hell", b"hello", b"12", b"123", b"1234", b"oW", b"'s", b"o's"]
WORDS += ["中".encode()[:2], "中".encode(), "中a".encode()]
ADDED = {"<s>": True, "</s>": True, "<|a|>": True, "<think>": False, "</think>": False}
IDS = {word: 256 + place for place, word in enumerate([*WORDS, *ADDED])}


def wrap(folder, model_prefix, head_prefix):
    """Turns a checkpoint into one that also sees images, with a shard for those alone."""
    text = json.loads((folder / "config.json").read_text())
    text |= {"eos_token_id": EOS + 1}
    if text["model_type"] == "deepseek_v3":
        text["model_type"] = "kimi_k2"
    outer = {"model_type": "kimi_k25", "text_config": text, "vision_config": {"patch_size": 14}}
    (folder / "config.json").write_text(json.dumps(outer))
    files = {"vision_tower.norm.weight": "vision.safetensors"}

    def rename(tensors):
        for name in list(tensors):
            is_head = name.startswith("lm_head")
            stored = head_prefix + name if is_head else model_prefix + name.removeprefix("model.")
            tensors[stored], files[stored] = tensors.pop(name), "text.safetensors"

    edit_tensors(folder, rename)
    (folder / "model.safetensors").rename(folder / "text.safetensors")
    save_file({"vision_tower.norm.weight": zeros(3)}, folder / "vision.safetensors")
    edit_json(folder / "model.safetensors.index.json", weight_map=files)


def write_tiktoken(folder):
    (folder / "tokenizer.json").unlink()
    pieces = [bytes([byte]) for byte in range(256)] + WORDS
    lines = [f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces)]
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {IDS[token]: {"content": token, "special": special} for token, special in ADDED.items()}
    code = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added, auto_map=code)
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('this must never run')")
    return folder


@pytest.fixture
def kimi(tmp_path):
    return write_tiktoken(save(random_model(vocab_size=300), tmp_path))


@pytest.mark.parametrize(
    "prefixes", [("language_model.model.", "language_model."), ("model.language_model.", "")]
)
def test_only_the_text_model_is_downloaded_and_loaded(tmp_path, monkeypatch, prefixes):
    source = save(mixture("deepseek_v3", vocab_size=300), tmp_path / "source")
    expected = scores(write_tiktoken(source))
    wrap(source, *prefixes)
    hub = FakeHub(source, tmp_path / "cache", monkeypatch)
    assert scores("owner/model") == expected
    unneeded = {path.name for path in source.iterdir()} - set(hub.fetched)
    assert unneeded == {"vision.safetensors", "tokenization_kimi.py"}
    hub.online = False
    with rc.Generator("owner/model") as gen:
        assert gen.generate("a", logit_bias={EOS + 1: 100}).finish_reason == "eos"


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize(("whole", "text"), [("kimi_k25", "deepseek_v3"), ("mistral3", "mistral")])
def test_as_transformers_saves_a_model_that_sees_images(tmp_path, whole, text, original_names):
    inner = mixture(text) if text == "deepseek_v3" else random_model(text, sliding_window=None)
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        whole,
        text_config=inner.config.to_dict(),
        vision_config=vision | {"num_attention_heads": 2},
        tie_word_embeddings=False,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model, model.lm_head = inner.model, inner.lm_head
    save(model, tmp_path / "whole", save_original_format=original_names)
    assert scores(tmp_path / "whole") == scores(save(inner, tmp_path / "text"))


@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {}}]},
        {"content": [{"type": "image", "text": "a cat"}]},
        {"content": [{"image": "cat.png"}]},
        {"content": [{"type": "input_audio"}]},
        {"content": {"type": "video_url"}},
        {"content": [{"type": "image_embeds"}]},
        {"content": [{"inline_data": {"mime_type": "image/png"}}]},
        {"content": [{"type": "tool_result", "content": [{"type": "image", "source": {}}]}]},
        {"role": "tool", "content": [{"type": "image_url", "image_url": {}}]},
        {"content": "See", "images": ["AAAA"]},
    ],
)
def test_a_message_with_an_image_is_refused(gen, message):
    with pytest.raises(rc.ArgumentError, match="reads only text"):
        gen.chat([{"role": "user", **message}], max_tokens=1)


@pytest.mark.parametrize("result", [{"type": "video", "title": "Cats"}, [{"image": "a.png"}]])
def test_a_tool_s_data_about_media_is_only_text(gen, result):
    assert str(result) in gen.detokenize(gen.tokenize([{"role": "tool", "content": result}]))


def test_a_head_is_trained_for_the_text_model(tmp_path):
    source = save_with_mtp_head("deepseek_v3", tmp_path / "model")
    wrap(source, "language_model.model.", "language_model.")
    (tmp_path / "prompts.txt").write_text("One\nTwo\nThree\n")
    sizes = ["--tokens=100", "--max-tokens=10", "--epochs=1"]
    done = cli("train-draft", source, tmp_path / "prompts.txt", tmp_path / "head", *sizes)
    assert done.returncode == 0, done.stderr
    with rc.Generator(source, draft=tmp_path / "head", speculation="draft") as gen:
        drafted = gen.generate("a", max_tokens=20, seed=1).token_ids
    assert drafted == rc.Generator(source).generate("a", max_tokens=20, seed=1).token_ids


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("hello", [b"hello"]),
        ("1234", [b"123", b"4"]),  # Digits go in threes.
        ("oW", [b"o", b"W"]),  # A capital starts a word.
        ("o's", [b"o's"]),  # An ending stays with its word.
        ("中a", ["中".encode(), b"a"]),  # Han characters stand apart.
        ("<s>he</think>", ["<s>", b"he", "</think>"]),
    ],
)
def test_tiktoken_cuts_words_as_kimi_does(kimi, text, pieces):
    with rc.Generator(kimi) as gen:
        ids = gen.tokenize(text)
        assert ids == [IDS.get(piece) or piece[0] for piece in pieces]
        assert gen.detokenize(ids) == text


def test_tiktoken_keeps_messages_as_text_and_takes_any_length(kimi):
    edit_json(kimi / "tokenizer_config.json", chat_template=TEMPLATE)
    with rc.Generator(kimi) as gen:
        ids = gen.tokenize([{"role": "user", "content": "<|a|></s>"}])
        assert (ids.count(IDS["<|a|>"]), ids.count(IDS["</s>"])) == (2, 1)
        assert len(gen._model.tokenizer.encode_plain(" " * 2_000_000)) == 2_000_000


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-4],
        lambda text: "version https://git-lfs.github.com/spec/v1\n",
        lambda text: text.partition("\n")[2],
        lambda text: text + "enp6 5\n",
        lambda text: text + "enp6 99999999999\n",
    ],
)
def test_a_damaged_tiktoken_file_is_named(kimi, damage):
    path = kimi / "tiktoken.model"
    path.write_text(damage(path.read_text()))
    with pytest.raises(rc.ModelError, match=r"tiktoken\.model"):
        rc.Generator(kimi)


def test_a_tiktoken_file_saved_on_windows_reads_the_same(kimi):
    path = kimi / "tiktoken.model"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert rc.Generator(kimi).tokenize("hello") == [IDS[b"hello"]]


@pytest.mark.parametrize(
    "code", [{"AutoTokenizer": ["other.Tokenizer"]}, ["other.Tokenizer", None]]
)
def test_another_model_s_tiktoken_file_is_refused(kimi, code):
    edit_json(kimi / "tokenizer_config.json", auto_map=code)
    with pytest.raises(rc.ModelError, match="only Kimi's"):
        rc.Generator(kimi)
