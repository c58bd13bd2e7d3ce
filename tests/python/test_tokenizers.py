import io
import json

import pytest
import sentencepiece
import tokenizers
from checkpoints import BOS, EOS, SMOLLM, TOKENIZER_SIZE, edit_json, random_model, save
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers, pre_tokenizers

import reasoning_core as rc

CORPUS = ["the cat sat on the mat and thought about the answer", "one two three four five"] * 20


@pytest.fixture(scope="module")
def library():
    return tokenizers.Tokenizer.from_file(hf_hub_download(SMOLLM, "tokenizer.json"))


@given(ids=st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=30))
def test_detokenize_equals_the_library(smollm, library, ids):
    assert smollm.detokenize(ids) == library.decode(ids, skip_special_tokens=False)


@given(text=st.text())
def test_tokenize_equals_the_library(smollm, library, text):
    assert smollm.tokenize(text) == library.encode(text).ids


def test_there_is_one_bos(gen):
    def path(prompt):
        return gen.tree(prompt).root.path_ids

    for prompt in ("hi", "<s>hi", [{"role": "user", "content": "hi"}]):
        assert path(prompt)[0] == BOS
        assert path(prompt).count(BOS) == 1
    assert path([7, 8]) == [7, 8]
    assert path([BOS, BOS]) == [BOS, BOS]
    assert gen.tree("hi").root.append("there").token_ids == gen.tokenize("there")[1:]


def test_a_tokenizer_s_own_truncation_and_padding_are_ignored(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    tokenizer.save(str(folder / "tokenizer.json"))
    gen = rc.Generator(folder)
    assert [len(gen.tokenize("x" * size)) for size in (1, 20)] == [2, 21]


@pytest.mark.parametrize("eos", [EOS, 3, 4])
def test_every_end_of_sequence_id_counts(folder, eos):
    edit_json(folder / "generation_config.json", eos_token_id=[3, 4])
    gen = rc.Generator(folder)
    options = {"logit_bias": {eos: 100}, "max_tokens": 6}
    ended = gen.generate("a", **options)
    assert (ended.token_ids, ended.finish_reason, ended.text) == ([eos], "eos", "")
    assert gen.generate("a", ignore_eos=True, **options).token_ids == [eos] * 6
    late = gen.generate("a", min_tokens=4, **options)
    assert late.token_ids.index(eos) == 4
    assert late.finish_reason == "eos"


def test_padding_rows_are_never_sampled(tmp_path):
    gen = rc.Generator(save(random_model(vocab_size=1000), tmp_path))
    output = gen.generate("a", max_tokens=500, ignore_eos=True, temperature=5, seed=0)
    assert max(output.token_ids) < TOKENIZER_SIZE
    root = gen.tree("a").root
    assert root.next_logprobs().shape == (1000,)
    for stray in (TOKENIZER_SIZE, 1000, -1, 2**40):
        for call in (gen.generate, gen.detokenize, root.append, root.score):
            with pytest.raises(rc.ArgumentError, match=str(stray)):
                call([5, stray])


def write_sentencepiece(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    added = {"300": {"content": "<|a|>", "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def test_sentencepiece(tmp_path):
    library = write_sentencepiece(save(random_model(vocab_size=301), tmp_path))
    gen = rc.Generator(tmp_path)
    text = "the cat  thought: é数🙂\n"
    assert gen.tokenize(text) == [BOS, *library.encode(text)]
    assert gen.detokenize(library.encode(text)) == text
    assert gen.tree("the cat").root.append("s sat").path_text == "<s> the cats sat"
    chat = gen.tree([{"role": "user", "content": "one"}]).root
    assert chat.path_text == "<s><|a|>user: one</s><|a|>assistant: "
    assert chat.path_ids[:2] == [BOS, 300]
    assert gen.generate("one", logit_bias={EOS: 100}).finish_reason == "eos"

    (tmp_path / "tokenizer.model").write_bytes(b"\x0a\x7f")
    with pytest.raises(rc.ModelError, match=r"tokenizer\.model"):
        rc.Generator(tmp_path)


@pytest.mark.parametrize("style", ["llama2", "metaspace"])
def test_sentencepiece_style_json(folder, style):
    names = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "<0xC3>", "<0xA9>"]
    if style == "llama2":
        vocabulary = {name: i for i, name in enumerate(names)}
        tokenizer = tokenizers.Tokenizer(
            tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True)
        )
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        tokenizer.decoder = decoders.Sequence(
            [
                decoders.Replace("▁", " "),
                decoders.ByteFallback(),
                decoders.Fuse(),
                decoders.Strip(" ", 1),
            ]
        )
    else:
        tokenizer = tokenizers.Tokenizer(
            tokenizers.models.Unigram([(name, -1.0) for name in names], 0, True)
        )
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    tokenizer.save(str(folder / "tokenizer.json"))
    gen = rc.Generator(folder)
    assert gen.detokenize(gen.tokenize("a bé a")) == "a bé a"
    assert gen.tree("a").root.append("a").append(" b").path_text == "aa b"


def test_a_decoder_that_is_not_supported(folder):
    edit_json(folder / "tokenizer.json", decoder={"type": "WordPiece"})
    with pytest.raises(rc.ModelError, match="WordPiece"):
        rc.Generator(folder)


def test_the_named_eos_may_be_an_object_in_the_special_tokens_map(folder):
    edit_json(folder / "tokenizer_config.json", remove=["eos_token"])
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|b|>"}}))
    assert rc.Generator(folder).generate("a", logit_bias={4: 100}).token_ids == [4]
