"""What the strategies share: one problem's tree, and the result."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Unpack

from reasoning_core import ArgumentError, Generator, Node, Options, Thinking, Tree

from .. import _checks
from ._answers import extract_answer, same_answer
from ._scorers import Scorer

# Text is a user's message. Token ids are taken as given.
Problem = str | Sequence[Mapping[str, Any]] | Sequence[int]
Extract = Callable[[str], str | None]


class Strategy(Protocol):
    def __call__(self, search: Search, /) -> Node:
        """Grows the search's tree, and returns the end of the best path."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    answer: str | None
    """The final answer in `text`, if it has one."""
    text: str = dataclasses.field(repr=False)
    """What the best path says after its thinking."""
    path: list[Node] = dataclasses.field(repr=False)
    """The best path, from the root down."""
    tree: Tree = dataclasses.field(repr=False)
    """It is closed, and can be read and saved."""
    scores: Mapping[Node, float] = dataclasses.field(repr=False)
    seed: int
    tokens_generated: int
    """In all branches and probes."""
    tokens_shared: int
    """What the paths would have held twice or more, had they been stored apart."""
    tokens_pruned: int
    """Those generated in branches that were pruned."""

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """The tree's page, with the search's scores and its best path."""
        self.tree.save_html(path, self.scores, self.path[-1])

    def _repr_html_(self) -> str:
        return self.tree._repr_html_(self.scores, self.path[-1])


class Search:
    """One problem's tree, and the steps that strategies are made of.

    Every method waits for all the runs that it starts, and answers in the order asked. So no
    decision can depend on which run finishes first, and a seed fixes the result.

    `max_tokens` is for each whole path. The other options are the tree's.
    """

    seed: int
    tree: Tree
    root: Node
    is_chat: bool
    options: Options
    scores: dict[Node, float]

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
        self.is_chat = isinstance(problem[0], Mapping)
        self.options = options
        self._max_tokens = options.get("max_tokens")
        self.scores = {}
        room = gen.info().context_length - len(self.root.token_ids)
        room = room if self._max_tokens is None else min(room, self._max_tokens)
        self._thinking = _with_room_for_answer(gen, options.get("thinking"), room)
        stop = options.get("stop") or []
        self._stops = [stop] if isinstance(stop, str) else stop
        self._extract = extract
        self._answers: dict[Node, str | None] = {}
        self._scored_by: dict[Node, Scorer] = {}
        self._unfinished = {self.root}
        self._expansions = 0

    def run(self, strategy: Strategy) -> Result:
        """Closes the tree, whatever happens."""
        with self.tree:
            best = strategy(self)
        if not isinstance(best, Node):
            raise ArgumentError(f"a strategy must return a Node, got {best!r}")
        path = [best]
        while parent := path[-1].parent:
            path.append(parent)
        sampled = [node for node in self.tree.nodes if node.finish_reason]
        return Result(
            answer=self.answer(best),
            text=best.path_answer,
            path=path[::-1],
            tree=self.tree,
            scores=self.scores,
            seed=self.seed,
            tokens_generated=sum(map(_cost, sampled)),
            tokens_shared=_tokens_shared(self.tree.nodes),
            tokens_pruned=sum(_cost(node) for node in sampled if node.pruned),
        )

    def sample(self, count: int, first: int = 0, **options: Any) -> list[Node]:
        """Whole answers to the problem. Sample i is the same however they are batched."""
        first += self.options.get("index") or 0
        return self.root.expand(count, **{"index": first, "thinking": self._thinking, **options})

    def grow(
        self, parents: Sequence[Node], step: str | None = None, step_tokens: int | None = None
    ) -> list[Node]:
        """A child for each of `parents`, in one batch. List a parent again for another child.

        Each ends at the text `step`, after `step_tokens`, or where its path does.
        """
        if self.options.get("min_tokens"):
            raise ArgumentError("min_tokens needs a strategy that samples whole answers, not steps")
        parents = _nodes("parents", parents)
        self._expansions += 1
        digest = hashlib.sha256(f"{self.seed} {self._expansions}".encode()).digest()
        seed = int.from_bytes(digest[:6])
        stops: Any = {"stop": [*self._stops, step], "stop_scope": "all"} if step else {}
        limits = [_least(step_tokens, self._tokens_left(parent)) for parent in parents]
        runs = [
            parent.start(seed=seed, index=index, max_tokens=limit, thinking=self._thinking, **stops)
            for index, (parent, limit) in enumerate(zip(parents, limits, strict=True))
        ]
        children = [run.result() for run in runs]
        for parent, child in zip(parents, children, strict=True):
            at_step = step and self._only_pauses(parent, child, step)
            paused = {"stop": at_step, "length": len(child.token_ids) == step_tokens}
            if paused.get(str(child.finish_reason)) and self._tokens_left(child) != 0:
                self._unfinished.add(child)
        return children

    def is_finished(self, node: Node) -> bool:
        """False for the root, and for a step that `grow` can go on from."""
        return node not in self._unfinished

    def score(self, nodes: Sequence[Node], scorer: Scorer) -> list[float]:
        """A node that a governor pruned scores -inf. `scores` keeps each node's latest."""
        _checks.scorer(scorer)
        nodes = _nodes("nodes", nodes)
        usable = [node for node in nodes if not node.pruned]
        values = scorer.many(usable) if hasattr(scorer, "many") else list(map(scorer, usable))
        self.scores |= dict.fromkeys(nodes, -math.inf)
        self._scored_by |= dict.fromkeys(nodes, scorer)
        for node, value in zip(usable, values, strict=True):
            if not hasattr(value, "__float__") or math.isnan(value):
                raise ArgumentError(f"a scorer must give a number, got {value!r} for {node!r}")
            self.scores[node] = float(value)
        return [self.scores[node] for node in nodes]

    def best(self, nodes: Sequence[Node], scorer: Scorer) -> Node:
        """The first with the highest score, of those that have an answer if any has."""
        if not (nodes := _nodes("nodes", nodes)):
            raise ArgumentError("best() needs at least one node")
        self.score([node for node in nodes if self._scored_by.get(node) != scorer], scorer)
        return max(nodes, key=lambda node: (self.answer(node) is not None, self.scores[node]))

    def drop(self, nodes: Sequence[Node]) -> None:
        """Prunes them, and the ancestors that then lead nowhere."""
        for node in _nodes("nodes", nodes):
            node.prune()
            above = node.parent
            while above and above is not self.root and all(one.pruned for one in above.children):
                above.prune()
                above = above.parent

    def answer(self, node: Node) -> str | None:
        """None if a governor pruned the path, or if it is still thinking."""
        if node not in self._answers:
            text = "" if node.finish_reason == "pruned" else node.path_answer
            self._answers[node] = self._extract(text) if text.strip() else None
        return self._answers[node]

    def group(self, nodes: Sequence[Node]) -> list[list[Node]]:
        """By equal answers, in the order that these first appear. No answer is in no group."""
        groups: list[list[Node]] = []
        for node in _nodes("nodes", nodes):
            if (answer := self.answer(node)) is None:
                continue
            equal = (one for one in groups if same_answer(self.answer(one[0]), answer))
            if found := next(equal, None):
                found.append(node)
            else:
                groups.append([node])
        return groups

    def _only_pauses(self, parent: Node, child: Node, step: str) -> bool:
        """For a child that met a stop. The user's own end the path, wherever they apply."""

        def met(stop: str) -> bool:
            return stop in parent.raw_text[-len(stop) :][1:] + child.raw_text

        if not any(map(met, self._stops)):
            return met(step)
        is_thinking = child.usage.reasoning_tokens > 0 and child.thinking_end is None
        return is_thinking and self.options.get("stop_scope") == "answer"

    def _tokens_left(self, node: Node | None) -> int | None:
        """Counted from the last given text, such as the prompt."""
        if self._max_tokens is None:
            return None
        left = self._max_tokens
        while node and node.seed is not None:
            left -= node.usage.completion_tokens
            node = node.parent
        return max(left, 0)


