"""Turns text, ids, chats and paths into a reward model's tokens, and finds where steps end."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import _checks
from .._errors import ArgumentError, ModelError
from .._model import Model
from .._tree import Node
from .head import Kind

Chat = list[dict[str, str]]
# Qwen's process reward models were trained with this token after each step.
_MARKER = "<extra_0>"
_CONTINUING = {"chat_template_kwargs": {"continue_final_message": True}}


class Input(NamedTuple):
    """A text to score, as tokens."""

    ids: list[int]
    ends: list[int]
    """The positions that get a score, which rise. A sequence model has only one."""


class Inputs:
    """Lays texts out as one reward model expects them.

    A path's tokens start with those of its parent, apart from what closes the parent's last step.
    So the prefix cache follows the search's tree.
    """

    def __init__(
        self, model: Model, kind: Kind, step: str, uses_template: bool, padding: object
    ) -> None:
        self._model = model
        self._kind = kind
        self._step = step
        self._uses_template = uses_template
        self._padding = padding
        self._bytes_of = functools.cache(model.engine.token_bytes)
        # The closer is the tokens that follow each step. The step's score is read at its last one.
        is_marked = kind == "process"
        self._closer = model.tokenizer.encode_continuation(_MARKER if is_marked else step)
        if is_marked and len(self._closer) != 1:
            raise ModelError(f"the tokenizer has no token {_MARKER}, which ends this model's steps")

    def of(self, given: object) -> Input:
        """Lays out text or ids as they are, and a list of messages as a chat with its answer."""
        if not isinstance(given, str):
            given = _checks.items("what is scored", given, "text, token ids or a list of messages")
            if given and isinstance(given[0], Mapping):
                from .._chat import spoken

                chat = spoken(given)
                # Only the caller's markers count. Those that a model writes stay text.
                is_marked = self._kind == "process" and _MARKER in chat[-1]["content"]
                return self._of_chat(chat, _MARKER if is_marked else self._step)
        return self._of_ids(self._model.prompt_ids(given, {}))

    def of_node(self, node: Node) -> Input:
        """Lays out a node's path. In a chat, the thinking is the start of the answer."""
        path, messages = node._path(), node._context.messages
        if path[0].id not in messages:
            return self._of_raw_path(path[0], node)
        chat: Chat = []
        for above, below in zip([None, *path], path, strict=False):
            if below.id in messages:
                chat = (self._with_reply(chat, above) if above else chat) + messages[below.id]
        return self._of_chat(self._with_reply(chat, node), self._step)

    def _with_reply(self, chat: Chat, node: Node) -> Chat:
        """Adds the turn that ends at `node`. It goes on from an assistant's last message."""
        thinking, answer = node.path_reasoning.strip(), node._handle.path_answer()
        reply = self._step.join(filter(None, (thinking, answer.lstrip()))) if thinking else answer
        if chat[-1]["role"] == "assistant":
            chat, reply = chat[:-1], chat[-1]["content"] + reply
        return [*chat, {"role": "assistant", "content": reply}]

    def _of_raw_path(self, root: Node, node: Node) -> Input:
        """Lays out a path whose prompt was text or ids, with no template."""
        model, policy = self._model, node._context.model
        if self._kind != "sequence":
            return self._of_steps(root.raw_text, node.path_text[len(root.raw_text) :], self._step)
        if model.vocabulary_digest == policy.vocabulary_digest:
            return self._of_ids(node.path_ids)
        return self._of_ids(model.prompt_ids(node.path_text, {}))

    def _of_chat(self, chat: Chat, step: str) -> Input:
        *before, last = chat
        if last["role"] != "assistant":
            raise ArgumentError("the last message must be the assistant's, since it gets the score")
        plain = self._step.join(one["content"] for one in before)
        prompt = before if self._uses_template else plain
        if self._kind == "sequence":
            return self._of_ids(self._encode(prompt, last["content"], is_open=False))
        return self._of_steps(prompt, last["content"], step)

    def _encode(self, prompt: Chat | str, reply: str, is_open: bool) -> list[int]:
        """Encodes a reply after its prompt. An open reply lacks the template's end of turn."""
        model = self._model
        if isinstance(prompt, str):
            return model.prompt_ids(prompt, {}) + model.quoted_ids(reply)
        closed: dict[str, Any] = {"chat_template_kwargs": {"add_generation_prompt": False}}
        chat = [*prompt, {"role": "assistant", "content": reply}]
        return model.chat_ids(chat, _CONTINUING if is_open else closed, model.context_length)

    def _of_steps(self, prompt: Chat | str, reply: str, separator: str) -> Input:
        """Encodes each step by itself, so that its tokens do not depend on the next step."""
        first, *later = [step for step in reply.split(separator) if step.strip()] or [""]
        ids = [*self._encode(prompt, first, is_open=True), *self._closer]
        ends = [len(ids) - 1]
        for step in later:
            ids += self._model.quoted_ids(step) + self._closer
            ends.append(len(ids) - 1)
        return Input(ids, ends)

    def _of_ids(self, ids: list[int]) -> Input:
        """Finds the positions to score among tokens that are taken as given."""
        if not ids:
            raise ArgumentError("what is scored is empty; it needs at least one token")
        if self._kind == "token":
            return Input(ids, self._step_ends(ids))
        if self._kind == "sequence":
            # As in transformers, the score is at the last token that is not padding.
            unpadded = (at for at in reversed(range(len(ids))) if ids[at] != self._padding)
            return Input(ids, [next(unpadded, 0)])
        if not (ends := [at for at, token in enumerate(ids) if token == self._closer[0]]):
            raise ArgumentError(
                f"this model scores at the token {_MARKER}, so put one after each step"
            )
        return Input(ids, ends)

    def _step_ends(self, ids: Sequence[int]) -> list[int]:
        """Returns each token in which the separator of steps ends, and the last token."""
        separator, since = self._step.encode(), b""
        ends = []
        for at in range(len(ids) - 1):
            since = since[-len(separator) :] + self._bytes_of(ids[at])
            if separator in since:
                ends.append(at)
                since = since.rpartition(separator)[2]
        return [*ends, len(ids) - 1]
