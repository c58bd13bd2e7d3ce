"""The stores that `remote_cache` can name. Each client is imported only when it is asked for."""

from .._errors import ArgumentError, ArgumentTypeError, missing_extra
from .address import Address
from .store import Store

_VALKEY_SCHEMES = ("valkey", "valkeys", "redis", "rediss")


def open_store(url: object) -> Store:
    """Returns the store that the URL names, without connecting to it yet."""
    if not isinstance(url, str):
        raise ArgumentTypeError(f"remote_cache must be a URL, got {type(url).__name__}")
    address = Address.parse(url)
    try:
        if address.scheme == "mooncake":
            from .mooncake import MooncakeStore

            return MooncakeStore(address)
        if address.scheme in _VALKEY_SCHEMES:
            from .valkey import ValkeyStore

            return ValkeyStore(address)
    except ModuleNotFoundError as error:
        extra = "mooncake" if address.scheme == "mooncake" else "valkey"
        raise missing_extra(f"a {address.scheme}:// cache", extra, error) from None
    schemes = ", ".join(f"{scheme}://" for scheme in ("mooncake", *_VALKEY_SCHEMES))
    raise ArgumentError(f"remote_cache must start with one of {schemes}")
