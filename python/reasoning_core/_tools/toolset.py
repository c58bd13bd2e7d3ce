"""The tools of one request, and which of them its `tool_choice` allows or requires."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import _checks
from .._errors import ArgumentError
from .schemas import Schema, as_list, as_schema, flattened

_MODES = ("none", "auto", "required")


class Tool(NamedTuple):
    name: str
    parameters: Schema
    is_strict: bool


class _CheckedTools(list[Any]):
    """A private copy of a request's tools, in plain types."""


def checked_tools(name: str, value: object) -> list[Any]:
    """Checks and copies a caller's tools, unless that has been done."""
    if isinstance(value, _CheckedTools):
        return value
    return _CheckedTools(_checks.plain(name, _checks.items(name, value, "a list of JSON schemas")))


def _function_of(tool: object) -> Schema:
    """Returns the part of a tool that has its name, with or without OpenAI's wrapper around it."""
    return as_schema(as_schema(tool).get("function", tool))


def tools_of(listed: Sequence[object]) -> dict[str, Tool]:
    tools = {}
    for function in map(_function_of, listed):
        if isinstance(name := function.get("name"), str):
            if name in tools:
                raise ArgumentError(f"two tools have the same name, {name}")
            parameters = as_schema(function.get("parameters"))
            tools[name] = Tool(name, parameters, function.get("strict") is True)
    return tools


def for_prompt(tool: object) -> object:
    """Returns the tool without `strict`, which is for the engine and means nothing to a model."""
    function = _function_of(tool)
    if not isinstance(tool, dict) or "strict" not in function:
        return tool
    rest = {key: value for key, value in function.items() if key != "strict"}
    return tool | {"function": rest} if "function" in tool else rest


def with_every_key(tool: object) -> Schema:
    """Returns the tool in OpenAI's form, with an empty value for each missing key."""
    function = _function_of(tool)
    usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
    missing = {key: value for key, value in usual.items() if function.get(key) is None}
    return {"type": "function", "function": function | missing}


def without_references(tool: object) -> object:
    function = _function_of(tool)
    if not isinstance(tool, dict) or not isinstance(function.get("parameters"), dict):
        return tool
    flat = function | {"parameters": flattened(function["parameters"])}
    return tool | {"function": flat} if "function" in tool else flat


def checked_choice(name: str, value: object) -> Any:
    if isinstance(value, Mapping):
        return _checks.plain(name, value)
    if value not in _MODES:
        raise ArgumentError(
            f'{name} must be "none", "auto", "required" or such as {{"name": "search"}}, '
            f"got {value!r}"
        )
    return value


@dataclasses.dataclass(frozen=True)
class Toolset:
    offered: Mapping[str, Tool]
    allowed: Sequence[Tool]
    is_required: bool
    may_call_several: bool

    @classmethod
    def of(cls, listed: Sequence[object], choice: Any, is_parallel: bool) -> "Toolset":
        offered = tools_of(listed)
        mode, names = choice, list(offered) if choice != "none" else []
        if isinstance(choice, dict):
            subset = as_schema(choice.get("allowed_tools"))
            mode = subset.get("mode", "auto") if subset else "required"
            chosen = as_list(subset.get("tools")) if subset else [choice]
            names = list(dict.fromkeys(str(_function_of(one).get("name")) for one in chosen))
            is_parallel = is_parallel and bool(subset)
        if mode == "required" and not offered:
            raise ArgumentError("this tool_choice needs tools")
        if unknown := [name for name in names if name not in offered]:
            raise ArgumentError(f"tool_choice names {unknown[0]}, which is not among the tools")
        if mode == "required" and not names:
            raise ArgumentError("tool_choice requires a call, but allows no tool")
        return cls(offered, [offered[name] for name in names], mode == "required", is_parallel)

    @property
    def needs_grammar(self) -> bool:
        """Whether anything is promised about the calls that a free model might not keep to."""
        return bool(self.allowed) and (
            self.is_required
            or not self.may_call_several
            or len(self.allowed) < len(self.offered)
            or any(tool.is_strict for tool in self.allowed)
        )
