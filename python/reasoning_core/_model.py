"""A loaded model: the core's engine, with the tokenizer and template that make its prompts."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _checks, _core, _tokenizer
from ._errors import ArgumentError, ArgumentTypeError, CapacityError
from ._files import read_tokenizer_config
from ._progress import loading_bar
from ._turns import EarlierTurn

if TYPE_CHECKING:
    from ._chat import ChatTemplate
    from ._constraints import Constraints
    from ._tools.calling import Calling
    from ._tools.lark import SpecialTokens
    from ._tools.toolset import Toolset

Tokens = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
# The tokens of a long text are counted in pieces of _PIECE characters. Cutting the text adds at
# most _TOKENS_FROM_CUT tokens for each piece.
_PIECE = 2**15
_TOKENS_FROM_CUT = 64


class ChatIds(list[int]):
    """The token ids of a templated chat, which remember where the chat's messages end.

    The first `history` ids are the messages, in which a thinking marker is only text. The count
    survives when a user passes the ids back as a prompt. It cannot always be told from the ids.
    """

    history = 0
    messages: Sequence[object] = ()
    """The ids were rendered from these. A reward model renders them with its own template."""


def history_of(ids: object) -> int:
    return min(ids.history, len(ids)) if isinstance(ids, ChatIds) else 0


def refuse_template_options(options: Mapping[str, Any]) -> None:
    for name in ("tools", "chat_template_kwargs"):
        if name in options:
            raise ArgumentError(f"{name} needs a list of messages, since it goes to the template")


def _close(engine: _core.Engine) -> None:
    """Closes the engine when its Model is collected.

    The garbage collector may run on a thread that is calling the remote store. The engine waits for
    those threads as it closes, so in that case another thread closes it.
    """
    if _core.is_in_store_call():
        threading.Thread(target=engine.close, daemon=False).start()
    else:
        engine.close()


def _warn(message: str) -> None:
    # The stack level attributes the warning to the line that called Generator() or RewardModel().
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def load_model(
    folder: Path, options: _core.EngineOptions, store: object = None, gives_rewards: bool = False
) -> Model:
    with loading_bar() as progress:
        engine = _core.Engine(os.fsencode(folder), options, store, _warn, progress, gives_rewards)
    return Model(folder, engine)


class Model:
    """The state that a Generator shares with its trees and runs.

    The engine closes when the last of them is gone.
    """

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

        return ChatTemplate(
            self._folder, self._config, self.tokenizer, self.engine.thinking_markers()
        )

    @cached_property
    def constraints(self) -> Constraints:
        from ._constraints import Constraints

        return Constraints(self.engine)

    @cached_property
    def _special_tokens(self) -> SpecialTokens:
        from ._tools.lark import SpecialTokens

        return SpecialTokens(self.engine.special_tokens())

    @cached_property
    def vocabulary_digest(self) -> bytes:
        """Models with equal digests mean the same by each token id."""
        return self.engine.vocabulary_digest()

    def calling(self, tools: Toolset, shows_special: bool) -> Calling:
        from ._tools.calling import Calling

        return Calling(self._chat_template.tools.format, self._special_tokens, tools, shows_special)

    def checked_text(self, name: str, value: object, most: int | None) -> str:
        """Refuses a text that is sure to have more than `most` tokens, without tokenising it all.

        This bounds memory, since a tokenizer takes hundreds of bytes for each token.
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
        """Returns the error for a long text.

        For the context's limit, the message uses OpenAI's wording, which clients look for.
        """
        limit = (
            "This model's maximum context length" if most == self.context_length else "The limit"
        )
        return CapacityError(
            f"{name} has {tokens} tokens. {limit} is {most} tokens, so shorten it."
        )

    def prompt_ids(self, prompt: object, options: Mapping[str, Any]) -> list[int]:
        """Returns a prompt's token ids. The chat template applies only to a list of messages."""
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
        if isinstance(given, ChatIds):
            ids.history, ids.messages = history_of(given), given.messages
        return ids

    def chat_ids(
        self,
        messages: Sequence[object],
        options: Mapping[str, Any],
        most: int | None,
        earlier: EarlierTurn | None = None,
    ) -> ChatIds:
        template, tokenizer = self._chat_template, self.tokenizer
        # Long messages are refused before rendering, since a template copies its text many times.
        # Answers are exempt, because a template may drop their thinking. It drops nothing else.
        for message in messages:
            fields = message if isinstance(message, Mapping) else {}
            if fields.get("role") != "assistant" and isinstance(
                content := fields.get("content"), str
            ):
                self.checked_text("a message", content, most)
        text, turn = template.render(messages, options, earlier)
        encode = tokenizer.encode_continuation if earlier else tokenizer.encode_rendered
        self.checked_text("the chat", template.quoting.unquote(text), most)
        ids = ChatIds(template.quoting.encode(text, encode))
        ids.messages = messages
        ids.history, turn_bytes = len(ids), len(template.quoting.unquote(turn).encode())
        while ids.history > 0 and turn_bytes > 0:
            ids.history -= 1
            turn_bytes -= len(self.engine.token_bytes(ids[ids.history]))
        return ids

    def next_turn_ids(
        self,
        messages: Sequence[object],
        options: Mapping[str, Any],
        eos: Sequence[int],
        earlier: EarlierTurn,
    ) -> ChatIds:
        """Returns the ids that follow an answer, without any `eos` that the answer ended with."""
        ids = self.chat_ids(messages, options, self.context_length, earlier)
        written = ids.index(eos[0]) + 1 if eos and eos[0] in ids[:2] else 0
        del ids[:written]
        ids.history = max(0, ids.history - written)
        return ids

    def quoted_ids(self, text: str) -> list[int]:
        """Returns the ids of text in an assistant's message, where no tag is a special token."""
        quoting = self._chat_template.quoting
        quoted = quoting.quoter()(
            self.checked_text("a step", text, self.context_length), "assistant"
        )
        return quoting.encode(quoted, self.tokenizer.encode_continuation)

    def continuation_ids(self, name: str, tokens: object) -> list[int]:
        if isinstance(tokens, str):
            return self.tokenizer.encode_continuation(
                self.checked_text(name, tokens, self.context_length)
            )
        return _checks.token_ids(name, tokens, "text or token ids")
