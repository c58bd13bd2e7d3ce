"""Translates the body of a completion request into the library's prompts and options."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ._bodies import Chat, Completing, Text
from ._choices import ChatChoice, Choice, OutputOptions, TextChoice
from ._errors import invalid
from ._logprobs import Prompt, TokenNames, Vocabulary
from ._messages import plain_messages, tool_options
from ._options import cache_options, for_later_turns, options_of, template_arguments
from ._service import Service
from ._tokenizing import most_tokens

_TEXT_MAX_TOKENS = 16  # This is OpenAI's default for /v1/completions.
_NOT_WITH_SEARCH = (
    "prompt_logprobs",
    "return_token_ids",
    "include_stop_str_in_output",
    "no_stop_trim",
    "skip_special_tokens",
)


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A completion request that has been checked and tokenised, and is ready to run."""

    prompts: list[Prompt]
    options: dict[str, Any]
    outputs: OutputOptions
    scored_top: int | None
    """How many of the likeliest tokens to score the prompts with, or None not to score them."""
    choice_for: Callable[[Prompt], Choice]


def prompts_of(body: Chat | Text) -> list[Any]:
    if isinstance(body, Chat):
        return [body.messages]
    if not body.prompt:
        raise invalid("prompt", "the prompt is empty")
    is_one = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    return [body.prompt] if is_one else list(body.prompt)


def wants_logprobs(body: Chat | Text) -> bool:
    return body.logprobs is not None and body.logprobs is not False


def check_search(body: Chat | Text) -> None:
    if len(prompts_of(body)) * body.n > 1 or wants_logprobs(body):
        raise invalid("search", "a search takes one prompt, with n of 1 and no logprobs")
    for name in _NOT_WITH_SEARCH:
        if getattr(body, name) != Completing.model_fields[name].default:
            raise invalid(name, f"{name} cannot go with a search. Use a remote tree.")


class Translator:
    """Prepares completion requests. This work grows with the request, so it runs on threads."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._vocabulary = Vocabulary(service.gen)

    def prepare(self, body: Chat | Text, namespace: str) -> Prepared:
        if body.stream and body.prompt_logprobs:
            raise invalid("prompt_logprobs", "prompt_logprobs cannot go with stream")
        prepared = self._chat(body) if isinstance(body, Chat) else self._text(body)
        prepared.options.update(cache_options(body, namespace), lazy_logprobs=True)
        if body.include_stop_str_in_output or body.no_stop_trim:
            prepared.options["keep_stop"] = True
        if not body.skip_special_tokens:
            prepared.options["keep_special_tokens"] = True
        self._check_prompt_logprobs(body, prepared)
        # This call compiles any grammar now, on a thread that counts towards the tenant's limit.
        if body.search is not None:
            self._service.gen.generate_many([], **prepared.options)
        return prepared

    def count_tokens(self, chat: Chat) -> int:
        """Returns the length of the chat's prompt, which may exceed the context."""
        service = self._service
        service.check_model(chat.model)
        arguments = template_arguments(chat, chat.reasoning_effort, service)
        return len(self._chat_ids(chat, arguments, tool_options(chat), most_tokens(service)))

    def _chat_ids(
        self, chat: Chat, arguments: dict[str, Any], tools: dict[str, Any], most: int
    ) -> list[int]:
        messages, gen = plain_messages(chat.messages), self._service.gen
        return gen.tokenize(messages, chat_template_kwargs=arguments, limit=most, **tools)

    def _chat(self, chat: Chat) -> Prepared:
        service = self._service
        arguments = template_arguments(chat, chat.reasoning_effort, service)
        options, tools = options_of(chat, service.defaults, arguments), tool_options(chat)
        if chat.top_logprobs and not chat.logprobs:
            raise invalid("top_logprobs", "top_logprobs needs logprobs to be true")
        ids = self._chat_ids(chat, arguments, tools, service.context_length)
        options |= tools | {"parallel_tool_calls": chat.parallel_tool_calls}
        options = {"stop_scope": "answer"} | options | {"top_logprobs": chat.top_logprobs}
        # A strategy may add turns, which need the template again.
        options["chat_template_kwargs"] = (
            None if chat.search is None else for_later_turns(arguments)
        )
        outputs, stop = self._outputs(chat, chat.top_logprobs), options.get("stop") or []
        choice = ChatChoice(
            outputs, chat.include_reasoning, [stop] if isinstance(stop, str) else stop
        )
        return Prepared([Prompt(ids)], options, outputs, chat.prompt_logprobs, lambda _: choice)

    def _text(self, text: Text) -> Prepared:
        if text.best_of not in (None, text.n):
            raise invalid("best_of", 'best_of is not supported. Use "search": "best-of-n:n=8".')
        options = options_of(text, {"max_tokens": _TEXT_MAX_TOKENS, **self._service.defaults})
        options = {"stop_scope": "all"} | options | {"top_logprobs": text.logprobs}
        options["chat_template_kwargs"] = None
        prompts = [self._prompt(one, text) for one in prompts_of(text)]
        outputs = self._outputs(text, text.logprobs)
        tops = (text.prompt_logprobs, text.logprobs if text.echo else None)
        scored_top = max((top for top in tops if top is not None), default=None)
        return Prepared(prompts, options, outputs, scored_top, lambda one: TextChoice(outputs, one))

    def _prompt(self, given: str | list[int], text: Text) -> Prompt:
        gen, most = self._service.gen, self._service.context_length
        if isinstance(given, str):
            ids = gen.tokenize(given, add_special_tokens=text.add_special_tokens, limit=most)
            return Prompt(ids, given if text.echo else None)
        # The engine will refuse a prompt that is too long, so no text is made beyond the context.
        return Prompt(given, gen.detokenize(given[:most]) if text.echo else None)

    def _outputs(self, body: Chat | Text, top: int | None) -> OutputOptions:
        return OutputOptions(
            TokenNames(self._vocabulary, body.return_tokens_as_token_ids, top or 0),
            logprobs=wants_logprobs(body),
            token_ids=body.return_token_ids,
            prompt_logprobs=body.prompt_logprobs is not None,
        )

    def _check_prompt_logprobs(self, body: Chat | Text, prepared: Prepared) -> None:
        if prepared.scored_top is None:
            return
        copies = 1 if isinstance(body, Chat) else body.n
        tokens = sum(min(len(one.ids), self._service.context_length) for one in prepared.prompts)
        entries = copies * tokens * (prepared.scored_top + 1)
        if entries > (most := self._service.limits.prompt_logprobs):
            raise invalid(
                "logprobs" if body.prompt_logprobs is None else "prompt_logprobs",
                f"a reply has at most {most:,} log-probabilities of prompts, and this one would "
                f"have {entries:,}. Ask for fewer of the likeliest tokens, or for fewer choices.",
            )
