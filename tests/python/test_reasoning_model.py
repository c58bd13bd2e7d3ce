"""A real reasoning model, through OpenAI's client. It is a download of 6 GB."""

import json

import jsonschema
import pytest
from checkpoints import REASONER
from serving import served

import reasoning_core as rc
from reasoning_core import search

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

STOCK = {
    "type": "function",
    "function": {
        "name": "count_in_stock",
        "description": "How many of an item the warehouse has.",
        "parameters": {
            "type": "object",
            "properties": {"item": {"type": "string"}},
            "required": ["item"],
        },
    },
}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def client():
    with (
        rc.Generator(REASONER, weights="int8", kv_cache="1GiB") as gen,
        served(gen, temperature=0) as connected,
    ):
        yield connected


def user(text):
    return [{"role": "user", "content": text}]


def test_it_thinks_lands_and_answers(client):
    question = user("A baker has 3 trays of 12 rolls and sells 17. How many are left?")
    options = {"extra": {"thinking_token_budget": 48}, "max_tokens": 300}
    reply = client.chat(question, **options)
    (choice,) = reply.choices
    assert (choice.finish_reason, choice.thinking_end) == ("stop", "budget")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 48
    assert search.same_answer("19", search.extract_answer(choice.message.content))
    deltas = [chunk.choices[0].delta for chunk in client.chat(question, stream=True, **options)]
    assert "".join(delta.content or "" for delta in deltas) == choice.message.content


def test_it_thinks_calls_a_tool_and_answers_from_the_result(client):
    messages = user("How many lanterns does the warehouse have?")
    (asked,) = client.chat(messages, tools=[STOCK], max_tokens=1000).choices
    assert (asked.finish_reason, asked.thinking_end) == ("tool_calls", "natural")
    assert len(asked.message.reasoning) > 20
    (call,) = asked.message.tool_calls
    assert call.function.name == "count_in_stock"
    assert "lantern" in json.loads(call.function.arguments)["item"].lower()

    messages += [asked.message, {"role": "tool", "tool_call_id": call.id, "content": "731"}]
    (answered,) = client.chat(messages, tools=[STOCK], max_tokens=1000).choices
    assert answered.finish_reason == "stop"
    assert "731" in answered.message.content
    assert "think>" not in answered.message.content


@pytest.mark.parametrize("budget", [-1, 24])
def test_it_gives_a_schema_s_json_after_thinking(client, budget):
    (choice,) = client.chat(
        user("Give the capital of Peru and the number of days in a week, as JSON."),
        response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}},
        extra={"thinking_token_budget": budget},
        max_tokens=1000,
    ).choices
    assert choice.thinking_end == ("natural" if budget < 0 else "budget")
    assert len(choice.message.reasoning) > 20
    answer = json.loads(choice.message.content)
    jsonschema.validate(answer, CITY)
    assert answer == {"city": "Lima", "days": 7}
