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

        return ChatTemplate(self._folder, self._config)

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
        return _checks.token_ids("the prompt", prompt)

    def chat_ids(self, messages: Sequence[object], options: Mapping[str, Any]) -> list[int]:
        arguments = options.get("chat_template_kwargs", {})
        text = self._chat_template.render(messages, options.get("tools"), arguments)
        return self.tokenizer.encode_rendered(_checks.text("a message", text))

    def next_turn_ids(
        self, messages: Sequence[object], options: Mapping[str, Any], eos: Sequence[int]
    ) -> list[int]:
        """What the template puts after an answer, without the `eos` that the answer ended with."""
        arguments = options.get("chat_template_kwargs", {})
        text = self._chat_template.render_after_answer(messages, options.get("tools"), arguments)
        ids = self.tokenizer.encode_continuation(_checks.text("a message", text))
        return ids[ids.index(eos[0]) + 1 :] if eos and eos[0] in ids[:2] else ids

    def continuation_ids(self, name: str, tokens: object) -> list[int]:
        if isinstance(tokens, str):
            return self.tokenizer.encode_continuation(_checks.text(name, tokens))
        return _checks.token_ids(name, tokens, "text or token ids")
