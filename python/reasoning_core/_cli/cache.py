"""`reasoning-core cache`."""

from typing import Annotated

import typer

from .. import _checks, _core
from .view import format_bytes

app = typer.Typer(help="List, verify or clear a disk cache.", no_args_is_help=True)

Folder = Annotated[str, typer.Argument(metavar="FOLDER", help="What --disk-cache was given.")]


def _show(folder: str, verify: bool) -> None:
    groups = _core.inspect_disk_cache(_checks.path("FOLDER", folder), verify)
    if not groups:
        print("The cache is empty.")
    for group in groups:
        contents = f"{group['pages']:,} pages of {format_bytes(group['page_bytes'])}"
        if not group["readable"]:
            contents = f"format {group['format']}, which this release does not read"
        elif verify:
            contents += f", {group['damaged']:,} damaged"
        print(f"{format_bytes(group['bytes']):>10}  {contents}")
    if any(group["damaged"] for group in groups):
        print("Damaged pages are never used: they are computed again.")
        raise typer.Exit(1)


@app.command("list")
def list_(folder: Folder) -> None:
    """Show what it holds, for each size of page."""
    _show(folder, verify=False)


@app.command()
def verify(folder: Folder) -> None:
    """Read every page and check its sum. Exits with 1 if any is damaged."""
    _show(folder, verify=True)


@app.command()
def clear(folder: Folder) -> None:
    """Remove the cache's own files, and no others."""
    print(f"Freed {format_bytes(_core.clear_disk_cache(_checks.path('FOLDER', folder)))}.")
