"""Reading calls from text: odd calls, arguments' types, and properties that hold in each format."""

import json

import pytest
from chat_formats import FAMILIES, written
from hypothesis import given, settings
from hypothesis import strategies as st

from reasoning_core._tools.format import known_formats
from reasoning_core._tools.reader import CallReader
from reasoning_core._tools.scanner import Scanner


def read(name, pieces, parameters=None, ends_turn=True):
    """The content and the calls, after checking that the stream's complete calls are the same."""
    reader = CallReader(known_formats()[name].template, {"f": parameters or {}})
    parts = [reader.read((piece, b"\1" * len(piece), False), False) for piece in pieces]
    parts.append(reader.read(("", b"", ends_turn), True))
    streamed = {}
    for delta in (delta for _, deltas in parts for delta in deltas):
        streamed.setdefault(delta.index, []).append(delta.arguments)
    complete = []
    for arguments in streamed.values():
        try:
            complete.append(json.loads("".join(arguments)))
        except ValueError:
            continue
    assert complete == [call.arguments for call in reader.calls]
    return "".join(content for content, _ in parts), complete


A = {"a": 1}
CALL, BARE = written("hermes", [("f", A)]), written("llama", [("f", A)])


def tagged(arguments):
    return f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", f"Let me look.\n{CALL}\n{CALL}\n", "Let me look.", [A, A]),
        ("hermes", "a < b, <tool and so on ", None, []),
        ("hermes", f"Write <tool_call> first. {CALL}", "Write <tool_call> first.", [A]),
        ("hermes", written("hermes", [("launch", {})]), None, []),
        ("hermes", "<tool_call>[1]</tool_call>", None, []),
        ("hermes", CALL[:-14], None, []),
        *[("hermes", CALL[:-cut], "", [A]) for cut in range(1, 14)],
        ("hermes", tagged(json.dumps(json.dumps(A))), "", [A]),
        ("hermes", tagged('{"a": "x\ny \\d"}'), "", [{"a": "x\ny \\d"}]),
        ("hermes", tagged(r'{"a": "\ud83d\ude00 \ud83d"}'), "", [{"a": "😀 \ufffd"}]),
        *[
            ("hermes", tagged(f'{{"a": {bad}}}'), None, [])
            for bad in ("NaN", "1e999", "01", "[1,]")
        ],
        ("hermes", tagged(json.dumps('{"a": NaN}')), None, []),
        ("hermes", tagged('{"a": ' + "[" * 200 + "]" * 200 + "}"), None, []),
        *[("llama", gap.join([BARE] * 2), "", [A, A]) for gap in ("; ", ";", "\n")],
        ("llama", f"{BARE};", "", [A]),
        ("llama", '{"name": "Ann"}', None, []),
        ("llama", f"So {BARE}", None, []),
        ("glm-4.7", "<tool_call>f is how a call starts</tool_call>", None, []),
        (
            "olmo-3",
            "<function_calls>[f(a='it\\'s'), f()]</function_calls>",
            "",
            [{"a": "it's"}, {}],
        ),
    ],
)
def test_odd_calls_are_read_wherever_the_stream_is_cut(name, text, content, calls):
    expected = (text if content is None else content, calls)
    assert read(name, text) == expected
    for cut in range(0, len(text), 1 + len(text) // 100):
        assert read(name, [text[:cut], text[cut:]]) == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_off_is_never_a_call_with_fewer_arguments(name):
    arguments = {"a": "x y", "b": 12}
    text = written(name, [("f", arguments)])
    for cut in range(len(text)):
        content, calls = read(name, [text[:cut]], ends_turn=False)
        assert calls in ([], [arguments])
        assert "x" not in content.replace("minimax", "")


@pytest.mark.parametrize("name", FAMILIES)
def test_arguments_are_passed_on_while_they_are_written(name):
    parameters = {"properties": {"a": {"type": ["string", "null"]}}}
    reader = CallReader(known_formats()[name].template, {"f": parameters})
    text = written(name, [("f", {"a": "word by word!"})]).partition("!")[0]
    deltas = [one for letter in text for one in reader.read((letter, b"\1", False), False)[1]]
    assert "".join(one.arguments for one in deltas) == '{"a": "word by word'
    assert deltas[-1].arguments == "d"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "true", "true"),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "three", "three"),
        ({"type": "number"}, " 2.5 ", 2.5),
        ({"type": "boolean"}, "False", False),
        ({"enum": [1, 2]}, "2", 2),
        ({"$ref": "#/$defs/list"}, "['a', None]", ["a", None]),
        ({"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "integer"}]}, "4", 4),
        ({"type": "object"}, "{1, 2}", "{1, 2}"),
    ],
)
@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma-4", "olmo-3"])
def test_an_argument_gets_its_schema_s_type(name, schema, text, value):
    named = {"list": {"type": "array"}, "loop": {"$ref": "#/$defs/loop"}}
    parameters = {"properties": {"a": schema}, "$defs": named}
    (call,) = read(name, written(name, [("f", {"a": text})]), parameters)[1]
    assert (call["a"], type(call["a"])) == (value, type(value))


def test_a_bare_number_becomes_the_string_that_the_schema_asks_for():
    parameters = {"properties": {"a": {"type": "string"}}}
    assert read("hermes", CALL, parameters)[1] == [{"a": "1"}]


WORDS = st.lists(st.sampled_from([*' \n\t"\\{}<>é,:', "a", "null", "</", "<tool_call>"])).map(
    "".join
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("kl"), inner),
    max_leaves=4,
)


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=25)
@given(text=WORDS, data=st.lists(VALUES, max_size=2))
def test_what_is_written_is_read_back(name, text, data):
    arguments = {"text": text, "data": data}
    parameters = {"properties": {"text": {"type": "string"}, "data": {"type": "array"}}}
    call = written(name, [("f", arguments)])
    assert read(name, [call], parameters) == read(name, call, parameters) == ("", [arguments])


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=40)
@given(data=st.data())
def test_any_text_reads_the_same_however_it_is_cut(name, data):
    call = written(name, [("f", {"a": "b"})])
    cuts = st.integers(0, len(call))
    part = st.just(call) | st.builds(lambda a, b: call[a:b], cuts, cuts) | WORDS
    parts = data.draw(st.lists(part, max_size=6))
    text, ends_turn = "".join(parts), data.draw(st.booleans())
    whole = read(name, [text], ends_turn=ends_turn)
    assert read(name, parts, ends_turn=ends_turn) == read(name, text, ends_turn=ends_turn) == whole
    if ends_turn and not whole[1] and name != "kimi":  # Kimi's empty section is left out.
        assert whole[0] == text


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("filler", ["x", " ", "\n", '"', "<"])
def test_the_text_that_is_searched_stays_short(name, filler, monkeypatch):
    """That is what makes the time linear in an argument's length."""
    lengths, add = [], Scanner.add
    monkeypatch.setattr(
        Scanner, "add", lambda self, *more: add(self, *more) or lengths.append(len(self.text))
    )
    arguments, parameters = {"a": filler * 6000}, {"properties": {"a": {"type": "string"}}}
    assert read(name, [written(name, [("f", arguments)])], parameters)[1] == [arguments]
    assert max(lengths) < 2000
