"""Serves /inference/v1/generate, which takes and returns token ids in vLLM's format."""

import base64
import dataclasses
import io
import itertools
from typing import Any

import reasoning_core as rc

from . import _receiving
from ._bodies import Chat, Generate, Text
from ._choices import Json, Piece, ending_of
from ._completions import CompletionHandler
from ._encoding import LazyText, array
from ._errors import invalid
from ._exchange import Channel
from ._logprobs import TokenLogprobs, finite
from ._requests import Prepared, Translator
from ._service import Caller, Service

# These fields of vLLM's SamplingParams concern only text, which the route does not return.
_ABOUT_TEXT = {"detokenize", "output_kind", "skip_clone", "return_token_ids"}
_NOT_SAMPLING = {"prompt", "search", "echo", "prompt_logprobs", "stream", "model"}


async def generate(caller: Caller, body: Generate, channel: Channel) -> Json:
    service = caller.service
    text = await caller.prepare(lambda: _as_text_request(body, service))
    handler = CompletionHandler(caller, text, _TokenTranslator(service, body.return_routed_experts))
    reply = await handler(channel)
    prompt = {"prompt_token_ids": array(body.token_ids, len(body.token_ids))}
    return reply | {"request_id": caller.record.id} | (prompt if body.return_token_ids else {})


def _as_text_request(body: Generate, service: Service) -> Text:
    """Returns the request to /v1/completions that samples the same tokens."""
    sampling = {
        name: value
        for name, value in body.sampling_params.items()
        if name not in _ABOUT_TEXT and value is not None
    }
    if misplaced := sampling.keys() & _NOT_SAMPLING:
        raise invalid("sampling_params", f"sampling_params cannot have {min(misplaced)}")
    shared = {"model", "request_id", "stream", "stream_options", "cache_salt", "priority"}
    fields = sampling | body.model_dump(include=shared, exclude_none=True)
    return _receiving.validate(fields | {"prompt": body.token_ids}, Text, service.field_rule)


class _TokenTranslator(Translator):
    """Prepares a request with a trainer's defaults, and has its choices written as ids."""

    def __init__(self, service: Service, wants_experts: bool) -> None:
        super().__init__(service)
        self._wants_experts = wants_experts

    def prepare(self, body: Chat | Text, namespace: str) -> Prepared:
        prepared = super().prepare(body, namespace)
        prepared.options.setdefault("logprobs_mode", "processed")
        prepared.options["routed_experts"] = self._wants_experts
        if body.max_tokens is None and body.max_completion_tokens is None:
            prepared.options["max_tokens"] = self._service.defaults.get("max_tokens")
        choice = _TokenChoice(prepared.outputs.logprobs)
        return dataclasses.replace(prepared, choice_for=lambda _: choice)


class _TokenChoice:
    def __init__(self, wants_logprobs: bool) -> None:
        self._wants_logprobs = wants_logprobs

    def entries(self, piece: Piece) -> int:
        routed = getattr(piece, "routed_experts", None)
        return len(piece.token_ids) + (0 if routed is None else len(routed))

    def opening(self) -> None:
        return None

    def piece(self, delta: Piece) -> Json | None:
        return self._tokens(delta) | {"finish_reason": None} if delta.token_ids else None

    def closing(self, result: rc.Completion) -> Json:
        forced = array(result.forced_indices, len(result.forced_indices))
        about = {"weight_versions": _spans(result.weight_versions), "forced_indices": forced}
        if result.routed_experts is not None:
            about["routed_experts"] = _as_npy(result.routed_experts)
        return {"token_ids": [], "logprobs": None, **about, **ending_of(result)}

    def whole(self, result: rc.Completion) -> Json:
        return self.closing(result) | self._tokens(result)

    def _tokens(self, piece: Piece) -> Json:
        span = TokenLogprobs.of(piece)
        entries = (
            {
                "token_id": token,
                "logprob": finite(logprob or 0.0),
                "top_logprobs": [
                    {"token_id": one, "logprob": finite(value), "rank": rank}
                    for rank, (one, value) in enumerate(top.items(), 1)
                ],
            }
            for token, logprob, top in span.positions()
        )
        count = len(span.ids)
        logprobs = (
            {"content": array(entries, count, span.entries)} if self._wants_logprobs else None
        )
        return {"token_ids": array(span.ids, count), "logprobs": logprobs}


def _spans(versions: list[int]) -> object:
    spans: list[Json] = []
    for version, same in itertools.groupby(versions):
        start = spans[-1]["end"] if spans else 0
        spans.append({"version": str(version), "start": start, "end": start + len(list(same))})
    return spans


def _as_npy(values: Any) -> LazyText:
    import numpy

    file = io.BytesIO()
    numpy.save(file, values)
    return LazyText(base64.b64encode(file.getbuffer()).decode())
