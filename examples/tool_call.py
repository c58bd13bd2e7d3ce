"""A tool call in the middle of a thought.

The thought pauses at each "=", a calculator's result is appended, and the same branch goes on.
Nothing before it is computed again, and the thinking budget runs on across the calls.
"""

import operator
import re

import reasoning_core as rc

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
PROMPT = """Q: A crate holds 12 bottles. How many are in 34 crates?
<think>I multiply: 12 * 34 = 408.</think>A: 408 bottles.

Q: A ticket costs 387 dollars. What do 2951 tickets cost?
<think>"""


def calculate(text: str) -> str | None:
    found = re.search(r"(\d+) *([-+*]) *(\d+) *=$", text)
    return found and str(OPERATORS[found[2]](int(found[1]), int(found[3])))


with (
    rc.Generator("HuggingFaceTB/SmolLM2-135M-Instruct") as gen,
    gen.tree(PROMPT, temperature=0, thinking=rc.Thinking(budget=40), max_tokens=80) as tree,
):
    node = tree.root
    while True:
        (node,) = node.expand(stop=["=", "\n"])
        if (value := calculate(node.raw_text)) is None:
            break
        print(f"calculator: {value}")
        node = node.append(f" {value}")
    print(node.path_text.removeprefix(PROMPT).strip())