def _nodes(name: str, given: object) -> list[Node]:
    return _checks.instances(name, given, Node, "a list of nodes", "a Node")


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _cost(node: Node) -> int:
    return node.usage.completion_tokens + node.usage.probe_tokens


def _tokens_shared(nodes: Sequence[Node]) -> int:
    """A path ends at each sampled node that has none below it."""
    paths = dict.fromkeys(nodes, 0)
    for node in reversed(nodes):
        paths[node] = paths[node] or int(node.finish_reason is not None)
        if node.parent:
            paths[node.parent] += paths[node]
    return sum(len(node.token_ids) * max(0, count - 1) for node, count in paths.items())


def _with_room_for_answer(
    gen: Generator, thinking: Thinking | None, max_tokens: int
) -> Thinking | None:
    """The core keeps room within one run's `max_tokens`. For a path of steps, a budget has to."""
    if thinking is None:
        return None
    fed = "</think>" if thinking.close is None else thinking.close, thinking.lead_in
    room = max_tokens - sum(
        len(gen.tokenize(part, continuation=True) if isinstance(part, str) else part)
        for part in fed
    )
    reserve = thinking.answer_tokens
    if reserve is None and thinking.budget is not None and thinking.budget >= room:
        reserve = min(max(max_tokens // 4, 1), 1024)
    if not reserve:
        return thinking
    budget = max(0, _least(thinking.budget, room - reserve) or 0)
    minimum = min(thinking.minimum, budget)
    return dataclasses.replace(thinking, budget=budget, minimum=minimum, answer_tokens=None)
