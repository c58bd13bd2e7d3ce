"""Writes a reply as a message's content blocks, and as the events of its stream."""

import hashlib

from .._choices import Json
from .._errors import Refusal
from .._exchange import event_text
from .._translating import Block, extras_of

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter:
    def __init__(self, request_id: str, model: str) -> None:
        self._has_broken_call = False
        self._message: Json = {
            "id": f"msg_{request_id}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def reply(self) -> Json:
        return self._message

    def begin(self, prompt_tokens: int) -> list[Json]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        return [{"type": "message_start", "message": self._message | {"usage": usage}}]

    def open(self, block: Block) -> list[Json]:
        return [_about(block, "start", content_block=_content(block))]

    def add(self, block: Block, text: str) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        return [_about(block, "delta", delta={"type": kind, key: text})]

    def close(self, block: Block) -> list[Json]:
        content, events = _content(block), []
        self._message["content"].append(content)
        self._has_broken_call |= block.kind == "call" and block.arguments() is None
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": content["signature"]}
            events.append(_about(block, "delta", delta=signature))
        return [*events, _about(block, "stop")]

    async def end(self, choice: Json, answer: Json) -> list[Json]:
        reason, stop = _STOP_REASONS[choice["finish_reason"]], choice.get("stop_reason")
        # Anthropic's clients complete a call's unfinished JSON by themselves, and would run it.
        if self._has_broken_call and reason != "max_tokens" and not (stop and reason == "end_turn"):
            raise Refusal(502, "the model broke off a tool call that was partly sent. Try again.")
        ending = {"stop_reason": reason, "stop_sequence": None}
        if stop and reason == "end_turn":
            ending = {"stop_reason": "stop_sequence", "stop_sequence": stop}
        usage, extras = _usage(answer["usage"]), extras_of(choice, answer)
        self._message |= ending | extras | {"usage": usage}
        last = {"type": "message_delta", "delta": ending, "usage": usage}
        return [last | extras, {"type": "message_stop"}]

    @staticmethod
    def last_events(refusal: Refusal | None) -> str:
        return event_text(refusal.body(), "error") if refusal else ""


def _about(block: Block, stage: str, **fields: object) -> Json:
    return {"type": f"content_block_{stage}", "index": block.index, **fields}


def _content(block: Block) -> Json:
    text = block.text
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "call":
        input_ = block.arguments() or {}
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": input_}
    # Clients send a thought back only if it has a signature. This server does not check it.
    signature = text and hashlib.sha256(text.encode()).hexdigest()
    return {"type": "thinking", "thinking": text, "signature": signature}


def _usage(usage: Json) -> Json:
    """Anthropic's `input_tokens` leaves out those that came from the cache."""
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return {
        "input_tokens": usage["prompt_tokens"] - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage["completion_tokens"],
    }
