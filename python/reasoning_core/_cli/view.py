"""What the commands show in a terminal."""

import re
import time
from collections.abc import Callable, Collection

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from .. import Node
from .beam import STEP_END, BeamSearch, Branch

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A model's text must not be able to command the terminal."""
    return _CONTROL.sub("\ufffd", text.replace("\r", ""))


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def _line(branch: Branch, guide: str, room: int, chosen: bool) -> Text:
    text = " ".join(printable(branch.text).split())
    if branch.node is None:
        mark, style = "…      ", "cyan"
        text = text[-max(1, room - len(guide) - len(mark)) :]  # Follow the writing.
    else:
        symbol, style = ("✗", "dim") if branch.pruned else ("●", "")
        symbol, style = ("★", "bold green") if chosen else (symbol, style)
        mark = f"{symbol} {branch.score:5.2f} "
        text += " ∎" if branch.ended else ""
    return Text.assemble((guide, "dim"), (mark + text, style), no_wrap=True, overflow="ellipsis")


def _tree_lines(root: Branch, room: int, chosen: Collection[Branch] = ()) -> list[Text]:
    """Pruned branches come first, so that the end of the list is where the search is."""
    lines = []
    pending = [(root, "", "")]
    while pending:
        branch, guide, indent = pending.pop()
        lines.append(
            Text("prompt", "dim")
            if branch is root
            else _line(branch, guide, room, branch in chosen)
        )
        children = sorted(branch.children, key=lambda child: (not child.pruned, child in chosen))
        for child in reversed(children):
            joint, stem = ("└ ", "  ") if child is children[-1] else ("├ ", "│ ")
            pending.append((child, indent + joint, indent + stem))
    return lines


def _trimmed(node: Node) -> str:
    """What the stop cut off. It may have begun in the parent."""
    raw = node.raw_text
    return raw[max(0, raw.find(STEP_END)) :] if node.finish_reason == "stop" else ""


def _answer(best: Branch) -> str:
    """The path's text after its thinking, with the breaks between its steps."""
    nodes = [step.node for step in reversed(list(best.path())) if step.node]
    thought = max((i for i, node in enumerate(nodes) if node.usage.reasoning_tokens), default=-1)
    if thought >= 0 and nodes[thought].thinking_end is None:
        return "(none: the model was still thinking; raise --max-tokens)"
    steps = nodes[max(thought, 0) :]
    answer = "".join(node.text + _trimmed(node) for node in steps)
    cut_short = "" if steps[-1].finish_reason == "eos" else " … (cut short; see --max-tokens)"
    return printable(answer.strip()) + cut_short


def show_search(search: BeamSearch, run: Callable[[], Branch]) -> None:
    console = Console()

    def growing() -> Group:
        return Group(*_tree_lines(search.root, console.width)[1 - console.height :])

    start = time.perf_counter()
    with Live(
        console=console,
        get_renderable=growing,
        auto_refresh=console.is_terminal,
        refresh_per_second=5,
        transient=True,
    ):
        best = run()
    seconds = time.perf_counter() - start
    console.print(Group(*_tree_lines(search.root, console.width, set(best.path()))))
    console.print(Text("\nAnswer", "bold"))
    console.print(Text(_answer(best)), soft_wrap=True)

    stats = search.generator.stats()
    shared, apart = (
        pages * stats.page_bytes for pages in (search.pages_shared, search.pages_apart)
    )
    summary = (
        f"\n{stats.tokens_generated:,} tokens in {seconds:.1f} s: "
        f"{stats.tokens_generated / seconds:.0f} tokens/s (seed {search.seed})\n"
        f"Sharing saved {format_bytes(apart - shared)} of KV memory: {format_bytes(shared)} "
        f"in place of {format_bytes(apart)} for the same branches stored apart"
    )
    console.print(Text(summary), soft_wrap=True)
