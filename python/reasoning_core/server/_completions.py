"""Serves one request to /v1/chat/completions or /v1/completions, up to its last chunk."""

import asyncio
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import reasoning_core as rc

from ._bodies import Chat, Text
from ._choices import Choice, Json, Piece, about_prompt
from ._encoding import ENTRIES_ON_EVENT_LOOP, array
from ._exchange import all_or_none
from ._logprobs import Prompt
from ._requests import Prepared, Translator, check_search, prompts_of
from ._search_plans import Plan, plan_of
from ._searching import MeteredSearch, completion_of, summary_of
from ._service import Caller
from ._tenants import bytes_of_tokens

_T = TypeVar("_T")
# These convert other work into entries (see _encoding). Writing one entry takes about as long as
# building the result for this many tokens, or as copying this many bytes of text.
_TOKENS_IN_ENTRY = 16
_BYTES_IN_ENTRY = 96


class Stream(Protocol):
    """Where a handler sends its chunks: to the client, or to a translation into another API."""

    async def start_stream(self) -> None: ...

    async def event(self, data: Json) -> None: ...


@dataclasses.dataclass
class _Sequence:
    """The state of one choice. When its run ends, it drops the run and keeps only the reply."""

    run: rc.Run[rc.Completion] | None
    choice: Choice
    usage: rc.Usage | None = None
    reply: Json | None = None
    reply_bytes: int = 0


