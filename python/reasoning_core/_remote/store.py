"""The interface of a remote store. include/reasoning_core/remote_store.h has the contract."""

import abc
import threading

from .address import Address

Memory = tuple[int, int]  # A region of memory is an address and a size.
Value = tuple[Memory, Memory]  # A value is stored as its body and then its trailer.


class Store(abc.ABC):
    """A remote store, which several of the core's threads call at once.

    Each method that takes keys returns whether it succeeded for each key.
    """

    def __init__(self, address: Address, usual_port: int) -> None:
        self.timeout = address.timeout
        self.endpoint = address.endpoint(usual_port)
        self._password = address.password
        self._registered: list[Memory] = []
        # These locks allow one read and one write at a time. Two transfers at once are slower than
        # one after the other, which overlaps with the core's checksums.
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
        """Closes the connections. It is safe to call this twice."""

    def register(self, memory: Memory) -> None:
        self._registered.append(memory)

    def unregister(self) -> None:
        """Gives up every region. A connection may still refer to them, so it is closed."""
        self.close()
        self._registered.clear()

    def describe(self, error: BaseException) -> str:
        """Returns the error's text for the log, with the password hidden.

        A server may quote the command that it refused, and that command may have the password.
        """
        text = str(error) or type(error).__name__
        if self._password:
            text = text.replace(self._password, "***")
        return f"{self.endpoint}: {ascii(text[:300].rstrip('. '))[1:-1]}"
