"""Thinking markers and landings, as a client sees them, streamed and not."""

import json

import pytest
from checkpoints import edit_json, save_chain, save_reciter
from serving import QUESTION, served
from test_server_tools import tool

import reasoning_core as rc

# Like DeepSeek-R1's, it has no end-of-sequence token after a user's turn.
NO_EOS = (
    "{% for m in messages %}<|a|>{{ m.content }}{% if m.role == 'assistant' %}</s>{% endif %}"
    "{% endfor %}<|b|>{% if think %}<think>\n{% endif %}"
)
NUMBER = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": {"n": 1}}}}


def reply(client, messages=QUESTION, **options):
    """Its reasoning, its content and its one call's arguments, which a stream must give too."""
    options |= {"seed": 1, "max_tokens": 400}
    message = client.chat(messages, **options).choices[0].message
    deltas = [chunk.choices[0].delta for chunk in client.chat(messages, stream=True, **options)]

    def read(parts):
        arguments = "".join(
            one.function.arguments for part in parts for one in part.tool_calls or []
        )
        return (
            "".join(getattr(part, "reasoning", None) or "" for part in parts),
            "".join(part.content or "" for part in parts),
            [json.loads(arguments)] if arguments else [],
        )

    assert read(deltas) == read([message])
    return read([message])


def recited(folder, pieces, messages=QUESTION, template=None, **options):
    save_reciter(folder, pieces)
    if template:
        edit_json(folder / "tokenizer_config.json", chat_template=template)
    with rc.Generator(folder) as gen, served(gen) as client:
        return reply(client, messages, **options)


@pytest.mark.parametrize(
    "pieces",
    [
        ["The `", "<think>", "` tag opens a thought."],
        ["text.split('", "</think>", "')!"],
        ["Use <th", "ink>a</th", "ink> here"],
    ],
)
def test_a_marker_in_an_answer_is_text(tmp_path, pieces):
    assert recited(tmp_path, pieces) == ("", "".join(pieces), [])


def test_the_real_model_repeats_a_marker(smollm):
    sentence = "The `<think>` tag opens a thought."
    output = smollm.chat(f"Repeat this sentence exactly: {sentence}", temperature=0, max_tokens=20)
    assert output.reasoning == ""
    assert sentence in output.text


def test_a_marker_in_a_tool_s_argument_is_text(tmp_path):
    call = """<tool_call>{"name": "run", "arguments": {"code": "drop('<think>a</think>', s)"}}"""
    pieces = ["<think>", "hm", "</think>", call, "</tool_call>"]
    found = recited(tmp_path, pieces, tools=[tool("run", code={"type": "string"})])
    assert found == ("hm", "", [{"code": "drop('<think>a</think>', s)"}])


@pytest.mark.parametrize("has_tokens", [False, True])
@pytest.mark.parametrize("role", ["user", "system", "tool"])
def test_only_what_follows_the_messages_sets_the_phase(tmp_path, has_tokens, role):
    unused = {"never": {"<think>": 0.5, "</think>": 0.5}} if has_tokens else {}
    folder = save_chain(tmp_path, {"": {"It opens.": 1}, **unused})
    edit_json(folder / "tokenizer_config.json", chat_template=NO_EOS)
    asked = [{"role": role, "content": "What does <think> do?"}, *QUESTION]
    with rc.Generator(folder) as gen, served(gen) as client:
        assert reply(client, asked) == ("", "It opens.", [])
        assert json.loads(reply(client, asked, response_format=NUMBER)[1]) == {"n": 1}
        assert gen.generate(gen.tokenize(asked)).text == "It opens."
        (answer,) = gen.tree(QUESTION).root.expand()
        assert answer.append(asked).expand()[0].text == "It opens."
        closing = [{"role": role, "content": "And </think>?"}, *QUESTION]
        opened = gen.chat(closing, chat_template_kwargs={"think": True}, max_tokens=1)
        assert opened.reasoning == "It opens."
        begun = [*asked, {"role": "assistant", "content": "<think>So"}]
        going = gen.chat(begun, chat_template_kwargs={"continue_final_message": True}, max_tokens=1)
        assert going.reasoning == "It opens."


def test_a_thought_that_spells_the_closer_goes_on(tmp_path):
    pieces = ["<think>", "on </th", "ink> tags", "</think>", "OK"]
    assert recited(tmp_path, pieces) == ("on </think> tags", "OK", [])


def test_white_space_after_the_closer_trips_no_stop(tmp_path):
    pieces = ["<think>", "hm", "</think>", "\n\n", "Paris.", "\n\nMore"]
    assert recited(tmp_path, pieces, stop="\n\n") == ("hm", "Paris.", [])


@pytest.mark.parametrize("extra", [None, {"thinking_token_budget": 50}])
def test_a_turn_that_ends_within_its_thought_lands(tmp_path, extra):
    chain = {"": {"<think>": 1}, "<think>": {"It is 42.": 1}}
    chain |= {"never": {"</think>": 1}, "</think>": {"42!": 1}}
    with rc.Generator(save_chain(tmp_path, chain)) as gen, served(gen) as client:
        reasoning, content, _ = reply(client, extra=extra)
    assert reasoning.startswith("It is 42.")
    assert content == "42!"


@pytest.mark.parametrize("closer", [["</th", "ink>"], ["</think", '>{"']])
def test_markers_of_several_tokens_work_under_a_grammar(tmp_path, closer):
    pieces = ["<th", "ink>so", " on", *closer]
    reasoning, content, _ = recited(tmp_path / "a", pieces, response_format=NUMBER)
    assert (reasoning, json.loads(content)) == ("so on", {"n": 1})
    tools = [tool("flip", strict=True, twice={"const": True})]
    found = recited(tmp_path / "b", pieces, tools=tools, tool_choice=tools[0])
    assert found == ("so on", "", [{"twice": True}])
    assert recited(tmp_path / "c", pieces, tools=tools)[0] == "so on"


@pytest.mark.parametrize(("written", "space"), [(r"\n\n", "\n\n"), ("\n", "\n"), ("", "")])
def test_a_landing_has_the_white_space_of_the_model_s_template(tmp_path, written, space):
    folder = save_reciter(tmp_path, ["<think>", "so", " on", "</think>"])
    (folder / "chat_template.jinja").write_text(f"{{{{ '</think>{written}'[:0] }}}}?")
    gen = rc.Generator(folder)
    output = gen.chat("?", thinking=rc.Thinking(1, wrap_up="Done."), max_tokens=40)
    fed = f"Done.\n</think>{space}"
    end = 2 + len(gen.tokenize(fed, continuation=True))
    assert output.raw_text.startswith(f"<think>so{fed}")
    assert [index for index in output.forced_indices if index <= end] == [*range(2, end)]
    assert output.usage.reasoning_tokens == 1


def test_the_default_wrap_up_is_for_the_model_s_own_markers(thinker_folder):
    with rc.Generator(thinker_folder) as gen:

        def thought(*budget, **settings):
            output = gen.chat("?", thinking=rc.Thinking(*budget, **settings))
            assert output.text == "OK"
            return output.reasoning

        assert thought(1).startswith("so\n\nI have to stop")
        assert thought(1, wrap_up="") == thought(1, close="</think>") == "so"
        assert thought(0) == ""
        with pytest.raises(rc.ArgumentError, match="must not hold the closing marker"):
            thought(1, wrap_up="Done.</think>")
