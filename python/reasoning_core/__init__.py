"""An LLM inference engine for long chains of thought and for search over them."""

from ._errors import (
    ArgumentError,
    BusyError,
    CapacityError,
    DeviceError,
    EngineError,
    Error,
    ModelError,
    ModelNotFoundError,
    StateError,
    StorageError,
)
from ._generator import Generator
from ._options import Options
from ._results import Completion, Delta, Info, Stats, Usage
from ._run import Run
from ._tree import Node, Tree

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "BusyError",
    "CapacityError",
    "Completion",
    "Delta",
    "DeviceError",
    "EngineError",
    "Error",
    "Generator",
    "Info",
    "ModelError",
    "ModelNotFoundError",
    "Node",
    "Options",
    "Run",
    "StateError",
    "Stats",
    "StorageError",
    "Tree",
    "Usage",
]
