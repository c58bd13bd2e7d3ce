"""Turns errors into responses in OpenAI's format, or in Anthropic's on its routes."""

import json
import logging
import re
import traceback
from typing import Any

from fastapi import Response

import reasoning_core as rc

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    403: "permission_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_LIBRARY_ERRORS: list[tuple[type[rc.Error], int, str | None]] = [
    (rc.ArgumentError, 400, None),
    (rc.ModelError, 400, None),  # One example is a chat with a model that has no template.
    (rc.CapacityError, 400, "context_length_exceeded"),
    (rc.BusyError, 429, "queue_full"),
    (rc.QuotaError, 429, "insufficient_quota"),
    (rc.StateError, 503, "unavailable"),
]
_LONGEST_MESSAGE = 1000


class Refusal(Exception):
    """An error to send to the client, with its HTTP status and OpenAI's `param` and `code`."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.status = status
        self.param = param and param[:_LONGEST_MESSAGE]
        self.code = code
        self.is_for_anthropic = False

    def body(self) -> dict[str, Any]:
        return self._anthropic_body() if self.is_for_anthropic else self._openai_body()

    def _anthropic_body(self) -> dict[str, Any]:
        usual = "api_error" if self.status >= 500 else "invalid_request_error"
        # Anthropic's errors have no code, so its clients look for these words.
        lead = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        error = {"type": _ANTHROPIC_TYPES.get(self.status, usual), "message": lead + str(self)}
        return {"type": "error", "error": error}

    def _openai_body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def for_log(self) -> str:
        """Describes the error for the log, without its message, which may quote the request."""
        fields = {"error": self.code or self.body()["error"]["type"], "param": self.param}
        return " ".join(f"{name}={loggable(text)}" for name, text in fields.items() if text)

    def response(self) -> Response:
        headers = _HEADERS.get(self.status)
        if self.code == "insufficient_quota":
            headers = {"X-Should-Retry": "false"}  # OpenAI's clients would otherwise try again.
        return Response(json.dumps(self.body()), self.status, headers, "application/json")


def loggable(name: str) -> str:
    """Returns a client's name for a field or a route, or "?" if it may be free text or a secret."""
    is_name = re.fullmatch(r"[\w./:-]{1,128}", name, re.ASCII) and not re.search(r"\bsk-", name)
    return name if is_name else "?"


def invalid(param: str, message: str) -> Refusal:
    return Refusal(400, message, param=param)


def refusal_for(error: Exception, request_id: str) -> Refusal:
    """Returns the response for any exception. An unexpected one is logged, and becomes a 500."""
    if isinstance(error, Refusal):
        return error
    for kind, status, code in _LIBRARY_ERRORS:
        if isinstance(error, kind):
            return Refusal(status, str(error), code=code)
    # This library's messages quote nothing from a request here, but other libraries' messages may,
    # so only ours are shown.
    is_ours = isinstance(error, rc.Error)
    logging.getLogger(__package__).error(
        "request %s failed with %s%s\n%s",
        request_id,
        type(error).__name__,
        f": {error}" if is_ours else "",
        "".join(traceback.format_tb(error.__traceback__)).rstrip(),
    )
    return Refusal(500, str(error) if is_ours else f"the server's log says why, under {request_id}")
