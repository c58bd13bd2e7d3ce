"""Renders chat templates in the same way as transformers does."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from . import _arranging, _checks
from ._arranging import Chat
from ._errors import ArgumentError, ModelError
from ._files import read_text
from ._quoting import Quoting
from ._tokenizer import Tokenizer
from ._tools import toolset
from ._tools.history import ToolHistory, with_parsed_calls
from ._tools.layout import REASONING_KEYS, ThinkingMarkers
from ._turns import EarlierTurn

# This limits a template's output, since a template may repeat an argument for each message.
_MOST_CHARACTERS = 2**24
_LONGEST_TOKEN = 256
_CONTINUE_HERE = f"{_arranging.MARK}here"
_ANSWER_ENDS = f"{_arranging.MARK}end"
_Write = Callable[[Chat], str]
_QUESTION = {"role": "user", "content": "?"}


class Rendered(NamedTuple):
    """A template's output, whose control tokens from messages are still quoted (see _quoting)."""

    text: str
    turn: str
    """The part of the text that follows the messages, and so starts the model's own turn."""


class _GenerationTag(jinja2.ext.Extension):
    """Supports `{% generation %}`, which marks text for training, by rendering only its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body).set_lineno(line)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: int | None = None, **more: Any
) -> str:
    """Replaces Jinja's tojson, which escapes HTML and sorts keys, unlike what models trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **more)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Lets a template use a list as a queue, as Kimi's does to match results with calls."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_queue = type(obj) is list and attr in ("append", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)


def _environment() -> jinja2.Environment:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _is_text_in_parts(content: object) -> bool:
    """Returns whether content is OpenAI's list of text parts, which most templates mishandle."""
    return isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    )


def _names_in(parts: object, from_tool: bool) -> Iterator[str]:
    """Yields the types and keys of a message's parts, by which templates recognise an image."""
    for part in parts if isinstance(parts, list) else [parts]:
        if not isinstance(part, dict):
            continue
        kind = str(part.get("type"))
        # A tool's result may be any data, such as a list of videos, unless it carries the thing.
        if not from_tool:
            yield from (kind, *(str(key) for key in part if part[key]))
        elif part.keys() & {kind, "source", "data"}:
            yield kind
        if kind == "tool_result":
            yield from _names_in(part.get("content"), from_tool=True)


def _refuse_media(message: Mapping[str, Any]) -> None:
    """A template would drop an image or leave a placeholder, and the model would answer blind."""
    beside = [key for key in ("images", "videos") if message.get(key)]
    for name in [*beside, *_names_in(message.get("content"), message["role"] == "tool")]:
        _checks.refuse_media(name)


def _prepare_message(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        _checks.wrong_type("each message", 'a dict with a "role" and a "content"', message)
    prepared = {
        key: value for key, value in _checks.plain("messages", message).items() if value is not None
    }
    if "content" not in prepared and prepared["role"] != "assistant":
        raise ArgumentError(f'a message from the {prepared["role"]} needs a "content"')
    _refuse_media(prepared)
    prepared = with_parsed_calls(prepared)
    if _is_text_in_parts(prepared.get("content")):
        prepared["content"] = "\n".join(part["text"] for part in prepared["content"])
    for key in REASONING_KEYS:
        if key in prepared:
            return {"thinking": prepared[key], **prepared, "reasoning_content": prepared[key]}
    return prepared


def spoken(messages: Sequence[object]) -> list[dict[str, str]]:
    """Returns each message's role and text alone, which any model's template can render."""
    contents = ((one["role"], one.get("content", "")) for one in map(_prepare_message, messages))
    return [
        {"role": role, "content": content if isinstance(content, str) else json.dumps(content)}
        for role, content in contents
    ]


def _quoted(message: dict[str, Any], quote: Callable[[Any, str], Any]) -> dict[str, Any]:
    """Quotes a message. A call's arguments may be copied from anywhere, so they keep no tags."""
    return {
        quote(key, "user"): quote(value, "user" if key == "tool_calls" else message["role"])
        for key, value in message.items()
    }


def _find_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path) for name, path in files.items()}
    stored = config.get("chat_template", {})
    try:
        if isinstance(stored, list):
            return {entry["name"]: entry["template"] for entry in stored}
        return {"default": stored} if isinstance(stored, str) else dict(stored)
    except (KeyError, TypeError):
        raise ModelError(
            f"{folder / 'tokenizer_config.json'}: chat_template must be a string, or a list of "
            'entries with a "name" and a "template"'
        ) from None


