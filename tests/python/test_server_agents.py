"""The Responses and Messages APIs, through OpenAI's and Anthropic's own clients."""

import json
import logging
import time

import anthropic
import openai
import pydantic
import pytest
from chat_formats import FAMILIES, written
from parrots import Parrot
from serving import eventually, served
from test_tool_formats import QUESTION, TOOLS, WAIT, WRITE

import reasoning_core as rc
from reasoning_core.server import Limits

FUNCTIONS = [{"type": "function", **one["function"]} for one in TOOLS]
ANTHROPIC_TOOLS = [{"name": one["name"], "input_schema": one["parameters"]} for one in FUNCTIONS]
THOUGHT = "<think>\nSo I call.\n</think>\n\n"
CALLS = f"{THOUGHT}Let me.{written('qwen-xml', [WRITE, WAIT])}<|im_end|>"
ANSWER = f"{THOUGHT}It is done. Bye.<|im_end|>"
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    with Parrot(tmp_path_factory.mktemp("parrot"), FAMILIES["qwen-xml"], 1600) as gen:
        yield gen


@pytest.fixture(scope="module")
def client(parrot):
    with served(parrot) as client:
        yield client


def checked(kind, data):
    """The clients build their objects without checking them, so this checks each one strictly."""
    return pydantic.TypeAdapter(kind).validate_json(json.dumps(data), strict=True)


def events_of(client, path, body):
    status, text = client.call("POST", path, body | {"stream": True})
    assert status == 200, text
    blocks = [block.split("\n") for block in text.strip().split("\n\n") if block[0] != ":"]
    events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event['type']}" for event in events]
    return events


def respond(client, stream=False, **options):
    options = {"model": "default", "input": "What now?"} | options
    if not stream:
        raw = client.openai.responses.with_raw_response.create(**options)
        return checked(openai.types.responses.Response, raw.http_response.json())
    body = options | options.get("extra_body", {})
    body.pop("extra_body", None)
    events = events_of(client, "/v1/responses", json.loads(json.dumps(body, default=dump)))
    typed = [checked(openai.types.responses.ResponseStreamEvent, event) for event in events]
    assert [event.sequence_number for event in typed] == list(range(len(typed)))
    response = typed[-1].response
    for index, item in enumerate(response.output):
        own = [event for event in typed if getattr(event, "output_index", None) == index]
        whole = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in own if event.type.endswith("delta")) == whole
        assert (own[0].type, own[-1].item) == ("response.output_item.added", item)
    with client.openai.responses.stream(**options) as pieces:
        *_, last = pieces
    # Whether a call that breaks off had begun to stream depends on the timing.
    kinds = [
        [item.type for item in one.output if item.status == "completed"]
        for one in (last.response, response)
    ]
    assert kinds[0] == kinds[1]
    return response


def dump(item):
    return item.model_dump(exclude_none=True)


def claude(client, key="-"):
    return anthropic.Anthropic(base_url=client.url, api_key=key, max_retries=0)


def message(client, stream=False, **options):
    options = {"model": "default", "messages": QUESTION, "max_tokens": 1000} | options
    if not stream:
        raw = claude(client).messages.with_raw_response.create(**options)
        return checked(anthropic.types.Message, raw.http_response.json())
    body = options | options.get("extra_body", {})
    body.pop("extra_body", None)
    for event in events_of(client, "/v1/messages", json.loads(json.dumps(body, default=dump))):
        checked(anthropic.types.RawMessageStreamEvent, event)
    with claude(client).messages.stream(**options) as pieces:
        return pieces.get_final_message()


def assert_turn_is_repeated(parrot):
    """The second prompt has all that the model wrote, to the letter, and then the results."""
    prompt = parrot.prompts[-1]
    assert CALLS in prompt
    assert prompt.index(CALLS) < prompt.index("result 0") < prompt.index("result 1")


