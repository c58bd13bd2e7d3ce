"""Finds the types that a JSON schema allows, and gives an argument's text one of them."""

import ast
import json
import urllib.parse
import warnings
from collections.abc import Callable, Iterator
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
_MOST_FLATTENED, _DEEPEST = 1024, 16


def as_schema(value: object) -> Schema:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def referent(schema: Schema, root: Schema) -> Schema | None:
    """Returns the schema that a `$ref` within `root` points to, or None if there is none."""
    first, *path = urllib.parse.unquote(str(schema["$ref"])).split("/")
    found: object = root if first == "#" else None
    for key in path:
        found = as_schema(found).get(key.replace("~1", "/").replace("~0", "~"))
    return found if isinstance(found, dict) else None


def alternatives(
    schema: Schema, root: Schema, visit: Callable[[Schema], object] = id
) -> Iterator[Schema]:
    """Yields the schemas, without references or unions, of which a value must match one.

    The keywords beside a reference or a union go into each schema below it. `visit` sees them all.
    """
    waiting: list[tuple[Schema, Schema]] = [({}, schema)]
    seen = set()
    while waiting:
        outer, one = waiting.pop()
        if id(one) in seen:
            continue
        seen.add(id(one))
        visit(one)
        whole = _merged(outer, one)
        keyword, inner = _inner(whole, root)
        if inner:
            rest = {key: value for key, value in whole.items() if key != keyword}
            waiting += [(rest, as_schema(choice)) for choice in reversed(inner)]
        else:
            yield whole


def _inner(schema: Schema, root: Schema) -> tuple[str, list[Any]]:
    """Returns a keyword that leads to further schemas, and those schemas."""
    if "$ref" in schema:
        return "$ref", [referent(schema, root)]
    if len(as_list(schema.get("allOf"))) == 1:
        return "allOf", schema["allOf"]
    keyword = "anyOf" if "anyOf" in schema else "oneOf"
    return keyword, as_list(schema.get(keyword))


def _merged(outer: Schema, inner: Schema) -> Schema:
    merged = outer | inner
    if "properties" in outer:
        merged["properties"] = as_schema(outer["properties"]) | as_schema(inner.get("properties"))
    if "required" in outer:
        merged["required"] = as_list(outer["required"]) + as_list(inner.get("required"))
    return merged


def flattened(root: Schema) -> Schema:
    """Returns the schema with its references written out, and each optional type as `nullable`.

    A schema that refers to itself, or grows too large, keeps the rest of its references.
    """
    room = _MOST_FLATTENED

    def flat(schema: object, above: frozenset[int]) -> Any:
        nonlocal room
        room -= 1
        if not isinstance(schema, dict) or id(schema) in above or len(above) > _DEEPEST or room < 0:
            return schema
        each = list(alternatives(schema, root))
        kept = [one for one in each if one.get("type") != "null"]
        if len(kept) != 1:
            return schema
        one: Schema = kept[0] | ({"nullable": True} if len(each) > 1 else {})
        above |= {id(schema)}
        if isinstance(one.get("properties"), dict):
            one["properties"] = {key: flat(item, above) for key, item in one["properties"].items()}
        return one | ({"items": flat(one["items"], above)} if "items" in one else {})

    return as_schema(flat(root, frozenset()))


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
    objects = list(alternatives(parameters, parameters))
    listed = [as_schema(one.get("properties")) for one in objects]
    given = [one[key] for one in listed if key in one]
    each = [
        own_types(one)
        for schema in given or [one.get("additionalProperties") for one in objects]
        for one in alternatives(as_schema(schema), parameters)
    ]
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
