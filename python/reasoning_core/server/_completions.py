"""/v1/chat/completions and /v1/completions."""

import asyncio
import dataclasses
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import reasoning_core as rc

from . import _tools
from ._bodies import Chat, Completing, Text
from ._choices import ChatChoice, Choice, Json, TextChoice
from ._errors import invalid
from ._exchange import Channel, all_or_none
from ._messages import Plain, Template
from ._metrics import Stopwatch
from ._options import Plan, options_of, plan_of, template_arguments
from ._searching import completion_of, open_search, run_search, summary_of
from ._service import Service

_TEXT_MAX_TOKENS = 16  # OpenAI's default.
_TOKENS_NAMED_IN_PLACE = 16
_Piece = TypeVar("_Piece", rc.Delta, rc.Completion)


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A request in the library's terms."""

    prompts: Sequence[list[int] | list[Plain]]
    options: dict[str, Any]
    choice_for: Callable[[int], Choice]
    """By the prompt's index."""


def prepare_chat(service: Service, template: Template, chat: Chat) -> Prepared:
    arguments = template_arguments(chat, chat.chat_template_kwargs, service.defaults)
    options = options_of(chat, service.defaults, arguments)
    if chat.max_completion_tokens is not None:
        options["max_tokens"] = chat.max_completion_tokens
    if chat.top_logprobs and not chat.logprobs:
        raise invalid("top_logprobs", "top_logprobs needs logprobs to be true")
    may_call = _tools.may_call(chat)
    messages, tools = template.prepare(chat.messages, chat.tools if may_call else ())
    options |= {
        "stop_scope": "answer",
        "top_logprobs": chat.top_logprobs,
        "tools": tools,
        "chat_template_kwargs": arguments,
    }
    if may_call:
        options["grammar"] = _tools.grammar(
            chat, template.dialect, options.pop("json_schema", None)
        )

    def choice_for(_prompt: int) -> Choice:
        reader = _tools.CallReader(template.dialect, chat.tools) if may_call else None
        return ChatChoice(service.gen, chat.logprobs, reader)

    if chat.search is not None:  # A strategy may add turns, so it needs the messages.
        return Prepared([messages], options, choice_for)
    to_template = {name: options.pop(name) for name in ("tools", "chat_template_kwargs")}
    return Prepared([service.gen.tokenize(messages, **to_template)], options, choice_for)


def prompts_of(text: Text) -> list[Any]:
    if not text.prompt:
        raise invalid("prompt", "the prompt is empty")
    is_one = isinstance(text.prompt, str) or isinstance(text.prompt[0], int)
    return [text.prompt] if is_one else list(text.prompt)


def prepare_text(service: Service, text: Text) -> Prepared:
    gen = service.gen
    if text.best_of not in (None, text.n):
        raise invalid("best_of", 'best_of is not supported. Use "search": "best-of-n:n=8".')
    options = options_of(text, {"max_tokens": _TEXT_MAX_TOKENS, **service.defaults})
    options.pop("chat_template_kwargs", None)
    options |= {"stop_scope": "all", "top_logprobs": text.logprobs}
    options["prompt_logprobs"] = text.logprobs if text.echo else None
    given = prompts_of(text)
    prompts = [gen.tokenize(one) if isinstance(one, str) else one for one in given]

    def choice_for(index: int) -> Choice:
        echo = None
        if text.echo:
            one = given[index]
            echo = one if isinstance(one, str) else gen.detokenize(one), prompts[index]
        return TextChoice(gen, text.logprobs is not None, echo)

    return Prepared(prompts, options, choice_for)


