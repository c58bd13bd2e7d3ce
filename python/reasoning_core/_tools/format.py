"""Loads the known formats of tool calls from `formats/`, and finds the one that a model uses."""

import dataclasses
import functools
import json
from collections.abc import Collection, Sequence
from pathlib import Path

from .._errors import ModelError
from .._results import ToolCall
from . import response_template
from .reader import CallReader
from .response_template import ResponseTemplate
from .syntax import Syntax

SAMPLE = ToolCall("000000000", "probe_7q", {"x": 1})
_FALLBACK = "hermes"


@dataclasses.dataclass(frozen=True)
class CallFormat:
    template: ResponseTemplate
    syntax: Syntax | None
    """This is None if only the checkpoint's own response_template describes the format."""
    clues: Sequence[str] = ()
    """Texts that the source of the chat template has, in a model with this format."""
    tokens: Sequence[str] = ()
    """Added tokens that a model with this format has."""
    is_guess: bool = False
    """This is true if nothing shows that the model was trained on this format."""

    def end_of_calls(
        self, text: str, calls: Sequence[ToolCall], first_index: int = 0
    ) -> int | None:
        """Returns the offset at which the calls end, if the text has them in this format."""
        if self.syntax and (written := self.syntax.write(calls, first_index)) in text:
            return text.index(written) + len(written)
        reader = CallReader(self.template, {call.name: {} for call in calls})
        reader.read((text, bytes(len(text)), True), is_last=True)
        found = [(call.name, call.arguments) for call in reader.calls[: len(calls)]]
        is_same = found == [(call.name, call.arguments) for call in calls]
        return reader.ends[len(calls) - 1] if is_same else None


@functools.cache
def known_formats() -> dict[str, CallFormat]:
    formats = {}
    for path in sorted(Path(__file__).with_name("formats").glob("*.json")):
        data = json.loads(path.read_text(encoding="utf-8"))
        formats[path.stem] = CallFormat(
            response_template.compiled(data["response_template"]),
            Syntax(**data["syntax"]),
            data.get("clues", ()),
            data.get("tokens", ()),
        )
    return formats


def find_format(sample: str, source: str, tokens: Collection[str], own: object) -> CallFormat:
    """Returns a model's format.

    Args:
        sample: What the chat template writes for a turn that makes the call SAMPLE.
        source: The source of the chat template.
        tokens: The model's added tokens.
        own: The checkpoint's response_template, or None.
    """
    known = _from_sample(sample) or _from_clues(source, tokens)
    if not isinstance(own, dict) or "tool_calls" not in dict(own.get("fields") or {}):
        return known or _guess()
    try:
        unknown = CallFormat(response_template.compiled(own), None)
    except ValueError as error:
        if known:
            return known
        raise ModelError(f"cannot use the checkpoint's response_template: {error}") from None
    # If the checkpoint describes a known format, our description is used. It adds the syntax, and
    # also reads names with hyphens, white space around values, and markers within them.
    candidates = [known] if known else known_formats().values()
    return next(
        (one for one in candidates if unknown.end_of_calls(_written(one), [SAMPLE])), unknown
    )


def _guess() -> CallFormat:
    """Returns the format to teach a model that shows none, and so may not know the role "tool"."""
    usual = known_formats()[_FALLBACK]
    assert usual.syntax
    result = "<tool_response>\n$result\n</tool_response>"
    syntax = dataclasses.replace(usual.syntax, result=result, result_role="user")
    return dataclasses.replace(usual, syntax=syntax, is_guess=True)


def _written(known: CallFormat) -> str:
    assert known.syntax
    return known.syntax.write([SAMPLE])


def _from_sample(sample: str) -> CallFormat | None:
    """Prefers a format that writes the sample to the letter, over one that can only read it."""
    formats = known_formats().values()
    exact = [one for one in formats if _written(one) in sample]
    readers = (one for one in formats if one.end_of_calls(sample, [SAMPLE]))
    if exact:
        return max(exact, key=lambda one: len(_written(one)))
    return min(readers, key=lambda one: one is not known_formats()[_FALLBACK], default=None)


def _from_clues(source: str, tokens: Collection[str]) -> CallFormat | None:
    """Returns the most specific format whose clues and tokens the model has."""
    fitting = [
        one
        for one in known_formats().values()
        if (one.clues or one.tokens)
        and all(clue in source for clue in one.clues)
        and all(token in tokens for token in one.tokens)
    ]
    return max(fitting, key=lambda one: len("".join(one.clues)), default=None)
