"""Writes a reply as a response's output items, and as the events of its stream."""

import itertools
import secrets
import time
from collections.abc import Awaitable, Callable

from .._choices import Json
from .._errors import Refusal
from .._exchange import event_text
from .._translating import Block, extras_of
from .bodies import ResponsesBody
from .requests import encoded, functions_of

_ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


def response_of(item_id: str) -> str:
    """Returns the id of the response that has this output item."""
    return f"resp_{item_id.partition('_')[2].rpartition('_')[0]}"


class ResponseWriter:
    """`keep` stores the finished response, and returns whether it could."""

    def __init__(
        self, body: ResponsesBody, model: str, keep: Callable[[Json], Awaitable[bool]]
    ) -> None:
        self._key = secrets.token_hex(24)
        self._functions = functions_of(body)
        self._encodes = "reasoning.encrypted_content" in body.include
        self._keep = keep
        self._numbers = itertools.count()
        self._response = _new_response(body, f"resp_{self._key}", model)
        self._response["tools"] = [
            tool.model_dump() for namespace, tool in self._functions.values() if not namespace
        ]

    def reply(self) -> Json:
        return self._response

    def begin(self, prompt_tokens: int) -> list[Json]:
        names = ("response.created", "response.in_progress")
        return [self._event(name, response=self._response) for name in names]

    def open(self, block: Block) -> list[Json]:
        item = self._item(block, is_done=False)
        events = [self._event("response.output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._about(block, "response.content_part.added", part=_part(block)))
        return events

    def add(self, block: Block, text: str) -> list[Json]:
        return [self._about(block, f"{_EVENTS[block.kind]}.delta", delta=text)]

    def close(self, block: Block) -> list[Json]:
        item, done = self._item(block, is_done=True), f"{_EVENTS[block.kind]}.done"
        self._response["output"].append(item)
        if block.kind == "call":
            events = [self._about(block, done, name=item["name"], arguments=item["arguments"])]
        else:
            events = [
                self._about(block, done, text=block.text),
                self._about(block, "response.content_part.done", part=_part(block)),
            ]
        return [
            *events,
            self._event("response.output_item.done", output_index=block.index, item=item),
        ]

    async def end(self, choice: Json, answer: Json) -> list[Json]:
        response, is_cut = self._response, choice["finish_reason"] == "length"
        response |= extras_of(choice, answer) | {"usage": _usage(answer["usage"])}
        if is_cut:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response["completed_at"] = int(time.time())
        response["status"] = "incomplete" if is_cut else "completed"
        response["store"] = response["store"] and await self._keep(response)
        return [self._event(f"response.{response['status']}", response=response)]

    def last_events(self, refusal: Refusal | None) -> str:
        """Returns the end of a stream. Some clients look for `error`, and others for `failed`."""
        if refusal is None:
            return ""
        error = refusal.body()["error"]
        code = "rate_limit_exceeded" if refusal.status == 429 else "server_error"
        failed = self._response | {
            "status": "failed",
            "error": {"code": code, "message": str(refusal)},
        }
        fields = {name: error[name] for name in ("code", "message", "param")}
        events = [
            self._event("error", error=error, **fields),
            self._event("response.failed", response=failed),
        ]
        return "".join(event_text(event, event["type"]) for event in events)

    def _item_id(self, block: Block) -> str:
        return f"{_ITEM_PREFIXES[block.kind]}_{self._key}_{block.index}"

    def _item(self, block: Block, is_done: bool) -> Json:
        item: Json = {
            "id": self._item_id(block),
            "status": "completed" if is_done else "in_progress",
        }
        content = [_part(block)] if is_done and block.kind != "call" else []
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        if block.kind == "reasoning":
            if is_done and self._encodes:
                item["encrypted_content"] = encoded(block.text)
            return item | {"type": "reasoning", "summary": [], "content": content}
        namespace, tool = self._functions[block.name]
        item |= {"namespace": namespace} if namespace else {}
        item |= {"status": "incomplete"} if is_done and block.arguments() is None else {}
        call = {"call_id": block.id, "name": tool.name, "arguments": block.text}
        return item | {"type": "function_call", **call}

    def _about(self, block: Block, name: str, /, **fields: object) -> Json:
        if block.kind != "call":
            fields["content_index"] = 0
        if name.startswith(_EVENTS["text"]):
            fields["logprobs"] = []
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}


def _new_response(body: ResponsesBody, response_id: str, model: str) -> Json:
    echoed = {
        *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "store"),
        *("previous_response_id", "reasoning", "temperature", "top_p", "truncation"),
    }
    choice, wanted = body.tool_choice, body.text.format
    text_format = wanted.model_dump(by_alias=True) if wanted.value is not None else {}
    return body.model_dump(include=echoed) | {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "text": {"format": text_format | {"type": wanted.type}},
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
    }


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(usage: Json) -> Json:
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": usage["completion_tokens_details"],
        "total_tokens": usage["total_tokens"],
    }
