import os
from pathlib import Path

import jinja2
import pytest
import transformers
from checkpoints import edit_json, save_reciter

import reasoning_core as rc

USER = [{"role": "user", "content": "Is 3 < 4 & é? {{ 1 + 1 }}"}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"b": 2, "a": "<é>"}}}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    *USER,
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\nYes.", "tool_calls": None},
    {"role": "user", "content": "Add."},
    {"role": "assistant", "content": "", "reasoning": "use it", "tool_calls": [CALL]},
    {"role": "tool", "content": "3"},
]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "z < é"}}]
# Uses each thing that transformers adds to Jinja or changes in it.
TEMPLATE = """\
{{ bos_token }}{{ strftime_now("%Y")[:2] }}
{% set state = namespace(count=0) %}
{% if tools is not none %}
    {{ tools | tojson }} {{ tools[0] | tojson(indent=2) }}
{% endif %}
{% for message in messages %}
    {% if message.role == "system" %}{{ message.content }}{% continue %}{% endif %}
    {% set state.count = state.count + 1 %}
    {% generation %}{{ message.reasoning_content }}{{ message.content }}{% endgeneration %}
    {{ eos_token }}{{ message.tool_calls | default("") | map(attribute="function") | list }}
{% endfor %}
{% if add_generation_prompt %}{{ state.count }} {{ enable_thinking | default("unset") }}{% endif %}
"""
# A folder of real models' .jinja files, to compare too.
MORE = os.environ.get("REASONING_CORE_TEST_TEMPLATES")
TEMPLATES = {"own": TEMPLATE} | {
    path.stem: path.read_text() for path in (Path(MORE).glob("*.jinja") if MORE else [])
}


def render(folder, messages=USER, **options):
    return rc.Generator(folder).tree(messages, **options).root.path_text


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("messages", [USER, CONVERSATION])
@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("arguments", [{}, {"enable_thinking": False}])
def test_renders_as_transformers_does(folder, name, messages, tools, arguments):
    (folder / "chat_template.jinja").write_text(TEMPLATES[name])
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    try:
        expected = tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, tokenize=False, **arguments
        )
    except (TypeError, jinja2.TemplateError):
        if name == "own":
            raise
        pytest.skip("transformers refuses these messages under it")
    turn = expected.rpartition("Add.")[2] if messages is CONVERSATION else "add use it 3"
    if (tools and "z < " not in expected) or not all(one in turn for one in ("add", "use it", "3")):
        assert name != "own"
        pytest.skip("we keep the tools, the call, its thought or its result, which it drops")
    assert render(folder, messages, tools=tools, chat_template_kwargs=arguments) == expected


def test_continuing_the_last_message(folder):
    messages = [*USER, {"role": "assistant", "content": "It is"}]
    text = render(folder, messages, chat_template_kwargs={"continue_final_message": True})
    assert text.endswith("<|a|>assistant: It is")


def test_where_the_template_is_found(folder):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert (render(folder), render(folder, tools=TOOLS)) == ("listed", "tools")
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfown\r\nfile\r\n")
    assert render(folder) == "own\nfile"
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tool file")
    assert render(folder, tools=TOOLS) == "tool file"


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        (None, rc.ModelError, "no chat template"),
        ("{% if %}", rc.ModelError, "invalid"),
        ("{{ raise_exception('roles must alternate') }}", rc.ArgumentError, "must alternate"),
        ("{{ messages.__class__.__name__ }}", rc.ArgumentError, "unsafe"),
    ],
)
def test_template_errors(folder, template, error, message):
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    gen = rc.Generator(folder)
    with pytest.raises(error, match=message):
        gen.chat("hi")
    assert gen.generate("hi", max_tokens=1).token_ids


@pytest.mark.parametrize("tools", ["", "{{ messages[0].tools }}", "{{ tools if not messages[1] }}"])
def test_tools_that_the_template_would_drop_are_described(folder, tools):
    edit_json(folder / "tokenizer_config.json", chat_template=tools + "{{ messages }}")
    text = render(folder, CONVERSATION[:2], tools=TOOLS)
    assert all(words in text for words in ("Be brief.", "z < é", "<tool_call>"))


def test_only_a_message_list_is_templated(gen):
    options = {"seed": 3, "max_tokens": 5}
    messages = [{"role": "user", "content": "hi"}]
    assert gen.stream("hi", **options).result().token_ids == gen.generate("hi", **options).token_ids
    assert gen.stream(messages, **options).result().token_ids == gen.chat("hi", **options).token_ids
    with pytest.raises(rc.ArgumentError, match="list of messages"):
        gen.generate("hi", tools=TOOLS)


def test_thinking_and_the_scope_of_stops(tmp_path):
    gen = rc.Generator(save_reciter(tmp_path, ["Q: hm", "</thi", "nk>42 ", "Q: on"]))
    options = {"chat_template_kwargs": {"think": True}, "stop": "Q:"}
    output = gen.chat("?", **options)
    assert (output.reasoning, output.text, output.finish_reason) == ("Q: hm", "42 ", "stop")
    assert (output.raw_text, output.thinking_end) == ("Q: hm</think>42 Q: on", "natural")
    assert output.usage.reasoning_tokens == 1
    assert gen.chat("?", stop_scope="all", **options).raw_text == "Q: hm"
    assert gen.chat("?").text == "Q: hm</think>42 Q: on"

    root = gen.tree([{"role": "user", "content": "?"}], **options).root
    assert root.expand()[0].raw_text == "Q: hm"
    assert root.expand(stop_scope="answer")[0].text == "42 "


def test_a_template_that_needs_a_description_gets_an_empty_one(folder):
    template = (
        "{% for one in tools %}{{ one.function.name + one.function.description }}!{% endfor %}"
    )
    edit_json(
        folder / "tokenizer_config.json", chat_template=template + "{{ messages[0].content }}"
    )
    assert render(folder, tools=[{"name": "add"}]).startswith("add!Is")
