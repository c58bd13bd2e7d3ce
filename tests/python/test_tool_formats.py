"""Thinking and tool calls in each family's format, through the library."""

import dataclasses
import json
from pathlib import Path

import jsonschema
import pytest
from chat_formats import FAMILIES, calls_of, templates, written
from checkpoints import TOKENIZER_SIZE, edit_json, random_model, save
from parrots import Parrot
from transformers.utils.chat_parsing import parse_response

import reasoning_core as rc
from reasoning_core._tools import format as formats

QUESTION = [{"role": "user", "content": "What now?"}]
TEMPLATES = templates()


def tool(name, strict=False, required=None, **properties):
    parameters = {"type": "object", "properties": properties, "additionalProperties": False}
    parameters["required"] = list(properties) if required is None else required
    function = {"name": name, "description": "d", "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


TOOLS = [
    tool("write-file", path={"type": "string"}, text={"type": "string"}),
    tool("wait", loud={"type": "boolean"}, seconds={"type": "integer"}),
]
WRITE = ("write-file", {"path": "007", "text": '  é "a" \\ <b>\n\tc\n'})
WAIT = ("wait", {"loud": True, "seconds": 3})


def calls_for(name):
    """A Harmony turn ends at its first call."""
    return [WRITE] if name == "harmony" else [WRITE, WAIT]


def shared_length(one, other):
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def turn_of(gen, body):
    """The text of a turn that thinks first, given what the template has written of it."""
    gen.tokenize(QUESTION, chat_template_kwargs={"enable_thinking": True})
    opener = gen.family.thought.partition("{}")[0]
    thought = gen.family.thought.format("So I call.")
    begun = next(one for one in (opener, opener.strip(), "") if gen.prompts[-1].endswith(one))
    return thought.removeprefix(begun) + body + gen.family.eos.split()[0]


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_conversation_is_read_back_and_continued_with_nothing_lost(tmp_path, template):
    name, family = TEMPLATES[template]
    options = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}, "seed": 1}
    with Parrot(tmp_path, family) as gen:
        assert (
            gen._model._chat_template.tools.format.syntax.call
            is formats.known_formats()[name].syntax.call
        )
        said = turn_of(gen, written(name, calls_for(name)))
        reply = gen.will_say(said).chat(QUESTION, **options)
        first = gen.prompts[-1]
        assert all(one["function"]["name"] in first for one in TOOLS)
        assert (reply.reasoning.strip(), reply.text) == ("So I call.", "")
        assert (calls_of(reply), reply.finish_reason) == (calls_for(name), "eos")

        results = [call.result(f"result {at}") for at, call in enumerate(reply.tool_calls)]
        gen.keep_start()
        again = gen.chat([*QUESTION, reply.message, *results[::-1]], max_tokens=1, **options)
        second = gen.prompts[-1]
        places = [second.index(result["content"]) for result in results]
        assert places == sorted(places)
        reader = rc._options.calling(gen._model, options)
        turn = second[shared_length(first, second) : places[0]]
        assert "So I call." in turn or "deepseek-ai" in template
        start = turn.index('{"name"') if name == "llama" else 0
        _, read = reader.read(0, (turn[start:], bytes(len(turn) - start), True))
        assert [(call.name, call.arguments) for call in read] == calls_for(name)

        # The engine reuses all that the two prompts share. If the template can write the turn as
        # the model did, that is all of it.
        wrote, asked = (gen.tokenize(text, continuation=True) for text in (first + said, second))
        shared = shared_length(wrote, asked)
        unshared = again.usage.prompt_tokens - again.usage.cached_tokens
        assert unshared <= len(asked) - shared + 1
        print(template, repr(gen.detokenize(wrote[shared:])[:60]))
        if template in FAMILIES and name != "harmony":
            assert shared >= len(wrote) - 1

        with gen.will_say(said).tree(QUESTION, **options) as tree:
            (node,) = tree.root.expand()
            assert calls_of(node) == calls_for(name)
            results = [call.result(f"result {at}") for at, call in enumerate(node.tool_calls)]
            appended = node.append(results)
        assert appended.tool_calls == []
        if template == "kimi":  # It numbers calls along the path, where the script has two more.
            second = second.replace("file:0", "file:2").replace("wait:1", "wait:3")
        assert second.endswith(appended.raw_text)
        assert all(result["content"] in appended.raw_text for result in results)
        assert WRITE[0] not in appended.raw_text.replace(f".{WRITE[0]}", "").replace(
            f":{WRITE[0]}", ""
        )


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_history_with_two_calls_and_words_loses_nothing(folder, template):
    _, family = TEMPLATES[template]
    calls = [
        {"id": f"call_{name}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for name, arguments in (("write-file", {"path": "p1", "text": "t2"}), WAIT)
    ]
    messages = [
        *QUESTION,
        {"role": "assistant", "reasoning": "Hm.", "content": "Let me.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_wait", "content": "second result"},
        {"role": "tool", "tool_call_id": "call_write-file", "content": "first result"},
    ]
    with random_generator(folder, family) as gen:
        text = gen.detokenize(gen.tokenize(messages, tools=TOOLS)).partition("What now?")[2]
    for parts in (
        ("Let me.", "p1", "first result", "second result"),
        ("t2", "seconds", "second r"),
    ):
        places = [text.index(part) for part in parts]
        assert places == sorted(places), text
    assert "Hm." in text or "deepseek-ai" in template


def random_generator(folder, family):
    save(random_model(vocab_size=TOKENIZER_SIZE + 32), folder)
    return rc.Generator(family.write_files(folder), threads=1)


SHORT = {"type": "string", "maxLength": 3}
STRICT = [
    tool(
        "get",
        True,
        [],
        unit={"enum": ["c", "f", 1]},
        days={"type": "integer", "minimum": 1, "maximum": 9},
    ),
    tool("get_all", True),
    tool(
        "plan",
        True,
        ["day", "steps"],
        code={"type": "string", "pattern": "^[a-c/]{2}$"},
        day={"type": "string", "format": "date"},
        note={"anyOf": [SHORT, {"type": "null"}]},
        steps={"type": "array", "items": {"$ref": "#/$defs/step"}, "minItems": 1, "maxItems": 2},
    ),
]
STRICT[2]["function"]["parameters"]["$defs"] = {
    "step": tool("", done={"type": "boolean"}, what=SHORT)["function"]["parameters"]
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_required_call_is_valid_even_from_a_random_model(folder, name):
    schemas = {one["function"]["name"]: one["function"]["parameters"] for one in STRICT}
    with random_generator(folder, FAMILIES[name]) as gen:
        options = {"tools": STRICT, "seed": 1, "temperature": 4, "thinking": rc.Thinking(budget=0)}
        options |= {"max_tokens": 2000, "governors": []}
        for choice, is_parallel in (
            ("required", False),
            ({"name": "plan"}, True),
            ("required", True),
        ):
            replies = gen.generate_many(
                [QUESTION] * 12, tool_choice=choice, parallel_tool_calls=is_parallel, **options
            )
            for reply in replies:
                assert (reply.finish_reason, reply.text) == ("eos", ""), reply.raw_text
                assert len(reply.tool_calls) == 1 or (choice == "required" and is_parallel)
                assert reply.tool_calls
                for call in reply.tool_calls:
                    jsonschema.validate(call.arguments, schemas[call.name])
            called = {call.name for reply in replies for call in reply.tool_calls}
            assert called == {"plan"} if isinstance(choice, dict) else len(called) > 1


@pytest.fixture(scope="module", params=FAMILIES)
def parrot(request, tmp_path_factory):
    with Parrot(tmp_path_factory.mktemp("parrot"), FAMILIES[request.param], 1400) as gen:
        gen.name = request.param
        yield gen


def answer_of(gen, text):
    return turn_of(gen, gen.family.answer.format(text))


def test_a_strict_tool_leaves_the_model_its_own_call_or_answer(parrot):
    tools = [one | {"function": one["function"] | {"strict": True}} for one in TOOLS]
    calls = calls_for(parrot.name)
    said = turn_of(parrot, written(parrot.name, calls))
    for choice in ("auto", "required"):
        reply = parrot.will_say(said).chat(QUESTION, tools=tools, tool_choice=choice)
        assert (reply.raw_text, calls_of(reply)) == (said, calls)
    # Granite writes no tags around its answer when it has tools.
    said = answer_of(parrot, "No <b>call</b>.").replace("<response>", "").replace("</response>", "")
    reply = parrot.will_say(said).chat(QUESTION, tools=tools)
    assert (reply.text.strip(), reply.tool_calls) == ("No <b>call</b>.", [])


def test_the_answer_has_none_of_the_format_around_it(parrot):
    text = "An assistant's final <response>a</response> word."
    run = parrot.will_say(answer_of(parrot, text)).stream(
        QUESTION, stop=["<|"] * ("|" in parrot.family.answer)
    )
    assert "".join(delta.text for delta in run) == run.result().text
    assert (run.result().reasoning.strip(), run.result().text.strip()) == ("So I call.", text)


def test_budgets_and_schemas_work_in_each_format(parrot):
    """After a landing the script is out of step, so only the grammar can make the answer right."""
    opener = parrot.family.thought.partition("{}")[0]
    options = {"thinking": rc.Thinking(budget=5, wrap_up="!"), "max_tokens": 200}
    parrot.will_say(opener + "abcdefghij" * 3)
    reply = parrot.chat(QUESTION, json_schema={"const": {"n": 1}}, **options)
    assert (reply.thinking_end, reply.usage.reasoning_tokens) == ("budget", 5)
    assert json.loads(reply.text) == {"n": 1}
    reply = parrot.chat(QUESTION, tools=None, grammar='start: "yes"', **options)
    assert reply.text == "yes"
    if parrot.name == "harmony":
        assert reply.raw_text.startswith(
            parrot.family.thought.format("abcde!\n") + parrot.family.answer.format("yes")
        )
    landing = dataclasses.replace(options["thinking"], lead_in="It is")
    reply = parrot.chat(QUESTION, thinking=landing, max_tokens=120)
    assert reply.text.startswith("It is")
    assert parrot.family.answer.partition("{}")[0] + "It is" in reply.raw_text


def test_a_call_may_begin_in_one_node_and_end_in_its_child(parrot):
    call = ("write-file", {"path": "a", "text": "word " * 9 + "end of it " + "word " * 9})
    said = turn_of(parrot, written(parrot.name, [call]))
    with parrot.will_say(said).tree(QUESTION, tools=TOOLS) as tree:
        (begun,) = tree.root.expand(stop="end of it")
        assert (begun.text, begun.tool_calls) == ("", [])
        run = begun.start()
        pieces = [piece for delta in run for piece in delta.tool_calls]
        (whole,) = run.result().tool_calls
    assert (pieces[0].id, pieces[0].name) == (whole.id, whole.name)
    assert run.result().text == ""
    assert json.loads("".join(piece.arguments for piece in pieces)) == whole.arguments == call[1]


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    with Parrot(tmp_path_factory.mktemp("harmony"), FAMILIES["harmony"], 1024) as gen:
        yield gen


THOUGHT, FINAL = FAMILIES["harmony"].thought, FAMILIES["harmony"].answer


def test_harmony_s_thoughts_are_thinking_wherever_they_come(harmony):
    preamble = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
    said = THOUGHT.format("a") + preamble + THOUGHT.format("b") + FINAL.format(" Done.<|return|>")
    reply = harmony.will_say(said).chat(QUESTION, stop=["assistant", "final"])
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("ab", "One moment. Done.", "eos")


def test_harmony_may_say_something_before_an_enforced_call(harmony):
    preamble = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
    harmony.will_say(THOUGHT.format("a") + preamble + written("harmony", [WAIT]) + "<|call|>")
    reply = harmony.chat(QUESTION, tools=TOOLS, parallel_tool_calls=False)
    assert (reply.text, calls_of(reply)) == ("One moment.", [WAIT])


def test_a_call_of_an_unlisted_tool_is_content_with_its_name(harmony):
    said = written("harmony", [("typo", {})])
    assert harmony.will_say(f"{said}<|call|>").chat(QUESTION, tools=TOOLS).text == said
    with pytest.raises(rc.ArgumentError, match="cannot call a tool named 'a b'"):
        harmony.chat(QUESTION, tools=[tool("a b")])


def test_harmony_s_call_on_the_analysis_channel_is_no_thought(harmony):
    said = ' to=functions.wait<|channel|>analysis<|message|>{"seconds": 1}<|call|>'
    reply = harmony.will_say(said).chat(QUESTION, tools=TOOLS)
    assert (reply.reasoning, calls_of(reply)) == ("", [("wait", {"seconds": 1})])


def test_a_schema_gets_harmony_s_header_without_a_thought_too(harmony, tmp_path):
    with harmony.will_say(FINAL.format("x")).tree(QUESTION, grammar='start: "yes"') as tree:
        (begun,) = tree.root.expand(max_tokens=3)
        tree.save(tmp_path / "tree")
    (node,) = harmony.load_tree(tmp_path / "tree").nodes[-1].expand()
    assert (begun.raw_text + node.raw_text).startswith(FINAL.format("yes"))
    assert node.path_answer == "yes"


def test_harmony_answers_after_it_reopens_a_landed_thought(harmony):
    said = THOUGHT.format("ab") + THOUGHT.format("c" * 50)
    options = {"thinking": rc.Thinking(budget=1, wrap_up=""), "max_tokens": 70}
    reply = harmony.will_say(said.replace("b<|end|>", "b")).chat(QUESTION, **options)
    assert reply.reasoning == "a"
    assert FINAL.format("c") in reply.raw_text


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_granite_s_other_tag_starts_an_enforced_call_too(tmp_path, choice):
    said = written("granite-3", [WAIT]).replace("<|tool_call|>", "<tool_call>") + "</s>"
    with Parrot(tmp_path, FAMILIES["granite-3"], 1024) as gen:
        reply = gen.will_say(said).chat(
            QUESTION, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False
        )
    assert (reply.raw_text, calls_of(reply)) == (said, [WAIT])


def test_a_special_token_that_is_spelt_out_opens_no_call(tmp_path):
    text = written("mistral", [WAIT])
    with Parrot(tmp_path, FAMILIES["mistral"], 1024) as gen:
        spelt = [*gen._model.tokenizer.encode_plain(text), 2]
        reply = gen.will_say(spelt).chat(QUESTION, tools=TOOLS)
    assert (reply.text, reply.tool_calls) == (text, [])


OWN = {
    "start_anchor": "assistant\n",
    "fields": {
        "thinking": {"open_pattern": r"\s*<<hm\|", "close": "|mh>>"},
        "content": {"open": "<say>", "close": "</say>"},
        "tool_calls": {
            "open_pattern": r"<do (?P<tool>[\w-]+)>",
            "close": "</do>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</(?P=key)>"},
            "transform": {"function": {"name": "{tool}", "arguments": "{content}"}},
        },
    },
}


def with_own_template(folder, own, name=None):
    class Own(type(FAMILIES["hermes"])):
        def write_files(self, folder):
            edit_json(super().write_files(folder) / "tokenizer_config.json", response_template=own)
            return folder

    family = FAMILIES[name or "nemotron"]
    template = family.template.replace("<TOOLCALL>", "")
    return Parrot(folder, Own(**dataclasses.asdict(family) | {"template": template}), 1024)


def test_a_checkpoint_s_own_response_template_is_followed(tmp_path):
    with with_own_template(tmp_path, OWN) as gen:
        reply = gen.will_say("<<hm|so|mh>><say>Yes.</say></s>").chat(QUESTION)
        assert (reply.reasoning, reply.text) == ("so", "Yes.")
        assert gen.will_say("<say>No.</say></s>").chat(QUESTION).text == "No."
        said = "<do wait><loud>true</loud><seconds>3</seconds></do></s>"
        assert calls_of(gen.will_say(said).chat(QUESTION, tools=TOOLS)) == [WAIT]
        with pytest.raises(rc.ArgumentError, match="cannot be enforced"):
            gen.chat(QUESTION, tools=TOOLS, tool_choice="required")


def test_an_own_template_of_a_known_format_gets_its_grammar_and_its_names(tmp_path):
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

    with with_own_template(tmp_path, _RESPONSE_TEMPLATE_FALLBACKS["gemma4",], "gemma-4") as gen:
        gen.will_say(turn_of(gen, written("gemma-4", [WRITE])))
        assert calls_of(gen.chat(QUESTION, tools=TOOLS, tool_choice="required")) == [WRITE]


@pytest.mark.parametrize(
    "change",
    [
        {"content": "kv-lines"},
        {"open_pattern": "("},
        {"content_args": {"tag_pattern": "x"}},
        {"close": 3},
    ],
)
def test_an_own_template_that_cannot_be_used_says_why(tmp_path, change):
    own = OWN | {"fields": {"tool_calls": OWN["fields"]["tool_calls"] | change}}
    with with_own_template(tmp_path, own) as gen:
        assert gen.will_say("Hi.</s>").chat(QUESTION).text == "Hi."
        with pytest.raises(rc.ModelError, match="response_template"):
            gen.chat(QUESTION, tools=TOOLS)


@pytest.mark.parametrize("name", sorted(set(FAMILIES) - {"olmo-3"}))
def test_transformers_reads_our_response_templates(name):
    """Its Python calls need brackets around them, which Olmo does not write."""
    path = Path(formats.__file__).with_name("formats") / f"{name}.json"
    template = json.loads(path.read_text(encoding="utf-8"))["response_template"]
    message = parse_response(written(name, [WAIT]), template, prefix="", tools=TOOLS)
    assert [tuple(call["function"].values()) for call in message["tool_calls"]] == [WAIT]


def test_a_vote_is_over_the_calls(parrot):
    parrot.will_say(turn_of(parrot, written(parrot.name, [WAIT])))
    found = rc.search.Search(parrot, QUESTION, tools=TOOLS).run(rc.search.Vote(n=2))
    assert json.loads(found.answer) == {"tool_calls": [{"name": "wait", "arguments": WAIT[1]}]}
    assert calls_of(found.path[-1]) == [WAIT]
