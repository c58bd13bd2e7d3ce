"""The prompts that `train-draft` trains a head on."""

from pathlib import Path
from typing import Any

from .._eval.layout import Layout
from .._eval.problems import read_problems

Chat = list[dict[str, Any]]


def read_prompts(path: Path, field: str | None = None) -> list[Chat]:
    """Reads a file of problems that need no answers, and returns the messages of each."""
    layout = Layout([field] if field else (), needs_answer=False)
    return [problem.messages for problem in read_problems(path, layout)]
