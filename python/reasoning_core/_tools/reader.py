"""Splits a streamed answer into content and tool calls."""

import re
from collections.abc import Callable, Mapping

import regex

from .._results import ToolCall, ToolCallDelta
from . import schemas
from .response_template import ResponseTemplate, Tag
from .scanner import TAG, Delimiter, Parsing, Scanner
from .values import Malformed, ValueReader, as_json, escaped, parsed, require, with_type

Markup = tuple[str, bytes, bool]
"""An answer with its special tokens, a byte for each character that is 0 if it cannot be content,
and whether the model then ended its turn."""

# Text is scanned in slices of this many characters, which bounds the work of each search.
_SLICE = 512
_BETWEEN_OBJECTS = Delimiter(r"\s{0,64}[;,]?\s{0,64}(?=\{)")
_PYTHON_CALL = Delimiter(r"\s{0,64},?\s{0,64}(?P<name>[\w.:-]{1,128})\(")
_PYTHON_KEYWORD = Delimiter(r"\s{0,64}(?P<key>[\w.-]{1,128})\s{0,64}=")
_END = Delimiter(r"\Z")
_ANY_CHARACTER = Delimiter(".")
_BETWEEN_TAGS = re.compile(r"\s*(?:</[^<>]*>\s*)*")
_LONGEST_NULL = len("None") + 2


