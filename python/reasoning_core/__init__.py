"""An LLM inference engine for long chains of thought and for search over them."""

from ._errors import (
    ArgumentError,
    BusyError,
    CapacityError,
    DeviceError,
    EngineError,
    Error,
    MissingExtraError,
    ModelError,
    ModelNotFoundError,
    QuotaError,
    StateError,
    StorageError,
)
from ._generator import Generator
from ._governors import AnswerProbe, ConfidenceGovernor, LoadPolicy, LoopGovernor, Thinking
from ._options import Governor, Options, SamplingNumbers
from ._results import (
    Completion,
    Delta,
    Histogram,
    Info,
    Latencies,
    Stats,
    ToolCall,
    ToolCallDelta,
    Trajectory,
    Usage,
)
from ._reward.model import RewardModel
from ._run import Run
from ._tree import Node, Tree
from ._value_head import ValueHead

# isort: split
# The search package imports the names above from this module, so it has to come last.
from . import search

__version__ = "0.1.0"

__all__ = [
    "AnswerProbe",
    "ArgumentError",
    "BusyError",
    "CapacityError",
    "Completion",
    "ConfidenceGovernor",
    "Delta",
    "DeviceError",
    "EngineError",
    "Error",
    "Generator",
    "Governor",
    "Histogram",
    "Info",
    "Latencies",
    "LoadPolicy",
    "LoopGovernor",
    "MissingExtraError",
    "ModelError",
    "ModelNotFoundError",
    "Node",
    "Options",
    "QuotaError",
    "RewardModel",
    "Run",
    "SamplingNumbers",
    "StateError",
    "Stats",
    "StorageError",
    "Thinking",
    "ToolCall",
    "ToolCallDelta",
    "Trajectory",
    "Tree",
    "Usage",
    "ValueHead",
    "search",
]
