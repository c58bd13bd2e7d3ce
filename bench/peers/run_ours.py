import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from worker import Tokens, serve

import reasoning_core as rc
from reasoning_core import search

Branch = tuple[rc.Tree, rc.Node]

GOVERNORS = (rc.LoopGovernor(), rc.AnswerProbe(), rc.ConfidenceGovernor())


class Ours:
    def __init__(self, model: str, threads: int, weights: str, speculation: str) -> None:
        self._generator = rc.Generator(
            model, threads=threads, weights=weights, speculation=speculation, device="cpu"
        )

    def logits(self, tokens: Tokens) -> np.ndarray:
        with self._generator.tree(tokens) as tree, ThreadPoolExecutor(32) as threads:
            prefixes = [tree.root.at(count) for count in range(1, len(tokens))] + [tree.root]
            # Requests from many threads share steps.
            return np.stack(list(threads.map(rc.Node.next_logprobs, prefixes)))

    def think(self, question: str, seed: int, tokens: int) -> float:
        """Samples as the model's own settings say. Returns tokens a second, without the prompt."""
        with self._generator.tree([{"role": "user", "content": question}]) as tree:
            tree.root.next_logprobs()
            start = time.perf_counter()
            (answer,) = tree.root.expand(max_tokens=tokens, seed=seed)
            return len(answer.token_ids) / (time.perf_counter() - start)

    def sample(
        self, prompt: Tokens, count: int, governed: bool, end: int, **options: Any
    ) -> tuple[list[Tokens], int]:
        """Runs a vote that draws all its samples. As in the peers, the limit cuts a thought off."""
        self._generator.clear_cache()
        result = search.solve(
            self._generator,
            prompt,
            search.Vote(count, early_stop=False),
            thinking=rc.Thinking(answer_tokens=0),
            stop_token_ids=[end],
            governors=GOVERNORS if governed else (),
            **options,
        )
        return [list(one.node.token_ids) for one in result.endings], result.tokens_generated

    def prepare(self, positions: int, branches: int) -> None:
        pass

    def open(self, prompt: Tokens) -> Branch:
        tree = self._generator.tree(prompt, temperature=0, ignore_eos=True)
        tree.root.expand(max_tokens=1)
        return tree, tree.root

    def grow(
        self, parents: list[Branch], firsts: Tokens, tokens: int
    ) -> tuple[list[Branch], float]:
        tree = parents[0][0]
        starts = [node.append([first]) for _, node in parents for first in firsts]
        start = time.perf_counter()
        grown = tree.expand(starts, max_tokens=tokens)
        return [(tree, node) for (node,) in grown], time.perf_counter() - start

    def retire(self, parents: list[Branch]) -> None:
        pass

    def drop(self, branches: list[Branch]) -> None:
        for _, node in branches:
            (node.parent or node).prune()


serve(Ours)
