"""Strategies, scorers and governors as the command line names them: name:key=value,key=value."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from .. import (
    AnswerProbe,
    ArgumentError,
    ConfidenceGovernor,
    Governor,
    LoopGovernor,
    Options,
    Thinking,
    ValueHead,
    _checks,
    search,
)

_Kinds = Mapping[str, tuple[Any, dict[str, Any]]]  # A class, and settings that the name implies.
_STRATEGIES: _Kinds = {
    "sample": (search.Vote, {"n": 1}),
    "best-of-n": (search.BestOfN, {}),
    "vote": (search.Vote, {}),
    "deepconf": (search.DeepConf, {}),
    "beam": (search.Beam, {}),
    "rebase": (search.Beam, {"allocation": "rebase"}),
    "dvts": (search.Beam, {"allocation": "dvts"}),
    "mcts": (search.MCTS, {}),
    "debate": (search.Debate, {}),
}
_GOVERNORS: _Kinds = {
    "loop": (LoopGovernor, {}),
    "confidence": (ConfidenceGovernor, {}),
    "answer-probe": (AnswerProbe, {}),
    "value-head": (ValueHead, {}),
}
_SCORERS: dict[str, search.Scorer] = {
    "logprob": search.logprob,
    "confidence": search.confidence,
    "judge": search.Judge(),
}

STRATEGY_HELP = (
    f"{', '.join(_STRATEGIES)}. Settings follow a colon, as in vote:n=16 or "
    f"beam:width=2,scorer=judge. A scorer is {', '.join(_SCORERS)} or a value head's file."
)
Budget = Annotated[int | None, Option(min=0, help="The most thinking tokens.")]
Governors = Annotated[
    list[str] | None,
    Option(
        "--governor",
        help=f"{', '.join(_GOVERNORS)}, with settings as in value-head:path=FILE,threshold=0.8. "
        "May be repeated.",
    ),
]


def strategy(spec: str) -> search.Strategy:
    made: search.Strategy = _make("strategy", spec, _STRATEGIES)
    return made


def governing(budget: int | None, specs: Sequence[str] | None) -> Options:
    governors: list[Governor] = [_make("governor", spec, _GOVERNORS) for spec in specs or ()]
    return {"thinking": None if budget is None else Thinking(budget), "governors": governors}


def digests(specs: Sequence[str]) -> list[str]:
    """Of the files that they name, since a head may be trained again under its old name."""
    values = [
        value
        for spec in specs
        for key, value in _split(spec)[1].items()
        if key in ("path", "scorer")
    ]
    files = [Path(value).expanduser() for value in values if value not in _SCORERS]
    return [hashlib.sha256(file.read_bytes()).hexdigest()[:16] for file in files]


def unescape(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t")


def _split(spec: str) -> tuple[str, dict[str, str]]:
    name, _, rest = spec.partition(":")
    settings = {}
    for setting in filter(None, re.split(r",\s*(?=[\w-]+=)", rest)):
        key, equals, value = setting.partition("=")
        if not equals:
            raise ArgumentError(f"in {spec!r}, expected key=value, got {setting!r}")
        settings[key.strip().replace("-", "_")] = value
    return name.strip().lower().replace("_", "-"), settings


def _unknown(what: str, name: str, known: Sequence[str]) -> ArgumentError:
    return ArgumentError(f"unknown {what} {name!r}. {_checks.hint(name, known)}")


def _make(what: str, spec: str, kinds: _Kinds) -> Any:
    name, given = _split(spec)
    if name not in kinds:
        raise _unknown(what, name, list(kinds))
    kind, implied = kinds[name]
    if kind is ValueHead:
        defaults: dict[str, object] = {"path": None, "threshold": None, "action": "land"}
        if "path" not in given:
            raise ArgumentError("value-head needs its file, as in value-head:path=head.json")
    else:
        defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    for key in given.keys() - (defaults.keys() - implied.keys()):
        raise _unknown(f"setting of {name}", key, [one for one in defaults if one not in implied])
    return kind(**implied, **{key: _value(key, text, defaults[key]) for key, text in given.items()})


def _value(key: str, text: str, default: object) -> object:
    if key == "scorer":
        if text not in _SCORERS and not Path(text).expanduser().is_file():
            raise _unknown("scorer or value head", text, list(_SCORERS))
        return _SCORERS.get(text) or ValueHead(text)
    if key == "path":
        return text
    if isinstance(default, str):
        return unescape(text)
    try:
        value = json.loads(text.lower())
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, int | float) or isinstance(value, bool) != isinstance(default, bool):
        expected = "true or false" if isinstance(default, bool) else "a number"
        raise ArgumentError(f"{key} must be {expected}, got {text!r}")
    return value
