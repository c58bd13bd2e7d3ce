"""The Search class, which holds one problem's tree and the operations that strategies use."""

from __future__ import annotations

import hashlib
import itertools
import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Unpack, cast

from reasoning_core import ArgumentError, Generator, Node, Options, StateError, Tree

from .. import _checks, _core, _options
from . import _math_process, _paths
from ._answers import extract_answer, stated_answer
from ._grading import Groups, answer_of_calls
from ._result import Ending, Result
from ._scorers import Scorer

# A string is a user's message. Token ids are used as they are, without the chat template.
Problem = str | Sequence[Mapping[str, Any]] | Sequence[int]
Extract = Callable[[str], str | None]


class Strategy(Protocol):
    def __call__(self, search: Search, /) -> Node:
        """Grows the search's tree, and returns the end of the best path."""


class _Turn(NamedTuple):
    """The position where a path's last turn began, and the number of tokens since then."""

    start: int
    used: int


class Search:
    """One problem's tree, and the operations that strategies are made of.

    Every method waits for all the runs that it starts, and returns results in the order asked. So
    no decision can depend on which run finishes first, and a seed fixes the result.

    `max_tokens` limits each whole path, and a thought lands in time to leave room for its answer.
    The other options are passed to the tree.
    """

    seed: int
    tree: Tree
    root: Node
    is_chat: bool
    options: Options
    scores: dict[Node, float]
    scorer: Scorer | None
    """The scorer that was used most recently."""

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
        options = cast(Options, _options.given(options))
        self.tree = gen.tree(problem, **(options | {"seed": self.seed, "signals": True}))
        self.root = self.tree.root
        # Token ids may come with the template's arguments only if gen.tokenize() made them from a
        # chat, so those arguments show that the problem is a chat.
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
        # As in a request, stops apply only to the answer by default, since a stop within the
        # thought would leave no answer.
        self._stop_scope = options.get("stop_scope") or "answer"
        self._extract = extract
        self._answers: dict[Node, str | None] = {}
        self._scored_by: dict[Node, Scorer] = {}
        self._groups = Groups()
        # These nodes ended at the end of a step, so their paths can continue.
        self._paused: set[Node] = set()
        self._turns = {self.root: _Turn(len(self.root.token_ids), 0)}
        self._expansions = 0
        self._tallied: list[list[Node]] = []
        self._excluded: set[Node] = set()
        self._is_stopped = False
        self._runs: list[_core.Run] = []  # These are the runs that the search is waiting for.

    def run(self, strategy: Strategy) -> Result:
        """Runs a strategy and returns its result. The tree is closed even if the strategy fails."""
        with self.tree:
            best = self.find_best(strategy)
            if self.options.get("routed_experts"):
                self.tree._keep_experts()
        sampled = [node for node in self.tree.nodes if node.finish_reason]
        endings = self.endings()
        return Result(
            answer=self.answer(best),
            text=best.path_answer,
            path=best._path(),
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
        """Runs a strategy, returns the best node, and leaves the tree open.

        If the strategy chose an excluded path, another path that has ended takes its place.
        """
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
        """Cancels the search's runs, from any thread.

        The strategy gets StateError, and the tree stays open.
        """
        self._is_stopped = True
        for run in self._runs:
            run.cancel()

    def sample(self, count: int, first: int = 0, **options: Any) -> list[Node]:
        """Samples `count` whole answers to the problem, numbered from `first`.

        A sample depends only on its number, and not on how the samples are batched.
        """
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
        """Samples a child for each of `parents`, in one batch.

        A repeated parent gets another child.

        Each child ends at the text `step` once it has `min_step_tokens`, after `step_tokens`, or at
        the end of its path. A parent that was excluded is returned in place of its child.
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
        """Returns the tokens on the node's path since its turn began, which `max_tokens` limits."""
        return self._turn(node).used

    def is_finished(self, node: Node) -> bool:
        """Returns whether the node's path has ended.

        The result is false for the root, and for a step, an append or a backtrack that can
        continue.
        """
        if self._is_excluded(node):
            return True
        if node is self.root:
            return False
        if node.finish_reason and node not in self._paused:
            return True
        return self._tokens_left(node) == 0

    def is_cut(self, node: Node) -> bool:
        """Returns whether the node's path ended before the model finished, as at `max_tokens`."""
        if not self.is_finished(node) or node.finish_reason in ("eos", "pruned"):
            return False
        if self._is_excluded(node):
            return False
        if node.finish_reason != "stop" or node in self._paused or _paths.stopped_in_loop(node):
            return True
        return not node.path_answer.strip()  # A stop ended the path before its answer began.

    def endings(self) -> list[Ending]:
        """Returns an Ending for each path that reached its end, and that no later turn follows."""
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
        """Returns the nodes' scores, and records them in `scores`. A pruned node scores -inf."""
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
        """Returns the node with the highest score, or the first of several such nodes.

        Before scores count, nodes with an answer rank above the rest, and then finished nodes do.
        """
        if not (nodes := _nodes("nodes", nodes)):
            raise ArgumentError("best() needs at least one node")
        self.score([node for node in nodes if self._scored_by.get(node) != scorer], scorer)

        def rank(node: Node) -> tuple[bool, bool, bool, float]:
            is_whole = self.is_finished(node) and not self.is_cut(node)
            has_answer = self.answer(node) is not None
            return not self._is_excluded(node), has_answer, is_whole, self.scores[node]

        return max(nodes, key=rank)

    def drop(self, nodes: Sequence[Node]) -> None:
        """Prunes the nodes, and every ancestor whose children are then all pruned."""
        for node in _nodes("nodes", nodes):
            node.prune()
            above = node.parent
            while above and above is not self.root and all(one.pruned for one in above.children):
                above.prune()
                above = above.parent

    def answer(self, node: Node) -> str | None:
        """Returns the final answer on the node's path.

        The result is None if a governor pruned the path, if it was excluded, or if it is still
        thinking. A path that was cut off has an answer only if it stated one. Its last number does
        not count. If the path ends in tool calls, they are its answer, as JSON.
        """
        if self._is_excluded(node):
            return None
        if node not in self._answers:
            text = "" if node.finish_reason == "pruned" else node.path_answer
            if node.finish_reason != "pruned" and (calls := node.tool_calls):
                self._answers[node] = answer_of_calls(calls)
            elif self._extract is extract_answer and self.is_cut(node):
                self._answers[node] = stated_answer(text, is_cut=True)
            else:
                self._answers[node] = self._extract(text) if text.strip() else None
        return self._answers[node]

    def group(self, nodes: Sequence[Node]) -> list[list[Node]]:
        """Groups the nodes by equal answers, in the order in which the answers first appear.

        A node without an answer is in no group. Paths that were cut off are left out, unless no
        other path has an answer.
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
        """Returns how many paths had each answer in the last `group()`, the commonest first."""
        answers = ([*filter(None, map(self.answer, group))] for group in self._tallied)
        return {own[0]: len(own) for own in sorted(answers, key=len, reverse=True) if own}

    def _is_excluded(self, node: Node) -> bool:
        return bool(self._excluded) and any(one in self._excluded for one in _paths.upwards(node))

    def _start(
        self, parent: Node, count: int, options: Mapping[str, Any], step: _core.PathStep
    ) -> Sequence[_core.Run | Node]:
        try:
            return parent._context.start([parent], count, options, step)
        except StateError:
            if self._is_excluded(parent):
                return [parent] * count
            raise

    def _finish(self, started: Sequence[_core.Run | Node]) -> list[Node]:
        # The runs are published before the flag is read. So a concurrent stop() either sees the
        # runs and cancels them, or has already set the flag.
        self._runs = runs = [one for one in started if isinstance(one, _core.Run)]
        if self._is_stopped:
            self.stop()
        try:
            children = iter(self.root._context.finish(runs))
        finally:
            self._runs = []
        if self._is_stopped:
            raise StateError("the search was stopped")
        return [one if isinstance(one, Node) else next(children) for one in started]

    def _only_pauses(self, parent: Node, child: Node, step: str) -> bool:
        """Returns whether a child that met a stop only ended a step, so that its path can go on.

        The user's own stops end the whole path, wherever they apply.
        """
        if _paths.stopped_in_loop(child) or not child.token_ids:
            return False
        last, stop_tokens = child.token_ids[-1], self.options.get("stop_token_ids")
        if stop_tokens is not None and last in stop_tokens:
            return False
        text = (parent.raw_text + child.raw_text).encode()

        def met(stop: str) -> bool:
            """Returns whether the stop ends in the last token. An earlier one was passed over."""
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
    """Returns the nodes that are not pruned, and their scores.

    Another thread may prune a node while it is being scored. The rest are then scored again.
    """
    while True:
        usable = [node for node in nodes if not node.pruned]
        try:
            many = getattr(scorer, "many", None)
            return usable, many(usable) if many else list(map(scorer, usable))
        except StateError:
            if not any(node.pruned for node in usable):
                raise


def _nodes(name: str, given: object) -> list[Node]:
    return _checks.instances(name, given, Node, "a list of nodes", "a Node")


def _least(limit: int, other: int | None) -> int:
    return limit if other is None else min(limit, _checks.count("max_tokens", other))
