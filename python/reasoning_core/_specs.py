"""Builds strategies, scorers and governors from specs such as beam:width=2,scorer=judge."""

import dataclasses
import json
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from . import _checks, search
from ._errors import ArgumentError
from ._governors import AnswerProbe, ConfidenceGovernor, LoopGovernor
from ._value_head import ValueHead

# Each name maps to a class, and to the settings that the name implies.
Kinds = Mapping[str, tuple[Any, dict[str, Any]]]
STRATEGIES: Kinds = {
    "sample": (search.Vote, {"n": 1}),
    "best-of-n": (search.BestOfN, {}),
    "vote": (search.Vote, {}),
    "deepconf": (search.DeepConf, {}),
    "beam": (search.Beam, {}),
    "rebase": (search.Beam, {"allocation": "rebase"}),
    "dvts": (search.Beam, {"allocation": "dvts"}),
    "particle-filter": (search.ParticleFilter, {}),
    "tree-rollouts": (search.TreeRollouts, {}),
    "mcts": (search.MCTS, {}),
    "debate": (search.Debate, {}),
}
GOVERNORS: Kinds = {
    "loop": (LoopGovernor, {}),
    "confidence": (ConfidenceGovernor, {}),
    "answer-probe": (AnswerProbe, {}),
    "value-head": (ValueHead, {}),
}
SCORERS: dict[str, search.Scorer] = {
    "logprob": search.logprob,
    "confidence": search.confidence,
    "judge": search.Judge(),
}


def unescape(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t")


def split(spec: str) -> tuple[str, dict[str, str]]:
    """Splits a spec into its name and its settings, whose values are still text."""
    name, _, rest = spec.partition(":")
    settings = {}
    for setting in filter(None, re.split(r",\s*(?=[\w-]+=)", rest)):
        key, equals, value = setting.partition("=")
        if not equals:
            raise ArgumentError(f"in {spec!r}, expected key=value, got {setting!r}")
        key = key.strip().replace("-", "_")
        settings[key] = value if key in ("path", "scorer") else unescape(value)
    return name, settings


def unknown(what: str, name: str, known: list[str]) -> ArgumentError:
    return ArgumentError(f"unknown {what} {name!r}. {_checks.hint(name, known)}")


def make(
    what: str,
    name: str,
    given: Mapping[str, object],
    kinds: Kinds,
    find_scorer: Callable[[str], search.Scorer] | None = None,
) -> Any:
    """Builds the object that `name` stands for in `kinds`. Errors call it a `what`.

    Each of the `given` settings may be text to parse, or a value that already has the right type.
    """
    typed, name = name, name.strip().lower().replace("_", "-")
    if name not in kinds:
        raise unknown(what, typed, list(kinds))
    kind, implied = kinds[name]
    if kind is ValueHead:
        defaults: dict[str, object] = {"path": "", "threshold": None, "action": "land"}
        if "path" not in given:
            raise ArgumentError("value-head needs its file, as in value-head:path=head.json")
    else:
        defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    for key in given.keys() - (defaults.keys() - implied.keys()):
        raise unknown(f"setting of {name}", key, [one for one in defaults if one not in implied])
    settings = {
        key: find_scorer(_checks.text(key, value))
        if key == "scorer" and find_scorer
        else parse_value(key, value, defaults[key])
        for key, value in given.items()
    }
    return kind(**implied, **settings)


def parse_value(key: str, given: object, default: object) -> object:
    """Returns a setting's value, which must be of the same kind as its default."""
    if isinstance(default, str):
        return _checks.text(key, given)
    try:
        value = json.loads(given.lower()) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, int | float) or isinstance(value, bool) != isinstance(default, bool):
        expected = "true or false" if isinstance(default, bool) else "a number"
        raise ArgumentError(f"{key} must be {expected}, got {reprlib.repr(given)}")
    return value
