"""A recorded thought, with all that a governor could have seen along it."""

import dataclasses
import json
from pathlib import Path


@dataclasses.dataclass
class Probe:
    """What the model answered when it was asked part of the way through a thought."""

    at: int  # The probe followed this many of the record's tokens.
    answer: str
    logprobs: list[float]  # There is one for each token that was decoded.
    fed: int  # These are the tokens of the closing marker and the cue.
    is_right: bool


@dataclasses.dataclass(eq=False)
class Record:
    """One sampled path. Every position is a count of `token_ids`."""

    key: str
    index: int
    prompt_ids: list[int]
    token_ids: list[int]
    thought_start: int
    thought_end: int
    step_ends: list[int]
    logprobs: list[float]
    entropies: list[float]
    confidences: list[float]
    answer: str | None
    is_right: bool
    finish_reason: str | None
    probes: list[Probe] = dataclasses.field(default_factory=list)


def load(folder: Path) -> list[Record]:
    rows = [json.loads(path.read_text()) for path in sorted(folder.glob("*.record.json"))]
    return [Record(**row | {"probes": [Probe(**one) for one in row["probes"]]}) for row in rows]


def save(folder: Path, record: Record) -> None:
    (folder / f"{record.key}-{record.index}.record.json").write_text(
        json.dumps(dataclasses.asdict(record))
    )


def hidden_path(folder: Path, record: Record) -> Path:
    """Returns the NumPy file of the hidden states at `record.step_ends`."""
    return folder / f"{record.key}.hidden.npy"
