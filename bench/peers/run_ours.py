import time

from worker import Tokens, serve

import reasoning_core as rc

Branch = tuple[rc.Tree, rc.Node]


class Ours:
    def __init__(self, model: str, threads: int, int8: bool) -> None:
        self._generator = rc.Generator(
            model,
            threads=threads,
            weights="int8" if int8 else "auto",
            speculation="off",
            device="cpu",
        )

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
