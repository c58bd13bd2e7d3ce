"""Keeps special tokens in messages as text, so that nobody can forge a turn with them.

Before the template runs, a random word is inserted into each control token that a message spells
out. This is called quoting. The only intact control tokens are then the template's own. The word is
removed again when the text is tokenised.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from ._errors import ArgumentError
from ._tokenizer import Tokenizer, any_of

_WINDOW = 2**13
# The number of quoted tokens is limited, since each adds the whole word to the text.
_MOST_QUOTED = 2**16
_TAG = re.compile(r"<.+>|\[.+\]")
# A model writes the tags that match this within its own turn, and instructions may show it how.
_MODEL_TAGS = re.compile("think|thought|tool", re.IGNORECASE)


class Quoting:
    """Quotes the control tokens in messages, and tokenises the template's output.

    Control tokens are the special tokens, and the added tags that `template` builds turns from. The
    second kind matters since some models, such as DeepSeek-R1, do not mark theirs as special.
    """

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        control = {
            token
            for token, is_special in tokenizer.added_tokens().items()
            if len(token) > 1 and (is_special or (_TAG.fullmatch(token) and token in template))
        }
        self._longest = max(map(len, control), default=0)
        self._control = re.compile(f"({any_of(control)})")
        self._start_of_any = re.compile(f"(?={any_of(control)})(?s:.)")
        others = (token for token in control if not _MODEL_TAGS.search(token))
        self._start_of_others = re.compile(f"(?={any_of(others)})(?s:.)")
        # Only letters and digits come through a template's tojson and repr unchanged.
        self._word = f"q{secrets.token_hex(12)}"

    def quoter(self) -> Callable[[Any, str], Any]:
        """Returns a function that takes a JSON value and its role, and returns a quoted copy.

        Each chat needs a new function, since the function counts the tokens that it quotes.
        """
        count = 0

        def quote(value: Any, role: str) -> Any:
            nonlocal count
            if isinstance(value, dict):
                return {quote(key, role): quote(item, role) for key, item in value.items()}
            if isinstance(value, list):
                return [quote(item, role) for item in value]
            if not isinstance(value, str):
                return value
            # System and assistant messages may use the model's own tags, so those stay intact.
            keeps_own = role in ("system", "developer", "assistant")
            start = self._start_of_others if keeps_own else self._start_of_any
            cuts = [0, *self._after_first_characters(start, value), len(value)]
            if (count := count + len(cuts) - 2) > _MOST_QUOTED:
                raise ArgumentError(f"a chat may spell out at most {_MOST_QUOTED:,} special tokens")
            return self._word.join(value[first:last] for first, last in itertools.pairwise(cuts))

        return quote

    def _after_first_characters(self, start: re.Pattern[str], text: str) -> Iterator[int]:
        """Yields the offset just after the first character of each control token in the text.

        The search goes window by window, since one search holds the GIL until it finds a match.
        """
        for first in range(0, len(text), _WINDOW):
            for match in start.finditer(text, first, first + _WINDOW + self._longest):
                if match.start() < first + _WINDOW:
                    yield match.end()

    def unquote(self, text: str) -> str:
        return text.replace(self._word, "")

    def encode(self, text: str, encode_start: Callable[[str], list[int]]) -> list[int]:
        """Tokenises a template's output, with the quoted control tokens as ordinary text.

        `encode_start` encodes the text before the first quoted part, or all of it if there is none.
        """
        if self._word not in text:
            return encode_start(text)
        ids: list[int] = []
        encode, ordinary = encode_start, ""
        for part in self._control.split(text):
            if self._word not in part:
                ordinary += part
                continue
            ids += encode(ordinary) + self._encode_as_text(self.unquote(part))
            encode, ordinary = self._tokenizer.encode_continuation, ""
        return ids + encode(ordinary)

    def _encode_as_text(self, text: str) -> list[int]:
        encode = self._tokenizer.encode_plain
        ids = encode(text)
        spelt = set(self._control.findall(text))
        control = {one for token in spelt for one in self._tokenizer.encode_continuation(token)}
        # A Unigram model has its special tokens among its ordinary pieces, and so still finds them.
        return (
            ids if control.isdisjoint(ids) else [one for letter in text for one in encode(letter)]
        )