class CompletionHandler:
    """Handles one completion request. An Exchange calls it to sample or to search."""

    def __init__(self, caller: Caller, body: Chat | Text, translator: Translator) -> None:
        caller.service.check_model(body.model)
        caller.record.offer_id(body.request_id)
        self._caller = caller
        self._service = caller.service
        self._body = body
        self._translator = translator
        self._turn = asyncio.Lock()
        self._envelope = _envelope(body, caller.service.model, caller.record.id)
        self._in_first_chunk: Json = {}
        self._entries_in_choice = 0
        self.prompt_tokens = 0
        """The length of the prompts. It is known before the stream starts."""

    async def __call__(self, channel: Stream) -> Json:
        answer = await self.run(channel)
        if self._body.stream and self._body.stream_options.include_usage:
            await channel.event(self._envelope | {"choices": [], "usage": answer["usage"]})
        choices = answer["choices"]
        return answer | {"choices": array(choices, len(choices), self._entries_in_choice)}

    async def run(self, channel: Stream) -> Json:
        """Sends the choices' chunks if the request is a stream, and returns the whole reply."""
        body, tenant = self._body, self._caller.tenant
        if plan := plan_of(body, self._service):
            check_search(body)
            with tenant.place_in_queue(plan.sequences, "search"):
                async with tenant.searches:
                    answer = await self._search(channel, plan)
        else:
            with tenant.place_in_queue(len(prompts_of(body)) * body.n) as end_one:
                answer = await self._sample(channel, end_one)
        return self._envelope | answer | self._in_first_chunk

    async def _prepare(self) -> Prepared:
        caller = self._caller
        prepared = await caller.prepare(
            lambda: self._translator.prepare(self._body, caller.tenant.namespace)
        )
        self.prompt_tokens = sum(len(prompt.ids) for prompt in prepared.prompts)
        caller.lease.take(bytes_of_tokens(self.prompt_tokens, prepared.scored_top))
        self._envelope["seed"] = prepared.options["seed"]
        if prepared.scored_top is None:  # A prompt that is scored has to be computed here.
            await all_or_none(
                caller.hand_over(one.ids, prepared.options) for one in prepared.prompts
            )
        return prepared

    async def _sample(self, channel: Stream, end_one: Callable[[], None]) -> Json:
        prepared = await self._prepare()
        scoring, sampling = await self._caller.prepare(
            lambda: self._start(prepared), undo=lambda runs: _cancel(*runs[0], *runs[1])
        )
        sequences: list[_Sequence] = []
        try:
            if self._body.stream:
                await channel.start_stream()
            scored = await self._score(prepared, scoring)
            if isinstance(self._body, Chat):
                self._in_first_chunk = about_prompt(prepared.outputs, prepared.prompts[0])
            for index, run in enumerate(sampling):
                prompt = prepared.prompts[index // self._body.n]
                sequences.append(_Sequence(run, prepared.choice_for(prompt)))
            sampling.clear()
            followed = (self._follow(channel, *one, end_one) for one in enumerate(sequences))
            top = prepared.options["top_logprobs"]
            await self._caller.lease.follow(
                all_or_none(followed), lambda: sum(_bytes_of(one, top) for one in sequences)
            )
        finally:
            unfinished = [one.run for one in sequences if one.run] or sampling
            self._service.metrics.count_aborted(len(unfinished))
            _cancel(*scoring, *unfinished)
        usages = [one.usage for one in sequences if one.usage]
        self._entries_in_choice = max(one.reply_bytes for one in sequences) // _BYTES_IN_ENTRY
        return {"choices": [one.reply for one in sequences], "usage": self._usage(usages, scored)}

    def _start(
        self, prepared: Prepared
    ) -> tuple[list[rc.Run[rc.Completion]], list[rc.Run[rc.Completion]]]:
        """Starts the runs that score the prompts and the runs that sample, and returns both lists.

        The two kinds of run share the rows that compute the prompts.
        """
        gen, options = self._service.gen, prepared.options
        ids = [prompt.ids for prompt in prepared.prompts]
        scoring = []
        if prepared.scored_top is not None:
            shared = ("namespace", "cache_salt", "priority", "lazy_logprobs")
            own: Any = {name: options.get(name) for name in shared}
            scoring = gen.stream_many(ids, max_tokens=0, prompt_logprobs=prepared.scored_top, **own)
        try:
            repeated = [one for one in ids for _ in range(self._body.n)]
            return scoring, gen.stream_many(repeated, **options)
        except BaseException:
            _cancel(*scoring)
            raise

    async def _score(self, prepared: Prepared, runs: list[rc.Run[rc.Completion]]) -> list[rc.Usage]:
        def take(prompt: Prompt, run: rc.Run[rc.Completion]) -> rc.Usage:
            result = run.result()
            if result.finish_reason == "cancelled":
                raise rc.StateError("the server is shutting down")
            prompt.top = self._body.prompt_logprobs or 0
            prompt.ranks_known = prepared.scored_top or 0
            prompt.take_scores(
                result.prompt_logprobs, prepared.outputs.names, prepared.outputs.logprobs
            )
            return result.usage

        usages = []
        for prompt, run in zip(prepared.prompts, runs, strict=False):
            await run.ended()
            usages.append(await self._caller.compute(functools.partial(take, prompt, run)))
        return usages

    async def _follow(
        self, channel: Stream, index: int, sequence: _Sequence, end_one: Callable[[], None]
    ) -> None:
        run, choice, metrics = sequence.run, sequence.choice, self._service.metrics
        assert run is not None
        delta = await anext(run, None)
        if delta:
            metrics.first_token.observe(time.monotonic() - self._caller.record.arrival)
        if self._body.stream:
            await self._stream(channel, index, run, choice, delta)
        await run.ended()
        result = await self._work(run.tokens // _TOKENS_IN_ENTRY, run.result)
        sequence.reply = await self._end(channel, index, choice, result)
        sequence.run, sequence.usage = None, result.usage
        if not self._body.stream:
            sequence.reply_bytes = _reply_bytes(sequence.reply, result)
        end_one()

    async def _stream(
        self,
        channel: Stream,
        index: int,
        run: rc.Run[rc.Completion],
        choice: Choice,
        delta: rc.Delta | None,
    ) -> None:
        ended = asyncio.ensure_future(run.ended())
        try:
            await self._send(channel, index, choice.opening())
            while delta:
                # Choices write one at a time, so that no chunks pile up for a client that does not
                # read.
                async with self._turn:
                    await self._send(channel, index, await self._write(choice, choice.piece, delta))
                await asyncio.wait([ended], timeout=self._service.seconds_to_next_event())
                delta = await anext(run, None)
        finally:
            ended.cancel()

    async def _search(self, channel: Stream, plan: Plan) -> Json:
        caller = self._caller
        prepared = await self._prepare()
        choice = prepared.choice_for(prepared.prompts[0])
        search = await MeteredSearch.open(caller, prepared.prompts[0].ids, prepared.options, plan)
        with search.tree:
            if self._body.stream:
                await channel.start_stream()
                await self._send(channel, 0, choice.opening())
            try:
                found = await search.run(caller.lease, lambda state: state.run(plan.strategy))
            except BaseException:
                self._service.metrics.count_aborted(1)
                raise
        result = await caller.compute(lambda: completion_of(found))
        self._envelope["search"] = summary_of(found)
        if self._body.stream:
            await self._send(channel, 0, await self._write(choice, choice.piece, result))
        ended = await self._end(channel, 0, choice, result)
        return {"choices": [ended], "usage": self._usage([result.usage], [])}

    async def _end(
        self, channel: Stream, index: int, choice: Choice, result: rc.Completion
    ) -> Json:
        write = choice.closing if self._body.stream else choice.whole
        ending: Json = await self._write(choice, write, result)
        if self._body.stream:
            await self._send(channel, index, ending)
        seconds = time.monotonic() - self._caller.record.arrival
        self._service.metrics.count_end(ending["finish_reason"], result, seconds)
        return {"index": index, **ending}

    async def _write(self, choice: Choice, write: Callable[[Any], _T], piece: Piece) -> _T:
        return await self._work(choice.entries(piece), lambda: write(piece))

    async def _work(self, entries: int, work: Callable[[], _T]) -> _T:
        """Does small work on the event loop, since a thread would cost more than the work."""
        return work() if entries <= ENTRIES_ON_EVENT_LOOP else await self._caller.compute(work)

    async def _send(self, channel: Stream, index: int, chunk: Json | None) -> None:
        if chunk:
            first, self._in_first_chunk = self._in_first_chunk, {}
            await channel.event(self._envelope | {"choices": [{"index": index, **chunk}]} | first)

    def _usage(self, usages: list[rc.Usage], scored: list[rc.Usage]) -> Json:
        """Returns the reply's usage, and records it in the metrics and for the access log.

        A prompt counts once, however many choices it has. Its cached tokens are those of the run
        that computed it, which has the fewest.
        """
        n = self._body.n
        by_prompt = scored or [
            min(usages[first : first + n], key=lambda usage: usage.cached_tokens)
            for first in range(0, len(usages), n)
        ]
        for usage in by_prompt:
            self._service.metrics.count_prompt(usage)
        self._service.metrics.longest_output.observe(max(one.completion_tokens for one in usages))
        prompt = sum(usage.prompt_tokens for usage in by_prompt)
        completion = sum(usage.completion_tokens for usage in usages)
        self._caller.record.tokens = prompt, completion
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(one.cached_tokens for one in by_prompt)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(one.reasoning_tokens for one in usages)
            },
        }


def _envelope(body: Chat | Text, model: str, request_id: str) -> Json:
    is_chat = isinstance(body, Chat)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{request_id}",
        "object": kind if is_chat else "text_completion",
        "created": int(time.time()),
        "model": model,
        **({"usage": None} if body.stream and body.stream_options.include_usage else {}),
    }


def _bytes_of(sequence: _Sequence, top_logprobs: int | None) -> int:
    run = sequence.run
    return bytes_of_tokens(run.tokens, top_logprobs) if run else sequence.reply_bytes


def _reply_bytes(reply: Json, result: rc.Completion) -> int:
    text = len(reply.get("text") or result.text_with_reasoning)
    if result.routed_experts is not None:
        text += result.routed_experts.nbytes * 4 // 3
    if not (reply.get("logprobs") or reply.get("token_ids")):
        return text
    top = len(result.top_logprobs[0]) if result.top_logprobs else 0
    return text + bytes_of_tokens(len(result.token_ids), top)


def _cancel(*runs: rc.Run[rc.Completion]) -> None:
    for run in runs:
        run.cancel()
