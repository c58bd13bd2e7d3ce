"""Turns a tool's JSON schema into rules for its arguments, in formats that are not JSON.

llguidance enforces schemas only on JSON. So the arguments' list, and strings without quotes, are
spelt out here, and every part that is plain JSON is still left to llguidance.
"""

import itertools
import json
import re
from typing import Any

from .._errors import ArgumentError
from .._grammar import json_rule, regex_literal
from . import schemas
from .lark import ANY_TEXT, NOTHING, Rules, quoted
from .schemas import Schema, as_list, as_schema
from .syntax import Syntax
from .toolset import Tool

_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uri": r"[a-z][a-z0-9+.-]*:[A-Za-z0-9._~:/?#@!$&'()*+,;=%-]+",
}
# These keywords restrict a value in ways that the rules below do not follow.
_NOT_ENFORCED = {
    *("allOf", "anyOf", "oneOf", "not", "if", "patternProperties", "propertyNames", "contains"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "uniqueItems"),
}
_SCALARS = ("integer", "number", "boolean", "null")
# A key that the schema does not list may have any character that would not end it.
_ANY_KEY = {
    "raw": r'/[^<>"\s]([^<>"\n]{0,126}[^<>"\s])?/',
    "delimited": r"""/[^:{}\[\],<"\s]([^:{}\[\],<"]{0,126}[^:{}\[\],<"\s])?/""",
    "json": "/[A-Za-z_][A-Za-z0-9_]{0,127}/",
}
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_ANY_VALUE: Schema = {}


class ArgumentGrammar:
    def __init__(self, rules: Rules, syntax: Syntax, tool: Tool) -> None:
        assert syntax.parameter
        self._rules = rules
        self._syntax = syntax
        self._tool = tool
        head, self._tail = syntax.parameter.split("$value")
        self._before_key, self._after_key = map(rules.fixed, head.split("$key"))
        self._separator = rules.fixed(syntax.between_parameters)
        # A schema may refer to itself, so each gets its rule's name before its rule is made.
        self._nested: dict[int, str] = {}

    def arguments(self) -> str:
        root = self._tool.parameters or {"additionalProperties": False}
        return self._either([self._members(one) for one in self._alternatives(root)])

    def _members(self, schema: Schema) -> str:
        """Returns a rule for an object's members, which come in the order that the model knows."""
        self._check(schema)
        properties, required = as_schema(schema.get("properties")), as_list(schema.get("required"))
        keys = list(dict.fromkeys([*properties, *map(str, required)]))
        if self._syntax.strings == "delimited":
            keys.sort(key=str.lower)
        # `first` matches the members from one key on, and `later` has a separator before each.
        first = later = NOTHING
        more = schema.get("additionalProperties", not keys)
        if more is not False:
            unlisted = [_ANY_KEY[self._syntax.strings], *(f"~{quoted(key)}" for key in keys)]
            member = self._member(self._rules.terminal(" & ".join(unlisted)), more)
            first, later = self._repeated(member), f"({self._separator} {member})*"
        for key in reversed([key for key in keys if properties.get(key) is not False]):
            member = self._member(quoted(key), properties.get(key, more))
            is_optional = key not in required
            first = self._either([f"{member} {later}", *([first] if is_optional else [])])
            later = self._rules.rule(f"({self._separator} {member}){'?' * is_optional} {later}")
        return first

    def _member(self, key: str, schema: object) -> str:
        return self._rules.rule(f"{self._before_key} {key} {self._after_key} {self._value(schema)}")

    def _value(self, given: object) -> str:
        """Returns a rule for a member's value and the text that ends the member."""
        schema, tail = as_schema(given) or _ANY_VALUE, self._rules.fixed(self._tail)
        if self._syntax.strings == "delimited":
            return f"{self._delimited(schema)} {tail}"
        if self._syntax.strings == "json":
            return f"{self._json(schema)} {tail}"
        choices = []
        for one in self._alternatives(schema):
            types = schemas.own_types(one) or {"string"}
            if values := schemas.listed_values(one):
                choices += [f"{quoted(self._syntax.value(value))} {tail}" for value in values]
                continue
            if "string" in types:
                choices.append(self._string(one, self._tail))
            if others := sorted(types - {"string"}):
                choices.append(f"{self._json(one | {'type': others})} {tail}")
            # Some templates show these constants as Python writes them.
            choices += [f'("True" | "False") {tail}'] * ("boolean" in types)
            choices += [f'"None" {tail}'] * ("null" in types)
        return self._either(choices)

    def _delimited(self, schema: Schema) -> str:
        if id(schema) not in self._nested:
            name = self._nested[id(schema)] = self._rules.new_name()
            each = self._alternatives(schema)
            choices = [choice for one in each for choice in self._delimited_choices(one)]
            self._rules.define(name, self._either(choices))
        return self._nested[id(schema)]

    def _delimited_choices(self, schema: Schema) -> list[str]:
        rules, delimiter = self._rules, self._syntax.delimiter
        if values := schemas.listed_values(schema):
            return [rules.fixed(self._syntax.value(value)) for value in values]
        types = schemas.own_types(schema) or {"string", "object", "array", *_SCALARS}
        choices = []
        if scalars := sorted(types.intersection(_SCALARS)):
            choices.append(self._json(schema | {"type": scalars}))
        if "string" in types:
            choices.append(f"{rules.fixed(delimiter)} {self._string(schema, delimiter)}")
        if "object" in types:
            choices.append(f'"{{" {self._members(schema)} "}}"')
        if "array" in types:
            self._check(schema, "prefixItems")
            item = self._delimited(as_schema(schema.get("items")) or _ANY_VALUE)
            least, most = _count(schema, "minItems"), _count(schema, "maxItems")
            choices.append(f'"[" {self._repeated(item, least or 0, most)} "]"')
        return choices

    def _string(self, schema: Schema, end: str) -> str:
        """Returns a sequence for a string without escapes, and the text `end` after it."""
        if patterns := self._string_patterns(schema):
            return self._rules.through(end, " & ".join(patterns))
        # Models sometimes leave out the line break before the closing tag.
        return self._rules.through(end.lstrip())

    def _string_patterns(self, schema: Schema) -> list[str]:
        patterns = []
        least, most = _count(schema, "minLength"), _count(schema, "maxLength")
        if least or most is not None:
            patterns.append(f"/(?s:.{{{least or 0},{'' if most is None else most}}})/")
        if known := _STRING_FORMATS.get(str(schema.get("format"))):
            patterns.append(regex_literal(known))
        self._check(schema, *([] if known else ["format"]))
        # An invalid pattern fails the whole grammar, which only a strict tool should risk.
        if self._tool.is_strict and (pattern := str(schema.get("pattern") or "")):
            patterns.append(f"({' | '.join(map(_anchored, _branches(pattern)))})")
        return patterns

    def _json(self, schema: Schema) -> str:
        """Returns a rule for a part of the tool's schema, which may refer to other parts."""
        if '"$ref"' in json.dumps(schema):
            schema = _moved(schema) | {"$defs": {"root": _moved(self._tool.parameters)}}
        name = f"the parameters of {self._tool.name}"
        return self._rules.rule(json_rule(schema, lenient=not self._tool.is_strict, name=name))

    def _repeated(self, item: str, least: int = 0, most: int | None = None) -> str:
        if most == 0:
            return NOTHING
        further = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        rest = "" if most == 1 else f"({self._separator} {item}){further}"
        return self._rules.rule(f"({item} {rest}){'?' * (least == 0)}")

    def _either(self, choices: list[str]) -> str:
        return self._rules.rule(" | ".join(choices))

    def _alternatives(self, schema: Schema) -> list[Schema]:
        return list(schemas.alternatives(schema, self._tool.parameters, self._check_union))

    def _check_union(self, schema: Schema) -> None:
        root = self._tool.parameters
        if "$ref" in schema and schemas.referent(schema, root) is None:
            self._refuse("a $ref that points nowhere")
        # The rules treat oneOf as anyOf, which is the same only if no value matches two choices.
        choices = [
            list(schemas.alternatives(as_schema(one), root)) for one in as_list(schema.get("oneOf"))
        ]
        for these, those in itertools.combinations(choices if self._tool.is_strict else (), 2):
            if not all(itertools.starmap(_are_disjoint, itertools.product(these, those))):
                self._refuse("a oneOf whose choices may overlap")

    def _check(self, schema: Schema, *also: str) -> None:
        for keyword in schema:
            if keyword in (*_NOT_ENFORCED, *also) and schema[keyword]:
                self._refuse(keyword)

    def _refuse(self, what: str) -> None:
        """Raises for a strict tool. Any other does without the part that cannot be enforced."""
        if self._tool.is_strict:
            raise ArgumentError(
                f"cannot enforce {what} in the parameters of {self._tool.name}, since this model "
                "does not write its calls in JSON. Remove it, or `strict`."
            )


