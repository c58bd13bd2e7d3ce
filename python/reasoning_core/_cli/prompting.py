"""`reasoning-core generate`, `chat` and `tokenize`."""

import sys
import time
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from .. import CapacityError, Completion, Run
from .arguments import (
    MaxTokens,
    Model,
    Prompt,
    Raw,
    Seed,
    System,
    Temperature,
    TopP,
    read_prompt,
    system_messages,
)
from .loading import Loading, with_loading_options
from .specs import Budget, Governors, governing
from .view import printable


def _print_stream(run: Run[Completion]) -> Completion:
    """Prints the answer to standard output, and the thinking to standard error."""
    notes = Console(stderr=True, soft_wrap=True)
    for delta in run:
        if delta.reasoning:
            notes.print(Text(printable(delta.reasoning), style="dim"), end="")
        print(printable(delta.text) if sys.stdout.isatty() else delta.text, end="", flush=True)
    print(flush=True)
    if run.result().finish_reason == "capacity":
        print("warning: the answer outgrew the KV cache; raise --kv-cache", file=sys.stderr)
    return run.result()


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
        messages = system_messages(system)
        while (line := _ask()) is not None:
            if line == "/clear":
                messages = system_messages(system)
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
