"""A search with a checker: build a sum of different numbers that comes to a target.

The model proposes one term at a time. The checker prunes what breaks the rules, so every token
goes into a branch that can still succeed.
"""

import reasoning_core as rc
from reasoning_core import search

TARGET = 23
PROMPT = "Sums of different numbers:\n15 = 7 + 3 + 5\n30 = 12 + 4 + 8 + 6\n23 ="


def terms(node: rc.Node) -> list[int] | None:
    """None if the path breaks a rule."""
    parts = node.path_text.removeprefix(PROMPT).strip().removesuffix("+").split("+")
    if not all(part.strip().isdecimal() for part in parts):
        return None
    numbers = [int(part) for part in parts]
    valid = len(set(numbers)) == len(numbers) and sum(numbers) <= TARGET and TARGET not in numbers
    return numbers if valid else None


def find_sum(state: search.Search) -> rc.Node:
    beam = [state.root]
    while beam:
        steps = state.grow(beam * 12, step="+", step_tokens=5)
        valid = {tuple(found): step for step in steps if (found := terms(step))}
        for found, step in valid.items():
            if sum(found) == TARGET:
                return step
        beam = [step for step in valid.values() if not state.is_finished(step)][:4]
        state.drop([step for step in steps if step not in beam])
    raise SystemExit("every branch broke a rule")


with rc.Generator("HuggingFaceTB/SmolLM2-135M-Instruct") as gen:
    result = search.solve(gen, gen.tokenize(PROMPT), find_sum, stop="\n", seed=1)
print(TARGET, "=", " + ".join(map(str, terms(result.path[-1]) or [])))
print(f"{result.tokens_generated} tokens, of which {result.tokens_pruned} were pruned")
