"""A search over an agent's actions.

The agent looks for a key in a house. At each step, every branch samples several tool calls. Each
different call is tried in the house, and its result is appended, so the branch learns from it. All
branches share the KV of the prompt and of the steps that they have in common.
"""

import reasoning_core as rc

DOORS = {
    "hall": ["kitchen", "study"],
    "kitchen": ["hall", "garden"],
    "study": ["hall", "attic"],
    "garden": ["kitchen"],
    "attic": ["study"],
}
KEY_ROOM = "attic"
WALK = {
    "name": "walk",
    "description": "Walk into a room next to this one.",
    "parameters": {
        "type": "object",
        "properties": {"room": {"enum": list(DOORS)}},
        "required": ["room"],
        "additionalProperties": False,
    },
}
TASK = [{"role": "user", "content": "Find the key. You are in the hall, by the kitchen and study."}]


def find_key(tree: rc.Tree) -> list[str] | None:
    """Returns the rooms on the way to the key, searching breadth first."""
    frontier, seen = {tree.root: ["hall"]}, {"hall"}
    for _ in range(4):
        actions = tree.expand(list(frontier), 16, tool_choice="required", parallel_tool_calls=False)
        ways, frontier = frontier.values(), {}
        for way, tried in zip(ways, actions, strict=True):
            for node in tried:
                call = next(iter(node.tool_calls), None)  # max_tokens may have cut the call off.
                room = call.arguments["room"] if call else ""
                if not call or room in seen or room not in DOORS[way[-1]]:
                    node.prune()
                    continue
                if room == KEY_ROOM:
                    return [*way, room]
                seen.add(room)
                result = call.result(f"No key here. The doors lead to {' and '.join(DOORS[room])}.")
                frontier[node.append([result])] = [*way, room]
    return None


tools = [{"type": "function", "function": WALK}]
with (
    rc.Generator("HuggingFaceTB/SmolLM2-135M-Instruct") as gen,
    gen.tree(TASK, tools=tools, temperature=2, max_tokens=60, seed=1) as tree,
):
    print("The way to the key:", find_key(tree))
