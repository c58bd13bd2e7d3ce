"""Gives each request an id, and counts and logs it once it is over."""

import contextlib
import dataclasses
import json
import logging
import re
import secrets
import time
import traceback

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ._errors import Refusal, loggable, refusal_for
from ._metrics import Metrics

access_log = logging.getLogger(f"{__package__}.access")
_IN_SCOPE = "reasoning_core.request_record"
_CLIENT_LOST = 499  # This is nginx's status for a client that disconnected.


@dataclasses.dataclass
class RequestRecord:
    """What the log and the metrics record about one request. It never holds a prompt or a key."""

    id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(12))
    has_own_id: bool = False
    is_for_anthropic: bool = False
    arrival: float = dataclasses.field(default_factory=time.monotonic)
    namespace: str | None = None
    status: int | None = None
    refusal: Refusal | None = None
    """The error that the request ended with. In a stream, it may follow the status 200."""
    abort: str | None = None
    """Why the reply was given up, which is "disconnected" or "stalled"."""
    tokens: tuple[int, int] | None = None
    """The numbers of tokens in the prompt and in the completion."""
    is_routine: bool = False
    """This marks health checks, metrics and polls.

    They are so frequent that they are logged only at the debug level, unless they fail.
    """
    cleanup: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)

    def offer_id(self, given: str | None) -> None:
        """Adopts the first id from the client that is safe to put in a header and in a log."""
        if given and not self.has_own_id and re.fullmatch(r"[!#-\[\]-~]{1,128}", given):
            self.id, self.has_own_id = given, True

    def refuse(self, error: Exception) -> Refusal:
        """Records an error as the request's outcome, and returns the Refusal to send."""
        refusal = refusal_for(error, self.id)
        self.refusal = Refusal(refusal.status, str(refusal), param=refusal.param, code=refusal.code)
        self.refusal.is_for_anthropic = self.is_for_anthropic
        # An error and its frames refer to each other, and so would keep the whole request in memory
        # until the next full collection.
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause.__traceback__, cause = None, cause.__context__
        return self.refusal


def record_of(scope: Scope) -> RequestRecord:
    record: RequestRecord = scope[_IN_SCOPE]
    return record


class AccessLogMiddleware:
    """The outermost middleware, which gives each request its record, and logs it at the end."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        record = scope[_IN_SCOPE] = RequestRecord(is_for_anthropic="/v1/messages" in scope["path"])
        record.offer_id(Headers(scope=scope).get("x-request-id"))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                names = [b"x-request-id", *[b"request-id"] * record.is_for_anthropic]
                ids = [(name, record.id.encode()) for name in names]
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            refusal = record.refuse(error)
            if record.status is None:
                await refusal.response()(scope, receive, send_with_id)
        finally:
            record.cleanup.close()
            self._log(scope, record)

    def _log(self, scope: Scope, record: RequestRecord) -> None:
        status = record.refusal.status if record.refusal else record.status or _CLIENT_LOST
        if record.abort:
            status = _CLIENT_LOST
            self._metrics.count_abort(record.abort)
        self._metrics.count_reply(status)
        level = _level_of(status, record.is_routine)
        if access_log.isEnabledFor(level):
            access_log.log(level, "%s", _line(scope, record, status))


def _level_of(status: int, is_routine: bool) -> int:
    if status >= 400:
        return logging.ERROR if status >= 500 else logging.WARNING
    return logging.DEBUG if is_routine else logging.INFO


def _line(scope: Scope, record: RequestRecord, status: int) -> str:
    """Formats a line of the access log, without the query, where some clients put their key."""
    seconds = time.monotonic() - record.arrival
    words = [
        loggable(str((scope.get("client") or ["-"])[0])),
        f"{loggable(scope['method'])} {loggable(scope['path'])} {status} {seconds:.3f}s",
        f"id={record.id}",
        record.namespace and f"namespace={json.dumps(record.namespace)}",
        record.tokens and "prompt_tokens={} completion_tokens={}".format(*record.tokens),
        record.refusal.for_log() if record.refusal else None,
        record.abort and f"abort={record.abort}",
    ]
    return " ".join(filter(None, words))
