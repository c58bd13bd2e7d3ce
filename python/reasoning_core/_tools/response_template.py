"""Compiles a `response_template`, the format in which transformers describes a model's replies.

Only the field `tool_calls` and fields of other names are read here. The core reads the fields for
the thinking and the content.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import regex

from .scanner import Delimiter
from .values import DOUBLE_QUOTES, SINGLE_QUOTES, Notation, Quotes

_NOT_SKIPPED = ("tool_calls", "content", "reasoning_content", "thinking", "reasoning")
_KINDS = ("json", "xml-inline", "python-call-list")
_AROUND_VALUE = regex.compile(
    r"(.*)\(\?P<value>(?:[^()\\]|\\.|\((?:[^()\\]|\\.)*\))*\)(.+)", regex.S
)
_KEY_AGAIN = regex.compile(r"\(\?P=key\)|\\1")


@dataclasses.dataclass(frozen=True)
class Tag:
    """The text around one argument, in a format such as XML. `head` captures the argument's key."""

    head: Delimiter
    tail_pattern: str

    def tail(self, key: str) -> Delimiter:
        return Delimiter(_KEY_AGAIN.sub(lambda _: regex.escape(key), self.tail_pattern))


@dataclasses.dataclass(frozen=True)
class ResponseTemplate:
    """How to find and read calls. If `open` captures no name, a call is an object that has it."""

    open: Delimiter
    close: Delimiter | None
    kind: str
    notation: Notation
    tag: Tag | None
    name_key: str
    """The name of the group in `open`, or else of the object's key, that gives the tool's name."""
    arguments_key: str
    skipped: Mapping[Delimiter, Delimiter | None]
    """The start and the end of each kind of text that is neither content nor a call."""

    @property
    def captures_name(self) -> bool:
        return self.name_key in self.open.whole.groupindex


def compiled(source: Any) -> ResponseTemplate:
    """Raises ValueError, with the reason, for a template that cannot be used."""
    try:
        return _compile(source["fields"])
    except (KeyError, TypeError, AttributeError, regex.error) as error:
        raise ValueError(f"it is malformed ({type(error).__name__}: {error})") from None


def _compile(fields: dict[str, Any]) -> ResponseTemplate:
    calls = fields["tool_calls"]
    kind, settings = calls.get("content"), calls.get("content_args", {})
    if kind not in _KINDS:
        raise ValueError(f"the content of tool_calls is {kind!r}, and not one of {_KINDS}")
    if not (opener := _delimiter(calls, "open")):
        raise ValueError("tool_calls has neither open nor open_pattern")
    quotes = [Quotes.raw(*pair) for pair in settings.get("string_delims", ())] + [DOUBLE_QUOTES]
    quotes += [SINGLE_QUOTES] if kind == "python-call-list" else []
    name_key, arguments_key = _keys(calls.get("transform") or {})
    others = [field for name, field in fields.items() if name not in _NOT_SKIPPED]
    template = ResponseTemplate(
        opener,
        _delimiter(calls, "close"),
        kind,
        Notation(quotes, bool(settings.get("unquoted_keys"))),
        _tag(settings["tag_pattern"]) if kind == "xml-inline" else None,
        name_key,
        arguments_key,
        {start: _delimiter(one, "close") for one in others if (start := _delimiter(one, "open"))},
    )
    if template.tag and not (template.captures_name and template.close):
        raise ValueError("xml-inline needs a close, and the tool's name in open_pattern")
    return template


def _delimiter(field: dict[str, Any], key: str) -> Delimiter | None:
    if key in field:
        texts = [field[key]] if isinstance(field[key], str) else field[key]
        return Delimiter("|".join(map(regex.escape, sorted(texts, key=len, reverse=True))))
    pattern = field.get(f"{key}_pattern")
    return None if pattern is None else Delimiter(pattern)


def _keys(transform: dict[str, Any]) -> tuple[str, str]:
    """Returns the last word of the placeholders for the name and the arguments."""
    function = transform.get("function", transform)
    given = function if isinstance(function, dict) else {}
    name, arguments = (
        given.get(key, key).strip("{}").rpartition(".")[2] for key in ("name", "arguments")
    )
    return name, arguments


def _tag(pattern: str) -> Tag:
    """Cuts the pattern at its value, so that a value can be passed on before it has ended."""
    if not (parts := _AROUND_VALUE.fullmatch(pattern)) or "(?P<key>" not in parts[1]:
        raise ValueError("tag_pattern must have the group key, then the group value, and an end")
    tag = Tag(Delimiter(parts[1]), parts[2])
    tag.tail("key")  # An invalid pattern fails here, and not in the middle of a reply.
    return tag
