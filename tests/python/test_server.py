"""OpenAI's own client, against a live server."""

import json
import re

import jsonschema
import openai
import pydantic
import pytest
from checkpoints import WRAP_UP, reference_logprobs, save_chain
from fastapi import FastAPI
from serving import QUESTION, running, served

import reasoning_core as rc
from reasoning_core.server import create_app


@pytest.fixture
def client(gen):
    with served(gen, ignore_eos=True) as client:
        yield client


@pytest.fixture(scope="module")
def thinker(thinker_folder):
    with rc.Generator(thinker_folder) as gen, served(gen) as client:
        yield client


def joined(chunks, field, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(getattr(choice.delta, field, None) or "" for choice in choices)


def test_choices_are_the_library_s_streamed_or_not(gen, client):
    options = {"seed": 5, "max_tokens": 40, "temperature": 0.9, "top_p": 0.9}
    expected = gen.generate_many([QUESTION] * 3, ignore_eos=True, **options)
    assert len({one.text for one in expected}) == 3
    whole = client.chat(n=3, **options)
    chunks = list(client.chat(n=3, stream=True, stream_options={"include_usage": True}, **options))
    for index, one in enumerate(expected):
        assert whole.choices[index].message.content == joined(chunks, "content", index) == one.text
        assert whole.choices[index].finish_reason == "length"
    endings = [choice.finish_reason for chunk in chunks for choice in chunk.choices]
    assert list(filter(None, endings)) == ["length"] * 3
    assert len({chunk.id for chunk in chunks}) == 1
    for usage in (whole.usage, chunks[-1].usage):
        assert usage.prompt_tokens == expected[0].usage.prompt_tokens
        assert (usage.completion_tokens, usage.total_tokens) == (120, 120 + usage.prompt_tokens)


def test_a_drawn_seed_is_reported_and_repeats_the_answer(client):
    first = client.chat(max_tokens=20)
    assert client.chat(max_tokens=20, seed=first.seed).choices == first.choices
    assert client.chat(max_tokens=20).choices != first.choices


def test_log_probabilities_are_the_library_s(gen, client):
    expected = gen.chat(QUESTION, seed=1, max_tokens=12, top_logprobs=3)
    options = {"seed": 1, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": 3}
    whole = client.chat(**options).choices[0].logprobs.content
    pieces = [chunk.choices[0].logprobs for chunk in client.chat(stream=True, **options)]
    assert [entry for piece in pieces if piece for entry in piece.content] == whole
    assert [entry.logprob for entry in whole] == expected.logprobs
    assert [bytes(entry.bytes) for entry in whole] == list(map(gen.token_bytes, expected.token_ids))
    tops = [[top.logprob for top in entry.top_logprobs] for entry in whole]
    assert tops == [list(top.values()) for top in expected.top_logprobs]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_an_echo_has_the_prompt_s_log_probabilities(gen, client, tiny_folder, max_tokens):
    text = "An echo of some length, é, that crosses a page."
    ids = gen.tokenize(text)
    reference = reference_logprobs(tiny_folder, ids)
    for prompt in (text, ids, [ids, ids]):  # All but the first are in the cache.
        answer = client.complete(prompt, echo=True, logprobs=1, max_tokens=max_tokens, seed=1)
        for choice in answer.choices:
            own = choice.logprobs.token_logprobs
            assert text in choice.text
            assert (own[0], len(own)) == (None, len(ids) + max_tokens)
            wanted = [reference[place, token] for place, token in enumerate(ids[1:])]
            assert own[1 : len(ids)] == pytest.approx(wanted, abs=0.02)
            best = [max(top.values()) for top in choice.logprobs.top_logprobs[1 : len(ids)]]
            assert best == pytest.approx(reference[:-1].max(-1), abs=0.02)


def test_offsets_point_into_the_echoed_text(client):
    choice = client.complete("aéb", echo=True, logprobs=0, max_tokens=1).choices[0]
    assert choice.logprobs.text_offset == [0, 0, 1, 2, 2, 3]  # The BOS first, and é in two.


def test_a_search_by_steps_refuses_min_tokens(client):
    with pytest.raises(openai.BadRequestError, match="min_tokens"):
        client.chat(extra={"search": "beam", "min_tokens": 3})


def test_completions_take_several_prompts(gen, client):
    options = {"seed": 2, "max_tokens": 9}
    expected = [gen.generate(text, index=i, **options).text for text in "ab" for i in (0, 1)]
    assert [one.text for one in client.complete(["a", "b"], n=2, **options).choices] == expected
    streamed = [""] * 4
    for chunk in client.complete(["a", "b"], n=2, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected
    assert client.complete("a").usage.completion_tokens == 16


def test_reasoning_comes_apart_under_both_names(thinker):
    whole, chunks = thinker.chat(), list(thinker.chat(stream=True))
    message = whole.choices[0].message
    for field, text in {"reasoning_content": "so b c d", "reasoning": "so b c d"}.items():
        assert getattr(message, field) == joined(chunks, field) == text
    assert message.content == joined(chunks, "content") == "OK"
    assert whole.choices[0].finish_reason == "stop"
    assert whole.usage.completion_tokens_details.reasoning_tokens == 4
    assert thinker.complete("?").choices[0].text == "<think>so b c d</think>OK"


@pytest.mark.parametrize(
    ("controls", "reasoning"),
    [
        ({"thinking_token_budget": 2}, "so b" + WRAP_UP),
        ({"thinking_token_budget": -1}, "so b c d"),
        ({"reasoning_effort": "none"}, None),
        ({"reasoning_effort": "high"}, "so b c d"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, None),
    ],
)
def test_reasoning_controls(thinker, controls, reasoning):
    message = thinker.chat(extra=controls).choices[0].message
    assert (message.reasoning_content, message.content) == (reasoning, "OK")


def test_the_operator_s_budget_is_a_ceiling(thinker_folder):
    with rc.Generator(thinker_folder) as gen, served(gen, thinking=rc.Thinking(budget=2)) as client:
        for asked, reasoning in ((None, "so b"), (-1, "so b"), (3, "so b"), (1, "so")):
            choice = client.chat(extra={"thinking_token_budget": asked}).choices[0]
            assert (choice.message.reasoning, choice.governor) == (reasoning + WRAP_UP, "budget")


@pytest.mark.parametrize("search", [None, "vote:n=2", "beam", "beam:step=K", "mcts:step=b"])
def test_a_chat_s_stop_spares_its_thinking_and_ends_its_answer(thinker, search):
    choice = thinker.chat(stop=[" c", "K"], extra={"search": search}).choices[0]
    assert (choice.message.reasoning, choice.message.content) == ("so b c d", "O")
    assert thinker.complete("?", stop=" c").choices[0].text == "<think>so b"


class Verdict(pydantic.BaseModel):
    sure: bool
    digit: int = pydantic.Field(ge=0, le=9)


def test_a_schema_binds_the_answer_and_not_the_thinking(thinker):
    parse = thinker.openai.chat.completions.parse
    message = parse(model="default", messages=QUESTION, response_format=Verdict).choices[0].message
    assert isinstance(message.parsed, Verdict)
    assert message.reasoning == "so b c d"
    wanted = {
        "name": "verdict",
        "schema": Verdict.model_json_schema() | {"additionalProperties": False},
    }
    chunks = thinker.chat(
        stream=True, response_format={"type": "json_schema", "json_schema": wanted}
    )
    jsonschema.validate(json.loads(joined(chunks, "content")), wanted["schema"])


def test_the_real_model_answers(smollm):
    with served(smollm) as client:
        asked = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
        answer = client.chat(asked, temperature=0, response_format={"type": "json_object"})
        assert "Paris" in json.dumps(json.loads(answer.choices[0].message.content))


@pytest.mark.parametrize(
    ("extra", "param", "said"),
    [
        ({"temperatur": 1}, "temperatur", "Did you mean temperature?"),
        ({"audio": {}}, "audio", "audio is not supported.$"),
        ({"temperature": -1}, None, "temperature"),
        ({"temperature": "hot"}, "temperature", "number"),
        ({"n": 0}, "n", "greater than"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "user", "content": 3}]}, "messages.0.content", "list or a valid s"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages.0.content.0.type",
            "has image content",
        ),
        ({"messages": [{"role": "user", "images": ["AAAA"]}]}, "messages.0.images", "only text"),
        ({"messages": [{"role": "user", "content": "a" * 9000}]}, None, "8192"),
        ({"logit_bias": {"a": 1}}, "logit_bias", "token ids"),
        ({"logit_bias": {"99999": 1}}, None, "99999"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            None,
            "cannot enforce",
        ),
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"governors": ["value-head:path=head.json"]}, None, "unknown governor"),
        ({"search": {"type": "mcts", "exploration": 10**400}}, None, "too large"),
        (
            {
                "tools": [
                    {"type": "function", "function": {"name": "f", "parameters": {"type": "x"}}}
                ]
            },
            "tools",
            "object",
        ),
        ({"search": "beem"}, None, "beam"),
        ({"search": "beam:scorer=head.json"}, None, "unknown scorer"),
        ({"search": "beam", "n": 2}, "search", "n of 1"),
        ({"search": "beam:steps=100000"}, "search", "limit"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_is_wrong_or_unsupported_is_refused(thinker, extra, param, said, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        thinker.chat(extra=extra, stream=stream)
    assert (refusal.value.type, refusal.value.param) == ("invalid_request_error", param)
    assert re.search(said, refusal.value.body["message"])


def test_models(client):
    assert [model.id for model in client.openai.models.list()] == ["default"]
    assert client.openai.models.retrieve("default").max_model_len == 8192
    with pytest.raises(openai.NotFoundError, match="only the model 'default'"):
        client.chat(extra={"model": "gpt"})
    status, answer = client.call("POST", "/v1/embeddings", {})
    assert (status, answer["error"]["type"]) == (404, "not_found_error")


@pytest.mark.parametrize(
    "search",
    [
        "best-of-n:n=16",
        "vote:n=15",
        "deepconf:n=16,warmup=8,window=2",
        {"type": "beam", "width": 2, "children": 8, "step_tokens": 1},
        "rebase:width=2,children=4,step_tokens=1",
        "dvts:width=2,children=4,step_tokens=1",
        "mcts:rounds=4,step_tokens=1",
        "debate:agents=7,rounds=2",
    ],
    ids=str,
)
def test_a_search_runs_on_the_server(tmp_path, search):
    chain = {"": {"The answer is": 1}, "The answer is": {" 17": 0.9, " 29": 0.1}}
    with rc.Generator(save_chain(tmp_path, chain)) as gen, served(gen) as client:
        whole = client.chat(extra={"search": search}, seed=1)
        chunks = list(client.chat(extra={"search": search}, seed=1, stream=True))
        assert whole.choices[0].message.content == joined(chunks, "content") == "The answer is 17"
        assert whole.search["answer"] == "17"
        assert whole.usage.completion_tokens == whole.search["tokens_generated"] > 3
        assert gen.stats().pages_live == 0


def test_metrics_count_what_was_served(client):
    long = [{"role": "user", "content": "x" * 100}]
    usages = [client.chat(long, max_tokens=7, n=2).usage for _ in range(2)]
    hits = [usage.prompt_tokens_details.cached_tokens for usage in usages]
    assert hits[0] == 0 < 96 <= hits[1]
    expected = {
        "generation_tokens_total": 28,
        "prompt_tokens_total": 2 * usages[0].prompt_tokens,
        "prefix_cache_hits_total": hits[1],
        "time_to_first_token_seconds_count": 4,
        "e2e_request_latency_seconds_count": 4,
        "num_requests_running": 0,
        "num_requests_waiting": 0,
        "num_preemptions_total": 0,
        "kv_cache_usage_perc": 0,
    }
    assert {name: client.metric(f"vllm:{name}") for name in expected} == expected


def test_health_follows_the_engine(gen, client):
    assert client.ok("GET", "/health") == {"status": "ok"}
    gen.close()
    assert client.call("GET", "/health")[0] == 503


def test_two_models_mount_in_a_user_s_app(gen, thinker_folder):
    app = FastAPI()
    with rc.Generator(thinker_folder) as other:
        app.mount("/one", create_app(gen))
        app.mount("/two", create_app(other))
        with running(app, "/two") as client:
            assert client.chat().choices[0].message.content == "OK"
            assert client.metric("vllm:generation_tokens_total") == 8
            assert gen.stats().tokens_generated == 0


def test_an_app_s_default_for_the_scope_of_stops_holds(thinker_folder):
    with rc.Generator(thinker_folder) as gen, running(create_app(gen, stop_scope="all")) as client:
        assert not client.chat(stop=" c").choices[0].message.content


@pytest.mark.parametrize(
    "settings", [{"temperature": -1}, {"namespace": "a"}, {"max_token": 1}, {"api_keys": {}}]
)
def test_a_wrong_setting_fails_before_any_request(gen, settings):
    with pytest.raises(rc.ArgumentError, match=next(iter(settings))):
        create_app(gen, **settings)
