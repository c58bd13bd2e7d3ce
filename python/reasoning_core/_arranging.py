"""Rearranges a chat so that its template loses no message.

Many templates read only one system message, and drop roles that they do not know. To find out what
a template does, the chat is rendered on trial with a numbered mark after each message's text. A
mark that is missing from the output shows which message was dropped.
"""

import re
import secrets
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ._errors import ArgumentError

Chat = list[dict[str, Any]]
MARK = f"m{secrets.token_hex(12)}"
_NUMBERED_MARK = re.compile(rf"{MARK}(\d+)m")


class TooLong(ArgumentError):
    """The template's output exceeds its limit. That is no reason to rearrange the chat."""


class _Trial(NamedTuple):
    """The result of rendering a chat with marks. `is_whole` is true if no message was lost."""

    text: str
    is_whole: bool
    lost: Collection[int]
    """The indices of the messages that the template dropped, or may have refused."""


def arrange(chat: Chat, write: Callable[[Chat], str]) -> tuple[Chat, str]:
    """Returns the first arrangement of the chat that loses no message, and its text with marks.

    It tries the chat as given, then with one merged system message, then with turns that alternate,
    and then with the lost messages turned into the user's. If all of these lose a message, it
    returns the chat as given.
    """
    as_given = _try(chat, write)
    if as_given.is_whole:
        return chat, as_given.text
    merged = _with_one_system_message(chat)
    trial = _try(merged, write)
    if not trial.text:
        merged = _alternating(merged)
        trial = _try(merged, write)
    if not trial.is_whole:
        merged = _as_user_messages(merged, trial.lost)
        trial = _try(merged, write)
    return (merged, trial.text) if trial.is_whole else (chat, as_given.text)


def after_messages(marked: str) -> str:
    """Returns the part of a marked text that follows the last message."""
    return _NUMBERED_MARK.split(marked)[-1]


def _try(chat: Chat, write: Callable[[Chat], str]) -> _Trial:
    marked, needed = list(chat), set()
    for place, message in enumerate(chat):
        content, is_answer = message.get("content"), message["role"] == "assistant"
        # Answers are not required to appear, since templates drop earlier thinking on purpose. An
        # empty answer gets no mark, since templates treat it differently.
        if isinstance(content, str) and (content or not is_answer):
            marked[place] = message | {"content": f"{content}{MARK}{place}m"}
            needed |= set() if is_answer else {place}
    try:
        text = write(marked)
    except TooLong:
        raise
    except ArgumentError:
        return _Trial("", False, _instructions(chat))
    lost = needed - set(map(int, _NUMBERED_MARK.findall(text)))
    return _Trial(text, not lost, lost)


def _instructions(chat: Chat) -> list[int]:
    """Returns the indices of the chat's system and developer messages."""
    return [
        place
        for place, message in enumerate(chat)
        if message["role"] in ("system", "developer") and isinstance(message["content"], str)
    ]


def _with_one_system_message(chat: Chat) -> Chat:
    """Merges all system and developer messages, in order, into one at the start of the chat."""
    places = _instructions(chat)
    if not places:
        return chat
    text = "\n\n".join(chat[place]["content"] for place in places)
    rest = [message for place, message in enumerate(chat) if place not in places]
    return [{"role": "system", "content": text}, *rest]


def _alternating(chat: Chat) -> Chat:
    """Joins a user's text to a user's or a tool's message before it, as Mistral needs."""
    arranged: Chat = []
    for message in chat:
        last = arranged[-1] if arranged else {}
        may_join = last.get("role") in ("user", "tool") and isinstance(last["content"], str)
        if may_join and _is_user_text(message):
            arranged[-1] = last | {"content": f"{last['content']}\n\n{message['content']}"}
        else:
            arranged.append(message)
    return arranged


def _as_user_messages(chat: Chat, places: Collection[int]) -> Chat:
    """Turns the messages at `places` into user messages, and merges them with adjacent ones."""
    arranged: Chat = []
    for place, message in enumerate(chat):
        moved = {"role": "user", "content": message["content"]} if place in places else message
        may_join = arranged and (place in places or place - 1 in places)
        if may_join and all(map(_is_user_text, (arranged[-1], moved))):
            moved = moved | {"content": f"{arranged.pop()['content']}\n\n{moved['content']}"}
        arranged.append(moved)
    return arranged


def _is_user_text(message: dict[str, Any]) -> bool:
    return message["role"] == "user" and isinstance(message["content"], str)
