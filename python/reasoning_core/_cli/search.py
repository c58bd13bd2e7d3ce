"""`reasoning-core search`, which draws its tree as it grows."""

import contextlib
import sys
import time
from collections.abc import Collection
from typing import Annotated

import typer
from rich.console import Console, Group
from rich.text import Text

from .. import Generator, Node, _core
from ..search import Result, Search, same_answer
from ..search._answers import stated_answer
from ..search._paths import stopped_in_loop
from . import specs
from .arguments import Model, Prompt, Raw, Seed, System, TopP, read_prompt
from .loading import Loading, with_loading_options
from .progress import showing
from .view import format_bytes, printable


@with_loading_options
def search(
    loading: Loading,
    model: Model,
    prompt: Prompt,
    strategy: Annotated[str, typer.Option(help=specs.STRATEGY_HELP)] = "vote:n=5",
    max_tokens: Annotated[int, typer.Option(min=1, help="The most on one path.")] = 1024,
    raw: Raw = False,
    system: System = None,
    temperature: Annotated[float, typer.Option(help="How much the branches vary.")] = 0.8,
    top_p: TopP = None,
    seed: Seed = None,
    thinking_budget: specs.Budget = None,
    answer_tokens: specs.AnswerTokens = None,
    governors: specs.Governors = None,
    reward_model: specs.Rewards = None,
) -> None:
    """Search for one answer, and show the tree as it grows."""
    request = read_prompt(prompt, raw, system)
    specs.check_reward_is_used(reward_model, [strategy])
    options = specs.governing(thinking_budget, governors, answer_tokens)
    options |= {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "seed": seed}
    console = Console()
    with contextlib.ExitStack() as stack:
        scorers = stack.enter_context(specs.reward_scorers(reward_model, loading))
        chosen = specs.strategy(strategy, scorers)
        print(printable(f"Loading {model} …"), file=sys.stderr, flush=True)
        generator = stack.enter_context(loading.load(model))
        problem = generator.tokenize(request) if isinstance(request, str) else request
        progress = _SearchProgress(generator, max_tokens)
        with showing(console, progress.status, lambda: progress.lines(console.width)):
            progress.state = state = Search(generator, problem, **options)
            result = state.run(chosen)
        seconds = progress.seconds()
        stats = generator.stats()
    console.print(Group(*_tree_lines(state, console.width, set(result.path))))
    console.print(Text("★ the answer's path   ● kept   ✗ pruned   ∎ ended", "dim"))
    console.print(Text("\nAnswer", "bold"))
    console.print(Text(_answer(result)), soft_wrap=True)
    if final := _final_answer(result):
        console.print(Text.assemble(("\nFinal answer: ", "bold"), final), soft_wrap=True)
    shared = format_bytes(result.tokens_shared * stats.page_bytes / stats.page_tokens)
    summary = (
        f"\n{result.tokens_generated:,} tokens in {seconds:.1f} s: "
        f"{result.tokens_generated / seconds:.0f} tokens/s (seed {result.seed}), "
        f"{result.tokens_pruned:,} of them pruned\n"
        f"{len(result.endings):,} paths ended: {result.paths_landed:,} had their thought landed, "
        f"and {result.paths_cut:,} were cut off\n"
        f"Sharing saved {result.tokens_shared:,} tokens of KV ({shared}), against storing each "
        "path apart"
    )
    console.print(Text(summary), soft_wrap=True)


class _SearchProgress:
    """Reports a search's progress. The display's threads call it while the search runs."""

    def __init__(self, generator: Generator, max_tokens: int) -> None:
        self._generator = generator
        self._max_tokens = max_tokens
        self._start = time.perf_counter()
        self.state: Search | None = None

    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def lines(self, width: int) -> list[Text]:
        return _tree_lines(self.state, width) if self.state else []

    def status(self) -> str:
        seconds, stats = self.seconds(), self._generator.stats()
        reading = self.state is None
        tokens = stats.tokens_computed if reading else stats.tokens_generated
        stage = "reading the prompt" if self.state is None else self._stage(self.state)
        return f"{seconds:.0f} s, {tokens:,} tokens, {tokens / seconds:.1f} tokens/s: {stage}"

    def _stage(self, state: Search) -> str:
        running = [(node, run.output()) for node in state.tree.nodes for run in node._handle.runs()]
        if not running:
            return "choosing"
        longest = max(state.length(node) + len(output["token_ids"]) for node, output in running)
        answering = any(output["text"].strip() for _, output in running)
        doing = "answering" if answering else "thinking"
        return f"{doing}, at token {longest:,} of at most {self._max_tokens:,}"


def _answer(result: Result) -> str:
    best = result.path[-1]
    if best.finish_reason == "pruned":
        return "(none: a governor pruned every path)"
    if best.finish_reason == "eos":
        return printable(result.text.strip())
    if not result.text.strip():
        return "(none: the model was still thinking; see --max-tokens and --answer-tokens)"
    return printable(result.text.strip()) + (
        " … (it looped)" if stopped_in_loop(best) else " … (cut short; see --max-tokens)"
    )


def _final_answer(result: Result) -> str | None:
    """Returns the final answer to show, or None if it is neither stated nor agreed on.

    This keeps the last number in an essay from being shown as its answer.
    """
    agreeing = sum(same_answer(result.answer, ending.answer) for ending in result.endings)
    if result.answer is None or (agreeing < 2 and not stated_answer(result.text)):
        return None
    return f"{_one_line(result.answer)} (on {agreeing} of {len(result.endings)} paths)"


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def _label(state: Search, branch: Node | _core.Run, room: int, chosen: bool) -> tuple[str, str]:
    """Returns the text and the style of a branch's line in the tree."""
    if isinstance(branch, _core.Run):
        output = branch.output()
        mark = "…      "
        return mark + _one_line(output["reasoning"] + output["text"])[
            -max(1, room - len(mark)) :
        ], "cyan"
    if branch is state.root:
        return "prompt", "dim"
    symbol, style = ("★", "bold green") if chosen else ("✗", "dim") if branch.pruned else ("●", "")
    score = f"{state.scores[branch]:5.2f}" if branch in state.scores else "     "
    governor = f"[{branch.governor}] " if branch.governor else ""
    end = " ∎" if branch.finish_reason == "eos" else ""
    return f"{symbol} {score} {governor}{_one_line(branch.reasoning + branch.text)}{end}", style


def _branches_below(node: Node, chosen: Collection[Node]) -> list[Node | _core.Run]:
    """Returns the children and the runs to draw below a node, without a judge's nodes.

    Pruned children come first, so that the list ends where the search is working.
    """
    shown = [
        child
        for child in node.children
        if child.finish_reason
        or child._handle.runs()
        or any(one.finish_reason for one in child.children)
    ]
    shown.sort(key=lambda child: (not child.pruned, child in chosen))
    return [*shown, *node._handle.runs()]


def _tree_lines(state: Search, room: int, chosen: Collection[Node] = ()) -> list[Text]:
    lines = []
    pending: list[tuple[Node | _core.Run, str, str]] = [(state.root, "", "")]
    while pending:
        branch, guide, indent = pending.pop()
        label = _label(state, branch, room - len(guide), branch in chosen)
        lines.append(Text.assemble((guide, "dim"), label, no_wrap=True, overflow="ellipsis"))
        children = _branches_below(branch, chosen) if isinstance(branch, Node) else []
        for child in reversed(children):
            joint, stem = ("└ ", "  ") if child is children[-1] else ("├ ", "│ ")
            pending.append((child, indent + joint, indent + stem))
    return lines
