"""Starts the requests of one call, which may repeat prompts and have options of their own."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _core, _options
from ._model import Model, history_of
from ._results import Completion, completion_from
from ._run import Run

if TYPE_CHECKING:
    from ._tools.calling import Calling


@dataclasses.dataclass(frozen=True)
class _Settings:
    """One set of options, in the forms that a request needs."""

    converted: _core.RunOptions
    calling: Calling | None
    first_index: int
    is_lazy: bool

    @classmethod
    def of(cls, model: Model, options: Mapping[str, Any]) -> _Settings:
        converted = _options.for_core(model, options, stop_scope="answer")
        calling = _options.calling(model, options)
        return cls(converted, calling, _options.index(options), _options.is_lazy(options))


def start(
    model: Model,
    prompts: Sequence[list[int]],
    options: Mapping[str, Any],
    own_options: Sequence[Mapping[str, Any]] = (),
) -> list[Run[Completion]]:
    """Starts a request for each prompt, whose entry in `own_options` overrides `options`."""
    shared = _Settings.of(model, options)
    seeded = {**options, "seed": shared.converted.seed}
    settings = [_Settings.of(model, seeded | dict(own)) if own else shared for own in own_options]
    settings = settings or [shared] * len(prompts)
    # Prompts are grouped by identity before they are compared by value, so that a long list which
    # is passed many times is read only once.
    distinct = {id(ids): ids for ids in prompts}
    places = {key: place for place, key in enumerate(distinct)}
    first_equal: dict[tuple[int, ...], int] = {}
    equal = {key: first_equal.setdefault(tuple(ids), key) for key, ids in distinct.items()}
    repeats: Counter[tuple[int, int, int]] = Counter()
    runs = []
    for key, own in zip(map(id, prompts), settings, strict=True):
        draw = equal[key], own.converted.seed, own.first_index
        index = own.first_index + repeats[draw]
        runs.append((places[key], index, None if own is shared else own.converted))
        repeats[draw] += 1
    handles = model.engine.generate(
        [(ids, history_of(ids)) for ids in distinct.values()],
        runs,
        shared.converted,
        _options.namespace(options),
    )
    # The ids of calls follow from all that decides the output, so a seed fixes them too.
    has_calls = any(own.calling for own in settings)
    hashes = [hash(tuple(ids)) if has_calls else 0 for ids in distinct.values()]
    return [
        _run_of(model, handle, own, (own.converted.seed, hashes[place], index))
        for handle, own, (place, index, _) in zip(handles, settings, runs, strict=True)
    ]


def _run_of(model: Model, handle: _core.Run, settings: _Settings, key: object) -> Run[Completion]:
    calling, is_lazy = settings.calling, settings.is_lazy
    make_reader = functools.partial(calling.reader, key) if calling else None
    so_far = functools.partial(_completion_so_far, model, is_lazy, calling, key)
    return Run(handle, so_far, is_lazy, make_reader)


# This takes the model so that each Run refers to it, which keeps the engine open.
def _completion_so_far(
    _model: Model, is_lazy: bool, calling: Calling | None, key: object, handle: _core.Run
) -> Completion:
    output = handle.output()
    if calling:
        output["text"], output["tool_calls"] = calling.read(key, output["markup"])
    return completion_from(output, is_lazy)
