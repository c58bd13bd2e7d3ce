"""The options that name strategies, scorers and governors."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from .. import Governor, Options, Thinking, ValueHead, search
from .._specs import GOVERNORS, SCORERS, STRATEGIES, make, split, unknown

STRATEGY_HELP = (
    f"{', '.join(STRATEGIES)}. Settings follow a colon, as in vote:n=16 or "
    f"beam:width=2,scorer=judge. A scorer is {', '.join(SCORERS)} or a value head's file."
)
Budget = Annotated[int | None, Option(min=0, help="The most thinking tokens.")]
AnswerTokens = Annotated[
    int | None,
    Option(
        min=0,
        help="A thought lands in time to leave so many. 0 lets --max-tokens cut it off. "
        "Default: a quarter, up to 1,024.",
    ),
]
Governors = Annotated[
    list[str] | None,
    Option(
        "--governor",
        help=f"{', '.join(GOVERNORS)}, with settings as in value-head:path=FILE,threshold=0.8. "
        "May be repeated.",
    ),
]


def strategy(spec: str) -> search.Strategy:
    made: search.Strategy = make("strategy", *split(spec), STRATEGIES, _scorer)
    return made


def governing(
    budget: int | None, specs: Sequence[str] | None, answer_tokens: int | None = None
) -> Options:
    """Returns the options for the thinking budget, the answer's tokens and the governors."""
    governors: list[Governor] = [make("governor", *split(spec), GOVERNORS) for spec in specs or ()]
    thinking = Thinking(budget, answer_tokens=answer_tokens)
    return {"thinking": None if thinking == Thinking() else thinking, "governors": governors}


def digests(specs: Sequence[str]) -> list[str]:
    """Returns a hash of each value head's file that the specs name.

    `eval` records the hashes, since a head may be trained again under the same file name.
    """
    values = [
        value
        for spec in specs
        for key, value in split(spec)[1].items()
        if key in ("path", "scorer")
    ]
    files = [Path(value).expanduser() for value in values if value not in SCORERS]
    return [hashlib.sha256(file.read_bytes()).hexdigest()[:16] for file in files]


def _scorer(name: str) -> search.Scorer:
    if name not in SCORERS and not Path(name).expanduser().is_file():
        raise unknown("scorer or value head", name, list(SCORERS))
    return SCORERS.get(name) or ValueHead(name)