@both_ways
@pytest.mark.parametrize("way", ["items", "encrypted", "references", "previous"])
def test_a_response_s_calls_go_out_and_their_results_come_back(parrot, client, stream, way):
    parrot.will_say(CALLS)
    options = {"tools": FUNCTIONS, "include": ["reasoning.encrypted_content"]}
    first = respond(client, stream, instructions="Be brief.", **options)
    thought, words, *calls = first.output
    assert (thought.content[0].text, words.content[0].text) == ("\nSo I call.\n", "\n\nLet me.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [WRITE, WAIT]
    assert (first.status, first.usage.output_tokens_details.reasoning_tokens) == ("completed", 12)
    assert "Be brief." in parrot.prompts[-1]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"result {number}"}
        for number, call in enumerate(calls)
    ]
    earlier = {
        "items": [dump(item) | {"encrypted_content": None} for item in first.output],
        "encrypted": [dump(thought) | {"content": None}, words, *calls],
        "references": [{"id": item.id} for item in first.output],
    }
    parrot.will_say(ANSWER)
    if way == "previous":
        second = respond(client, stream, input=results, previous_response_id=first.id, **options)
    else:
        second = respond(client, stream, input=[*QUESTION, *earlier[way], *results], **options)
    assert second.output_text == "\n\nIt is done. Bye."
    assert_turn_is_repeated(parrot)
    assert "Be brief." not in parrot.prompts[-1]


@both_ways
def test_a_message_s_calls_go_out_and_their_results_come_back(parrot, client, stream):
    parrot.will_say(CALLS)
    options = {"tools": ANTHROPIC_TOOLS, "system": [{"type": "text", "text": "Be brief."}]}
    first = message(client, stream, **options)
    thought, words, *calls = first.content
    assert (thought.thinking, words.text) == ("\nSo I call.\n", "\n\nLet me.")
    assert [(call.name, call.input) for call in calls] == [WRITE, WAIT]
    assert (first.stop_reason, bool(thought.signature)) == ("tool_use", True)
    results = [
        {
            "type": "tool_result",
            "tool_use_id": call.id,
            "content": f"result {at}",
            "is_error": at > 0,
        }
        for at, call in enumerate(calls)
    ]
    said = {"role": "assistant", "content": first.content}
    messages = [*QUESTION, said, {"role": "user", "content": results}]
    parrot.will_say(ANSWER)
    second = message(client, stream, messages=messages, stop_sequences=["x", " Bye"], **options)
    assert (second.content[1].text, second.stop_sequence) == ("\n\nIt is done.", " Bye")
    assert_turn_is_repeated(parrot)
    assert "Error: result 1" in parrot.prompts[-1]
    count = claude(client).messages.count_tokens(model="default", messages=messages, **options)
    assert count.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens


@both_ways
def test_a_call_that_a_limit_cuts_off_cannot_pass_for_a_whole_one(parrot, client, stream):
    most = len(parrot.tokenize(CALLS.partition("<b>")[0], continuation=True))
    parrot.will_say(CALLS)
    response = respond(client, stream, tools=FUNCTIONS, max_output_tokens=most)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert all(item.status == "incomplete" for item in response.output[2:])
    reply = message(client, stream, tools=ANTHROPIC_TOOLS, max_tokens=most)
    assert reply.stop_reason == "max_tokens"
    assert stream or (len(response.output), len(reply.content)) == (2, 2)


def test_a_long_argument_streams_in_each_api_and_a_broken_one_is_marked(tmp_path):
    call = written("hermes", [("write-file", {"text": "word " * 400})])
    with Parrot(tmp_path, FAMILIES["hermes"], 3000) as gen, served(gen) as client:
        gen.will_say(f"{call}<|im_end|>")
        chunks = client.chat(QUESTION, tools=TOOLS, stream=True)
        pieces = [one for chunk in chunks for one in chunk.choices[0].delta.tool_calls or ()]
        assert len(pieces) > 2
        assert [bool(one.id) for one in pieces] == [True] + [False] * (len(pieces) - 1)
        assert json.loads("".join(one.function.arguments for one in pieces))["text"][:4] == "word"
        body = {"messages": QUESTION, "tools": ANTHROPIC_TOOLS}
        assert len(events_of(client, "/v1/messages", body)) > 8

        gen.will_say(call.replace('"}}', '"!') + "<|im_end|>")
        assert respond(client, True, tools=FUNCTIONS).output[0].status == "incomplete"
        assert events_of(client, "/v1/messages", body)[-1]["error"]["type"] == "api_error"
        assert (
            message(client, tools=ANTHROPIC_TOOLS, max_tokens=3000)
            .content[0]
            .text.startswith("<tool_call>")
        )


class Sum(pydantic.BaseModel):
    ok: bool


