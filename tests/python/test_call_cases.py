"""The cases of the canitoolcall package, from the model's tokens to its content and calls."""

import collections
import functools
import itertools
import json
import re

import pytest
from canitoolcall import checks, fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status
from chat_formats import FAMILIES
from parrots import Parrot

from reasoning_core import _options

# Each case goes to the first format whose words are in its family and its model's name.
FORMATS = {
    "qwen3-hermes": "hermes",
    "qwen3-xml": "qwen-xml",
    "GLM-4.5": "glm-4.5",
    "GLM-": "glm-4.7",
    "DeepSeek-V3-0324": "deepseek-v3",
    "DeepSeek-V3.1": "deepseek-v3.1",
    "Kimi-K2": "kimi",
    "gemma4": "gemma-4",
    "gpt-oss": "harmony",
    "Mistral-7B": "mistral-v3",
    "-2506": "mistral-v11",
    "mistralai": "mistral",
    "Llama-3": "llama",
}
NOT_LOADED = ("DeepSeek-V3.2", "DeepSeek-V4", "Kimi-K3", "Llama-4")
EXCEPTIONS = {
    "gpt-oss/vllm-sequential-calls": "<|call|> ends the run, so no model writes what follows it",
    "gpt-oss/vllm-call-then-final": "<|call|> ends the run, so no model writes what follows it",
    "qwen3-xml/llamacpp-q35-call-inside-think": "a call within a thought is only a thought",
    "mistral/llamacpp-ministral3-marker-in-reasoning": "special tokens are left out of `reasoning`",
}


@functools.cache
def cases():
    by_format = collections.defaultdict(list)
    for case in fixtures.load_fixtures():
        about = f"{case.family} {case.models[0]}"
        if not any(name in about for name in NOT_LOADED):
            by_format[next(FORMATS[key] for key in FORMATS if key in about)].append(case)
    return by_format


def script_of(gen, case):
    """The cases spell a marker out where it is text. Its token could end the thought or the run."""
    encode = functools.partial(gen.tokenize, continuation=True)
    if "marker-in-" not in case.id or "llamacpp" in case.id:
        return encode(case.raw_output)
    thoughts = [r"(?<=^\[THINK\]).*?(?=\[/THINK\])", r"(?<=analysis<\|message\|>).*?(?=<\|end\|><)"]
    spelt = "|".join([*thoughts, *map(re.escape, gen.family.eos.split())])
    parts = re.split(f"({spelt})", case.raw_output)
    ways = itertools.cycle([encode, gen._model.tokenizer.encode_plain])
    return [token for part, way in zip(parts, ways, strict=False) for token in way(part)]


def joined(reasoning, pieces):
    """What a client makes of a stream. It runs a call only if its arguments are complete."""
    calls = collections.defaultdict(lambda: ["", ""])
    for _, deltas in pieces:
        for delta in deltas:
            calls[delta.index][0] += delta.name or ""
            calls[delta.index][1] += delta.arguments
    complete = [ParsedToolCall(*call) for call in calls.values() if is_json(call[1])]
    content = "".join(text for text, _ in pieces)
    return ParseResult(content, reasoning, tuple(complete)), len(calls) - len(complete)


def is_json(text):
    try:
        return json.loads(text) is not None
    except ValueError:
        return False


def observe(gen, case, family, step):
    """Returns what was read, whole and in pieces, and whether a stream began a broken call."""
    reference = next(one for one in family.reference_models if one.repo == case.models[0])
    turn = case.generation_prompt or reference.default_generation_prompt
    script = script_of(gen, case)
    prompt = gen.will_say(script).prompt_for(gen.tokenize(turn, continuation=True))
    options = {"tools": list(case.tools)}
    run = gen.stream(prompt, max_tokens=len(script), **options)
    deltas, result = list(run), run.result()
    assert result.token_ids == script[: len(result.token_ids)], (case.id, result.raw_text)
    calls = [ParsedToolCall(one.name, json.dumps(one.arguments)) for one in result.tool_calls]
    streams = {"token": [(one.text, one.tool_calls) for one in deltas]}
    # The model's tokens are bytes, so the core has had every cut. Now the reader gets each one.
    if calling := _options.calling(gen._model, options):
        text, shown, _ = run._handle.output()["markup"]
        splits = {
            "rand:0:1": range(len(text)),
            **{f"rand:{at}:2": [at] for at in range(1, len(text), step)},
        }
        for name, cuts in splits.items():
            reader, edges = calling.reader(0), list(zip([0, *cuts], [*cuts, None], strict=True))
            streams[name] = [
                reader.read((text[a:b], shown[a:b], False), b is None) for a, b in edges
            ]
    reasoning = "".join(one.reasoning for one in deltas)
    read = {name: joined(reasoning, pieces) for name, pieces in streams.items()}
    whole = ParseResult(result.text, result.reasoning, tuple(calls))
    assert all(checks.compare(whole, one) == Status.PASS for one, _ in read.values()), case.id
    kept = {name: read[name][0] for name in list(read)[:2]}
    return Observation(whole, kept), any(broken for _, broken in read.values())


@pytest.mark.parametrize("name", dict.fromkeys(FORMATS.values()))
@pytest.mark.parametrize("step", [37, pytest.param(1, marks=pytest.mark.slow)])
def test_the_cases_pass_whole_and_cut_anywhere(tmp_path, name, step):
    """Each is read a character at a time, and also in two parts that are cut at every `step`."""
    families, counts, failed = fixtures.load_families(), collections.Counter(), {}
    longest = max(len(case.raw_output.encode()) for case in cases()[name])
    with Parrot(tmp_path, FAMILIES[name], longest + 128) as gen:
        for case in cases()[name]:
            observation, began_broken_call = observe(gen, case, families[case.family], step)
            rows = checks.run_checks(case, families[case.family], observation)
            status = checks.case_status(rows)
            counts.update([status.value] + ["began a broken call"] * began_broken_call)
            assert not began_broken_call or case.expected_error or "truncated" in case.tags, case.id
            if status not in (Status.PASS, Status.SOFT_PASS):
                failed[case.id] = next(row.detail for row in rows if row.status == status)
    print(name, dict(counts))
    assert set(failed) == {case.id for case in cases()[name]} & set(EXCEPTIONS), failed
