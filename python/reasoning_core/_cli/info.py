"""`reasoning-core info`."""

import os
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from .. import __version__, _core, _hub
from .arguments import MODEL_HELP
from .loading import Loading, with_loading_options
from .view import format_bytes

_HELP = f"{MODEL_HELP} A config.json alone is described, and nothing is loaded."
_FIXED_SIZES = {"windows a branch": "window_bytes", "state a branch": "state_bytes"}


def _describe(config: Path) -> dict[str, str]:
    model = _core.describe_config(os.fsencode(config))
    parameters = f"{model['parameters']:,}"
    if model["active_parameters"] < model["parameters"]:
        parameters += f", of which a token uses {model['active_parameters']:,}"
    kinds = Counter(model["layers"]).items()
    return {
        "architecture": model["architecture"],
        "layers": "; ".join(f"{count} with {kind}" for kind, count in kinds),
        "parameters": parameters,
        "context": f"{model['context_length']:,} tokens",
        "KV a token": f"{model['kv_bytes'] / 1024:.1f} KiB in 16 bits",
    } | {name: format_bytes(model[key]) for name, key in _FIXED_SIZES.items() if model[key]}


def _describe_loaded(loading: Loading, model: str) -> dict[str, str]:
    with loading.load(model) as generator:
        loaded, stats = generator.info(), generator.stats()
    described = _describe(
        _hub.resolve(_hub.base_of_adapter(_hub.resolve(model)) or model) / "config.json"
    )
    room = f"up to {format_bytes(loaded.kv_cache_bytes)}"
    # The tokens that a hybrid's pool holds depend on how many branches there are.
    if not described.keys() & _FIXED_SIZES.keys():
        room += f", {loaded.kv_cache_bytes // stats.page_bytes * stats.page_tokens:,} tokens"
    return described | {
        "device": loaded.device,
        "arithmetic id": loaded.arithmetic_id,
        "weights": format_bytes(loaded.weight_bytes),
        "KV cache": room,
    }


@with_loading_options
def info(
    loading: Loading,
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=_HELP)] = None,
) -> None:
    """Show the instructions, threads, memory and GPUs at hand, and a given model's needs."""
    machine = _core.machine_info()
    runnable = ", ".join(machine["instruction_sets"])
    facts = {
        "version": __version__,
        "instructions": f"{machine['instruction_set']} (of {runnable})",
        "threads": loading.threads or machine["threads"],
        "free memory": format_bytes(machine["memory_bytes"]),
    }
    gpus = {f"cuda:{number}": gpu for number, gpu in enumerate(machine["gpus"])}
    facts |= gpus or {"GPU": f"none: {machine['why_no_gpu']}"}
    if model is not None:
        is_config = model.endswith(".json") and os.path.isfile(model)  # noqa: PTH113
        facts |= _describe(Path(model)) if is_config else _describe_loaded(loading, model)
    for name, value in facts.items():
        print(f"{name:<14} {value}")
