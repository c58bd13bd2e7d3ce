"""JSON schemas as grammars, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping

from . import _checks
from ._errors import ArgumentError

MOST_BYTES = 2**18
# White space is bounded, since a weak model would otherwise write it for ever.
SPACE = r"/[ \n]{1,4}/?"
_SPACE_IN_JSON = r"( |\n[ \t]{0,32})"


def json_rule(schema: object, *, lenient: bool = False) -> str:
    """What stands after a rule's colon. If `lenient`, what cannot be enforced is left out."""
    if not isinstance(schema, Mapping):
        _checks.wrong_type("a JSON schema", "a dict, such as Model.model_json_schema()", schema)
    settings = {"whitespace_pattern": _SPACE_IN_JSON, "lenient": lenient}
    try:
        text = json.dumps(
            _checks.plain("the schema", schema) | {"x-guidance": settings}, allow_nan=False
        )
    except ValueError as error:
        raise ArgumentError(f"the schema is not JSON: {error}") from None
    return f"%json {text}"


def from_schema(schema: object) -> str:
    return f"start: {SPACE} value\nvalue: {json_rule(schema)}"
