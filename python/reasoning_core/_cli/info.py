"""`reasoning-core info`."""

from typing import Annotated

import typer

from .. import __version__, _core
from .arguments import MODEL_HELP
from .loading import Loading, with_loading_options
from .view import format_bytes


@with_loading_options
def info(
    loading: Loading,
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=MODEL_HELP)] = None,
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
        with loading.load(model) as generator:
            loaded, stats = generator.info(), generator.stats()
        facts |= {
            "architecture": loaded.architecture,
            "device": loaded.device,
            "arithmetic id": loaded.arithmetic_id,
            "context": f"{loaded.context_length:,} tokens",
            "weights": format_bytes(loaded.weight_bytes),
            "KV cache": f"up to {format_bytes(loaded.kv_cache_bytes)}, "
            f"{loaded.kv_cache_bytes // stats.page_bytes * stats.page_tokens:,} tokens",
        }
    for name, value in facts.items():
        print(f"{name:<14} {value}")
