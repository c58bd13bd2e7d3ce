"""Formats log-probabilities as clients expect them. Long lists are encoded as they are sent."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import reasoning_core as rc

from ._encoding import array

Json = dict[str, Any]
Ranked = Mapping[int, float]
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
_MOST_NAMES_KEPT = 2**15


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


@dataclasses.dataclass
class TokenLogprobs:
    """Consecutive tokens with their log-probabilities.

    A prompt's first token has no log-probability, so `logprobs` and `tops` may be shorter than
    `ids`.
    """

    ids: list[int]
    logprobs: Sequence[float]
    tops: Sequence[Ranked]
    """The likeliest tokens at each position. The sequence is empty if they were not requested."""
    _characters: int | None = None

    @classmethod
    def of(cls, piece: rc.Delta | rc.Completion) -> Self:
        return cls(piece.token_ids, piece.logprobs, piece.top_logprobs)

    @property
    def entries(self) -> int:
        """The number of entries (see _encoding) that each token takes to encode."""
        return 1 + (len(self.tops[0]) if self.tops else 0)

    def own(self) -> Iterator[float | None]:
        """Yields each token's own log-probability, or None for a token that has none."""
        return itertools.chain([None] * (len(self.ids) - len(self.logprobs)), self.logprobs)

    def positions(self) -> Iterator[tuple[int, float | None, Ranked]]:
        unscored: list[Ranked] = [{}] * (len(self.ids) - len(self.logprobs))
        tops = itertools.chain(unscored, self.tops, itertools.repeat({}))
        return zip(self.ids, self.own(), tops, strict=False)

    def characters(self, names: "TokenNames") -> int:
        if self._characters is None:
            self._characters = sum(names.characters(token) for token in self.ids)
        return self._characters


@dataclasses.dataclass
class Prompt:
    """One prompt's ids, echo and scores, which all of its choices share."""

    ids: list[int]
    echo: str | None = None
    top: int = 0
    """How many of the likeliest tokens `prompt_logprobs` is to show at each position."""
    ranks_known: int = 0
    """How many of the likeliest tokens `ranked` has at each position.

    The prompt's own token follows them if it is not among them.
    """
    ranked: Sequence[Ranked] = ()
    """The ranked log-probabilities at each token but the first, if they were requested."""
    scored: TokenLogprobs | None = None
    """The prompt's tokens with their log-probabilities, if the request echoes both."""
    first_offset: int = 0

    def take_scores(self, ranked: Sequence[Ranked], names: "TokenNames", logprobs: bool) -> None:
        self.ranked = ranked
        if self.echo is None or not logprobs:
            return
        own = [top[token] for token, top in zip(self.ids[1:], ranked, strict=True)]
        self.scored = TokenLogprobs(self.ids, own, ranked)
        # The echoed text lacks what the tokenizer put before it, such as a BOS token.
        self.first_offset = len(self.echo) - self.scored.characters(names)


class Vocabulary:
    """Looks tokens up by id, and caches recent ones, since a reply repeats them often."""

    def __init__(self, gen: rc.Generator) -> None:
        @functools.lru_cache(_MOST_NAMES_KEPT)
        def piece(token: int) -> tuple[str, bytes, int]:
            """Returns the token's name, its bytes, and how many characters start in it."""
            data = gen.token_bytes(token)
            try:
                name = data.decode()
            except UnicodeDecodeError:
                name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
            return name, data, sum(byte & 0xC0 != 0x80 for byte in data)

        self.piece = piece


class TokenNames:
    """Formats tokens and their log-probabilities for one request."""

    def __init__(self, vocabulary: Vocabulary, as_ids: bool, top: int) -> None:
        """`top` is the number of likeliest tokens that `logprobs` shows at each position."""
        self._piece = vocabulary.piece
        self._as_ids = as_ids
        self._top = top

    def name(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else self._piece(token)[0]

    def characters(self, token: int) -> int:
        return self._piece(token)[2]

    def for_chat(self, span: TokenLogprobs) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = self._piece(token)[1]
            return {"token": self.name(token), "logprob": finite(logprob), "bytes": list(data)}

        content = (
            entry(token, logprob or 0.0) | {"top_logprobs": [entry(*one) for one in top.items()]}
            for token, logprob, top in span.positions()
        )
        return {"content": array(content, len(span.ids), span.entries), "refusal": None}

    def for_text(self, spans: list[TokenLogprobs], offset: int) -> Json:
        """Returns the `logprobs` of /v1/completions. `offset` is the first token's in the text."""
        count = sum(len(one.ids) for one in spans)

        def ids() -> Iterator[int]:
            return (token for one in spans for token in one.ids)

        own = (value for one in spans for value in one.own())
        tops = (
            None if logprob is None else self._by_name(top, token, logprob)
            for one in spans
            for token, logprob, top in one.positions()
        )
        starts = itertools.accumulate(map(self.characters, ids()), initial=offset)
        return {
            "tokens": array(map(self.name, ids()), count),
            "token_logprobs": array((None if one is None else finite(one) for one in own), count),
            "top_logprobs": array(tops, count, self._top + 1),
            "text_offset": array((max(one, 0) for one in itertools.islice(starts, count)), count),
        }

    def by_id(self, prompt: Prompt) -> object:
        """Returns `prompt_logprobs` in vLLM's format.

        A token that is not among the likeliest has no rank.
        """

        def entries(token: int, ranked: Ranked) -> Iterable[tuple[int, Json]]:
            for rank, (one, logprob) in enumerate(ranked.items(), 1):
                if rank <= prompt.top or one == token:
                    known = rank if rank <= prompt.ranks_known else None
                    name = self._piece(one)[0]
                    yield one, {"logprob": finite(logprob), "rank": known, "decoded_token": name}

        later = map(dict, map(entries, itertools.islice(prompt.ids, 1, None), prompt.ranked))
        return array(itertools.chain([None], later), len(prompt.ids), prompt.top + 1)

    def _by_name(self, ranked: Ranked, token: int, logprob: float) -> dict[str, float]:
        named: dict[str, float] = {}
        for one, value in (*itertools.islice(ranked.items(), self._top), (token, logprob)):
            named.setdefault(self.name(one), finite(value))
        return named
