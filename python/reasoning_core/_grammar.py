"""Turns JSON schemas into grammars, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping

from . import _checks
from ._errors import ArgumentError

# White space is bounded, since a weak model would otherwise write it for ever.
SPACE = r"/[ \n]{1,4}/?"
_SPACE_IN_JSON = r"( |\n[ \t]{0,32})"


def json_rule(schema: object, *, lenient: bool = False, name: str = "the schema") -> str:
    """Returns the body of a Lark rule that matches the schema. It must be alone on its line.

    If `lenient`, keywords that cannot be enforced are left out. Otherwise the schema is refused,
    and the error calls it `name`.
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


def regex_literal(pattern: str) -> str:
    """Wraps a regex in slashes, and escapes any character that would end it early."""
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    inside = re.sub(r"\\.|[/\n\r]", lambda found: escapes.get(found[0], found[0]), pattern)
    return f"/{inside}/"


def from_gbnf(text: str) -> str:
    """Wraps a grammar in GBNF, which is llama.cpp's format.

    The translation to Lark happens later, in the trial process, where it has a time limit.
    """
    return f"start: %gbnf {json.dumps(text)}"


def from_schema(schema: object, *, lenient: bool = False) -> str:
    return f"start: {SPACE} value\nvalue: {json_rule(schema, lenient=lenient)}"
