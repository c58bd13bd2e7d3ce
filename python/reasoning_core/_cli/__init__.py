"""The `reasoning-core` command."""

import sys
import time
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from .. import CapacityError, Completion, Error, Run, __version__, _core
from .beam import BeamSearch
from .cache import app as cache_app
from .loading import Loading, with_loading_options
from .simulate import simulate
from .train import train_draft
from .view import format_bytes, printable, show_search

app = typer.Typer(
    help="An inference engine for long chains of thought and for search over them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_MODEL_HELP = "A hub id or a folder."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)]
Prompt = Annotated[str, typer.Argument(metavar="PROMPT", help="The prompt, or - to read it in.")]
Raw = Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")]
System = Annotated[str | None, typer.Option(help="A system message.")]
Seed = Annotated[int | None, typer.Option(help="Fixes the output. Drawn if left out.")]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's.")]
TopP = Annotated[float | None, typer.Option(help="Default: the model's.")]
MaxTokens = Annotated[int | None, typer.Option(help="Default: the rest of the context.")]


def _opening(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _read_prompt(prompt: str, raw: bool, system: str | None) -> str | list[dict[str, Any]]:
    if raw and system is not None:
        raise typer.BadParameter("--system needs the chat template, which --raw turns off")
    if prompt == "-":
        try:
            prompt = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError:
            raise typer.BadParameter("the prompt on standard input is not UTF-8") from None
    return prompt if raw else [*_opening(system), {"role": "user", "content": prompt}]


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
) -> None:
    """Stream one answer."""
    request = _read_prompt(prompt, raw, system)
    with loading.load(model) as generator:
        start = time.perf_counter()
        run = generator.stream(
            request,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            stop=stop,
        )
        result = _print_stream(run)
        tokens = result.usage.completion_tokens
        speed = tokens / (time.perf_counter() - start)
        print(
            f"[{tokens} tokens, {speed:.1f} tokens/s, {result.finish_reason}, seed {result.seed}]",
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
) -> None:
    """Talk with a model. Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D leaves."""
    with loading.load(model) as generator:
        messages = _opening(system)
        while (line := _ask()) is not None:
            if line == "/clear":
                messages = _opening(system)
            if line in ("", "/clear"):
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                run = generator.stream(
                    asked, max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed
                )
            except CapacityError as error:
                print(f"error: {error} /clear starts afresh.", file=sys.stderr)
                continue
            try:
                _print_stream(run)
            except KeyboardInterrupt:
                run.cancel()
                print()
            messages = [*asked, {"role": "assistant", "content": run.result().text}]


def _ask() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return None


@app.command()
@with_loading_options
def search(
    loading: Loading,
    model: Model,
    prompt: Prompt,
    width: Annotated[int, typer.Option(min=1, help="Branches kept after each step.")] = 3,
    children: Annotated[int, typer.Option(min=1, help="Steps tried on each branch.")] = 4,
    steps: Annotated[int, typer.Option(min=1, help="The most rounds of branching.")] = 6,
    step_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in a step.")] = 48,
    max_tokens: Annotated[
        int, typer.Option(min=0, help="The most tokens to finish the best branch with.")
    ] = 512,
    raw: Raw = False,
    system: System = None,
    temperature: Annotated[float, typer.Option(help="How much the steps vary.")] = 0.8,
    seed: Seed = None,
) -> None:
    """Beam search over reasoning steps, scored by mean log-probability. A step is a paragraph."""
    request = _read_prompt(prompt, raw, system)
    with loading.load(model) as generator:
        beam = BeamSearch(generator, width, children, steps, step_tokens, max_tokens)
        show_search(beam, lambda: beam.run(request, temperature, seed))


@app.command()
@with_loading_options
def info(
    loading: Loading,
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=_MODEL_HELP)] = None,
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


app.command()(simulate)
app.command()(train_draft)
app.add_typer(cache_app, name="cache")


def main() -> None:
    try:
        app()
    except Error as error:
        sys.exit(f"error: {printable(str(error))}")
