"""The `reasoning-core` command."""

import sys
from typing import Annotated

import typer

from .. import Error, __version__
from .cache import app as cache_app
from .evaluate import evaluate
from .info import info
from .prompting import chat, generate, tokenize
from .search import search
from .serve import serve
from .simulate import simulate
from .train_draft import train_draft
from .train_probe import train_probe
from .view import printable

app = typer.Typer(
    help="An inference engine for long chains of thought and for search over them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's help tables would cut long defaults short.
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _own_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


app.command()(generate)
app.command()(chat)
app.command()(search)
app.command()(serve)
app.command()(tokenize)
app.command()(info)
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
