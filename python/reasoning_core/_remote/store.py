"""What the core asks of a store. include/reasoning_core/remote_store.h has the contract."""

import abc
import threading

from .address import Address

Memory = tuple[int, int]  # An address and a size.
Value = tuple[Memory, Memory]  # Its body and its trailer.


class Store(abc.ABC):
    """The core's threads call it, several at once. Each method gives whether each key was done."""

    def __init__(self, address: Address, usual_port: int) -> None:
        self.timeout = address.timeout
        self.endpoint = address.endpoint(usual_port)
        self._password = address.password
        self._registered: list[Memory] = []
        # Two transfers at once are slower than one after the other, while the core checks sums.
        self._reading, self._writing = threading.Lock(), threading.Lock()

    @abc.abstractmethod
    def exists(self, keys: list[str]) -> list[bool]: ...

    @abc.abstractmethod
    def get(self, keys: list[str], values: list[Value]) -> list[bool]: ...

    @abc.abstractmethod
    def put(self, keys: list[str], values: list[Value]) -> list[bool]: ...

    @abc.abstractmethod
    def remove(self, keys: list[str]) -> list[bool]: ...

    @abc.abstractmethod
    def close(self) -> None:
        """It may be called twice."""

    def register(self, memory: Memory) -> None:
        self._registered.append(memory)

    def describe(self, error: BaseException) -> str:
        """For the log. A server may quote the command that it refused."""
        text = str(error) or type(error).__name__
        if self._password:
            text = text.replace(self._password, "***")
        return f"{self.endpoint}: {ascii(text[:300].rstrip('. '))[1:-1]}"
