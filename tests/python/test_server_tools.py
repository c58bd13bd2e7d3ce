"""Tool calls: what the model is shown, what it may write, and how that is read."""

import json

import jsonschema
import pytest
from checkpoints import edit_json, save_reciter
from hypothesis import given
from hypothesis import strategies as st
from serving import QUESTION, served

import reasoning_core as rc
from reasoning_core.server import _bodies, _tools


def tool(name, strict=False, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    parameters["additionalProperties"] = False
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


TOOLS = [tool("weather", city={"enum": ["Oslo", "Lima"]}), tool("flip", twice={"type": "boolean"})]
OSLO = ("weather", {"city": "Oslo"})
# In the manner of Qwen's and of Llama's.
TEMPLATES = {
    "none": None,
    "tagged": """{% if tools %}{{ tools | tojson }}<tool_call>{"name": N, "arguments": A}{% endif %}
{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}<tool_call>
{{ c.function | tojson }}
</tool_call>{% endfor %}{% endfor %}""",
    "bare": """{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}
{% for c in m.tool_calls %}{"name": "{{ c.function.name }}", "parameters": \
{{ c.function.arguments | tojson }}}{% endfor %}{% endfor %}""",
}


def with_template(folder, name):
    if TEMPLATES[name]:
        edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATES[name])
    return folder


def calls_of(message):
    calls = message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_call_goes_out_and_its_result_comes_back(tmp_path, template, monkeypatch):
    key = "parameters" if template == "bare" else "arguments"
    call = ['{"name": "weather", ', f'"{key}": {{"city": "Oslo"}}}}']
    if template != "bare":
        call = ["<tool_call>", *call, "</tool_call>"]
    folder = with_template(save_reciter(tmp_path, ["<think>", "hm", "</think>", *call]), template)
    with rc.Generator(folder) as gen, served(gen) as client:
        choice = client.chat(tools=TOOLS).choices[0]
        assert (calls_of(choice.message), choice.finish_reason) == ([OSLO], "tool_calls")
        assert (choice.message.content, choice.message.reasoning) == (None, "hm")
        stream = client.openai.chat.completions.stream
        with stream(
            model="default", messages=QUESTION, tools=[tool("weather", True, city={})]
        ) as s:
            streamed = s.get_final_completion().choices[0]
        assert (calls_of(streamed.message), streamed.finish_reason) == ([OSLO], "tool_calls")

        prompts, start = [], gen.stream
        monkeypatch.setattr(gen, "stream", lambda ids, **o: prompts.append(ids) or start(ids, **o))
        result = {
            "role": "tool",
            "tool_call_id": choice.message.tool_calls[0].id,
            "content": "-4 C",
        }
        client.chat([*QUESTION, choice.message, result], tools=TOOLS)
        shown = gen.detokenize(prompts[0])
        assert shown.index('"flip"') < shown.index('{"city": "Oslo"}') < shown.index("-4 C")
        assert not client.chat(tools=TOOLS, tool_choice="none").choices[0].message.tool_calls
        assert "flip" not in gen.detokenize(prompts[1])


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_required_call_is_valid_even_from_a_random_model(folder, template):
    schemas = {one["function"]["name"]: one["function"]["parameters"] for one in TOOLS}
    with rc.Generator(with_template(folder, template)) as gen, served(gen) as client:
        options = {"tools": TOOLS, "n": 16, "seed": 1, "parallel_tool_calls": False}
        named = {"type": "function", "function": {"name": "flip"}}
        for wanted, names in (("required", set(schemas)), (named, {"flip"})):
            choices = client.chat(tool_choice=wanted, **options).choices
            calls = [call for choice in choices for call in calls_of(choice.message)]
            assert len(calls) == 16
            assert {name for name, _ in calls} == names
            for name, arguments in calls:
                jsonschema.validate(arguments, schemas[name])


def read(dialect, pieces):
    reader = _tools.CallReader(dialect, [_bodies.Tool.model_validate(one) for one in TOOLS])
    content = "".join(map(reader.read, pieces)) + reader.read("", last=True)
    calls = [call["function"] for call in reader.calls]
    return content, [(call["name"], json.loads(call["arguments"])) for call in calls]


CALL = _tools.TAGGED.write(*OSLO)
TRICKY = ("weather", {"city": '\\"</tool_call>'})
UNKNOWN = _tools.TAGGED.write("launch", {})


@pytest.mark.parametrize(
    ("dialect", "text", "content", "calls"),
    [
        (_tools.TAGGED, f"Let me look.\n{CALL}\n{CALL}\n", "Let me look.", [OSLO, OSLO]),
        (_tools.TAGGED, _tools.TAGGED.write(*TRICKY), "", [TRICKY]),
        (_tools.TAGGED, "a < b, <tool and so on ", None, []),
        (_tools.TAGGED, UNKNOWN, None, []),
        (_tools.TAGGED, "<tool_call>[1]</tool_call>", None, []),
        (_tools.TAGGED, CALL[:30], None, []),
        *[(_tools.TAGGED, CALL[:-cut], "", [OSLO]) for cut in range(1, 14)],
        (_tools.BARE, _tools.BARE.write(*OSLO), "", [OSLO]),
        (_tools.BARE, '{"name": "Ann"}', None, []),
        (_tools.BARE, "So " + _tools.BARE.write(*OSLO), None, []),
    ],
)
def test_calls_are_read_wherever_the_stream_is_cut(dialect, text, content, calls):
    expected = (text if content is None else content, calls)
    assert read(dialect, text) == expected
    for cut in range(len(text)):
        assert read(dialect, [text[:cut], text[cut:]]) == expected


@given(st.lists(st.sampled_from([CALL, UNKNOWN, "<tool_call>", "</tool_call>", *'a \n"<>\\{'])))
def test_streaming_reads_any_text_as_a_whole_answer_does(parts):
    text = "".join(parts)
    whole = read(_tools.TAGGED, [text])
    assert read(_tools.TAGGED, parts) == read(_tools.TAGGED, text) == whole
    assert whole[1] or whole[0] == text
