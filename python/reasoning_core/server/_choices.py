"""One sequence as a choice on the wire, whole or in chunks."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import reasoning_core as rc

from ._errors import Refusal
from ._tools import CallReader

Json = dict[str, Any]
Piece = rc.Delta | rc.Completion
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


class Choice(Protocol):
    def opening(self, so_far: rc.Completion) -> Json | None:
        """A stream's first chunk, once the prompt is computed."""

    def piece(self, delta: Piece) -> Json | None:
        """None if there is nothing to say yet."""

    def closing(self, result: rc.Completion) -> Json: ...

    def whole(self, result: rc.Completion) -> Json: ...


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def _ending(result: rc.Completion) -> Json:
    if result.finish_reason == "cancelled":
        raise Refusal(503, "the server is shutting down", code="unavailable")
    reason = "stop" if result.finish_reason in ("eos", "stop") else "length"
    return {
        "finish_reason": reason,
        "thinking_end": result.thinking_end,
        "governor": result.governor,
    }


def _reasoning(text: str | None) -> Json:
    return {"reasoning_content": text, "reasoning": text}


class ChatChoice:
    def __init__(self, gen: rc.Generator, logprobs: bool, reader: CallReader | None) -> None:
        self._gen = gen
        self._wants_logprobs = logprobs
        self._reader = reader
        self._calls_sent = 0

    def opening(self, so_far: rc.Completion) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}

    def piece(self, delta: Piece) -> Json | None:
        news = self._answer(delta.text, last=False)
        if delta.reasoning:
            news |= _reasoning(delta.reasoning)
        if self._wants_logprobs:
            return {"delta": news, "logprobs": self._logprobs(delta), "finish_reason": None}
        return {"delta": news, "finish_reason": None} if news else None

    def closing(self, result: rc.Completion) -> Json:
        return {"delta": self._answer("", last=True), **self._ending(result)}

    def whole(self, result: rc.Completion) -> Json:
        message: Json = {"role": "assistant", "content": result.text, "refusal": None}
        if self._reader:
            content = self._reader.read(result.text, last=True)
            if self._reader.calls:
                message |= {"content": content or None, "tool_calls": self._reader.calls}
        message |= _reasoning(result.reasoning or None)
        logprobs = self._logprobs(result) if self._wants_logprobs else None
        return {"message": message, "logprobs": logprobs, **self._ending(result)}

    def _answer(self, text: str, last: bool) -> Json:
        if not self._reader:
            return {"content": text} if text else {}
        content = self._reader.read(text, last)
        news: Json = {"content": content} if content else {}
        if calls := list(enumerate(self._reader.calls))[self._calls_sent :]:
            news["tool_calls"] = [{"index": index, **call} for index, call in calls]
            self._calls_sent += len(calls)
        return news

    def _ending(self, result: rc.Completion) -> Json:
        ending = _ending(result)
        if self._reader and self._reader.calls and ending["finish_reason"] == "stop":
            ending["finish_reason"] = "tool_calls"
        return ending

    def _logprobs(self, piece: Piece) -> Json:
        tops = piece.top_logprobs or [{}] * len(piece.token_ids)
        content = [
            self._entry(token, logprob)
            | {"top_logprobs": [self._entry(*one) for one in top.items()]}
            for token, logprob, top in zip(piece.token_ids, piece.logprobs, tops, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._gen.token_bytes(token)
        return {"token": _name(data), "logprob": finite(logprob), "bytes": list(data)}


class TextChoice:
    """Its text has the thinking in it, with the markers, as the model wrote it."""

    def __init__(
        self, gen: rc.Generator, logprobs: bool, echo: tuple[str, list[int]] | None
    ) -> None:
        self._gen = gen
        self._wants_logprobs = logprobs
        self._echo = echo
        self._offset = 0

    def opening(self, so_far: rc.Completion) -> Json | None:
        if not self._echo:
            return None
        text, ids = self._echo
        if self._wants_logprobs:  # The text lacks what the tokenizer put before it, such as a BOS.
            self._offset = len(text) - sum(_characters(self._gen.token_bytes(one)) for one in ids)
        ranked = so_far.prompt_logprobs
        own = [top[token] for token, top in zip(ids[1:], ranked, strict=False)]
        logprobs = self._logprobs(ids, [None, *own], [{}, *ranked])
        return {"text": text, "logprobs": logprobs, "finish_reason": None}

    def piece(self, delta: Piece) -> Json | None:
        chunk = self._chunk(delta)
        return chunk if chunk["text"] or self._wants_logprobs else None

    def closing(self, result: rc.Completion) -> Json:
        return {"text": "", "logprobs": None, **_ending(result)}

    def whole(self, result: rc.Completion) -> Json:
        ending = _ending(result)
        before, choice = self.opening(result), self._chunk(result)
        if before:
            choice["text"] = before["text"] + choice["text"]
            for name, values in (before["logprobs"] or {}).items():
                choice["logprobs"][name][:0] = values
        return choice | ending

    def _chunk(self, piece: Piece) -> Json:
        tops = piece.top_logprobs or [{}] * len(piece.token_ids)
        logprobs = self._logprobs(piece.token_ids, piece.logprobs, tops)
        return {"text": piece.text_with_reasoning, "logprobs": logprobs, "finish_reason": None}

    def _logprobs(
        self, ids: list[int], own: Sequence[float | None], tops: Sequence[Mapping[int, float]]
    ) -> Json | None:
        if not self._wants_logprobs:
            return None
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in zip(ids, own, tops, strict=False):
            data = self._gen.token_bytes(token)
            table["tokens"].append(_name(data))
            table["token_logprobs"].append(None if logprob is None else finite(logprob))
            table["top_logprobs"].append(
                None if logprob is None else self._by_name({**top, token: logprob})
            )
            table["text_offset"].append(max(self._offset, 0))
            self._offset += _characters(data)
        return table

    def _by_name(self, ranked: Mapping[int, float]) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in ranked.items():
            named.setdefault(_name(self._gen.token_bytes(token)), finite(logprob))
        return named


def _characters(data: bytes) -> int:
    """Those that start in it."""
    return sum(byte & 0xC0 != 0x80 for byte in data)


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
