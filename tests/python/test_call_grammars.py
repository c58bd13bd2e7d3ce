"""Strict tools in the formats that are not JSON: valid calls come through, and no others do."""

import jsonschema
import pytest
from chat_formats import FAMILIES, calls_of, written
from parrots import Parrot
from test_tool_formats import QUESTION

import reasoning_core as rc

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


@pytest.fixture(scope="module", params=["qwen-xml", "glm-4.5", "glm-4.7", "minimax", "gemma-4"])
def call(request, tmp_path_factory):
    """Has the model try to make a call, and returns the arguments of those that it made."""
    name = request.param

    def make(parameters, arguments):
        tools = [{"name": "f", "parameters": parameters, "strict": True}]
        gen.will_say(written(name, [("f", arguments)]) + gen.family.eos.split()[0])
        reply = gen.chat(QUESTION, tools=tools, tool_choice="required", max_tokens=400, seed=1)
        return [made for _, made in calls_of(reply)]

    with Parrot(tmp_path_factory.mktemp("parrot"), FAMILIES[name], 1024) as gen:
        yield make


def one(schema, **more):
    named = {"$defs": {"text": TEXT}, "additionalProperties": False}
    return {"properties": {"a": schema}, "required": ["a"], **named, **more}


def kind(word):
    return {"type": "object", "properties": {"k": {"const": word}}, "required": ["k"]}


@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        *[(one(TEXT | {"maxLength": most}), {"a": "<b>hello</b>"}) for most in (255, 100_000)],
        (one(TEXT | {"minLength": 3}), {"a": "hello"}),
        (one(TEXT | {"pattern": "^a|b$"}), {"a": "axe"}),
        (one(TEXT), {"a": "x </parameter> y"}),
        (one(TEXT), {"a": "x\n<parameter=z>\n1</tool_call><tool_call>f<arg_key>z"}),
        (one({"type": "object", "additionalProperties": TEXT}), {"a": {"a.b": "c", "1": "d"}}),
        (one(NUMBER, additionalProperties=TEXT), {"a": 1, "ab": "2"}),
        (one({"oneOf": [kind("x"), kind("y"), NUMBER]}), {"a": {"k": "y"}}),
        ({"anyOf": [one(NUMBER), {"properties": {"id": TEXT}}]}, {"id": "123"}),
    ],
)
def test_a_valid_call_is_made_as_the_model_meant_it(call, parameters, arguments):
    assert call(parameters, arguments) == [arguments]


@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        (one({"anyOf": [NUMBER, {"type": "null"}], "maximum": 5, "minimum": 0}), {"a": 99}),
        (one({"$ref": "#/$defs/text", "maxLength": 2}), {"a": "too long"}),
        (one(TEXT | {"pattern": "^a$|^b$"}), {"a": "ab"}),
        (one({"type": "boolean"}), {"a": "yes"}),
        ({"properties": {"a": False}}, {"a": 1}),
    ],
)
def test_an_invalid_call_becomes_a_valid_one(call, parameters, arguments):
    made = call(parameters, arguments)
    assert made
    for each in made:
        jsonschema.validate(each, parameters)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"oneOf": [NUMBER, {"type": "number"}]}, "oneOf"),
        ({"$ref": "#/nowhere"}, "points nowhere"),
        (TEXT | {"format": "colour"}, "format"),
    ],
)
def test_what_cannot_be_enforced_is_refused(call, schema, words):
    with pytest.raises(rc.ArgumentError, match=words):
        call(one(schema), {"a": 1})
