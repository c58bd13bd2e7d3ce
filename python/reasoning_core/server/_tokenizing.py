"""The routes /tokenize and /detokenize, in vLLM's format."""

from ._bodies import Detokenize, Tokenize, one_of
from ._choices import Json
from ._encoding import LazyText, array
from ._errors import invalid
from ._logprobs import Vocabulary
from ._messages import plain_messages, plain_tools
from ._options import template_arguments
from ._service import Caller, Service

# Clients count a text's tokens in order to shorten it, so the text may exceed the context.
_MOST_TOKENS = 2**19
_BYTES_FOR_TOKEN = 48


def most_tokens(service: Service) -> int:
    return max(_MOST_TOKENS, service.context_length)


async def tokenize(caller: Caller, body: Tokenize) -> Json:
    service, gen = caller.service, caller.service.gen
    service.check_model(body.model)
    given, most = one_of(body, "prompt", "messages"), most_tokens(service)

    def work() -> list[int]:
        if isinstance(given, str):
            adds = body.add_special_tokens is not False
            return gen.tokenize(given, add_special_tokens=adds, limit=most)
        if body.add_special_tokens:
            raise invalid("add_special_tokens", "a chat has only its template's special tokens")
        return gen.tokenize(
            plain_messages(given),
            tools=plain_tools(body.tools),
            tool_choice="auto",
            chat_template_kwargs=template_arguments(body, body.reasoning_effort, service),
            limit=most,
        )

    ids = await caller.prepare(work)
    caller.lease.take(_BYTES_FOR_TOKEN * len(ids))
    piece = Vocabulary(gen).piece
    names = array((piece(token)[0] for token in ids), len(ids)) if body.return_token_strs else None
    return {
        "count": len(ids),
        "max_model_len": service.context_length,
        "tokens": array(ids, len(ids)),
        "token_strs": names,
    }


async def detokenize(caller: Caller, body: Detokenize) -> Json:
    service = caller.service
    service.check_model(body.model)
    if len(body.tokens) > (most := most_tokens(service)):
        raise invalid("tokens", f"at most {most} tokens can be turned into text at once")
    text = await caller.prepare(lambda: service.gen.detokenize(body.tokens))
    caller.lease.take(4 * len(text))
    return {"prompt": LazyText(text)}
