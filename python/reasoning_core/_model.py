"""A loaded model: the core's engine, and the means to turn prompts into ids for it."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _checks, _core, _grammar, _tokenizer
from ._errors import ArgumentError, ArgumentTypeError, missing_extra
from ._files import read_tokenizer_config

if TYPE_CHECKING:
    from ._chat import ChatTemplate

Tokens = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class ChatIds(list[int]):
    """A templated chat's ids. The first `history` are its messages, where a marker is only text.

    They keep that when they are passed back as a prompt, which the ids alone could not always tell.
    """

    history = 0


def history_of(ids: object) -> int:
    return min(ids.history, len(ids)) if isinstance(ids, ChatIds) else 0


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
        self._folder = folder
        self._config = read_tokenizer_config(folder)
        self.tokenizer = _tokenizer.load(folder, self._config)

    @cached_property
    def _chat_template(self) -> ChatTemplate:
        from ._chat import ChatTemplate

        return ChatTemplate(self._folder, self._config, self.tokenizer)

    @cached_property
    def _compile(self) -> Callable[[str, str], _core.Constraint]:
        try:
            from llguidance import _lib
        except ModuleNotFoundError as error:
            raise missing_extra("a schema or a grammar", "grammar", error) from None
        compiler = _core.GrammarCompiler(self.engine, os.fsencode(str(_lib.__file__)))
        # By namespace, so that timing tells one nothing about another's schemas.
        return functools.lru_cache(64)(lambda lark, _namespace: compiler.compile(lark))

    def constraint(self, lark: str, namespace: str) -> _core.Constraint:
        if len(lark.encode()) > _grammar.MOST_BYTES or "\0" in lark:
            raise ArgumentError("a schema or a grammar has at most 256 KiB, and no zero byte")
        compile_lark = self._compile
        try:
            return compile_lark(lark, namespace)
        except ArgumentError as error:
            raise ArgumentError(f"cannot enforce this schema or grammar: {error}") from None

    def prompt_ids(self, prompt: object, options: Mapping[str, Any]) -> list[int]:
        """Text and ids are taken as given. Only a list of messages is templated."""
        given = prompt
        if not isinstance(prompt, str):
            prompt = _checks.items("the prompt", prompt, "text, token ids or a list of messages")
            if prompt and isinstance(prompt[0], Mapping):
                return self.chat_ids(prompt, options)
            if prompt and isinstance(prompt[0], str):
                raise ArgumentTypeError(
                    "the prompt is a list of strings. For several, use generate_many() or "
                    'search.solve_many(). A message is such as {"role": "user", "content": "Hi"}.'
                )
        for name in ("tools", "chat_template_kwargs"):
            if name in options:
                raise ArgumentError(
                    f"{name} needs a list of messages, since it goes to the template"
                )
        if isinstance(prompt, str):
            return self.tokenizer.encode_prompt(_checks.text("the prompt", prompt))
        ids = ChatIds(_checks.token_ids("the prompt", prompt))
        ids.history = history_of(given)
        return ids

    def chat_ids(
        self, messages: Sequence[object], options: Mapping[str, Any], after_answer: bool = False
    ) -> ChatIds:
        template, tokenizer = self._chat_template, self.tokenizer
        arguments = options.get("chat_template_kwargs", {})
        text, turn = template.render(messages, options.get("tools"), arguments, after_answer)
        encode = tokenizer.encode_continuation if after_answer else tokenizer.encode_rendered
        ids = ChatIds(template.quoting.encode(_checks.text("a message", text), encode))
        ids.history, turn_bytes = len(ids), len(template.quoting.unquote(turn).encode())
        while ids.history > 0 and turn_bytes > 0:
            ids.history -= 1
            turn_bytes -= len(self.engine.token_bytes(ids[ids.history]))
        return ids

    def next_turn_ids(
        self, messages: Sequence[object], options: Mapping[str, Any], eos: Sequence[int]
    ) -> ChatIds:
        """What the template puts after an answer, without the `eos` that the answer ended with."""
        ids = self.chat_ids(messages, options, after_answer=True)
        written = ids.index(eos[0]) + 1 if eos and eos[0] in ids[:2] else 0
        del ids[:written]
        ids.history = max(0, ids.history - written)
        return ids

    def continuation_ids(self, name: str, tokens: object) -> list[int]:
        if isinstance(tokens, str):
            return self.tokenizer.encode_continuation(_checks.text(name, tokens))
        return _checks.token_ids(name, tokens, "text or token ids")
