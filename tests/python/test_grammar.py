"""Schemas and grammars, the prompt's log-probabilities, and the tokens of a chat."""

import json
import re
import subprocess
import sys

import jsonschema
import pytest
from checkpoints import EOS, TOKENIZER_SIZE, WRAP_UP, edit_json, random_model, save

import reasoning_core as rc

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "marks": {"type": "array", "items": {"enum": [1, "é", None]}, "maxItems": 3},
    },
    "required": ["name", "marks"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("eos", [EOS, [EOS, 4]])
def test_a_random_model_keeps_to_a_schema(tmp_path, eos):
    """Its output matrix has rows that are no tokens."""
    save(random_model(vocab_size=TOKENIZER_SIZE + 40), tmp_path)
    edit_json(tmp_path / "generation_config.json", eos_token_id=eos)
    with rc.Generator(tmp_path) as gen:
        answers = gen.generate_many(["a"] * 32, json_schema=SCHEMA, seed=1)
    assert len({answer.text for answer in answers}) > 16
    for answer in answers:
        assert answer.finish_reason == "eos"
        jsonschema.validate(json.loads(answer.text), SCHEMA)


def test_a_grammar_binds_only_the_answer(thinker_folder):
    with rc.Generator(thinker_folder) as gen:
        for budget, reasoning in ((None, "so b c d"), (2, "so b" + WRAP_UP)):
            options = {"grammar": "start: /[0-9]{3}/", "thinking": rc.Thinking(budget=budget)}
            answer = gen.generate("?", **options)
            assert answer.reasoning == reasoning
            assert re.fullmatch("[0-9]{3}", answer.text)


def test_a_constrained_answer_goes_on_across_nodes_and_a_save(gen, tmp_path):
    whole = gen.generate("a", json_schema=SCHEMA, seed=4)
    with gen.tree("a", json_schema=SCHEMA, seed=4) as tree:
        tree.root.expand(max_tokens=5)[0].expand(max_tokens=9)[0].at(4)
        tree.save(tmp_path / "tree")
    assert gen.load_tree(tmp_path / "tree").nodes[-1].expand()[0].path_answer == whole.text


def test_speculation_changes_no_constrained_token(tiny_folder, gen):
    options = {"grammar": "start: /(abc|abd){40}/", "temperature": 0}
    with rc.Generator(tiny_folder, speculation="off") as plain:
        assert (
            gen.generate("abcabc", **options).logprobs
            == plain.generate("abcabc", **options).logprobs
        )


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"json_schema": "{}"}, "must be a dict"),
        ({"json_schema": {"type": "sting"}}, "sting"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json_schema": {"$ref": "http://127.0.0.1:9/schema"}}, "cannot enforce"),
        ({"json_schema": {"const": "a" * 2**18}}, "256 KiB"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: /a/", "json_schema": {}}, "not both"),
        ({"grammar": "start: /a/", "min_tokens": 3}, "min_tokens"),
    ],
)
def test_what_cannot_be_enforced_is_refused(gen, options, said):
    with pytest.raises(rc.ArgumentError, match=said) as refusal:
        gen.generate("a", **options)
    assert len(str(refusal.value)) < 600


DEEP = """
import sys, threading
import reasoning_core as rc

def chain(length, link):
    rules = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"json_schema": {"$defs": rules | {str(length): {}}, "$ref": "#/$defs/0"}}

def rules(length, name, form):
    lines = [f"{name}{i}: " + form % f"{name}{i + 1}" for i in range(length)]
    return {"grammar": "\\n".join([f"start: {name}0", *lines, f'{name}{length}: "a"'])}

cases = [
    chain(7000, lambda ref: ref),
    chain(4000, lambda ref: {"allOf": [ref, {}]}),
    chain(4000, lambda ref: {"type": "array", "items": ref}),
    {"json_schema": {"$ref": "#"}},
    {"json_schema": {"type": "string", "pattern": "(" * 50000 + "a" + ")" * 50000}},
    {"json_schema": {"type": "array", "minItems": 10**9}},
    rules(16000, "r", "%s"),
    rules(16000, "T", "%s"),
    rules(11000, "T", '("a"|%s)+'),
    {"grammar": "start: " + "(" * 100000 + '"a"' + ")" * 100000},
    {"grammar": "start: T\\nT: " + "~" * 200000 + '"a"'},
    {"grammar": "start: /" + "a?" * 3000 + "/"},
    {"grammar": "start: " + "%lark { start: " * 12000 + '"a"' + "}" * 12000},
]

def run():
    for number, case in enumerate(cases):
        print(number, file=sys.stderr, flush=True)
        try:
            gen.generate("a", max_tokens=4, **case)
        except rc.Error:
            pass
    print(gen.generate("a", grammar='start: "ok"').text)

with rc.Generator(sys.argv[1]) as gen:
    threading.stack_size(2**18)
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
"""


def test_no_depth_of_grammar_ends_the_process(tiny_folder):
    done = subprocess.run([sys.executable, "-c", DEEP, tiny_folder], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "ok\n"), done.stderr


def test_a_prompt_s_log_probabilities_are_its_scores(gen):
    ids = gen.tokenize("A prompt that is longer than one page of tokens.")
    ranked = gen.generate(ids, prompt_logprobs=2, max_tokens=1).prompt_logprobs
    own = [top[token] for top, token in zip(ranked, ids[1:], strict=True)]
    assert own == gen.tree(ids[:1]).root.score(ids[1:])
    assert {len(top) for top in ranked} <= {2, 3}
    with pytest.raises(rc.ArgumentError, match="score"):
        gen.tree(ids, prompt_logprobs=2)


def test_a_chat_s_tokens_and_their_bytes(gen):
    chat = [{"role": "user", "content": "é"}]
    ids = gen.tokenize(chat, chat_template_kwargs={"think": True})
    assert ids == gen.tree(chat, chat_template_kwargs={"think": True}).root.token_ids
    assert b"".join(map(gen.token_bytes, ids)).decode() == gen.detokenize(ids)
    with pytest.raises(rc.ArgumentError):
        gen.token_bytes(TOKENIZER_SIZE)
