"""What other people's clients and routers send, and vLLM's own fields."""

import contextlib
import json
import logging
import re
from pathlib import Path

import jsonschema
import openai
import pytest
from checkpoints import EOS, reference_logprobs, save_chain
from serving import QUESTION, eventually, served

import reasoning_core as rc
from reasoning_core.server import _exchange

CHAT = "/v1/chat/completions"
RECORDED = (Path(__file__).parents[1] / "fixtures/client_requests.jsonl").read_text().splitlines()
ASKED = {"messages": QUESTION, "max_tokens": 6, "seed": 1}


@pytest.fixture(scope="module")
def tiny(tiny_folder):
    with rc.Generator(tiny_folder) as gen:
        yield gen


@pytest.fixture(scope="module")
def client(tiny):
    with served(tiny, max_tokens=8) as client:
        yield client


def events(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


@pytest.mark.parametrize("line", RECORDED, ids=lambda line: json.loads(line)["from"])
def test_what_real_clients_sent_is_served(client, line, caplog):
    sent = json.loads(line)
    reply = client.ok("POST", sent["path"], sent["body"])
    assert '"error"' not in str(reply)
    assert "unknown field" not in caplog.text


def with_message(**keys):
    return {"messages": [QUESTION[0] | keys]}


@pytest.mark.parametrize(
    "more",
    [
        with_message(provider_specific_fields={"refusal": None}, id="m", reasoning_details=[{}]),
        with_message(content=[{"type": "text", "text": "Why?", "id": "p", "annotations": []}]),
        {"stream_options": {"continuous_usage_stats": True}},
        dict.fromkeys(["no_stop_trim", "continue_final_message", "return_hidden_states"], False),
        dict.fromkeys(["skip_special_tokens", "separate_reasoning", "stream_reasoning"], True),
        {"include_reasoning": True, "add_generation_prompt": True, "add_special_tokens": False},
        {"verbosity": "low", "prompt_cache_options": {"mode": "implicit"}, "request_id": "r"},
        {"length_penalty": 1.0, "use_beam_search": False, "bad_words": [], "echo": False},
        {"priority": -(2**63), "session_id": "s", "lora_path": None, "best_of": 1},
        {"a_field_of_our_own": {"any": "thing"}, "user_id": 7, "trace_id": "t"},
    ],
    ids=lambda more: str(more)[:60],
)
def test_what_asks_for_nothing_changes_nothing(client, more):
    plain, ours = (client.ok("POST", CHAT, ASKED | one)["choices"] for one in ({}, more))
    assert ours == plain


def test_unknown_keys_of_a_tool_do_not_reach_the_prompt(client):
    plain = {"type": "function", "function": {"name": "f"}}
    noted = {"type": "function", "function": {"name": "f", "x": 1}, "cache_control": {"a": "b"}}
    asked = [{"messages": QUESTION, "tools": [one]} for one in (plain, noted)]
    assert client.ok("POST", "/tokenize", asked[0]) == client.ok("POST", "/tokenize", asked[1])


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        *[(name, True, "not supported") for name in ("return_hidden_states", "use_beam_search")],
        ("separate_reasoning", False, "not supported"),
        ("bad_words", ["a"], "not supported"),
        ("length_penalty", 2, "not supported"),
        ("chat_template", "{{ 1 }}", "not supported"),
        ("prompt", "of the other route", "not supported"),
        ("maxTokens", 1, "Did you mean max_tokens"),
        ("max_new_tokens", 1, "Did you mean max_tokens"),
        ("max_output_tokens", 1, "Did you mean max_tokens"),
        ("tpo_p", 1, "Did you mean top_p"),
        ("sede", 1, "Did you mean seed"),
        ("N", 2, "Did you mean n"),
        ("bad_word", ["a"], "Did you mean bad_words"),
    ],
)
def test_what_would_go_unheeded_is_refused(client, name, value, said):
    status, reply = client.call("POST", CHAT, ASKED | {name: value})
    assert (status, reply["error"]["param"]) == (400, name)
    assert said in reply["error"]["message"]


