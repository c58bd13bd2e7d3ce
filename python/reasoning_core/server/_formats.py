"""Turns each of the ways in which a request can ask for structured output into a grammar."""

import json
import re
from collections.abc import Callable
from typing import Any

from .._grammar import from_gbnf, from_schema, regex_literal
from ._bodies import Generating, ResponseFormat, StructuredOutputs
from ._errors import invalid

_ANY_OBJECT = {"type": "object"}
_LONGEST_GRAMMAR = 2**18
_START_OF_LARK = re.compile(r"^[ \t]{0,64}(?:%llguidance|start[ \t]{0,16}:)", re.MULTILINE)


def grammar_of(body: Generating) -> str | None:
    """Returns the request's grammar in llguidance's Lark, or None if it asks for none."""
    parts = body.structured_outputs or StructuredOutputs()
    is_text = body.response_format is None or body.response_format.type == "text"
    ways: list[tuple[str, Any, Callable[[Any], str]]] = [
        ("response_format", None if is_text else body.response_format, _from_response_format),
        ("structured_outputs.json", parts.schema_, _from_json),
        ("structured_outputs.json_object", _ANY_OBJECT if parts.json_object else None, _from_json),
        ("structured_outputs.regex", parts.regex, _from_regex),
        ("structured_outputs.choice", parts.choice, _from_choice),
        ("structured_outputs.grammar", parts.grammar, _from_grammar),
        ("json_schema", body.json_schema, _from_json),
        ("regex", body.regex, _from_regex),
        ("ebnf", body.ebnf, _from_grammar),
        ("guided_json", body.guided_json, _from_json),
        ("guided_regex", body.guided_regex, _from_regex),
        ("guided_choice", body.guided_choice, _from_choice),
        ("guided_grammar", body.guided_grammar, _from_grammar),
    ]
    given = [way for way in ways if way[1] is not None]
    if not given:
        return None
    param, value, convert = given[-1]
    if len(given) > 1:
        raise invalid(param, f"give either {given[0][0]} or {param}, not both")
    if isinstance(value, str) and len(value) > _LONGEST_GRAMMAR:
        raise invalid(param, f"{param} has at most 256 KiB")
    try:
        return convert(value)
    except (ValueError, RecursionError) as error:
        raise invalid(param, f"{param}: {error}") from None


def _from_response_format(wanted: ResponseFormat) -> str:
    if wanted.type == "json_object":
        return from_schema(_ANY_OBJECT)
    if wanted.json_schema is None:
        raise ValueError("the type json_schema needs the field json_schema")
    return from_schema(wanted.json_schema.value, lenient=not wanted.json_schema.strict)


def _from_json(schema: str | dict[str, Any]) -> str:
    return from_schema(json.loads(schema) if isinstance(schema, str) else schema)


def _from_regex(pattern: str) -> str:
    if not pattern:
        raise ValueError("it is empty")
    return f"start: {regex_literal(pattern)}"


def _from_choice(choices: list[str]) -> str:
    if not choices:
        raise ValueError("it is empty")
    literals = [json.dumps(one, ensure_ascii=False) for one in choices]
    return f"start: CHOICE\nCHOICE: {' | '.join(literals)}"


def _from_grammar(text: str) -> str:
    """Returns a Lark grammar unchanged, and treats any other as llama.cpp's GBNF."""
    return text if _START_OF_LARK.search(text) else from_gbnf(text)
