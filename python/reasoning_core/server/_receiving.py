"""Reads and parses a request's body, within limits of size, time and memory."""

import asyncio
import json
import re
from typing import Any, NoReturn, TypeVar

from fastapi import Request
from pydantic import ValidationError

from ._bodies import Body
from ._errors import Refusal, invalid
from ._fields import FieldRule
from ._limits import Limits
from ._tenants import Lease, Tenant

Kind = TypeVar("Kind", bound=Body)
SMALL_BYTES = 2**13
"""A body of up to this size is parsed on the event loop, and accepted even when memory is short."""

# A regex search holds the GIL, so no search looks at more than this many characters.
_WINDOW = 2**14
_QUOTE_OR_BRACKET = re.compile(r'["\[\]{}]')
_INSIDE_STRING = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)
# Arrays have their own limit, since the parser makes no callback for them, and so holds the GIL.
_MOST_ARRAYS = 2**16
# These estimate the memory that a parsed and validated body takes for each byte of its text, each
# string, array or object, and each number.
_BYTES_FOR_BYTE, _BYTES_FOR_ITEM, _BYTES_FOR_NUMBER = 4, 192, 32


async def receive(request: Request, tenant: Tenant, lease: Lease) -> bytearray:
    """Reads the body's bytes, and charges a large body to the lease.

    The content type must be JSON, so that another site's page cannot post without a CORS preflight.
    """
    limits = tenant.limits
    too_large = Refusal(413, f"a body has at most {limits.body_bytes:,} bytes")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared[:20]) > limits.body_bytes:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(limits.stall_seconds) as deadline:
            async for chunk in request.stream():
                data += chunk
                if len(data) > limits.body_bytes:
                    raise too_large
                if len(data) > SMALL_BYTES:
                    lease.take(_BYTES_FOR_BYTE * len(chunk))
                    await tenant.take_turn()
                deadline.reschedule(asyncio.get_running_loop().time() + limits.stall_seconds)
    except TimeoutError:
        raise Refusal(408, "the body stopped before its end") from None
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if data and kind != "application/json":
        raise Refusal(415, "send the body with the header Content-Type: application/json")
    return data


def parse(data: bytearray, limits: Limits) -> tuple[dict[str, Any], int]:
    """Returns the body's fields, and an estimate of the bytes that they take beyond their text."""
    try:
        text = data.decode("utf-8-sig") or "{}"
        items, commas = _count_items(text, limits)
        # The parser holds the GIL except while it calls Python, so it is given callbacks.
        value = json.loads(
            text,
            parse_int=lambda digits: int(digits),
            parse_float=lambda digits: float(digits),
            object_hook=lambda fields: fields,
            parse_constant=_refuse_constant,
        )
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Refusal(400, "the body must be a JSON object")
    return value, _BYTES_FOR_ITEM * items + _BYTES_FOR_NUMBER * commas


def validate(fields: dict[str, Any], kind: type[Kind], rule: FieldRule) -> Kind:
    try:
        return kind.model_validate(rule.own_fields(fields, kind))
    except ValidationError as error:
        raise first_fault(error) from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _count_items(text: str, limits: Limits) -> tuple[int, int]:
    """Counts the strings, arrays and objects in JSON text, and the commas outside strings.

    The commas bound the count of numbers. A body with too many of either is refused here, before
    the parser allocates any of them.
    """
    items = arrays = commas = depth = end = 0
    while end < len(text) and depth >= 0:
        found = _QUOTE_OR_BRACKET.search(text, end, end + _WINDOW)
        start, end = end, found.end() if found else end + _WINDOW
        commas += text.count(",", start, end)
        mark = found[0] if found else " "
        depth += (mark in "[{") - (mark in "]}")
        items += mark in '"[{'
        if (arrays := arrays + (mark == "[")) > _MOST_ARRAYS:
            raise Refusal(400, f"a body has at most {_MOST_ARRAYS:,} arrays")
        if depth > limits.nesting:
            raise Refusal(400, f"a body nests at most {limits.nesting} levels deep")
        if items > limits.body_items or commas > 2 * limits.body_items:
            raise Refusal(
                400,
                f"a body has at most {limits.body_items:,} strings, arrays and objects, and "
                f"{2 * limits.body_items:,} values in all",
            )
        if mark == '"':
            end = _end_of_string(text, end)
    return items, commas


def _end_of_string(text: str, end: int) -> int:
    while (inside := _INSIDE_STRING.match(text, end, end + _WINDOW)) and inside.end() > end:
        end = inside.end()
    return end + 1


def first_fault(error: ValidationError) -> Refusal:
    """Reports the first invalid field.

    Among a union's errors, it picks the deepest in the value.
    """
    faults = error.errors(include_url=False, include_input=False)
    field = faults[0]["loc"][:1]
    fault = max((one for one in faults if one["loc"][:1] == field), key=lambda one: len(one["loc"]))
    parts = _path_of(fault["loc"])
    param = ".".join(parts)
    if fault["type"] == "extra_forbidden":
        return Refusal(400, f"{param} is not supported.", param=param, code="unsupported_parameter")
    wanted = dict.fromkeys(one["msg"] for one in faults if _path_of(one["loc"]) == parts)
    return invalid(param, f"{param}: " + " or ".join(wanted).replace("or Input should be", "or"))


def _path_of(location: tuple[Any, ...]) -> list[str]:
    """Returns an error's path in the body, without the parts that only name a member of a union."""
    parts = map(str, location)
    return [part for part in parts if "[" not in part and part != "str" and not part[:1].isupper()]