def test_an_unknown_field_is_logged_once_and_only_by_a_harmless_name(client, caplog):
    for _ in range(3):
        client.ok("POST", CHAT, ASKED | {"wholly_new": "hush", "hush, a prompt": 1})
    logged = [one.getMessage() for one in caplog.records if one.levelno == logging.WARNING]
    assert [re.findall(r"field (\S+),", one) for one in logged] == [["wholly_new"], ["?"]]


def test_the_last_message_can_be_continued(tiny, client):
    def prompt(**more):
        messages = [*QUESTION, {"role": "assistant", "content": "Because"}]
        reply = client.chat(messages, {"return_token_ids": True, **more})
        return tiny.detokenize(reply.prompt_token_ids)

    assert prompt().endswith("Because</s><|a|>assistant: ")
    assert prompt(add_generation_prompt=False).endswith("Because</s>")
    assert prompt(continue_final_message=True).endswith("assistant: Because")
    with pytest.raises(openai.BadRequestError, match="cannot both"):
        prompt(continue_final_message=True, add_generation_prompt=True)


@pytest.mark.parametrize("tokens", [5, 700])  # The longer ones are written as they are sent.
def test_token_ids_come_back(tiny, client, tokens):
    more = {"return_token_ids": True, "return_tokens_as_token_ids": True, "ignore_eos": True}
    more |= {"max_tokens": tokens, "seed": 1}
    ids = tiny.tokenize(QUESTION)
    expected = tiny.generate(ids, max_tokens=tokens, seed=1, ignore_eos=True).token_ids
    names = [f"token_id:{token}" for token in expected]
    chat = {"messages": QUESTION, "logprobs": True, "top_logprobs": 1, **more}
    reply = client.ok("POST", CHAT, chat)
    assert (reply["prompt_token_ids"], reply["choices"][0]["token_ids"]) == (ids, expected)
    assert [one["token"] for one in reply["choices"][0]["logprobs"]["content"]] == names
    chunks = events(client.ok("POST", CHAT, chat | {"stream": True}))
    assert [one.get("prompt_token_ids") for one in chunks] == [ids] + [None] * (len(chunks) - 1)
    assert [i for one in chunks for i in one["choices"][0].get("token_ids", ())] == expected

    text = {"prompt": ids, "logprobs": 0, **more}
    (choice,) = client.ok("POST", "/v1/completions", text)["choices"]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (ids, expected)
    assert choice["logprobs"]["tokens"] == names
    chunks = events(client.ok("POST", "/v1/completions", text | {"stream": True}))
    assert chunks[0]["choices"][0]["prompt_token_ids"] == ids
    assert [i for one in chunks for i in one["choices"][0].get("token_ids", ())] == expected


@pytest.mark.parametrize("top", [0, 3])
def test_prompt_logprobs_are_in_vllm_s_form(tiny, client, tiny_folder, top):
    messages = [{"role": "user", "content": "Why is this so long? " * 20}]
    ids = tiny.tokenize(messages)
    reference = reference_logprobs(tiny_folder, ids)
    ranked = client.chat(messages, {"prompt_logprobs": top}).prompt_logprobs
    reply = client.complete(ids, {"prompt_logprobs": top}, n=2, echo=True, logprobs=2)
    assert reply.usage.prompt_tokens == len(ranked) == len(ids)
    for listed in (ranked, *(choice.prompt_logprobs for choice in reply.choices)):
        assert listed[0] is None
        for row, token, entries in zip(reference, ids[1:], listed[1:], strict=False):
            assert entries[str(token)]["logprob"] == pytest.approx(row[token], abs=0.02)
            assert len(entries) in (max(top, 1), top + 1)
            assert {one["rank"] for one in entries.values()} >= set(range(1, top + 1))
    assert {len(one) for one in reply.choices[0].logprobs.top_logprobs[1:]} <= {1, 2, 3}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("more", "text"),
    [
        ({}, "one two three"),
        ({"skip_special_tokens": False}, "one two<|c|> three"),
        ({"include_stop_str_in_output": True}, "one two three"),
        (
            {"include_stop_str_in_output": True, "skip_special_tokens": False},
            "one two<|c|> three</s>",
        ),
        ({"stop": "e tw"}, "on"),
        ({"stop": "tw", "include_stop_str_in_output": True}, "one tw"),
        ({"stop": "tw", "no_stop_trim": True}, "one tw"),
        ({"stop_token_ids": [262]}, "one"),
        ({"stop_token_ids": [262], "include_stop_str_in_output": True}, "one two"),
    ],
    ids=str,
)
def test_stops_and_special_tokens_can_be_kept(speaker, more, text, stream):
    reply = speaker.chat(extra=more, stream=stream)
    pieces = [one.choices[0].delta for one in reply] if stream else [reply.choices[0].message]
    assert "".join(one.content or "" for one in pieces) == text


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    """It says "one", " two", a special token and " three"."""
    chain = {"": {"one": 1}, "one": {" two": 1}, " two": {"<|c|>": 1}, "<|c|>": {" three": 1}}
    folder = save_chain(tmp_path_factory.mktemp("speaker"), chain)
    settings = json.loads((folder / "tokenizer.json").read_text())
    for token in settings["added_tokens"]:
        token["special"] |= token["content"] == "<|c|>"
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    with rc.Generator(folder) as gen, served(gen) as client:
        yield client


