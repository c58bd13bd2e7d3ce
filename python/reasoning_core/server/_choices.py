"""Formats one sequence as a `choice` of OpenAI's API, either whole or as a stream's chunks."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, Protocol

import reasoning_core as rc

from ._encoding import array
from ._errors import Refusal
from ._logprobs import Prompt, TokenLogprobs, TokenNames

Json = dict[str, Any]
Piece = rc.Delta | rc.Completion


@dataclasses.dataclass(frozen=True)
class OutputOptions:
    """The optional outputs that a request asks for in addition to the text."""

    names: TokenNames
    logprobs: bool
    token_ids: bool
    prompt_logprobs: bool


class Choice(Protocol):
    """Formats one sequence. ChatChoice and TextChoice implement it for the two routes."""

    def entries(self, piece: Piece) -> int:
        """Estimates the work of writing this piece, in entries (see _encoding)."""

    def opening(self) -> Json | None:
        """Returns a stream's first chunk, which is sent once the prompt is computed."""

    def piece(self, delta: Piece) -> Json | None:
        """Returns the chunk for a delta, or None if there is nothing to send yet."""

    def closing(self, result: rc.Completion) -> Json: ...

    def whole(self, result: rc.Completion) -> Json: ...


def ending_of(result: rc.Completion) -> Json:
    if result.finish_reason == "cancelled":
        raise Refusal(503, "the server is shutting down", code="unavailable")
    reason = "stop" if result.finish_reason in ("eos", "stop") else "length"
    return {
        "finish_reason": reason,
        "thinking_end": result.thinking_end,
        "governor": result.governor,
    }


def _token_ids(outputs: OutputOptions, name: str, ids: list[int]) -> Json:
    return {name: array(ids, len(ids))} if outputs.token_ids else {}


def about_prompt(outputs: OutputOptions, prompt: Prompt) -> Json:
    """Returns the prompt's ids and log-probabilities, if the request asked for them.

    A chat has these fields beside its choices, and a text completion has them in each choice.
    """
    fields = _token_ids(outputs, "prompt_token_ids", prompt.ids)
    if outputs.prompt_logprobs:
        fields["prompt_logprobs"] = outputs.names.by_id(prompt)
    return fields


def _call(call: rc.ToolCall | rc.ToolCallDelta) -> Json:
    if isinstance(call, rc.ToolCall):
        place, arguments = {}, json.dumps(call.arguments, ensure_ascii=False)
    else:
        place, arguments = {"index": call.index}, call.arguments
    if call.id is None:
        return {**place, "function": {"arguments": arguments}}
    function = {"name": call.name, "arguments": arguments}
    return {**place, "id": call.id, "type": "function", "function": function}


class ChatChoice:
    def __init__(self, outputs: OutputOptions, shows_reasoning: bool, stops: Sequence[str]) -> None:
        self._outputs = outputs
        self._shows_reasoning = shows_reasoning
        self._stops = stops

    def entries(self, piece: Piece) -> int:
        return 0

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}

    def piece(self, delta: Piece) -> Json | None:
        changes: Json = {"content": delta.text} if delta.text else {}
        if delta.tool_calls:
            calls = enumerate(map(_call, delta.tool_calls))
            changes["tool_calls"] = [{"index": index} | call for index, call in calls]
        if delta.reasoning and self._shows_reasoning:
            changes |= self._reasoning(delta.reasoning)
        tokens = _token_ids(self._outputs, "token_ids", delta.token_ids)
        if self._outputs.logprobs:
            tokens["logprobs"] = self._outputs.names.for_chat(TokenLogprobs.of(delta))
        return {"delta": changes, **tokens, "finish_reason": None} if changes or tokens else None

    def closing(self, result: rc.Completion) -> Json:
        return {"delta": {}, **self._ending(result)}

    def whole(self, result: rc.Completion) -> Json:
        outputs = self._outputs
        message: Json = {"role": "assistant", "content": result.text, "refusal": None}
        if calls := list(map(_call, result.tool_calls)):
            message |= {"content": result.text or None, "tool_calls": calls}
        message |= self._reasoning(result.reasoning if self._shows_reasoning else "")
        return {
            "message": message,
            "logprobs": outputs.names.for_chat(TokenLogprobs.of(result))
            if outputs.logprobs
            else None,
            **_token_ids(outputs, "token_ids", result.token_ids),
            **self._ending(result),
        }

    @staticmethod
    def _reasoning(text: str) -> Json:
        return dict.fromkeys(("reasoning_content", "reasoning"), text or None)

    def _ending(self, result: rc.Completion) -> Json:
        ending = ending_of(result)
        if result.tool_calls and ending["finish_reason"] == "stop":
            ending["finish_reason"] = "tool_calls"
        if result.finish_reason == "stop" and result.governor is None:
            # The stop that ended the run is the one that comes last in the text.
            found = [stop for stop in self._stops if stop in result.raw_text]
            ending["stop_reason"] = max(found, key=result.raw_text.rfind, default=None)
        return ending


class TextChoice:
    """A choice of /v1/completions. Its text includes the thinking and its markers."""

    def __init__(self, outputs: OutputOptions, prompt: Prompt) -> None:
        self._outputs = outputs
        self._prompt = prompt
        self._offset = prompt.first_offset

    def entries(self, piece: Piece) -> int:
        return len(piece.token_ids) if self._outputs.logprobs else 0

    def opening(self) -> Json | None:
        about = about_prompt(self._outputs, self._prompt)
        if self._prompt.echo is None and not about:
            return None
        chunk = self._chunk(self._prompt.echo or "", self._echoed())
        return chunk | _token_ids(self._outputs, "token_ids", []) | about

    def piece(self, delta: Piece) -> Json | None:
        chunk = self._chunk(delta.text_with_reasoning, [TokenLogprobs.of(delta)])
        ids = _token_ids(self._outputs, "token_ids", delta.token_ids)
        return chunk | ids if chunk["text"] or chunk["logprobs"] or ids else None

    def closing(self, result: rc.Completion) -> Json:
        return {"text": "", "logprobs": None, **ending_of(result)}

    def whole(self, result: rc.Completion) -> Json:
        text = (self._prompt.echo or "") + result.text_with_reasoning
        return {
            **self._chunk(text, [*self._echoed(), TokenLogprobs.of(result)]),
            **_token_ids(self._outputs, "token_ids", result.token_ids),
            **about_prompt(self._outputs, self._prompt),
            **ending_of(result),
        }

    def _echoed(self) -> list[TokenLogprobs]:
        return [self._prompt.scored] if self._prompt.scored else []

    def _chunk(self, text: str, spans: list[TokenLogprobs]) -> Json:
        logprobs = None
        if self._outputs.logprobs:
            logprobs = self._outputs.names.for_text(spans, self._offset)
            self._offset += sum(one.characters(self._outputs.names) for one in spans)
        return {"text": text, "logprobs": logprobs, "finish_reason": None}
