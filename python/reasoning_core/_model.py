"""A loaded model: the core's engine, and the means to turn prompts into ids for it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _checks, _core, _tokenizer
from ._errors import ArgumentError, ArgumentTypeError, CapacityError
from ._files import read_tokenizer_config

if TYPE_CHECKING:
    from ._chat import ChatTemplate
    from ._constraints import Constraints

Tokens = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
# A long text is counted in pieces of so many characters. A cut adds at most a few tokens.
_PIECE = 2**15
_TOKENS_FROM_CUT = 64


class ChatIds(list[int]):
    """A templated chat's ids. The first `history` are its messages, where a marker is only text.

    They keep that when they are passed back as a prompt, which the ids alone could not always tell.
    """

    history = 0


def history_of(ids: object) -> int:
    return min(ids.history, len(ids)) if isinstance(ids, ChatIds) else 0


def refuse_template_options(options: Mapping[str, Any]) -> None:
    for name in ("tools", "chat_template_kwargs"):
        if name in options:
            raise ArgumentError(f"{name} needs a list of messages, since it goes to the template")


def _close(engine: _core.Engine) -> None:
    """The garbage collector may run on a thread that the engine would wait for."""
    if _core.is_in_store_call():
        threading.Thread(target=engine.close, daemon=False).start()
    else:
        engine.close()


class Model:
    """The Generator, its trees and its runs share this. The engine closes when the last lets go."""

    def __init__(self, folder: Path, engine: _core.Engine) -> None:
        self.engine = engine
        weakref.finalize(self, _close, engine)
        self.context_length: int = engine.info()["context_length"]
        self._folder = folder
        self._config = read_tokenizer_config(folder)
        self.tokenizer = _tokenizer.load(folder, self._config)

    @cached_property
    def _chat_template(self) -> ChatTemplate:
        from ._chat import ChatTemplate

        return ChatTemplate(self._folder, self._config, self.tokenizer)

    @cached_property
    def constraints(self) -> Constraints:
        from ._constraints import Constraints

        return Constraints(self.engine)

    def checked_text(self, name: str, value: object, most: int | None) -> str:
        """Refuses a text that is sure to have more than `most` tokens, without tokenising it all.

        A tokenizer takes hundreds of bytes for each token.
        """
        text = _checks.text(name, value)
        if most is None or len(text) <= max(most, _PIECE):
            return text
        tokens = 0
        for start in range(0, len(text), _PIECE):
            tokens += len(self.tokenizer.encode_rendered(text[start : start + _PIECE]))
            tokens -= _TOKENS_FROM_CUT
            if tokens > most:
                raise self.too_long(name, f"more than {tokens}", most)
        return text

    def too_long(self, name: str, tokens: object, most: int) -> CapacityError:
        """For the context, it has OpenAI's words, which clients look for."""
        limit = (
            "This model's maximum context length" if most == self.context_length else "The limit"
        )
        return CapacityError(
            f"{name} has {tokens} tokens. {limit} is {most} tokens, so shorten it."
        )

    def prompt_ids(self, prompt: object, options: Mapping[str, Any]) -> list[int]:
        """Text and ids are taken as given. Only a list of messages is templated."""
        given = prompt
        if not isinstance(prompt, str):
            prompt = _checks.items("the prompt", prompt, "text, token ids or a list of messages")
            if prompt and isinstance(prompt[0], Mapping):
                return self.chat_ids(prompt, options, self.context_length)
            if prompt and isinstance(prompt[0], str):
                raise ArgumentTypeError(
                    "the prompt is a list of strings. For several, use generate_many() or "
                    'search.solve_many(). A message is such as {"role": "user", "content": "Hi"}.'
                )
        # A chat's ids may come with the template's options, for the turns that are appended later.
        if not history_of(given):
            refuse_template_options(options)
        if isinstance(prompt, str):
            text = self.checked_text("the prompt", prompt, self.context_length)
            return self.tokenizer.encode_prompt(text)
        ids = ChatIds(_checks.token_ids("the prompt", prompt))
        ids.history = history_of(given)
        return ids

    def chat_ids(
        self,
        messages: Sequence[object],
        options: Mapping[str, Any],
        most: int | None,
        after_answer: bool = False,
    ) -> ChatIds:
        template, tokenizer = self._chat_template, self.tokenizer
        arguments = options.get("chat_template_kwargs", {})
        # A template copies its text many times. It may drop an answer's thinking, but nothing else.
        for message in messages:
            fields = message if isinstance(message, Mapping) else {}
            if fields.get("role") != "assistant" and isinstance(
                content := fields.get("content"), str
            ):
                self.checked_text("a message", content, most)
        text, turn = template.render(messages, options.get("tools"), arguments, after_answer)
        encode = tokenizer.encode_continuation if after_answer else tokenizer.encode_rendered
        self.checked_text("the chat", template.quoting.unquote(text), most)
        ids = ChatIds(template.quoting.encode(text, encode))
        ids.history, turn_bytes = len(ids), len(template.quoting.unquote(turn).encode())
        while ids.history > 0 and turn_bytes > 0:
            ids.history -= 1
            turn_bytes -= len(self.engine.token_bytes(ids[ids.history]))
        return ids

    def next_turn_ids(
        self, messages: Sequence[object], options: Mapping[str, Any], eos: Sequence[int]
    ) -> ChatIds:
        """What the template puts after an answer, without the `eos` that the answer ended with."""
        ids = self.chat_ids(messages, options, self.context_length, after_answer=True)
        written = ids.index(eos[0]) + 1 if eos and eos[0] in ids[:2] else 0
        del ids[:written]
        ids.history = max(0, ids.history - written)
        return ids

    def continuation_ids(self, name: str, tokens: object) -> list[int]:
        if isinstance(tokens, str):
            return self.tokenizer.encode_continuation(
                self.checked_text(name, tokens, self.context_length)
            )
        return _checks.token_ids(name, tokens, "text or token ids")
