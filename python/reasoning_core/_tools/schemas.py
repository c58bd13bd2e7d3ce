"""Finds the types that a JSON schema allows, and gives an argument's text one of them."""

import ast
import json
import urllib.parse
import warnings
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]
CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_TYPES: dict[type, str] = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
_LONGEST_PYTHON_LITERAL = 2**16


def as_schema(value: object) -> Schema:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def referent(schema: Schema, root: Schema) -> Schema:
    """Returns the schema that a `$ref` within `root` points to, or {} if there is none."""
    first, *path = urllib.parse.unquote(str(schema["$ref"])).split("/")
    found = root if first == "#" else {}
    for key in path:
        found = as_schema(found.get(key.replace("~1", "/").replace("~0", "~")))
    return found


def alternatives(schema: Schema, root: Schema) -> Iterator[Schema]:
    """Yields the schemas, without references or unions, of which a value must match one."""
    waiting, seen = [schema], set()
    while waiting:
        one = waiting.pop()
        if id(one) in seen:
            continue
        seen.add(id(one))
        only = as_list(one.get("allOf"))
        choices = as_list(one.get("anyOf") or one.get("oneOf")) or (only if len(only) == 1 else [])
        if "$ref" in one:
            waiting.append(referent(one, root))
        elif choices and "type" not in one:
            waiting += map(as_schema, reversed(choices))
        else:
            yield one


def listed_values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else as_list(schema.get("enum"))


def own_types(schema: Schema) -> set[str]:
    """Returns the types of a schema without unions. The set is empty if any type will do."""
    named = schema.get("type")
    types = {one for one in as_list(named) or [named] if one in _TYPES.values()}
    types = types or {_TYPES[type(value)] for value in listed_values(schema)}
    return types | {"null"} if types and schema.get("nullable") else types


def argument_types(parameters: Schema, key: str) -> set[str]:
    """Returns the types that one argument may have. The set is empty if any type will do."""
    whole = next(alternatives(parameters, parameters), {})
    schema = as_schema(whole.get("properties")).get(key, whole.get("additionalProperties"))
    each = [own_types(one) for one in alternatives(as_schema(schema), parameters)]
    return set().union(*each) if all(each) else set()


def typed(text: str, types: set[str]) -> Any:
    """Returns the value that `text` spells if it has one of the types, and otherwise the text."""
    try:
        value = _literal(text.strip(), types)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text
    kind = _TYPES.get(type(value))
    if kind == "number" and "number" not in types and "integer" in types and value.is_integer():
        return int(value)
    fits = not types or kind in types or (kind == "integer" and "number" in types)
    return value if fits and kind != "string" else text


def _literal(text: str, types: set[str]) -> Any:
    if text in CONSTANTS:
        return CONSTANTS[text]
    try:
        return json.loads(text)
    except ValueError:
        # Some templates show earlier calls in Python's notation, and their models imitate that.
        if types.isdisjoint(("array", "object")) or len(text) > _LONGEST_PYTHON_LITERAL:
            raise
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
