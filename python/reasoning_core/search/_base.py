"""What the strategies share: one problem's tree, and the steps that grow it."""

from __future__ import annotations

import hashlib
import itertools
import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Unpack

from reasoning_core import ArgumentError, Generator, Node, Options, StateError, Tree

from .. import _checks, _core
from . import _math_process, _paths
from ._answers import extract_answer, stated_answer
from ._grading import Groups
from ._result import Ending, Result
from ._scorers import Scorer

# Text is a user's message. Token ids are taken as given.
Problem = str | Sequence[Mapping[str, Any]] | Sequence[int]
Extract = Callable[[str], str | None]


class Strategy(Protocol):
    def __call__(self, search: Search, /) -> Node:
        """Grows the search's tree, and returns the end of the best path."""


class _Turn(NamedTuple):
    """Where a path's last turn began, and how many tokens it has had since."""

    start: int
    used: int


class Search:
    """One problem's tree, and the steps that strategies are made of.

    Every method waits for all the runs that it starts, and answers in the order asked. So no
    decision can depend on which run finishes first, and a seed fixes the result.

    `max_tokens` is for each whole path, and a thought lands in time to leave room for its answer.
    The other options are the tree's.
    """

    seed: int
    tree: Tree
    root: Node
    is_chat: bool
    options: Options
    scores: dict[Node, float]
    scorer: Scorer | None
    """The one that was used last."""

    def __init__(
        self,
        gen: Generator,
        problem: Problem,
        *,
        extract: Extract = extract_answer,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(gen, Generator):
            _checks.wrong_type("gen", "an rc.Generator", gen)
        if isinstance(problem, str):
            problem = [{"role": "user", "content": problem}]
        seed = options.get("seed")
        self.seed = secrets.randbits(53) if seed is None else seed
        self.tree = gen.tree(problem, **(options | {"seed": self.seed, "signals": True}))
        self.root = self.tree.root
        # Ids can come with the template's arguments only if they are a chat's, from gen.tokenize().
        has_template = options.get("chat_template_kwargs") is not None
        self.is_chat = isinstance(problem[0], Mapping) or has_template
        self.options = options
        self.scores = {}
        self.scorer = None
        self._max_tokens = options.get("max_tokens")
        self._token_bytes = gen.token_bytes
        self._context_length = gen.info().context_length
        stop = options.get("stop") or []
        self._stops = [stop] if isinstance(stop, str) else stop
        # As in a request, a stop spares the thought, in which it would leave no answer.
        self._stop_scope = options.get("stop_scope") or "answer"
        self._extract = extract
        self._answers: dict[Node, str | None] = {}
        self._scored_by: dict[Node, Scorer] = {}
        self._groups = Groups()
        self._paused: set[Node] = set()  # Steps that their paths can go on from.
        self._turns = {self.root: _Turn(len(self.root.token_ids), 0)}
        self._expansions = 0
        self._tallied: list[list[Node]] = []
        self._excluded: set[Node] = set()
        self._is_stopped = False
        self._runs: list[_core.Run] = []  # Those that it is waiting for.

    def run(self, strategy: Strategy) -> Result:
        """Closes the tree, whatever happens."""
        with self.tree:
            best = self.find_best(strategy)
        sampled = [node for node in self.tree.nodes if node.finish_reason]
        endings = self.endings()
        return Result(
            answer=self.answer(best),
            text=best.path_answer,
            path=list(_paths.upwards(best))[::-1],
            tree=self.tree,
            scores=self.scores,
            votes=self.votes(),
            endings=endings,
            paths_landed=sum(ending.is_landed for ending in endings),
            paths_cut=sum(ending.is_cut for ending in endings),
            seed=self.seed,
            tokens_generated=sum(map(_paths.cost, sampled)),
            tokens_shared=_paths.tokens_shared(self.tree.nodes),
            tokens_pruned=sum(_paths.cost(node) for node in sampled if node.pruned),
        )

    def find_best(self, strategy: Strategy) -> Node:
        """Runs a strategy, and leaves the tree open. An excluded path yields to any other."""
        best = strategy(self)
        if not isinstance(best, Node):
            raise ArgumentError(f"a strategy must return a Node, got {best!r}")
        if not self._is_excluded(best):
            return best
        others = [ending.node for ending in self.endings()]
        return max(self.group(others), key=len, default=others or [best])[0]

    def exclude(self, node: Node) -> None:
        """Prunes a branch from any thread. The search goes on, and nothing below it can win."""
        self._excluded.add(node)
        node.prune()

    def stop(self) -> None:
        """Cancels its runs from any thread. The strategy gets StateError, and the tree stays."""
        self._is_stopped = True
        for run in self._runs:
            run.cancel()

    def sample(self, count: int, first: int = 0, **options: Any) -> list[Node]:
        """Whole answers to the problem. Sample i is the same however they are batched."""
        first += self.options.get("index") or 0
        options = {"index": first, "stop_scope": self._stop_scope, **options}
        step = _core.PathStep(_least(self._limit(self.root), options.get("max_tokens")), 0, "", 0)
        return self._finish(self._start(self.root, count, options, step))

    def grow(
        self,
        parents: Sequence[Node],
        step: str | None = None,
        step_tokens: int | None = None,
        *,
        min_step_tokens: int = 0,
    ) -> list[Node]:
        """A child for each of `parents`, in one batch. List a parent again for another child.

        Each ends at the text `step` once it has `min_step_tokens`, after `step_tokens`, or where
        its path does. A parent that was excluded stands for its own children.
        """
        if self.options.get("min_tokens"):
            raise ArgumentError("min_tokens needs a strategy that samples whole answers, not steps")
        parents = _nodes("parents", parents)
        step = _checks.optional(_checks.text, "step", step) or ""
        step_tokens = _checks.optional(_checks.count, "step_tokens", step_tokens)
        least = _checks.count("min_step_tokens", min_step_tokens)
        self._expansions += 1
        digest = hashlib.sha256(f"{self.seed} {self._expansions}".encode()).digest()
        options: dict[str, Any] = {"seed": int.from_bytes(digest[:6])}
        options["stop_scope"] = "all" if step else self._stop_scope
        runs: list[_core.Run | Node] = []
        for index, parent in enumerate(parents):
            limit, left = self._limit(parent), self._tokens_left(parent)
            options |= {"index": index, "max_tokens": _least(left, step_tokens)}
            path_step = _core.PathStep(limit, limit - left, step, least)
            runs += self._start(parent, 1, options, path_step)
        children = self._finish(runs)
        for parent, child in zip(parents, children, strict=True):
            if child is parent:
                continue
            at_step = step and self._only_pauses(parent, child, step)
            paused = {"stop": at_step, "length": len(child.token_ids) == step_tokens}
            if paused.get(str(child.finish_reason)):
                self._paused.add(child)
        return children

    def next_turn(self, node: Node, message: str) -> Node:
        """Appends a user's message. The answer to it has `max_tokens` of its own."""
        try:
            if self.is_chat:
                return node.append([{"role": "user", "content": message}])
            turn = node.append(f"\n\n{message}\n\n")
        except StateError:
            if self._is_excluded(node):
                return node
            raise
        self._turns[turn] = _Turn(len(turn.path_ids), 0)
        return turn

    def length(self, node: Node) -> int:
        """The tokens of its path that count towards `max_tokens`: all since its turn began."""
        return self._turn(node).used

    def is_finished(self, node: Node) -> bool:
        """False for the root, and for a step, an append or a backtrack that can go on."""
        if self._is_excluded(node):
            return True
        if node is self.root:
            return False
        if node.finish_reason and node not in self._paused:
            return True
        return self._tokens_left(node) == 0

    def is_cut(self, node: Node) -> bool:
        """Whether its path has ended before the model had finished, as at `max_tokens`."""
        if not self.is_finished(node) or node.finish_reason in ("eos", "pruned"):
            return False
        if self._is_excluded(node):
            return False
        if node.finish_reason != "stop" or node in self._paused or _stopped_in_loop(node):
            return True
        return not node.path_answer.strip()  # A stop has ended it before its answer.

    def endings(self) -> list[Ending]:
        """One for each path that has gone on to its end, and that no later turn follows."""
        nodes = self.tree.nodes
        continued: set[Node | None] = set()
        for node in reversed(nodes):
            if node.finish_reason or node in continued:
                continued.add(node.parent)
        return [
            Ending(
                node=node,
                answer=self.answer(node),
                is_landed=_paths.was_landed(node),
                is_cut=self.is_cut(node),
            )
            for node in nodes
            if node.finish_reason not in (None, "cancelled")
            and node not in continued
            and self.is_finished(node)
            and not self._is_excluded(node)
        ]

    def score(self, nodes: Sequence[Node], scorer: Scorer) -> list[float]:
        """A node that a governor pruned scores -inf. `scores` keeps each node's latest."""
        _checks.scorer(scorer)
        nodes = _nodes("nodes", nodes)
        self.scorer = scorer
        usable, values = _scores_of_unpruned(nodes, scorer)
        self.scores |= dict.fromkeys(nodes, -math.inf)
        self._scored_by |= dict.fromkeys(nodes, scorer)
        for node, value in zip(usable, values, strict=True):
            if not hasattr(value, "__float__") or math.isnan(value):
                raise ArgumentError(f"a scorer must give a number, got {value!r} for {node!r}")
            self.scores[node] = float(value)
        return [self.scores[node] for node in nodes]

    def best(self, nodes: Sequence[Node], scorer: Scorer) -> Node:
        """The first with the highest score. Those with an answer come first, then finished ones."""
        if not (nodes := _nodes("nodes", nodes)):
            raise ArgumentError("best() needs at least one node")
        self.score([node for node in nodes if self._scored_by.get(node) != scorer], scorer)

        def rank(node: Node) -> tuple[bool, bool, bool, float]:
            is_whole = self.is_finished(node) and not self.is_cut(node)
            has_answer = self.answer(node) is not None
            return not self._is_excluded(node), has_answer, is_whole, self.scores[node]

        return max(nodes, key=rank)

    def drop(self, nodes: Sequence[Node]) -> None:
        """Prunes them, and the ancestors that then lead nowhere."""
        for node in _nodes("nodes", nodes):
            node.prune()
            above = node.parent
            while above and above is not self.root and all(one.pruned for one in above.children):
                above.prune()
                above = above.parent

    def answer(self, node: Node) -> str | None:
        """None if a governor pruned the path, if it was excluded, or if it is still thinking.

        A path that was cut off has only an answer that it stated, and not its last number.
        """
        if self._is_excluded(node):
            return None
        if node not in self._answers:
            text = "" if node.finish_reason == "pruned" else node.path_answer
            if self._extract is extract_answer and self.is_cut(node):
                self._answers[node] = stated_answer(text, is_cut=True)
            else:
                self._answers[node] = self._extract(text) if text.strip() else None
        return self._answers[node]

    def group(self, nodes: Sequence[Node]) -> list[list[Node]]:
        """By equal answers, in the order that these first appear. No answer is in no group.

        Paths that were cut off are left out, unless no other has an answer.
        """
        nodes = _nodes("nodes", nodes)
        answers = {node: self.answer(node) for node in nodes}
        answered = [node for node in nodes if answers[node] is not None]
        groups: dict[int, list[Node]] = {}
        with _math_process.asking_for(self.options.get("namespace") or ""):
            for node in [node for node in answered if not self.is_cut(node)] or answered:
                groups.setdefault(self._groups.number_of(str(answers[node])), []).append(node)
        self._tallied = list(groups.values())
        return [list(group) for group in self._tallied]

    def votes(self) -> dict[str, int]:
        """How many paths had each answer in the last `group()`, the commonest first."""
        answers = ([*filter(None, map(self.answer, group))] for group in self._tallied)
        return {own[0]: len(own) for own in sorted(answers, key=len, reverse=True) if own}

    def _is_excluded(self, node: Node) -> bool:
        return bool(self._excluded) and any(one in self._excluded for one in _paths.upwards(node))

    def _start(
        self, parent: Node, count: int, options: Mapping[str, Any], step: _core.PathStep
    ) -> Sequence[_core.Run | Node]:
        try:
            return parent._family.start([parent], count, options, step)
        except StateError:
            if self._is_excluded(parent):
                return [parent] * count
            raise

    def _finish(self, started: Sequence[_core.Run | Node]) -> list[Node]:
        # The runs are listed before the flag is read, so a stop() at any moment finds one of them.
        self._runs = runs = [one for one in started if isinstance(one, _core.Run)]
        if self._is_stopped:
            self.stop()
        try:
            children = iter(self.root._family.finish(runs))
        finally:
            self._runs = []
        if self._is_stopped:
            raise StateError("the search was stopped")
        return [one if isinstance(one, Node) else next(children) for one in started]

    def _only_pauses(self, parent: Node, child: Node, step: str) -> bool:
        """For a child that met a stop. The user's own end the path, wherever they apply."""
        if _stopped_in_loop(child) or not child.token_ids:
            return False
        last, stop_tokens = child.token_ids[-1], self.options.get("stop_token_ids")
        if stop_tokens is not None and last in stop_tokens:
            return False
        text = (parent.raw_text + child.raw_text).encode()

        def met(stop: str) -> bool:
            """In the last token, since one that came earlier was passed over."""
            return stop.encode() in text[1 - len(stop.encode()) - len(self._token_bytes(last)) :]

        if not any(map(met, self._stops)):
            return met(step)
        is_thinking = child.usage.reasoning_tokens > 0 and child.thinking_end is None
        return is_thinking and self._stop_scope == "answer"

    def _turn(self, end: Node) -> _Turn:
        unknown = list(
            itertools.takewhile(lambda node: node not in self._turns, _paths.upwards(end))
        )
        for node in reversed(unknown):
            if node.parent is None or node._handle.starts_turn():
                self._turns[node] = _Turn(len(node.path_ids), 0)
            else:
                start, used = self._turns[node.parent]
                self._turns[node] = _Turn(start, used + len(node.token_ids))
        return self._turns[end]

    def _limit(self, node: Node) -> int:
        return _least(self._context_length - self._turn(node).start, self._max_tokens)

    def _tokens_left(self, node: Node) -> int:
        return max(0, self._limit(node) - self.length(node))


def _scores_of_unpruned(nodes: list[Node], scorer: Scorer) -> tuple[list[Node], list[float]]:
    """Another thread may prune a node while it is being scored. The rest are then scored again."""
    while True:
        usable = [node for node in nodes if not node.pruned]
        try:
            many = getattr(scorer, "many", None)
            return usable, many(usable) if many else list(map(scorer, usable))
        except StateError:
            if not any(node.pruned for node in usable):
                raise


def _stopped_in_loop(node: Node) -> bool:
    """The loop governor stops an answer, where it would land a thought."""
    return node.governor == "loop" and node.thinking_end != "loop"


def _nodes(name: str, given: object) -> list[Node]:
    return _checks.instances(name, given, Node, "a list of nodes", "a Node")


def _least(limit: int, other: int | None) -> int:
    return limit if other is None else min(limit, _checks.count("max_tokens", other))
