"""Tool calls: what the model is shown, what it may write, and how that is read."""

import json

import jsonschema
import pytest
from chat_formats import written
from checkpoints import edit_json, save_reciter
from serving import QUESTION, served

import reasoning_core as rc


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
{% if m.tool_calls | length > 1 %}{{ raise_exception("One call at a time!") }}{% endif %}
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

        prompts, start = [], gen.stream_many
        monkeypatch.setattr(
            gen, "stream_many", lambda ids, **o: prompts.extend(ids) or start(ids, **o)
        )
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


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("strict", [False, True])
def test_two_calls_in_one_turn_go_out_and_come_back(tmp_path, template, strict):
    name = "llama" if template == "bare" else "hermes"
    both = [OSLO, ("flip", {"twice": True})]
    pieces = [written(name, both[:1]), written(name, both).removeprefix(written(name, both[:1]))]
    tools = [one | {"function": one["function"] | {"strict": strict}} for one in TOOLS]
    folder = with_template(save_reciter(tmp_path, pieces), template)
    with rc.Generator(folder) as gen, served(gen) as client:
        message = client.chat(tools=tools).choices[0].message
        assert calls_of(message) == both
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": f"result {number}"}
            for number, call in enumerate(message.tool_calls)
        ]
        again = client.chat([*QUESTION, message, *results], {"return_token_ids": True}, tools=tools)
        shown = gen.detokenize(again.prompt_token_ids)
        places = [shown.index(text) for text in ('"Oslo"}', "true}", "result 0", "result 1")]
        assert places == sorted(places)


@pytest.mark.parametrize("template", TEMPLATES)
def test_only_allowed_tools_are_called_though_all_are_shown(tmp_path, template):
    name = "llama" if template == "bare" else "hermes"
    folder = with_template(save_reciter(tmp_path, [written(name, [OSLO])]), template)
    with rc.Generator(folder) as gen, served(gen) as client:

        def ask(mode, *names):
            listed = [{"type": "function", "function": {"name": name}} for name in names]
            wanted = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": listed}}
            options = {"tool_choice": wanted, "parallel_tool_calls": mode == "auto", "seed": 1}
            reply = client.chat(
                extra={"return_token_ids": True}, tools=TOOLS, max_tokens=200, **options
            )
            assert '"weather"' in gen.detokenize(reply.prompt_token_ids)
            return {name for name, _ in calls_of(reply.choices[0].message)}

        assert ask("auto", "weather") == {"weather"}
        assert ask("required", "flip") == {"flip"}
        assert ask("auto", "flip") <= {"flip"}
        assert ask("auto") == set()


def test_an_answer_is_a_call_or_else_has_the_format(folder):
    with rc.Generator(with_template(folder, "tagged")) as gen, served(gen) as client:
        extra = {"structured_outputs": {"choice": ["yes", "No"]}}
        choices = client.chat(extra=extra, tools=TOOLS, n=32, seed=1, max_tokens=400).choices
    contents = {one.message.content for one in choices if one.finish_reason != "length"}
    assert {"yes", None} <= contents <= {"yes", "No", None}
