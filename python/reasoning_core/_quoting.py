"""Keeps what messages say as text, so that nobody can forge a turn with a special token.

Before the template runs, a random word is put into each control token that a message spells. The
template then has the only whole ones. The word is taken out again as the text is tokenised.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from ._errors import ArgumentError
from ._tokenizer import Tokenizer, any_of

_WINDOW = 2**13
_MOST_QUOTED = 2**16  # Each makes the text longer by the whole word.
_TAG = re.compile(r"<.+>|\[.+\]")
# A model writes these within its own turn, and instructions show it how.
_MODEL_S_OWN = re.compile("think|thought|tool", re.IGNORECASE)


class Quoting:
    """Control tokens are the special ones, and the added tags that `template` builds turns from.

    The second kind matters since some models, such as DeepSeek-R1, do not mark theirs as special.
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
        others = (token for token in control if not _MODEL_S_OWN.search(token))
        self._start_of_others = re.compile(f"(?={any_of(others)})(?s:.)")
        # Only letters and digits come through a template's tojson and repr unchanged.
        self._word = f"q{secrets.token_hex(12)}"

    def quoter(self) -> Callable[[Any, str], Any]:
        """Gives a function from a value in JSON's types, and its role, to a quoted copy.

        It is for one chat, since it counts the tokens that it quotes.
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
            # The system and the assistant keep the model's own tags.
            keeps_own = role in ("system", "developer", "assistant")
            start = self._start_of_others if keeps_own else self._start_of_any
            cuts = [0, *self._after_first_characters(start, value), len(value)]
            if (count := count + len(cuts) - 2) > _MOST_QUOTED:
                raise ArgumentError(f"a chat may spell out at most {_MOST_QUOTED:,} special tokens")
            return self._word.join(value[first:last] for first, last in itertools.pairwise(cuts))

        return quote

    def _after_first_characters(self, start: re.Pattern[str], text: str) -> Iterator[int]:
        """It searches window by window, since one search keeps the GIL until it has a match."""
        for first in range(0, len(text), _WINDOW):
            for match in start.finditer(text, first, first + _WINDOW + self._longest):
                if match.start() < first + _WINDOW:
                    yield match.end()

    def unquote(self, text: str) -> str:
        return text.replace(self._word, "")

    def encode(self, text: str, encode_start: Callable[[str], list[int]]) -> list[int]:
        """A template's output. `encode_start` takes all of it unless something was quoted."""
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