def test_formats_budgets_and_choices_reach_the_engine(parrot, client):
    parrot.will_say(f'{THOUGHT}{{"ok": 7}}')
    assert client.openai.responses.parse(model="default", input="a", text_format=Sum).output_parsed
    parse = claude(client).messages.parse
    assert parse(model="default", messages=QUESTION, max_tokens=99, output_format=Sum).parsed_output
    parrot.will_say(ANSWER)
    assert [
        item.type
        for item in respond(client, reasoning={"effort": "none"}, max_output_tokens=20).output
    ] == ["message"]
    assert message(client, thinking={"type": "disabled"}, max_tokens=20).content[0].type == "text"
    landed = message(client, thinking={"type": "enabled", "budget_tokens": 3}, max_tokens=200)
    assert landed.content[0].thinking.startswith("\nSo\n\nI have to stop")
    parrot.will_say(THOUGHT + written("qwen-xml", [WAIT]).replace("=wait", "=writ"))
    assert (
        respond(client, tools=FUNCTIONS, tool_choice={"type": "function", "name": "wait"})
        .output[-1]
        .name
        == "wait"
    )
    choice = {"type": "tool", "name": "wait"}
    assert message(client, tools=ANTHROPIC_TOOLS, tool_choice=choice).content[-1].name == "wait"
    parrot.will_say(" is so.<|im_end|>")
    reply = message(client, messages=[*QUESTION, {"role": "assistant", "content": "It"}])
    assert (reply.content[0].text, parrot.prompts[-1][-12:]) == (" is so.", "assistant\nIt")


@both_ways
@pytest.mark.parametrize("extra", [{"seed": 5, "top_k": 40}, {"seed": 5, "search": "vote:n=3"}])
def test_seeds_and_searches_give_what_a_chat_gives(gen, extra, stream):
    with served(gen) as client:
        chat = client.chat(QUESTION, extra | {"temperature": 1}, max_tokens=20)
        extra_body = extra | {"temperature": 1}
        response = respond(client, stream, max_output_tokens=20, extra_body=extra_body)
        reply = message(client, stream, max_tokens=20, extra_body=extra_body)
    assert response.output_text == reply.content[0].text == chat.choices[0].message.content
    assert response.usage.total_tokens == chat.usage.total_tokens
    assert getattr(response, "search", None) == getattr(chat, "search", None)


@both_ways
def test_a_search_ends_in_calls(parrot, client, stream):
    parrot.will_say(CALLS)
    response = respond(client, stream, tools=FUNCTIONS, extra_body={"search": "vote:n=2"})
    assert [item.name for item in response.output[2:]] == [WRITE[0], WAIT[0]]


def test_codex_s_tools_are_flattened_or_left_out_and_logged_once(parrot, client, caplog):
    group = {
        "type": "namespace",
        "name": "clock",
        "description": "About time.",
        "tools": FUNCTIONS[1:],
    }
    body = {"input": "a", "tools": [group, {"type": "web_search"}], "store": False}
    body |= {
        "client_metadata": {"a": "b"},
        "reasoning": {"summary": "auto"},
        "prompt_cache_key": "k",
    }
    parrot.will_say(written("qwen-xml", [("clock.wait", WAIT[1])]) + "<|im_end|>")
    with caplog.at_level(logging.WARNING):
        (call,), _ = (client.ok("POST", "/v1/responses", body)["output"] for _ in range(2))
    assert (call["namespace"], call["name"]) == ("clock", "wait")
    assert "web_search" not in parrot.prompts[-1]
    assert caplog.messages == ["requests have a tool of the type web_search, which is left out"]
    patch = {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "+ a line"}
    items = [*QUESTION, {"type": "web_search_call"}, call, patch]
    client.ok("POST", "/v1/responses", body | {"input": items})
    for words in ("<function=clock.wait>", "+ a line", "About time."):
        assert words in parrot.prompts[-1]