def _are_disjoint(one: Schema, other: Schema) -> bool:
    """Returns True if the two differ in their types, their listed values or a required constant."""
    numbers = [
        {"number" if kind == "integer" else kind for kind in schemas.own_types(schema)}
        for schema in (one, other)
    ]
    values = schemas.listed_values(one), schemas.listed_values(other)
    if all(values):
        return not any(value in values[1] for value in values[0])
    if all(numbers) and numbers[0].isdisjoint(numbers[1]):
        return True
    these, those = as_schema(one.get("properties")), as_schema(other.get("properties"))
    shared = [key for key in these if key in those and key in as_list(one.get("required"))]
    return any(_are_disjoint(as_schema(these[key]), as_schema(those[key])) for key in shared)


def _branches(pattern: str) -> list[list[str]]:
    """Splits a regex at its outermost bars, into lists of characters, escapes and classes."""
    branches: list[list[str]] = [[]]
    depth = 0
    for part in _PATTERN_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(part)
    return branches


def _anchored(branch: list[str]) -> str:
    """Returns a terminal for whole strings. A schema's pattern may match anywhere in its string."""
    starts, ends = branch[:1] == ["^"], branch[-1:] == ["$"]
    inside = regex_literal(f"({''.join(branch[starts : len(branch) - ends])})")
    return f"{'' if starts else ANY_TEXT} {inside} {'' if ends else ANY_TEXT}"


def _count(schema: Schema, keyword: str) -> int | None:
    value = schema.get(keyword)
    return value if type(value) is int and value >= 0 else None


def _moved(value: Any) -> Any:
    """Returns a copy whose references point below #/$defs/root."""
    if isinstance(value, list):
        return list(map(_moved, value))
    if not isinstance(value, dict):
        return value
    moved = {key: _moved(item) for key, item in value.items()}
    if str(value.get("$ref")).startswith("#"):
        moved["$ref"] = f"#/$defs/root{value['$ref'][1:]}"
    return moved
