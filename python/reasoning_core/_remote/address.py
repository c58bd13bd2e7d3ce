"""Parses a store's URL. No error message quotes the URL, since it may hold a password."""

import dataclasses
import re
from collections.abc import Collection
from typing import Self
from urllib.parse import parse_qsl, unquote

from .. import _checks
from .._errors import ArgumentError

# A password extends to the last @, so that no part of a password that lacks percent-encoding is
# taken for the host.
_URL = re.compile(
    r"(?P<scheme>\w+)://(?:(?P<user>[^:?]*)(?::(?P<password>.*))?@)?"
    r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?"
    r"(?:/(?P<path>[^?]*))?(?:\?(?P<query>.*))?",
    re.ASCII,
)
_USUAL_TIMEOUT = 2.0


@dataclasses.dataclass(frozen=True, repr=False)
class Address:
    scheme: str
    user: str
    password: str
    host: str
    port: int | None
    path: str
    timeout: float
    options: dict[str, str]

    @classmethod
    def parse(cls, url: str) -> Self:
        match = _URL.fullmatch(url.strip())
        if not match or not 0 < int(match["port"] or 1) < 2**16:
            raise ArgumentError(
                "remote_cache must be a URL such as valkey://HOST:6379, "
                "valkey://USER:PASSWORD@HOST:6379 or mooncake://HOST:50051"
            )
        if match["user"] and match["password"] is None:
            raise ArgumentError("a password follows a colon, as in valkey://:PASSWORD@HOST")
        options = dict(parse_qsl(match["query"] or "", keep_blank_values=True))
        try:
            timeout = float(options.pop("timeout", _USUAL_TIMEOUT))
        except ValueError:
            timeout = 0
        if not 0.01 <= timeout <= 3600:
            raise ArgumentError("remote_cache's timeout must be from 0.01 to 3600, in seconds")
        return cls(
            scheme=match["scheme"].lower(),
            user=unquote(match["user"] or ""),
            password=unquote(match["password"] or ""),
            host=match["ipv6"] or match["host"],
            port=int(match["port"]) if match["port"] else None,
            path=match["path"] or "",
            timeout=timeout,
            options=options,
        )

    def check_options(self, known: Collection[str]) -> None:
        for name in self.options.keys() - known:
            hint = _checks.hint(name, [*known, "timeout"])
            raise ArgumentError(f"remote_cache has an option that {self.scheme}:// lacks. {hint}")

    def endpoint(self, usual_port: int) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port or usual_port}"