def test_stored_responses_belong_to_their_tenant_and_have_limits(gen):
    limits = Limits(responses=2, response_bytes=8000)
    with served(gen, api_keys={"a": "one", "b": "two"}, limits=limits) as server:
        one, other = server.with_key("a"), server.with_key("b")

        def make(client=one, **options):
            return respond(client, max_output_tokens=2, **options)

        def is_kept(response, client=one):
            return client.call("GET", f"/v1/responses/{response.id}")[0] == 200

        first = make()
        assert one.openai.responses.retrieve(first.id).output_text == first.output_text
        assert not is_kept(first, other)
        assert other.call("DELETE", f"/v1/responses/{first.id}")[0] == 404
        for asked in ({"previous_response_id": first.id}, {"input": [{"id": first.output[0].id}]}):
            with pytest.raises(openai.NotFoundError):
                make(other, **asked)
        assert not is_kept(make(store=False))
        assert make(input="x" * 7500).store is False
        second, _ = make(), [make(other) for _ in range(3)]
        assert is_kept(first)
        third = make()
        assert [is_kept(one) for one in (first, second, third)] == [True, False, True]
        make(input="x" * 6500)
        assert not is_kept(first)
        assert not is_kept(third)
        one.openai.responses.delete((last := make()).id)
        assert not is_kept(last)
        assert claude(server, "a").messages.count_tokens(model="default", messages=QUESTION)
        with pytest.raises(anthropic.AuthenticationError) as refused:
            claude(server, "c").messages.count_tokens(model="default", messages=QUESTION)
        assert refused.value.body["error"]["type"] == "authentication_error"


def test_a_stored_response_expires(gen):
    with served(gen, limits=Limits(response_seconds=0.01)) as client:
        path = f"/v1/responses/{respond(client, max_output_tokens=1).id}"
        eventually(lambda: time.sleep(0.05) or client.call("GET", path)[0] == 404)


IMAGE = {"type": "image", "source": {}}


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"model": "other"}, 404, "only the model"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "reads only text"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, 400, "'document'"),
        ({"messages": [{"role": "user", "content": "x" * 9000}]}, 400, "prompt is too long"),
        ({"tools": [{"input_schema": {}}]}, 400, "name"),
        ({"tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "tool", "name": "x"}}, 400, "names x"),
        ({"mcp_servers": [{}]}, 400, "mcp_servers"),
        ({"maxTokens": 1}, 400, "Did you mean max_tokens"),
    ],
)
@both_ways
def test_errors_have_anthropic_s_shape(gen, change, status, words, stream):
    with served(gen) as client:
        body = {"messages": QUESTION, "max_tokens": 1, "stream": stream} | change
        found, answer = client.call("POST", "/v1/messages", body)
    assert found == status
    assert words in checked(anthropic.types.ErrorResponse, answer).error.message


@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        ({"input": []}, "input", "empty"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "only text"),
        ({"input": [{"type": "computer_call"}]}, "input", "'computer_call'"),
        (
            {"input": [{"type": "reasoning", "encrypted_content": "reasoning-core:?"}]},
            "input",
            "damaged",
        ),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools", "name"),
        ({"tools": FUNCTIONS * 2}, "tools", "same name"),
        (
            {"tool_choice": "required", "tools": [{"type": "web_search"}]},
            "tool_choice",
            "needs tools",
        ),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        ({"background": True}, "background", "False"),
        ({"conversation": "conv_1"}, "conversation", "None"),
    ],
)
def test_errors_of_responses_name_their_field(gen, change, param, words):
    with served(gen) as client:
        status, answer = client.call("POST", "/v1/responses", {"input": "a"} | change)
    assert (status, answer["error"]["param"][: len(param)]) == (400, param)
    assert words in answer["error"]["message"]


def test_an_error_within_a_stream_is_an_event_of_its_api(gen):
    body = {"input": "a", "stream": True, "ignore_eos": True}
    with served(gen) as client:
        response = client.send("POST", "/v1/responses", body).getresponse()
        response.readline()
        gen.close()
        lines = [line for line in response.read().decode().split("\n") if line[:5] == "data:"]
    events = [json.loads(line[5:]) for line in lines[-2:]]
    error, failed = (checked(openai.types.responses.ResponseStreamEvent, one) for one in events)
    assert (error.code, failed.response.status) == ("unavailable", "failed")


def test_an_effort_reaches_the_template_in_a_word_that_it_takes(folder):
    (folder / "chat_template.jinja").write_text(
        "{{ raise_exception('?') if reasoning_effort == 'high' }}"
        "{{ reasoning_effort }} {{ thinking }}"
    )
    with rc.Generator(folder) as gen, served(gen) as client:
        for effort, text in {
            "none": "low False",
            "medium": "medium True",
            "max": "xhigh True",
        }.items():
            body = {"messages": QUESTION, "reasoning_effort": effort}
            assert gen.detokenize(client.ok("POST", "/tokenize", body)["tokens"]) == text