def _after_answer(write: _Write, chat: Chat) -> str:
    answer = {"role": "assistant", "content": _ANSWER_ENDS}
    _, found, text = write([_QUESTION, answer, *chat]).partition(_ANSWER_ENDS)
    if not found:
        raise ArgumentError("the chat template leaves out earlier answers. Append text instead.")
    return text


class ChatTemplate:
    """A model's chat templates, which are compiled on first use and run in a sandbox."""

    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        tokenizer: Tokenizer,
        markers: tuple[str, str, str],
    ) -> None:
        self._folder = folder
        self._tokenizer = tokenizer
        self._markers = ThinkingMarkers(*markers)
        self._response_template = config.get("response_template")
        self._sources = _find_templates(folder, config)
        self._compiled: dict[str, jinja2.Template] = {}
        self._special_tokens = {
            key: value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str)
        }
        written = [*self._sources.values(), *self._special_tokens.values()]
        self.quoting = Quoting(tokenizer, "".join(map(str, written)))

    @functools.cached_property
    def tools(self) -> ToolHistory:
        """What the template does with tools, which is found out on first use."""
        source = "".join(map(str, self._sources.values()))
        added = self._tokenizer.added_tokens()
        return ToolHistory(self._try, source, added, self._response_template, self._markers)

    def _try(self, chat: Chat, tools: list[Any]) -> str:
        variables = {"tools": tools, "documents": None, "add_generation_prompt": True}
        try:
            return self._run(self._special_tokens | variables, chat)
        except ArgumentError:
            return ""

    def _template(self, tools: object) -> jinja2.Template:
        name = "tool_use" if tools is not None and "tool_use" in self._sources else "default"
        if name not in self._sources:
            found = f" named 'default' (it has {sorted(self._sources)})" if self._sources else ""
            raise ModelError(
                f"{self._folder} has no chat template{found}, in chat_template.jinja or "
                "tokenizer_config.json. Use its instruction-tuned version, or have it continue "
                "plain text: with generate(), tree(), a search on tokenize(text), --raw or "
                "/v1/completions."
            )
        if name not in self._compiled:
            try:
                self._compiled[name] = _environment().from_string(self._sources[name])
            except (jinja2.TemplateError, TypeError, RecursionError) as error:
                raise ModelError(
                    f"the chat template in {self._folder} is invalid: {error}"
                ) from None
        return self._compiled[name]

    def render(
        self, messages: Sequence[object], options: Mapping[str, Any], earlier: EarlierTurn | None
    ) -> Rendered:
        """Renders the messages, rearranged if the template would otherwise lose any.

        With `earlier`, the messages continue that turn, and the result has only the text that
        follows it. The turn itself is never tokenised again.
        """
        if not messages:
            raise ArgumentError("the list of messages is empty")
        quote = self.quoting.quoter()
        variables = self._variables(options, quote)
        chat = [_quoted(one, quote) for one in map(_prepare_message, messages)]
        continues = variables.pop("continue_final_message", False)
        variables.setdefault("add_generation_prompt", not continues)
        write: _Write = functools.partial(self._run, variables)
        if earlier and earlier.calls:
            chat, write = self._after_calls(earlier, chat, write)
        else:
            chat = self._with_tools(chat, variables, options, is_first=earlier is None)
            write = functools.partial(_after_answer, write) if earlier else write
        if continues:
            content = _checks.text("the message to continue", chat[-1].get("content"))
            chat[-1]["content"] = content + _CONTINUE_HERE
        chat, marked = _arranging.arrange(chat, write)
        text = write(chat)
        if continues:
            text, found, _ = text.rpartition(_CONTINUE_HERE)
            marked = marked.rpartition(_CONTINUE_HERE)[0]
            if not found:
                raise ArgumentError(
                    "the chat template leaves out the message that is to be continued"
                )
        return Rendered(text, _arranging.after_messages(marked))

    def _with_tools(
        self, chat: Chat, variables: dict[str, Any], options: Mapping[str, Any], is_first: bool
    ) -> Chat:
        """Fits the chat's calls to the template. The tools may move from `variables` into it."""
        # A caller who sets tool_choice relies on the calls being read.
        must_read, tools = "tool_choice" in options, variables["tools"]
        if any("tool_calls" in message for message in chat):
            chat = self.tools.fit(chat, must_read)
        if not (is_first and options.get("tools") and tools):
            return chat
        if "tool_use" in self._sources and not must_read:
            return chat
        flat = (
            list(map(toolset.without_references, tools)) if self.tools.drops_references else tools
        )
        for listed in (flat, list(map(toolset.with_every_key, flat))):
            variables["tools"] = listed
            if self.tools.shows_tools(must_read) and self._keeps_tools(variables, chat):
                return chat
        variables["tools"] = None
        return self.tools.describe(chat, tools)

    def _keeps_tools(self, variables: dict[str, Any], chat: Chat) -> bool:
        """Some templates refuse a tool that lacks a key, or list none under some messages."""
        system = [message for message in chat[:1] if message["role"] == "system"]
        try:
            text = self._run(variables, [*system, _QUESTION])
        except ArgumentError:
            return False
        # Other names may have been escaped.
        names = toolset.tools_of(variables["tools"])
        return all(name in text for name in names if name.isascii() and name.isidentifier())

    def _after_calls(self, earlier: EarlierTurn, chat: Chat, write: _Write) -> tuple[Chat, _Write]:
        """Returns the chat after a stand-in for the earlier turn, and a writer that cuts that off.

        Templates write a result only after its call, and some take its name or its id from there.
        """
        calls = [dataclasses.replace(call, arguments={}) for call in earlier.calls]
        first_index = max(0, self.tools.calls_in(earlier.path_text) - len(calls))
        stand_in = {"role": "assistant", "tool_calls": list(map(dataclasses.asdict, calls))}
        question = {"role": "user", "content": _ANSWER_ENDS}
        fitted = self.tools.fit([with_parsed_calls(stand_in), *chat], True, first_index)

        def write_rest(rest: Chat) -> str:
            turn = write([question, *rest]).partition(_ANSWER_ENDS)[2]
            if (text := self.tools.after_calls(turn, calls, first_index)) is None:
                raise ArgumentError("the chat template leaves out calls. Append text instead.")
            return text

        return fitted, write_rest

    def _variables(
        self, options: Mapping[str, Any], quote: Callable[[Any, str], Any]
    ) -> dict[str, Any]:
        """Returns the template's variables.

        A template is untrusted code, so it gets plain copies of the values and no object that it
        could call.
        """
        tools, arguments = options.get("tools"), options.get("chat_template_kwargs", {})
        if not isinstance(arguments, Mapping):
            _checks.wrong_type("chat_template_kwargs", "a dict", arguments)
        if tools is not None:
            tools = list(map(toolset.for_prompt, toolset.checked_tools("tools", tools)))
        variables = {**self._special_tokens, "tools": quote(tools, "user"), "documents": None}
        for name, value in _checks.plain("chat_template_kwargs", arguments).items():
            is_token = str(name).endswith("_token")
            if is_token and len(str(value)) > _LONGEST_TOKEN:
                raise ArgumentError(f"a template's token has at most {_LONGEST_TOKEN} characters")
            variables[name] = value if is_token else quote(value, "system")
        return variables

    def _run(self, variables: dict[str, Any], chat: Chat) -> str:
        template = self._template(variables["tools"])
        try:
            pieces, length = [], 0
            for piece in template.generate(variables | {"messages": list(chat)}):
                pieces.append(piece)
                if (length := length + len(piece)) > _MOST_CHARACTERS:
                    break
        except Exception as error:  # A template can raise whatever an expression can.
            cause = self.quoting.unquote(str(error))
            raise ArgumentError(f"the chat template refused these messages: {cause}") from error
        if length > _MOST_CHARACTERS:
            raise _arranging.TooLong(f"the chat comes to more than {_MOST_CHARACTERS:,} characters")
        return "".join(pieces)
