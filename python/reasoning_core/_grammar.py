"""JSON schemas as grammars, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping

from . import _checks
from ._errors import ArgumentError

# White space is bounded, since a weak model would otherwise write it for ever.
SPACE = r"/[ \n]{1,4}/?"
_SPACE_IN_JSON = r"( |\n[ \t]{0,32})"


def json_rule(schema: object, *, lenient: bool = False, name: str = "the schema") -> str:
    """What stands after a rule's colon, alone on that line.

    If `lenient`, what cannot be enforced is left out. Otherwise it is refused, under `name`.
    """
    if not isinstance(schema, Mapping):
        _checks.wrong_type("a JSON schema", "a dict, such as Model.model_json_schema()", schema)
    settings = {"whitespace_pattern": _SPACE_IN_JSON, "lenient": lenient}
    own = {"$comment": name, "x-guidance": settings}
    try:
        text = json.dumps(_checks.plain("the schema", schema) | own, allow_nan=False)
    except ValueError as error:
        raise ArgumentError(f"the schema is not JSON: {error}") from None
    return f"%json {text}"


def from_gbnf(text: str) -> str:
    """llama.cpp's form. It is translated as it is compiled, where the time for that has a limit."""
    return f"start: %gbnf {json.dumps(text)}"


def from_schema(schema: object, *, lenient: bool = False) -> str:
    return f"start: {SPACE} value\nvalue: {json_rule(schema, lenient=lenient)}"
