"""`reasoning-core train-draft`."""

import dataclasses
import functools
from pathlib import Path
from typing import Annotated

import typer

from .. import Error, _hub
from .._errors import missing_extra
from .._train.prompts import read_prompts
from .arguments import Model
from .loading import Loading, with_loading_options
from .view import Stages, printable

# Training cannot use these options. Pages that come from a cache have no features, and the engine
# records features in the place that a drafter would take.
_UNUSABLE = ("disk_cache", "disk_cache_size", "remote_cache", "speculation", "draft", "adapter")


@functools.partial(with_loading_options, without=_UNUSABLE)
def train_draft(
    loading: Loading,
    model: Model,
    prompts: Annotated[
        Path,
        typer.Argument(metavar="PROMPTS", help="JSON Lines, JSON, CSV, or text with one a line."),
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder for the head.")],
    field: Annotated[str | None, typer.Option(help="Default: such as prompt or question.")] = None,
    tokens: Annotated[
        int, typer.Option(min=1, help="How much text to learn from, prompts included.")
    ] = 1_250_000,
    max_tokens: Annotated[
        int, typer.Option(min=2, max=32_768, help="The most in one answer.")
    ] = 1024,
    temperature: Annotated[float, typer.Option(min=0, help="Of the answers.")] = 0.7,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over that text.")] = 4,
    mlp_size: Annotated[
        int | None,
        typer.Option(min=1, max=65_536, help="The width of the head's MLP. Default: the model's."),
    ] = None,
) -> None:
    """Train an EAGLE-3 head on a model's answers to your prompts. Run it again to resume."""
    chats = read_prompts(prompts, field)
    try:
        from .._train.job import Job
    except ModuleNotFoundError as error:
        raise missing_extra("train-draft", "train", error) from None
    job = Job(
        _hub.resolve(model),
        chats,
        out,
        tokens,
        max_tokens,
        temperature,
        epochs,
        loading.threads,
        mlp_size,
    )
    try:
        with Stages() as stages:
            # The model's own MTP head would take the place of the features that training records.
            without_head = dataclasses.replace(loading, speculation="suffix")
            agreement = job.run(lambda: without_head.load(model), stages)
    except OSError as error:
        raise Error(f"cannot train in {out}: {error}") from error
    rates = ", ".join(f"{rate:.0%}" for rate in agreement)
    print(f"On held-out text, its guesses at depth 1, 2 and so on match the model's in {rates}.")
    print(printable(f"Use it with --draft {out}. {job.work} is needed only to train further."))