def test_reasoning_can_be_left_out(thinker_folder):
    with rc.Generator(thinker_folder) as gen, served(gen) as client:
        message = client.chat(extra={"include_reasoning": False}).choices[0].message
        assert (message.content, message.reasoning) == ("OK", None)
        streamed = client.ok(
            "POST", CHAT, {"messages": QUESTION, "stream": True, "include_reasoning": False}
        )
        assert "reasoning" not in streamed


def test_a_salt_divides_only_the_caller_s_own_cache(gen):
    with served(gen, api_keys={"a": "a", "b": "b"}) as nobody:

        def hits(key, **salt):
            usage = nobody.with_key(key).complete("x" * 100, salt, max_tokens=1).usage
            return usage.prompt_tokens_details.cached_tokens > 0

        assert not any([hits("a"), hits("a", cache_salt="s"), hits("a", cache_salt="t")])
        assert not any([hits("b", cache_salt="s"), hits("a", cache_salt="s", extra_key="k")])
        assert all([hits("a"), hits("a", cache_salt="s"), hits("b", cache_salt="s")])


def test_a_lower_priority_goes_first_among_a_tenant_s_own(tiny_folder):
    endless = ASKED | {"max_tokens": 8000, "ignore_eos": True, "n": 64}
    with (
        rc.Generator(tiny_folder, max_batch=2) as gen,
        served(gen) as client,
        contextlib.closing(client.send("POST", CHAT, endless)),
    ):
        eventually(lambda: gen.stats().runs_running)
        client.ok("POST", CHAT, ASKED | {"priority": -100})
        assert gen.stats().suspensions == 1


NUMBER = {"type": "integer", "minimum": 1, "maximum": 9}


@pytest.mark.parametrize(
    ("more", "pattern"),
    [
        ({"structured_outputs": {"regex": r"^a/b\/[0-9]{2}\n$"}}, r"a/b/\d\d\n"),
        ({"structured_outputs": {"choice": ['é "x"', "/no"]}}, 'é "x"|/no'),
        ({"structured_outputs": {"json": NUMBER}}, r"\s*[1-9]"),
        ({"structured_outputs": {"json": json.dumps(NUMBER)}}, r"\s*[1-9]"),
        ({"structured_outputs": {"grammar": 'root ::= "x" tail\ntail ::= [ab]'}}, "x[ab]"),
        ({"structured_outputs": {"grammar": 'start: "x" | "y"'}}, "x|y"),
        ({"guided_choice": ["x"]}, "x"),
        ({"regex": "x{3}"}, "xxx"),
    ],
    ids=str,
)
def test_structured_outputs(client, more, pattern):
    for choice in client.chat(extra=more, n=4, max_tokens=40).choices:
        assert re.fullmatch(pattern, choice.message.content)


@pytest.mark.parametrize(
    "wrong",
    [
        {"choice": []},
        {"json": "{"},
        {"json": "1"},
        {"grammar": "root ::= ("},
        {"regex": "a", "choice": ["a"]},
        {"whitespace_pattern": " "},
    ],
    ids=str,
)
def test_wrong_structured_outputs_are_refused(client, wrong):
    assert client.call("POST", CHAT, ASKED | {"structured_outputs": wrong})[0] == 400


SHORT = {"type": "string", "maxLength": 3}


