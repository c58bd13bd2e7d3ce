"""Functions that read facts from the paths of a search's tree."""

from collections.abc import Iterator, Sequence

from reasoning_core import Node


def upwards(node: Node | None) -> Iterator[Node]:
    """Yields the node, and then its ancestors up to the root."""
    while node is not None:
        yield node
        node = node.parent


def was_landed(end: Node) -> bool:
    """Returns whether the engine closed the path's last thought, and the model did not."""
    closed = (node.thinking_end for node in upwards(end) if node.thinking_end)
    return next(closed, "natural") != "natural"


def stopped_in_loop(node: Node) -> bool:
    """Returns whether the loop governor stopped the node's answer.

    In a thought, that governor lands the thought instead.
    """
    return node.governor == "loop" and node.thinking_end != "loop"


def cost(node: Node) -> int:
    """Returns the number of tokens that were generated for the node, including its probes."""
    return node.usage.completion_tokens + node.usage.probe_tokens


def tokens_shared(nodes: Sequence[Node]) -> int:
    """Returns how many more tokens the paths would take if each were stored separately.

    A path ends at each sampled node that has no sampled node below it.
    """
    paths = dict.fromkeys(nodes, 0)
    for node in reversed(nodes):
        paths[node] = paths[node] or int(node.finish_reason is not None)
        if node.parent:
            paths[node.parent] += paths[node]
    return sum(len(node.token_ids) * max(0, count - 1) for node, count in paths.items())
