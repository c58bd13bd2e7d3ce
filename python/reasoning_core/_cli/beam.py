"""The step-level beam search of `reasoning-core search`, written on the public API."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .. import Generator, Node, Run

STEP_END = "\n\n"


@dataclass(eq=False)
class Branch:
    """A step of the search, which has no node yet while it is being written."""

    parent: Branch | None
    text: str = ""
    node: Node | None = None
    children: list[Branch] = field(default_factory=list)
    pruned: bool = False
    ended: bool = False
    logprob: float = 0.0  # These two are over the path after the prompt.
    tokens: int = 0

    @property
    def score(self) -> float:
        return self.logprob / max(self.tokens, 1)

    def path(self) -> Iterator[Branch]:
        """From this branch up to the root's child."""
        branch = self
        while branch.parent is not None:
            yield branch
            branch = branch.parent


@dataclass
class BeamSearch:
    generator: Generator
    width: int
    children: int
    steps: int
    step_tokens: int
    final_tokens: int

    root: Branch = field(default_factory=lambda: Branch(None))
    seed: int = 0
    # At the moment when the branches, stored apart, would have taken the most.
    pages_shared: int = 0
    pages_apart: int = 0

    def run(
        self, prompt: str | list[dict[str, Any]], temperature: float, seed: int | None
    ) -> Branch:
        """Returns the best leaf."""
        self.seed = secrets.randbits(32) if seed is None else seed
        with self.generator.tree(prompt, temperature=temperature, seed=self.seed) as tree:
            self.root.node = tree.root
            beam = [self.root]
            for _ in range(self.steps):
                growing = [branch for branch in beam if not branch.ended]
                grown = self._grow(growing, self.children, self.step_tokens, STEP_END)
                beam = self._select([branch for branch in beam if branch.ended] + grown)
                if all(branch.ended for branch in beam):
                    break
            best = next((branch for branch in beam if branch.ended), beam[0])
            if not best.ended and self.final_tokens > 0:
                (best,) = self._grow([best], 1, self.final_tokens, None)
            return best

    def _grow(
        self, parents: list[Branch], count: int, limit: int, stop: str | None
    ) -> list[Branch]:
        runs: dict[Branch, Run[Node]] = {}
        for parent in parents:
            assert parent.node is not None
            for index in range(count):
                parent.children.append(child := Branch(parent))
                runs[child] = parent.node.start(index=index, max_tokens=limit, stop=stop)
        grown = list(runs)
        while runs:
            for branch, run in list(runs.items()):
                if delta := next(run, None):
                    branch.text += delta.reasoning + delta.text
                else:
                    self._settle(branch, runs.pop(branch).result(), limit)
        return grown

    @staticmethod
    def _settle(branch: Branch, node: Node, limit: int) -> None:
        assert branch.parent is not None
        branch.logprob = branch.parent.logprob + sum(node.logprobs)
        branch.tokens = branch.parent.tokens + len(node.token_ids)
        branch.ended = node.finish_reason != "stop" and (
            node.finish_reason != "length" or len(node.token_ids) < limit
        )
        branch.node = node

    def _select(self, candidates: list[Branch]) -> list[Branch]:
        """Keeps the best that differ, best first, and prunes the rest."""
        self._measure_sharing(candidates)
        kept: dict[str, Branch] = {}
        for branch in sorted(candidates, key=lambda branch: -branch.score):
            assert branch.node is not None
            if len(kept) < self.width:
                kept.setdefault(branch.node.path_text, branch)
        alive = {step for branch in kept.values() for step in branch.path()}
        for branch in candidates:
            for step in branch.path():
                if step.node is not None and step not in alive:
                    step.node.prune()
                    step.pruned = True
        return list(kept.values())

    def _measure_sharing(self, leaves: list[Branch]) -> None:
        stats = self.generator.stats()
        # A path's last token has no KV yet.
        lengths = [len(leaf.node.path_ids) - 1 for leaf in leaves if leaf.node]
        apart = sum(math.ceil(length / stats.page_tokens) for length in lengths)
        if apart > self.pages_apart:
            self.pages_apart, self.pages_shared = apart, stats.pages_live
