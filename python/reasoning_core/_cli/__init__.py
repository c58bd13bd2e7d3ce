"""The `reasoning-core` command."""

import sys
import time
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from .. import CapacityError, Completion, Error, Run, __version__, _core
from .arguments import (
    MODEL_HELP,
    MaxTokens,
    Model,
    Prompt,
    Raw,
    Seed,
    System,
    Temperature,
    TopP,
    opening,
    read_prompt,
)
from .cache import app as cache_app
from .evaluate import evaluate
from .loading import Loading, with_loading_options
from .search import search
from .serve import serve
from .simulate import simulate
from .specs import Budget, Governors, governing
from .train import train_draft
from .train_probe import train_probe
from .view import format_bytes, printable

app = typer.Typer(
    help="An inference engine for long chains of thought and for search over them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_stream(run: Run[Completion]) -> Completion:
    """The answer goes to standard output, and thinking to standard error."""
    notes = Console(stderr=True, soft_wrap=True)
    for delta in run:
        if delta.reasoning:
            notes.print(Text(printable(delta.reasoning), style="dim"), end="")
        print(printable(delta.text) if sys.stdout.isatty() else delta.text, end="", flush=True)
    print(flush=True)
    return run.result()


@app.command()
@with_loading_options
def generate(
    loading: Loading,
    model: Model,
    prompt: Prompt,
    raw: Raw = False,
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Annotated[list[str] | None, typer.Option(help="End here. May be repeated.")] = None,
    thinking_budget: Budget = None,
    governors: Governors = None,
) -> None:
    """Stream one answer."""
    request = read_prompt(prompt, raw, system)
    options = governing(thinking_budget, governors)
    options |= {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "seed": seed,
        "stop": stop,
    }
    with loading.load(model) as generator:
        start = time.perf_counter()
        result = _print_stream(generator.stream(request, **options))
        tokens = result.usage.completion_tokens
        speed = tokens / (time.perf_counter() - start)
        ending = f"{result.finish_reason}" + (
            f", governor {result.governor}" if result.governor else ""
        )
        print(
            f"[{tokens} tokens, {speed:.1f} tokens/s, {ending}, seed {result.seed}]",
            file=sys.stderr,
        )


@app.command()
@with_loading_options
def chat(
    loading: Loading,
    model: Model,
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    seed: Seed = None,
    thinking_budget: Budget = None,
    governors: Governors = None,
) -> None:
    """Talk with a model. Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D leaves."""
    options = governing(thinking_budget, governors)
    options |= {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "seed": seed}
    with loading.load(model) as generator:
        messages = opening(system)
        while (line := _ask()) is not None:
            if line == "/clear":
                messages = opening(system)
            if line in ("", "/clear"):
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                run = generator.stream(asked, **options)
            except CapacityError as error:
                print(f"error: {error} /clear starts afresh.", file=sys.stderr)
                continue
            try:
                _print_stream(run)
            except KeyboardInterrupt:
                run.cancel()
                print()
            messages = [*asked, {"role": "assistant", "content": run.result().text}]


@app.command()
def tokenize(model: Model, prompt: Prompt, raw: Raw = False, system: System = None) -> None:
    """Print a prompt's token ids, for a program that embeds the engine."""
    request = read_prompt(prompt, raw, system)
    with Loading(device="cpu", kv_cache="256MiB").load(model) as generator:
        print(*generator.tokenize(request))


def _ask() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return None


@app.command()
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


app.command()(search)
app.command()(serve)
app.command("eval")(evaluate)
app.command()(train_probe)
app.command()(simulate)
app.command()(train_draft)
app.add_typer(cache_app, name="cache")


def main() -> None:
    try:
        app()
    except Error as error:
        sys.exit(f"error: {printable(str(error))}")