class CallReader:
    """Reads one turn. Whatever is not a well-formed call of one of the tools is content.

    The exception is a call that a limit or a stop cut off, which is neither a call nor content.

    A call's arguments are passed on while they are written. Their closing brace is held back until
    the call is complete, so the arguments of a call that breaks off are never valid JSON.

    Args:
        tools: The schema of each tool's parameters, by the tool's name.
        call_id: Returns the id for the call with this number in the turn.
        special: Finds special tokens. One that the model spelt in ordinary tokens opens no call.
        exact_tails: For each strict tool, the end of a value as its grammar has it. The template's
            own is more lenient, and could end a value that the grammar has not.
    """

    def __init__(
        self,
        template: ResponseTemplate,
        tools: Mapping[str, schemas.Schema],
        call_id: Callable[[int], str] = str,
        special: re.Pattern[str] | None = None,
        exact_tails: Mapping[str, Delimiter] | None = None,
    ) -> None:
        self.calls: list[ToolCall] = []
        self.ends: list[int] = []
        """For each complete call, the offset in the markup at which it ends."""
        self._template = template
        self._tools = tools
        self._special = special
        self._exact_tails = exact_tails or {}
        self._has_turn_ended = False
        self._scanner = Scanner()
        self._values = ValueReader(self._scanner, template.notation)
        self._content: list[str] = []
        self._space: list[str] = []
        self._stream = _CallStream(call_id)
        self._parser = self._turn()

    def read(self, markup: Markup, is_last: bool) -> tuple[str, list[ToolCallDelta]]:
        """Takes more markup, and returns the content and the pieces of calls that are now sure."""
        text, shown, ends_turn = markup
        self._has_turn_ended = self._has_turn_ended or ends_turn
        self._scan(text, shown)
        if is_last:
            self._scanner.has_ended = True
            next(self._parser, None)
        content, self._content = "".join(self._content), []
        return content, self._stream.take()

    def catch_up(self, text: str) -> None:
        """Takes markup whose content was already delivered. Its calls go out with the next read."""
        self._scanner.keeps_after = len(text)
        self._scan(text, bytes(len(text)))

    def _scan(self, text: str, shown: bytes) -> None:
        for start in range(0, len(text), _SLICE):
            self._scanner.add(text[start : start + _SLICE], shown[start : start + _SLICE])
            next(self._parser, None)

    def _turn(self) -> Parsing[None]:
        scanner, template = self._scanner, self._template
        openers = [template.open, *template.skipped]

        def take(start: int, end: int) -> None:
            is_in_opener = (
                self._is_cut_off
                and end == len(scanner.text)
                and TAG.match(scanner.text, start)
                and template.open.whole.match(scanner.text, start, partial=True)
            )
            if not is_in_opener:
                self._add_content(scanner.shown_text(start, end))

        while found := (yield from scanner.until(openers, take)):
            opener, match = found
            start = scanner.offset - len(match[0])
            if self._is_spelt_out(match):
                take(*match.span())
            elif opener is template.open:
                yield from self._calls_or_content(match)
            else:
                closer = template.skipped[opener] or _END
                yield from scanner.until([closer], lambda _start, _end: None)
            if scanner.offset == start:  # An opener without text would be found again for ever.
                yield from self._pass_one(take)
        if not self.calls:
            self._content += self._space

    @property
    def _is_cut_off(self) -> bool:
        """Whether the parser waited for more text, which a limit or a stop kept from coming."""
        return self._scanner.has_ended and not self._has_turn_ended

    def _pass_one(self, take: Callable[[int, int], None]) -> Parsing[None]:
        if found := (yield from self._scanner.match(_ANY_CHARACTER)):
            take(*found.span())

    def _is_spelt_out(self, match: regex.Match[str]) -> bool:
        token = self._special and self._special.search(match.string, *match.span())
        return bool(token and self._scanner.shown[token.start()])

    def _add_content(self, text: str) -> None:
        """Holds white space back until more content follows, since it may only surround calls."""
        if words := text.rstrip():
            self._content += [*self._space, words]
            self._space = []
        if len(text) > len(words):
            self._space.append(text[len(words) :])

    def _calls_or_content(self, opener: regex.Match[str]) -> Parsing[None]:
        scanner, template = self._scanner, self._template
        scanner.keep_from(opener.start())
        try:
            if template.tag:
                yield from self._tagged_call(opener[template.name_key], template.tag)
            else:
                yield from self._json_calls(opener)
                yield from self._closer()
        except Malformed:
            # Without an opening tag or a tool's name, the text may just as well be a JSON answer.
            was_call = self._stream.is_open or opener[0].strip()
            self._stream.abandon()
            kept = scanner.take_kept()
            if was_call and self._is_cut_off:
                scanner.at, self._space = len(scanner.text), []
            else:
                self._add_content(kept)
        else:
            scanner.take_kept()
            self.ends[-1] = scanner.offset

    def _closer(self) -> Parsing[None]:
        """Passes the closer. A call in JSON is complete without one, so it may be missing."""
        closer = self._template.close
        if closer and not (yield from self._scanner.match(closer)):
            self._scanner.skip_unfinished(closer)

    def _json_calls(self, opener: regex.Match[str]) -> Parsing[None]:
        scanner, template = self._scanner, self._template
        if template.captures_name and template.kind == "json":
            yield from self._arguments(opener[template.name_key])
            self._finish()
            return
        is_list = yield from scanner.skip("[")
        if template.kind == "python-call-list":
            yield from self._python_calls()
        else:
            yield from self._call_object()
            while (yield from scanner.match(_BETWEEN_OBJECTS)):
                yield from self._call_object()
        if is_list:
            yield from scanner.skip("]")

    def _call_object(self) -> Parsing[None]:
        """Reads an object that has a call's name and its arguments, in either order."""
        template, values = self._template, self._values
        others: dict[str, object] = {}
        arguments_keys = (template.arguments_key, "arguments", "parameters")

        def member(key: str) -> Parsing[None]:
            name, is_object = (
                others.get(template.name_key),
                (yield from self._scanner.peek()) == "{",
            )
            if key in arguments_keys and name and is_object and not self._stream.is_open:
                yield from self._arguments(name)
            else:
                others[key] = yield from values.whole_value()

        require((yield from self._scanner.skip("{")))
        yield from values.members(lambda _: None, member)
        if not self._stream.is_open:
            arguments = next((others[key] for key in arguments_keys if key in others), {})
            self._whole_arguments(others.get(template.name_key), arguments)
        self._finish()

    def _arguments(self, name: object) -> Parsing[None]:
        require((yield from self._scanner.skip("{")))
        schema, write = self._begin(name), self._stream.write
        yield from self._values.members(
            write, lambda key: self._values.argument(write, schemas.argument_types(schema, key))
        )

    def _whole_arguments(self, name: object, arguments: object) -> None:
        given = parsed(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(given, dict):
            raise Malformed
        schema = self._begin(name)
        typed = {key: with_type(given[key], schemas.argument_types(schema, key)) for key in given}
        try:
            self._stream.write(as_json(typed)[1:-1])
        except ValueError:
            raise Malformed from None

    def _python_calls(self) -> Parsing[None]:
        found = yield from self._scanner.match(_PYTHON_CALL)
        require(found)
        while found:
            yield from self._python_arguments(self._begin(found["name"]))
            self._finish()
            found = yield from self._scanner.match(_PYTHON_CALL)

    def _python_arguments(self, schema: schemas.Schema) -> Parsing[None]:
        write = self._stream.write

        def argument() -> Parsing[None]:
            if not (found := (yield from self._scanner.match(_PYTHON_KEYWORD))):
                raise Malformed
            write(f"{as_json(found['key'])}: ")
            yield from self._values.argument(write, schemas.argument_types(schema, found["key"]))

        yield from self._values.sequence(")", write, argument)

    def _tagged_call(self, name: str, tag: Tag) -> Parsing[None]:
        schema, separator = self._begin(name), ""
        while key := (yield from self._next_key(tag)):
            self._stream.write(f"{separator}{as_json(key)}: ")
            tail = self._exact_tails.get(name) or tag.tail(key)
            yield from self._tagged_value(tail, schemas.argument_types(schema, key))
            separator = ", "
        self._finish()

    def _next_key(self, tag: Tag) -> Parsing[str | None]:
        """Passes the head of the next argument and returns its key, or else passes the closer."""
        scanner, closer = self._scanner, self._template.close
        assert closer
        gap: list[str] = []
        found = yield from scanner.until(
            [tag.head, closer], lambda start, end: gap.append(scanner.text[start:end])
        )
        if not found or not _BETWEEN_TAGS.fullmatch("".join(gap)):
            raise Malformed
        return None if found[0] is closer else found[1]["key"].strip()

    def _tagged_value(self, tail: Delimiter, types: set[str]) -> Parsing[None]:
        """Reads a value without quotes. It is passed on as soon as it is sure to be a string."""
        scanner, write = self._scanner, self._stream.write
        may_stream = types - {"null"} == {"string"}
        held: list[str] = []
        length = 0

        def take(start: int, end: int) -> None:
            nonlocal length
            held.append(scanner.text[start:end])
            was_streaming, length = length > _LONGEST_NULL, length + end - start
            if may_stream and length > _LONGEST_NULL:
                write(("" if was_streaming else '"') + escaped("".join(held)))
                held.clear()

        require((yield from scanner.until([tail], take)))
        is_streaming = may_stream and length > _LONGEST_NULL
        write('"' if is_streaming else as_json(schemas.typed("".join(held), types)))

    def _begin(self, name: object) -> schemas.Schema:
        if not isinstance(name, str) or name not in self._tools:
            raise Malformed
        self._stream.begin(name)
        return self._tools[name]

    def _finish(self) -> None:
        self.calls.append(self._stream.finish())
        self.ends.append(self._scanner.offset)
        self._scanner.keep_from(self._scanner.at)


class _CallStream:
    """Collects the arguments of the call in progress, and hands them out as deltas."""

    def __init__(self, call_id: Callable[[int], str]) -> None:
        self.is_open = False
        self._call_id = call_id
        self._attempts = 0
        self._id = self._name = ""
        self._pieces: list[str] = []
        self._pieces_sent = 0
        self._index = -1
        self._deltas: list[ToolCallDelta] = []

    def begin(self, name: str) -> None:
        self.is_open, self._id, self._name = True, self._call_id(self._attempts), name
        self._attempts += 1
        self._pieces, self._pieces_sent = ["{"], 0

    def write(self, text: str) -> None:
        if text:
            self._pieces.append(text)

    def finish(self) -> ToolCall:
        call = ToolCall(self._id, self._name, parsed("".join(self._pieces) + "}"))
        self.write("}")
        self._flush()
        self.is_open = False
        return call

    def abandon(self) -> None:
        self.is_open = False

    def take(self) -> list[ToolCallDelta]:
        self._flush()
        deltas, self._deltas = self._deltas, []
        return deltas

    def _flush(self) -> None:
        if not self.is_open or self._pieces_sent == len(self._pieces):
            return
        text = "".join(self._pieces[self._pieces_sent :])
        if self._pieces_sent == 0:
            self._index += 1
            self._deltas.append(ToolCallDelta(self._index, text, self._id, self._name))
        else:
            self._deltas.append(ToolCallDelta(self._index, text))
        self._pieces_sent = len(self._pieces)
