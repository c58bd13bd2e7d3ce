"""The prefill worker's side of disaggregated prefill."""

from typing import Any

from ._bodies import Prefill
from ._errors import Refusal
from ._exchange import Channel
from ._service import Caller


async def prefill(caller: Caller, body: Prefill, channel: Channel) -> None:
    """Computes a prompt, and publishes its pages in the remote cache.

    The reply is a stream, so that the decode worker can tell a long prompt from a frozen worker.
    """
    service, gen = caller.service, caller.service.gen
    cache: Any = {"namespace": body.namespace, "cache_salt": body.cache_salt}
    if body.arithmetic_id not in (None, own := gen.info().arithmetic_id):
        message = f"its arithmetic id is {own}, not {body.arithmetic_id}, so no page can be shared"
        raise Refusal(409, message, code="arithmetic_mismatch")
    with service.tenants.named(body.namespace).place_in_queue(1):
        # A run computes the prompt, since a run is cancelled if the decode worker disconnects and
        # gen.prefill() is not. The run publishes its pages as it goes.
        run = await service.in_thread(lambda: gen.stream(body.prompt, max_tokens=1, **cache))
        await channel.start_stream()
        service.metrics.count_prompt((await run).usage)
        tokens = await service.in_thread(lambda: gen.prefill(body.prompt, **cache))
    if tokens == 0 and len(body.prompt) >= gen.stats().page_tokens:
        raise Refusal(503, "its remote cache took no page", code="unavailable")
    await channel.event({"published_tokens": tokens})