class Answering:
    """One request, from its arrival to its last chunk."""

    def __init__(
        self, service: Service, namespace: str, body: Chat | Text, prepare: Callable[[], Prepared]
    ) -> None:
        service.check_model(body.model)
        self._service = service
        self._namespace = namespace
        self._body = body
        self._translate = prepare
        self._arrival = time.monotonic()
        self._prompts = 1 if isinstance(body, Chat) else len(prompts_of(body))
        self._wants_logprobs = body.logprobs is not None and body.logprobs is not False
        self._turn = asyncio.Lock()
        self._envelope = _envelope(body, service.model)

    async def __call__(self, channel: Channel) -> Json:
        body = self._body
        if body.search is None:
            with self._service.place_in_queue(self._namespace, self._prompts * body.n):
                answer = await self._sample(channel)
        else:
            if self._prompts * body.n > 1 or self._wants_logprobs:
                raise invalid("search", "a search takes one prompt, with n of 1 and no logprobs")
            plan = plan_of(body.search, self._service)
            with self._service.place_in_queue(self._namespace, plan.sequences, "search"):
                answer = await self._search(channel, plan)
        if body.stream and body.stream_options.include_usage:
            await channel.event(self._envelope | {"choices": [], "usage": answer["usage"]})
        return self._envelope | answer

    async def _prepare(self) -> Prepared:
        service = self._service
        prepared = await service.in_thread(self._translate)
        prepared.options["namespace"] = self._namespace
        self._envelope["seed"] = prepared.options["seed"]
        await all_or_none(service.hand_over(one, prepared.options) for one in prepared.prompts)
        return prepared

    def _start(self, prepared: Prepared) -> list[tuple[rc.Run[rc.Completion], Choice]]:
        options = prepared.options
        started = []
        try:
            for place, prompt in enumerate(prepared.prompts):
                for index in range(self._body.n):
                    choice = prepared.choice_for(place)
                    started.append(
                        (self._service.gen.stream(prompt, index=index, **options), choice)
                    )
        except BaseException:
            _cancel(started)
            raise
        return started

    async def _sample(self, channel: Channel) -> Json:
        prepared = await self._prepare()
        started = await self._service.in_thread(lambda: self._start(prepared), undo=_cancel)
        try:
            if self._body.stream:
                await channel.start_stream()
            ended = await all_or_none(
                self._follow(channel, index, *one) for index, one in enumerate(started)
            )
        finally:
            _cancel(started)
        usages = [result.usage for result, _ in ended]
        return {"choices": [choice for _, choice in ended], "usage": self._usage(usages)}

    async def _follow(
        self, channel: Channel, index: int, run: rc.Run[rc.Completion], choice: Choice
    ) -> tuple[rc.Completion, Json]:
        stopwatch = Stopwatch(self._service.metrics, self._arrival)
        delta = await anext(run, None)
        stopwatch.add(len(delta.token_ids) if delta else 0)
        ended = asyncio.ensure_future(run)
        try:
            if self._body.stream:
                await self._stream(channel, index, choice.opening, run.snapshot())
            while delta and self._body.stream:
                await self._stream(channel, index, choice.piece, delta)
                await asyncio.wait([ended], timeout=self._service.seconds_to_next_event())
                delta = await anext(run, None)
                stopwatch.add(len(delta.token_ids) if delta else 0)
            result = await ended
        finally:
            ended.cancel()
        stopwatch.stop(len(result.token_ids))
        return result, await self._end(channel, index, choice, result)

    async def _search(self, channel: Channel, plan: Plan) -> Json:
        service = self._service
        prepared = await self._prepare()
        choice = prepared.choice_for(0)
        search = await open_search(service, prepared.prompts[0], prepared.options)
        with search.tree:
            if self._body.stream:
                await channel.start_stream()
            found = await run_search(service, search, plan)
        result = await service.in_thread(lambda: completion_of(found))
        service.metrics.whole.observe(time.monotonic() - self._arrival)
        self._envelope["search"] = summary_of(found)
        if self._body.stream:
            await self._send(channel, 0, choice.opening(result))
            await self._send(channel, 0, choice.piece(result))
        ended = await self._end(channel, 0, choice, result)
        return {"choices": [ended], "usage": self._usage([result.usage])}

    async def _end(
        self, channel: Channel, index: int, choice: Choice, result: rc.Completion
    ) -> Json:
        if self._body.stream:
            ending = choice.closing(result)
            await self._send(channel, index, ending)
        else:
            ending = await self._build(choice.whole, result)
        self._service.metrics.count_end(ending["finish_reason"], result.governor)
        return {"index": index, **ending}

    async def _build(self, make: Callable[[_Piece], Any], piece: _Piece) -> Any:
        """Naming every token of a long text would hold up the other requests."""
        tokens = len(piece.token_ids) + len(getattr(piece, "prompt_logprobs", ()))
        if self._wants_logprobs and tokens > _TOKENS_NAMED_IN_PLACE:
            return await self._service.in_thread(lambda: make(piece))
        return make(piece)

    async def _stream(
        self, channel: Channel, index: int, make: Callable[[_Piece], Any], piece: _Piece
    ) -> None:
        """One choice at a time, so that nothing is built for a client that does not read."""
        async with self._turn:
            await self._send(channel, index, await self._build(make, piece))

    async def _send(self, channel: Channel, index: int, chunk: Json | None) -> None:
        if chunk:
            await channel.event(self._envelope | {"choices": [{"index": index, **chunk}]})

    def _usage(self, usages: list[rc.Usage]) -> Json:
        """A prompt counts once, however many choices it has. One of them computed it."""
        n = self._body.n
        by_prompt = [
            min(usages[first : first + n], key=lambda usage: usage.cached_tokens)
            for first in range(0, len(usages), n)
        ]
        for usage in by_prompt:
            self._service.metrics.count_prompt(usage)
        prompt = sum(usage.prompt_tokens for usage in by_prompt)
        completion = sum(usage.completion_tokens for usage in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(one.cached_tokens for one in by_prompt)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(one.reasoning_tokens for one in usages)
            },
        }


def _envelope(body: Completing, model: str) -> Json:
    is_chat = isinstance(body, Chat)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
        "object": kind if is_chat else "text_completion",
        "created": int(time.time()),
        "model": model,
    }


def _cancel(started: list[tuple[rc.Run[rc.Completion], Choice]]) -> None:
    for run, _ in started:
        run.cancel()
