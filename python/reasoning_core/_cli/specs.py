"""The options that name strategies, scorers and governors."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from .. import ArgumentError, Governor, Options, RewardModel, Thinking, ValueHead, search
from .._specs import GOVERNORS, SCORERS, STRATEGIES, make, parse_value, split, unknown
from .loading import Loading

STRATEGY_HELP = (
    f"{', '.join(STRATEGIES)}. Settings follow a colon, as in vote:n=16 or "
    f"beam:width=2,scorer=judge. A scorer is {', '.join(SCORERS)}, a value head's file, "
    "or reward for the --reward-model."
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
Rewards = Annotated[
    str | None,
    Option(
        "--reward-model",
        help="A hub id or a folder, as the scorer named reward. Settings follow a colon, as in "
        "MODEL:combine=min,weights=int8.",
    ),
]
Scorers = Mapping[str, search.Scorer]
_REWARD = "reward"
_REWARD_SETTINGS = [
    "combine",
    "step",
    "label",
    "template",
    "device",
    "weights",
    "kv_dtype",
    "operands",
    "kv_cache",
]


@contextlib.contextmanager
def reward_scorers(spec: str | None, loading: Loading) -> Iterator[Scorers]:
    """Yields the scorer that --reward-model names, if any.

    Open this before the model, whose cache takes its share of the memory that is then free.
    """
    if spec is None:
        yield {}
        return
    model, given = (spec, {}) if Path(spec).expanduser().is_dir() else split(spec)
    for key in given.keys() - set(_REWARD_SETTINGS):
        raise unknown("setting of a reward model", key, _REWARD_SETTINGS)
    settings: dict[str, Any] = {"device": loading.device, "threads": loading.threads, **given}
    for key, usual in (("label", 0), ("template", True)):
        if key in given:
            settings[key] = parse_value(key, given[key], usual)
    with RewardModel(model, **settings) as reward:
        yield {_REWARD: reward}


def uses_reward(spec: str) -> bool:
    return split(spec)[1].get("scorer") == _REWARD


def check_reward_is_used(reward_model: str | None, strategies: Sequence[str]) -> None:
    if reward_model and not any(map(uses_reward, strategies)):
        raise ArgumentError("no strategy uses the --reward-model. Give such as beam:scorer=reward.")


def strategy(spec: str, scorers: Scorers) -> search.Strategy:
    find = functools.partial(_scorer, {**SCORERS, **scorers})
    made: search.Strategy = make("strategy", *split(spec), STRATEGIES, find)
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
    files = [Path(value).expanduser() for value in values if value not in (*SCORERS, _REWARD)]
    return [hashlib.sha256(file.read_bytes()).hexdigest()[:16] for file in files]


def _scorer(named: Scorers, name: str) -> search.Scorer:
    if name in named:
        return named[name]
    if Path(name).expanduser().is_file():
        return ValueHead(name)
    if name == _REWARD or Path(name).expanduser().is_dir():
        raise ArgumentError("a reward model is given as --reward-model MODEL, with scorer=reward")
    raise unknown("scorer or value head", name, list(named))
