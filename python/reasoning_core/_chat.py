"""Renders chat templates in the same way as transformers does."""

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

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# This limits a template's output, since a template may repeat an argument for each message.
_MOST_CHARACTERS = 2**24
_LONGEST_TOKEN = 256
_CONTINUE_HERE = f"{_arranging.MARK}here"
_ANSWER_ENDS = f"{_arranging.MARK}end"
_WITHOUT_TOOLS = "this model's chat template would leave the tools out. Describe them in a message."
_EARLIER_TURN = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _ANSWER_ENDS}]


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


def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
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
    if _is_text_in_parts(prepared.get("content")):
        prepared["content"] = "\n".join(part["text"] for part in prepared["content"])
    for key in _REASONING_KEYS:
        if key in prepared:
            return {"thinking": prepared[key], **prepared, "reasoning_content": prepared[key]}
    return prepared


def _check_tools_are_in(text: str, tools: Sequence[object]) -> None:
    """Raises if a tool's name is not in the text. Names that may have been escaped are skipped."""
    functions = (tool.get("function", tool) for tool in tools if isinstance(tool, dict))
    names = (str(function.get("name", "")) for function in functions if isinstance(function, dict))
    if any(name.isascii() and name.isidentifier() and name not in text for name in names):
        raise ArgumentError(_WITHOUT_TOOLS)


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


class ChatTemplate:
    """A model's chat templates, which are compiled on first use and run in a sandbox."""

    def __init__(self, folder: Path, config: dict[str, Any], tokenizer: Tokenizer) -> None:
        self._folder = folder
        self._sources = _find_templates(folder, config)
        self._compiled: dict[str, jinja2.Template] = {}
        self._special_tokens = {
            key: value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str)
        }
        written = [*self._sources.values(), *self._special_tokens.values()]
        self.quoting = Quoting(tokenizer, "".join(map(str, written)))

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
        if tools and name == "default" and "tools" not in str(self._sources[name]):
            raise ArgumentError(_WITHOUT_TOOLS)
        if name not in self._compiled:
            try:
                self._compiled[name] = _environment().from_string(self._sources[name])
            except (jinja2.TemplateError, TypeError, RecursionError) as error:
                raise ModelError(
                    f"the chat template in {self._folder} is invalid: {error}"
                ) from None
        return self._compiled[name]

    def render(
        self, messages: Sequence[object], tools: object, arguments: object, after_answer: bool
    ) -> Rendered:
        """Renders the messages, rearranged if the template would otherwise lose any.

        With `after_answer`, the messages continue an earlier answer, and the result has only the
        text that follows that answer. The answer itself is never tokenised again.
        """
        if not messages:
            raise ArgumentError("the list of messages is empty")
        quote = self.quoting.quoter()
        variables = self._variables(tools, arguments, quote)
        chat = [quote(one, one["role"]) for one in map(_prepare_message, messages)]
        continues = variables.pop("continue_final_message", False)
        variables.setdefault("add_generation_prompt", not continues)

        def write(chat: Chat) -> str:
            return (
                self._write_after_answer(variables, chat)
                if after_answer
                else self._run(variables, chat)
            )

        if continues:
            content = _checks.text("the message to continue", chat[-1].get("content"))
            chat[-1]["content"] = content + _CONTINUE_HERE
        chat, marked = _arranging.arrange(chat, write)
        text = write(chat)
        if not after_answer and "tool_use" not in self._sources:
            _check_tools_are_in(text, variables["tools"] or ())
        if continues:
            text, found, _ = text.rpartition(_CONTINUE_HERE)
            marked = marked.rpartition(_CONTINUE_HERE)[0]
            if not found:
                raise ArgumentError(
                    "the chat template leaves out the message that is to be continued"
                )
        return Rendered(text, _arranging.after_messages(marked))

    def _variables(
        self, tools: object, arguments: object, quote: Callable[[Any, str], Any]
    ) -> dict[str, Any]:
        """Returns the template's variables.

        A template is untrusted code, so it gets plain copies of the values and no object that it
        could call.
        """
        if not isinstance(arguments, Mapping):
            _checks.wrong_type("chat_template_kwargs", "a dict", arguments)
        if tools is not None:
            tools = _checks.plain("tools", _checks.items("tools", tools, "a list of JSON schemas"))
        variables = {**self._special_tokens, "tools": quote(tools, "user"), "documents": None}
        for name, value in _checks.plain("chat_template_kwargs", arguments).items():
            is_token = str(name).endswith("_token")
            if is_token and len(str(value)) > _LONGEST_TOKEN:
                raise ArgumentError(f"a template's token has at most {_LONGEST_TOKEN} characters")
            variables[name] = value if is_token else quote(value, "system")
        return variables

    def _write_after_answer(self, variables: dict[str, Any], chat: Chat) -> str:
        _, found, text = self._run(variables, _EARLIER_TURN + chat).partition(_ANSWER_ENDS)
        if not found:
            raise ArgumentError(
                "the chat template leaves out earlier answers. Append text instead."
            )
        return text

    def _run(self, variables: dict[str, Any], chat: Chat) -> str:
        template = self._template(variables["tools"])
        try:
            pieces, length = [], 0
            for piece in template.generate(variables | {"messages": chat}):
                pieces.append(piece)
                if (length := length + len(piece)) > _MOST_CHARACTERS:
                    _refuse(f"they come to more than {_MOST_CHARACTERS:,} characters")
            return "".join(pieces)
        except Exception as error:  # A template can raise whatever an expression can.
            cause = self.quoting.unquote(str(error))
            raise ArgumentError(f"the chat template refused these messages: {cause}") from error