@pytest.mark.parametrize("as_tool", [False, True])
@pytest.mark.parametrize(
    ("keyword", "beyond", "enforced"),
    [
        ("uniqueItems", True, {"type": "array", "items": NUMBER, "maxItems": 2}),
        ("format", "path", SHORT),
        ("pattern", "^(?!-)[a-z-]+$", SHORT),
        ("pattern", r"\bid\b", SHORT),
        ("not", {"const": 3}, NUMBER),
        ("patternProperties", {"^(?!a)": {}}, {"type": "object", "maxProperties": 0}),
        ("oneOf", [NUMBER, NUMBER | {"minimum": 5}], {}),
    ],
)
def test_a_schema_is_enforced_as_far_as_it_can_be_unless_it_is_strict(
    client, keyword, beyond, enforced, as_tool
):
    def schema(inner):
        outer = {"properties": {"a/b": {"$ref": "#/$defs/Inner"}}, "$defs": {"Inner": inner}}
        return outer | {"type": "object", "required": ["a/b"], "additionalProperties": False}

    def ask(strict):
        wanted = {"name": "f", "strict": strict}
        whole = schema(enforced | {keyword: beyond})
        if as_tool:
            tools = [{"type": "function", "function": wanted | {"parameters": whole}}]
            options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        else:
            options = {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": wanted | {"schema": whole},
                }
            }
        message = client.chat(max_tokens=400, seed=1, **options).choices[0].message
        return json.loads(message.tool_calls[0].function.arguments if as_tool else message.content)

    jsonschema.validate(ask(strict=False), schema(enforced or NUMBER))
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(strict=True)
    where = "the parameters of f" if as_tool else "the schema"
    assert f'"{keyword}" at #/$defs/Inner in {where}' in refusal.value.body["message"]


@pytest.mark.parametrize("length", [9000, 400_000])
def test_a_prompt_beyond_the_context_has_openai_s_words(client, length):
    asked = [{"messages": [{"role": "user", "content": "a" * length}]}, {"prompt": "a" * length}]
    asked.append({"prompt": [EOS] * length})
    paths = [CHAT, "/v1/completions", "/v1/completions"]
    for path, body in [*zip(paths, asked, strict=True), *(("/v1/trees", one) for one in asked)]:
        status, reply = client.call("POST", path, body)
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
        assert "This model's maximum context length is 8192 tokens" in reply["error"]["message"]


def test_usage_is_null_until_the_last_chunk(client):
    asked = ASKED | {"stream": True, "stream_options": {"include_usage": True}}
    *earlier, last = events(client.ok("POST", CHAT, asked))
    assert {one["usage"] for one in earlier} == {None}
    assert last["usage"]["completion_tokens"] == 6
    assert "usage" not in client.ok("POST", CHAT, ASKED | {"stream": True})


def test_comments_keep_a_streamed_search_alive(client, monkeypatch):
    monkeypatch.setattr(_exchange, "_KEEP_ALIVE_SECONDS", 0.01)
    endless = ASKED | {"search": "best-of-n:n=128", "max_tokens": 8000, "ignore_eos": True}
    with contextlib.closing(client.send("POST", CHAT, endless | {"stream": True})) as connection:
        reply = connection.getresponse()
        assert [reply.readline() for _ in range(12)].count(b": working\n") >= 5


def test_tokenize_and_detokenize(tiny, client):
    text = "é" * 5000  # It is longer than the context.
    reply = client.ok("POST", "/tokenize", {"model": "default", "prompt": text})
    assert reply == {
        "count": 10_001,
        "max_model_len": 8192,
        "tokens": tiny.tokenize(text),
        "token_strs": None,
    }
    assert client.ok("POST", "/detokenize", {"tokens": reply["tokens"][1:]}) == {"prompt": text}
    bare = {"prompt": "ab", "add_special_tokens": False, "return_token_strs": True}
    assert client.ok("POST", "/tokenize", bare)["token_strs"] == ["a", "b"]
    assert client.ok("POST", "/tokenize", {"messages": QUESTION})["tokens"] == tiny.tokenize(
        QUESTION
    )
    for path, body in (("/tokenize", {"prompt": "a" * 2**20}), ("/detokenize", {"tokens": [-1]})):
        assert client.call("POST", path, body)[0] == 400
