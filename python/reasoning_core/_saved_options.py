"""A tree's options and chat messages as JSON, which a saved tree keeps as its note."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from . import _options
from ._governors import AnswerProbe, ConfidenceGovernor, LoopGovernor, Thinking
from ._value_head import ValueHead

# This maps the id of each node that was rendered from a chat to its messages.
MessagesByNode = dict[int, list[dict[str, str]]]
# The core saves the namespace too, but reward models and grammars find it among the options.
_SAVED = _options.RunOptions.__optional_keys__ | {
    "chat_template_kwargs",
    "tools",
    "namespace",
    "cache_salt",
}
# These names are part of the format.
_GOVERNORS = {"loop": LoopGovernor, "confidence": ConfidenceGovernor, "answer_probe": AnswerProbe}


def to_json(options: Mapping[str, Any], messages: MessagesByNode) -> bytes:
    plain = {name: _options.checked(options, name) for name in options if name in _SAVED}
    if "thinking" in plain:
        plain["thinking"] = dataclasses.asdict(plain["thinking"])
    if "governors" in plain:
        plain["governors"] = [_governor_to_json(one) for one in plain["governors"]]
    return json.dumps({"options": plain, "messages": list(messages.items())}).encode()


def from_json(note: bytes) -> dict[str, Any]:
    """Returns no options for a tree that a C++ program saved with a note of its own."""
    try:
        options = dict(json.loads(note)["options"])
        if "logit_bias" in options:
            options["logit_bias"] = dict(options["logit_bias"])
        if "thinking" in options:
            options["thinking"] = Thinking(**options["thinking"])
        if "governors" in options:
            options["governors"] = [_governor_from_json(*one) for one in options["governors"]]
    except (ValueError, TypeError, KeyError, RecursionError):
        return {}
    return _options.given(options, _SAVED)


def messages_from_json(note: bytes) -> MessagesByNode:
    """Returns no messages for a tree of a format before 4, or for one from a C++ program."""
    try:
        return dict(json.loads(note)["messages"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return {}


def _governor_to_json(governor: _options.Governor) -> list[object]:
    if isinstance(governor, ValueHead):
        return ["value_head", governor._to_json()]
    name = next(name for name, kind in _GOVERNORS.items() if isinstance(governor, kind))
    return [name, dataclasses.asdict(governor)]


def _governor_from_json(name: str, stored: dict[str, Any]) -> object:
    if name == "value_head":
        return ValueHead._from_json(stored)
    if name == "answer_probe":
        # A probe that was saved without a certainty counted every answer, and must go on doing so.
        stored = {"certainty": 0} | stored
    return _GOVERNORS[name](**stored)
